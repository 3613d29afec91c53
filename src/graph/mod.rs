//! The lazy graph: operations as plain data, and the arena that counts who needs them.
//!
//! Values here are flat: a dtype and a length. Each operation carries the geometry that it needs, and shapes live
//! in the public handles, so a reshape is no node at all.

mod arena;
mod attention;
mod batch;
mod convolution;
mod dtype;
mod extract;
mod fourier;
mod function;
mod graphviz;
mod layout;
mod linalg;
mod offsets;
mod op;
mod prefix;
mod prim;

pub use arena::{Arena, Escaped, Id, Trace};
pub use attention::{Attention, AttentionInputs, AttentionResult, Paging};
pub use convolution::{Convolution, Factor, Pooling, Window};
pub use dtype::{DType, Type};
pub use extract::Snapshot;
pub use fourier::{Fourier, FourierKind};
pub use function::{Function, Inputs, Loop, Node, Trips, join};
pub use layout::{Layout, Shift};
pub use linalg::{LinearAlgebra, System, Triangular};
pub use op::{
    Callee, Check, Combine, Composite, Custom, Grouping, Indexed, Matmul, Op, Reduce, Reduction, Routing, Rows,
    Scatter, Search, Sort,
};
pub use prefix::{Factors, Prefix, Running};
pub use prim::Prim;
