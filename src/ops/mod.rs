//! The operations on arrays. Each checks its shapes and adds nodes to the graph; none evaluates.

mod attention;
mod composite;
mod create;
mod cumulative;
mod display;
pub(crate) mod elementwise;
mod experts;
mod index;
mod join;
mod kernel;
pub(crate) mod linalg;
mod matmul;
mod normalize;
pub(crate) mod operand;
mod quantile;
mod quantized;
mod reduce;
mod rope;
mod scatter;
mod sort;
mod sparse;
mod view;
mod weight;

pub use attention::Attention;
pub(crate) use attention::attention_by_definition;
pub use join::{concatenate, stack};
pub use kernel::Kernel;
pub use linalg::{Triangle, einsum};
pub use operand::Operand;
pub use quantized::Quantized;
pub use reduce::{Axes, KeepDims};
pub use rope::Rope;
pub use sort::Side;
pub use sparse::{RowMap, Sparsity};
pub use view::INFER;
pub use weight::Weight;
