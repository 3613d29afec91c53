//! Sorting and searching.

use super::operand::common_dtype;
use crate::graph::{Op, Rows, Search, Sort};
use crate::{Array, DType};

/// Where [`Array::searchsorted`] puts a value among its equals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// Before them.
    Left,
    /// After them.
    Right,
}

impl Array {
    /// The stable order of these u32 keys along `axis`, as u32 positions.
    #[track_caller]
    pub(crate) fn order(&self, axis: usize) -> Array {
        self.first_in_order(self.shape()[axis], axis)
    }

    /// The first `keep` positions of [`Array::order`].
    #[track_caller]
    fn first_in_order(&self, keep: usize, axis: usize) -> Array {
        let (rows, shape) = (Rows::along(self.shape(), axis), self.shape_with(axis, &[keep]));
        if rows.len <= 1 {
            return self.device().zeros(shape, DType::U32);
        }
        self.device().node(Op::Sort(Sort { rows, keep }), &[self], DType::U32, &shape)
    }

    /// The i32 positions that would sort `axis`. Equal elements keep their order, and NaN comes last.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// assert_eq!(gpu.array(&[3, 1, 3, 2], [4]).argsort(0).to_vec::<i32>()?, [1, 3, 0, 2]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn argsort(&self, axis: isize) -> Array {
        self.sort_key().order(self.axis("argsort", axis)).astype(DType::I32)
    }

    /// The elements in ascending order along `axis`, with NaN last.
    #[track_caller]
    pub fn sort(&self, axis: isize) -> Array {
        let axis = self.axis("sort", axis);
        self.take_distinct(&self.sort_key().order(axis), axis)
    }

    /// The `k` largest elements along `axis`, largest first, and their i32 positions.
    ///
    /// NaN counts as largest, and the earlier of two equal elements comes first. For a small `k` it costs about one
    /// pass over the array, and for a large one as much as a sort.
    #[track_caller]
    pub fn top_k(&self, k: usize, axis: isize) -> (Array, Array) {
        let number = self.axis("top_k", axis);
        assert!(k <= self.shape()[number], "top_k: axis {axis} of {self:?} has fewer than {k} elements");
        let positions = (!self.sort_key()).first_in_order(k, number);
        (self.take_distinct(&positions, number), positions.astype(DType::I32))
    }

    /// Where each of `values` would go in this array, whose last axis is sorted, as i32 from 0 to that axis's size.
    ///
    /// A vector serves values of any shape. With more axes, `values` has the same leading ones, and each row is searched
    /// for its own values.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let (sorted, values) = (gpu.array(&[1, 2, 2, 5], [4]), gpu.array(&[2, 9], [2]));
    /// assert_eq!(sorted.searchsorted(&values, lazuli::Side::Left).to_vec::<i32>()?, [1, 4]);
    /// assert_eq!(sorted.searchsorted(&values, lazuli::Side::Right).to_vec::<i32>()?, [3, 4]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn searchsorted(&self, values: &Array, side: Side) -> Array {
        let (rows, &[len]) = self.shape().split_at(self.axis("searchsorted", -1)) else {
            unreachable!("it is the last axis")
        };
        assert!(
            values.shape().starts_with(rows),
            "searchsorted: {values:?} does not have a row for each row of {self:?}"
        );
        if len == 0 {
            return self.device().zeros(values.shape(), DType::I32);
        }
        let dtype = common_dtype("searchsorted", &[self.into(), values.into()]);
        Self::search_words(&[[&self.astype(dtype), &values.astype(dtype)]], side)
    }

    /// [`Array::searchsorted`] for keys of several `words`, the most significant first. Each is a pair of the sorted
    /// rows, which are not empty, and the values.
    #[track_caller]
    pub(crate) fn search_words(words: &[[&Array; 2]], side: Side) -> Array {
        let [sorted, values] = words[0];
        let per_row = values.shape()[sorted.ndim() - 1..].iter().product();
        let search = Search { len: sorted.dim(-1), values: per_row, right: side == Side::Right };
        sorted.device().node(Op::Search(search), words.as_flattened(), DType::I32, values.shape())
    }
}
