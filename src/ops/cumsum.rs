//! Running sums.

use crate::Array;
use crate::graph::{Op, Rows};

impl Array {
    /// The running sums along `axis`, in the dtypes of [`sum`](Array::sum).
    ///
    /// Despite rounding, the sums of non-negative values never fall, and a zero leaves the sum exactly as it was. So
    /// the result can serve as a distribution function.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// assert_eq!(gpu.arange(5).cumsum(0).to_vec::<i32>()?, [0, 1, 3, 6, 10]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn cumsum(&self, axis: isize) -> Array {
        let (x, rows) = (self.astype(self.dtype().accumulator()), Rows::along(self.shape(), self.axis("cumsum", axis)));
        let sums = if rows.len <= 1 { x } else { self.device().node(Op::PrefixSum(rows), &[&x], x.dtype(), x.shape()) };
        if self.dtype().is_float() { sums.astype(self.dtype()) } else { sums }
    }
}
