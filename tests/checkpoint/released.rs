//! Checkpoints that released versions saved still open, whole.
//!
//! `tests/checkpoint/released/0.1.0` holds what version 0.1.0 saved of [`weights`], in format version 1: the dense
//! weights, the quantized ones, and all of them in shards of 1,000 bytes.

use crate::common::*;
use lazuli::quant::Format;
use lazuli::{DType, Device, Weight, checkpoint};
use std::collections::BTreeMap;

/// A dense weight of each dtype, and a quantized one of each format that can be made.
fn weights(gpu: &Device) -> BTreeMap<String, Weight> {
    let numbers = (gpu.arange(4 * 64) * 37 % 101).reshape([4, 64]);
    let floats = (&numbers - 50) * 0.125;
    let dense = DTYPES.map(|dtype| {
        let values = if dtype.is_float() { &floats } else { &numbers };
        (format!("dense.{dtype}.weight"), values.astype(dtype).into())
    });
    let formats = [
        ("affine3", Format::Affine { bits: 3, group_size: 32 }, DType::F16),
        ("affine4", Format::Affine { bits: 4, group_size: 64 }, DType::BF16),
        ("affine8", Format::Affine { bits: 8, group_size: 64 }, DType::F32),
        ("mxfp4", Format::Mxfp4, DType::F32),
        ("q4_0", Format::Q4_0, DType::F32),
        ("q8_0", Format::Q8_0, DType::F32),
    ];
    let quantized = formats.map(|(name, format, dtype)| {
        (format!("quantized.{name}.weight"), floats.astype(dtype).quantize(format).unwrap().into())
    });
    dense.into_iter().chain(quantized).collect()
}

#[test]
fn those_of_0_1_0_open_with_their_names_formats_and_values() {
    for (folder, prefix) in [("dense", "dense."), ("quantized", "quantized."), ("sharded", "")] {
        let mut expected = weights(gpu());
        expected.retain(|name, _| name.starts_with(prefix));
        let path = format!("tests/checkpoint/released/0.1.0/{folder}");
        let loaded = checkpoint::load(gpu(), path).unwrap().weights().unwrap();
        assert!(loaded.keys().eq(expected.keys()), "{folder} has {:?}", loaded.keys());
        for ((name, got), want) in loaded.iter().zip(expected.values()) {
            assert_eq!((got.format(), got.shape()), (want.format(), want.shape()), "{name}");
            for (got, want) in got.arrays().into_iter().zip(want.arrays()) {
                assert_eq!(got.dtype(), want.dtype(), "{name}");
                assert_exact(name, &values(got), &values(want));
            }
        }
    }
}
