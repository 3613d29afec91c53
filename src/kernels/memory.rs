//! Loading and storing elements, including those of dtypes that share a word.

use super::Builder;
use super::bindings::{Mode, element_type};
use super::index::{Index, flatten};
use crate::graph::{DType, Op};
use crate::ir::{Expr, Statement, Type};
use crate::program::{Group, Value};
use std::ops::Range;

/// The bits that memory holds for `x`.
pub fn to_bits(x: &Expr, dtype: DType) -> Expr {
    match dtype {
        DType::F16 => Expr::call("f16_bits", [x.clone()], Type::U32),
        DType::BF16 => Expr::call("bf16_bits", [x.clone()], Type::U32),
        _ => x.to_words().remove(0),
    }
}

/// Element `at` of an array of `dtype`, given the `word` that holds it.
pub fn from_memory(word: Expr, at: Expr, dtype: DType) -> Expr {
    let part = |function, ty| Expr::call(function, [word.clone(), at], ty);
    match dtype {
        DType::Bool => part("byte_at", Type::U32).differs_from(0),
        DType::U8 => part("byte_at", Type::U32),
        DType::F16 => part("f16_at", Type::F32),
        DType::BF16 => part("bf16_at", Type::F32),
        DType::U32 | DType::I32 | DType::F32 => Expr::from_words(Type::of(dtype), &[word]),
    }
}

