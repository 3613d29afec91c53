//! Results that are still to come.

use crate::Result;
use crate::runtime::Readback;
use std::pin::Pin;
use std::task::{Context, Poll};

/// A result that is on its way. It is a future that works under any executor, and can be waited for without one.
#[must_use = "dropping it abandons the result"]
pub struct Pending<T>(Option<State<T>>);

type Finish<T> = Box<dyn FnOnce(Vec<Readback>) -> Result<T> + Send + Sync>;

enum State<T> {
    /// Bytes that have been submitted, and what makes the result of them.
    Submitted(Vec<Readback>, Finish<T>),
    OnThread(blocking::Task<Result<T>>),
}

const TAKEN: &str = "the result has already been taken";

impl<T: Send + 'static> Pending<T> {
    pub(super) fn submitted(pieces: Vec<Readback>, finish: Finish<T>) -> Self {
        Self(Some(State::Submitted(pieces, finish)))
    }

    pub(super) fn on_thread(work: impl FnOnce() -> Result<T> + Send + 'static) -> Self {
        Self(Some(State::OnThread(blocking::unblock(work))))
    }

    /// Whether [`Pending::wait`] would not have to wait for the GPU. It never blocks.
    pub fn is_ready(&self) -> bool {
        match self.0.as_ref().expect(TAKEN) {
            State::Submitted(pieces, _) => pieces.last().is_none_or(Readback::is_ready),
            State::OnThread(task) => task.is_finished(),
        }
    }

    /// Blocks until the result is there.
    pub fn wait(self) -> Result<T> {
        match self.0.expect(TAKEN) {
            State::Submitted(pieces, finish) => finish(pieces),
            State::OnThread(task) => pollster::block_on(task),
        }
    }
}

impl<T: Send + 'static> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let mut task = match self.0.take().expect(TAKEN) {
            // wgpu finishes nothing unless someone polls it, and an executor will not.
            State::Submitted(pieces, finish) => blocking::unblock(|| finish(pieces)),
            State::OnThread(task) => task,
        };
        let outcome = Pin::new(&mut task).poll(context);
        self.0 = outcome.is_pending().then_some(State::OnThread(task));
        outcome
    }
}
