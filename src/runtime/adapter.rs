//! Finding a GPU.

use super::capabilities::{MATRICES, Restriction, restricted, useful_features};
use crate::{Error, Result};
use wgpu::DeviceType;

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
    /// The size of the largest array that is one buffer. A larger one takes several.
    pub max_array_bytes: u64,
}

impl Adapter {
    fn describe(info: wgpu::AdapterInfo, max_array_bytes: u64) -> Self {
        let driver = format!("{} {}", info.driver, info.driver_info).trim().to_owned();
        // Metal's driver is part of the system, and has no version of its own.
        #[cfg(target_os = "macos")]
        let driver = if info.backend == wgpu::Backend::Metal { super::metal::system_version() } else { driver };
        Self {
            name: info.name,
            backend: info.backend.to_str().to_owned(),
            driver,
            software: info.device_type == DeviceType::Cpu,
            max_array_bytes,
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
    Ok(ranked()?
        .iter()
        .map(|adapter| Adapter::describe(adapter.get_info(), adapter.limits().max_buffer_size))
        .collect())
}

/// What to do about a kernel that does not compile, if `device` may have Direct3D's old compiler. wgpu does not say
/// which it found, but only the new one gives subgroups.
pub(super) fn compiler_advice(device: &wgpu::Device) -> &'static str {
    let is_dx12 = device.adapter_info().backend == wgpu::Backend::Dx12;
    match is_dx12 && !device.features().contains(wgpu::Features::SUBGROUP) {
        true => "\nDX12 needs the DXC compiler: put dxcompiler.dll beside the program, or install a Vulkan driver",
        false => "",
    }
}

/// An open device, lazuli's own or borrowed from an application.
pub struct Connection {
    pub adapter: wgpu::Adapter,
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub is_borrowed: bool,
}

impl Connection {
    /// Whether lazuli's tests are run on this kind of driver: NVIDIA's for Vulkan, or lavapipe.
    pub fn is_tested(&self) -> bool {
        let info = self.device.adapter_info();
        info.backend == wgpu::Backend::Vulkan && ["NVIDIA", "llvmpipe"].iter().any(|name| info.driver.starts_with(name))
    }

    pub fn describe(&self, max_array_bytes: u64) -> Adapter {
        Adapter::describe(self.device.adapter_info(), max_array_bytes)
    }
}

/// The best adapter, and a device of it with all that lazuli can use under `restriction`.
pub fn open(restriction: Option<Restriction>, guarded: bool) -> Result<Connection> {
    let adapter = ranked()?.swap_remove(0);
    let features = useful_features(&adapter, restriction) | adapter.features() & MATRICES;
    let (features, mut limits) = restricted(features, adapter.limits(), restriction);
    if guarded {
        // So that guards take no binding from what the restriction allows.
        limits.max_storage_buffers_per_shader_stage = adapter.limits().max_storage_buffers_per_shader_stage;
        limits.max_buffers_and_acceleration_structures_per_shader_stage =
            adapter.limits().max_buffers_and_acceleration_structures_per_shader_stage;
    }
    let descriptor = wgpu::DeviceDescriptor {
        label: Some("lazuli"),
        required_features: features,
        required_limits: limits,
        // SAFETY: the one experimental feature is cooperative matrices, used only in a shape that the adapter lists.
        #[allow(unsafe_code)]
        experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
        ..Default::default()
    };
    let (device, queue) =
        pollster::block_on(adapter.request_device(&descriptor)).map_err(|error| Error::Device(error.to_string()))?;
    Ok(Connection { adapter, device, queue, is_borrowed: false })
}
