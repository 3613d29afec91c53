//! The tiled matrix product, on matrix units where the adapter has them and the activations are a half type.

use super::builder::Launch;
use super::index::{span, wrapped};
use super::operand::Operand;
use super::segments::{Segment, Segments};
use super::{Builder, KernelGenerator};
use crate::graph::{DType, Grouping, Matmul, Op};
use crate::ir::{Builtin, Expr};
use crate::plan::TileShape;
use crate::program::{Algorithm, Matrices, Program, Tile, Value, chunk_values};
use crate::quant::{Codes, Format};
use crate::wgsl::Module;
use std::ops::Range;
use std::rc::Rc;

/// The most neighbouring results that a thread finishes at once.
const MAX_RUN: usize = 8;
/// The most scaled passes of `shaders/gemm_scaling.wgsl`: one for each 28 exponents, and one for what is not finite.
const MAX_SCALED_PASSES: usize = 11;

/// A unit is one part of one tile of an output. Tiles lie in bands of rows and in strips of columns.
///
/// The tiles of all its segments have one shape.
pub struct Gemm<'a> {
    segments: Segments<'a, Tile>,
    tile: Tile,
    grouping: Option<Grouping>,
}

/// The bands of each matrix of the result, and its strips.
fn grid(matmul: Matmul, shape: TileShape, grouping: Option<Grouping>) -> (usize, usize) {
    (Tile::bands(matmul, shape.rows, grouping), matmul.n.div_ceil(shape.columns))
}

/// The bits of the codes of `format`, if `shaders/gemm_codes.wgsl` can decode them in f16.
pub(super) fn bits_for_halves(format: Format) -> Option<usize> {
    let spec = format.spec();
    Some(spec.loaded_bits()).filter(|bits| *bits == 4 || *bits == 8 && spec.codes == Codes::Whole)
}

impl<'a> Gemm<'a> {
    pub fn new(program: &Program, all: Vec<Matrices<'a>>, grouping: Option<Grouping>) -> Self {
        let tiles =
            Vec::from_iter(all.iter().flat_map(|it| it.group.anchors()).map(
                |anchor| match program.algorithm(anchor) {
                    Some(Algorithm::Gemm(tile, _)) => tile,
                    _ => unreachable!("siblings have one kernel"),
                },
            ));
        let units = |matmul: Matmul, tile: &Tile| {
            let (bands, strips) = grid(matmul, tile.shape, grouping);
            matmul.batch * bands * strips * tile.parts
        };
        Self { tile: tiles[0], segments: Segments::new(all, tiles, units), grouping }
    }

    fn threads(&self, b: &Builder) -> usize {
        let (TileShape { down, across, .. }, lanes) = (self.tile.shape, b.caps.subgroups.as_ref());
        if self.tile.fragment.is_some() { down * across * lanes.map_or(0, |lanes| *lanes.end()).max(32) } else { 256 }
    }

    /// Writes the functions that find and store the rows of some `units`, `run` columns at a time. Gives the rows that
    /// they read of each operand.
    fn row_functions(
        &self,
        b: &mut Builder,
        module: &Module,
        Segment { matrices, shape: tile, .. }: &Segment<Tile>,
        units: &Range<usize>,
        run: usize,
    ) -> [Range<usize>; 2] {
        let (matmul @ Matmul { batch, m, n, routing, .. }, TileShape { rows, columns, .. }) =
            (matrices.matmul, tile.shape);
        let ((bands, strips), tiles) =
            (grid(matmul, tile.shape, self.grouping), span(units, tile.parts, 1, usize::MAX));
        let (own_bands, own_columns) =
            (span(&tiles, strips, 1, usize::MAX), span(&wrapped(&tiles, strips), 1, columns, n));
        let first_row = |band: usize| band / bands * m + m.min(band % bands * rows);
        let (mut outputs, mut own_matrices) =
            (first_row(own_bands.start)..first_row(own_bands.end), span(&own_bands, bands, 1, batch));
        if let Some(routing) = routing {
            (outputs, own_matrices) = (0..m, 0..routing.experts);
            match self.grouping {
                Some(_) => {
                    b.loader(module.function("table"), matrices.extras[1], &[own_bands, 0..1 + rows], &[1 + rows])
                }
                None => b.loader(module.function("expert"), matrices.extras[1], &[own_bands], &[]),
            }
        }
        let weight_rows = own_matrices.start * n + own_columns.start..(own_matrices.end - 1) * n + own_columns.end;
        let axes = [0..tile.parts, outputs.clone(), span(&own_columns, run, 1, usize::MAX)];
        b.epilogue_of_runs(module.function("store"), matrices.group, &axes, &[batch * m, n / run], run);
        [b.source_function(module, matrices, outputs), weight_rows]
    }

