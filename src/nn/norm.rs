//! Normalising layers.

use crate::{Array, DType, Device, module};

/// [`Array::rms_norm`] with a learned weight.
#[derive(Clone, Debug)]
pub struct RmsNorm {
    /// `[width]`.
    pub weight: Array,
    /// Added to the mean square.
    pub eps: f32,
}
module!(RmsNorm { weight });

impl RmsNorm {
    /// A layer whose weight is all ones.
    pub fn new(device: &Device, width: usize, eps: f32) -> Self {
        Self { weight: device.ones([width], DType::F32), eps }
    }

    /// Normalises the last axis.
    #[track_caller]
    pub fn forward(&self, x: &Array) -> Array {
        x.rms_norm(Some(&self.weight), self.eps)
    }
}

/// [`Array::layer_norm`] with a learned weight and bias.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    /// `[width]`.
    pub weight: Option<Array>,
    /// `[width]`.
    pub bias: Option<Array>,
    /// Added to the variance.
    pub eps: f32,
}
module!(LayerNorm { weight, bias });

impl LayerNorm {
    /// A layer whose weight is all ones and whose bias is all zeros.
    pub fn new(device: &Device, width: usize, eps: f32) -> Self {
        Self { weight: Some(device.ones([width], DType::F32)), bias: Some(device.zeros([width], DType::F32)), eps }
    }

    /// Normalises the last axis.
    #[track_caller]
    pub fn forward(&self, x: &Array) -> Array {
        x.layer_norm(self.weight.as_ref(), self.bias.as_ref(), self.eps)
    }
}
