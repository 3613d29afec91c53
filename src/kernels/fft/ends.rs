//! The functions through which a pass reads and writes its complex rows. They make up for what the operation is: an
//! inverse, a transform of real numbers, or a convolution with a chirp.

use super::complex::{
    add, chirp, complex, complex_type, conjugate, float, multiply, root_of_unity, scaled, subtract, times_minus_i,
};
use crate::graph::{DType, FourierKind, Op, Rows};
use crate::ir::{Expr, Type};
use crate::kernels::Builder;
use crate::kernels::index::{Index, flatten};
use crate::program::{FftMethod, FftPass, FftSink, FftSource, Group, Value};
use std::ops::Range;

/// One row of the arrays of a pass, which differ only in the length of their rows.
struct Row<'a> {
    outer: &'a Index,
    inner: &'a Index,
    rows: Rows,
}

impl Row<'_> {
    /// The position of its element `at`, in an array whose rows have `len`.
    fn position(&self, b: &mut Builder, at: &Expr, len: usize) -> Index {
        let at = b.code.name(at.clone());
        flatten(&[self.outer.clone(), b.variable(&at, 0..len), self.inner.clone()], &[len, self.rows.inner])
    }

    /// Its element `at` in a real array, or in the two `parts` of a complex one.
    fn read(&self, b: &mut Builder, parts: &[Value], at: &Expr, len: usize) -> Expr {
        let position = self.position(b, at, len);
        let [re, im] = [0, 1].map(|part| parts.get(part).map_or(float(0.0), |&part| b.element(part, &position)));
        complex(re, im)
    }

    /// Writes those parts of `z` that `group` stores.
    fn write(&self, b: &mut Builder, group: &Group, at: &Expr, len: usize, z: &Expr) {
        let (position, z) = (self.position(b, at, len), b.code.name(z.clone()));
        for &output in &group.outputs {
            let Op::Part(part) = b.program.nodes[output].op else { unreachable!("a transform gives parts") };
            b.write(output, &position, &z.part(part).rounded(DType::F32));
        }
    }
}

/// `z`, which is bin `k` of the spectrum of `len` real samples, with no imaginary part if it is its own mirror image.
fn real_at_ends(z: &Expr, k: &Expr, len: usize) -> Expr {
    complex(z.part(0), (k.equals(0) | (k * 2).equals(len)).select(float(0.0), z.part(1)))
}

/// Writes `load(outer, inner, n)`, which gives element `n` of a complex row.
pub fn write_load(b: &mut Builder, pass: FftPass, inputs: &[Value], axes: &[Range<usize>]) {
    let rows = pass.rows;
    b.function("load".into(), axes, &[Type::U32], |b, indices, arguments| {
        let (row, n) = (Row { outer: &indices[0], inner: &indices[1], rows }, &arguments[0]);
        let padded = |is_inside: Expr, z: Expr| is_inside.select(z, complex(float(0.0), float(0.0)));
        Some(match pass.source {
            FftSource::Previous => row.read(b, inputs, n, rows.len),
            FftSource::Operands { kind, len, method: FftMethod::Direct } => operand(b, &row, inputs, kind, len, n),
            FftSource::Operands { kind, len, method: FftMethod::Packed } => packed(b, &row, inputs, kind, len, n),
            FftSource::Operands { kind, len, method: FftMethod::Bluestein } => {
                let inside = b.code.name(n.min(len - 1));
                let z = operand(b, &row, inputs, kind, len, &inside);
                padded(n.less(len), multiply(&z, &chirp(&mut b.code, &inside, len)))
            }
            FftSource::Filter { len } => {
                let distance = b.code.name(n.min(Expr::from(rows.len) - n));
                let inside = b.code.name(distance.min(len - 1));
                padded(distance.less(len), conjugate(&chirp(&mut b.code, &inside, len)))
            }
            FftSource::Product => {
                let first = Index::default();
                let only_row = Row { outer: &first, inner: &first, rows: Rows::new(1, rows.len, 1) };
                let filter = only_row.read(b, &inputs[2..], n, rows.len);
                conjugate(&multiply(&row.read(b, &inputs[..2], n, rows.len), &filter))
            }
        })
    });
}

