//! Reading and writing at positions that come from data.

use super::operand::{Kind, Number, common_shape};
use crate::graph::{Check, Indexed, Op};
use crate::{Array, DType, Operand};

impl Array {
    /// These indices as u32 below `limit`. Any other fails whatever depends on it, with `message`.
    #[track_caller]
    pub(crate) fn checked(&self, limit: usize, wraps: bool, message: &'static str) -> Array {
        let operation = message.split(':').next().unwrap_or(message);
        assert!(self.dtype().is_integer(), "{operation}: {self:?} cannot be used as indices");
        assert!(limit > 0 || self.size() == 0, "{operation}: the axis is empty");
        self.device().node(Op::Checked(Check { limit, wraps, message }), &[self], DType::U32, self.shape())
    }

    /// Where trusted `indices`, broadcast to `shape`, point along `axis`. That axis becomes `shape`'s next `rank` axes.
    pub(super) fn indexed(&self, indices: &Array, axis: usize, shape: &[usize], rank: usize) -> Indexed {
        Indexed::along(self.shape(), indices.shape(), axis, shape, rank)
    }

    /// [`Array::take`], for u32 indices that are known to be in range.
    #[track_caller]
    pub(crate) fn take_trusted(&self, indices: &Array, axis: usize) -> Array {
        let shape = self.shape_with(axis, indices.shape());
        let aligned = indices.shaped(&[indices.shape(), &vec![1; self.ndim() - axis - 1]].concat());
        let op = Op::Gather(self.indexed(&aligned, axis, &shape, indices.ndim()));
        self.device().node(op, &[self, &aligned.broadcast_to(&shape)], self.dtype(), &shape)
    }

    /// This array with `values` written along `axis` at trusted u32 `indices` of the same rank, which broadcast to
    /// them. Values for one position must be equal.
    #[track_caller]
    pub(crate) fn put_trusted(&self, indices: &Array, values: &Array, axis: usize) -> Array {
        self.updated(self.indexed(indices, axis, values.shape(), 1), indices, values)
    }

    #[track_caller]
    fn updated(&self, place: Indexed, indices: &Array, values: &Array) -> Array {
        if values.size() == 0 {
            return self.clone();
        }
        let inputs = [self, &values.astype(self.dtype()), &indices.broadcast_to(values.shape())];
        self.device().node(Op::Update(place), &inputs, self.dtype(), self.shape())
    }

