//! Products of arrays over other axes than a matrix product's.

use crate::Array;

impl Array {
    /// The product of each element with each of `other`, as `[self.size(), other.size()]`.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.array(&[1, 2], [2]);
    /// assert_eq!(x.outer(&x).to_vec::<i32>()?, [1, 2, 2, 4]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn outer(&self, other: &Array) -> Array {
        self.flatten().expand_dims(1) * other.flatten()
    }

    /// The Kronecker product: a copy of `other` for each element, times that element.
    ///
    /// The shapes line up at their ends, and each size of the result is the product of the two.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.array(&[1, 10], [2]);
    /// assert_eq!(x.kron(&gpu.arange(3)).to_vec::<i32>()?, [0, 1, 2, 0, 10, 20]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn kron(&self, other: &Array) -> Array {
        let rank = self.ndim().max(other.ndim());
        let [outer, inner] = [self, other].map(|x| [&vec![1; rank - x.ndim()], x.shape()].concat());
        let blocks = self.shaped(&Vec::from_iter(outer.iter().flat_map(|&size| [size, 1])));
        let within = other.shaped(&Vec::from_iter(inner.iter().flat_map(|&size| [1, size])));
        (blocks * within).shaped(&Vec::from_iter(outer.iter().zip(inner).map(|(outer, inner)| outer * inner)))
    }

    /// Sums products over pairs of axes: each of `axes` of this array, with its counterpart in `other_axes` of `other`.
    ///
    /// The result has this array's remaining axes, and then those of `other`. It is one [`matmul`](Array::matmul).
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let (a, b) = (gpu.ones([2, 3, 4], lazuli::DType::F32), gpu.ones([4, 5, 3], lazuli::DType::F32));
    /// let product = a.tensordot(&b, [1, 2], [2, 0]);
    /// assert_eq!((product.shape(), product.to_vec::<f32>()?[0]), (&[2, 5][..], 12.0));
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn tensordot(&self, other: &Array, axes: impl AsRef<[isize]>, other_axes: impl AsRef<[isize]>) -> Array {
        let (axes, other_axes) = (axes.as_ref(), other_axes.as_ref());
        let (left, right) = (self.with_summed_last(axes), other.with_summed_last(other_axes));
        let (rows, summed) = left.shape().split_at(self.ndim() - axes.len());
        let (columns, other_summed) = right.shape().split_at(other.ndim() - other_axes.len());
        assert!(
            summed == other_summed,
            "tensordot: the axes {axes:?} of {self:?} do not match {other_axes:?} of {other:?}"
        );
        let [m, n, k] = [rows, columns, summed].map(|sizes| sizes.iter().product());
        left.shaped(&[m, k]).matmul(right.shaped(&[n, k]).t()).shaped(&[rows, columns].concat())
    }

    /// A view with `axes` moved to the end, in their order.
    #[track_caller]
    fn with_summed_last(&self, axes: &[isize]) -> Array {
        let mut summed = Vec::new();
        for &axis in axes {
            let number = self.axis("tensordot", axis);
            assert!(!summed.contains(&number), "tensordot: axis {axis} of {self:?} is given twice");
            summed.push(number);
        }
        self.permuted(&[Vec::from_iter((0..self.ndim()).filter(|axis| !summed.contains(axis))), summed].concat())
    }
}
