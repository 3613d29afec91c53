//! Functions that take functions: loops, branches, maps, compiled calls and derivatives, over trees of arrays.

mod associative;
mod branches;
mod carry;
mod chunks;
mod compiled;
mod grad;
mod interpret;
mod loops;
mod masked;
mod scan;
mod tree;
mod vmap;

pub use associative::associative_scan;
pub use branches::{cond, switch};
pub use chunks::{Chunk, Chunks};
pub use compiled::{Compiled, compile};
pub use grad::{
    Pullback, checkpoint, custom_vjp, grad, hessian, jacfwd, jacrev, jvp, stop_gradient, value_and_grad, vjp,
};
pub use loops::{bounded_while_loop, fori_loop, while_loop};
pub use scan::{Scan, scan, scan_n};
pub use tree::{Structure, Tree, tree_map, tree_zip};
pub(crate) use tree::{flatten, unflatten};
pub use vmap::{TreeAxes, Vmap, vmap};
