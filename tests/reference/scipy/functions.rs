//! Elementwise functions and their derivatives, each element to a relative tolerance.

use super::{TABLES, floats, numbers};
use crate::common::*;
use lazuli::{Array, DType, grad};

/// A name, the function, and the relative tolerances of its value and its slope.
type Row = (&'static str, fn(&Array) -> Array, f64, f64);

/// What rests on the built-in `exp` has its error, which WGSL lets grow to 2e-5 at the ends of its range.
const FUNCTIONS: [Row; 17] = [
    ("tan", Array::tan, 1e-6, 1e-6),
    ("asin", Array::asin, 1e-6, 1e-6),
    ("acos", Array::acos, 1e-6, 1e-6),
    ("atan", Array::atan, 1e-6, 1e-6),
    ("sinh", Array::sinh, 1e-6, 1e-6),
    ("cosh", Array::cosh, 1e-6, 1e-6),
    ("asinh", Array::asinh, 1e-6, 1e-6),
    ("acosh", Array::acosh, 1e-6, 1e-6),
    ("atanh", Array::atanh, 1e-6, 1e-6),
    ("softplus", Array::softplus, 3e-5, 3e-5),
    ("log_sigmoid", Array::log_sigmoid, 3e-5, 3e-5),
    ("erfc", Array::erfc, 1e-6, 3e-5),
    ("ndtr", Array::ndtr, 1e-6, 3e-5),
    ("log_ndtr", Array::log_ndtr, 1e-6, 3e-5),
    ("ndtri", Array::ndtri, 1e-6, 5e-5),
    ("digamma", Array::digamma, 1e-6, 1e-6),
    ("lgamma", Array::lgamma, 2e-6, 1e-6),
];

/// An adapter may flush a result below this to zero.
const SUBNORMAL: f64 = f32::MIN_POSITIVE as f64;

fn in_f32(list: &serde_json::Value) -> Vec<f64> {
    numbers(list).into_iter().map(|value| host::rounded(value, DType::F32)).collect()
}

#[test]
fn values_are_scipys_from_the_zeros_to_the_tails_and_edges() {
    for (name, function, tolerance, _) in FUNCTIONS {
        let table = &TABLES["functions"][name];
        let (x, mut want) = (numbers(&table["x"]), in_f32(&table["y"]));
        if name == "lgamma" {
            // SciPy gives -∞ for -∞, where C and lazuli give +∞.
            want.iter_mut().filter(|want| want.is_infinite()).for_each(|want| *want = want.abs());
        }
        let got = values(&function(&floats(&x)));
        // Reflection leaves only an absolute accuracy near the negative zeros.
        let floor = |i: usize| if name.ends_with("gamma") && x[i] < 0.0 { 2e-6 } else { SUBNORMAL };
        assert_within(name, &got, &want, |i| tolerance * want[i].abs() + floor(i));
        for i in (0..x.len()).filter(|&i| x[i] == 0.0 && want[i] == 0.0) {
            assert_eq!(got[i].is_sign_negative(), want[i].is_sign_negative(), "the sign of {name}({:?})", x[i]);
        }
    }
}

#[test]
fn slopes_are_scipys_inside_the_domain() {
    for (name, function, _, tolerance) in FUNCTIONS {
        let table = &TABLES["functions"][name];
        let (x, y, want) = (numbers(&table["x"]), numbers(&table["y"]), in_f32(&table["slope"]));
        let got = values(&grad(floats(&x), |x| function(&x).sum(..)));
        let inside =
            (0..x.len()).filter(|&i| y[i].is_finite() && !want[i].is_nan() && (name != "lgamma" || x[i] > 0.0));
        let (got, want): (Vec<f64>, Vec<f64>) = inside.map(|i| (got[i], want[i])).unzip();
        assert_within(name, &got, &want, |i| tolerance * want[i].abs() + SUBNORMAL);
    }
}

#[test]
fn atan2_is_numpys_in_every_quadrant_and_on_every_edge() {
    let table = &TABLES["functions"]["atan2"];
    let point = ["y", "x"].map(|name| floats(&numbers(&table[name])));
    let (got, want) = (values(&point[0].atan2(&point[1])), in_f32(&table["angle"]));
    assert_within("atan2", &got, &want, |i| 1e-6 * want[i].abs() + SUBNORMAL);
    assert!(got.iter().zip(want).all(|(got, want)| want.is_nan() || got.is_sign_negative() == want.is_sign_negative()));

    for (slope, name) in grad(point, |[y, x]| y.atan2(x).sum(..)).iter().zip(["by_y", "by_x"]) {
        let defined = values(slope).into_iter().zip(in_f32(&table[name])).filter(|pair| !pair.1.is_nan());
        let (got, want): (Vec<f64>, Vec<f64>) = defined.unzip();
        assert_within(name, &got, &want, |i| 1e-6 * want[i].abs() + SUBNORMAL);
    }
}

#[test]
fn log_ndtr_has_a_second_derivative_far_into_its_tail() {
    let x = floats(&[-1e4, -30.0, -7.5, -6.5, -1.0, 0.0, 3.0]);
    let got = grad(x, |x| grad(x, |x| x.log_ndtr().sum(..)).sum(..));
    // From `mpmath.diff(lambda x: mpmath.log(mpmath.ncdf(x)), x, 2)`.
    let want =
        [-1.000000, -9.988962e-1, -9.838803e-1, -9.791565e-1, -8.009023e-1, -std::f64::consts::FRAC_2_PI, -1.333321e-2];
    assert_within("curvature", &values(&got), &want, |i| 5e-5 * want[i].abs());
}

#[test]
fn half_types_round_the_f32_result_once() {
    let x = floats(&[0.125, 0.75, 1.5, 3.0]);
    for dtype in [DType::F16, DType::BF16] {
        let all = |x: &Array| lazuli::stack(&FUNCTIONS.map(|row| row.1(x)), 0);
        let got = all(&x.astype(dtype));
        assert_eq!(got.dtype(), dtype);
        assert_exact("halves", &values(&got), &values(&all(&x).astype(dtype)));
    }
}
