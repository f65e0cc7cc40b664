//! A group with one process for each device, started by `mpirun` or `srun`.

use anyhow::Result;

use super::group::Member;

/// Set by the launchers of Open MPI and MPICH, and by Slurm's for either.
const LAUNCHED: [&str; 3] = ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"];

pub fn is_launched() -> bool {
    LAUNCHED.iter().any(|name| std::env::var_os(name).is_some())
}

/// Runs `work` with this process's place in the job, and its rank among those on this machine.
#[cfg(feature = "mpi")]
pub fn join<T>(work: impl FnOnce(Member, usize) -> Result<T>) -> Result<T> {
    use anyhow::Context;
    use mpi::Threading;
    use mpi::collective::SystemOperation;
    use mpi::topology::SimpleCommunicator;
    use mpi::traits::{Communicator, CommunicatorCollectives};

    /// Holds a copy of the terms, as MPI's buffers must not overlap.
    struct World(Vec<f32>);

    impl super::group::AllReduce for World {
        fn sum(&mut self, values: &mut [f32]) -> Result<()> {
            values.clone_into(&mut self.0);
            SimpleCommunicator::world().all_reduce_into(&self.0, values, SystemOperation::sum());
            Ok(())
        }
    }

    // Other threads run, but only this one calls MPI.
    let (universe, provided) = mpi::initialize_with_threading(Threading::Funneled)
        .context("MPI was started twice in one process")?;
    anyhow::ensure!(provided >= Threading::Funneled, "this MPI library does not allow threads");
    let world = universe.world();
    let local_rank = world.split_shared(world.rank()).rank() as usize;
    let (rank, size) = (world.rank() as usize, world.size() as usize);
    if rank > 0 {
        log::set_max_level(log::LevelFilter::Error);
    }
    let result = work(Member { rank, size, link: Box::new(World(Vec::new())) }, local_rank);
    // Finalising would wait for the other ranks, and only an abort is sure to end them.
    result.or_else(|error| {
        crate::progress::report_failure(&error.context(format!("rank {rank}")));
        world.abort(1)
    })
}

#[cfg(not(feature = "mpi"))]
pub fn join<T>(work: impl FnOnce(Member, usize) -> Result<T>) -> Result<T> {
    let sizes = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];
    anyhow::ensure!(
        sizes.iter().all(|name| std::env::var_os(name).is_none_or(|size| size == "1")),
        "this trainer was built without MPI, so each rank would train alone; \
         build it with `--features mpi`"
    );
    work(Member::threads(1).remove(0), 0)
}
