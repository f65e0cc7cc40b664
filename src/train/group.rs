//! The devices that train together, and the all-reduce between them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};

use anyhow::Result;

/// What members say between two steps. The highest word holds, and only rank 0 makes calls.
const GO_ON: u32 = 0;
const STOP: u32 = 1;
const ROLL_CALL: u32 = 2;
const LAST_CALL: u32 = 3;

/// Adds arrays across a group. Every member makes the same calls in the same order.
pub trait AllReduce: Send {
    /// Replaces `values` with their sum over the members. Each member gets the same bits.
    fn sum(&mut self, values: &mut [f32]) -> Result<()>;
}

/// One device's place in the group. Rank 0 reports and saves.
pub struct Member {
    pub rank: usize,
    pub size: usize,
    pub link: Box<dyn AllReduce>,
}

impl Member {
    /// A group within this process.
    pub fn threads(size: usize) -> Vec<Self> {
        let mut meshes: Vec<_> = (0..size).map(|_| Mesh::default()).collect();
        for (from, to) in (0..size * size).map(|pair| (pair / size, pair % size)) {
            let (sender, receiver) = channel();
            meshes[from].senders.push(sender);
            meshes[to].receivers.push(receiver);
        }
        let member = |(rank, mesh)| Self { rank, size, link: Box::new(mesh) };
        meshes.into_iter().enumerate().map(member).collect()
    }

    /// Each member's `value`, by rank.
    pub fn gather(&mut self, value: u32) -> Result<Vec<u32>> {
        if self.size == 1 {
            return Ok(vec![value]);
        }
        // An `f32` holds each byte exactly.
        let mut bytes = vec![[0.0; 4]; self.size];
        bytes[self.rank] = value.to_le_bytes().map(f32::from);
        self.link.sum(bytes.as_flattened_mut())?;
        Ok(bytes.iter().map(|bytes| u32::from_le_bytes(bytes.map(|byte| byte as u8))).collect())
    }

    fn agree(&mut self, word: u32) -> Result<u32> {
        Ok(self.gather(word)?.into_iter().fold(GO_ON, u32::max))
    }

    /// For rank 0: has the group take a step, unless any member has been told to `stop`.
    pub fn propose_step(&mut self, stop: &AtomicBool) -> Result<bool> {
        Ok(self.agree(vote(stop))? == GO_ON)
    }

    /// For rank 0: returns once every other member has passed its check. The last call ends them.
    pub fn call_roll(&mut self, is_last: bool) -> Result<()> {
        self.agree(if is_last { LAST_CALL } else { ROLL_CALL })?;
        self.agree(GO_ON).map(drop)
    }

    /// For the other ranks: answers calls with `check`, and says whether a step follows them.
    pub fn await_step(
        &mut self,
        stop: &AtomicBool,
        mut check: impl FnMut() -> Result<()>,
    ) -> Result<bool> {
        loop {
            let word = self.agree(vote(stop))?;
            if word > STOP {
                check()?;
                self.agree(GO_ON)?;
            }
            if word == GO_ON || word == LAST_CALL {
                return Ok(word == GO_ON);
            }
        }
    }
}

fn vote(stop: &AtomicBool) -> u32 {
    if stop.load(Ordering::Relaxed) { STOP } else { GO_ON }
}

/// The error of a member that was only waiting for the one that failed.
#[derive(Debug, thiserror::Error)]
#[error("another device has stopped")]
pub struct Abandoned;

/// A channel to and from every thread, itself included. A thread that ends closes its channels,
/// so none waits for ever.
#[derive(Default)]
struct Mesh {
    senders: Vec<Sender<Arc<Vec<f32>>>>,
    receivers: Vec<Receiver<Arc<Vec<f32>>>>,
}

impl AllReduce for Mesh {
    /// Each thread adds up one part of the array, in rank order, and hands it to the others.
    fn sum(&mut self, values: &mut [f32]) -> Result<()> {
        let (len, size) = (values.len(), self.senders.len());
        let part = |rank: usize| len * rank / size..len * (rank + 1) / size;
        for (rank, sender) in self.senders.iter().enumerate() {
            sender.send(Arc::new(values[part(rank)].to_vec())).or(Err(Abandoned))?;
        }
        let mut total = self.receivers[0].recv().or(Err(Abandoned))?;
        for receiver in &self.receivers[1..] {
            let term = receiver.recv().or(Err(Abandoned))?;
            Arc::make_mut(&mut total).iter_mut().zip(&*term).for_each(|(sum, term)| *sum += term);
        }
        self.senders.iter().try_for_each(|sender| sender.send(total.clone())).or(Err(Abandoned))?;
        for (rank, receiver) in self.receivers.iter().enumerate() {
            values[part(rank)].copy_from_slice(&receiver.recv().or(Err(Abandoned))?);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use anyhow::Context;

    use super::*;
    use crate::threads::each;

    #[test]
    fn threads_sum_arrays_of_any_length() {
        each(Member::threads(3), |mut member| {
            for len in [0, 1, 2, 101] {
                let ramp = |slope: usize| (0..len).map(move |at| (at * slope) as f32);
                let mut values: Vec<_> = ramp(member.rank + 1).collect();
                member.link.sum(&mut values).unwrap();
                assert!(values.into_iter().eq(ramp(6)));
            }
            let gathered = member.gather(u32::MAX - member.rank as u32).unwrap();
            assert_eq!(gathered, [u32::MAX, u32::MAX - 1, u32::MAX - 2]);
        });
    }

    #[test]
    fn a_member_that_fails_its_check_fails_the_roll_call_and_releases_the_others() {
        let errors = each(Member::threads(3), |mut member| {
            let (stop, mut checks_passed) = (AtomicBool::new(member.rank == 1), 0..3 - member.rank);
            if member.rank > 0 {
                let check = || checks_passed.next().map(drop).context("memory has moved");
                return member.await_step(&stop, check).unwrap_err();
            }
            member.call_roll(false).unwrap();
            assert!(!member.propose_step(&stop).unwrap());
            member.call_roll(true).unwrap_err()
        });
        assert!(errors.iter().map(|error| error.is::<Abandoned>()).eq([true, true, false]));
    }
}
