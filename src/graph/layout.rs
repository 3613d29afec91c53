//! Strided views.

/// Maps the elements of a shape, in row-major order, to positions in a flat value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub offset: usize,
    /// Size and stride, outermost first.
    pub axes: Vec<(usize, isize)>,
    pub shift: Option<Shift>,
}

/// A further offset that is known only when a plan runs: `step` times one of its inputs, which is below `count`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shift {
    pub input: u32,
    pub step: u32,
    pub count: u32,
}

impl Layout {
    pub fn new(axes: Vec<(usize, isize)>) -> Self {
        Self { offset: 0, axes, shift: None }
    }

    pub fn contiguous(shape: &[usize]) -> Self {
        let mut axes = vec![(0, 0); shape.len()];
        let mut stride = 1isize;
        for (axis, &size) in axes.iter_mut().zip(shape).rev() {
            *axis = (size, stride);
            stride = stride.saturating_mul(size as isize);
        }
        Self::new(axes)
    }

    pub fn strided(axes: &[(usize, usize)]) -> Self {
        Self::new(axes.iter().map(|&(size, stride)| (size, stride as isize)).collect())
    }

    pub fn shape(&self) -> Vec<usize> {
        self.axes.iter().map(|axis| axis.0).collect()
    }

    pub fn len(&self) -> usize {
        self.axes.iter().map(|axis| axis.0).product()
    }

    /// This layout of a value of its own shape, repeated along new leading axes and along axes of size 1.
    pub fn broadcast(&self, shape: &[usize]) -> Self {
        let mut axes = Vec::from_iter(shape.iter().map(|&size| (size, 0)));
        for (axis, own) in axes.iter_mut().rev().zip(self.axes.iter().rev()).filter(|(_, own)| own.0 != 1) {
            *axis = *own;
        }
        Self { axes, ..*self }
    }

    /// This layout with its axes in another `order`.
    pub fn permuted(&self, order: &[usize]) -> Self {
        Self { axes: order.iter().map(|&axis| self.axes[axis]).collect(), ..*self }
    }

    /// How far its positions go below `offset`, and how far above.
    pub fn reach(&self) -> (usize, usize) {
        let lengths = || self.axes.iter().map(|&(size, stride)| (size as isize - 1) * stride);
        (lengths().map(|length| (-length).max(0) as usize).sum(), lengths().map(|length| length.max(0) as usize).sum())
    }

    /// The same mapping with as few axes as possible.
    pub fn collapsed(&self) -> Self {
        let mut axes: Vec<(usize, isize)> = Vec::new();
        for &(size, stride) in self.axes.iter().filter(|axis| axis.0 != 1) {
            match axes.last_mut() {
                Some(outer) if outer.1 == stride * size as isize => *outer = (outer.0 * size, stride),
                _ => axes.push((size, stride)),
            }
        }
        Self { axes, ..*self }
    }

    /// Whether the elements are consecutive, from `offset` on.
    pub fn is_contiguous(&self) -> bool {
        matches!(self.collapsed().axes[..], [] | [(_, 1)])
    }

    /// Whether it has more elements than the range that it covers, even without the axes that only repeat.
    pub fn overlaps(&self) -> bool {
        let (below, above) = self.reach();
        self.axes.iter().filter(|axis| axis.1 != 0).map(|axis| axis.0).product::<usize>() > below + above + 1
    }

    /// Whether this is the whole of a value of `len` elements, in order.
    pub fn is_identity(&self, len: usize) -> bool {
        self.offset == 0 && self.shift.is_none() && self.len() == len && self.is_contiguous()
    }

    /// The length of the runs within which this layout only moves elements around, or 0 if it is not like that.
    pub fn shuffled_run(&self) -> usize {
        let is_outer = |&(size, stride): &(usize, isize)| stride == (self.len() / size) as isize;
        let inner = &self.axes[usize::from(self.axes.first().is_some_and(is_outer))..];
        let run: usize = inner.iter().map(|axis| axis.0).product();
        let reach = |pick: fn(isize, isize) -> isize| {
            self.offset as isize
                + inner.iter().map(|&(size, stride)| pick(0, (size as isize - 1) * stride)).sum::<isize>()
        };
        if self.shift.is_none() && reach(isize::min) >= 0 && reach(isize::max) < run as isize { run } else { 0 }
    }

