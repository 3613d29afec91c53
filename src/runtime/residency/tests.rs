//! A pool on a system that has a working set and residency sets, as macOS does.

use super::*;
use crate::Error;
use crate::runtime::pool::Usage;
use crate::runtime::{Gpu, System, capabilities, open};
use std::collections::HashSet;
use std::sync::mpsc::{Receiver, Sender, channel};

#[derive(Debug, PartialEq)]
enum Call {
    /// With the number of buffers that the set then has.
    Commit(usize),
    Request,
    End,
}

struct Recorder(HashSet<wgpu::Buffer>, Sender<Call>);

impl ResidencySet for Recorder {
    fn add(&mut self, buffer: &wgpu::Buffer) {
        assert!(self.0.insert(buffer.clone()));
    }

    fn remove(&mut self, buffer: &wgpu::Buffer) {
        assert!(self.0.remove(buffer));
    }

    fn clear(&mut self) {
        self.0.clear();
    }

    fn commit(&mut self) {
        let _ = self.1.send(Call::Commit(self.0.len()));
    }

    fn request(&mut self) {
        let _ = self.1.send(Call::Request);
    }

    fn end(&mut self) {
        let _ = self.1.send(Call::End);
    }
}

fn recorder() -> (Box<dyn ResidencySet>, Receiver<Call>) {
    let (sender, calls) = channel();
    (Box::new(Recorder(HashSet::new(), sender)), calls)
}

fn gpu_on(system: System) -> Arc<Gpu> {
    let connection = open(None, false).unwrap();
    let caps = capabilities(&connection, None, false).unwrap();
    Arc::new(Gpu::new(connection, &caps, system, None))
}

#[test]
fn the_set_holds_what_the_pool_does_and_an_evaluation_commits_at_most_once() {
    let (set, calls) = recorder();
    let gpu = gpu_on(System { residency: Some(set), working_set: None });
    let changes = || Vec::from_iter(calls.try_iter().filter(|call| *call != Call::Request));
    let evaluate = |sizes: [u64; 3]| {
        let _running = gpu.start_evaluation();
        sizes.map(|bytes| gpu.acquire(Usage::Storage, bytes).unwrap())
    };
    gpu.set_cap(u64::MAX);
    drop(evaluate([256, 512, 1024]));
    assert_eq!(changes(), [Call::Commit(3)]);
    let [kept, ..] = evaluate([256, 512, 1024]);
    assert_eq!(changes(), []);
    gpu.evict(0);
    assert_eq!(changes(), [Call::Commit(1)]);
    drop((kept, gpu));
    // The channel closes when the thread has ended.
    assert_eq!(Vec::from_iter(calls.iter().filter(|call| *call != Call::Request)), [Call::End, Call::Commit(0)]);
}

#[test]
fn a_thread_keeps_requesting_after_a_use() {
    let (set, calls) = recorder();
    let residency = Residency::start(set).unwrap();
    residency.note_use();
    assert_eq!([(); 2].map(|()| calls.recv_timeout(Duration::from_secs(60)).unwrap()), [Call::Request, Call::Request]);
}

#[test]
fn requests_end_once_after_some_minutes_without_use() {
    let ((set, calls), start) = (recorder(), Instant::now());
    let mut state = State { set, has_changes: false, last_use: Some(start), is_closed: false };
    [1, 170, 190, 200].into_iter().for_each(|seconds| state.renew(start + Duration::from_secs(seconds)));
    assert_eq!(Vec::from_iter(calls.try_iter()), [Call::Request, Call::Request, Call::End]);
}

#[test]
fn the_working_set_is_the_budget_unless_another_is_set() {
    let gpu = gpu_on(System { residency: None, working_set: Some(4096) });
    let fits = |bytes| !matches!(gpu.acquire(Usage::Storage, bytes), Err(Error::OutOfMemory { .. }));
    assert!(fits(4096) && !fits(8192));
    gpu.set_budget(Some(u64::MAX));
    assert!(fits(8192));
    gpu.set_budget(None);
    assert!(!fits(8192) && gpu.memory().pooled_bytes <= 4096);
}
