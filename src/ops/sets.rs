//! Results whose size would depend on the data. The caller gives a size, so that shapes stay known.

use super::operand::{common_dtype, fixed};
use crate::{Array, DType, Side};

/// What [`Array::unique`] finds. Only the fields that are used are ever computed.
#[derive(Clone, Debug)]
pub struct Unique {
    /// `[size]`: the distinct elements, ascending. Places that are left over repeat the last, or are 0 if there is
    /// none.
    pub values: Array,
    /// `[size]`, i32: the flat position at which each first occurs, or -1 in the places that are left over.
    pub indices: Array,
    /// `[size]`, i32: how often each occurs, or 0 in the places that are left over.
    pub counts: Array,
    /// The input's shape, i32: each element's place among the distinct ones. It is `size` or more if that was cut off.
    pub inverse: Array,
}

impl Array {
    /// The positions of the first `size` elements that are not zero, in row-major order: an i32 `[size]` for each axis.
    ///
    /// If there are fewer, the rest are -1. It costs a running sum.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let positions = gpu.array(&[0, 5, 0, 7], [4]).nonzero(3);
    /// assert_eq!(positions[0].to_vec::<i32>()?, [1, 3, -1]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn nonzero(&self, size: usize) -> Vec<Array> {
        assert!(self.ndim() > 0, "nonzero: {self:?} has no axes");
        let counts = self.astype(DType::Bool).flatten().cumsum(0);
        let flat = counts.searchsorted(&self.device().arange(size), Side::Right);
        let is_found = flat.less(self.size());
        let along =
            |&(len, stride): &(usize, isize)| is_found.select(flat.floor_divide(stride as usize) % len, fixed(-1));
        self.layout().axes.iter().map(along).collect()
    }

    /// The `size` smallest distinct elements, of all axes together. As in NumPy, all NaNs count as one, which is last.
    ///
    /// It costs a sort.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let unique = gpu.array(&[5, 2, 5, 5], [4]).unique(3);
    /// assert_eq!(unique.values.to_vec::<i32>()?, [2, 5, 5]);
    /// assert_eq!(unique.counts.to_vec::<i32>()?, [1, 3, 0]);
    /// assert_eq!(unique.inverse.to_vec::<i32>()?, [1, 0, 1, 1]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn unique(&self, size: usize) -> Unique {
        let (device, len) = (self.device(), self.size());
        if len == 0 {
            let (values, counts) = (device.zeros([size], self.dtype()), device.zeros([size], DType::I32));
            return Unique { values, indices: &counts - fixed(1), counts, inverse: self.astype(DType::I32) };
        }
        let keys = self.flatten().sort_key();
        let order = keys.order(0);
        let sorted = keys.take_trusted(&order, 0);
        // For each sorted element, how many distinct ones are smaller.
        let ranks = sorted.slice(0, 1..).not_equal(sorted.slice(0, ..len - 1)).pad(0, 1, 0, fixed(false)).cumsum(0);
        let [starts, ends] = [Side::Left, Side::Right].map(|side| ranks.searchsorted(&device.arange(size), side));
        let firsts = order.take_trusted(&starts.minimum(len - 1).astype(DType::U32), 0);
        let places = sorted.searchsorted(&keys, Side::Left).astype(DType::U32);
        Unique {
            values: self.flatten().take_trusted(&firsts, 0),
            indices: starts.less(len).select(firsts.astype(DType::I32), fixed(-1)),
            counts: ends - starts,
            inverse: ranks.take_trusted(&places, 0).shaped(self.shape()),
        }
    }

    /// Whether each element equals some element of `set`, which has any shape. It costs a sort of `set`.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let found = gpu.arange(4).isin(&gpu.array(&[3, 1], [2]));
    /// assert_eq!(found.to_vec::<bool>()?, [false, true, false, true]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn isin(&self, set: &Array) -> Array {
        let dtype = common_dtype("isin", &[self.into(), set.into()]);
        if set.size() == 0 {
            return self.device().zeros(self.shape(), DType::Bool);
        }
        let sorted = set.astype(dtype).flatten().sort(0);
        let places = sorted.searchsorted(self, Side::Left).minimum(set.size() - 1);
        sorted.take_trusted(&places.astype(DType::U32), 0).equal(self)
    }
}
