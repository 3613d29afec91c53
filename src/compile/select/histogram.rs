//! Adding single values at many positions, where the order of the sums cannot matter: the values are integers, or they
//! are all the same and only need counting. Each workgroup adds up a run of them with atomics in its own memory.

use super::Selector;
use super::shaped::Shaped;
use crate::graph::Prim::{Equal, Multiply, Select};
use crate::graph::{DType, Op, Reduce, Reduction, Rows, Scatter, Type};
use crate::plan::Target;
use crate::program::{Algorithm, Choice, Contract, HistogramShape, Read, Runs, Value};

/// Each slab of the places reads all the values again. With more slabs than this, sorting is faster.
const MAX_SLABS: usize = 16;
const MAX_COPIES: usize = 32;
const MAX_THREADS: usize = 1024;
/// The fewest and the most values of one thread.
const SHARES: [usize; 2] = [4, 1024];

fn shape(Target { caps, profile, .. }: &Target, len: usize, places: usize) -> Option<HistogramShape> {
    let (threads, counters) = (caps.max_threads.min(MAX_THREADS), 1 << (caps.workgroup_bytes / 4).ilog2());
    let slab = places.next_power_of_two().min(counters);
    // A workgroup clears and adds up all its counters, so it has few unless the places need them.
    let copies = (2 * threads / slab).clamp(1, MAX_COPIES);
    let [least, most] = SHARES.map(|share| share * threads);
    let run = len.div_ceil(profile.cores).max(2 * places).clamp(least, most).next_multiple_of(threads);
    let runs = Runs { rows: Rows::new(1, len, 1), run };
    (places <= MAX_SLABS * slab).then_some(HistogramShape { runs, places, slab, copies, threads })
}

impl Selector<'_> {
    /// The sum of the `values` for each place, if they make a histogram.
    pub(super) fn histogram(&mut self, scatter: &Scatter, values: Value, indices: Value) -> Option<Shaped> {
        let (Type { dtype, len }, places) = (self.out.ty(values), scatter.place.limit);
        let is_single = scatter.place.base.shape()[scatter.axis] == len;
        if !is_single || dtype.is_float() && !self.is_uniform(values) {
            return None;
        }
        let shape = shape(self.target, len, places)?;
        if !dtype.is_float() {
            return Some(self.counted(scatter, shape, &[indices, values], dtype));
        }
        let (counts, zero) = (self.counted(scatter, shape, &[indices], DType::U32), self.constant(0));
        let factors = Shaped::new(self.out.cast(counts.value, dtype), &[places]);
        let value = self.slice(&Shaped::new(values, &[len]), 0, 0..1);
        let sums = self.apply(Multiply, &[&factors, &value]);
        // A place that gets nothing stays as it is, even if the value is not finite.
        let nothing = Shaped::new(self.out.constant(Reduction::Sum.padding(dtype), dtype), &[]);
        let is_empty = self.apply(Equal, &[&counts, &zero]);
        Some(self.apply(Select, &[&nothing, &sums, &is_empty]))
    }

    /// Whether `value` is one element, repeated.
    fn is_uniform(&self, value: Value) -> bool {
        let node = &self.out.program.nodes[value];
        match &node.op {
            Op::View(layout) => layout.reach() == (0, 0),
            Op::Cast => self.is_uniform(node.inputs[0]),
            _ => false,
        }
    }

    /// The histogram of each run of `inputs`, added up.
    fn counted(&mut self, scatter: &Scatter, shape: HistogramShape, inputs: &[Value], dtype: DType) -> Shaped {
        let HistogramShape { runs, places, slab, copies, .. } = shape;
        let reads = inputs.iter().map(|_| Read::Elements { times: places.div_ceil(slab) }).collect();
        let contract = Contract { reads, workgroup_bytes: 4 * slab * copies, ..Contract::default() };
        let (choice, rows) = (Choice { algorithm: Algorithm::Histogram(shape), contract }, runs.count());
        let sums = self.out.kernel(Op::Scatter(scatter.clone()), choice, inputs, Type::new(dtype, rows * places));
        Shaped::new(self.reduce(Reduce { kind: Reduction::Sum, rows: Rows::new(1, rows, places) }, sums), &[places])
    }
}
