//! Commands that another thread makes ready for the queue.
//!
//! wgpu validates and encodes commands only when their encoder is finished, which is most of what a dispatch costs the
//! host. Encoders can be finished in any order, so a long evaluation shares that work among threads.

use super::lock;
use crate::parallel;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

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

pub struct Batch(Arc<Mutex<Commands>>);

impl Batch {
    pub fn start(encoder: wgpu::CommandEncoder) -> Self {
        let commands = Arc::new(Mutex::new(Commands { recorded: Some(encoder), finished: None }));
        let shared = commands.clone();
        parallel::spawn(move || lock(&shared).finish());
        Self(commands)
    }

    pub fn is_finished(&self) -> bool {
        self.0.try_lock().is_ok_and(|commands| commands.recorded.is_none())
    }

    /// The commands, unless finishing them failed. If no thread has begun on them, this one does the work.
    pub fn take(self) -> Option<wgpu::CommandBuffer> {
        let mut commands = lock(&self.0);
        commands.finish();
        commands.finished.take()
    }
}
