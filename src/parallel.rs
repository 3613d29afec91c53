//! The library's own threads.

use rayon::{ThreadPool, ThreadPoolBuilder};
use std::sync::LazyLock;

static THREADS: LazyLock<ThreadPool> = LazyLock::new(|| {
    ThreadPoolBuilder::new().thread_name(|i| format!("lazuli-{i}")).build().expect("threads can be started")
});

/// Starts `work` on a thread that only lazuli uses, whenever one is free.
pub fn spawn(work: impl FnOnce() + Send + 'static) {
    THREADS.spawn(work);
}

/// Runs `work`, whose parallel iterators then use threads that only lazuli uses.
///
/// The caller may hold a device's lock. Rayon's global threads could all be waiting for that lock, and a rayon thread
/// that waits for `work` itself would meanwhile start another task, which could want it too.
pub fn run<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    if rayon::current_thread_index().is_none() || THREADS.current_thread_index().is_some() {
        return THREADS.install(work);
    }
    std::thread::scope(|scope| scope.spawn(|| THREADS.install(work)).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