impl Builder<'_> {
    /// The bytes of `value` that `at` can touch.
    fn reach(&self, value: Value, at: &Index) -> Range<u64> {
        let ((low, high), size) = (self.bounds(at), self.program.ty(value).dtype.size() as u64);
        low.max(0) as u64 * size..(high + 1) as u64 * size
    }

    /// Where element `at` of `value` is in its buffer, which it shares with others if it is packed.
    fn in_buffer(&self, value: Value, at: &Index) -> Index {
        let offset = self.packs.get(&value).map_or(0, |place| place.offset);
        at.clone() + (offset / self.program.ty(value).dtype.size() as u64) as i64
    }

    /// Element `at` of the buffer of `value`.
    pub(super) fn load(&mut self, value: Value, at: &Index) -> Expr {
        let at = &self.in_buffer(value, at);
        let (dtype, reach) = (self.program.ty(value).dtype, self.reach(value, at));
        let per_load = 16 / dtype.size();
        if let Some(place) = self.loads_wide.then(|| self.remainder(at, per_load).constant()).flatten() {
            let (buffer, at, place) =
                (self.access(value, Mode::Read, 16, reach), self.quotient(at, per_load), place as usize);
            let words = Expr::load(buffer, self.computed(&at), element_type(16));
            let word = self.code.name(words).part(place * dtype.size() / 4);
            return self.code.name(from_memory(word, place.into(), dtype));
        }
        // A word that is kept for later would need its index kept too, to tell which half is meant.
        let is_alone = dtype.size() == 2 && self.caps.int16 && self.loads_ahead && !self.single_width_loads;
        let (buffer, at) = (self.access(value, Mode::Read, if is_alone { 2 } else { 4 }, reach), self.computed(at));
        let (word, place) = match 4 / dtype.size() {
            per_word if per_word > 1 && !is_alone => (&at / per_word, at),
            _ => (at, 0.into()),
        };
        self.code.name(from_memory(Expr::load(buffer, word, Type::U32), place, dtype))
    }

    /// Whether a lone element of `value` can only be written with atomics.
    pub(super) fn shares_words(&self, value: Value) -> bool {
        self.program.ty(value).dtype.size() < if self.caps.int16 { 2 } else { 4 }
    }

    /// Writes `x` as element `at` of `value`. Other threads may be writing its neighbours.
    pub(super) fn write(&mut self, value: Value, at: &Index, x: &Expr) {
        let (dtype, at) = (self.program.ty(value).dtype, &self.in_buffer(value, at));
        let (size, reach, bits, index) = (dtype.size(), self.reach(value, at), to_bits(x, dtype), self.computed(at));
        let store = if self.shares_words(value) {
            let (memory, per_word) = (self.access(value, Mode::Masked, 4, reach), 4 / size);
            let shift = self.code.name(index.clone().at_run_time() % per_word * (8 * size));
            let mask = Expr::from((1usize << (8 * size)) - 1) << &shift;
            Statement::Store { memory, index: index / per_word, value: self.code.name(bits << shift), mask: Some(mask) }
        } else {
            let memory = self.access(value, Mode::Write, size, reach);
            Statement::Store { memory, index, value: bits.convert(element_type(size)), mask: None }
        };
        self.code.push(store);
    }

    /// Like [`Self::write`], for a thread that writes all the elements of the word, in order.
    fn write_own_word(&mut self, value: Value, at: &Index, x: &Expr) {
        let ty = self.program.ty(value);
        let (per_word, memory) = (4 / ty.dtype.size(), self.access(value, Mode::Write, 4, self.reach(value, at)));
        let (at, last) = (self.computed(at).at_run_time(), self.runtime_u32(ty.len - 1));
        let (pending, place) = (self.code.private("pending", Type::U32), &at % per_word);
        self.code.assign(&pending, &pending | (to_bits(x, ty.dtype) << (&place * (32 / per_word))));
        self.code.when(place.equals(per_word - 1) | at.equals(last), |code| {
            code.push(Statement::Store { memory, index: at / per_word, value: pending.clone(), mask: None });
            code.assign(&pending, 0.into());
        });
    }

    /// Computes and writes element `at` of each of `outputs`. With `own_words`, threads take whole words of them.
    pub(super) fn store_outputs(&mut self, outputs: &[Value], at: &Index, own_words: bool) {
        // All loads come first: a compiler cannot move one past a store.
        let results = Vec::from_iter(outputs.iter().map(|&output| self.result(output, at)));
        for (&output, (x, elsewhere)) in outputs.iter().zip(results) {
            let x = self.code.unrounded(&x, self.program.ty(output).dtype);
            match elsewhere {
                None if own_words && self.shares_words(output) => self.write_own_word(output, at, &x),
                _ => self.write(output, elsewhere.as_ref().unwrap_or(at), &x),
            }
        }
    }

    /// What is stored for element `at` of `output`, and where, if it is an update.
    fn result(&mut self, output: Value, at: &Index) -> (Expr, Option<Index>) {
        let node = &self.program.nodes[output];
        match &node.op {
            Op::Update(place) => (self.element(node.inputs[1], at), Some(self.indexed(place, node.inputs[2], at))),
            _ => (self.element(output, at), None),
        }
    }

    /// Computes `width` elements of each of `outputs` from each of `firsts` on, and only then writes them. A first is a
    /// multiple of the width. An update needs a width of 1.
    pub(super) fn store_chunks(&mut self, outputs: &[Value], firsts: &[Index], width: usize) {
        for (first, &output) in firsts.iter().flat_map(|first| outputs.iter().map(move |output| (first, output))) {
            if width == 1 {
                self.result(output, first);
            } else {
                self.aligned_neighbours(output, first, width);
            }
        }
        for first in firsts {
            if width == 1 { self.store_outputs(outputs, first, false) } else { self.store_wide(outputs, first, width) }
        }
    }

    /// Writes `count` elements of each of `outputs` from `first` on, up to 16 bytes at once.
    fn store_wide(&mut self, outputs: &[Value], first: &Index, count: usize) {
        for &output in outputs {
            let elements = self.aligned_neighbours(output, first, count);
            let dtype = self.program.ty(output).dtype;
            let (size, bytes) = (dtype.size(), (count * dtype.size()).min(16));
            let bits = Vec::from_iter(elements.iter().map(|x| to_bits(&self.code.unrounded(x, dtype), dtype)));
            let pack = |narrow: &[Expr]| {
                (0..)
                    .zip(narrow)
                    .map(|(place, x)| x << (8 * size * place))
                    .reduce(|a, b| a | b)
                    .expect("a word has elements")
            };
            let words = Vec::from_iter(bits.chunks(4 / size).map(pack));
            let reach = self.reach(output, first);
            let memory = self.access(output, Mode::Write, bytes, reach.start..reach.end + ((count - 1) * size) as u64);
            for (number, words) in words.chunks(bytes / 4).enumerate() {
                let index = self.quotient(first, bytes / size) + number as i64;
                let (index, value) =
                    (self.computed(&index), if bytes > 4 { Expr::vector(words) } else { words[0].clone() });
                self.code.push(Statement::Store { memory, index, value, mask: None });
            }
        }
    }

    /// Writes a function of a position in `axes` and the anchor's result there, which finishes the group.
    pub(super) fn epilogue(&mut self, name: String, group: &Group, axes: &[Range<usize>], inner: &[usize]) {
        let anchor = group.anchors().next().expect("an epilogue follows an anchor");
        self.epilogue_taking(Type::of(self.program.ty(anchor).dtype), name, group, axes, inner);
    }

    /// Like [`Self::epilogue`], for anchors that may be a pair. It takes an array of their results.
    pub(super) fn paired_epilogue(&mut self, name: String, group: &Group, axes: &[Range<usize>], inner: &[usize]) {
        self.epilogue_taking(Type::F32.array(group.anchors().count()), name, group, axes, inner);
    }

    /// Like [`Self::epilogue`], for `run` neighbours at once. The last axis counts such runs, and it takes an array.
    pub(super) fn epilogue_of_runs(
        &mut self,
        name: String,
        group: &Group,
        axes: &[Range<usize>],
        inner: &[usize],
        run: usize,
    ) {
        let anchor = group.anchors().next().expect("an epilogue follows an anchor");
        self.function(name, axes, &[Type::F32.array(run)], |b, indices, results| {
            let first = &flatten(indices, inner) * run as i64;
            for number in 0..run {
                let result = b.code.name(results[0].part(number).rounded(b.program.ty(anchor).dtype));
                b.remember((anchor, first.clone() + number as i64), result);
            }
            b.store_chunks(&group.outputs, &[first], run);
            None
        });
    }

    /// Like [`Self::epilogue`], with `results` of any type. If the group reads partners, the second is the partner's.
    pub(super) fn epilogue_taking(
        &mut self,
        results: Type,
        name: String,
        group: &Group,
        axes: &[Range<usize>],
        inner: &[usize],
    ) {
        self.function(name, axes, &[results], |b, indices, results| {
            let at = flatten(indices, inner);
            for (number, anchor) in group.anchors().enumerate() {
                let result =
                    |b: &mut Self, number| b.code.name(results[0].part(number).rounded(b.program.ty(anchor).dtype));
                let own = result(b, number);
                if let Some(Op::View(swap)) = group.partners.map(|partners| &b.program.nodes[partners.view].op) {
                    let (other_at, other) = (b.locate(swap, &at), result(b, 1));
                    b.remember((anchor, at.clone()), own);
                    b.remember((anchor, other_at), other);
                } else {
                    b.provided.insert(anchor, own);
                }
            }
            b.store_outputs(&group.outputs, &at, false);
            None
        });
    }
}
