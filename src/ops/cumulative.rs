//! Running totals.

use crate::graph::{Op, Prefix, Reduction, Rows, Running};
use crate::{Array, DType};

/// Computes `prefix` of `inputs`, in the shape of the first.
pub(crate) fn along_rows(prefix: Prefix, inputs: &[&Array]) -> Array {
    let x = inputs[0];
    if prefix.rows.len <= 1 { x.clone() } else { x.device().node(Op::Prefix(prefix), inputs, x.dtype(), x.shape()) }
}

impl Array {
    /// The running totals along `axis` in the dtype in which this array's accumulate.
    #[track_caller]
    fn running(&self, operation: &str, kind: Reduction, axis: isize) -> Array {
        let (x, rows) =
            (self.astype(self.dtype().accumulator()), Rows::along(self.shape(), self.axis(operation, axis)));
        let totals = along_rows(Prefix { kind: Running::Totals(kind), rows, reverse: false }, &[&x]);
        if self.dtype().is_float() { totals.astype(self.dtype()) } else { totals }
    }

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
        self.running("cumsum", Reduction::Sum, axis)
    }

    /// The running products along `axis`, in the dtypes of [`prod`](Array::prod).
    #[track_caller]
    pub fn cumprod(&self, axis: isize) -> Array {
        self.running("cumprod", Reduction::Product, axis)
    }

    /// The largest element so far along `axis`. From a NaN on, it is NaN.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// assert_eq!(gpu.array(&[2, 1, 5, 3], [4]).cummax(0).to_vec::<i32>()?, [2, 2, 5, 5]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn cummax(&self, axis: isize) -> Array {
        self.running("cummax", Reduction::Max, axis).astype(self.dtype())
    }

    /// Like [`cummax`](Array::cummax), for the smallest element.
    #[track_caller]
    pub fn cummin(&self, axis: isize) -> Array {
        self.running("cummin", Reduction::Min, axis).astype(self.dtype())
    }

    /// `log(cumsum(exp(x)))` along `axis`, without overflow or underflow.
    #[track_caller]
    pub fn logcumsumexp(&self, axis: isize) -> Array {
        self.astype(DType::F32).running("logcumsumexp", Reduction::LogSumExp, axis).astype(self.dtype().floating())
    }
}
