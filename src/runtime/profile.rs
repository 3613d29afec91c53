//! GPU time for each kernel, from timestamps.

use super::Gpu;
use super::gpu::Mapped;
use super::readback::map_on_submit;
use super::stream::MAX_BATCH;
use crate::{Error, Result};
use rustc_hash::FxHashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;
use wgpu::BufferUsages;

/// Where the GPU's time went, longest first. It prints as a table.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Profile {
    /// One entry for each kind and size of kernel.
    pub kernels: Vec<KernelTime>,
}

/// The dispatches of one kernel.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelTime {
    /// The kernel's name in a printed [`Plan`](crate::Plan).
    pub label: String,
    /// How often it ran.
    pub dispatches: u32,
    /// The time of all its dispatches.
    pub time: Duration,
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:>12} {:>10} {:>10}  kernel", "total µs", "dispatches", "each µs")?;
        self.kernels.iter().try_for_each(|KernelTime { label, dispatches, time }| {
            let micros = time.as_secs_f64() * 1e6;
            write!(f, "\n{micros:12.1} {dispatches:10} {:10.1}  {label}", micros / f64::from(*dispatches))
        })
    }
}

/// Times each dispatch in a pass of its own, since Metal has timestamps only at the ends of passes.
pub struct Profiler {
    queries: wgpu::QuerySet,
    resolved: wgpu::Buffer,
    staging: wgpu::Buffer,
    batch: Vec<Arc<str>>,
    totals: FxHashMap<Arc<str>, (u32, Duration)>,
}

impl Profiler {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        if !gpu.device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            return Err(Error::Invalid("this device has no timestamps, so it cannot be profiled".into()));
        }
        let count = 2 * MAX_BATCH as u32;
        Ok(Self {
            queries: gpu.device.create_query_set(&wgpu::QuerySetDescriptor {
                label: None,
                ty: wgpu::QueryType::Timestamp,
                count,
            }),
            resolved: gpu.create_buffer(8 * u64::from(count), BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC)?,
            staging: gpu.create_buffer(8 * u64::from(count), BufferUsages::MAP_READ | BufferUsages::COPY_DST)?,
            batch: Vec::new(),
            totals: FxHashMap::default(),
        })
    }

    pub fn time(&mut self, label: &Arc<str>) -> wgpu::ComputePassTimestampWrites<'_> {
        let first = 2 * self.batch.len() as u32;
        self.batch.push(label.clone());
        wgpu::ComputePassTimestampWrites {
            query_set: &self.queries,
            beginning_of_pass_write_index: Some(first),
            end_of_pass_write_index: Some(first + 1),
        }
    }

    pub fn resolve(&mut self, encoder: &mut wgpu::CommandEncoder) -> Option<Mapped> {
        let count = (!self.batch.is_empty()).then_some(2 * self.batch.len() as u32)?;
        encoder.resolve_query_set(&self.queries, 0..count, &self.resolved, 0);
        encoder.copy_buffer_to_buffer(&self.resolved, 0, &self.staging, 0, 8 * u64::from(count));
        Some(map_on_submit(encoder, &self.staging, wgpu::MapMode::Read))
    }

    pub fn collect(&mut self, gpu: &Gpu, mapped: &Mapped) -> Result<()> {
        gpu.wait_mapped(mapped, None)?;
        let view = self.staging.get_mapped_range(..).map_err(|error| Error::Device(error.to_string()))?;
        let ticks = bytemuck::pod_collect_to_vec::<u8, [u64; 2]>(&view);
        drop(view);
        self.staging.unmap();
        let tick = f64::from(gpu.queue.get_timestamp_period()) * 1e-9;
        for (label, [start, end]) in self.batch.drain(..).zip(ticks) {
            let total = self.totals.entry(label).or_default();
            *total = (total.0 + 1, total.1 + Duration::from_secs_f64(end.saturating_sub(start) as f64 * tick));
        }
        Ok(())
    }

    pub fn finish(self) -> Profile {
        let kernels = self.totals.into_iter().map(|(label, (dispatches, time))| KernelTime {
            label: label.to_string(),
            dispatches,
            time,
        });
        let mut kernels: Vec<_> = kernels.collect();
        kernels.sort_by_key(|kernel| std::cmp::Reverse(kernel.time));
        Profile { kernels }
    }
}
