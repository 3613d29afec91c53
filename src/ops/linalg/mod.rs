//! Linear algebra on batches of matrices.
//!
//! Each factorization and solve is a [`LinearAlgebra`]: one node, defined here in plain operations on f32 arrays of
//! `[batch, rows, columns]`. Its gradient is a matrix rule in `transform/grad/linalg.rs`. A definition takes one of
//! three forms, by the size of the matrix:
//!
//! | Size | Form |
//! |---|---|
//! | Up to [`UNROLLED_SIZE`] | Written out column by column, so that a loop kernel can keep it in registers |
//! | Up to [`WHOLE_SIZE`] | A loop over the columns, which is one kernel |
//! | Larger | That loop for each block, and matrix products between the blocks |

mod blocks;
mod cholesky;
mod determinant;
mod eigh;
mod einsum;
mod jacobi;
mod loops;
mod lu;
mod norm;
mod qr;
mod solve;
mod svd;
mod triangular;

pub(crate) use blocks::{mirror_lower, row_and_column, triangle};
pub use einsum::einsum;
pub(crate) use solve::solve_system;
pub use triangular::Triangle;

use super::composite::composite;
use super::operand::common_shape;
use crate::graph::{Composite, LinearAlgebra, System};
use crate::{Array, DType};

/// The largest side for which Cholesky and the solves have no loop over the columns.
const UNROLLED_SIZE: usize = 8;
/// The largest side for which Cholesky and LU keep a whole matrix in workgroup memory. That takes a little over 16 KiB,
/// so an adapter with WebGPU's least limits replays the loop for the largest of these.
const WHOLE_SIZE: usize = 64;

impl Array {
    #[track_caller]
    pub(crate) fn square_size(&self, operation: &str) -> usize {
        assert!(self.ndim() >= 2 && self.dim(-1) == self.dim(-2), "{operation}: {self:?} is not square");
        self.dim(-1)
    }

    /// The rows and columns of each matrix.
    #[track_caller]
    fn matrix_shape(&self, operation: &str) -> [usize; 2] {
        assert!(self.ndim() >= 2, "{operation}: {self:?} is not a matrix");
        [self.dim(-2), self.dim(-1)]
    }

    /// The axes before those of the matrices.
    fn batch_shape(&self) -> &[usize] {
        &self.shape()[..self.ndim() - 2]
    }
}

/// The results of the factorization `kind` of `matrices`, which may have any dtype.
#[track_caller]
fn factorize<const N: usize>(kind: LinearAlgebra, matrices: &Array) -> [Array; N] {
    apply(kind, &[matrices.astype(DType::F32)]).try_into().expect("the caller knows the results")
}

/// The operation `kind` of `inputs`, whose leading axes broadcast.
#[track_caller]
pub(crate) fn apply(kind: LinearAlgebra, inputs: &[Array]) -> Vec<Array> {
    let batch = common_shape("solve", &Vec::from_iter(inputs.iter().map(Array::batch_shape)));
    let count = batch.iter().product();
    let with_batch = |matrix: &[usize]| [&batch[..], matrix].concat();
    if inputs.iter().any(|input| input.size() == 0) {
        let zeros = |shape: &[usize; 2]| inputs[0].device().zeros(with_batch(shape), DType::F32);
        return kind.output_shapes().iter().map(zeros).collect();
    }
    if let (LinearAlgebra::Solve { size, columns, system }, [matrices @ .., b]) = (kind, inputs)
        && size > UNROLLED_SIZE
        && count > 1
        && matrices.iter().all(|matrix| matrix.batch_shape().iter().all(|&len| len == 1))
    {
        // Systems that share their matrix are one system with more right-hand sides.
        let mut inputs = Vec::from_iter(matrices.iter().map(|matrix| matrix.shaped(&[matrix.dim(-2), size])));
        inputs.push(b.shaped(&[count, size, columns]).swap_axes(0, 1).shaped(&[size, count * columns]));
        let x = solve_system(system, &inputs).shaped(&[size, count, columns]);
        return vec![x.swap_axes(0, 1).shaped(&with_batch(&[size, columns]))];
    }
    let spread = |(input, [rows, columns]): (&Array, [usize; 2])| {
        input.broadcast_to(with_batch(&[rows, columns])).shaped(&[count, rows, columns])
    };
    let inputs = Vec::from_iter(inputs.iter().zip(kind.input_shapes()).map(spread));
    let results = composite(Composite::LinearAlgebra(kind), &inputs, |inputs| definition(kind, inputs));
    results.iter().map(|result| result.shaped(&with_batch(&result.shape()[1..]))).collect()
}

fn definition(kind: LinearAlgebra, inputs: &[Array]) -> Vec<Array> {
    let (a, b) = (&inputs[0], &inputs[inputs.len() - 1]);
    match kind {
        LinearAlgebra::Cholesky { .. } => vec![cholesky::factor(a)],
        LinearAlgebra::Lu { .. } => lu::factor(a).into(),
        LinearAlgebra::Qr { .. } => qr::factor(a).into(),
        LinearAlgebra::Eigh { .. } => eigh::factor(a).into(),
        LinearAlgebra::Svd { .. } => svd::factor(a).into(),
        LinearAlgebra::Solve { system, .. } => vec![match system {
            System::Small => solve::eliminate(a, b),
            System::Triangular(part) => triangular::solve_rows(a, part, &b.t()).t(),
            System::Factored { transposed } => solve::with_factors(&inputs[1], &inputs[2], transposed, &b.t()).t(),
        }],
    }
}
