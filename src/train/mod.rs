//! Training: on one device or several, from a start to a finished or paused run folder.
//!
//! Each device has a `replica`, and they share gradients through the `exchange`. Rank 0 is also the
//! `leader`, which feeds the `monitor` and `keeper` threads.

mod backup;
mod budget;
mod cadence;
mod cluster;
mod describe;
mod exchange;
mod folder;
mod group;
mod keeper;
mod leader;
mod metrics;
mod monitor;
mod replica;
pub mod schedule;
mod start;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use serde::Serialize;
use signal_hook::consts::{SIGINT, SIGTERM};

use self::folder::Folder;
use self::group::{Abandoned, Member};
use self::replica::Replica;
use self::start::Start;
use crate::config::Config;
use crate::eval::Evaluation;
use crate::opencl::{self, Device, DeviceInfo, GPU_DRIVER_HINT};
use crate::ops::Target;
use crate::{progress, threads, tune};

/// What to train, as `trainer train` is told it.
#[derive(clap::Args, Default)]
pub struct Request {
    /// A .toml or Darknet .cfg file
    #[arg(required_unless_present = "resume")]
    pub config: Option<PathBuf>,
    /// The data set, in place of the config's
    #[arg(long)]
    pub data: Option<PathBuf>,
    /// The run folder [default: runs/<config name>, numbered if that exists]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Fine-tune from step 0: a run folder, a checkpoint or a .weights file
    #[arg(long, value_name = "FILE", conflicts_with = "resume")]
    pub weights: Option<PathBuf>,
    /// The network of a .weights file that was made for another one
    #[arg(long, value_name = "FILE", requires = "weights")]
    pub weights_cfg: Option<PathBuf>,
    /// Take only the first N layers of --weights
    #[arg(long, value_name = "N", requires = "weights")]
    pub weights_layers: Option<usize>,
    /// Continue a run folder, a checkpoint or a .weights file
    #[arg(long, value_name = "FILE_OR_RUN")]
    pub resume: Option<PathBuf>,
    /// Pause after N more steps, without changing the schedule
    #[arg(long, value_name = "N")]
    pub stop_after: Option<u64>,
    #[arg(skip)]
    pub overrides: Vec<String>,
    /// One or more devices, separated by commas.
    #[arg(skip)]
    pub devices: String,
    /// Also writes Darknet's `PREFIX_last.weights` and its kin.
    #[arg(skip)]
    pub backup: Option<PathBuf>,
}

#[derive(Default, Serialize)]
pub struct Outcome {
    /// The run folder.
    pub run: String,
    pub step: u64,
    pub steps: u64,
    pub first_loss: Option<f32>,
    /// A running average.
    pub loss: Option<f32>,
    pub images_per_s: Option<f64>,
    /// The time that rank 0 spent in the all-reduce.
    pub all_reduce_s: Option<f64>,
    pub best_score: Option<f64>,
    /// Of the final weights.
    pub scores: Option<Evaluation>,
}

/// Trains until the schedule ends, `stop_after` steps have passed, or a signal asks to stop.
/// Of a cluster's processes, only rank 0 has an outcome.
pub fn run(request: &Request) -> Result<Option<Outcome>> {
    let wanted: Vec<_> = request.devices.split(',').map(str::trim).collect();
    if !cluster::is_launched() {
        let places = wanted.iter().map(|&name| (name, 0)).collect();
        return run_on(request, Member::threads(wanted.len()), places);
    }
    cluster::join(|member, local_rank| {
        run_on(request, vec![member], vec![(wanted[local_rank % wanted.len()], local_rank)])
    })
}

/// A device's name, and the rank on this machine of the process that wants it.
type Place<'a> = (&'a str, usize);

/// Trains with this process's `members`, each on the device of its place.
fn run_on(request: &Request, members: Vec<Member>, places: Vec<Place>) -> Result<Option<Outcome>> {
    // Until there is something to save, a signal ends the process as usual. The handlers go in
    // before OpenCL starts, as PoCL's compiler adds its own and passes signals on to these.
    let (starting, stop) = (Arc::new(AtomicBool::new(true)), Arc::new(AtomicBool::new(false)));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_default(signal, starting.clone())?;
        signal_hook::flag::register(signal, stop.clone())?;
    }
    let (mut start, leads) = (Start::read(request)?, members[0].rank == 0);
    let (config, state) = (start.config().clone(), &start.checkpoint.state);
    let (step, steps, best_score) = (state.step, config.train.steps, state.best_score);
    if let Some(file) = start.file.as_ref().filter(|_| step >= steps) {
        let run = file.parent().unwrap_or(file).display().to_string();
        log::info!("this run has finished {step} steps; to extend it, --set train.steps=N");
        return Ok(leads.then(|| Outcome { run, step, steps, best_score, ..Outcome::default() }));
    }
    let folder = if leads { Folder::claim(request, start.file.as_deref())? } else { None };
    let spinner = leads.then(|| progress::spinner("preparing the data and the kernels"));
    let open_all = || threads::each(places, |place| open(place, &config));
    let (targets, loaded) = threads::beside(open_all, || start.load(request));
    let targets: Vec<_> = loaded.and(targets.into_iter().collect())?;

    let work = |(member, target): (Member, Target)| -> Result<Option<Outcome>> {
        let mut replica = Replica::new(target, &start, member)?;
        replica.feeder.wait()?;
        starting.store(false, Ordering::Relaxed);
        if replica.member.rank > 0 {
            return replica.follow(&stop).map(|()| None);
        }
        let folder = if let Some(folder) = &folder { folder } else { &Folder::numbered(request)? };
        spinner.iter().for_each(|spinner| spinner.finish_and_clear());
        leader::run(replica, request, folder, &stop).map(Some)
    };
    let mut results = threads::each(members.into_iter().zip(targets), work);
    let outcome = results.remove(0);
    let mut errors = results.into_iter().filter_map(Result::err);
    errors.find(|error| !error.is::<Abandoned>()).map_or(outcome, Err)
}

/// Opens the device that `name` stands for. `auto` and `gpu` take the `nth` of the best kind.
fn open((name, nth): Place, config: &Config) -> Result<Target> {
    let mut info = opencl::select(name)?;
    if nth > 0 && ["auto", "gpu"].contains(&name) {
        let is_alike = |it: &&DeviceInfo| (it.kind, &it.platform) == (info.kind, &info.platform);
        let alike: Vec<_> = opencl::devices()?.iter().filter(is_alike).collect();
        info = alike[(alike.partition_point(|other| other.index < info.index) + nth) % alike.len()];
    }
    if name == "auto" && !info.is_gpu() {
        log::info!("There is no GPU, so the CPU will train. {GPU_DRIVER_HINT}");
    }
    tune::target(&Device::open(info)?, tune::Job::training(config))
}
