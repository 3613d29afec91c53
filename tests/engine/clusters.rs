//! The kernels of `shaders/lanes.wgsl` where the size of a subgroup is not known, as on AMD's and Intel's GPUs.
//!
//! `cargo xtask test-adapters` runs these with two clusters in each subgroup, and with dot products of bytes.

use crate::common::host::product;
use crate::common::*;
use crate::families::check::CHECKS;
use crate::weights::{assert_defined, assert_product, random_weight};
use lazuli::quant::Format;
use lazuli::{DType, Restriction, Sparsity};

#[test]
fn decoding_is_right() {
    let gpu = like(Restriction::VaryingSubgroups);
    let names = [
        "matvec of one half vector",
        "paired products of 3 vectors",
        "matvec after a norm",
        "experts, a few tokens each",
        "attention, decoding",
    ];
    for name in names {
        let (_, check) = CHECKS.iter().find(|check| check.0 == name).unwrap();
        check(&gpu).unwrap_or_else(|error| panic!("{name}: {error}"));
    }
}

#[test]
fn clusters_that_keep_different_numbers_of_rows_are_right() {
    let (gpu, mut rng) = (like(Restriction::VaryingSubgroups), Rng(2));
    let weight = random_weight(&mut rng, &gpu, Some(Format::Q4_0), DType::F16, &[9001, 512]);
    let normed = rng.array(&gpu, &[1, 512]).astype(DType::F16).rms_norm(None, 1e-5);
    let scores = Vec::from_iter(rng.floats(9001).iter().map(|x| x - 0.5));
    let got = normed.sparse_matmul(&weight, &Sparsity::new(gpu.array(&scores, [1, 9001])));
    got.eval().unwrap();
    assert_defined(&got, &normed, &weight, |x, w| {
        product(x, w, 512).into_iter().zip(&scores).map(|(y, &score)| if score < 0.0 { 0.0 } else { y }).collect()
    });
}

#[test]
fn rows_with_and_without_outliers_are_right() {
    let (gpu, mut rng) = (like(Restriction::VaryingSubgroups), Rng(1));
    for [m, n] in [[1, 300], [4, 7700]] {
        let weight = random_weight(&mut rng, &gpu, Some(Format::Q4_0), DType::F16, &[n, 512]);
        let mut x = rng.floats(m * 512);
        (0..m).step_by(3).for_each(|row| x[row * 512 + 37 * row] = 1e9);
        assert_product(&gpu.from_vec(x, [m, 512]).astype(DType::BF16), &weight);
    }
}

#[test]
fn a_small_batch_is_right_in_whole_subgroups() {
    let mut rng = Rng(3);
    let weight = random_weight(&mut rng, gpu(), Some(Format::Q4_0), DType::F16, &[300, 512]);
    assert_product(&rng.array(gpu(), &[3, 512]).astype(DType::F16), &weight);
}

#[test]
fn long_vectors_are_staged_in_several_rounds_and_parts() {
    let (gpu, mut rng) = (like(Restriction::VaryingSubgroups), Rng(4));
    for (format, k) in [(Format::Q4_0, 9248), (Format::Q6_K, 4352)] {
        let weight = random_weight(&mut rng, &gpu, Some(format), DType::F16, &[37, k]);
        let mut x = rng.floats(4 * k);
        // Only the last part of the second vector has an outlier.
        x[2 * k - 5] = 1e9;
        assert_product(&gpu.from_vec(x, [4, k]).astype(DType::BF16), &weight);
    }
}
