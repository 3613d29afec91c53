//! The operands of products, as `shaders/decode.wgsl` reads them.

use super::bindings::Mode;
use super::builder::span;
use super::{Builder, Context, Program, Value};
use crate::graph::{DType, Product};
use crate::quant::{Format, Spec};
use minijinja::context;
use std::ops::Range;

/// A matrix whose rows are `len` long: one array of floats, or the parts of a quantized one.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub parts: &'a [Value],
    pub format: Option<Format>,
    pub len: usize,
    /// Whether it is multiplied by a cotangent, whose zeros must give zero.
    pub skips_zeros: bool,
}

impl<'a> Operand<'a> {
    pub fn dense(value: &'a Value, len: usize) -> Self {
        Self { parts: std::slice::from_ref(value), format: None, len, skips_zeros: false }
    }

    /// The stored weights of `product`, which has these `inputs`.
    pub fn weights(product: Product, inputs: &'a [Value]) -> Self {
        let Product { n, k, format, turned, skips_zeros, .. } = product;
        Self { parts: &inputs[product.weights()], format, len: if turned { n } else { k }, skips_zeros }
    }

    pub fn bits(&self, program: &Program) -> usize {
        self.format.map_or(8 * program.ty(self.parts[0]).dtype.size(), Format::bits)
    }

    /// The chunk nearest to `wanted` values that is whole words, and inside one group.
    pub fn chunk(&self, wanted: usize) -> usize {
        self.format
            .map(Format::spec)
            .map_or(8, |spec| wanted.next_power_of_two().clamp(spec.aligned_values().max(8), spec.group_size.min(32)))
    }

    pub fn name(&self, program: &Program) -> String {
        self.format.map_or(program.ty(self.parts[0]).dtype.to_string(), |format| format.to_string())
    }
}

/// Whether a kernel may take the biases of `product` out of its sums, as `shaders/staging.wgsl` describes. A shorter
/// vector has too few chunks for the test of outliers, which needs more than 8 to be large.
pub fn can_sum_apart(product: Product) -> bool {
    product.format.is_some() && product.k >= 512
}

/// By how many powers of two the largest of `terms` activations may then pass the typical ones.
///
/// Eight outliers of `P` leave an error of `P / 3500` in `integers`, and under `P / 500,000` in floats. The vector's
/// norm is about half its typical peak times the root of `terms`.
pub fn outlier_gap(terms: usize, integers: bool) -> usize {
    (if integers { 7 } else { 13 }) + usize::from(terms >= 1024)
}

impl Context<'_> {
    /// Whether the codes of `product` can meet its `vectors` in integers, as `shaders/staging.wgsl` describes.
    pub(super) fn takes_integers(self, product: Product, vectors: Value) -> bool {
        let is_half = matches!(self.program.ty(vectors).dtype, DType::F16 | DType::BF16);
        self.caps.byte_dots
            && is_half
            && can_sum_apart(product)
            && product.format.is_some_and(|format| format.bits() < 8)
    }
}

impl Builder<'_> {
    /// Writes the functions through which a template reads some `rows` of `operand`, `chunk` values at a time, and
    /// describes it to the template.
    pub(super) fn operand(
        &mut self,
        name: &str,
        operand: Operand,
        rows: &Range<usize>,
        chunk: usize,
    ) -> minijinja::Value {
        let (program, Operand { parts, format, len, skips_zeros }) = (self.program, operand);
        let bits = operand.bits(program);
        let common = context! {
            bits, skips_zeros,
            quads => chunk / 4,
            dtype => operand.name(program),
            chunks => self.dimension(len.div_ceil(chunk)),
            along_k => program.runs_along_last_axis(parts[0]),
        };
        let Some((base, start)) =
            program.aligned(parts[0]).filter(|&(base, _)| program.stored[base] && len.is_multiple_of(chunk))
        else {
            assert!(format.is_none(), "codes are stored contiguously");
            self.loader(&format!("{name}_element"), parts[0], &[rows.clone(), 0..len], &[len]);
            return context!(words => false, group_size => false, len => self.size(len), ..common);
        };

        let spec = format.map(Format::spec);
        let group_words =
            spec.as_ref().map(|spec| self.group(name, spec, parts, span(rows, 1, len / spec.group_size, usize::MAX)));
        let float_codes = spec.as_ref().is_some_and(|spec| spec.float_codes);
        let width = 1 << (chunk * bits / 32).trailing_zeros().min(2);
        let byte = |row: usize| (start + row * len * bits / 8) as u64;
        context! {
            halves => self.caps.keeps_subnormal_halves() && bits.is_power_of_two() && !float_codes,
            has_small_scales => parts[1..].iter().all(|&part| !matches!(program.ty(part).dtype, DType::F32 | DType::BF16)),
            width, group_words, float_codes,
            period => bits >> bits.trailing_zeros(),
            zero => (!bits.is_power_of_two() || float_codes).then_some("hidden_zero()"),
            words => self.access(base, Mode::Read, 4 * width, byte(rows.start)..byte(rows.end)),
            start => self.number((start / (4 * width)) as i64),
            group_size => spec.as_ref().map(|spec| spec.group_size),
            ..common
        }
    }

    /// Writes `NAME_group(number)`, which loads words, and `NAME_scale_and_bias(words)`. Gives the count of the words.
    ///
    /// A thread waits for memory at the first use of a word, so a fetch that is to run ahead must not use any.
    fn group(&mut self, name: &str, spec: &Spec, parts: &[Value], groups: Range<usize>) -> usize {
        let number = self.variable("number", groups);
        // Scales with a scale of their own would hold so many registers that it is faster to wait.
        self.loads = (spec.parts.iter().all(|part| part.1 == spec.group_size)).then(Vec::new);
        let result = self.scale_and_bias(spec, parts, &number);
        let body = std::mem::take(&mut self.scope).text;
        let (words, rest) = match self.loads.take() {
            Some(loads) => {
                let with_word = |body: String, (load, i): (&String, _)| body.replace(load, &format!("words[{i}]"));
                let rest = loads.iter().zip(1..).fold(format!("{body}    return {result};"), with_word);
                ([vec!["number".to_owned()], loads].concat(), format!("    let number = words[0];\n{rest}"))
            }
            None => (
                ["x", "y"].map(|part| format!("bitcast<u32>({result}.{part})")).to_vec(),
                "    return bitcast<vec2f>(vec2(words[0], words[1]));".to_owned(),
            ),
        };
        let (count, words) = (words.len(), words.join(", "));
        self.functions += &format!(
            "fn {name}_group(number: u32) -> array<u32, {count}> {{\n{body}    return array({words});\n}}\n\
             fn {name}_scale_and_bias(words: array<u32, {count}>) -> vec2f {{\n{rest}\n}}\n"
        );
        count
    }
}
