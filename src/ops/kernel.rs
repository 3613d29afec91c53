//! Users' own WGSL, as an operation.

use crate::array::Spec;
use crate::graph::{Custom, Op};
use crate::{Array, DType, Error, Result};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use naga::{AddressSpace, Module, ScalarKind, ShaderStage, StorageAccess, TypeInner};
use std::sync::Arc;

/// A compute shader of your own, whose results are lazy arrays like any other.
///
/// The shader has one `@compute` entry point, and storage buffers numbered from 0 in `@group(0)`. Those that are `read`
/// are its inputs, in order, and those that are `read_write` its outputs. Each is bound row-major at its exact length,
/// and outputs start as zeros. An `array<u32>` takes any dtype, as packed words. Accesses are always bounds-checked.
///
/// ```
/// # use lazuli::{DType, Kernel};
/// # let gpu = lazuli::Device::new()?;
/// let differences = Kernel::new("differences", "
///     @group(0) @binding(0) var<storage> x: array<f32>;
///     @group(0) @binding(1) var<storage, read_write> out: array<f32>;
///
///     @compute @workgroup_size(64)
///     fn main(@builtin(global_invocation_id) id: vec3u) {
///         if id.x < arrayLength(&out) { out[id.x] = x[id.x + 1] - x[id.x]; }
///     }")?;
/// let squares = gpu.arange(4).astype(DType::F32).square();
/// let [out] = differences.call(&[&squares], [(&[3], DType::F32)], [3, 1, 1]);
/// assert_eq!(out.to_vec::<f32>()?, [1.0, 3.0, 5.0]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Kernel {
    name: String,
    source: Arc<str>,
    workgroup: [u32; 3],
    buffers: Vec<Buffer>,
}

/// What a shader declares of one binding.
#[derive(Clone, Debug)]
struct Buffer {
    name: String,
    writes: bool,
    least_bytes: u64,
    /// None if it takes any.
    dtype: Option<DType>,
}

fn dtype_of(module: &Module, ty: naga::Handle<naga::Type>) -> Option<DType> {
    match module.types[ty].inner {
        TypeInner::Array { base, .. } => dtype_of(module, base),
        TypeInner::Scalar(scalar)
        | TypeInner::Atomic(scalar)
        | TypeInner::Vector { scalar, .. }
        | TypeInner::Matrix { scalar, .. } => match (scalar.kind, scalar.width) {
            (ScalarKind::Float, 4) => Some(DType::F32),
            (ScalarKind::Float, 2) => Some(DType::F16),
            (ScalarKind::Sint, 4) => Some(DType::I32),
            _ => None,
        },
        _ => None,
    }
}

impl Kernel {
    /// Checks `wgsl`. An error quotes the line that is wrong, under `name`, which also labels it in plans and profiles.
    pub fn new(name: &str, wgsl: &str) -> Result<Self> {
        let module = naga::front::wgsl::parse_str(wgsl)
            .map_err(|error| Error::Invalid(error.emit_to_string_with_path(wgsl, name)))?;
        Validator::new(ValidationFlags::all(), Capabilities::all())
            .validate(&module)
            .map_err(|error| Error::Invalid(error.emit_to_string_with_path(wgsl, name)))?;
        let workgroup = match &module.entry_points[..] {
            [entry] if entry.stage == ShaderStage::Compute && entry.workgroup_size_overrides.is_none() => {
                entry.workgroup_size
            }
            _ => return Err(Error::Invalid(format!("{name}: it needs one @compute entry point, of a constant size"))),
        };

        let private = [AddressSpace::Private, AddressSpace::WorkGroup];
        let mut globals = Vec::from_iter(module.global_variables.iter().filter(|it| !private.contains(&it.1.space)));
        globals.sort_by_key(|(_, global)| global.binding);
        let mut buffers = Vec::new();
        for ((handle, global), binding) in globals.into_iter().zip(0..) {
            let variable = global.name.clone().unwrap_or_default();
            let is_next = global.binding == Some(naga::ResourceBinding { group: 0, binding });
            let (AddressSpace::Storage { access }, true) = (global.space, is_next) else {
                let line = module.global_variables.get_span(handle).location(wgsl).line_number;
                return Err(Error::Invalid(format!(
                    "{name}:{line}: `{variable}` must be @group(0) @binding({binding}) var<storage>"
                )));
            };
            buffers.push(Buffer {
                name: variable,
                writes: access.contains(StorageAccess::STORE),
                least_bytes: module.types[global.ty].inner.size(module.to_ctx()).into(),
                dtype: dtype_of(&module, global.ty),
            });
        }
        if buffers.iter().all(|buffer| buffer.writes) {
            return Err(Error::Invalid(format!(
                "{name}: it needs an input, if only a scalar, to say which device it runs on"
            )));
        }
        Ok(Self { name: name.into(), source: wgsl.into(), workgroup, buffers })
    }

    /// Runs the shader, lazily, and gives arrays with the shapes and dtypes of `outputs`.
    ///
    /// `threads` is the grid. It is rounded up to whole workgroups, so the shader must ignore the threads past its end.
    /// A number that changes is an input like any other: see [`Device::scalar`](crate::Device::scalar).
    #[track_caller]
    pub fn call<const N: usize>(
        &self,
        inputs: &[&Array],
        outputs: [(&[usize], DType); N],
        threads: [usize; 3],
    ) -> [Array; N] {
        let (name, writes) = (&self.name, Vec::from_iter(self.buffers.iter().map(|buffer| buffer.writes)));
        let written = writes.iter().filter(|&&writes| writes).count();
        let (given, declared) = ((inputs.len(), N), (writes.len() - written, written));
        assert!(given == declared, "{name}: its inputs and outputs number {declared:?}, and it was given {given:?}");

        let device = inputs[0].device();
        let zeros = outputs.map(|(shape, dtype)| device.zeros(shape, dtype));
        if zeros.iter().all(|output| output.size() == 0) {
            return zeros;
        }
        let (mut inputs, mut outputs, mut arrays) = (inputs.iter().copied(), zeros.iter(), Vec::new());
        for Buffer { name: variable, writes, least_bytes, dtype } in &self.buffers {
            let array = if *writes { outputs.next() } else { inputs.next() }.expect("they were counted");
            if let Some(dtype) = dtype.filter(|&dtype| dtype != array.dtype()) {
                panic!("{name}: `{variable}` holds {dtype}, and was given {array:?}");
            }
            let fits = array.bytes().next_multiple_of(4) >= *least_bytes;
            assert!(fits, "{name}: `{variable}` takes at least {least_bytes} bytes, and was given {array:?}");
            arrays.push(array);
        }
        let workgroups = std::array::from_fn(|axis| threads[axis].div_ceil(self.workgroup[axis] as usize));
        let custom = Custom { name: name.clone(), source: self.source.clone(), writes, workgroups };
        let results = device.parts(Op::Custom(custom.into()), device.ids(arrays), &zeros.each_ref().map(Spec::of));
        results.try_into().expect("there is one for each output")
    }
}
