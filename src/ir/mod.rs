//! A small typed language for the code that lazuli generates.
//!
//! Generators build [`Function`]s of [`Statement`]s and [`Expr`]essions with a [`Code`]. The [`routines`] are the
//! pieces that several of them share. The [`passes`] then add what no generator should have to think of, and [`print`]
//! alone knows the syntax of WGSL.

mod code;
mod expression;
pub mod passes;
pub mod print;
pub mod routines;
mod statement;
mod types;

pub use code::Code;
pub use expression::{Builtin, Expr, Kind, Local, Memory, Operator};
pub use statement::{Block, Function, Shader, Statement};
pub use types::{Scalar, Type};
