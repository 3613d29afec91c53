//! Running sums.

use super::operand::fixed;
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
        let rows = self.astype(self.dtype().accumulator()).move_axis(self.axis("cumsum", axis) as isize, -1);
        let sums = running_sums(&rows).move_axis(-1, axis);
        if self.dtype().is_float() { sums.astype(self.dtype()) } else { sums }
    }
}

/// Sums each run by itself, then the runs' totals, and adds the two.
fn running_sums(x: &Array) -> Array {
    let (device, last, len) = (x.device(), x.ndim() - 1, x.dim(-1));
    if len <= 1 {
        return x.clone();
    }
    let rows = Rows::tiled(x.size() / len, len);
    let local = device.node(Op::RunningSums(rows), &[x], x.dtype(), x.shape());
    if rows.runs() == 1 {
        return local;
    }
    let total_of =
        |run: &Array| local.take_trusted(&(run * fixed(rows.run) + fixed(rows.run - 1)).minimum(len - 1), last);
    let ends = running_sums(&total_of(&device.iota(rows.runs())));
    let run = device.iota(len) >> fixed(rows.run.ilog2());
    let start = ends.take_trusted(&(run.maximum(fixed(1)) - fixed(1)), last);
    let sum = run.equal(fixed(0)).select(&local, start + &local);
    if !x.dtype().is_float() {
        return sum;
    }
    // The sum at a run's end was rounded differently, and is where the next run starts. So an element that has reached
    // its run's total takes that sum, and one that has not may not pass it. In exact arithmetic this changes nothing.
    let (end, total) = (ends.take_trusted(&run, last), total_of(&run));
    (local.equal(&total) | local.less(total) & sum.greater(&end)).select(end, &sum).with_gradient_of(&sum)
}
