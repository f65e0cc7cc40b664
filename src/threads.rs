//! Threads for work that waits, which must stay off the pool that `rayon` keeps for computing.

use std::thread::{self, ScopedJoinHandle};

/// Runs `other` on a new thread and `own` on this one.
pub fn beside<A: Send, B>(other: impl FnOnce() -> A + Send, own: impl FnOnce() -> B) -> (A, B) {
    thread::scope(|scope| {
        let (other, own) = (scope.spawn(other), own());
        (join(other), own)
    })
}

/// Runs `work` on all `items` at once: the first on this thread, and each other on its own.
pub fn each<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    let (mut items, work) = (items.into_iter(), &work);
    let first = items.next();
    thread::scope(|scope| {
        let others: Vec<_> = items.map(|item| scope.spawn(move || work(item))).collect();
        first.map(work).into_iter().chain(others.into_iter().map(join)).collect()
    })
}

fn join<T>(thread: ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
