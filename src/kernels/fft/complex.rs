//! Complex arithmetic in the IR. `shaders/complex.wgsl` has the functions that it calls.
//!
//! Nothing here has a rounding barrier: a transform is one operation, and may add its terms in any order.

use crate::ir::{Code, Expr, Kind, Type};
use std::f64::consts::FRAC_PI_2;

pub fn complex_type() -> Type {
    Type::F32.vector(2)
}

pub fn float(x: f64) -> Expr {
    Expr::literal((x as f32).to_bits(), Type::F32)
}

pub fn complex(re: Expr, im: Expr) -> Expr {
    Expr::vector(&[re, im])
}

fn formula(text: &'static str, operands: [&Expr; 2]) -> Expr {
    Expr::new(Kind::Formula(text), operands.map(Expr::clone), complex_type())
}

pub fn add(a: &Expr, b: &Expr) -> Expr {
    formula("$a + $b", [a, b])
}

pub fn subtract(a: &Expr, b: &Expr) -> Expr {
    formula("$a - $b", [a, b])
}

/// `a` times the real `factor`.
pub fn scaled(a: &Expr, factor: &Expr) -> Expr {
    formula("$a * $b", [a, factor])
}

pub fn multiply(a: &Expr, b: &Expr) -> Expr {
    Expr::call("complex_multiply", [a.clone(), b.clone()], complex_type())
}

pub fn conjugate(a: &Expr) -> Expr {
    Expr::call("conjugate", [a.clone()], complex_type())
}

pub fn times_minus_i(a: &Expr) -> Expr {
    Expr::call("times_minus_i", [a.clone()], complex_type())
}

/// `exp(-2πi k / n)`, for a u32 `k` below `n`.
pub fn root_of_unity(k: Expr, n: usize) -> Expr {
    let unit = FRAC_PI_2 / n as f64;
    let unit = complex(float(unit), float(unit - f64::from(unit as f32)));
    Expr::call("root_of_unity", [k.at_run_time(), n.into(), unit], complex_type())
}

/// `exp(-πi n² / len)`, for a u32 `n` below `len`.
pub fn chirp(code: &mut Code, n: &Expr, len: usize) -> Expr {
    // The square may not fit in a word, so it is reduced by Horner's rule, over digits so short that nothing overflows.
    let (modulus, bits) = (2 * len, len.ilog2() as usize + 1);
    let (digit_bits, mut square) = (30 - bits, Expr::from(0));
    for place in (0..bits.div_ceil(digit_bits)).rev() {
        let digit = (n >> (place * digit_bits)) & ((1usize << digit_bits) - 1);
        square = code.name((n * digit + (square << digit_bits)) % modulus);
    }
    root_of_unity(square, modulus)
}
