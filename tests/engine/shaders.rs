//! Every kernel variant validates, and translates for Metal, DX12 and Vulkan. That is not to say that they ran there.

use crate::common::*;
use crate::products::{formats, makeable, random_weight};
use lazuli::{Array, Attention, DType, Device, Sparsity, scan};
use naga::back::{hlsl, msl, spv};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use std::collections::BTreeSet;

/// Arrays whose plans take every branch of every template.
fn variants(gpu: &Device) -> Vec<Array> {
    let of = |shape: &[usize], dtype| gpu.from_source(Never, shape, dtype);
    let mut all = Vec::new();
    for dtype in DTYPES {
        let mut x = of(&[300, 77], dtype);
        all.extend(DTYPES.map(|to| x.t().astype(to)));
        all.extend([
            x.sum(0),
            x.argmax(1),
            x.take(&of(&[5], DType::I32), 1),
            x.pad(0, 1, 1, false),
            of(&[1 << 20], dtype).flip(0),
        ]);
        all.push(scan(x.at(0, 0), x.clone(), |c, x| (c.maximum(x), c)).1);
        all.push(
            scan(gpu.ones([3, 100], x.dtype()), gpu.arange(2), |c, _| (c.minimum(c.max(lazuli::KeepDims(1))), c)).1,
        );
        all.extend([x.cumsum(0), of(&[3000], dtype).sort(0), x.searchsorted(&x, lazuli::Side::Left)]);
        x.update(1, of(&[], DType::U32), &x.slice(1, ..3));
        all.push(x);
    }
    let x = of(&[5000], DType::F32);
    all.push(
        (x.sin().cos().tanh().sigmoid().erf().erfinv().lgamma().expm1().log1p().sqrt().rsqrt().pow(&x) % &x)
            .floor_divide(&x)
            .logaddexp(&x),
    );
    all.extend(
        [[1, 100_000, 1], [4000, 5, 1], [9, 500, 1], [2, 500, 50]].map(|shape| of(&shape, DType::F32).softmax(1)),
    );
    let key = lazuli::random::Key::new(gpu, 0);
    all.extend([key.split_n(3).normal([5]), key.randint([5], 0..9), key.resample(&x)]);
    for dtype in FLOATS {
        all.extend(makeable().into_iter().map(|format| of(&[9, 256], dtype).quantize(format).unwrap().dequantize()));
        for format in formats() {
            let [weight, experts] =
                [&[200, 2304][..], &[4, 50, 256]].map(|shape| random_weight(&mut Rng(1), gpu, format, dtype, shape));
            all.extend([1, 7, 100, 9000].map(|m| of(&[m, 2304], dtype).matmul(weight.t())));
            all.push(of(&[200, 100], dtype).t().matmul(&weight));
            let sparsity = Sparsity::new(of(&[2, 400], dtype)).row_map(of(&[200], DType::I32));
            all.push(of(&[2, 2304], dtype).sparse_matmul(&weight, &sparsity).sparse_matmul_down(&weight, &sparsity));
            all.extend([2, 90].map(|rows| {
                of(&[rows, 1, 256], dtype).gather_matmul(experts.t(), None, Some(&of(&[rows], DType::I32)))
            }));
        }
        let (x, weights) = (of(&[1, 256], dtype), [(); 3].map(|()| of(&[64, 256], dtype).t()));
        all.push(lazuli::stack(&[x.matmul(&weights[0]) * x.matmul(&weights[1]), x.matmul(&weights[2])], 0));
        for (queries, dim) in [(3, 80), (70, 20)] {
            let (q, k) = (of(&[1, 4, queries, dim], dtype), of(&[1, 2, 90, dim], dtype));
            all.extend(
                [Attention::new().causal(), Attention::new().mask(&of(&[90], DType::Bool))]
                    .map(|settings| q.attention(&k, &k, &settings)),
            );
        }
    }
    all
}

/// The arrays are only planned.
struct Never;

impl lazuli::Source for Never {
    fn read(&self, _: u64, _: &mut [u8]) -> lazuli::Result<()> {
        unreachable!("planning reads nothing")
    }
}

fn translate(source: &str) {
    let module =
        naga::front::wgsl::parse_str(source).unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)));
    // DX12 has no matrix units, so it is never given a kernel for them.
    let for_direct3d = !source.contains("wgpu_cooperative_matrix");
    let direct3d_has = if for_direct3d { hlsl::supported_capabilities() } else { Capabilities::all() };
    let everywhere = msl::supported_capabilities() & spv::supported_capabilities() & direct3d_has;
    let info = Validator::new(ValidationFlags::all(), everywhere).validate(&module);
    let info = info.unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)));

    let metal = msl::Options { lang_version: (3, 0), ..Default::default() };
    // Metal's matrix units have only the small fragments.
    if !source.contains("coop_mat16x16") {
        let (text, translated) = msl::write_string(&module, &info, &metal, &Default::default()).unwrap();
        assert!(translated.entry_point_names.iter().all(Result::is_ok) && text.contains("kernel void"));
    }

    let vulkan = spv::Options { lang_version: (1, 3), ..Default::default() };
    assert_eq!(spv::write_vec(&module, &info, &vulkan, None).unwrap()[0], 0x0723_0203);

    if for_direct3d {
        let immediates_target = Some(hlsl::BindTarget { space: 1, ..Default::default() });
        let direct3d = hlsl::Options { shader_model: hlsl::ShaderModel::V6_2, immediates_target, ..Default::default() };
        let mut text = String::new();
        let translated =
            hlsl::Writer::new(&mut text, &direct3d, &Default::default()).write(&module, &info, None).unwrap();
        assert!(translated.entry_point_names.iter().all(Result::is_ok) && text.contains("numthreads"));
    }
}

#[test]
fn every_variant_translates_to_msl_hlsl_and_spirv() {
    let mut sources = BTreeSet::new();
    for device in [gpu(), portable()] {
        for array in variants(device) {
            sources.extend(device.plan([&array]).unwrap().shaders());
        }
    }
    let mut large = windowed().from_source(Never, [3000], DType::U8).astype(DType::F32);
    large.update(0, windowed().scalar(1), &large.take(&windowed().arange(9), 0));
    sources.extend(windowed().plan([&large]).unwrap().shaders());

    for entry in std::fs::read_dir("shaders").unwrap() {
        let template = std::fs::read_to_string(entry.unwrap().path()).unwrap();
        let header = template.lines().next().filter(|line| line.starts_with("//"));
        assert!(
            header.is_none_or(|header| sources.iter().any(|source| source.contains(header))),
            "no variant of: {header:?}"
        );
    }
    sources.iter().for_each(|source| translate(source));
}