/// Element `n` of the `len` complex numbers whose forward transform is the operation's result, or its conjugate.
fn operand(b: &mut Builder, row: &Row, inputs: &[Value], kind: FourierKind, len: usize, n: &Expr) -> Expr {
    match kind {
        FourierKind::Forward | FourierKind::RealForward => row.read(b, inputs, n, len),
        FourierKind::Inverse => conjugate(&row.read(b, inputs, n, len)),
        FourierKind::RealInverse => {
            let k = b.code.name(n.min(Expr::from(len) - n));
            let bin = real_at_ends(&row.read(b, inputs, &k, len / 2 + 1), &k, len);
            let bin = b.code.name(bin);
            k.equals(n).select(conjugate(&bin), &bin)
        }
    }
}

/// Element `n` of the row of half the length that stands for `len` real samples, or for their spectrum.
fn packed(b: &mut Builder, row: &Row, inputs: &[Value], kind: FourierKind, len: usize, n: &Expr) -> Expr {
    if kind == FourierKind::RealForward {
        let [even, odd] = [0, 1].map(|parity| row.read(b, inputs, &(n * 2 + parity), len).part(0));
        return complex(even, odd);
    }
    let [bin, mirror] = [n.clone(), Expr::from(len / 2) - n].map(|k| {
        let bin = real_at_ends(&row.read(b, inputs, &k, len / 2 + 1), &k, len);
        b.code.name(bin)
    });
    let (even, odd) = even_and_odd(&conjugate(&bin), &mirror, n, len);
    add(&even, &odd)
}

/// `a + b` and `-i (a - b) exp(-2πi k / len)`. If `a` is bin `k` of the spectrum of pairs of samples, and `b` is the
/// conjugate of its mirror image, these are twice what the even and the odd samples add to bin `k` of the signal's.
pub fn even_and_odd(a: &Expr, b: &Expr, k: &Expr, len: usize) -> (Expr, Expr) {
    (add(a, b), multiply(&times_minus_i(&subtract(a, b)), &root_of_unity(k.clone(), len)))
}

/// Writes `store(outer, inner, k, z)`, which takes element `k` of a transformed row.
pub fn write_store(b: &mut Builder, pass: FftPass, group: &Group, axes: &[Range<usize>]) {
    let rows = pass.rows;
    b.function("store".into(), axes, &[Type::U32, complex_type()], |b, indices, arguments| {
        let (row, k, z) = (Row { outer: &indices[0], inner: &indices[1], rows }, &arguments[0], &arguments[1]);
        match pass.sink {
            None => row.write(b, group, k, rows.len, z),
            Some(sink) => {
                let stored = if sink.kind == FourierKind::RealForward { sink.len / 2 + 1 } else { sink.len };
                let finish = |b: &mut Builder| result(b, &row, group, (sink, stored), k, z);
                if stored < rows.len { b.when(k.less(stored), finish) } else { finish(b) }
            }
        }
        None
    });
}

/// Writes what element `k` of the last pass, which is `z`, gives of a result whose rows have `stored` elements.
fn result(b: &mut Builder, row: &Row, group: &Group, (sink, stored): (FftSink, usize), k: &Expr, z: &Expr) {
    let FftSink { kind, len, method, scale } = sink;
    let z = match method {
        FftMethod::Bluestein => multiply(&conjugate(z), &chirp(&mut b.code, k, len)),
        FftMethod::Direct | FftMethod::Packed => z.clone(),
    };
    let is_doubled = (kind, method) == (FourierKind::RealForward, FftMethod::Packed);
    let scale = f64::from(f32::from_bits(scale)) * if is_doubled { 0.5 } else { 1.0 };
    let z = b.code.name(if scale == 1.0 { z } else { scaled(&z, &float(scale)) });
    match kind {
        FourierKind::Forward => row.write(b, group, k, stored, &z),
        FourierKind::RealForward => row.write(b, group, k, stored, &real_at_ends(&z, k, len)),
        FourierKind::RealInverse if method == FftMethod::Packed => {
            row.write(b, group, &(k * 2), stored, &z);
            // The real part of this is the imaginary part of the conjugate.
            row.write(b, group, &(k * 2 + 1), stored, &times_minus_i(&conjugate(&z)));
        }
        FourierKind::Inverse | FourierKind::RealInverse => row.write(b, group, k, stored, &conjugate(&z)),
    }
}
