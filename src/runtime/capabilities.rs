//! What a device can do.

use super::Connection;
use crate::plan::{Caps, Class};
use crate::{Error, Result};
use std::ops::RangeInclusive;
use wgpu::{Features, Limits};

/// Less than the adapter offers, to try out what a program does on another kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Restriction {
    /// What every WebGPU adapter has: the default limits, and no features.
    WebGpu,
    /// What Metal gives on Apple silicon: 29 buffers, 32 KiB of workgroup memory, matrix units only for 8 by 8, no dot
    /// products of bytes, and no word of work that was killed. It takes Apple's tuning and, unless the GPU is a
    /// discrete one, uploads as to unified memory.
    Metal,
    /// Subgroups whose size is known only to lie in a range, as AMD's and Intel's drivers report it. The range is from
    /// half the true size to twice that size.
    VaryingSubgroups,
}

/// The stable features with which kernels run or compile faster, or that profiles need.
const USEFUL: Features = Features::IMMEDIATES
    .union(Features::SUBGROUP)
    .union(Features::SUBGROUP_BARRIER)
    .union(Features::SHADER_F16)
    .union(Features::SHADER_I16)
    .union(Features::TIMESTAMP_QUERY)
    .union(Features::PIPELINE_CACHE)
    .union(Features::COMPUTE_PIPELINE_SUBGROUP_SIZE);

pub const MATRICES: Features = Features::EXPERIMENTAL_COOPERATIVE_MATRIX
    .union(Features::SHADER_F16)
    .union(Features::SUBGROUP)
    .union(Features::SUBGROUP_BARRIER);

/// What lazuli can use of the stable features of `adapter`.
pub fn useful_features(adapter: &wgpu::Adapter, restriction: Option<Restriction>) -> Features {
    let shares_memory = has_unified_memory(&adapter.get_info(), restriction);
    adapter.features() & if shares_memory { USEFUL | Features::MAPPABLE_PRIMARY_BUFFERS } else { USEFUL }
}

/// Whether kernels are as fast on buffers that the host can write. Vulkan and DX12 may put those in slower memory.
fn has_unified_memory(info: &wgpu::AdapterInfo, restriction: Option<Restriction>) -> bool {
    is_like_metal(info, restriction) && info.device_type != wgpu::DeviceType::DiscreteGpu
}

fn is_like_metal(info: &wgpu::AdapterInfo, restriction: Option<Restriction>) -> bool {
    info.backend == wgpu::Backend::Metal || restriction == Some(Restriction::Metal)
}

pub fn useful_limits(adapter: &wgpu::Adapter) -> Limits {
    let most = adapter.limits();
    Limits {
        max_buffer_size: most.max_buffer_size,
        max_storage_buffer_binding_size: most.max_storage_buffer_binding_size,
        max_storage_buffers_per_shader_stage: most.max_storage_buffers_per_shader_stage,
        max_compute_workgroup_storage_size: most.max_compute_workgroup_storage_size,
        max_compute_invocations_per_workgroup: most.max_compute_invocations_per_workgroup,
        max_compute_workgroup_size_x: most.max_compute_workgroup_size_x,
        max_compute_workgroups_per_dimension: most.max_compute_workgroups_per_dimension,
        max_immediate_size: most.max_immediate_size,
        ..Default::default()
    }
}

pub fn restricted(features: Features, limits: Limits, restriction: Option<Restriction>) -> (Features, Limits) {
    match restriction {
        None | Some(Restriction::VaryingSubgroups) => (features, limits),
        Some(Restriction::WebGpu) => (Features::empty(), limits.or_worse_values_from(&Limits::default())),
        Some(Restriction::Metal) => {
            let metal = Limits {
                max_storage_buffers_per_shader_stage: 29,
                max_compute_workgroup_storage_size: 32 << 10,
                max_compute_workgroups_per_dimension: 65_535,
                ..limits.clone()
            };
            (features, limits.or_worse_values_from(&metal))
        }
    }
}

