//! Transforms of the few elements that one thread holds.

use super::complex::{add, complex, float, multiply, root_of_unity, scaled, subtract, times_minus_i};
use crate::ir::{Code, Expr};
use std::f64::consts::TAU;

/// Twiddle factors are computed afresh for the powers up to this and for its multiples. Each of the others is a single
/// product of two of those, which costs a sixth as much, and keeps errors from building up.
const FRESH_POWERS: usize = 4;

/// Multiplies element `r` of `x` by `exp(-2πi kr / n)`. No `kr` reaches `n`.
pub fn twiddle(code: &mut Code, x: &mut [Expr], k: &Expr, n: usize) {
    for (r, x) in x.iter_mut().enumerate().skip(1) {
        let powers = [r / FRESH_POWERS * FRESH_POWERS, r % FRESH_POWERS].into_iter().filter(|&power| power > 0);
        let roots = Vec::from_iter(powers.map(|power| code.name(root_of_unity(k * power, n))));
        let factor = roots.into_iter().reduce(|a, b| code.name(multiply(&a, &b))).expect("a power is not 0");
        *x = code.name(multiply(x, &factor));
    }
}

/// The forward transform of `x`, as straight code.
pub fn transform(code: &mut Code, x: &[Expr]) -> Vec<Expr> {
    let len = x.len();
    match [4, 2, 3].into_iter().find(|&factor| factor < len && len.is_multiple_of(factor)) {
        Some(factor) => by_factors(code, x, factor),
        None if len == 1 => x.to_vec(),
        None if len == 2 => vec![code.name(add(&x[0], &x[1])), code.name(subtract(&x[0], &x[1]))],
        None => of_odd_len(code, x),
    }
}

/// One step of Cooley and Tukey's algorithm: `factor` interleaved transforms, and then transforms across those.
fn by_factors(code: &mut Code, x: &[Expr], factor: usize) -> Vec<Expr> {
    let (len, mut y) = (x.len(), x.to_vec());
    let interleaved = |first: usize| Vec::from_iter(x[first..].iter().step_by(factor).cloned());
    let inner = Vec::from_iter((0..factor).map(|first| transform(code, &interleaved(first))));
    for k in 0..len / factor {
        let column = Vec::from_iter((0..factor).map(|first| rotated(code, &inner[first][k], first * k, len)));
        for (number, result) in transform(code, &column).into_iter().enumerate() {
            y[k + number * (len / factor)] = result;
        }
    }
    y
}

/// `x` times `exp(-2πi k / n)`.
fn rotated(code: &mut Code, x: &Expr, k: usize, n: usize) -> Expr {
    if (4 * k).is_multiple_of(n) {
        return (0..4 * k / n).fold(x.clone(), |x, _| code.name(times_minus_i(&x)));
    }
    let (sin, cos) = (-TAU * k as f64 / n as f64).sin_cos();
    code.name(multiply(x, &complex(float(cos), float(sin))))
}

/// The transform by its definition, in which elements `n` and `len - n` share their cosines and their sines.
fn of_odd_len(code: &mut Code, x: &[Expr]) -> Vec<Expr> {
    let (len, mut y) = (x.len(), x.to_vec());
    let sums = Vec::from_iter((1..=len / 2).map(|n| code.name(add(&x[n], &x[len - n]))));
    let differences = Vec::from_iter((1..=len / 2).map(|n| code.name(subtract(&x[n], &x[len - n]))));
    y[0] = code.name(sums.iter().fold(x[0].clone(), |total, sum| add(&total, sum)));
    for k in 1..=len / 2 {
        let weighted = |terms: &[Expr], wave: fn(f64) -> f64| {
            let weight = |n: usize| float(wave(TAU * (n * k % len) as f64 / len as f64));
            let terms = terms.iter().zip(1..).map(|(term, n)| scaled(term, &weight(n)));
            terms.reduce(|total, term| add(&total, &term)).expect("the length is at least 3")
        };
        let even = code.name(add(&x[0], &weighted(&sums, f64::cos)));
        let odd = code.name(times_minus_i(&weighted(&differences, f64::sin)));
        (y[k], y[len - k]) = (code.name(add(&even, &odd)), code.name(subtract(&even, &odd)));
    }
    y
}
