//! The processes of a job: starting them, keeping them in step, and ending them together.

use mpi::Threading;
use mpi::topology::{Process, SimpleCommunicator};
use mpi::traits::{Communicator, Destination, Source};
use std::fmt::Display;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

/// How long a failing rank gives `mpirun` to pass on its error. Aborting discards what has not been passed on.
const TIME_TO_REPORT: Duration = Duration::from_millis(200);

/// All the processes that `mpirun` started, as one of them sees it. It stays on the thread that called [`run`].
///
/// Its operations evaluate their arrays and wait for the other ranks, so they cannot be used in a traced function.
pub struct Group {
    pub(super) world: SimpleCommunicator,
    local_rank: usize,
}

/// Starts MPI, calls `job` with the group, and gives its result once every rank has one. Without `mpirun`, the group
/// has this process alone.
///
/// If `job` fails or panics on any rank, that rank prints why, and **every process exits** with a failure. So no rank
/// is left waiting for another. MPI can start only once in a process, and a second call panics.
#[track_caller]
pub fn run<T, E: Display>(job: impl FnOnce(&Group) -> Result<T, E>) -> T {
    // The library has threads of its own, which never call MPI.
    let (universe, _) = mpi::initialize_with_threading(Threading::Funneled).expect("run: MPI has been started before");
    let world = universe.world();
    let group = Group { local_rank: world.split_shared(world.rank()).rank() as usize, world };
    let outcome = catch_unwind(AssertUnwindSafe(|| job(&group).inspect(|_| group.agree_with_all("has finished"))));
    let cause = match outcome {
        Ok(Ok(result)) => return result,
        Ok(Err(error)) => format!("{error:#}"),
        Err(_) => "it panicked".to_owned(),
    };
    let _ = std::io::stderr().write_all(format!("error: rank {} failed: {cause}\n", group.rank()).as_bytes());
    std::thread::sleep(TIME_TO_REPORT);
    group.world.abort(1)
}

impl Group {
    /// This process's number, from 0 up to the size.
    pub fn rank(&self) -> usize {
        self.world.rank() as usize
    }

    /// How many processes there are.
    pub fn size(&self) -> usize {
        self.world.size() as usize
    }

    /// This process's number among those on its own machine.
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }

    #[track_caller]
    pub(super) fn process(&self, rank: usize) -> Process<'_> {
        assert!(rank < self.size(), "there is no rank {rank} in a group of {}", self.size());
        self.world.process_at_rank(rank as i32)
    }

    #[track_caller]
    pub(super) fn agree_with_all(&self, action: &str) {
        self.agree(&Vec::from_iter((0..self.size()).filter(|&rank| rank != self.rank())), action);
    }

    /// Tells `others` what this rank is about to do, and panics unless they say the same.
    ///
    /// MPI itself would wait for ever, or mix up unrelated bytes. Every operation starts with these messages, and so
    /// does the end of the job, so a rank that is in another operation still answers.
    #[track_caller]
    pub(super) fn agree(&self, others: &[usize], action: &str) {
        let processes = Vec::from_iter(others.iter().map(|&rank| self.process(rank)));
        let answers = mpi::request::scope(|scope| {
            let sent = Vec::from_iter(processes.iter().map(|other| other.immediate_send(scope, action.as_bytes())));
            let answers = Vec::from_iter(processes.iter().map(|other| other.receive_vec::<u8>().0));
            sent.into_iter().for_each(|request| request.wait_without_status());
            answers
        });
        if let Some((other, answer)) = others.iter().zip(answers).find(|(_, answer)| answer != action.as_bytes()) {
            let (own, answer) = (self.rank(), String::from_utf8_lossy(&answer));
            panic!("the ranks are out of step: rank {own} {action}, and rank {other} {answer}");
        }
    }
}
