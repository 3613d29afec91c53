//! Functions that take functions: loops and compiled calls, over trees of arrays.

mod chunks;
mod compiled;
mod loops;
mod repeat;
mod scan;
mod trace;
mod tree;

pub use chunks::{Chunk, Chunks};
pub use compiled::{Compiled, compile};
pub use loops::{fori_loop, while_loop};
pub use scan::{Scan, scan, scan_n};
pub use tree::{Structure, Tree};