    /// The positions of `axis` that `indices` name. In the result, the indices' axes take that axis's place.
    ///
    /// Negative indices count from the end. One that is out of range makes reading the result, or anything made from
    /// it, an [`Error::Index`](crate::Error::Index).
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let rows = gpu.arange(6).reshape([3, 2]).take(&gpu.array(&[2, 0], [2]), 0);
    /// assert_eq!(rows.to_vec::<i32>()?, [4, 5, 0, 1]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn take(&self, indices: &Array, axis: isize) -> Array {
        let axis = self.axis("take", axis);
        self.take_trusted(
            &indices.checked(self.shape()[axis], true, "take: index {index} is outside an axis of size {limit}"),
            axis,
        )
    }

    /// [`Array::take_along_axis`], for u32 indices that are known to be in range.
    #[track_caller]
    pub(crate) fn take_along_trusted(&self, indices: &Array, axis: usize) -> Array {
        let shape = common_shape("take_along_axis", &[&self.shape_with(axis, &[1]), indices.shape()]);
        self.device().node(
            Op::Gather(self.indexed(indices, axis, &shape, 1)),
            &[self, &indices.broadcast_to(&shape)],
            self.dtype(),
            &shape,
        )
    }

    /// The same, for `indices` of which none repeats along `axis`, and whose other axes are this array's. Its gradient
    /// has nothing to add up.
    #[track_caller]
    pub(crate) fn take_distinct(&self, indices: &Array, axis: usize) -> Array {
        let place = Indexed { is_distinct: true, ..self.indexed(indices, axis, indices.shape(), 1) };
        self.device().node(Op::Gather(place), &[self, indices], self.dtype(), indices.shape())
    }

    /// Picks along `axis` separately for each position of the other axes, as the result of
    /// [`argsort`](Array::argsort) asks. `indices` has this array's rank, and the other axes broadcast.
    ///
    /// Indices are checked as in [`take`](Array::take).
    #[track_caller]
    pub fn take_along_axis(&self, indices: &Array, axis: isize) -> Array {
        let axis = self.axis("take_along_axis", axis);
        assert!(indices.ndim() == self.ndim(), "take_along_axis: {indices:?} does not have the rank of {self:?}");
        let message = "take_along_axis: index {index} is outside an axis of size {limit}";
        self.take_along_trusted(&indices.checked(self.shape()[axis], true, message), axis)
    }

    /// Overwrites `axis` from `start` on with `values`, whose other axes broadcast to this array's.
    ///
    /// It writes in place when nothing else needs the old value. If something does, such as a clone, the array is
    /// copied first, which [`Counters::copied_bytes`](crate::Counters::copied_bytes) shows. `start` is a number or an
    /// integer array of one element, and changing it needs no new plan.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let mut x = gpu.zeros([5], lazuli::DType::I32);
    /// x.update(0, 2, &gpu.array(&[7, 8], [2]));
    /// assert_eq!(x.to_vec::<i32>()?, [0, 0, 7, 8, 0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn update(&mut self, axis: isize, start: impl Into<Operand>, values: &Array) {
        let number = self.axis("update", axis);
        let fits = values.ndim() == self.ndim()
            && values.shape()[number] <= self.shape()[number]
            && (0..self.ndim())
                .all(|other| other == number || [1, self.shape()[other]].contains(&values.shape()[other]));
        assert!(fits, "update: {values:?} does not fit along axis {axis} of {self:?}");
        let (len, mut base) = (values.shape()[number], self.layout());
        let limit = self.shape()[number] - len + 1;
        let start =
            start.into().position("update", self, limit, "update: the start is {index}, and must be below {limit}");
        base.axes[number].0 = len;
        let values = values.broadcast_to(base.shape());
        let stride = base.axes[number].1 as usize;
        *self = self.updated(Indexed::shifted(base, stride, limit), &start, &values);
    }

    /// Overwrites what [`take`](Array::take) would read with `values`, which broadcast to the shape that it would give.
    ///
    /// It is in place under the same conditions as [`update`](Array::update). Unlike
    /// [`put_along_axis`](Array::put_along_axis) it sorts nothing, so a position that `indices` name twice must get the
    /// same values both times. Otherwise each of its elements comes from one or the other.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let mut x = gpu.zeros([4], lazuli::DType::I32);
    /// x.update_at(0, &gpu.array(&[3, 1], [2]), &gpu.array(&[7, 8], [2]));
    /// assert_eq!(x.to_vec::<i32>()?, [0, 8, 0, 7]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn update_at(&mut self, axis: isize, indices: &Array, values: &Array) {
        let axis = self.axis("update_at", axis);
        let shape = self.shape_with(axis, indices.shape());
        let message = "update_at: index {index} is outside an axis of size {limit}";
        let aligned = [indices.shape(), &vec![1; self.ndim() - axis - 1]].concat();
        let positions = indices.checked(self.shape()[axis], true, message).shaped(&aligned);
        let place = self.indexed(&positions, axis, &shape, indices.ndim());
        *self = self.updated(place, &positions, &values.broadcast_to(&shape));
    }
}

impl Operand {
    /// This as one u32 below `limit`. A number is checked now, and an array when it is evaluated.
    #[track_caller]
    pub(crate) fn position(&self, operation: &str, beside: &Array, limit: usize, message: &'static str) -> Array {
        match &self.0 {
            Kind::Array(array) if array.size() == 1 => array.shaped(&[]).checked(limit, false, message),
            Kind::Number(Number::Integer(index)) => {
                let fill = || message.replace("{index}", &index.to_string()).replace("{limit}", &limit.to_string());
                assert!((0..limit as i128).contains(index), "{}", fill());
                self.resolve(operation, beside.device(), DType::U32)
            }
            other => panic!("{operation}: a position is one integer, not {other:?}"),
        }
    }
}
