//! Writing at many positions, some of which may be the same.
//!
//! Atomics would add in a different order on each run. Instead the positions are sorted, every writer of one position
//! works out the same final value, and they all write that.

use super::operand::{common_shape, fixed};
use crate::{Array, DType, Side, custom_vjp};

/// Trusted indices, sorted along `axis`.
struct Sorted {
    axis: usize,
    indices: Array,
    order: Array,
}

impl Sorted {
    fn new(indices: &Array, axis: usize) -> Self {
        let order = indices.order(axis);
        Self { axis, indices: indices.take_along_trusted(&order, axis), order }
    }

    /// For each of the sorted `values`, the last one that has the same index.
    fn last_of_equals(&self, values: &Array) -> Array {
        let rows = self.indices.move_axis(self.axis as isize, -1);
        let last = rows.searchsorted(&rows, Side::Right).astype(DType::U32) - fixed(1);
        values.take_along_trusted(&last.move_axis(-1, self.axis as isize), self.axis)
    }
}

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
        let (mut indices, mut values) =
            (indices.checked(self.shape()[axis], true, message), values.broadcast_to(&shape));
        if shape[axis] > 1 {
            let sorted = Sorted::new(&indices, axis);
            values = values.take_along_trusted(&sorted.last_of_equals(&sorted.order), axis);
            indices = sorted.indices;
        }
        *self = self.put_trusted(&indices, &values, axis);
    }

    /// Adds `values` where [`take`](Array::take) would read. Values for one position all count, and are added in the
    /// same order on every run.
    ///
    /// `values` broadcasts to the shape that `take` would give. It is in place under the same conditions as
    /// [`update`](Array::update). For `n` indices it costs a sort, and `log n` passes over the values.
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
        custom_vjp(
            (self.clone(), values.shaped(&self.shape_with(axis, &[indices.size()]))),
            |(target, values)| target.add_sorted(indices, &values, axis),
            |_, _, cotangent| (cotangent.clone(), cotangent.take_trusted(&indices.flatten(), axis)),
        )
    }

    fn add_sorted(&self, indices: &Array, values: &Array, number: usize) -> Array {
        let (count, mut along) = (indices.size(), vec![1; self.ndim()]);
        along[number] = count;
        let sorted = Sorted::new(&indices.shaped(&along), number);

        // After the pass with distance d, each value is the sum of up to 2d values of its position, ending with its own.
        let mut sums = values.astype(self.dtype().accumulator()).take_along_trusted(&sorted.order, number);
        let positions = self.device().iota(count).shaped(&along);
        for distance in (0..).map(|bit| 1usize << bit).take_while(|&distance| distance < count) {
            let earlier = positions.maximum(distance) - distance;
            let is_same = positions.greater_equal(distance)
                & sorted.indices.take_along_trusted(&earlier, number).equal(&sorted.indices);
            sums = is_same.select(sums.take_along_trusted(&earlier, number) + &sums, &sums);
        }
        let totals = self.take_along_trusted(&sorted.indices, number) + sorted.last_of_equals(&sums);
        self.put_trusted(&sorted.indices, &totals, number)
    }
}
