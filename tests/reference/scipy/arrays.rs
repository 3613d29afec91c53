//! `roll`, `diagonal` and quantiles.

use super::{TABLES, floats, numbers};
use crate::common::*;
use lazuli::{Array, DType, KeepDims, concatenate};

#[track_caller]
fn check(name: &str, tolerance: f64, parts: &[Array]) {
    let got = concatenate(&Vec::from_iter(parts.iter().map(Array::flatten)), 0);
    assert_relative(name, &values(&got), &numbers(&TABLES["arrays"][name]), tolerance);
}

fn cube() -> Array {
    floats(&numbers(&TABLES["arrays"]["x"])).reshape([3, 4, 5])
}

#[test]
fn roll_and_diagonal_are_numpys() {
    let x = cube();
    check("roll", 1e-9, &[x.roll(1, 0), x.roll(-2, 1), x.roll(13, -1), x.roll(0, 2)]);
    check("diagonal", 1e-9, &[x.diagonal(0, 0, 1), x.diagonal(2, 1, 2), x.diagonal(-1, 2, 0)]);
    assert_eq!(x.diagonal(0, 0, 1).shape(), [5, 3]);
    assert_eq!(x.diagonal(isize::MIN, 0, 1).shape(), [5, 0]);
    assert_eq!(x.slice(1, ..0).roll(3, 1).shape(), [3, 0, 5]);
    assert!(panic_message(|| x.diagonal(0, 2, -1)).contains("the same axis"));
}

#[test]
fn quantiles_are_numpys() {
    let (x, levels) = (cube(), floats(&[0.0, 0.1, 0.5, 0.95, 1.0]));
    check("quantile", 3e-7, &[x.quantile(0.3, 1)]);
    check("quantiles", 1e-6, &[x.quantile(&levels, [0, 2])]);
    check("median", 3e-7, &[x.median(..), x.median(2)]);
    assert_eq!(x.quantile(levels, KeepDims([0, 2])).shape(), [5, 1, 4, 1]);
    assert_eq!(x.astype(DType::F16).median(0).dtype(), DType::F16);
}

#[test]
fn quantiles_keep_infinities_and_report_nan_and_bad_levels() {
    let (inf, nan) = (f64::INFINITY, f64::NAN);
    let rows = floats(&[1.0, inf, 2.0, nan, 1.0, 2.0, inf, 0.0, inf, -3e38, 3e38, -3e38]).reshape([4, 3]);
    assert_relative("median", &values(&rows.median(1)), &[2.0, nan, inf, -3e38], 1e-7);
    assert_exact("upper", &values(&rows.quantile(0.75, 1)), &[inf, nan, inf, 0.0]);
    assert_exact(
        "levels",
        &values(&gpu().arange(3).quantile(floats(&[-0.1, 1.1, nan, 1.0]), 0)),
        &[nan, nan, nan, 2.0],
    );
    assert!(panic_message(|| rows.quantile(50, 1)).contains("not between 0 and 1"));
    assert!(panic_message(|| rows.slice(1, ..0).median(1)).contains("median: a reduced axis"));
}
