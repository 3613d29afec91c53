//! The operands of products and attention, which kernels read as `shaders/dense.wgsl` describes.

use super::Builder;
use super::bindings::{Mode, element_type};
use super::chunks::ChunkedView;
use super::index::{Index, span};
use crate::graph::{DType, Matmul};
use crate::ir::{Expr, Function, Type, passes};
use crate::plan::Param;
use crate::program::{Aligned, Matrices, Value};
use crate::quant::{Codes, Format, Spec};
use crate::wgsl::Module;
use std::ops::Range;
use std::rc::Rc;

/// Some rows of a matrix, whose rows are `len` long. A kernel takes them `chunk` values at a time.
#[derive(Clone)]
pub struct Operand {
    pub rows: Range<usize>,
    pub len: usize,
    pub chunk: usize,
    /// The neighbouring chunks that are fetched together. It is 1 unless they are quantized.
    pub run: usize,
    pub format: Option<Format>,
    /// Whether it is multiplied by a cotangent, whose zeros must give zero.
    pub skips_zeros: bool,
    pub halves: Halves,
    /// Whether a strided view may be read by chunks. The kernel must then fetch none that is outside these rows.
    pub follows_views: bool,
    /// Whether a fetch must not wait for memory, even if its chunk then takes more registers.
    pub never_waits: bool,
}

/// Whether codes become floats by way of f16, where the adapter and the format allow it.
#[derive(Clone, Copy, PartialEq)]
pub enum Halves {
    Never,
    /// If that makes `decode` faster, which it does with scales that are no wider than f16.
    ForDecoding,
    Always,
}

impl Operand {
    /// A matrix of floats, eight at a time.
    pub fn dense(rows: Range<usize>, len: usize) -> Self {
        Self {
            rows,
            len,
            chunk: 8,
            run: 1,
            format: None,
            skips_zeros: false,
            halves: Halves::Never,
            follows_views: false,
            never_waits: false,
        }
    }

    /// The stored weights of `matmul`.
    pub fn weights(
        Matmul { n, k, format, transposed, skips_zeros, .. }: Matmul,
        rows: Range<usize>,
        chunk: usize,
    ) -> Self {
        Self {
            rows,
            len: if transposed { n } else { k },
            chunk,
            run: 1,
            format,
            skips_zeros,
            halves: Halves::ForDecoding,
            follows_views: false,
            never_waits: false,
        }
    }

    /// The chunks of a row.
    pub fn chunks(&self) -> usize {
        self.len.div_ceil(self.chunk)
    }
}

/// An operand's module, while it is not yet known how many words its chunks are padded to.
struct Draft<'a> {
    module: Module,
    parts: &'a [Value],
    /// The bits of one value in a chunk.
    bits: usize,
    /// The words that follow the codes.
    group_words: usize,
}

