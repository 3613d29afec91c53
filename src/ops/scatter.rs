//! Writing at many positions, some of which may be the same.

use super::operand::common_shape;
use crate::Array;
use crate::graph::{Combine, Op, Scatter};

impl Array {
    /// Writes `values` where [`take_along_axis`](Array::take_along_axis) would read. Of several values for one position
    /// the last stays.
    ///
    /// It is in place under the same conditions as [`update`](Array::update), and costs a sort of the indices.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let mut x = gpu.zeros([2, 3], lazuli::DType::I32);
    /// x.put_along_axis(&gpu.array(&[2, 0], [2, 1]), &gpu.scalar(7), 1);
    /// assert_eq!(x.to_vec::<i32>()?, [0, 0, 7, 7, 0, 0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn put_along_axis(&mut self, indices: &Array, values: &Array, axis: isize) {
        let axis = self.axis("put_along_axis", axis);
        let shape = common_shape("put_along_axis", &[&self.shape_with(axis, &[1]), indices.shape()]);
        let fits = indices.ndim() == self.ndim() && shape == self.shape_with(axis, &shape[axis..=axis]);
        assert!(fits, "put_along_axis: {indices:?} does not fit along axis {axis} of {self:?}");
        let message = "put_along_axis: index {index} is outside an axis of size {limit}";
        let (indices, values) = (indices.checked(self.shape()[axis], true, message), values.astype(self.dtype()));
        *self = self.scattered(&indices, &values.broadcast_to(&shape), axis, Combine::Last);
    }

    /// Adds `values` where [`take`](Array::take) would read. Values for one position all count, and are added in the
    /// same order on every run.
    ///
    /// `values` broadcasts to the shape that `take` would give. It costs a sort of the indices and a pass over the
    /// values. A histogram needs no sort: that is when this array is a vector of up to some ten thousand elements, and
    /// the values are integers or one number. If the values are much fewer than this array's elements, it is in place
    /// under the same conditions as [`update`](Array::update).
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let mut counts = gpu.zeros([3], lazuli::DType::I32);
    /// counts.scatter_add(&gpu.array(&[2, 0, 2, 2], [4]), &gpu.scalar(1), 0);
    /// assert_eq!(counts.to_vec::<i32>()?, [1, 0, 3]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn scatter_add(&mut self, indices: &Array, values: &Array, axis: isize) {
        let number = self.axis("scatter_add", axis);
        let values = values.broadcast_to(self.shape_with(number, indices.shape()));
        let message = "scatter_add: index {index} is outside an axis of size {limit}";
        *self = self.add_trusted(&indices.checked(self.shape()[number], true, message), &values, number);
    }

    /// This array after [`Array::scatter_add`], for u32 indices that are known to be in range and all their values.
    #[track_caller]
    pub(crate) fn add_trusted(&self, indices: &Array, values: &Array, axis: usize) -> Array {
        let mut along = vec![1; self.ndim()];
        along[axis] = indices.size();
        let values = values.shaped(&self.shape_with(axis, &[indices.size()])).astype(self.dtype().accumulator());
        self.scattered(&indices.shaped(&along), &values, axis, Combine::Add)
    }

    /// This array with `values` combined into it along `axis`, at trusted u32 `indices` that broadcast to them.
    #[track_caller]
    pub(crate) fn scattered(&self, indices: &Array, values: &Array, axis: usize, combine: Combine) -> Array {
        if values.size() == 0 {
            return self.clone();
        }
        let op = Op::Scatter(Scatter { place: self.indexed(indices, axis, values.shape(), 1), axis, combine });
        self.device().node(op, &[self, values, &indices.broadcast_to(values.shape())], self.dtype(), self.shape())
    }
}
