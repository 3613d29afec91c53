//! Reading arrays back to the host.

use super::{Array, Device, Element, Pending};
use crate::Result;
use crate::runtime::Readback;
use std::ops::Range;

/// Large arrays come back in pieces, so that a blocking read needs only two staging buffers of this size.
const PIECE_BYTES: u64 = 1 << 25;

impl Array {
    /// The pieces of this array's bytes, for reading it as `T`.
    #[track_caller]
    fn pieces<T: Element>(&self) -> impl Iterator<Item = Range<u64>> + use<T> {
        assert!(T::DTYPE == self.dtype, "cannot read {self:?} as {}: use `astype` first", T::DTYPE);
        let cut =
            |all: Range<u64>, most: u64| all.clone().step_by(most as usize).map(move |at| at..all.end.min(at + most));
        let buffers = cut(0..self.bytes(), self.device().target().caps.buffer_bytes(self.bytes()));
        buffers.flat_map(move |buffer| cut(buffer, PIECE_BYTES))
    }

    /// Computes the array and gives its elements in row-major order.
    ///
    /// It waits for the work that makes this array, not for work submitted after it. `T` must match the dtype.
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let (mut pieces, device) = (self.pieces::<T>(), self.device());
        let (stored, mut current) = device.evaluate(&[self.id()], true, |runner, mut stored| {
            let first = pieces.next().map(|piece| runner.read(&stored[0].buffer, piece)).transpose()?;
            Ok((stored.remove(0), first))
        })?;
        let _span = tracing::debug_span!("read", bytes = self.bytes()).entered();
        stored.checks.wait()?;
        let mut values = Vec::with_capacity(self.size());
        while let Some(readback) = current {
            current = pieces.next().map(|piece| device.engine()?.runner.read(&stored.buffer, piece)).transpose()?;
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

    /// Submits the work that computes and reads the array, and returns without waiting for the GPU.
    ///
    /// Planning, compiling and uploading still happen on this thread, after any other thread's. Where even that is too
    /// long, use [`Array::to_vec_in_background`].
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let reading = (gpu.arange(3) * 2).to_vec_async::<i32>()?;
    /// // ... other work ...
    /// assert_eq!(reading.wait()?, [0, 2, 4]); // or `reading.await`
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn to_vec_async<T: Element>(&self) -> Result<Pending<Vec<T>>> {
        let pieces = self.pieces::<T>();
        self.device().evaluate(&[self.id()], true, |runner, mut stored| {
            let stored = stored.remove(0);
            let pieces = pieces.map(|piece| runner.read(&stored.buffer, piece)).collect::<Result<_>>()?;
            let checks = stored.checks;
            let finish = move |pieces: Vec<Readback>| {
                checks.wait()?;
                let mut values = Vec::new();
                pieces.iter().try_for_each(|piece| piece.wait(|bytes| T::extend(&mut values, bytes)))?;
                Ok(values)
            };
            Ok(Pending::submitted(pieces, Box::new(finish)))
        })
    }

    /// [`Array::to_vec`] on another thread. This one never blocks, whatever has to be compiled, loaded or waited for.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let pending = gpu.arange(1000).sum(..).to_vec_in_background::<i32>();
    /// while !pending.is_ready() {
    ///     // ... draw a frame ...
    /// }
    /// assert_eq!(pending.wait()?, [499_500]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn to_vec_in_background<T: Element>(&self) -> Pending<Vec<T>> {
        let (array, _) = (self.clone(), self.pieces::<T>());
        Pending::on_thread(move || array.to_vec())
    }
}

impl Device {
    /// [`Device::eval`] on another thread, like [`Array::to_vec_in_background`].
    #[track_caller]
    pub fn eval_in_background<'a>(&self, arrays: impl IntoIterator<Item = &'a Array>) -> Pending<()> {
        let (device, arrays) = (self.clone(), Vec::from_iter(arrays.into_iter().cloned()));
        self.ids(&arrays);
        Pending::on_thread(move || device.eval(&arrays))
    }
}
