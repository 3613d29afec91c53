//! From a snapshot of the graph to a plan. Everything here is a pure function of the snapshot and the adapter.
//!
//! [`lower`] inlines calls, drops what nothing needs, and picks algorithms; [`fuse`] decides which values get a
//! buffer and which kernel computes the rest; [`emit`] cuts kernels to the adapter's limits and orders the steps;
//! [`release`] returns each buffer after its last use.

mod algorithms;
mod emit;
mod fuse;
mod loops;
mod lower;
mod merge;
mod prologue;
mod release;

use crate::Result;
use crate::graph::Function;
pub use crate::kernels::Role;
use crate::plan::{Caps, Plan};

/// Plans `function`, whose parameters arrive as `roles` says.
pub fn plan(function: &Function, roles: &[Role], caps: &Caps) -> Result<Plan> {
    let mut lowered = lower::lower(function, roles, caps)?;
    let regions = fuse::fuse(&mut lowered.program, caps);
    let plan = emit::emit(lowered, &regions, caps)?;
    assert_eq!(plan.check(), Ok(()), "the compiler made an unbalanced plan:\n{plan}");
    Ok(plan)
}
