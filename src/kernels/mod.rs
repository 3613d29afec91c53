//! Turns a fused group into a shader and its bindings.
//!
//! Elementwise work, reductions, running sums, FFTs and loops are generated whole, in the [`ir`](crate::ir). Products,
//! attention, sorting, histograms and quantizing are written by hand, in `shaders/`. They reach their operands and
//! results through small generated functions, which is where views and elementwise work are fused in. Nothing here
//! chooses an algorithm.

mod attention;
mod bindings;
mod builder;
mod bundle;
mod chunks;
mod expression;
mod fft;
mod gemm;
mod head_norms;
mod histogram;
mod index;
mod lanes;
mod loops;
mod map;
mod matvec;
mod matvec_batch;
mod matvec_few;
mod matvec_staged;
mod memory;
mod operand;
mod prefix;
mod quantize;
mod ranges;
mod reduce;
mod running;
mod segments;
mod share;
mod sort;
mod staging;
mod stationary;
mod vecmat;

pub use builder::{Built, Context};
pub use bundle::Bundle;
pub use loops::{LoopKernel, Pace, Packed, Packs, Survey};

use crate::graph::{Op, Prefix};
use crate::program::{Algorithm, Group, Matrices, Program, Schedule, Value};
use builder::{Builder, Launch};
use std::ops::Range;

/// Writes a kernel whose work comes in units that separate dispatches can share.
pub trait KernelGenerator {
    fn units(&self) -> usize;

    /// Writes the functions of the shader that does some `units`.
    fn write(&self, builder: &mut Builder, units: Range<usize>) -> Launch;
}

/// The generator for `group`.
pub fn for_group<'a>(program: &'a Program, group: &'a Group, schedule: Schedule) -> Box<dyn KernelGenerator + 'a> {
    let Some(first) = group.first_kernel() else {
        return match schedule {
            Schedule::TiledMap(shape) => Box::new(map::TiledMap { group, shape }),
            Schedule::StencilMap(shape) => Box::new(map::StencilMap { group, shape }),
            Schedule::WideMap(width) => Box::new(map::WideMap { group, width }),
            Schedule::Map { threads } => Box::new(map::Map { group, threads }),
            _ => unreachable!("elementwise work has a schedule of its own"),
        };
    };
    let (node, all) = (&program.nodes[first], || Matrices::with_siblings(program, group));
    // Such a pass may have no input.
    if let Some(Algorithm::Fft(pass)) = program.algorithm(first) {
        return Box::new(fft::Fft { group, pass, inputs: &node.inputs });
    }
    let (inputs, input) = (&node.inputs[..], node.inputs[0]);
    match (program.algorithm(first).expect("a group is built around a kernel"), &node.op, schedule) {
        (_, _, Schedule::Matvec { threads, vectors, segments }) => {
            Box::new(matvec::Matvec::new(all(), segments, threads, vectors))
        }
        (_, _, Schedule::StagedMatvec { threads, lanes, segments }) => {
            Box::new(matvec_staged::StagedMatvec::new(all(), segments, threads, lanes))
        }
        (Algorithm::FewMatvec(kernel), _, Schedule::FewMatvec(segments)) => {
            Box::new(matvec_few::FewMatvec::new(all(), segments, kernel))
        }
        (_, _, Schedule::Stationary(shape)) => Box::new(stationary::StationaryProduct::new(all(), shape)),
        (_, _, Schedule::Vecmat(shape)) => Box::new(vecmat::Vecmat::new(all(), shape)),
        (Algorithm::BatchMatvec(grouping), _, Schedule::BatchMatvec(shape)) => {
            Box::new(matvec_batch::BatchMatvec { matrices: Matrices::of(program, group), grouping, shape })
        }
        (Algorithm::Gemm(_, grouping), ..) => Box::new(gemm::Gemm::new(program, all(), grouping)),
        (Algorithm::Reduce(runs), _, Schedule::Reduce(shape)) => Box::new(reduce::Reduce { group, runs, shape }),
        (Algorithm::Prefix { runs, items, only_last }, &Op::Prefix(Prefix { kind, reverse, .. }), _) => {
            Box::new(prefix::RunningTotals { group, kind, reverse, runs, items, only_last, inputs })
        }
        (Algorithm::RangeSums(rows), ..) => Box::new(ranges::RangeSums { group, rows, inputs }),
        (Algorithm::Histogram(shape), ..) => Box::new(histogram::Histogram { group, shape, inputs }),
        (Algorithm::SortRuns { runs, by_ranks, only_positions }, ..) => {
            Box::new(sort::SortRuns { group, runs, by_ranks, only_positions, input })
        }
        (Algorithm::MergeRuns { runs, only_positions }, ..) => {
            Box::new(sort::MergeRuns { group, runs, only_positions, input })
        }
        (Algorithm::Attention(shape), &Op::Attention(attention), _) => {
            Box::new(attention::Attend { group, attention, shape, inputs })
        }
        (Algorithm::MergeAttention { splits }, &Op::Attention(attention), _) => {
            Box::new(attention::Merge { group, attention, splits, input })
        }
        (Algorithm::Quantize, &Op::Quantize(format), _) => {
            Box::new(quantize::Quantize { group, format, input, groups: program.ty(input).len / format.group_size() })
        }
        (algorithm, op, _) => unreachable!("{algorithm:?} does not compute {op:?}"),
    }
}

/// The shader for some `units` of `kernel`, which makes the values `computed`.
pub fn build(context: Context, kernel: &dyn KernelGenerator, computed: &[Value], units: Range<usize>) -> Built {
    let build = |single_width_loads: bool| {
        let mut builder = Builder::new(context, computed);
        builder.single_width_loads = single_width_loads;
        let launch = kernel.write(&mut builder, units.clone());
        builder.finish(launch)
    };
    let built = build(false);
    if context.target.caps.is_short_of(built.bindings.len()) { build(true) } else { built }
}
