//! The kernels of `shaders/lanes.wgsl` where the size of a subgroup is not known, as on AMD's and Intel's GPUs.
//!
//! `cargo xtask test-adapters` runs these with two clusters in each subgroup, and with dot products of bytes.

use crate::common::*;
use crate::families::check::CHECKS;
use crate::weights::{assert_product, random_weight};
use lazuli::quant::Format;
use lazuli::{DType, Restriction};

#[test]
fn decoding_is_right() {
    let gpu = like(Restriction::VaryingSubgroups);
    let names = ["matvec of one half vector", "matvec after a norm", "sparse products", "experts, a few tokens each"];
    for name in names {
        let (_, check) = CHECKS.iter().find(|check| check.0 == name).unwrap();
        check(&gpu).unwrap_or_else(|error| panic!("{name}: {error}"));
    }
}

#[test]
fn rows_with_and_without_outliers_are_right() {
    let (gpu, mut rng) = (like(Restriction::VaryingSubgroups), Rng(1));
    for [m, n] in [[1, 300], [7, 7700]] {
        let weight = random_weight(&mut rng, &gpu, Some(Format::Q4_0), DType::F16, &[n, 512]);
        let mut x = rng.floats(m * 512);
        (0..m).step_by(3).for_each(|row| x[row * 512 + 37 * row] = 1e9);
        assert_product(&gpu.from_vec(x, [m, 512]).astype(DType::BF16), &weight);
    }
}
