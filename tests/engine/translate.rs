//! WGSL into each back end's language, with the options that wgpu's back ends give naga.

use naga::back::{hlsl, msl, spv};
use naga::proc::{BoundsCheckPolicies, BoundsCheckPolicy};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use naga::{AddressSpace, Module, StorageAccess};

const CLAMPED: BoundsCheckPolicies = BoundsCheckPolicies {
    index: BoundsCheckPolicy::Restrict,
    buffer: BoundsCheckPolicy::Restrict,
    image_load: BoundsCheckPolicy::Restrict,
    binding_array: BoundsCheckPolicy::Unchecked,
};

/// Checks that `source` translates for every back end that could be given it, and gives its SPIR-V and MSL.
pub fn translate(source: &str) -> (Vec<u32>, Option<String>) {
    let module =
        naga::front::wgsl::parse_str(source).unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)));
    // DX12 has no matrix units, so it is never given a kernel for them.
    let for_direct3d = !source.contains("wgpu_cooperative_matrix");
    let direct3d_has = if for_direct3d { hlsl::supported_capabilities() } else { Capabilities::all() };
    let everywhere = msl::supported_capabilities() & spv::supported_capabilities() & direct3d_has;
    let info = Validator::new(ValidationFlags::all(), everywhere).validate(&module);
    let info = info.unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)));

    // Metal's matrix units have only the small fragments.
    let msl = (!source.contains("coop_mat16x16")).then(|| metal(&module, &info));
    if for_direct3d {
        direct3d(&module, &info);
    }
    let vulkan = spv::Options {
        lang_version: (1, 6),
        flags: spv::WriterFlags::FORCE_POINT_SIZE,
        bounds_check_policies: CLAMPED,
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        ..Default::default()
    };
    (spv::write_vec(&module, &info, &vulkan, None).unwrap(), msl)
}

/// The MSL of shader `number` as C++ that can follow `metal.hpp` and other shaders.
pub fn as_cpp(msl: &str, number: usize) -> String {
    let mut cpp = String::new();
    for piece in msl.replace("#include", "//").split_inclusive('.') {
        let word = piece.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap_or_default();
        let places: Option<Vec<_>> = word.chars().map(|letter| Some("xyzw".find(letter)?.to_string())).collect();
        match places.filter(|places| places.len() > 1) {
            Some(places) => cpp += &format!("swizzle<{}>(){}", places.join(", "), &piece[word.len()..]),
            None => cpp += piece,
        }
    }
    format!("namespace shader{number} {{\n{cpp}}}\n")
}

/// As on macOS 13, the oldest with Metal 3.
fn metal(module: &Module, info: &ModuleInfo) -> String {
    let mut resources = msl::EntryPointResources::default();
    for (_, global) in module.global_variables.iter() {
        let mutable = matches!(global.space, AddressSpace::Storage { access } if access.contains(StorageAccess::STORE));
        let target = |at: naga::ResourceBinding| {
            (at, msl::BindTarget { buffer: Some(at.binding as u8), mutable, ..Default::default() })
        };
        resources.resources.extend(global.binding.map(target));
    }
    assert!(resources.resources.len() <= 29, "Metal has 31 places, and these two are needed");
    (resources.immediates_buffer, resources.sizes_buffer) = (Some(29), Some(30));
    let shared = module.global_variables.iter().filter(|(_, global)| global.space == AddressSpace::WorkGroup);
    assert!(shared.count() <= 31, "Metal has 31 threadgroup arguments");
    let options = msl::Options {
        lang_version: (3, 0),
        per_entry_point_map: [(module.entry_points[0].name.clone(), resources)].into(),
        fake_missing_bindings: false,
        bounds_check_policies: CLAMPED,
        zero_initialize_workgroup_memory: false,
        force_loop_bounding: true,
        ..Default::default()
    };
    let (text, translated) = msl::write_string(module, info, &options, &Default::default()).unwrap();
    assert!(translated.entry_point_names.iter().all(Result::is_ok) && text.contains("kernel void"));
    text
}

fn direct3d(module: &Module, info: &ModuleInfo) {
    let options = hlsl::Options {
        shader_model: hlsl::ShaderModel::V6_2,
        immediates_target: Some(hlsl::BindTarget { space: 1, ..Default::default() }),
        zero_initialize_workgroup_memory: false,
        restrict_indexing: true,
        force_loop_bounding: true,
        ..Default::default()
    };
    let mut text = String::new();
    let translated = hlsl::Writer::new(&mut text, &options, &Default::default()).write(module, info, None).unwrap();
    assert!(translated.entry_point_names.iter().all(Result::is_ok) && text.contains("numthreads"));
}
