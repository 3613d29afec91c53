//! The gradients of factorizations and solves, by their matrix rules.
//!
//! The rules are made of products and solves, so they can be differentiated again. Each is linear in the cotangents,
//! which gives forward mode too. A name that starts with `g` is a cotangent, and one that is `None` is zero.

use super::tape::{Entry, Pass};
use crate::graph::{LinearAlgebra, System, Triangular};
use crate::ops::linalg::{mirror_lower, row_and_column, solve_system, triangle};
use crate::ops::operand::fixed;
use crate::{Array, DType, INFER, KeepDims};

impl Pass<'_> {
    pub(super) fn linear_algebra(&mut self, kind: LinearAlgebra, entry: &Entry, cotangents: &[Option<Array>]) {
        let tape = self.tape;
        let batch_of = |flat: &Array, [rows, columns]: [usize; 2]| flat.reshape([INFER, rows, columns]);
        let inputs = entry.inputs.iter().zip(kind.input_shapes());
        let inputs = Vec::from_iter(inputs.map(|(&slot, shape)| batch_of(tape.value(slot), shape)));
        let outputs = entry.parts.iter().flatten().zip(kind.output_shapes());
        let y = Vec::from_iter(outputs.map(|(&slot, shape)| batch_of(tape.value(slot), shape)));
        let g = Vec::from_iter(cotangents.iter().zip(&y).map(|(g, y)| Some(g.as_ref()?.shaped(y.shape()))));
        let or_zeros = |output: usize| g[output].clone().unwrap_or_else(|| y[output].zeros_like());

        // A cotangent of zero contributes zero, even to a matrix that was singular or not positive definite.
        let is_zero = g.iter().flatten().map(|g| g.abs().max(KeepDims([1, 2])).equal(fixed(0)));
        let is_unused = is_zero.reduce(|a, b| a & b).expect("some output has a cotangent");
        let cleaned = |gradient: Array| (&is_unused & gradient.isnan()).select(fixed(0), gradient);

        let gradient = match kind {
            LinearAlgebra::Cholesky { .. } => cholesky(&y[0], &or_zeros(0)),
            LinearAlgebra::Lu { .. } => lu(&y[0], &y[1], &or_zeros(0)),
            LinearAlgebra::Qr { .. } => qr(&y[0], &y[1], &or_zeros(0), &or_zeros(1)),
            LinearAlgebra::Eigh { .. } => eigh(&y[0], &y[1], &or_zeros(0), g[1].as_ref()),
            LinearAlgebra::Svd { .. } => {
                let g_vectors = (g[0].is_some() || g[2].is_some()).then(|| [or_zeros(0), or_zeros(2)]);
                svd([&y[0], &y[1], &y[2]], &or_zeros(1), g_vectors)
            }
            LinearAlgebra::Solve { system, .. } => {
                let (g_a, g_b) = solve(system, &inputs, &y[0], or_zeros(0));
                self.add(entry.inputs[inputs.len() - 1], || cleaned(g_b));
                g_a
            }
        };
        self.add(entry.inputs[0], || cleaned(gradient));
    }
}

/// `T⁻¹ B`, for this `part` of `T`.
fn left_divide(t: &Array, part: Triangular, b: &Array) -> Array {
    solve_system(System::Triangular(part), &[t.clone(), b.clone()])
}

/// `B T⁻ᵀ`, for this `part` of `T`.
fn right_divide_by_transpose(b: &Array, t: &Array, part: Triangular) -> Array {
    left_divide(t, part, &b.t()).t()
}

/// For `X = A⁻¹ B`, the cotangent of `B` is `A⁻ᵀ gX`, and that of `A` is `-gB Xᵀ`.
fn solve(system: System, inputs: &[Array], x: &Array, g_x: Array) -> (Array, Array) {
    let transposed = match system {
        System::Small => System::Small,
        System::Triangular(part) => System::Triangular(part.transposed()),
        System::Factored { transposed } => System::Factored { transposed: !transposed },
    };
    let factors = &inputs[1..inputs.len() - 1];
    let g_b = solve_system(transposed, &[&[inputs[0].t()], factors, &[g_x]].concat());
    let g_a = -g_b.cotangent_matmul(&x.t());
    (if let System::Triangular(part) = system { triangle(&g_a, part) } else { g_a }, g_b)
}

