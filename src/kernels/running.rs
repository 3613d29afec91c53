//! What running totals and recurrences carry from one element to the next.
//!
//! The state of a run of elements is its total. That of a recurrence is a pair, as `shaders/recurrence.wgsl` describes.
//! The result is the first part of either.

use super::Builder;
use super::expression::{constant, elementwise};
use super::index::Index;
use crate::graph::{DType, Factors, Reduction, Running};
use crate::ir::Expr;
use crate::program::Value;

/// The state of a run that has no elements.
pub fn empty_state(kind: Running, dtype: DType) -> Expr {
    let padding = |reduction: Reduction| constant(reduction.padding(dtype), dtype);
    match kind {
        Running::Totals(reduction) => padding(reduction),
        Running::Recurrence(factors) => Expr::vector(&[padding(Reduction::Sum), padding(factors.reduction())]),
    }
}

/// The state of two consecutive runs.
pub fn join_states(kind: Running, dtype: DType, earlier: Expr, later: Expr) -> Expr {
    let ty = earlier.ty();
    match kind {
        Running::Totals(reduction) => elementwise(reduction.prim(), dtype, [earlier, later]),
        Running::Recurrence(Factors::Plain) => Expr::call("join_runs", [earlier, later], ty),
        Running::Recurrence(Factors::Logarithms) => Expr::call("join_logarithmic_runs", [earlier, later], ty),
    }
}

impl Builder<'_> {
    /// The state of the one element `at`, which has a part from each of `inputs`.
    pub(super) fn state_at(&mut self, inputs: &[Value], at: &Index) -> Expr {
        let mut parts = Vec::from_iter(inputs.iter().map(|&input| self.element(input, at)));
        if parts.len() == 1 { parts.remove(0) } else { Expr::vector(&parts) }
    }
}
