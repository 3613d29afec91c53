//! Turns a fused job into a shader and its bindings.
//!
//! Each kernel module picks a variant for the adapter and fills in a template from `shaders/`. The templates reach
//! their operands and results through small functions that the [`Builder`] generates, which is where views and
//! elementwise work are fused in.

mod attention;
mod bindings;
mod builder;
mod expression;
mod gemm;
mod guard;
mod index;
mod lanes;
mod map;
mod matvec;
pub mod matvec_few;
mod matvec_one;
mod operand;
mod program;
mod quantize;
mod reduce;
mod runs;
mod store;
mod teams;
mod templates;
pub mod tuning;
pub mod vecmat;

pub use builder::{Built, Context};
pub use lanes::{Chunks, Division, find_lanes};
pub use program::{Body, Core, Job, Program, Role, Value};

use crate::graph::Op;
use builder::Builder;
use std::ops::Range;

/// A kernel whose work comes in units that separate dispatches can share.
pub trait Splittable {
    fn units(&self) -> usize;

    fn build(&self, builder: Builder, units: Range<usize>) -> Built;
}

/// The kernel that does `job`.
pub fn for_job<'a>(context: Context<'a>, job: &'a Job) -> Box<dyn Splittable + 'a> {
    match &job.core {
        Core::Map => Box::new(map::Map { job }),
        Core::Rows { rows, stages } => Box::new(reduce::Reduce { job, rows: *rows, stages }),
        &Core::Anchor { anchor, .. } => {
            let inputs = &context.program.nodes[anchor].inputs[..];
            match context.program.nodes[anchor].op {
                Op::Matvec(_) => match matvec_one::MatvecOne::new(context, job).filter(|kernel| kernel.is_worthwhile())
                {
                    Some(kernel) => Box::new(kernel),
                    None => Box::new(matvec::Matvec::new(context, job)),
                },
                Op::Vecmat(_) => Box::new(vecmat::Vecmat::new(context, job)),
                Op::Product(product) if matvec_few::takes(context, product, inputs[0]) => {
                    Box::new(matvec_few::MatvecFew::new(context.program, job))
                }
                Op::Product(product) => Box::new(gemm::Gemm::new(context, job, product, inputs)),
                Op::Attention(attention) => Box::new(attention::Attend::new(context.caps, job, attention, inputs)),
                Op::MergeAttention(attention) => Box::new(attention::Merge { job, attention, input: inputs[0] }),
                Op::Quantize(format) => Box::new(quantize::Quantize::new(context, job, format, inputs[0])),
                Op::RunningSums(rows) => Box::new(runs::Tiles { job, rows, input: inputs[0], sorts: false }),
                Op::SortRuns(rows) => Box::new(runs::Tiles { job, rows, input: inputs[0], sorts: true }),
                Op::MergeRuns(rows) => Box::new(runs::Merge { job, rows, input: inputs[0] }),
                ref op => unreachable!("{op:?} has no kernel"),
            }
        }
    }
}

/// Whether the kernel of `job`, which is a matvec, can first make its own vector.
pub fn takes_prologue(context: Context, job: &Job) -> bool {
    matvec_one::MatvecOne::new(context, job).is_some()
}

/// The kernel that runs some steps of a loop.
pub fn for_loop<'a>(body: &'a Body, division: Division, chunks: Chunks) -> impl Splittable + 'a {
    lanes::LoopKernel { body, division, chunks }
}

/// The shader for some `units` of `kernel`, which makes the values `computed`.
pub fn build(context: Context, kernel: &dyn Splittable, computed: &[Value], units: Range<usize>) -> Built {
    let built = kernel.build(Builder::new(context, computed), units.clone());
    if !context.caps.is_short_of(built.bindings.len()) {
        return built;
    }
    let mut frugal = Builder::new(context, computed);
    frugal.is_frugal = true;
    kernel.build(frugal, units)
}
