//! Functions that take functions: loops and compiled calls, over trees of arrays.

mod compiled;
mod repeat;
mod scan;
mod trace;
mod tree;

pub use compiled::{Compiled, compile};
pub use scan::{Scan, scan, scan_n};
pub use tree::{Structure, Tree};
