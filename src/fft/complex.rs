//! Complex arrays.

use crate::ops::operand::fixed;
use crate::{Array, tree};
use std::ops::{Add, Mul, Sub};

/// A complex array, as two real arrays of one shape. It is a [`Tree`](crate::Tree), so it can be the carry of a loop or
/// the input of a gradient.
///
/// `+`, `-` and `*` take two of them by reference, and broadcast. The right side of `*` may be a real array.
///
/// ```
/// # use lazuli::fft::Complex;
/// # let gpu = lazuli::Device::new()?;
/// let z = Complex::new(gpu.scalar(3f32), gpu.scalar(4f32));
/// let square = &z * &z;
/// assert_eq!((square.re.item::<f32>()?, square.im.item::<f32>()?), (-7.0, 24.0));
/// # Ok::<(), lazuli::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Complex {
    /// The real parts.
    pub re: Array,
    /// The imaginary parts.
    pub im: Array,
}

tree!(Complex { re, im });

impl Complex {
    /// `re + i im`. The two must have the same shape.
    #[track_caller]
    pub fn new(re: Array, im: Array) -> Self {
        let z = Self { re, im };
        z.check("Complex::new");
        z
    }

    /// `re` with imaginary parts of zero, which take no memory.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let z = lazuli::fft::Complex::from_real(gpu.linspace(0.0, 1.0, 2));
    /// assert_eq!(z.im.to_vec::<f32>()?, [0.0, 0.0]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    pub fn from_real(re: Array) -> Self {
        Self { im: re.zeros_like(), re }
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.re.shape()
    }

    /// Does the same to both parts, which suits views and whatever else is linear.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let z = lazuli::fft::Complex::from_real(gpu.linspace(0.0, 1.0, 5));
    /// assert_eq!(z.map(|part| part.slice(0, 1..)).shape(), [4]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    pub fn map(&self, mut function: impl FnMut(&Array) -> Array) -> Self {
        Self { re: function(&self.re), im: function(&self.im) }
    }

    /// The conjugate of each element.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let z = lazuli::fft::Complex::new(gpu.scalar(3f32), gpu.scalar(4f32));
    /// assert_eq!(z.conj().im.item::<f32>()?, -4.0);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    pub fn conj(&self) -> Self {
        Self { re: self.re.clone(), im: -&self.im }
    }

    /// The squared magnitude of each element. That of a spectrum is its power.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let z = lazuli::fft::Complex::new(gpu.scalar(3f32), gpu.scalar(4f32));
    /// assert_eq!(z.abs_squared().item::<f32>()?, 25.0);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn abs_squared(&self) -> Array {
        self.re.square() + self.im.square()
    }

    /// The magnitude of each element, even where its square is out of range. Its gradient at zero is zero.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let z = lazuli::fft::Complex::new(gpu.scalar(3e30f32), gpu.scalar(4e30f32));
    /// assert!((z.abs().item::<f32>()? / 5e30 - 1.0).abs() < 1e-6);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn abs(&self) -> Array {
        let larger = self.re.abs().maximum(self.im.abs()).stop_gradient();
        let is_ordinary = larger.greater(fixed(0)) & larger.isfinite();
        let unit = is_ordinary.select(&larger, fixed(1));
        let square = self.map(|part| part / &unit).abs_squared();
        is_ordinary.select(is_ordinary.select(square, fixed(1)).sqrt() * unit, larger)
    }

    /// The fields are public, so each operation that relies on their shapes checks them.
    #[track_caller]
    pub(super) fn check(&self, operation: &str) {
        let Self { re, im } = self;
        assert!(
            re.shape() == im.shape(),
            "{operation}: the real part {re:?} and the imaginary part {im:?} differ in shape"
        );
    }
}

impl Add for &Complex {
    type Output = Complex;

    #[track_caller]
    fn add(self, other: Self) -> Complex {
        Complex { re: &self.re + &other.re, im: &self.im + &other.im }
    }
}

impl Sub for &Complex {
    type Output = Complex;

    #[track_caller]
    fn sub(self, other: Self) -> Complex {
        Complex { re: &self.re - &other.re, im: &self.im - &other.im }
    }
}

impl Mul for &Complex {
    type Output = Complex;

    #[track_caller]
    fn mul(self, other: Self) -> Complex {
        Complex { re: &self.re * &other.re - &self.im * &other.im, im: &self.re * &other.im + &self.im * &other.re }
    }
}

impl Mul<&Array> for &Complex {
    type Output = Complex;

    #[track_caller]
    fn mul(self, factor: &Array) -> Complex {
        Complex { re: &self.re * factor, im: &self.im * factor }
    }
}
