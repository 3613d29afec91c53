//! Convolution and pooling layers. Their parameters have MLX's names and shapes.

use super::linear::initial;
use super::{Module, Parameter, Parameters};
use crate::random::Key;
use crate::{Array, Conv, DType, PerAxis, Pool, module};

/// Uniform weights of `[outputs, taps..., inputs / groups]`, scaled by how many terms each result has.
#[track_caller]
fn initial_weights(layer: &str, key: &Key, [inputs, outputs]: [usize; 2], taps: &[usize], groups: usize) -> Array {
    assert!(
        groups > 0 && inputs.is_multiple_of(groups) && outputs.is_multiple_of(groups),
        "{layer}: {inputs} input and {outputs} output channels do not divide into {groups} groups"
    );
    let shape = [&[outputs], taps, &[inputs / groups]].concat();
    initial(key, &[outputs, shape[1..].iter().product()]).to_dense().reshape(shape)
}

macro_rules! convolution_layers {
    ($($(#[$doc:meta])* $layer:ident: $method:ident, $axes:literal;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $layer {
            /// `[outputs, taps..., inputs / groups]`.
            pub weight: Array,
            /// `[outputs]`.
            pub bias: Option<Array>,
            /// The stride, padding, dilation and groups.
            pub settings: Conv<$axes>,
        }
        module!($layer { weight, bias });

        impl $layer {
            /// A layer with random weights and no bias, whose windows have `taps` along each axis.
            #[track_caller]
            pub fn new(
                key: &Key,
                inputs: usize,
                outputs: usize,
                taps: impl Into<PerAxis<$axes>>,
                settings: Conv<$axes>,
            ) -> Self {
                let (channels, taps) = ([inputs, outputs], taps.into().0);
                let weight = initial_weights(stringify!($layer), key, channels, &taps, settings.groups);
                Self { weight, bias: None, settings }
            }

            /// Adds a bias of zeros.
            pub fn with_bias(self) -> Self {
                Self { bias: Some(self.weight.device().zeros([self.weight.dim(0)], DType::F32)), ..self }
            }

            /// Maps `[batch, positions..., inputs]` to `[batch, positions..., outputs]`.
            #[track_caller]
            pub fn forward(&self, x: &Array) -> Array {
                let y = x.$method(&self.weight, &self.settings);
                let Some(bias) = &self.bias else { return y };
                (&y + bias).astype(y.dtype())
            }
        }
    )*};
}

convolution_layers! {
    /// [`Array::conv1d`] with learned weights.
    ///
    /// ```
    /// # let key = lazuli::random::Key::new(&lazuli::Device::new()?, 0);
    /// let layer = lazuli::nn::Conv1d::new(&key, 80, 32, 3, lazuli::Conv::new().padding(1)).with_bias();
    /// assert_eq!(layer.forward(&key.normal([2, 100, 80])).shape(), [2, 100, 32]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    Conv1d: conv1d, 1;
    /// [`Array::conv2d`] with learned weights.
    ///
    /// ```
    /// # let key = lazuli::random::Key::new(&lazuli::Device::new()?, 0);
    /// let layer = lazuli::nn::Conv2d::new(&key, 3, 16, 7, lazuli::Conv::new().stride(2).padding(3));
    /// assert_eq!(layer.forward(&key.normal([1, 32, 32, 3])).shape(), [1, 16, 16, 16]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    Conv2d: conv2d, 2;
    /// [`Array::conv_transpose1d`] with learned weights.
    ///
    /// ```
    /// # let key = lazuli::random::Key::new(&lazuli::Device::new()?, 0);
    /// let layer = lazuli::nn::ConvTranspose1d::new(&key, 16, 8, 16, lazuli::Conv::new().stride(8).padding(4));
    /// assert_eq!(layer.forward(&key.normal([1, 10, 16])).shape(), [1, 80, 8]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    ConvTranspose1d: conv_transpose1d, 1;
    /// [`Array::conv_transpose2d`] with learned weights.
    ///
    /// ```
    /// # let key = lazuli::random::Key::new(&lazuli::Device::new()?, 0);
    /// let layer = lazuli::nn::ConvTranspose2d::new(&key, 16, 8, 2, lazuli::Conv::new().stride(2));
    /// assert_eq!(layer.forward(&key.normal([1, 5, 6, 16])).shape(), [1, 10, 12, 8]);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    ConvTranspose2d: conv_transpose2d, 2;
}

macro_rules! pooling_layers {
    ($($layer:ident: $method:ident, $axes:literal, $input:literal, $output:literal;)*) => {$(
        #[doc = concat!("[`Array::", stringify!($method), "`] as a layer. It has no parameters.")]
        ///
        /// ```
        /// # let key = lazuli::random::Key::new(&lazuli::Device::new()?, 0);
        #[doc = concat!("let layer = lazuli::nn::", stringify!($layer), "(lazuli::Pool::new(2));")]
        #[doc = concat!("assert_eq!(layer.forward(&key.normal(", $input, ")).shape(), ", $output, ");")]
        /// # Ok::<(), lazuli::Error>(())
        /// ```
        #[derive(Clone, Copy, Debug)]
        pub struct $layer(pub Pool<$axes>);

        impl $layer {
            /// Pools the spatial axes of `[batch, positions..., channels]`.
            #[track_caller]
            pub fn forward(&self, x: &Array) -> Array {
                x.$method(&self.0)
            }
        }

        impl Module for $layer {}

        impl Parameters for $layer {
            fn visit(&mut self, _: &str, _: &mut dyn FnMut(&str, Parameter)) {}
        }
    )*};
}

pooling_layers! {
    MaxPool1d: max_pool1d, 1, "[1, 8, 3]", "[1, 4, 3]";
    MaxPool2d: max_pool2d, 2, "[1, 8, 6, 3]", "[1, 4, 3, 3]";
    AvgPool1d: avg_pool1d, 1, "[1, 8, 3]", "[1, 4, 3]";
    AvgPool2d: avg_pool2d, 2, "[1, 8, 6, 3]", "[1, 4, 3, 3]";
}
