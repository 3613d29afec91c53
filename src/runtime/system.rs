//! What the operating system offers beyond wgpu. Only macOS has any of it.

use super::residency::ResidencySet;

#[derive(Default)]
pub struct System {
    /// The bytes that the GPU can use without swapping, where allocating more would not fail.
    pub(super) working_set: Option<u64>,
    pub(super) residency: Option<Box<dyn ResidencySet>>,
}

impl System {
    #[cfg(target_os = "macos")]
    pub fn of(device: &wgpu::Device) -> Self {
        super::metal::system(device).unwrap_or_default()
    }

    #[cfg(not(target_os = "macos"))]
    pub fn of(_: &wgpu::Device) -> Self {
        Self::default()
    }
}
