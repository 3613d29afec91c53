//! Jacobi's method, which both the symmetric eigenproblem and the SVD use.
//!
//! A round pairs each row with another, and rotates all the pairs at once. In round `k`, row `i` is paired with row
//! `k - i` modulo their number, so a sweep of that many rounds has each pair once. Sweeps go on until one rotates
//! nothing.

use super::blocks::{power_of_two_near, row_and_column};
use super::loops::{counted, scan_steps};
use crate::array::repeat::repeat_masked;
use crate::ops::operand::fixed;
use crate::{Array, DType, KeepDims};

/// Convergence is quadratic, and seldom takes more than 15 sweeps.
const MAX_SWEEPS: usize = 60;
/// Matrices are scaled to about 1, and a coupling below this counts as zero.
const NEGLIGIBLE: f32 = 1e-30;

/// What the rotations are to achieve.
#[derive(Clone, Copy)]
pub(super) enum Goal {
    /// A symmetric matrix is rotated on both sides until it is diagonal.
    Diagonal,
    /// The rows of a matrix are rotated until they are orthogonal.
    OrthogonalRows,
}

/// The result of [`rotate_until`].
pub(super) struct Rotated {
    /// The rotated matrices.
    pub matrices: Array,
    /// The product of the rotations of the rows.
    pub rotations: Array,
    /// Whether the sweeps ended on each matrix, as `[batch, 1, 1]`.
    pub converged: Array,
}

/// A power of two near the largest element of each matrix, or NaN if that is not finite. It is `[batch, 1, 1]`.
pub(super) fn scale_of(matrices: &Array) -> Array {
    let largest = matrices.abs().max(KeepDims([1, 2]));
    largest.isfinite().select(power_of_two_near(&largest), fixed(f32::NAN))
}

/// Rotates square `matrices`, whose largest elements are about 1, until they reach the `goal`.
pub(super) fn rotate_until(goal: Goal, matrices: Array) -> Rotated {
    let (device, batch, size) = (matrices.device().clone(), matrices.dim(0), matrices.dim(1));
    let identity = device.eye(size, DType::F32).broadcast_to(matrices.shape());
    let inits = vec![matrices, identity, device.zeros([batch], DType::I32)];
    let lasts = repeat_masked(Some(MAX_SWEEPS), device.ones([batch], DType::Bool), inits, |_, _, carries| {
        let inits = [carries[0].clone(), carries[1].clone(), device.zeros([batch, size, 1], DType::I32)];
        let ([matrices, rotations, counts], []) =
            scan_steps(size, false, inits, |step, [matrices, rotations, counts]| {
                let partners = (step + fixed(size) - device.iota(size)) % fixed(size);
                let (round, matrices) = match goal {
                    Goal::Diagonal => two_sided_round(&matrices, partners),
                    Goal::OrthogonalRows => one_sided_round(&matrices, partners),
                };
                ([matrices, round.rotate(&rotations, 1), counts + round.is_needed.astype(DType::I32)], [])
            });
        let count = counts.sum([1, 2]);
        (count.greater(fixed(0)), vec![matrices, rotations, count])
    });
    let [matrices, rotations, count] = counted(lasts);
    Rotated { matrices, rotations, converged: count.equal(fixed(0)).shaped(&[batch, 1, 1]) }
}

fn two_sided_round(matrices: &Array, partners: Array) -> (Round, Array) {
    let (size, (row, column)) = (matrices.dim(1), row_and_column(matrices));
    let diagonal = matrices.diagonal(0, 1, 2).expand_dims(2);
    // Both rows of a pair read the same element, since rounding leaves the matrix not quite symmetric.
    let positions = column.maximum(&partners) * fixed(size) + column.minimum(&partners);
    let couplings = matrices.shaped(&[matrices.dim(0), size * size, 1]).take_trusted(&positions, 1);
    let round = Round::new(partners, &diagonal, &couplings, f32::EPSILON / 2.0);
    // A pair's own four elements are known more exactly than the rotation computes them.
    let is_cleared = column.equal(round.partners.expand_dims(1)) & &round.is_needed;
    let others = is_cleared.select(fixed(0), round.rotate(&round.rotate(matrices, 1), 2));
    let rotated = row.equal(column).select(diagonal - &round.tangents * couplings, others);
    (round, rotated)
}

fn one_sided_round(matrices: &Array, partners: Array) -> (Round, Array) {
    let squares = matrices.square().sum(KeepDims(2));
    let products = (matrices * matrices.take_trusted(&partners, 1)).sum(KeepDims(2));
    // The tolerance is above the rounding error of the products, or the sweeps would not end.
    let round = Round::new(partners, &squares, &products, 2.0 * f32::EPSILON);
    let rotated = round.rotate(matrices, 1);
    (round, rotated)
}

/// The rotations of one round. All but `partners` are `[batch, size, 1]`, and a pair has opposite angles.
struct Round {
    partners: Array,
    is_needed: Array,
    tangents: Array,
    sines: Array,
    half_tangents: Array,
}

impl Round {
    /// The rotations that diagonalize each pair's symmetric 2 by 2 matrix, which has these `diagonal` elements and
    /// `couplings`. A pair is left alone if its coupling is within `tolerance` of the diagonal's geometric mean.
    fn new(partners: Array, diagonal: &Array, couplings: &Array, tolerance: f32) -> Self {
        let (own, partner) = (partners.device().iota(partners.size()).expand_dims(1), partners.expand_dims(1));
        let others = diagonal.take_trusted(&partners, 1);
        let threshold = (diagonal.abs().sqrt() * others.abs().sqrt() * fixed(tolerance)).maximum(fixed(NEGLIGIBLE));
        let is_needed = couplings.abs().greater(threshold) & own.not_equal(&partner);

        // The smaller root of t² + 2 t gap / coupling = 1, scaled so that no square underflows.
        let gap = (others - diagonal) * fixed(0.5);
        let is_positive = gap.equal(fixed(0)).select(own.less(partner), gap.greater(fixed(0)));
        let scale = gap.abs().maximum(couplings.abs());
        let (gap, coupling) = (gap.abs() / &scale, couplings / scale);
        let root = &coupling / (&gap + (gap.square() + coupling.square()).sqrt());
        let tangents = is_needed.select(is_positive.select(&root, -&root), fixed(0));
        let secants = (tangents.square() + fixed(1)).sqrt();
        let (sines, half_tangents) = (&tangents / &secants, &tangents / (secants + fixed(1)));
        Self { partners, is_needed, tangents, sines, half_tangents }
    }

    /// Rotates the rows, for `axis` 1, or the columns, for 2. It adds a correction to each element, since a cosine
    /// would round to 1 for a small angle and lengthen the vectors.
    fn rotate(&self, matrices: &Array, axis: usize) -> Array {
        let [sines, half_tangents] = [&self.sines, &self.half_tangents].map(|x| x.swap_axes(1, axis as isize));
        matrices - sines * (matrices.take_trusted(&self.partners, axis) + half_tangents * matrices)
    }
}
