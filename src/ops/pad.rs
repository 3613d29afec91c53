//! Padding an array with its own elements.

use crate::{Array, concatenate};

impl Array {
    /// Repeats the first element of `axis` `before` times, and the last `after` times. PyTorch calls this `replicate`.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// assert_eq!(gpu.arange(3).pad_edge(0, 2, 1).to_vec::<i32>()?, [0, 0, 0, 1, 2, 2]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn pad_edge(&self, axis: isize, before: usize, after: usize) -> Array {
        let len = self.len_to_pad("pad_edge", axis, before.max(after));
        let (first, last) = (self.slice(axis, ..len.min(1)), self.slice(axis, len.saturating_sub(1)..));
        concatenate(&[&first.repeat(before, axis), self, &last.repeat(after, axis)], axis)
    }

    /// Adds `before` and `after` elements at the ends of `axis`, mirrored about the end elements, which are not
    /// repeated. Padding that is longer than the axis is mirrored again, as in NumPy.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// assert_eq!(gpu.arange(3).pad_reflect(0, 2, 3).to_vec::<i32>()?, [2, 1, 0, 1, 2, 1, 0, 1]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn pad_reflect(&self, axis: isize, before: usize, after: usize) -> Array {
        let len = self.len_to_pad("pad_reflect", axis, before.max(after));
        if len <= 1 {
            return self.pad_edge(axis, before, after);
        }
        if before.max(after) < len {
            let (start, end) = (self.slice(axis, 1..1 + before), self.slice(axis, len - 1 - after..len - 1));
            return concatenate(&[&start.flip(axis), self, &end.flip(axis)], axis);
        }
        let (number, period) = (self.axis("pad_reflect", axis), 2 * (len - 1));
        let (start, total) = (before.next_multiple_of(period) - before, before + len + after);
        let periods = (start + total).div_ceil(period);
        let one = self.pad_reflect(axis, 0, len - 2).expand_dims(number as isize);
        let all = one.repeat(periods, number as isize).shaped(&self.shape_with(number, &[periods * period]));
        all.slice(axis, start..start + total)
    }

    /// The size of `axis`, which must have an element if there is any `padding`.
    #[track_caller]
    fn len_to_pad(&self, operation: &str, axis: isize, padding: usize) -> usize {
        let len = self.shape()[self.axis(operation, axis)];
        assert!(len > 0 || padding == 0, "{operation}: axis {axis} of {self:?} has no element to pad with");
        len
    }
}
