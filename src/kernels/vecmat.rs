//! A few vectors times matrices that are stored with one row for each term of the sum.

use super::builder::Launch;
use super::index::{span, wrapped};
use super::operand::{Halves, Operand};
use super::segments::{Segment, Segments};
use super::{Builder, KernelGenerator};
use crate::graph::Matmul;
use crate::ir::routines::Prefix;
use crate::ir::{Builtin, Expr, Type};
use crate::program::{Matrices, VecmatShape};
use crate::wgsl::Module;
use std::ops::Range;
use std::rc::Rc;

const THREADS: usize = VecmatShape::THREADS;

/// A unit is one band of one vector's partial sum, with all its slices. The shape of a segment is its chunk.
pub struct Vecmat<'a> {
    segments: Segments<'a, usize>,
    shape: VecmatShape,
}

impl<'a> Vecmat<'a> {
    pub fn new(all: Vec<Matrices<'a>>, shape: VecmatShape) -> Self {
        let units = |Matmul { m, n, .. }, _: &usize| shape.parts * m * n.div_ceil(shape.columns);
        Self { segments: Segments::new(all, shape.chunks.clone(), units), shape }
    }

    fn include(&self, b: &mut Builder, name: &str, segment: &Segment<usize>, units: Range<usize>) -> Rc<Module> {
        let VecmatShape { columns, slices, slice_rows, tests, run, unroll, .. } = self.shape;
        let (matrices, matmul @ Matmul { m, n, k, masked, .. }) = (&segment.matrices, segment.matrices.matmul);
        let (module, bands) = (Module::new(name), n.div_ceil(columns));
        let sums = span(&units, bands, 1, usize::MAX);
        let (parts, vectors) = (span(&sums, m, 1, usize::MAX), wrapped(&sums, m));
        let rows = span(&parts, 1, slices * slice_rows, k);

        b.function(module.function("terms"), &[vectors.clone(), span(&rows, run, 1, usize::MAX)], &[], |b, at, _| {
            let first = &at[0] * k as i64 + &(&at[1] * run as i64);
            let factors = b.neighbours(matrices.vectors, &first, run);
            let keeps = if masked { b.neighbours(matrices.extras[0], &first, run) } else { vec![1.into(); run] };
            let term =
                |(factor, keep): (&Expr, &Expr)| Expr::vector(&[factor.bitcast(Type::U32), keep.convert(Type::U32)]);
            Some(Expr::array(&Vec::from_iter(factors.iter().zip(&keeps).map(term))))
        });
        let operand = Operand { halves: Halves::Always, ..Operand::weights(matmul, rows, segment.shape) };
        let weights = b.weights(name, &operand, matrices);
        let outputs = [parts, vectors, span(&wrapped(&units, bands), 1, columns, n)];
        b.epilogue(module.function("store"), matrices.group, &outputs, &[m, n]);

        let module = module
            .numbers([("THREADS", THREADS), ("COLUMNS", columns), ("SLICES", slices)])
            .numbers([("TESTS", tests), ("RUN", run), ("UNROLL", unroll)])
            .flags([("MASKED", masked)])
            .sizes([
                ("bands", b.divisor(bands)),
                ("vectors", b.divisor(m)),
                ("chunks", b.runtime_u32(operand.chunks())),
            ])
            .sizes([
                ("columns", b.runtime_u32(n)),
                ("rows", b.runtime_u32(k)),
                ("slice_rows", b.runtime_u32(slice_rows)),
            ])
            .import("prefix", &[Module::new("prefix").into()])
            .import("w", &weights);
        b.include(module, &["vecmat"])
    }
}

/// Writes `prefix_sums`, which gives a thread the sum of the counts of the threads before it, and that of all.
fn prefix_function(b: &mut Builder) {
    b.function("prefix_sums".into(), &[], &[Type::U32; 2], |b, _, given| {
        let start = b.code.reserve_words(Prefix::words(THREADS, Type::U32));
        let Prefix { in_block, before_block, total } =
            Prefix::across(&mut b.code, [THREADS; 2], &given[0], &given[1], &0.into(), &|a, b| a + b, start);
        let (before_block, total) = before_block.zip(total).expect("a workgroup has several blocks");
        Some(Expr::vector(&[before_block + in_block, total]))
    });
}

impl KernelGenerator for Vecmat<'_> {
    fn units(&self) -> usize {
        self.segments.units()
    }

    fn write(&self, b: &mut Builder, units: Range<usize>) -> Launch {
        let VecmatShape { columns, slices, slice_rows, .. } = self.shape;
        b.scratch_words = if slices > 1 { units.len() * VecmatShape::THREADS } else { 0 };
        b.go_unchecked();
        if self.segments.first().matmul.masked {
            prefix_function(b);
        }
        let segments = self.segments.include(&units, |name, segment, units| self.include(b, name, segment, units));
        b.entry_point(THREADS, |b| {
            let [workgroup, thread] = [Builtin::Workgroup, Builtin::Thread].map(Expr::builtin);
            let unit = b.runtime_u32(units.start) + &workgroup / slices;
            segments.run(b, unit, &[workgroup, thread]);
        });
        Launch {
            label: self.segments.label(b.program, "vecmat"),
            workgroups: units.len() * slices,
            work: (units.len() * slices * slice_rows * columns) as u64 * 5,
            iterations: slice_rows as u64 / 2 + 128,
        }
    }
}
