//! Layers, each for dense or quantized weights, the named trees of parameters that they form, and training.
//!
//! A new layer's parameters are lazy random draws. Load a checkpoint over them, and they are never computed.
//!
//! ```
//! use lazuli::nn::{Linear, Module, RmsNorm};
//!
//! #[derive(Clone)]
//! struct Head {
//!     norm: RmsNorm,
//!     out: Linear,
//! }
//! lazuli::module!(Head { norm, out });
//!
//! let gpu = lazuli::Device::new()?;
//! let key = lazuli::random::Key::new(&gpu, 0);
//! let mut head = Head { norm: RmsNorm::new(&gpu, 64, 1e-5), out: Linear::new(&key, 64, 10) };
//! head.quantize(|_, _| Some(lazuli::quant::Format::Q8_0))?;
//! assert_eq!(Vec::from_iter(head.parameters().into_keys()), ["norm.weight", "out.weight"]);
//! let logits = head.out.forward(&head.norm.forward(&key.normal([3, 64])));
//! # logits.eval()?;
//! # Ok::<(), lazuli::Error>(())
//! ```

mod attention;
mod convolution;
mod experts;
mod feed_forward;
mod linear;
mod lora;
pub mod loss;
mod module;
mod multi_head;
mod norm;
mod optimizers;

pub use crate::Rope;
pub use attention::{KvCache, SelfAttention};
pub use convolution::{AvgPool1d, AvgPool2d, Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d, MaxPool1d, MaxPool2d};
pub use experts::{SwitchGlu, SwitchLinear, top_k_router};
pub use feed_forward::{SparseFeedForward, SwiGlu};
pub use linear::{Embedding, Linear};
pub use lora::{Lora, LoraLinear};
pub use module::{Module, Parameter, Parameters};
pub use multi_head::MultiHeadAttention;
pub use norm::{LayerNorm, RmsNorm};
pub use optimizers::{AdamW, Optimizer, OptimizerState, Sgd};
