//! Triangular solves, by substitution. Inside, each right-hand side is a row, and so an independent item of a loop.

use super::UNROLLED_SIZE;
use super::blocks::{block, copied, half_of_blocks, pad_with_identity, uninitialized, write};
use super::loops::{in_one_kernel, scan_steps};
use super::solve::{solve_system, with_right_side};
use crate::graph::{System, Triangular};
use crate::ops::operand::fixed;
use crate::{Array, concatenate};

/// The most unknowns that one loop finds. Only a right-hand side is in workgroup memory, and not the matrix.
pub(super) const BLOCK: usize = 128;

/// The half of a matrix that [`Array::solve_triangular`] reads. Both include the diagonal.
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// let (a, b) = (gpu.array(&[1.0f32, 2.0, 3.0, 1.0], [2, 2]), gpu.array(&[5.0f32, 2.0], [2]));
/// assert_eq!(a.solve_triangular(&b, lazuli::Triangle::Upper).to_vec::<f32>()?, [1.0, 2.0]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Triangle {
    /// The diagonal and what is below it.
    Lower,
    /// The diagonal and what is above it.
    Upper,
}

impl Array {
    /// The `x` with `self @ x` equal to `b`, where only one `triangle` of this array is read.
    ///
    /// The shapes are those of [`solve`](Array::solve). A zero on the diagonal gives infinities or NaN. To solve with
    /// the transpose, pass `self.t()` and the other triangle.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let (l, b) = (gpu.array(&[2.0f32, 0.0, 1.0, 4.0], [2, 2]), gpu.array(&[2.0f32, 9.0], [2]));
    /// assert_eq!(l.solve_triangular(&b, lazuli::Triangle::Lower).to_vec::<f32>()?, [1.0, 2.0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn solve_triangular(&self, b: &Array, triangle: Triangle) -> Array {
        self.square_size("solve_triangular");
        let system = System::Triangular(Triangular { lower: triangle == Triangle::Lower, unit: false });
        with_right_side("solve_triangular", self, b, |a, b| solve_system(system, &[a, b]))
    }

    /// The `x` with `self @ self.t() @ x` equal to `b`, where this array is a [`cholesky`](Array::cholesky) factor.
    ///
    /// The shapes are those of [`solve`](Array::solve). Only the lower triangle is used.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let l = gpu.array(&[4.0f32, 2.0, 2.0, 10.0], [2, 2]).cholesky();
    /// assert_eq!(l.cholesky_solve(&gpu.array(&[8.0f32, 22.0], [2])).round().to_vec::<f32>()?, [1.0, 2.0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn cholesky_solve(&self, b: &Array) -> Array {
        self.square_size("cholesky_solve");
        with_right_side("cholesky_solve", self, b, |lower, b| {
            lower.t().solve_triangular(&lower.solve_triangular(&b, Triangle::Lower), Triangle::Upper)
        })
    }
}

/// The solution for each row of `sides`, which is `[batch, count, size]`.
pub(super) fn solve_rows(matrices: &Array, part: Triangular, sides: &Array) -> Array {
    let size = matrices.dim(-1);
    if size <= BLOCK {
        let [solutions] = in_one_kernel(matrices.device(), || match size {
            ..=UNROLLED_SIZE => [unrolled(matrices, part, sides)],
            _ => [substitute(&matrices.t(), part, sides.clone())],
        });
        return solutions;
    }
    // Blocks of one size, and of few sizes, share their shaders.
    let side = size.div_ceil(size.div_ceil(BLOCK)).next_multiple_of(BLOCK / 4);
    let matrices = pad_with_identity(matrices, size.next_multiple_of(side));
    let sides = sides.pad(-1, 0, matrices.dim(-1) - size, fixed(0));
    let mut solver = Blocked { solutions: uninitialized(&sides, sides.shape()), matrices, part, side };
    solver.solve(0, &sides);
    solver.solutions.slice(-1, ..size)
}

fn unrolled(matrices: &Array, part: Triangular, sides: &Array) -> Array {
    if !part.lower {
        return unrolled(&matrices.flip(-1).flip(-2), part.transposed(), &sides.flip(-1)).flip(-1);
    }
    let (mut rest, mut unknowns) = (sides.clone(), Vec::new());
    for done in 0..matrices.dim(-1) {
        let column = block(matrices, done.., done..=done).t();
        let unknown = if part.unit { rest.slice(-1, ..1) } else { rest.slice(-1, ..1) / column.slice(-1, ..1) };
        rest = rest.slice(-1, 1..) - &unknown * column.slice(-1, 1..);
        unknowns.push(unknown);
    }
    concatenate(&unknowns, -1)
}

/// [`solve_rows`] as one loop. `columns` has the columns of each matrix as its rows.
pub(super) fn substitute(columns: &Array, part: Triangular, sides: Array) -> Array {
    let (_, [unknowns]) = scan_steps(sides.dim(-1), !part.lower, [sides], |step, [sides]| {
        let column = columns.take_trusted(step, 1).expand_dims(1);
        let own = |rows: &Array| rows.take_trusted(step, 2).expand_dims(2);
        let unknown = if part.unit { own(&sides) } else { own(&sides) / own(&column) };
        // The other triangle only reaches elements whose steps are over, and those are not read again.
        ([sides - &unknown * column], [unknown.squeeze(2)])
    });
    unknowns.move_axis(0, 2)
}

/// A solve whose matrices are whole blocks of `side`.
struct Blocked {
    matrices: Array,
    part: Triangular,
    side: usize,
    solutions: Array,
}

impl Blocked {
    /// [`substitute`] for one block. Each step waits for the last, so the divisions are done before and after the loop.
    fn solve_block(&self, columns: &Array, sides: &Array) -> Array {
        let with_unit_diagonal = |columns| substitute(&columns, Triangular { unit: true, ..self.part }, sides.clone());
        if self.part.unit {
            return with_unit_diagonal(copied(columns));
        }
        let diagonal = columns.diagonal(0, 1, 2);
        with_unit_diagonal(columns / diagonal.expand_dims(2)) / diagonal.expand_dims(1)
    }

    /// Finds the unknowns from `start` on, as many as `sides` is wide. The terms of those that were found earlier have
    /// been subtracted from `sides`.
    fn solve(&mut self, start: usize, sides: &Array) {
        let end = start + sides.dim(-1);
        if sides.dim(-1) == self.side {
            let solutions = self.solve_block(&block(&self.matrices, start..end, start..end).t(), sides);
            return write(&mut self.solutions, 2, start, &solutions);
        }
        let middle = start + half_of_blocks(end - start, self.side);
        let (first, second) = if self.part.lower { (start..middle, middle..end) } else { (middle..end, start..middle) };
        let [first_sides, second_sides] =
            [&first, &second].map(|half| sides.slice(-1, half.start - start..half.end - start));
        self.solve(first.start, &first_sides);
        let terms = self.solutions.slice(-1, first.clone()).matmul(block(&self.matrices, second.clone(), first).t());
        self.solve(second.start, &(second_sides - terms));
    }
}