/// `L⁻ᵀ M L⁻¹`, where `M` mirrors the lower triangle of `Lᵀ gL`. Only the lower triangle of the input is read, so an
/// element below the diagonal stands for two, and one on it gets half as much.
fn cholesky(l: &Array, g_l: &Array) -> Array {
    let (upper, middle) = (l.t(), mirror_lower(&l.t().matmul(triangle(g_l, Triangular::LOWER))));
    let full = right_divide_by_transpose(&left_divide(&upper, Triangular::UPPER, &middle), &upper, Triangular::UPPER);
    let (row, column) = row_and_column(l);
    triangle(&row.equal(column).select(&full * fixed(0.5), &full), Triangular::LOWER)
}

/// `Pᵀ L⁻ᵀ M U⁻ᵀ`, where `M` is `Lᵀ gL` below the diagonal and `gU Uᵀ` elsewhere.
fn lu(packed: &Array, order: &Array, g: &Array) -> Array {
    let (row, column) = row_and_column(packed);
    let l = triangle(packed, Triangular::UNIT_LOWER) + row.equal(&column).astype(DType::F32);
    let below = l.t().matmul(triangle(g, Triangular::UNIT_LOWER));
    let above = triangle(g, Triangular::UPPER).matmul(triangle(packed, Triangular::UPPER).t());
    let halfway = right_divide_by_transpose(&column.less(row).select(below, above), packed, Triangular::UPPER);
    let permuted = left_divide(&packed.t(), Triangular::UNIT_LOWER.transposed(), &halfway);
    permuted.zeros_like().put_trusted(&order.t(), &permuted, 1)
}

/// `(gQ + Q M) R⁻ᵀ`, where `M` mirrors the lower triangle of `R gRᵀ - gQᵀ Q`.
fn qr(q: &Array, r: &Array, g_q: &Array, g_r: &Array) -> Array {
    let middle = mirror_lower(&(r.matmul(triangle(g_r, Triangular::UPPER).t()) - g_q.t().matmul(q)));
    right_divide_by_transpose(&(g_q + q.matmul(middle)), r, Triangular::UPPER)
}

/// `numerators / denominators`, where zero over zero is zero: a vector that the result does not use adds nothing, even
/// if its value is repeated.
fn ratio(numerators: Array, denominators: &Array) -> Array {
    let is_unused = numerators.equal(fixed(0)) & denominators.equal(fixed(0));
    numerators / is_unused.select(fixed(1), denominators)
}

/// `Vᵀ gV` less its transpose: how much the result changes as each pair of vectors turns in its plane.
fn turning(vectors: &Array, g_vectors: &Array) -> Array {
    let projected = vectors.t().matmul(g_vectors);
    &projected - projected.t()
}

/// The matrices with the row `diagonal` on their diagonals, and `others` elsewhere.
fn with_diagonal(diagonal: &Array, others: Array) -> Array {
    let (row, column) = row_and_column(&others);
    row.equal(column).select(diagonal, others)
}

/// `V M Vᵀ`, where `M` has `gw` on its diagonal, and elsewhere half of the turning over the gap between the values.
fn eigh(w: &Array, v: &Array, g_w: &Array, g_v: Option<&Array>) -> Array {
    let Some(g_v) = g_v else { return (v * g_w).matmul(v.t()) };
    let middle = with_diagonal(g_w, ratio(turning(v, g_v) * fixed(0.5), &(w - w.t())));
    v.matmul(middle).matmul(v.t())
}

/// `(U M + (I - U Uᵀ) gU S⁻¹) Vᵀ`, where `M` has `gs` on its diagonal. Elsewhere it has half of the sum of the two
/// turnings over the gap between the values, and half of their difference over the sum of the values.
fn svd([u, s, v]: [&Array; 3], g_s: &Array, g_vectors: Option<[Array; 2]>) -> Array {
    let Some([g_u, g_v]) = g_vectors else { return (u * g_s).matmul(v.t()) };
    let (left, right) = (turning(u, &g_u), turning(v, &g_v));
    let turns = ratio(&left + &right, &(s - s.t())) + ratio(left - right, &(s + s.t()));
    let mut product = u.matmul(with_diagonal(g_s, turns * fixed(0.5)));
    if u.dim(1) > u.dim(2) {
        product += ratio(&g_u - u.matmul(u.t().matmul(&g_u)), s);
    }
    product.matmul(v.t())
}
