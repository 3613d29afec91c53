//! Writing a job's outputs, including dtypes that share a word.

use super::bindings::Mode;
use super::builder::register;
use super::expression::{rounded, to_bits};
use super::index::{Index, flatten};
use super::{Builder, Job, Value};
use crate::graph::Op;
use std::ops::Range;

impl Builder<'_> {
    /// Whether a lone element of `value` can only be written with atomics.
    pub(super) fn shares_words(&self, value: Value) -> bool {
        self.program.ty(value).dtype.size() < if self.caps.int16 { 2 } else { 4 }
    }

    /// Writes the register `x` as element `at` of `value`. Other threads may be writing its neighbours.
    pub(super) fn write(&mut self, value: Value, at: &Index, x: &str) {
        let dtype = self.program.ty(value).dtype;
        let (size, reach, bits, at) = (dtype.size(), self.reach(value, at), to_bits(x, dtype), self.render(at));
        let statement = if self.shares_words(value) {
            let (buffer, per_word) = (self.access(value, Mode::Masked, 4, reach), 4 / size);
            let shift = self.name(format!("word({at}) % {per_word}u * {}u", 8 * size));
            format!("{buffer}({at} / {per_word}u, {:#x}u << {shift}, {bits} << {shift});", (1u32 << (8 * size)) - 1)
        } else {
            format!("{}({at}, u{}({bits}));", self.access(value, Mode::Write, size, reach), 8 * size)
        };
        self.statement(&statement);
    }

    /// Like [`Self::write`], for a thread that writes all the elements of the word, in order.
    fn write_own_word(&mut self, value: Value, at: &Index, x: &str) {
        let ty = self.program.ty(value);
        let (per_word, bits) = (4 / ty.dtype.size(), to_bits(x, ty.dtype));
        let buffer = self.access(value, Mode::Write, 4, self.reach(value, at));
        let (at, last, pending) = (self.render(at), self.size(ty.len - 1), self.fresh("pending"));
        self.functions += &format!("var<private> {pending}: u32;\n");
        self.statement(&format!("{pending} |= {bits} << (word({at}) % {per_word}u * {}u);", 32 / per_word));
        let full = format!("word({at}) % {per_word}u == {}u || {at} == {last}", per_word - 1);
        self.statement(&format!("if {full} {{ {buffer}({at} / {per_word}u, {pending}); {pending} = 0u; }}"));
    }

    /// Computes and writes element `at` of each output. With `own_words`, threads take whole words of them.
    pub(super) fn store_outputs(&mut self, job: &Job, at: &Index, own_words: bool) {
        let program = self.program;
        let mut results = Vec::new();
        for &output in &job.outputs {
            let node = &program.nodes[output];
            results.push(match &node.op {
                Op::Scatter(indexed) => {
                    (self.element(node.inputs[1], at), Some(self.indexed(indexed, node.inputs[2], at)))
                }
                _ => (self.element(output, at), None),
            });
        }
        // All loads come first: a compiler cannot move one past a store.
        for (&output, (x, scattered)) in job.outputs.iter().zip(results) {
            match scattered {
                None if own_words && self.shares_words(output) => self.write_own_word(output, at, &x),
                _ => self.write(output, scattered.as_ref().unwrap_or(at), &x),
            }
        }
    }

    /// Writes `fn store(i0, ..., result0)`, which finishes the job given one result of each of its anchors.
    pub(super) fn epilogue(&mut self, job: &Job, axes: &[Range<usize>], inner: &[usize]) {
        self.named_epilogue("store", job, axes, inner);
    }

    pub(super) fn named_epilogue(&mut self, name: &str, job: &Job, axes: &[Range<usize>], inner: &[usize]) {
        let dtypes = job.anchors().map(|anchor| self.program.ty(anchor).dtype).collect::<Vec<_>>();
        let results: String =
            dtypes.iter().zip(0..).map(|(&dtype, number)| format!("result{number}: {}, ", register(dtype))).collect();
        self.function(name, axes, &(results + ")"), |b, indices| {
            for (number, anchor) in job.anchors().enumerate() {
                let result = b.name(rounded(format!("result{number}"), dtypes[number]));
                b.provided.insert(anchor, result);
            }
            b.store_outputs(job, &flatten(indices, inner), false);
        });
    }
}
