//! Finding a GPU, and what it can do.

use super::Gpu;
use crate::plan::Caps;
use crate::{Error, Result};
use std::ops::RangeInclusive;
use wgpu::{DeviceType, Features};

/// A GPU, or a software driver, that wgpu can reach.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Adapter {
    /// The name that its driver gives it.
    pub name: String,
    /// `vulkan`, `metal` or `dx12`.
    pub backend: String,
    /// The driver's name and version.
    pub driver: String,
    /// Whether it runs on the CPU, as Mesa's lavapipe does.
    pub software: bool,
    /// The size of the largest array.
    pub max_array_bytes: u64,
}

impl Adapter {
    fn describe(adapter: &wgpu::Adapter) -> Self {
        let info = adapter.get_info();
        Self {
            name: info.name,
            backend: info.backend.to_str().to_owned(),
            driver: format!("{} {}", info.driver, info.driver_info).trim().to_owned(),
            software: info.device_type == DeviceType::Cpu,
            max_array_bytes: adapter.limits().max_buffer_size,
        }
    }
}

/// The adapters that wgpu's environment variables allow, best first.
fn ranked() -> Result<Vec<wgpu::Adapter>> {
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    // No dispatch is indirect, and the debug flags slow shaders down. The environment can still ask for them.
    descriptor.flags = wgpu::InstanceFlags::empty();
    let descriptor = descriptor.with_env();
    let backends = descriptor.backends;
    let mut adapters = pollster::block_on(wgpu::Instance::new(descriptor).enumerate_adapters(backends));
    if adapters.is_empty() {
        return Err(Error::NoAdapter(match std::env::var("WGPU_BACKEND") {
            Ok(wanted) => format!("no GPU was found for WGPU_BACKEND={wanted}. Unset it, or: {ADVICE}"),
            Err(_) => format!("no GPU was found. {ADVICE}"),
        }));
    }
    let low_power = wgpu::PowerPreference::from_env() == Some(wgpu::PowerPreference::LowPower);
    adapters.sort_by_key(|adapter| {
        let info = adapter.get_info();
        let kind = match info.device_type {
            DeviceType::DiscreteGpu => u8::from(low_power),
            DeviceType::IntegratedGpu => u8::from(!low_power),
            DeviceType::VirtualGpu | DeviceType::Other => 2,
            DeviceType::Cpu => 3,
        };
        // Without DXC, DX12 has no subgroups or 16-bit types.
        (kind, info.backend == wgpu::Backend::Dx12)
    });
    if let Ok(wanted) = std::env::var("WGPU_ADAPTER_NAME") {
        let names: Vec<String> = adapters.iter().map(|adapter| adapter.get_info().name).collect();
        adapters.retain(|adapter| adapter.get_info().name.to_lowercase().contains(&wanted.to_lowercase()));
        if adapters.is_empty() {
            return Err(Error::NoAdapter(format!("WGPU_ADAPTER_NAME={wanted} matches none of: {}", names.join(", "))));
        }
    }
    Ok(adapters)
}

const ADVICE: &str = if cfg!(target_os = "macos") {
    "lazuli needs a Mac with Metal"
} else if cfg!(windows) {
    "Install your graphics card's driver, for Vulkan or DX12"
} else {
    "Install a Vulkan driver: your GPU vendor's, or Mesa, whose lavapipe runs on any CPU \
     (`apt install mesa-vulkan-drivers`, `dnf install mesa-vulkan-drivers` or `pacman -S vulkan-swrast`)"
};

/// Lists the adapters, best first. [`Device::new`](crate::Device::new) takes the first.
///
/// `WGPU_BACKEND`, `WGPU_ADAPTER_NAME` and `WGPU_POWER_PREF` narrow and order the list. If nothing is left, the error
/// says what to install.
pub fn adapters() -> Result<Vec<Adapter>> {
    Ok(ranked()?.iter().map(Adapter::describe).collect())
}

const MATRICES: Features =
    Features::EXPERIMENTAL_COOPERATIVE_MATRIX.union(Features::SHADER_F16).union(Features::SUBGROUP);

