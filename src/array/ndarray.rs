//! Conversions to and from `ndarray`.

use crate::{Array, Device, Element, Result};
use ndarray::{ArrayD, ArrayRef, Dimension};

impl Device {
    /// An array of a copy of `values`, whatever their order in memory.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let values = ndarray::array![[1.0f32, 2.0, 3.0], [4.0, 5.0, 6.0]];
    /// let turned = gpu.from_ndarray(&values.t());
    /// assert_eq!(turned.t().to_ndarray::<f32>()?, values.into_dyn());
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    pub fn from_ndarray<T: Element, D: Dimension>(&self, values: &ArrayRef<T, D>) -> Array {
        self.from_vec(values.iter().copied().collect(), values.shape())
    }
}

impl Array {
    /// Like [`Array::to_vec`], with the shape.
    #[track_caller]
    pub fn to_ndarray<T: Element>(&self) -> Result<ArrayD<T>> {
        Ok(ArrayD::from_shape_vec(self.shape(), self.to_vec()?).expect("the values fill the shape"))
    }
}
