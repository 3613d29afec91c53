//! Counts and sums of integers for each place, as `shaders/histogram.wgsl` makes them.

use super::builder::Launch;
use super::index::{span, wrapped};
use super::{Builder, KernelGenerator};
use crate::graph::DType;
use crate::program::{Group, HistogramShape, Value};
use crate::wgsl::Module;
use std::ops::Range;

/// A unit is one slab of the places for one run of the values.
pub struct Histogram<'a> {
    pub group: &'a Group,
    pub shape: HistogramShape,
    pub inputs: &'a [Value],
}

impl Histogram<'_> {
    fn slabs(&self) -> usize {
        self.shape.places.div_ceil(self.shape.slab)
    }
}

impl KernelGenerator for Histogram<'_> {
    fn units(&self) -> usize {
        self.shape.runs.count() * self.slabs()
    }

    fn write(&self, b: &mut Builder, units: Range<usize>) -> Launch {
        let (HistogramShape { runs, places, slab, copies, threads }, slabs) = (self.shape, self.slabs());
        let (len, run, values) = (runs.rows.len, runs.run, self.inputs.get(1));
        let is_signed = values.is_some_and(|&values| b.program.ty(values).dtype == DType::I32);
        let sizes = [("first", units.start), ("len", len), ("run", run), ("places", places), ("slabs", slabs)];
        let module = Module::new("histogram")
            .numbers([("THREADS", threads), ("SLAB", slab), ("COPIES", copies)])
            .flags([("HAS_VALUES", values.is_some()), ("IS_SIGNED", is_signed)])
            .sizes(sizes.map(|(name, size)| (name, b.runtime_u32(size))));
        let positions = span(&units, slabs, run, len);
        for (name, &input) in ["place", "value"].into_iter().zip(self.inputs) {
            b.loader(module.function(name), input, std::slice::from_ref(&positions), &[]);
        }
        let results = [span(&units, slabs, 1, runs.count()), span(&wrapped(&units, slabs), 1, slab, places)];
        b.epilogue(module.function("store"), self.group, &results, &[places]);
        b.include(module, &["histogram"]);

        let visited = run + 2 * slab * copies;
        let work = (units.len() * visited) as u64 * (20 + b.instructions());
        let (label, iterations) = (format!("histogram {len} into {places}"), (visited / threads + 8) as u64);
        Launch { label, workgroups: units.len(), work, iterations }
    }
}
