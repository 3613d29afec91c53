//! The gradients of running totals against the CPU, for each way in which their recurrence can run.

use crate::common::*;
use crate::scans::is_kernel;
use lazuli::{Array, Device, Options, grad, jvp, scan, vjp};

/// A running total along axis 1, and for one step on the CPU: its result, and its slopes along the total and the term.
type Kind = (&'static str, fn(&Array) -> Array, fn(f64, f64) -> [f64; 3]);

const KINDS: [Kind; 5] = [
    ("cumsum", |x| x.cumsum(1), |y, x| [y + x, 1.0, 1.0]),
    ("cumprod", |x| x.cumprod(1), |y, x| [y * x, x, y]),
    ("cummax", |x| x.cummax(1), |y, x| if y > x { [y, 1.0, 0.0] } else { [x, 0.0, 1.0] }),
    ("cummin", |x| x.cummin(1), |y, x| if y < x { [y, 1.0, 0.0] } else { [x, 0.0, 1.0] }),
    (
        "logcumsumexp",
        |x| x.logcumsumexp(1),
        |y, x| {
            let total = y.max(x) + (-(y - x).abs()).exp().ln_1p();
            [total, (y - total).exp(), (x - total).exp()]
        },
    ),
];

fn on_the_cpu(step: fn(f64, f64) -> [f64; 3], x: &Array, cotangent: &Array) -> Vec<f64> {
    let (len, inner, x, mut whole) = (x.dim(1), x.dim(2), values(x), values(cotangent));
    let mut steps = Vec::<[f64; 3]>::new();
    for (i, &x) in x.iter().enumerate() {
        steps.push(if i / inner % len == 0 { [x, 0.0, 1.0] } else { step(steps[i - inner][0], x) });
    }
    for i in (0..x.len()).rev().filter(|i| i / inner % len > 0) {
        whole[i - inner] += steps[i][1] * whole[i];
    }
    whole.iter().zip(steps).map(|(whole, step)| whole * step[2]).collect()
}

/// Terms near 1, with many ties, and a cotangent.
fn inputs(gpu: &Device, shape: &[usize]) -> [Array; 2] {
    let mut rng = Rng(shape[1] as u64);
    let arrays = [(rng.array(gpu, shape) * 64).round() / 8192 + 1, rng.array(gpu, shape)];
    gpu.eval(&arrays).unwrap();
    arrays
}

#[test]
fn along_short_and_long_rows_and_columns() {
    let guarded = with(Options { guarded: true, ..Options::default() });
    let many = [[70, 3, 1], [5, 300, 1], [2, 3000, 1], [2, 9001, 1], [2, 700, 3], [1, 13, 41_000], [2, 9001, 31]];
    for (gpu, shapes) in [(&guarded, &many[..]), (portable(), &many[2..4]), (windowed(), &[[9, 200, 1]])] {
        for (shape, (name, function, step)) in shapes.iter().flat_map(|shape| KINDS.map(|kind| (shape, kind))) {
            let [x, cotangent] = inputs(gpu, shape);
            let gradient = vjp(x.clone(), |x| function(&x)).1.call(cotangent.clone());
            let want = on_the_cpu(step, &x, &cotangent);
            assert_relative(&format!("{name} of {shape:?}"), &values(&gradient), &want, 2e-4);
        }
    }
}

#[test]
fn inside_a_loop_kernel() {
    for (shape, (name, function, step)) in [[9, 5, 2], [3, 301, 1]].iter().flat_map(|shape| KINDS.map(|it| (shape, it)))
    {
        let [x, cotangent] = inputs(gpu(), shape);
        let (gradient, ()) = scan(x.clone(), gpu().zeros([2], x.dtype()), |carry, zero| {
            (vjp(carry * &zero + &x, |x| function(&x)).1.call(cotangent.clone()), ())
        });
        assert!(is_kernel(&gradient), "{name} of {shape:?}");
        assert_relative(&format!("{name} of {shape:?}"), &values(&gradient), &on_the_cpu(step, &x, &cotangent), 2e-5);
    }
}

#[test]
fn a_row_of_a_tile_takes_one_dispatch_each_way() {
    let [x, cotangent] = inputs(gpu(), &[50, 900, 1]);
    for (name, function, _) in KINDS {
        let gradient = vjp(x.clone(), |x| function(&x)).1.call(cotangent.clone());
        assert_eq!(gpu().plan([&gradient]).unwrap().dispatches(), if name == "cumsum" { 1 } else { 2 }, "{name}");
    }
}

#[test]
fn zeros_infinities_and_unused_results() {
    let slope = |x: &[f32], f: fn(Array) -> Array| values(&grad(gpu().array(x, [x.len()]), f));
    assert_eq!(slope(&[2.0, 0.0, 3.0], |x| x.cumprod(0).sum(..)), [1.0, 8.0, 0.0]);
    assert_eq!(slope(&[0.0, 0.0, 3.0], |x| grad(x, |x| x.cumprod(0).sum(..)).at(0, 0)), [0.0, 4.0, 0.0]);
    assert_eq!(slope(&[2.0, 3.0, f32::NAN], |x| x.cumprod(0).at(0, 1)), [3.0, 2.0, 0.0]);
    assert_eq!(slope(&[0.0, 4.0, 1.0], |x| x.cummax(0).sqrt().sum(..)), [f64::INFINITY, 0.5, 0.0]);
    let masked = [f32::NEG_INFINITY, f32::NEG_INFINITY, 500.0, f32::NEG_INFINITY, f32::NAN];
    assert_eq!(slope(&masked, |x| x.logcumsumexp(0).slice(0, 2..4).sum(..)), [0.0, 0.0, 2.0, 0.0, 0.0]);

    let x = gpu().array(&[1.0, 1.0, 3.0, f32::NAN], [4]);
    let direction = gpu().array(&[1.0f32, 0.0, 0.0, 0.0], [4]);
    let (_, curvature) = jvp(x, direction, |x| grad(x, |x| x.logcumsumexp(0).at(0, 1)));
    assert_relative("second derivatives", &values(&curvature), &[0.25, -0.25, 0.0, 0.0], 1e-6);
}

#[test]
fn totals_that_absorb_their_terms_or_leave_the_range_of_floats_on_the_way() {
    for term in [-1e5, -1e7, -1e9, f32::NEG_INFINITY] {
        let shares = grad(gpu().array(&[term; 1000], [1000]), |x| x.logcumsumexp(0).at(0, -1));
        assert_relative(&format!("the shares of {term}"), &values(&shares.sum(..)), &[1.0], 1e-5);
    }
    let sorted = gpu().arange(200).less(100).select(4.0, 0.25);
    assert_eq!(values(&grad(sorted.clone(), |x| x.prod(..))), values(&(1 / sorted)));
}
