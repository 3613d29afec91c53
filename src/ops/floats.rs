//! Elementwise functions that depend on how floats are stored: their signs, exponents and special values.

use super::operand::{common_dtype, common_shape, fixed};
use crate::{Array, DType, Operand, bf16, f16};
use std::f64::consts::{FRAC_1_SQRT_2, LOG2_E, LOG10_2, LOG10_E};

impl Array {
    /// Whether each element is infinite, with either sign.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.array(&[1.0, f32::NAN, f32::NEG_INFINITY], [3]);
    /// assert_eq!(x.isinf().to_vec::<bool>()?, [false, false, true]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn isinf(&self) -> Array {
        self.astype(DType::F32).abs().equal(fixed(f32::INFINITY))
    }

    /// Whether each element has its sign bit set, as negative numbers and -0 have.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.array(&[-2f32, -0.0, 0.0], [3]);
    /// assert_eq!(x.signbit().to_vec::<bool>()?, [true, true, false]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn signbit(&self) -> Array {
        self.stop_gradient().astype(DType::F32).bitcast(DType::I32).less(fixed(0))
    }

    /// The magnitude of each element, with the sign of `other`. The two broadcast.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.array(&[2f32, -3.0], [2]);
    /// assert_eq!(x.copysign(-1).to_vec::<f32>()?, [-2.0, -3.0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn copysign(&self, other: impl Into<Operand>) -> Array {
        self.pair_in_f32("copysign", other.into(), |x, other| (x.signbit() ^ other.signbit()).select(-x, x))
    }

    /// Rounds each element toward zero.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.array(&[-1.7f32, 1.7], [2]);
    /// assert_eq!(x.trunc().to_vec::<f32>()?, [-1.0, 1.0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn trunc(&self) -> Array {
        if self.dtype().is_float() { self.less(fixed(0)).select(self.ceil(), self.floor()) } else { self.clone() }
    }

    /// The logarithm to base 2 of each element. It is exact at powers of 2.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.array(&[0.25f32, 8.0], [2]);
    /// assert_eq!(x.log2().to_vec::<f32>()?, [-2.0, 3.0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn log2(&self) -> Array {
        self.in_f32(|x| {
            let (mantissa, exponent) = split_exponent(x);
            mantissa.log() * fixed(LOG2_E) + exponent
        })
    }

    /// The logarithm to base 10 of each element. It is exact at powers of 10.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.array(&[1f32, 1000.0], [2]);
    /// assert_eq!(x.log10().to_vec::<f32>()?, [0.0, 3.0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn log10(&self) -> Array {
        // This is `LOG10_2` with so few bits that its product with an exponent is exact.
        const COARSE: f64 = 1233.0 / 4096.0;
        self.in_f32(|x| {
            let (mantissa, exponent) = split_exponent(x);
            mantissa.log() * fixed(LOG10_E) + &exponent * fixed(LOG10_2 - COARSE) + exponent * fixed(COARSE)
        })
    }

    /// `sqrt(self² + other²)`, even where the squares would overflow or vanish. The two broadcast.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.array(&[3f32, 0.0], [2]);
    /// assert_eq!(x.hypot(4).to_vec::<f32>()?, [5.0, 4.0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn hypot(&self, other: impl Into<Operand>) -> Array {
        self.pair_in_f32("hypot", other.into(), |a, b| {
            // A power of two brings the squares into range exactly, and needs no division.
            let largest = a.abs().maximum(b.abs());
            let [is_huge, is_tiny] = [largest.greater(fixed(2f32.powi(40))), largest.less(fixed(2f32.powi(-40)))];
            let [gain, inverse] = [1, -1].map(|sign| {
                let power = |exponent: i32| a.device().full([], fixed(2f32.powi(sign * exponent)), DType::F32);
                is_huge.select(power(-80), is_tiny.select(power(100), power(0)))
            });
            let length = ((a * &gain).square() + (b * &gain).square()).sqrt() * inverse;
            (a.isinf() | b.isinf()).select(fixed(f32::INFINITY), largest.equal(fixed(0)).select(fixed(0), length))
        })
    }

    /// Replaces NaN by `nan`, and each infinity by the finite number of this dtype that is nearest to it.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.array(&[1.0, f32::NAN, f32::INFINITY], [3]);
    /// assert_eq!(x.nan_to_num(0.0).to_vec::<f32>()?, [1.0, 0.0, f32::MAX]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn nan_to_num(&self, nan: f32) -> Array {
        let largest = match self.dtype() {
            DType::F32 => f32::MAX,
            DType::F16 => f16::MAX.to_f32(),
            DType::BF16 => bf16::MAX.to_f32(),
            _ => return self.clone(),
        };
        self.isnan().select(nan, self.clip(fixed(-largest), fixed(largest)))
    }

    /// Whether `|self - other| <= atol + rtol * |other|`, worked out in f32. The two broadcast.
    ///
    /// An infinity is close only to itself, and NaN to nothing. NumPy's defaults are `1e-5` and `1e-8`.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.array(&[1.0005f32, 1.01], [2]);
    /// assert_eq!(x.isclose(1, 1e-3, 0.0).to_vec::<bool>()?, [true, false]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn isclose(&self, other: impl Into<Operand>, rtol: f32, atol: f32) -> Array {
        let ([a, b], _) = self.widened_pair("isclose", other.into());
        a.equal(&b) | (b.isfinite() & (&a - &b).abs().less_equal(b.abs() * rtol + atol))
    }

    /// Whether [`isclose`](Array::isclose) holds for all elements, as one bool with no axes.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.linspace(1.0, 2.0, 10);
    /// assert!(x.log().exp().allclose(&x, 1e-5, 1e-8).item::<bool>()?);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn allclose(&self, other: impl Into<Operand>, rtol: f32, atol: f32) -> Array {
        self.isclose(other, rtol, atol).all(..)
    }

    /// This array and `other` in f32, and the float dtype that they have in common.
    #[track_caller]
    fn widened_pair(&self, operation: &str, other: Operand) -> ([Array; 2], DType) {
        let dtype = common_dtype(operation, &[self.into(), other.clone()]).floating();
        let other = other.resolve(operation, self.device(), dtype);
        common_shape(operation, &[self.shape(), other.shape()]);
        ([self, &other].map(|x| x.astype(DType::F32)), dtype)
    }

    /// [`Array::in_f32`] for two operands.
    #[track_caller]
    fn pair_in_f32(&self, operation: &str, other: Operand, work: impl FnOnce(&Array, &Array) -> Array) -> Array {
        let ([a, b], dtype) = self.widened_pair(operation, other);
        work(&a, &b).astype(dtype)
    }
}

/// An f32 as a mantissa near ±1 and the power of 2 that multiplies it. Zero, infinity and NaN are their own mantissas.
fn split_exponent(x: &Array) -> (Array, Array) {
    let from_root_half = x.stop_gradient().abs().bitcast(DType::I32) - fixed((FRAC_1_SQRT_2 as f32).to_bits());
    let exponent = (from_root_half >> fixed(23)).clip(fixed(-126), fixed(126));
    let inverse = ((fixed(127) - &exponent) << fixed(23)).bitcast(DType::F32);
    (x * inverse, exponent.astype(DType::F32))
}