/// WGSL can spell only square fragments of 8 or 16.
fn matrix_side(adapter: &wgpu::Adapter) -> Option<usize> {
    use wgpu::CooperativeScalarType::{F16, F32};
    let listed = adapter.cooperative_matrix_properties();
    let has = |side| {
        listed.iter().any(|m| (m.m_size, m.n_size, m.k_size, m.ab_type, m.cr_type) == (side, side, side, F16, F32))
    };
    [16, 8].into_iter().find(|&side| has(side)).map(|side| side as usize)
}

/// Metal reports 4 to 64 for every GPU, but tells the real size once there is a pipeline.
fn subgroup_sizes(device: &wgpu::Device, info: &wgpu::AdapterInfo) -> RangeInclusive<usize> {
    let probe = || {
        let source = wgpu::ShaderSource::Wgsl("@compute @workgroup_size(128) fn main() {}".into());
        let module = &device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source });
        let (label, layout, entry_point, compilation_options, cache) = Default::default();
        let descriptor =
            wgpu::ComputePipelineDescriptor { label, layout, module, entry_point, compilation_options, cache };
        device.create_compute_pipeline(&descriptor).get_subgroup_size()
    };
    // Only Apple's own GPUs, the ones with matrix units, keep one size for all pipelines.
    let is_fixed = device.features().contains(MATRICES | Features::COMPUTE_PIPELINE_SUBGROUP_SIZE)
        && info.backend == wgpu::Backend::Metal;
    let (least, most) =
        is_fixed.then(probe).flatten().map_or((info.subgroup_min_size, info.subgroup_max_size), |size| (size, size));
    least as usize..=most as usize
}

/// Opens the best adapter, with all that it offers or, if `portable`, with WebGPU's defaults.
pub fn open(portable: bool) -> Result<(Gpu, Adapter, Caps)> {
    let adapter = ranked()?.swap_remove(0);
    let useful = Features::IMMEDIATES
        | Features::SUBGROUP
        | Features::SHADER_I16
        | Features::TIMESTAMP_QUERY
        | MATRICES
        | Features::COMPUTE_PIPELINE_SUBGROUP_SIZE;
    let (features, limits) = if portable {
        (Features::empty(), wgpu::Limits::default())
    } else {
        (adapter.features() & useful, adapter.limits())
    };
    let descriptor = wgpu::DeviceDescriptor {
        label: Some("lazuli"),
        required_features: features,
        required_limits: limits.clone(),
        // SAFETY: the one experimental feature is cooperative matrices, used only in a shape that the adapter lists.
        #[allow(unsafe_code)]
        experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
        ..Default::default()
    };
    let (device, queue) =
        pollster::block_on(adapter.request_device(&descriptor)).map_err(|error| Error::Device(error.to_string()))?;

    let (info, described) = (adapter.get_info(), Adapter::describe(&adapter));
    let aligned = |bytes: u64| bytes / Caps::WINDOW_ALIGNMENT * Caps::WINDOW_ALIGNMENT;
    let caps = Caps {
        max_buffer_bytes: aligned(limits.max_buffer_size),
        max_binding_bytes: aligned(limits.max_storage_buffer_binding_size.min(1 << 31)),
        // Metal has 29 places, and parameters may need one.
        max_bindings: limits.max_storage_buffers_per_shader_stage.min(28) as usize,
        max_workgroups: limits.max_compute_workgroups_per_dimension.into(),
        max_threads: limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x) as usize,
        // Older lavapipe silently ends all of a thread's loops after 65,535 iterations. The rest is left for the short
        // loops inside maths functions.
        max_iterations: if described.software { 1 << 15 } else { 1 << 22 },
        immediate_bytes: if features.contains(Features::IMMEDIATES) { limits.max_immediate_size } else { 0 },
        workgroup_bytes: limits.max_compute_workgroup_storage_size as usize,
        subgroups: features.contains(Features::SUBGROUP).then(|| subgroup_sizes(&device, &info)),
        matrix_side: features.contains(MATRICES).then(|| matrix_side(&adapter)).flatten(),
        int16: features.contains(Features::SHADER_I16),
        fuse: true,
        tuning: Default::default(),
    };
    Ok((Gpu::new(device, queue, &caps), described, caps))
}
