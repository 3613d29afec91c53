//! Threads that finish command encoders.
//!
//! wgpu validates and translates commands when their encoder is finished, which takes longer than recording them. So
//! a long evaluation hands its full batches to these threads, and goes on recording.

use super::Gpu;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::thread::JoinHandle;

const THREADS: usize = 2;
/// The caller waits rather than leave more batches than this unsubmitted.
const MAX_WAITING: usize = 2 * THREADS;

struct Worker {
    encoders: Sender<wgpu::CommandEncoder>,
    finished: Receiver<wgpu::CommandBuffer>,
    thread: JoinHandle<()>,
}

/// Its threads start when they are first needed, take turns, and end with it.
#[derive(Default)]
pub struct Finisher {
    workers: Vec<Worker>,
    given: usize,
    taken: usize,
}

impl Finisher {
    /// Starts the threads, and says whether that worked.
    pub fn start(&mut self, gpu: &Arc<Gpu>) -> bool {
        while self.workers.len() < THREADS {
            let (gpu, (encoders, inbox), (outbox, finished)) = (gpu.clone(), channel(), channel());
            let finish = move |encoder: wgpu::CommandEncoder| drop(outbox.send(gpu.watched(|| encoder.finish())));
            let builder = std::thread::Builder::new().name("lazuli-finisher".into());
            let Ok(thread) = builder.spawn(move || inbox.into_iter().for_each(finish)) else { return false };
            self.workers.push(Worker { encoders, finished, thread });
        }
        true
    }

    pub fn give(&mut self, encoder: wgpu::CommandEncoder) {
        // If the thread has ended, `take` says so.
        let _ = self.workers[self.given % THREADS].encoders.send(encoder);
        self.given += 1;
    }

    /// The oldest batch, if it is finished or the caller `waits` for it. The device has failed if one is missing.
    pub fn take(&mut self, gpu: &Gpu, waits: bool) -> Option<wgpu::CommandBuffer> {
        let finished = &self.workers.get(self.taken % THREADS).filter(|_| self.taken < self.given)?.finished;
        let batch = match finished.try_recv() {
            Err(TryRecvError::Empty) if !waits && self.given - self.taken <= MAX_WAITING => return None,
            Ok(batch) => Some(batch),
            Err(_) => finished.recv().ok(),
        };
        self.taken += 1;
        if batch.is_none() {
            gpu.fail("wgpu panicked while it encoded commands");
        }
        batch
    }
}

impl Drop for Finisher {
    fn drop(&mut self) {
        for Worker { encoders, thread, .. } in self.workers.drain(..) {
            drop(encoders);
            let _ = thread.join();
        }
    }
}