/// The first of `sides` for which the adapter multiplies square f16 matrices into f32.
fn matrix_side(adapter: &wgpu::Adapter, sides: &[u32]) -> Option<usize> {
    use wgpu::CooperativeScalarType::{F16, F32};
    let listed = adapter.cooperative_matrix_properties();
    let has = |side| {
        listed.iter().any(|m| (m.m_size, m.n_size, m.k_size, m.ab_type, m.cr_type) == (side, side, side, F16, F32))
    };
    sides.iter().find(|&&side| has(side)).map(|&side| side as usize)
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

/// Kernels take WebGPU's default limits on computing for granted.
fn check_least(limits: &Limits) -> Result<()> {
    macro_rules! check {
        ($($limit:ident),*) => {$(
            let (given, least) = (limits.$limit, Limits::default().$limit);
            if given < least {
                return Err(Error::Limit(format!("{} is {given}, and lazuli needs {least}", stringify!($limit))));
            }
        )*};
    }
    check!(
        max_storage_buffers_per_shader_stage,
        max_storage_buffer_binding_size,
        max_compute_invocations_per_workgroup,
        max_compute_workgroup_size_x,
        max_compute_workgroup_storage_size,
        max_compute_workgroups_per_dimension
    );
    Ok(())
}

fn class(info: &wgpu::AdapterInfo, restriction: Option<Restriction>, has_matrix_units: bool) -> Class {
    let is_apple = info.backend == wgpu::Backend::Metal && info.name.starts_with("Apple");
    match info.device_type {
        _ if is_apple || restriction == Some(Restriction::Metal) => Class::apple(&info.name),
        wgpu::DeviceType::DiscreteGpu | wgpu::DeviceType::Cpu => Class::Large,
        _ if has_matrix_units => Class::Large,
        _ => Class::Small,
    }
}

pub fn capabilities(
    Connection { adapter, device, .. }: &Connection,
    restriction: Option<Restriction>,
    guarded: bool,
) -> Result<Caps> {
    let (features, limits) = restricted(device.features(), device.limits(), restriction);
    check_least(&limits)?;
    let info = device.adapter_info();
    let like_metal = is_like_metal(&info, restriction);
    let aligned = |bytes: u64| bytes / Caps::WINDOW_ALIGNMENT * Caps::WINDOW_ALIGNMENT;
    // WGSL can spell only square fragments of 8 or 16.
    let sides = &[16, 8][usize::from(like_metal)..];
    let matrix_side = features.contains(MATRICES).then(|| matrix_side(adapter, sides)).flatten();
    // Metal has 29, and parameters may need one.
    let places = device.limits().max_storage_buffers_per_shader_stage.min(28);
    let subgroups = features.contains(Features::SUBGROUP).then(|| subgroup_sizes(device, &info));
    let widened = |sizes: RangeInclusive<usize>| (sizes.start() / 2).max(4)..=(sizes.end() * 2).min(128);
    let class = class(&info, restriction, adapter.features().contains(MATRICES));
    // A card without matrix units may be fifty times slower than a new one, and Windows allows two seconds.
    let may_be_weak = cfg!(windows) && class == Class::Large && matrix_side.is_none();
    Ok(Caps {
        max_buffer_bytes: aligned(limits.max_buffer_size),
        max_binding_bytes: aligned(limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(1 << 31)),
        max_bindings: limits.max_storage_buffers_per_shader_stage.min(places - u32::from(guarded)) as usize,
        max_workgroups: limits.max_compute_workgroups_per_dimension.into(),
        max_threads: limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x) as usize,
        // Older lavapipe silently ends all of a thread's loops after 65,535 iterations. The other half is a margin for
        // the passes that leave loops, which only loop kernels count exactly.
        max_iterations: if info.device_type == wgpu::DeviceType::Cpu { 1 << 15 } else { 1 << 22 },
        immediate_bytes: if features.contains(Features::IMMEDIATES) { limits.max_immediate_size } else { 0 },
        workgroup_bytes: limits.max_compute_workgroup_storage_size as usize,
        subgroups: if restriction == Some(Restriction::VaryingSubgroups) { subgroups.map(widened) } else { subgroups },
        matrix_side,
        // wgpu does not say. Metal has no such instruction, and elsewhere GPUs gained it before their matrix units.
        byte_dots: matrix_side.is_some() && !like_metal,
        // Nor does it say this. GPUs with matrix units for f16 have all of that format.
        rounds_halves: matrix_side.is_some(),
        int16: features.contains(Features::SHADER_I16),
        fails_silently: like_metal,
        unified_memory: has_unified_memory(&info, restriction) && features.contains(Features::MAPPABLE_PRIMARY_BUFFERS),
        is_software: info.device_type == wgpu::DeviceType::Cpu,
        guarded,
        is_on_trial: false,
        max_work: class.max_work() / if may_be_weak { 4 } else { 1 },
        class,
    })
}
