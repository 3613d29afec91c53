//! Lazy arrays on every GPU that wgpu reaches: Metal, Vulkan and DX12.
//!
//! ```
//! let gpu = lazuli::Device::new()?;
//! let x = gpu.linspace(-1.0, 1.0, 1000);
//! let (_, rows) = lazuli::scan_n(x, 200, |c| {
//!     let c = (0.99 * c + 0.01).tanh();
//!     (c.clone(), c)
//! });
//! let history: Vec<f32> = rows.to_vec()?; // the work happens here, in one kernel
//! assert_eq!(history.len(), 200 * 1000);
//! # Ok::<(), lazuli::Error>(())
//! ```
//!
//! Start at [`Device`] and [`Array`]. A shape or dtype mistake is a bug in the program, so it panics at the caller's
//! line, as it does in `ndarray`. Whatever depends on files, data or the GPU returns a [`Result`].
//!
//! # The one way through
//!
//! ```text
//! ops ──▶ graph ──▶ compile ──▶ kernels ──▶ plan ──▶ runtime ──▶ wgpu
//! ```
//!
//! Each stage is a folder of `src`, and `docs/architecture.md` follows one expression through them. `array`, `ops`,
//! [`random`], [`fft`] and `transform` are the public face; [`checkpoint`](mod@checkpoint), [`nn`], `lm` and
//! `speech` are written on that alone.

#![warn(missing_docs)]
#![deny(unsafe_code)]

mod array;
pub mod checkpoint;
mod compile;
#[cfg(feature = "mpi")]
pub mod distributed;
mod error;
#[cfg(test)]
#[path = "../tests/fast_math/mod.rs"]
mod fast_math;
pub mod fft;
mod graph;
mod ir;
mod kernels;
#[cfg(feature = "lm")]
pub mod lm;
pub mod nn;
mod ops;
mod parallel;
mod plan;
mod program;
pub mod quant;
pub mod random;
mod runtime;
#[cfg(test)]
mod snapshots;
#[cfg(feature = "speech")]
pub mod speech;
mod transform;
mod tune;
mod wgsl;

pub use array::{Array, Device, Element, Options, Pending, WeakArray};
pub use error::{Error, Result};
pub use graph::DType;
pub use half::{bf16, f16};
pub use ops::{
    Attention, Axes, Conv, INFER, Indexing, KeepDims, Kernel, Operand, PerAxis, Pool, Quantized, Rope, RowMap, Side,
    Sparsity, Triangle, Unique, Weight, concatenate, einsum, meshgrid, stack,
};
pub use plan::{LoopPath, MatvecShape, Plan, TileShape, Tuning};
pub use runtime::{Adapter, Counters, Fault, KernelTime, Memory, Profile, Restriction, Source, adapters};
pub use transform::{
    Chunk, Chunks, Compiled, Pullback, Scan, Structure, Tree, TreeAxes, Vmap, associative_scan, bounded_while_loop,
    checkpoint, compile, cond, custom_vjp, fori_loop, grad, hessian, jacfwd, jacrev, jvp, scan, scan_n, stop_gradient,
    switch, tree_map, tree_zip, value_and_grad, vjp, vmap, while_loop,
};
pub use tune::{Tuned, TunedSetting};
/// The version of wgpu that [`Device::from_wgpu`] takes.
pub use wgpu;

/// The Rust in the manual, as tests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/bayesian-model.md")]
#[doc = include_str!("../docs/arrays.md")]
#[doc = include_str!("../docs/arithmetic.md")]
#[doc = include_str!("../docs/memory.md")]
#[doc = include_str!("../docs/loops.md")]
#[doc = include_str!("../docs/random.md")]
#[doc = include_str!("../docs/gradients.md")]
#[doc = include_str!("../docs/linalg.md")]
#[doc = include_str!("../docs/fft.md")]
#[doc = include_str!("../docs/kernels.md")]
#[doc = include_str!("../docs/embedding.md")]
#[doc = include_str!("../docs/products.md")]
#[doc = include_str!("../docs/convolution.md")]
#[doc = include_str!("../docs/checkpoints.md")]
#[doc = include_str!("../docs/architecture.md")]
#[cfg_attr(feature = "lm", doc = include_str!("../docs/models.md"))]
#[cfg_attr(feature = "lm", doc = include_str!("../docs/model-in-an-app.md"))]
#[cfg_attr(feature = "lm", doc = include_str!("../docs/sessions.md"))]
#[cfg_attr(feature = "lm", doc = include_str!("../docs/adapters.md"))]
#[cfg_attr(feature = "lm", doc = include_str!("../docs/adding-a-family.md"))]
#[cfg_attr(feature = "lm", doc = include_str!("../docs/text-embeddings.md"))]
#[cfg_attr(feature = "speech", doc = include_str!("../docs/speech.md"))]
struct Manual;
