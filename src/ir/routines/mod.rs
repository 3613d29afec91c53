//! The ways in which threads work together, each written once for every kernel that needs it.

mod prefix;
mod reduce;

pub use prefix::Prefix;
pub use reduce::{Exchange, in_pairs};

use super::Expr;

/// Makes one value of two of the same type, such as their sum.
pub type Combine<'a> = &'a dyn Fn(Expr, Expr) -> Expr;
