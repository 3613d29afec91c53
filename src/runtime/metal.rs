//! The few calls to Metal that wgpu has no way to make.
#![allow(unsafe_code)]

use super::System;
use super::residency::ResidencySet;
use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::{NSObjectProtocol, ProtocolObject};
use objc2::{available, sel};
use objc2_foundation::NSProcessInfo;
use objc2_metal::{MTLAllocation, MTLDevice, MTLResidencySet, MTLResidencySetDescriptor};
use wgpu::hal::api::Metal;

pub fn system_version() -> String {
    autoreleasepool(|_| format!("macOS {}", NSProcessInfo::processInfo().operatingSystemVersionString()))
}

/// It is none for a device of another back end.
pub fn system(device: &wgpu::Device) -> Option<System> {
    // SAFETY: the device is only asked questions, and is not destroyed.
    let device = unsafe { device.as_hal::<Metal>() }?;
    let device = device.raw_device();
    // Virtual machines and older GPUs have no such sets, even on a system that does.
    let has_sets = available!(macos = 15.0) && device.respondsToSelector(sel!(newResidencySetWithDescriptor:error:));
    let new_set =
        || autoreleasepool(|_| device.newResidencySetWithDescriptor_error(&MTLResidencySetDescriptor::new()).ok());
    Some(System {
        working_set: Some(device.recommendedMaxWorkingSetSize()).filter(|&bytes| bytes > 0),
        residency: has_sets.then(new_set).flatten().map(|set| Box::new(MetalSet(set)) as _),
    })
}

struct MetalSet(Retained<ProtocolObject<dyn MTLResidencySet>>);

// SAFETY: a set belongs to no thread. It must not be used by two at once, and this type is not `Sync`.
unsafe impl Send for MetalSet {}

fn with_allocation(buffer: &wgpu::Buffer, call: impl FnOnce(&ProtocolObject<dyn MTLAllocation>)) {
    // SAFETY: the buffer is not destroyed, and its contents are not touched.
    if let Some(buffer) = unsafe { buffer.as_hal::<Metal>() } {
        autoreleasepool(|_| call(ProtocolObject::from_ref(buffer.raw_handle())));
    }
}

impl ResidencySet for MetalSet {
    fn add(&mut self, buffer: &wgpu::Buffer) {
        with_allocation(buffer, |allocation| self.0.addAllocation(allocation));
    }

    fn remove(&mut self, buffer: &wgpu::Buffer) {
        with_allocation(buffer, |allocation| self.0.removeAllocation(allocation));
    }

    fn clear(&mut self) {
        autoreleasepool(|_| self.0.removeAllAllocations());
    }

    fn commit(&mut self) {
        autoreleasepool(|_| self.0.commit());
    }

    fn request(&mut self) {
        autoreleasepool(|_| self.0.requestResidency());
    }

    fn end(&mut self) {
        autoreleasepool(|_| self.0.endResidency());
    }
}
