//! Making arrays.

use super::operand::fixed;
use crate::array::{Data, count};
use crate::graph::Op;
use crate::{Array, DType, Device, Element, Error, Operand, Result, Source};
use std::sync::Arc;

impl<T: Element> Source for Vec<T> {
    fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let (bytes, range): (&[u8], _) = (bytemuck::cast_slice(self), offset as usize..offset as usize + into.len());
        let too_short =
            || Error::Invalid(format!("an array needs the bytes {range:?} of a source that has {}", bytes.len()));
        into.copy_from_slice(bytes.get(range.clone()).ok_or_else(too_short)?);
        Ok(())
    }
}

impl Device {
    /// An array of a copy of `values`, in row-major order. They are uploaded when first needed.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.array(&[1, 2, 3, 4, 5, 6], [2, 3]);
    /// assert_eq!((x.shape(), x.dtype()), (&[2, 3][..], lazuli::DType::I32));
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn array<T: Element>(&self, values: &[T], shape: impl AsRef<[usize]>) -> Array {
        self.from_vec(values.to_vec(), shape)
    }

    /// Like [`Device::array`], without the copy.
    #[track_caller]
    pub fn from_vec<T: Element>(&self, values: Vec<T>, shape: impl AsRef<[usize]>) -> Array {
        let shape = shape.as_ref();
        assert!(values.len() == count(shape), "array: {} values do not fill the shape {shape:?}", values.len());
        self.from_source(values, shape, T::DTYPE)
    }

    /// An array whose bytes `source` supplies, when they are first needed.
    #[track_caller]
    pub fn from_source(&self, source: impl Source + 'static, shape: impl AsRef<[usize]>, dtype: DType) -> Array {
        self.leaf(Data::Host(Arc::new(source)), dtype, shape.as_ref())
    }

    /// An array with no axes. It is passed to shaders directly, and needs no buffer.
    pub fn scalar<T: Element + Into<Operand>>(&self, value: T) -> Array {
        self.full([], value, T::DTYPE)
    }

    /// An array with `value` everywhere. It takes no memory until it is evaluated.
    #[track_caller]
    pub fn full(&self, shape: impl AsRef<[usize]>, value: impl Into<Operand>, dtype: DType) -> Array {
        value.into().resolve("full", self, dtype).broadcast_to(shape)
    }

    /// An array of zeros.
    #[track_caller]
    pub fn zeros(&self, shape: impl AsRef<[usize]>, dtype: DType) -> Array {
        self.full(shape, fixed(0), dtype)
    }

    /// An array of ones.
    #[track_caller]
    pub fn ones(&self, shape: impl AsRef<[usize]>, dtype: DType) -> Array {
        self.full(shape, fixed(1), dtype)
    }

    /// `0, 1, ..., len - 1` as u32.
    #[track_caller]
    pub(crate) fn iota(&self, len: usize) -> Array {
        self.node(Op::Iota, &[], DType::U32, &[len])
    }

    /// `0, 1, ..., len - 1` as i32. Scale and shift it for other ranges: that costs nothing once fused.
    #[track_caller]
    pub fn arange(&self, len: usize) -> Array {
        self.node(Op::Iota, &[], DType::I32, &[len])
    }

    /// `len` evenly spaced f32 values, of which the first is `start` and the last `stop`.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// assert_eq!(gpu.linspace(-1.0, 1.0, 5).to_vec::<f32>()?, [-1.0, -0.5, 0.0, 0.5, 1.0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn linspace(&self, start: f32, stop: f32, len: usize) -> Array {
        let (index, last) = (self.iota(len), len.max(2) - 1);
        let step = (f64::from(stop) - f64::from(start)) / last as f64;
        index.equal(last).select(stop, &index * step + start)
    }

    /// The `size` by `size` identity matrix.
    #[track_caller]
    pub fn eye(&self, size: usize, dtype: DType) -> Array {
        self.iota(size).expand_dims(1).equal(self.iota(size)).astype(dtype)
    }
}

impl Array {
    /// Zeros of this array's shape and dtype.
    pub fn zeros_like(&self) -> Array {
        self.device().zeros(self.shape(), self.dtype())
    }
}
