//! Compiled shaders, cached by their text.

use super::Gpu;
use super::adapter::compiler_advice;
use crate::plan::{Checks, Kernel};
use crate::{Error, Result, parallel};
use lru::LruCache;
use rayon::prelude::*;
use std::num::{NonZeroU64, NonZeroUsize};
use std::sync::Arc;

const MAX_PIPELINES: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

pub struct Pipeline {
    pub pipeline: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
    /// Equal for pipelines that can share bind groups.
    pub layout_id: u64,
}

pub struct Pipelines(LruCache<Arc<Kernel>, Arc<Pipeline>>);

impl Pipelines {
    pub fn new() -> Self {
        Self(LruCache::new(MAX_PIPELINES))
    }

    /// The pipeline of each kernel. Those that are missing are compiled in parallel.
    pub fn get(&mut self, gpu: &Gpu, kernels: &[Arc<Kernel>]) -> Result<Vec<Arc<Pipeline>>> {
        let known: Vec<_> = kernels.iter().map(|kernel| self.0.get(kernel).cloned()).collect();
        let get = |(kernel, known): (&Arc<Kernel>, Option<_>)| known.map_or_else(|| compile(gpu, kernel), Ok);
        let pipelines: Vec<_> = parallel::run(|| kernels.par_iter().zip(known).map(get).collect::<Result<_>>())?;
        for (kernel, pipeline) in kernels.iter().zip(&pipelines) {
            self.0.put(kernel.clone(), pipeline.clone());
        }
        gpu.note(|memory| memory.pipelines = self.0.len());
        Ok(pipelines)
    }
}

pub fn compile(gpu: &Gpu, kernel: &Kernel) -> Result<Arc<Pipeline>> {
    let (wgsl, is_users) = (kernel.wgsl(), kernel.checks == Checks::All);
    let _span = tracing::debug_span!("compile_shader", %wgsl).entered();
    let buffer = |ty, has_dynamic_offset, min_binding_size| wgpu::BindingType::Buffer {
        ty,
        has_dynamic_offset,
        min_binding_size,
    };
    // With a minimum size in the layout, wgpu checks sizes once for each bind group, not at each dispatch.
    let least = NonZeroU64::new(16).filter(|_| !is_users);
    let storage = |&writes: &bool| buffer(wgpu::BufferBindingType::Storage { read_only: !writes }, false, least);
    let uniform = buffer(wgpu::BufferBindingType::Uniform, true, NonZeroU64::new(kernel.param_bytes.into()));
    let types = kernel.writes.iter().map(storage).chain(kernel.uniform.then_some(uniform));
    let entry = |(ty, binding)| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty,
        count: None,
    };
    let entries: Vec<_> = types.zip(0..).map(entry).collect();
    let flags = [kernel.uniform, is_users].into_iter().chain(kernel.writes.iter().copied());
    let layout_id = flags.fold(1, |id, flag| id << 1 | u64::from(flag));

    let device = &gpu.device;
    let mut shader = None;
    let mut create_with = |cache: Option<&wgpu::PipelineCache>| {
        let layout =
            device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries });
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: Some(&device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                label: None,
                bind_group_layouts: &[Some(&layout)],
                immediate_size: if kernel.uniform { 0 } else { kernel.param_bytes },
            })),
            module: shader.insert(module(device, &wgsl, kernel.checks)),
            entry_point: None,
            // Our own kernels write their workgroup memory before reading it.
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: is_users || kernel.checks == Checks::Trial,
                ..Default::default()
            },
            cache,
        });
        Arc::new(Pipeline { pipeline, layout, layout_id })
    };
    let create = || match &gpu.stored_pipelines {
        Some(stored) => stored.compile(device, (&wgsl, kernel.checks), |cache| create_with(Some(cache))),
        None => create_with(None),
    };
    let compiled =
        gpu.watched(|| gpu.scoped(wgpu::ErrorFilter::Internal, || gpu.scoped(wgpu::ErrorFilter::Validation, create)));
    gpu.healthy()?;
    gpu.count(|counters| counters.pipelines_created += 1);
    compiled.flatten().map_err(|error| {
        let messages = shader.into_iter().flat_map(|shader| pollster::block_on(shader.get_compilation_info()).messages);
        let details: String = messages.map(|message| message.message).collect();
        Error::Device(format!("a kernel did not compile: {error}{details}{}", compiler_advice(device)))
    })
}

fn module(device: &wgpu::Device, wgsl: &str, checks: Checks) -> wgpu::ShaderModule {
    let descriptor = wgpu::ShaderModuleDescriptor { label: None, source: wgpu::ShaderSource::Wgsl(wgsl.into()) };
    if checks == Checks::All {
        return device.create_shader_module(descriptor);
    }
    let bounds_checks = checks != Checks::Fewest;
    let checks = wgpu::ShaderRuntimeChecks { bounds_checks, force_loop_bounding: false, ..Default::default() };
    // SAFETY: every loop of our own kernels is bounded by sizes. Only products, attention, reductions and loops go
    // without checks of indices. An index from data has passed its own check before it gets there, and the tests run
    // them on a guarded device, where every other index is checked.
    #[allow(unsafe_code)]
    unsafe {
        device.create_shader_module_trusted(descriptor, checks)
    }
}
