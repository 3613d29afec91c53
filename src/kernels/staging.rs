//! Vectors in workgroup memory, as `shaders/staging.wgsl` describes.

use super::Builder;
use super::operand::{Halves, Operand};
use crate::graph::Matmul;
use crate::program::{can_sum_apart, chunk_values};
use crate::wgsl::Module;
use std::ops::Range;
use std::rc::Rc;

pub struct Staging {
    pub integers: bool,
    /// The values that one thread makes ready.
    pub piece: usize,
    pub lanes: usize,
    pub lanes_module: Rc<Module>,
    /// The chunks that are staged at once, those of them that are of one vector, and their pitch.
    pub chunks: usize,
    pub vector_chunks: usize,
    pub pitch: usize,
    /// The 16-byte words and the chunks that the kernel has room for.
    pub room: [usize; 2],
}

impl Staging {
    /// How a kernel reads some `rows` of the weights of `matmul`, if its vectors are `integers`.
    pub fn operand(matmul: Matmul, integers: bool, rows: Range<usize>) -> Operand {
        let halves = if can_sum_apart(matmul) && !integers { Halves::Never } else { Halves::ForDecoding };
        Operand { halves, ..Operand::weights(matmul, rows, chunk_values(matmul.format, 32)) }
    }

    /// Gives `module` the imports `vectors`, `lanes`, `staging`, and `dots` for each of the `weights` of `matmul`.
    pub fn import(
        &self,
        b: &mut Builder,
        module: Module,
        matmul: Matmul,
        weights: &[Rc<Module>],
        vectors: Rc<Module>,
    ) -> Module {
        let (vectors, lanes, sums_apart) = ([vectors], [self.lanes_module.clone()], can_sum_apart(matmul));
        let staging = Module::new(&module.function("staging"))
            .numbers([("PIECE", self.piece), ("PITCH", self.pitch), ("LANES", self.lanes)])
            .numbers([("STAGED_CHUNKS", self.chunks), ("VECTOR_CHUNKS", self.vector_chunks)])
            .numbers([("STAGED_WORDS", self.room[0]), ("STAGED_TERMS", self.room[1])])
            .numbers([("OUTLIER_GAP", outlier_gap(matmul.k, self.integers))])
            .flags([("INTEGERS", self.integers), ("SUMS_APART", sums_apart)])
            .import("w", weights)
            .import("lanes", &lanes);
        let staging = [b.include(staging, if self.integers { &["bytes", "staging"] } else { &["staging"] })];
        let dots = Vec::from_iter(weights.iter().map(|w| {
            let dots = Module::new(&w.function("dots")).import("w", std::slice::from_ref(w));
            b.include(dots.import("staging", &staging).import("vectors", &vectors), &["staged_dot"])
        }));
        let module = module.numbers([("LANES", self.lanes)]).import("lanes", &lanes);
        module.import("vectors", &vectors).import("staging", &staging).import("dots", &dots)
    }
}

/// By how many powers of two the largest of `terms` activations may pass the typical ones.
///
/// Eight outliers of `P` leave an error of `P / 3500` in `integers`, and under `P / 500,000` in floats. The vector's
/// norm is about half its typical peak times the root of `terms`.
fn outlier_gap(terms: usize, integers: bool) -> usize {
    (if integers { 7 } else { 13 }) + usize::from(terms >= 1024)
}
