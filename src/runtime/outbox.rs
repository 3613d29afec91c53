//! Recorded commands on their way to the queue.
//!
//! wgpu validates and encodes commands only when their encoder is finished. That and submitting them are most of what a
//! dispatch costs the host. So a long evaluation only records, and hands its batches over. Other threads finish them
//! in any order and submit them in the right one, while the caller goes on to its next evaluation.

use super::gpu::LOST;
use super::lock;
use crate::parallel;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, OnceLock};

/// A batch of commands, which may not have reached the queue yet.
#[derive(Clone)]
pub struct Submission(Arc<Batch>);

struct Batch {
    commands: Mutex<Commands>,
    /// It is set when the batch has left the outbox, to none if the device has failed.
    index: OnceLock<Option<wgpu::SubmissionIndex>>,
}

struct Commands {
    recorded: Option<wgpu::CommandEncoder>,
    finished: Option<wgpu::CommandBuffer>,
}

impl Commands {
    fn finish(&mut self) {
        if let Some(encoder) = self.recorded.take() {
            // A panic would end the process, on a thread that nobody joins. It is a failure of the device instead.
            self.finished = catch_unwind(AssertUnwindSafe(|| encoder.finish())).ok();
        }
    }
}

impl Batch {
    fn is_finished(&self) -> bool {
        self.commands.try_lock().is_ok_and(|commands| commands.recorded.is_none())
    }
}

struct Shared {
    /// Oldest first.
    waiting: Mutex<VecDeque<Arc<Batch>>>,
    /// Whoever holds this submits. It is gone once the outbox is, so that no other thread outlives that with the device.
    queue: Mutex<Option<wgpu::Queue>>,
    fault: Arc<OnceLock<String>>,
}

impl Shared {
    /// Submits the oldest batch for as long as it `is_due`, and finishes it if no other thread has.
    fn send_while(&self, is_due: impl Fn(&Batch) -> bool) {
        let queue = lock(&self.queue);
        let next = || lock(&self.waiting).pop_front_if(|batch| is_due(batch));
        while let Some(batch) = next() {
            let mut commands = lock(&batch.commands);
            commands.finish();
            // After a failure, the commands could read indices that were never checked.
            let finished = commands.finished.take().filter(|_| self.fault.get().is_none());
            let index = catch_unwind(AssertUnwindSafe(|| queue.as_ref()?.submit([finished?]))).ok().flatten();
            if index.is_none() {
                self.fault.get_or_init(|| LOST.to_owned());
            }
            batch.index.get_or_init(|| index);
        }
    }
}

pub struct Outbox(Arc<Shared>);

impl Outbox {
    /// Whatever goes wrong in it becomes the `fault` of the device.
    pub fn new(queue: &wgpu::Queue, fault: &Arc<OnceLock<String>>) -> Self {
        Self(Arc::new(Shared {
            waiting: Mutex::default(),
            queue: Mutex::new(Some(queue.clone())),
            fault: fault.clone(),
        }))
    }

    /// Adds a batch, which stays here until it is sent or handed over.
    pub fn add(&self, encoder: wgpu::CommandEncoder) -> Submission {
        let commands = Mutex::new(Commands { recorded: Some(encoder), finished: None });
        let batch = Arc::new(Batch { commands, index: OnceLock::new() });
        lock(&self.0.waiting).push_back(batch.clone());
        Submission(batch)
    }

    /// Has another thread see to `submission`.
    pub fn hand_over(&self, submission: &Submission) {
        let (shared, batch) = (self.0.clone(), submission.0.clone());
        parallel::spawn(move || {
            lock(&batch.commands).finish();
            shared.send_while(Batch::is_finished);
        });
    }

    /// Makes sure that `submission` has left, with all before it.
    pub fn send(&self, Submission(batch): &Submission) -> Option<wgpu::SubmissionIndex> {
        if batch.index.get().is_none() {
            // Finishing it needs no turn, so this thread does that while others are at the earlier ones.
            lock(&batch.commands).finish();
            self.0.send_while(|oldest| batch.index.get().is_none() || oldest.is_finished());
        }
        batch.index.get().cloned().flatten()
    }

    pub fn send_all(&self) {
        self.0.send_while(|_| true);
    }

    pub fn len(&self) -> usize {
        lock(&self.0.waiting).len()
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        self.send_all();
        lock(&self.0.queue).take();
    }
}