    /// Where each `chunk` of its elements starts, and the step within a chunk, if none crosses the end of an axis.
    pub fn chunk_starts(&self, chunk: usize) -> Option<(Self, isize)> {
        let mut starts = self.collapsed();
        let (size, step) = starts.axes.pop().filter(|axis| axis.0.is_multiple_of(chunk))?;
        starts.axes.push((size / chunk, step * chunk as isize));
        Some((starts, step))
    }

    /// This layout with its positions counted in multiples of `unit`, if they all are such multiples.
    pub fn in_units(&self, unit: usize) -> Option<Self> {
        let divided = |number: isize| (number % unit as isize == 0).then_some(number / unit as isize);
        let axes = self.axes.iter().map(|&(size, stride)| Some((size, divided(stride)?))).collect::<Option<_>>()?;
        let shift = match self.shift {
            Some(shift) => Some(Shift { step: divided(shift.step as isize)? as u32, ..shift }),
            None => None,
        };
        Some(Self { offset: divided(self.offset as isize)? as usize, axes, shift })
    }

    /// The length of the halves that change places in each run of this layout, if that is all that it does.
    pub fn swapped_half(&self) -> Option<usize> {
        let half = self.offset;
        let runs = self.len().checked_div(2 * half)?;
        let swap =
            Self { offset: half, ..Self::new(vec![(runs, 2 * half as isize), (2, -(half as isize)), (half, 1)]) };
        (self.collapsed() == swap.collapsed()).then_some(half)
    }

    /// One layout for this view of the view `inner`, if every axis stays inside one axis of `inner`.
    pub fn through(&self, inner: &Self) -> Option<Self> {
        if self.shift.is_some() {
            return None;
        }
        let inner = inner.collapsed();
        let places = Self::contiguous(&inner.shape()).axes;
        let start: Vec<isize> =
            places.iter().map(|&(size, place)| self.offset as isize / place % size as isize).collect();
        let mut reach: Vec<(isize, isize)> = start.iter().map(|&digit| (digit, digit)).collect();
        let mut axes = Vec::with_capacity(self.axes.len());
        for &(size, stride) in &self.axes {
            if size == 1 || stride == 0 {
                axes.push((size, 0));
                continue;
            }
            let axis = places.iter().position(|&(_, place)| stride % place == 0)?;
            let step = stride / places[axis].1;
            let span = step * (size as isize - 1);
            reach[axis] = (reach[axis].0 + span.min(0), reach[axis].1 + span.max(0));
            if reach[axis].0 < 0 || reach[axis].1 >= places[axis].0 as isize {
                return None;
            }
            axes.push((size, step * inner.axes[axis].1));
        }
        let skipped: isize = start.iter().zip(&inner.axes).map(|(digit, axis)| digit * axis.1).sum();
        Some(Self { offset: inner.offset.checked_add_signed(skipped)?, axes, shift: inner.shift })
    }
}

#[cfg(test)]
mod tests {
    use super::Layout;

    #[test]
    fn two_transposes_cancel() {
        let once = Layout::strided(&[(3, 1), (5, 3)]);
        assert!(Layout::strided(&[(5, 1), (3, 5)]).through(&once).unwrap().is_identity(15));
    }

    #[test]
    fn only_a_flipped_axis_of_two_swaps_halves() {
        let half = |offset, axes: &[(usize, isize)]| Layout { offset, ..Layout::new(axes.to_vec()) }.swapped_half();
        assert_eq!(half(3, &[(5, 6), (2, -3), (3, 1)]), Some(3));
        assert_eq!(half(1, &[(4, 6), (3, 2), (2, -1)]), Some(1));
        assert_eq!(half(8, &[(2, -8), (8, 1)]), Some(8));
        assert_eq!(half(2, &[(4, 3), (3, -1)]), None);
        assert_eq!(half(3, &[(5, 7), (2, -3), (3, 1)]), None);
        assert_eq!(half(0, &[(6, 1)]), None);
    }

    #[test]
    fn a_run_across_the_rows_of_a_transpose_has_no_strides() {
        assert_eq!(Layout::strided(&[(7, 1)]).through(&Layout::strided(&[(3, 1), (5, 3)])), None);
    }
}
