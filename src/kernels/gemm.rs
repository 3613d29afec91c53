//! The tiled matrix product, on matrix units where the adapter has them and the activations are a half type.

use super::builder::Launch;
use super::index::{span, wrapped};
use super::operand::Operand;
use super::{Builder, Built, KernelGenerator};
use crate::graph::{DType, Grouping, Matmul};
use crate::plan::TileShape;
use crate::program::{Matrices, Tile, Value, chunk_values};
use crate::wgsl::Module;
use std::ops::Range;

/// The most scaled passes of `shaders/gemm_scaling.wgsl`: one for each 28 exponents, and one for what is not finite.
const MAX_SCALED_PASSES: usize = 11;

/// A unit is one tile of the output. Tiles lie in bands of rows and in strips of columns.
pub struct Gemm<'a> {
    pub matrices: Matrices<'a>,
    pub tile: Tile,
    pub grouping: Option<Grouping>,
}

impl Gemm<'_> {
    /// The bands of each matrix of the result, and its strips.
    fn grid(&self) -> (usize, usize) {
        let (matmul, TileShape { rows, columns, .. }) = (self.matrices.matmul, self.tile.shape);
        (Tile::bands(matmul, rows, self.grouping), matmul.n.div_ceil(columns))
    }

    /// Writes the functions that find and store the rows of some `units`. Gives the rows that they read of each
    /// operand.
    fn row_functions(&self, b: &mut Builder, module: &Module, units: &Range<usize>) -> [Range<usize>; 2] {
        let (Matmul { batch, m, n, routing, .. }, TileShape { rows, columns, .. }) =
            (self.matrices.matmul, self.tile.shape);
        let (bands, strips) = self.grid();
        let (own_bands, own_columns) =
            (span(units, strips, 1, usize::MAX), span(&wrapped(units, strips), 1, columns, n));
        let first_row = |band: usize| band / bands * m + m.min(band % bands * rows);
        let (mut outputs, mut matrices) =
            (first_row(own_bands.start)..first_row(own_bands.end), span(&own_bands, bands, 1, batch));
        if let Some(routing) = routing {
            (outputs, matrices) = (0..m, 0..routing.experts);
            match self.grouping {
                Some(_) => {
                    b.loader(module.function("table"), self.matrices.extras[1], &[own_bands, 0..1 + rows], &[1 + rows])
                }
                None => b.loader(module.function("expert"), self.matrices.extras[1], &[own_bands], &[]),
            }
        }
        let weight_rows = matrices.start * n + own_columns.start..(matrices.end - 1) * n + own_columns.end;
        b.epilogue(module.function("store"), self.matrices.group, &[outputs.clone(), own_columns], &[n]);
        [b.source_function(module, &self.matrices, outputs), weight_rows]
    }
}

impl KernelGenerator for Gemm<'_> {
    fn units(&self) -> usize {
        let (bands, strips) = self.grid();
        self.matrices.matmul.batch * bands * strips
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let Self { matrices, tile: Tile { shape, fragment, steps_ahead }, grouping } = self;
        let (matmul @ Matmul { m, n, k, format, skips_zeros, routing, .. }, (bands, strips)) =
            (matrices.matmul, self.grid());
        let (TileShape { rows, columns, depth, down, across }, lanes) =
            (*shape, b.caps.subgroups.clone().unwrap_or(32..=32));
        let threads = if fragment.is_some() { down * across * lanes.end().max(&32) } else { 256 };
        let shaped = |name| {
            Module::new(name)
                .numbers([("THREADS", threads), ("ROWS", rows), ("COLUMNS", columns), ("DEPTH", depth)])
                .numbers([("FRAGMENT", fragment.unwrap_or(0)), ("AHEAD", *steps_ahead)])
                .flags([("SKIPS_ZEROS", skips_zeros), ("IS_RAGGED", !k.is_multiple_of(depth * steps_ahead))])
        };
        // wgpu's checks cost this kernel 15 to 20% of its speed on an H200.
        b.go_unchecked();
        if fragment.is_some() {
            b.directives.extend([
                "enable f16;",
                "enable wgpu_cooperative_matrix;",
                "diagnostic(off, derivative_uniformity);",
            ]);
        }
        let may_scale = fragment.is_some()
            && [matrices.vectors, matrices.weights[0][0]].iter().any(|&it| b.program.ty(it).dtype != DType::F16);
        let scaling = [b.include(shaped("scaling"), if may_scale { &["gemm_scaling"] } else { &[] })];
        let zeros = [b.include(shaped("zeros"), if skips_zeros { &["gemm_zeros"] } else { &[] })];

        let module = shaped("gemm");
        let [sources, weight_rows] = self.row_functions(&mut b, &module, &units);
        let mut side = |name, operand: Operand, parts: &[Value], first_row, own_rows| {
            let operand = Operand { follows_views: true, ..operand };
            let side = shaped(name)
                .numbers([("FIRST_ROW", first_row), ("OWN_ROWS", own_rows)])
                .flags([("IS_LEFT", first_row == 0)])
                .sizes([("chunks", b.runtime_u32(operand.chunks()))])
                .import("operand", &[b.operand(&format!("{name}_operand"), &operand, parts)]);
            [b.include(side.import("scaling", &scaling).import("zeros", &zeros), &["gemm_operand"])]
        };
        let chunk = chunk_values(format, (columns * depth / threads).min(depth));
        let left = side("left", Operand::dense(sources, k), &[matrices.vectors], 0, rows);
        let right = side("right", Operand::weights(matmul, weight_rows, chunk), matrices.weights[0], rows, columns);
        let module = module
            .numbers([("DOWN", down), ("ACROSS", across)])
            .flags([("ROUTED", routing.is_some()), ("GROUPED", grouping.is_some())])
            .flags([("HAS_SPARE_SUBGROUPS", threads > down * across * lanes.start())])
            .sizes([("first", b.runtime_u32(units.start)), ("rows", b.runtime_u32(m)), ("columns", b.runtime_u32(n))])
            .sizes([
                ("steps", b.runtime_u32(k.div_ceil(depth))),
                ("bands", b.runtime_u32(bands)),
                ("strips", b.runtime_u32(strips)),
            ]);
        b.include(module.import("left", &left).import("right", &right).import("scaling", &scaling), &["gemm"]);

        let passes = 1 + usize::from(skips_zeros) + if fragment.is_some() { MAX_SCALED_PASSES } else { 0 };
        let per_result = k as u64 / if fragment.is_some() { 16 } else { 4 } + b.instructions() / 16;
        let launch = Launch {
            label: matrices.label(b.program, "gemm", n),
            workgroups: units.len(),
            work: (units.len() * rows * columns) as u64 * per_result,
            iterations: (passes * (k.div_ceil(depth) + 512)) as u64,
        };
        b.finish(launch)
    }
}