    fn include(&self, b: &mut Builder, name: &str, segment: &Segment<Tile>, units: Range<usize>) -> Rc<Module> {
        let Segment { matrices, shape: tile @ Tile { shape, fragment, steps_ahead, parts, finishers }, .. } = segment;
        let matmul @ Matmul { m, n, k, format, skips_zeros, routing, .. } = matrices.matmul;
        let (TileShape { rows, columns, depth, down, across }, threads) = (*shape, self.threads(b));
        let chunk = chunk_values(format, (columns * depth / threads).min(depth));
        let (code_bits, is_software) = (fragment.and(format).and_then(bits_for_halves), b.caps.is_software);
        let shaped = |part: &str| {
            Module::new(&format!("{name}{part}"))
                .numbers([("THREADS", threads), ("ROWS", rows), ("COLUMNS", columns), ("DEPTH", depth)])
                .numbers([("FRAGMENT", fragment.unwrap_or(0)), ("AHEAD", *steps_ahead)])
                .numbers([("RIGHT_QUADS", chunk / 4), ("CODE_BITS", code_bits.unwrap_or(0))])
                .flags([("SKIPS_ZEROS", skips_zeros), ("IS_RAGGED", !k.is_multiple_of(depth * steps_ahead))])
                .flags([("IS_SOFTWARE", is_software)])
        };
        let may_scale = fragment.is_some()
            && [matrices.vectors, matrices.weights[0][0]].iter().any(|&it| b.program.ty(it).dtype != DType::F16);
        let scaling = [b.include(shaped("_scaling"), if may_scale { &["gemm_scaling"] } else { &[] })];
        let zeros = [b.include(shaped("_zeros"), if skips_zeros { &["gemm_zeros"] } else { &[] })];

        let updates = matrices.group.outputs.iter().any(|&output| matches!(b.program.nodes[output].op, Op::Update(_)));
        let run = MAX_RUN.min(1 << n.trailing_zeros()).min(fragment.map_or(columns / 16, |_| MAX_RUN));
        // A run is stored as whole words.
        let fills_words = |&output: &Value| run * b.program.ty(output).dtype.size() >= 4;
        let (module, run) =
            (shaped(""), if !updates && matrices.group.outputs.iter().all(fills_words) { run } else { 1 });
        let [sources, weight_rows] = self.row_functions(b, &module, segment, &units, run);
        let mut side = |part: &str, operand: Operand, arrays: &[Value], first_row, own_rows| {
            let (operand, side) = (Operand { follows_views: true, ..operand }, shaped(part));
            let operand_module = b.operand(&side.function("operand"), &operand, arrays);
            let side = side
                .numbers([("FIRST_ROW", first_row), ("OWN_ROWS", own_rows)])
                .flags([("IS_LEFT", first_row == 0)])
                .sizes([("chunks", b.runtime_u32(operand.chunks()))])
                .import("operand", &[operand_module]);
            let files = &["gemm_codes", "fragments", "gemm_operand"][usize::from(code_bits.is_none())..];
            [b.include(side.import("scaling", &scaling).import("zeros", &zeros), files)]
        };
        let left = side("_left", Operand::dense(sources, k), &[matrices.vectors], 0, rows);
        let right = side("_right", Operand::weights(matmul, weight_rows, chunk), matrices.weights[0], rows, columns);

        let ((bands, strips), least_lanes) =
            (grid(matmul, *shape, self.grouping), b.caps.subgroups.as_ref().map_or(32, |lanes| *lanes.start()));
        let mut module = module
            .numbers([("DOWN", down), ("ACROSS", across), ("RUN", run), ("FINISHERS", *finishers)])
            .flags([("ROUTED", routing.is_some()), ("GROUPED", self.grouping.is_some())])
            .flags([("HAS_SPARE_SUBGROUPS", threads > down * across * least_lanes)]);
        let steps = [("steps", k.div_ceil(depth)), ("part_steps", tile.part_steps(k)), ("parts", *parts)];
        for (name, size) in [("rows", m), ("columns", n), ("bands", bands), ("strips", strips)].into_iter().chain(steps)
        {
            module = module.sizes([(name, b.runtime_u32(size))]);
        }
        b.include(
            module.import("left", &left).import("right", &right).import("scaling", &scaling),
            &["fragments", "gemm"],
        )
    }
}

impl KernelGenerator for Gemm<'_> {
    fn units(&self) -> usize {
        self.segments.units()
    }

    fn write(&self, b: &mut Builder, units: Range<usize>) -> Launch {
        let (Tile { shape, fragment, .. }, Matmul { k, skips_zeros, .. }) = (self.tile, self.segments.first().matmul);
        // wgpu's checks cost this kernel 15 to 20% of its speed on an H200.
        b.go_unchecked();
        let mut builtins = vec![Builtin::Thread];
        if fragment.is_some() {
            b.enable_fragments();
            builtins.extend([Builtin::Subgroup, Builtin::Subgroups]);
        }
        let included = self.segments.include(&units, |name, segment, units| self.include(b, name, segment, units));
        let instructions = b.instructions();
        b.entry_point(self.threads(b), |b| {
            let unit = b.runtime_u32(units.start) + Expr::builtin(Builtin::Workgroup);
            included.run(b, unit, &Vec::from_iter(builtins.into_iter().map(Expr::builtin)));
        });

        let passes = 1 + usize::from(skips_zeros) + if fragment.is_some() { MAX_SCALED_PASSES } else { 0 };
        let steps = self.segments.most(|it| it.shape.part_steps(k));
        let per_result = (steps * shape.depth) as u64 / if fragment.is_some() { 16 } else { 4 } + instructions / 16;
        Launch {
            label: self.segments.label(b.program, "gemm"),
            workgroups: units.len(),
            work: (units.len() * shape.rows * shape.columns) as u64 * per_result,
            iterations: (passes * (steps + 512)) as u64,
        }
    }
}