impl Builder<'_> {
    /// The module through which a shader reads the matrix whose arrays are `parts`.
    pub(super) fn operand(&mut self, name: &str, operand: &Operand, parts: &[Value]) -> Rc<Module> {
        self.operands(name, operand, &[parts]).remove(0)
    }

    /// Those of the weights of a product, or of a pair.
    pub(super) fn weights(&mut self, name: &str, operand: &Operand, matrices: &Matrices) -> Vec<Rc<Module>> {
        self.operands(&format!("{name}_w"), operand, &matrices.weights)
    }

    /// The chunks of all get the same type, so that a shader can keep them in one array.
    fn operands(&mut self, name: &str, operand: &Operand, all: &[&[Value]]) -> Vec<Rc<Module>> {
        let draft = |(number, &parts)| self.draft(Module::new(&format!("{name}{number}")), operand, parts);
        let drafts = Vec::from_iter(all.iter().enumerate().map(draft));
        let words = drafts.iter().map(|draft| operand.chunk * draft.bits / 32 + draft.group_words).fold(0, usize::max);
        drafts.into_iter().map(|draft| self.finish_operand(draft, operand, words)).collect()
    }

    fn draft<'a>(&mut self, module: Module, operand: &Operand, parts: &'a [Value]) -> Draft<'a> {
        let (bits, group_words) = match operand.format.map(Format::spec) {
            Some(spec) => (spec.loaded_bits(), self.group_functions(&module, operand, &spec, parts)),
            None => {
                let is_wide = self.in_words(operand, parts[0]).is_some()
                    || self.chunked_view(operand, parts[0]).is_some_and(|view| view.is_aligned);
                (if is_wide { 8 * self.program.ty(parts[0]).dtype.size() } else { 32 }, 0)
            }
        };
        Draft { module, parts, bits, group_words }
    }

    /// Where `values` are, if a chunk of them is whole words of a buffer.
    fn in_words(&self, operand: &Operand, values: Value) -> Option<Aligned> {
        self.program
            .aligned(values)
            .filter(|it| self.program.stored[it.base] && operand.len.is_multiple_of(operand.chunk))
    }

    /// `values` as a strided view, if reading that by chunks gives wider loads or saves divisions.
    fn chunked_view(&self, operand: &Operand, values: Value) -> Option<ChunkedView> {
        let is_whole = operand.len.is_multiple_of(operand.chunk) && operand.chunk.is_multiple_of(8);
        let is_wanted = operand.follows_views && is_whole && self.in_words(operand, values).is_none();
        ChunkedView::of(self.program, values, operand.chunk)
            .filter(|view| is_wanted && (view.is_aligned || view.has_broken_rows(operand.chunks())))
    }

    /// The words of chunk `c` of a `row` of a strided view. Unless it is aligned, they are its elements as f32.
    fn view_words(&mut self, operand: &Operand, view: &ChunkedView, row: &Expr, c: &Expr) -> Vec<Expr> {
        let (row, c) = (self.variable(row, operand.rows.clone()), self.variable(c, 0..operand.chunks()));
        let first = self.locate_chunk(view, &row * operand.chunks() as i64 + &c, operand.chunk);
        if !view.is_aligned {
            let element = |i: i64| self.element(view.base, &(first.clone() + i * view.step as i64)).bitcast(Type::U32);
            return (0..operand.chunk as i64).map(element).collect();
        }
        let (size, (low, high)) = (self.program.ty(view.base).dtype.size(), self.bounds(&first));
        let bytes = low.max(0) as u64 * size as u64..(high as u64 + operand.chunk as u64) * size as u64;
        let (buffer, first) = (self.access(view.base, Mode::Read, 16, bytes), self.quotient(&first, 16 / size));
        let first = self.computed(&first);
        let load = |i: usize| self.code.name(Expr::load(buffer, &first + i, element_type(16))).to_words();
        (0..operand.chunk * size / 16).flat_map(load).collect()
    }

    fn finish_operand(
        &mut self,
        Draft { module, parts, bits, group_words }: Draft,
        operand: &Operand,
        words: usize,
    ) -> Rc<Module> {
        let (program, spec, aligned) =
            (self.program, operand.format.map(Format::spec), self.in_words(operand, parts[0]));
        let view = self.chunked_view(operand, parts[0]);
        if aligned.is_none() && view.is_none() {
            assert!(spec.is_none(), "codes are stored contiguously");
            self.loader(module.function("element"), parts[0], &[operand.rows.clone(), 0..operand.len], &[operand.len]);
        }
        self.function(module.function("fetch"), &[], &[Type::U32; 2], |b, _, place| {
            let chunks = match (aligned, &view) {
                (Some(aligned), _) => b.stored_chunks(&module, operand, aligned, [bits, group_words], place),
                (_, Some(view)) => vec![b.view_words(operand, view, &place[0], &place[1])],
                _ => vec![b.chunk_elements(operand, module.function("element"), &place[0], &place[1])],
            };
            let padded = |chunk: Vec<Expr>| chunk.into_iter().chain(std::iter::repeat(0.into())).take(words);
            Some(Expr::array(&Vec::from_iter(chunks.into_iter().flat_map(padded))))
        });

        let module = module.numbers([("RUN", operand.run)]);
        let module = module.numbers([("CHUNK", operand.chunk), ("CHUNK_WORDS", words), ("BITS", bits)]).flags([
            ("IS_QUANTIZED", spec.is_some()),
            ("IS_F16", program.ty(parts[0]).dtype == DType::F16),
            ("RUNS_ALONG_ROWS", view.map_or(program.runs_along_last_axis(parts[0]), |view| view.step == 1)),
            ("SKIPS_ZEROS", operand.skips_zeros),
        ]);
        let Some(Spec { codes, zero_code, .. }) = spec else { return self.include(module, &["dense", "dot"]) };
        self.function(module.function("scale_and_bias"), &[], &[Type::U32.array(words)], |_, _, chunk| {
            let group = Expr::array(&chunk[0].to_words()[operand.chunk * bits / 32..][..group_words]);
            Some(Expr::call(module.function("decode_group"), [group], Type::F32.vector(2)))
        });
        let has_small_scales =
            parts[1..].iter().all(|&part| !matches!(program.ty(part).dtype, DType::F32 | DType::BF16));
        let wants_halves =
            operand.halves == Halves::Always || operand.halves == Halves::ForDecoding && has_small_scales;
        let can_be_halves = self.caps.keeps_subnormal_halves() && bits.is_power_of_two() && codes == Codes::Whole;
        let module =
            module.numbers([("PERIOD", bits >> bits.trailing_zeros()), ("ZERO_CODE", zero_code.unwrap_or(0))]).flags([
                ("AS_HALVES", wants_halves && can_be_halves),
                ("HAS_SMALL_SCALES", has_small_scales),
                ("IS_E2M1", codes == Codes::E2M1),
                ("IS_E4M3", codes == Codes::E4M3),
                ("HAS_LEVELS", codes == Codes::Levels),
            ]);
        self.include(module, &["quantized", "dot"])
    }

    /// The words of each chunk of the run at `place`, which is a row and a run of that. They are its values, of `bits`
    /// each, and then the words of its group.
    fn stored_chunks(
        &mut self,
        module: &Module,
        operand: &Operand,
        aligned: Aligned,
        [bits, group_words]: [usize; 2],
        place: &[Expr],
    ) -> Vec<Vec<Expr>> {
        let number = &place[0] * self.weight_dim(operand.chunks() / operand.run) + &place[1];
        let (number, spec) = (self.code.name(number), operand.format.map(Format::spec));
        let stored_bits = spec.as_ref().map_or(bits, |spec| spec.bits);
        let (words, chunk_bits) = (self.run_words(operand, aligned, stored_bits, &number), operand.chunk * stored_bits);
        let chunk = |j: usize| {
            let (number, mut chunk) =
                (&number * operand.run + j, words[j * chunk_bits / 32..][..chunk_bits.div_ceil(32)].to_vec());
            if stored_bits < bits {
                let words = [Expr::vector(&chunk), number.clone()];
                chunk = self.code.name(Expr::call("three_bits_as_nibbles", words, Type::U32.vector(2))).to_words();
            }
            if let Some(spec) = &spec {
                let group = [number / (spec.group_size / operand.chunk)];
                let group = Expr::call(module.function("load_group"), group, Type::U32.array(group_words));
                chunk.extend(self.code.name(group).to_words());
            }
            chunk
        };
        (0..operand.run).map(chunk).collect()
    }

    /// Loads the words that hold the run that has this `number` in the whole matrix, up to four at a time.
    fn run_words(
        &mut self,
        operand: &Operand,
        Aligned { base, start_byte, shift }: Aligned,
        bits: usize,
        number: &Expr,
    ) -> Vec<Expr> {
        let run_bytes = operand.run * operand.chunk * bits / 8;
        let load_bytes = 1 << run_bytes.trailing_zeros().clamp(2, 4);
        let earlier_loads = match run_bytes.is_multiple_of(load_bytes) {
            true => number * (run_bytes / load_bytes),
            false => number * run_bytes / load_bytes,
        };
        let mut first = earlier_loads + self.stride((start_byte / load_bytes) as i64);
        let [start, mut end] =
            [operand.rows.start, operand.rows.end].map(|row| start_byte + row * operand.len * bits / 8);
        if let Some(shift) = shift {
            let step_bytes = shift.step as usize * self.program.ty(base).dtype.size();
            first =
                first + self.param(Param::Scalar(shift.input as usize)) * self.stride((step_bytes / load_bytes) as i64);
            end += (shift.count as usize - 1) * step_bytes;
        }
        let (buffer, first) =
            (self.access(base, Mode::Read, load_bytes, start as u64..end as u64), self.code.name(first));
        let load = |i: usize| self.code.name(Expr::load(buffer, &first + i, element_type(load_bytes))).to_words();
        (0..run_bytes.div_ceil(load_bytes)).flat_map(load).collect()
    }

    /// The bits of each value of chunk `c` of a row, from the function `element`. Past the row's end they are 0.
    fn chunk_elements(&mut self, operand: &Operand, element: String, row: &Expr, c: &Expr) -> Vec<Expr> {
        let (first, len) = (self.code.name(c * operand.chunk), self.runtime_u32(operand.len));
        let bits = |k: Expr| {
            let value = Expr::call(element.clone(), [row.clone(), k.min(&len - 1)], Type::F32);
            k.less(&len).select(value.bitcast(Type::U32), 0)
        };
        (0..operand.chunk).map(|i| bits(&first + i)).collect()
    }

    /// Writes `load_group`, which loads words for a group, and `decode_group`, which makes its scale and bias of those.
    /// Gives the count of the words.
    fn group_functions(&mut self, module: &Module, operand: &Operand, spec: &Spec, parts: &[Value]) -> usize {
        let groups = span(&operand.rows, 1, operand.len / spec.group_size, usize::MAX);
        // Scales with a scale of their own would hold so many registers that most kernels do better to wait.
        let runs_ahead = operand.never_waits || !spec.has_nested_scales();
        self.loads_ahead = runs_ahead;
        let whole = self.detached_function(module.function("load_group"), &[groups], &[], |b, group, _| {
            let line = b.scale_and_bias(spec, parts, &group[0]);
            Some(if runs_ahead { line } else { Expr::array(&line.to_words()) })
        });
        self.loads_ahead = false;
        let from_words = |_: &mut Self, _: &[Index], words: &[Expr]| {
            Some(Expr::from_words(Type::F32.vector(2), &words[0].to_words()))
        };
        let [load, decode] = match runs_ahead {
            true => passes::split_loads(&mut self.code, whole),
            false => [whole, self.detached_function(String::new(), &[], &[Type::U32.array(2)], from_words)],
        };
        let words = decode.parameters[0].ty().words();
        self.code.shader.functions.extend([load, Function { name: module.function("decode_group"), ..decode }]);
        words
    }
}
