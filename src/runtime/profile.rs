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
    /// Each dispatch, and its start and end in microseconds of the GPU's clock.
    timeline: Vec<(Arc<str>, [f64; 2])>,
}

impl Profile {
    /// Every dispatch on a timeline, as the JSON that Perfetto and `chrome://tracing` open.
    pub fn to_chrome_trace(&self) -> String {
        let origin = self.timeline.first().map_or(0.0, |first| first.1[0]);
        let events = self.timeline.iter().map(|(label, [start, end])| {
            serde_json::json!({ "name": **label, "ph": "X", "pid": 0, "tid": 0, "ts": start - origin, "dur": end - start })
        });
        serde_json::json!({ "traceEvents": Vec::from_iter(events) }).to_string()
    }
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
    timeline: Vec<(Arc<str>, [f64; 2])>,
}

impl Profiler {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        if !gpu.device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            return Err(Error::Invalid("this device has no timestamps, so it cannot be profiled".into()));
        }
        let count = 2 * MAX_BATCH as u32;
        Ok(Self {
            queries: gpu.watched(|| {
                gpu.device.create_query_set(&wgpu::QuerySetDescriptor {
                    label: None,
                    ty: wgpu::QueryType::Timestamp,
                    count,
                })
            }),
            resolved: gpu.create_buffer(8 * u64::from(count), BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC)?,
            staging: gpu.create_buffer(8 * u64::from(count), BufferUsages::MAP_READ | BufferUsages::COPY_DST)?,
            batch: Vec::new(),
            timeline: Vec::new(),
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

    pub fn has_times(&self) -> bool {
        !self.batch.is_empty()
    }

    pub fn resolve(&self, encoder: &mut wgpu::CommandEncoder) -> Mapped {
        let count = 2 * self.batch.len() as u32;
        encoder.resolve_query_set(&self.queries, 0..count, &self.resolved, 0);
        encoder.copy_buffer_to_buffer(&self.resolved, 0, &self.staging, 0, 8 * u64::from(count));
        map_on_submit(encoder, &self.staging, wgpu::MapMode::Read)
    }

    pub fn collect(&mut self, gpu: &Gpu, mapped: &Mapped) -> Result<()> {
        gpu.wait_mapped(mapped, None)?;
        let view = self.staging.get_mapped_range(..).map_err(|error| Error::Device(error.to_string()))?;
        let ticks = bytemuck::pod_collect_to_vec::<u8, [u64; 2]>(&view);
        drop(view);
        gpu.watched(|| self.staging.unmap());
        let tick = f64::from(gpu.queue.get_timestamp_period()) * 1e-3;
        let times = ticks.into_iter().map(|[start, end]| [start, end.max(start)].map(|ticks| ticks as f64 * tick));
        self.timeline.extend(self.batch.drain(..).zip(times));
        Ok(())
    }

    pub fn finish(self) -> Profile {
        let mut kernels: FxHashMap<&str, KernelTime> = FxHashMap::default();
        for (label, [start, end]) in &self.timeline {
            let new = || KernelTime { label: label.to_string(), dispatches: 0, time: Duration::ZERO };
            let kernel = kernels.entry(label).or_insert_with(new);
            kernel.dispatches += 1;
            kernel.time += Duration::from_secs_f64((end - start) * 1e-6);
        }
        let mut kernels: Vec<_> = kernels.into_values().collect();
        kernels.sort_by_key(|kernel| std::cmp::Reverse(kernel.time));
        Profile { kernels, timeline: self.timeline }
    }
}
