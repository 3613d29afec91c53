//! Arrays in regular patterns: triangles, diagonals, tiles and grids.

use super::operand::fixed;
use crate::array::count;
use crate::{Array, DType};
use std::borrow::Borrow;

/// The order of the first two axes of a [`meshgrid`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Indexing {
    /// The first vector runs along the columns and the second along the rows, as in a plot. This is NumPy's default.
    Xy,
    /// Each vector runs along the axis of its own number.
    Ij,
}

/// The coordinates of a grid: each of the `vectors`, repeated along the axes of all the others. They are views.
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// let grid = lazuli::meshgrid(&[gpu.arange(3), gpu.arange(2)], lazuli::Indexing::Xy);
/// assert_eq!(grid[0].shape(), [2, 3]);
/// assert_eq!(grid[1].to_vec::<i32>()?, [0, 0, 0, 1, 1, 1]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn meshgrid(vectors: &[impl Borrow<Array>], indexing: Indexing) -> Vec<Array> {
    let shape = Vec::from_iter(vectors.iter().map(|vector| vector.borrow().size()));
    let mut grid = Vec::new();
    for (axis, vector) in vectors.iter().map(Borrow::borrow).enumerate() {
        assert!(vector.ndim() == 1, "meshgrid: {vector:?} is not a vector");
        let mut along = vec![1; shape.len()];
        along[axis] = shape[axis];
        let spread = vector.shaped(&along).broadcast_to(&shape);
        grid.push(if indexing == Indexing::Xy && shape.len() > 1 { spread.swap_axes(0, 1) } else { spread });
    }
    grid
}

impl Array {
    /// Each matrix of `[..., rows, columns]` with zeros above a diagonal, which is `offset` columns right of the main
    /// one.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.array(&[1, 2, 3, 4], [2, 2]);
    /// assert_eq!(x.tril(0).to_vec::<i32>()?, [1, 0, 3, 4]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn tril(&self, offset: isize) -> Array {
        self.beyond_diagonal("tril", offset).less_equal(fixed(0)).select(self, fixed(false))
    }

    /// Each matrix of `[..., rows, columns]` with zeros below a diagonal, which is `offset` columns right of the main
    /// one.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.array(&[1, 2, 3, 4], [2, 2]);
    /// assert_eq!(x.triu(1).to_vec::<i32>()?, [0, 2, 0, 0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn triu(&self, offset: isize) -> Array {
        self.beyond_diagonal("triu", offset).greater_equal(fixed(0)).select(self, fixed(false))
    }

    /// For each element of these matrices, how many columns it lies to the right of the diagonal at `offset`.
    #[track_caller]
    fn beyond_diagonal(&self, operation: &str, offset: isize) -> Array {
        let &[.., rows, columns] = self.shape() else { panic!("{operation}: {self:?} is not a matrix") };
        let offset = offset.clamp(-(rows as isize), columns as isize) as i32;
        // At the full shape, the positions are computed where they are used, and no mask is stored.
        let row = self.device().arange(rows).expand_dims(1).broadcast_to(self.shape());
        self.device().arange(columns).broadcast_to(self.shape()) - offset - row
    }

    /// For a vector, the square matrix that has it on the diagonal at `offset`. For a matrix, that diagonal.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.array(&[7, 8], [2]);
    /// assert_eq!(x.diag(0).to_vec::<i32>()?, [7, 0, 0, 8]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn diag(&self, offset: isize) -> Array {
        assert!(matches!(self.ndim(), 1 | 2), "diag: {self:?} is neither a vector nor a matrix");
        if self.ndim() == 2 {
            return self.diagonal(offset, 0, 1);
        }
        let (before, after) = (offset.max(0).unsigned_abs(), offset.min(0).unsigned_abs());
        let side = self.size() + before + after;
        let columns = self.pad(0, before, after, fixed(0)).broadcast_to([side, side]);
        columns.beyond_diagonal("diag", offset).equal(fixed(0)).select(columns, fixed(false))
    }

    /// These integers with a new last axis of `classes`, which is 1 at each one's own position and 0 elsewhere.
    ///
    /// One that is negative or too large is an [`Error::Index`](crate::Error::Index), as it is an error in PyTorch.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.array(&[2, 0], [2]);
    /// assert_eq!(x.one_hot(3, lazuli::DType::I32).to_vec::<i32>()?, [0, 0, 1, 1, 0, 0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn one_hot(&self, classes: usize, dtype: DType) -> Array {
        let indices = self.checked(classes, false, "one_hot: the class is {index}, and must be below {limit}");
        indices.expand_dims(-1).equal(self.device().iota(classes)).astype(dtype)
    }

    /// Repeats the whole array `times[axis]` times along each axis. It is a view.
    ///
    /// As in NumPy, `times` and the shape line up at their ends, and the shorter starts with ones.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let tiled = gpu.arange(2).tile([2, 2]);
    /// assert_eq!(tiled.shape(), [2, 4]);
    /// assert_eq!(tiled.to_vec::<i32>()?, [0, 1, 0, 1, 0, 1, 0, 1]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn tile(&self, times: impl AsRef<[usize]>) -> Array {
        let rank = self.ndim().max(times.as_ref().len());
        let [times, sizes] = [times.as_ref(), self.shape()].map(|list| [&vec![1; rank - list.len()], list].concat());
        let pairs = Vec::from_iter(times.into_iter().zip(sizes).map(|(times, size)| [times, size]));
        let single = Vec::from_iter(pairs.iter().flat_map(|&[_, size]| [1, size]));
        let tiles = self.shaped(&single).broadcast_to(pairs.as_flattened());
        tiles.shaped(&Vec::from_iter(pairs.iter().map(|pair| count(pair))))
    }
}
