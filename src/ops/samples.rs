//! Functions of values that are samples along an axis: their differences, and the lines between them.

use super::operand::{common_dtype, fixed};
use crate::{Array, DType, Side};

impl Array {
    /// Each element of `axis` minus the one before it, `order` times over. That axis gets `order` shorter.
    ///
    /// For bools, it is whether the two differ.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.array(&[1, 4, 9], [3]);
    /// assert_eq!(x.diff(1, 0).to_vec::<i32>()?, [3, 5]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn diff(&self, order: usize, axis: isize) -> Array {
        let len = self.shape()[self.axis("diff", axis)];
        (0..order.min(len)).fold(self.clone(), |x, _| {
            let (earlier, later) = (x.slice(axis, ..x.dim(axis) - 1), x.slice(axis, 1..));
            if x.dtype() == DType::Bool { later ^ earlier } else { later - earlier }
        })
    }

    /// At each element, the function that has `values` at the ascending `knots` and is linear between them.
    ///
    /// Those two are vectors of one length, and the result has this array's shape. Beyond the ends it is constant.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let (knots, values) = (gpu.array(&[0f32, 2.0], [2]), gpu.array(&[10f32, 20.0], [2]));
    /// let x = gpu.array(&[-1f32, 0.5, 9.0], [3]);
    /// assert_eq!(x.interp(&knots, &values).to_vec::<f32>()?, [10.0, 12.5, 20.0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn interp(&self, knots: &Array, values: &Array) -> Array {
        let fits = knots.ndim() == 1 && knots.size() > 0 && knots.shape() == values.shape();
        assert!(fits, "interp: the knots {knots:?} and the values {values:?} are not vectors of one length above 0");
        let dtype = common_dtype("interp", &[self.into(), knots.into(), values.into()]).floating();
        let ([x, knots, values], last) = ([self, knots, values].map(|x| x.astype(DType::F32)), knots.size() - 1);

        // Beyond the ends, both neighbours are the same knot.
        let passed = knots.searchsorted(&x, Side::Right);
        let neighbours = [(&passed - fixed(1)).maximum(fixed(0)), passed.minimum(last)].map(|at| at.astype(DType::U32));
        let [[x0, x1], [y0, y1]] =
            [knots, values].map(|table| neighbours.each_ref().map(|at| table.take_trusted(at, 0)));
        let slope = (&y1 - &y0) / (&x1 - &x0);
        let [from_left, from_right] = [(&x0, &y0), (&x1, &y1)].map(|(knot, value)| &slope * (&x - knot) + value);

        // The line is NaN beyond the ends, and may be so beside an infinite value. NumPy has the same fallbacks.
        let is_level = !x.isnan() & (x.equal(&x0) | y0.equal(&y1));
        from_left.isnan().select(is_level.select(&y0, from_right), from_left).astype(dtype)
    }
}
