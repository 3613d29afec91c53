//! Reading arrays back to the host.

use super::suspicion::Suspicion;
use super::{Array, Element};
use crate::Result;
use crate::runtime::{Readback, lock};
use std::marker::PhantomData;
use std::ops::Range;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

/// Large arrays come back in pieces, so that a blocking read needs only two staging buffers of this size.
const PIECE_BYTES: u64 = 1 << 25;

impl Array {
    /// The pieces of this array's bytes, for reading it as `T`.
    #[track_caller]
    fn pieces<T: Element>(&self) -> impl Iterator<Item = Range<u64>> + use<T> {
        assert!(T::DTYPE == self.dtype, "cannot read {self:?} as {}: use `astype` first", T::DTYPE);
        let bytes = (self.size() * self.dtype.size()) as u64;
        (0..bytes).step_by(PIECE_BYTES as usize).map(move |start| start..bytes.min(start + PIECE_BYTES))
    }

    /// Computes the array and gives its elements in row-major order.
    ///
    /// It waits for the work that makes this array, not for work submitted after it. `T` must match the dtype.
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let (mut pieces, device) = (self.pieces::<T>(), self.device());
        let (stored, mut current) = device.evaluate(&[self.id()], |runner, mut stored| {
            let first = pieces.next().map(|piece| runner.read(&stored[0].buffer, piece)).transpose()?;
            Ok((stored.remove(0), first))
        })?;
        stored.suspicion.verdict()?;
        let mut values = Vec::with_capacity(self.size());
        while let Some(readback) = current {
            current =
                pieces.next().map(|piece| lock(&device.0.engine).runner.read(&stored.buffer, piece)).transpose()?;
            readback.wait(|bytes| T::extend(&mut values, bytes))?;
        }
        Ok(values)
    }

    /// The value of an array of one element.
    #[track_caller]
    pub fn item<T: Element>(&self) -> Result<T> {
        assert!(self.size() == 1, "item: {self:?} does not have exactly one element");
        Ok(self.to_vec()?[0])
    }

    /// Starts computing and reading the array, and returns without waiting.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let reading = (gpu.arange(3) * 2).to_vec_async::<i32>()?;
    /// // ... other work ...
    /// assert_eq!(reading.wait()?, [0, 2, 4]); // or `reading.await`
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn to_vec_async<T: Element>(&self) -> Result<Reading<T>> {
        let pieces = self.pieces::<T>();
        self.device().evaluate(&[self.id()], |runner, mut stored| {
            let stored = stored.remove(0);
            let pieces = pieces.map(|piece| runner.read(&stored.buffer, piece)).collect::<Result<_>>()?;
            Ok(Reading { pieces, suspicion: stored.suspicion, waker: None, element: PhantomData })
        })
    }
}

/// An array's elements, on their way to the host. It is a future that works under any executor.
#[must_use = "dropping a reading abandons it"]
pub struct Reading<T> {
    pieces: Arc<[Readback]>,
    suspicion: Suspicion,
    /// Whom the helper thread wakes, once there is one.
    waker: Option<Arc<Mutex<Waker>>>,
    element: PhantomData<fn() -> T>,
}

impl<T: Element> Reading<T> {
    /// Whether the elements have arrived. It never blocks.
    pub fn is_ready(&self) -> bool {
        self.pieces.last().is_none_or(Readback::is_ready)
    }

    /// Blocks until the elements have arrived.
    pub fn wait(self) -> Result<Vec<T>> {
        self.collect()
    }

    fn collect(&self) -> Result<Vec<T>> {
        self.suspicion.verdict()?;
        let mut values = Vec::new();
        self.pieces.iter().try_for_each(|piece| piece.wait(|bytes| T::extend(&mut values, bytes)))?;
        Ok(values)
    }
}

impl<T: Element> Future for Reading<T> {
    type Output = Result<Vec<T>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if let Some(waker) = &self.waker {
            lock(waker).clone_from(context.waker());
        }
        if self.is_ready() {
            return Poll::Ready(self.collect());
        }
        if self.waker.is_none() {
            // wgpu finishes nothing unless someone polls it, and an executor will not.
            let (pieces, waker) = (self.pieces.clone(), Arc::new(Mutex::new(context.waker().clone())));
            self.waker = Some(waker.clone());
            std::thread::spawn(move || {
                let _ = pieces[pieces.len() - 1].wait(|_| ());
                drop(pieces);
                lock(&waker).wake_by_ref();
            });
        }
        Poll::Pending
    }
}
