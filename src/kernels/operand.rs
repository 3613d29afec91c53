//! The operands of products, as `shaders/decode.wgsl` reads them.

use super::bindings::Mode;
use super::builder::span;
use super::{Builder, Program, Value};
use crate::quant::Format;
use minijinja::context;
use std::ops::Range;

/// A matrix whose rows are `len` long: one array of floats, or the parts of a quantized one.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub parts: &'a [Value],
    pub format: Option<Format>,
    pub len: usize,
}

impl Operand<'_> {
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
        let (program, Operand { parts, format, len }) = (self.program, operand);
        let bits = operand.bits(program);
        let common = context! {
            bits,
            quads => chunk / 4,
            dtype => operand.name(program),
            chunks => self.size(len.div_ceil(chunk)),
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
        if let Some(spec) = &spec {
            let groups = [span(rows, 1, len / spec.group_size, usize::MAX)];
            self.function(&format!("{name}_group"), &groups, ") -> vec2f", |b, group| {
                let scale_and_bias = b.scale_and_bias(spec, parts, &group[0]);
                b.statement(&format!("return {scale_and_bias};"));
            });
        }
        let width = 1 << (chunk * bits / 32).trailing_zeros().min(2);
        let byte = |row: usize| (start + row * len * bits / 8) as u64;
        context! {
            width,
            words => self.access(base, Mode::Read, 4 * width, byte(rows.start)..byte(rows.end)),
            start => self.number((start / (4 * width)) as i64),
            group_size => spec.as_ref().map(|spec| spec.group_size),
            float_codes => spec.is_some_and(|spec| spec.float_codes),
            ..common
        }
    }
}
