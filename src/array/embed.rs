//! Living on an application's own wgpu device.

use super::evaluate::{Data, Stored};
use super::{Array, Device, Options, count};
use crate::runtime::{Connection, check_fits, useful_features, useful_limits};
use crate::{DType, Error, Result};
use std::sync::Arc;

impl Device {
    /// Computes on a device that the application made from `adapter`, and submits to its queue.
    ///
    /// WebGPU's default limits and no features are enough; [`Device::wanted_features`] and [`Device::wanted_limits`]
    /// make it faster. The device's callbacks are left alone, and lazuli's errors never reach them.
    ///
    /// ```
    /// use lazuli::{Device, Options, wgpu};
    /// # let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
    /// # let adapter = pollster::block_on(instance.request_adapter(&Default::default()))?;
    /// let (device, queue) = pollster::block_on(adapter.request_device(&wgpu::DeviceDescriptor {
    ///     required_features: Device::wanted_features(&adapter),
    ///     required_limits: Device::wanted_limits(&adapter),
    ///     ..Default::default()
    /// }))?;
    /// let gpu = Device::from_wgpu(&adapter, &device, &queue, Options::default())?;
    /// let vertices = gpu.linspace(-1.0, 1.0, 300).to_buffer(wgpu::BufferUsages::VERTEX)?;
    /// assert_eq!(vertices.size(), 1200);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn from_wgpu(
        adapter: &wgpu::Adapter,
        device: &wgpu::Device,
        queue: &wgpu::Queue,
        options: Options,
    ) -> Result<Self> {
        let (adapter, device, queue) = (adapter.clone(), device.clone(), queue.clone());
        Self::on(Connection { adapter, device, queue, is_borrowed: true }, options)
    }

    /// The features of `adapter` that lazuli can use.
    ///
    /// It also uses `EXPERIMENTAL_COOPERATIVE_MATRIX`, for large products of half types, if the device has it. That one
    /// is not listed here, because only `unsafe` code can request it.
    pub fn wanted_features(adapter: &wgpu::Adapter) -> wgpu::Features {
        useful_features(adapter, None)
    }

    /// WebGPU's default limits, with those that lazuli gains from raised as far as `adapter` allows.
    pub fn wanted_limits(adapter: &wgpu::Adapter) -> wgpu::Limits {
        useful_limits(adapter)
    }

    /// An array of what `buffer` holds from `offset` on, once the work already submitted to the queue has run.
    ///
    /// It is copied on the GPU, so the buffer can be reused at once. The buffer needs `COPY_SRC`. Copies move whole
    /// words: the offset is a multiple of 4, and the buffer must reach to the end of the array's last word.
    #[track_caller]
    pub fn from_buffer(
        &self,
        buffer: &wgpu::Buffer,
        offset: u64,
        shape: impl AsRef<[usize]>,
        dtype: DType,
    ) -> Result<Array> {
        let bytes = (count(shape.as_ref()) * dtype.size()) as u64;
        check_fits(bytes.next_multiple_of(4), buffer, offset)?;
        let buffer = Arc::new(self.engine()?.runner.import(buffer, offset, bytes)?);
        Ok(self.leaf(Data::Stored(Stored { buffer, checks: Default::default() }), dtype, shape.as_ref()))
    }
}

impl Array {
    /// Computes the array and copies it, row-major, into `buffer` from `offset` on. Work that is submitted to the queue
    /// afterwards sees it.
    ///
    /// The buffer needs `COPY_DST`, and the offset and the array's bytes must be multiples of 4. It waits for the GPU
    /// only if the array depends on indices that have yet to be checked.
    pub fn copy_to_buffer(&self, buffer: &wgpu::Buffer, offset: u64) -> Result<()> {
        if !self.bytes().is_multiple_of(4) {
            return Err(Error::Invalid(format!("{self:?} is no whole number of words: pad it, or use `to_buffer`")));
        }
        check_fits(self.bytes(), buffer, offset)?;
        let stored = self.checked_value()?;
        self.device().engine()?.runner.export(&stored.buffer, self.bytes(), buffer, offset)
    }

    /// Like [`Array::copy_to_buffer`], into a new buffer with `usage` and `COPY_DST` that is yours to keep. Its size is
    /// rounded up to whole words.
    pub fn to_buffer(&self, usage: wgpu::BufferUsages) -> Result<wgpu::Buffer> {
        let (stored, bytes) = (self.checked_value()?, self.bytes().next_multiple_of(4));
        let runner = &mut self.device().engine()?.runner;
        let buffer = runner.create_buffer(bytes, usage | wgpu::BufferUsages::COPY_DST)?;
        runner.export(&stored.buffer, bytes, &buffer, 0).map(|()| buffer)
    }

    fn checked_value(&self) -> Result<Stored> {
        let stored = self.device().evaluate(&[self.id()], false, |_, mut stored| Ok(stored.remove(0)))?;
        stored.checks.wait().map(|()| stored)
    }
}
