//! Adapters for tests to plan for, whatever the machine has.

use super::{Caps, Class, Target};

/// Each has a name.
pub fn adapters() -> [(&'static str, Target); 4] {
    let webgpu = Caps {
        max_buffer_bytes: 4 << 30,
        max_binding_bytes: 128 << 20,
        max_bindings: 8,
        max_workgroups: 65_535,
        max_threads: 256,
        max_iterations: 1 << 22,
        immediate_bytes: 0,
        workgroup_bytes: 16 << 10,
        subgroups: None,
        matrix_side: None,
        byte_dots: false,
        rounds_halves: false,
        int16: false,
        fails_silently: false,
        unified_memory: false,
        is_software: false,
        guarded: false,
        is_on_trial: false,
        max_work: Class::Large.max_work(),
        class: Class::Large,
    };
    let apple = Caps {
        max_binding_bytes: 2 << 30,
        max_bindings: 28,
        max_threads: 1024,
        immediate_bytes: 256,
        workgroup_bytes: 32 << 10,
        subgroups: Some(32..=32),
        matrix_side: Some(8),
        rounds_halves: true,
        int16: true,
        ..webgpu.clone()
    };
    let nvidia = Caps { workgroup_bytes: 48 << 10, matrix_side: Some(16), byte_dots: true, ..apple.clone() };
    let amd = Caps { workgroup_bytes: 64 << 10, subgroups: Some(32..=64), ..nvidia.clone() };
    let class = Class::apple("Apple M4 Pro");
    let apple = Caps { class, max_work: class.max_work(), ..apple };
    [("webgpu", webgpu), ("apple", apple), ("nvidia", nvidia), ("amd", amd)]
        .map(|(name, caps)| (name, Target::new(caps)))
}
