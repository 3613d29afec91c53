//! Recorded commands on their way to the queue.
//!
//! wgpu validates and encodes commands only when their encoder is finished. That and submitting them are most of what a
//! dispatch costs the host. So a long evaluation only records, and hands its batches over. Other threads finish them
//! in any order and submit them in the right one, while the caller goes on to its next evaluation.

use super::first_batch::FirstBatch;
use super::gpu::LOST;
use super::lock;
use crate::parallel;
use std::collections::VecDeque;
use std::iter::{from_fn, once};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, OnceLock};

/// A batch of commands, which may not have reached the queue yet.
#[derive(Clone, Default)]
pub struct Submission(Arc<Batch>);

impl Submission {
    /// Has `first_batch` told whether this found the GPU idle.
    pub fn report_to(&self, first_batch: &Arc<FirstBatch>) {
        self.0.first_batch.get_or_init(|| first_batch.clone());
    }
}

#[derive(Default)]
struct Batch {
    commands: Mutex<Commands>,
    /// It is set when the batch has left the outbox, to none if the device has failed.
    index: OnceLock<Option<wgpu::SubmissionIndex>>,
    first_batch: OnceLock<Arc<FirstBatch>>,
}

#[derive(Default)]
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

/// Submits `buffers`, and tells `first_batch` whether all earlier work had ended by then.
fn submit(
    queue: &wgpu::Queue,
    buffers: Vec<wgpu::CommandBuffer>,
    first_batch: Option<&Arc<FirstBatch>>,
) -> Option<wgpu::SubmissionIndex> {
    let Some(first_batch) = first_batch else { return queue.submit(buffers) };
    let ended = Arc::new(OnceLock::new());
    let signal = ended.clone();
    queue.on_submitted_work_done(move || _ = signal.set(()));
    // This runs the callbacks of the work that has ended.
    let index = queue.submit(buffers);
    first_batch.note_arrival(ended.get().is_some());
    index
}

struct Shared {
    /// Oldest first.
    waiting: Mutex<VecDeque<Arc<Batch>>>,
    /// Whoever holds this submits. It is gone once the outbox is, so that no other thread outlives that with the device.
    queue: Mutex<Option<wgpu::Queue>>,
    fault: Arc<OnceLock<String>>,
}

impl Shared {
    /// Submits the oldest batch for as long as it `is_due`, and finishes it if no other thread has. Finished ones that
    /// follow it go in the same submission.
    fn send_while(&self, is_due: impl Fn(&Batch) -> bool) {
        let queue = lock(&self.queue);
        let next_if = |is_taken: &dyn Fn(&Batch) -> bool| lock(&self.waiting).pop_front_if(|batch| is_taken(batch));
        while let Some(oldest) = next_if(&is_due) {
            lock(&oldest.commands).finish();
            let batches = Vec::from_iter(once(oldest).chain(from_fn(|| next_if(&Batch::is_finished))));
            let finished =
                Option::<Vec<_>>::from_iter(batches.iter().map(|batch| lock(&batch.commands).finished.take()));
            // After a failure, the commands could read indices that were never checked.
            let finished = finished.filter(|_| self.fault.get().is_none());
            let submit = || submit(queue.as_ref()?, finished?, batches[0].first_batch.get());
            let index = catch_unwind(AssertUnwindSafe(submit)).ok().flatten();
            if index.is_none() {
                self.fault.get_or_init(|| LOST.to_owned());
            }
            batches.iter().for_each(|batch| _ = batch.index.set(index.clone()));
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

    /// Gives a new `submission` its commands. They stay here until it is sent or handed over.
    pub fn add(&self, Submission(batch): &Submission, encoder: wgpu::CommandEncoder) {
        lock(&batch.commands).recorded = Some(encoder);
        lock(&self.0.waiting).push_back(batch.clone());
    }

    /// Has another thread see to `submission`.
    pub fn hand_over(&self, submission: &Submission) {
        let (shared, batch) = (self.0.clone(), submission.0.clone());
        parallel::spawn(move || {
            lock(&batch.commands).finish();
            shared.send_while(Batch::is_finished);
        });
    }

    /// Makes sure that `submission`, which has been added, has left, with all before it.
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
