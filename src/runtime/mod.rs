//! Runs plans. This is the only part of the library that uses wgpu.

mod adapter;
mod capabilities;
mod copy;
mod counters;
mod deferred;
mod exchange;
mod faults;
mod first_batch;
mod gpu;
mod lease;
mod marker;
#[cfg(target_os = "macos")]
mod metal;
mod outbox;
mod pipelines;
mod pool;
mod profile;
mod readback;
mod rehearsal;
mod residency;
mod run;
mod runner;
mod scratch;
mod status;
mod stored_pipelines;
mod stored_tuning;
mod stream;
mod system;
mod upload;

pub use adapter::{Adapter, Connection, adapters, open};
pub use capabilities::{Restriction, capabilities, useful_features, useful_limits};
pub use counters::{Counters, Memory};
pub use deferred::Deferred;
pub use exchange::check_fits;
pub use faults::Fault;
pub use gpu::Gpu;
pub use lease::Lease;
pub use profile::{KernelTime, Profile};
pub use readback::{Fence, Readback};
pub use runner::{Executable, Input, Outputs, Runner};
pub use status::Status;
pub use stored_tuning::TuningFile;
pub use stream::MAX_IN_FLIGHT;
pub use system::System;
pub use upload::Source;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex whose contents stay valid if a holder panics.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
