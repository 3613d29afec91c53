//! The buffers of one array, on loan from the pool.

use super::Gpu;
use super::outbox::Submission;
use super::pool::Key;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

/// A buffer that goes back to the pool when it is dropped, and any more that its array takes.
pub struct Lease {
    pub(super) gpu: Arc<Gpu>,
    pub(super) key: Key,
    pub(super) buffer: wgpu::Buffer,
    pub(super) evaluation: u64,
    /// The submission of a read through it that was given up before it arrived.
    pub(super) abandoned: Mutex<Option<Submission>>,
    /// Whether no command has ever named the buffer.
    pub(super) is_unused: AtomicBool,
    /// How many bytes fewer were asked for.
    pub(super) slack: u64,
    pub(super) rest: Vec<Lease>,
}

impl Lease {
    pub(super) fn id(&self) -> u64 {
        self.key.id
    }

    pub(super) fn bytes(&self) -> u64 {
        self.key.bytes
    }

    /// The size of the buffer that it stands in for, or else its own.
    pub(super) fn wanted_bytes(&self) -> u64 {
        self.bytes() - self.slack
    }

    pub(super) fn is_stand_in(&self) -> bool {
        self.slack > 0
    }

    /// Notes that commands may name its own buffer from now on, and tells whether none did before.
    pub(super) fn start_using(&self) -> bool {
        self.is_unused.swap(false, Ordering::Relaxed)
    }

    /// Its buffers, each with the offset in the array at which it starts.
    pub(super) fn pieces(&self) -> impl Iterator<Item = (&Lease, u64)> {
        [self].into_iter().chain(&self.rest).zip(0..).map(|(piece, number)| (piece, number * self.gpu.piece_bytes))
    }

    /// The buffer that has the byte at `offset` of the array, and where that is in it.
    pub(super) fn locate(&self, offset: u64) -> (&Lease, u64) {
        let (piece, start) = self.pieces().take_while(|piece| piece.1 <= offset).last().expect("the first starts at 0");
        (piece, offset - start)
    }

    /// The buffers that have the first `bytes` of the array, each with its range of those.
    pub(super) fn covering(&self, bytes: u64) -> impl Iterator<Item = (&Lease, Range<u64>)> {
        let most = if self.rest.is_empty() { bytes } else { self.gpu.piece_bytes };
        self.pieces().map(move |(piece, start)| (piece, start..bytes.min(start + most)))
    }

    pub(super) fn gpu(&self) -> &Gpu {
        &self.gpu
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.gpu.take_back(self);
    }
}
