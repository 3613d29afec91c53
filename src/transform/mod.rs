//! Functions that take functions: loops, compiled calls and gradients, over trees of arrays.

mod chunks;
mod compiled;
mod grad;
mod loops;
mod repeat;
mod scan;
mod tree;

pub use chunks::{Chunk, Chunks};
pub use compiled::{Compiled, compile};
pub use grad::{Pullback, custom_vjp, grad, stop_gradient, value_and_grad, vjp};
pub use loops::{fori_loop, while_loop};
pub use scan::{Scan, scan, scan_n};
pub use tree::{Structure, Tree};
