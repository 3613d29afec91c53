//! Quantizing on the GPU.

use super::builder::Launch;
use super::index::flatten;
use super::{Builder, KernelGenerator};
use crate::graph::Op;
use crate::ir::Type;
use crate::program::{Group, Value};
use crate::quant::{Format, Rule, Stored};
use crate::wgsl::Module;
use std::ops::Range;

const THREADS: usize = 64;

/// A unit is one of the `groups` of values that share a scale.
pub struct Quantize<'a> {
    pub group: &'a Group,
    pub format: Format,
    pub input: Value,
    pub groups: usize,
}

impl KernelGenerator for Quantize<'_> {
    fn units(&self) -> usize {
        self.groups
    }

    fn write(&self, b: &mut Builder, units: Range<usize>) -> Launch {
        let (spec, program) = (self.format.spec(), b.program);
        let rules = [("IS_AFFINE", Rule::Affine), ("IS_EXPONENT", Rule::Exponent), ("IS_SYMMETRIC", Rule::Symmetric)];
        let module = Module::new("quantize")
            .numbers([("THREADS", THREADS), ("BITS", spec.bits), ("GROUP_SIZE", spec.group_size)])
            .flags(rules.map(|(name, rule)| (name, spec.rule == Some(rule))))
            .sizes([("first", b.runtime_u32(units.start)), ("end", b.runtime_u32(units.end))]);
        b.loader(module.function("load"), self.input, &[units.clone(), 0..spec.group_size], &[spec.group_size]);
        let words = spec.group_size * spec.bits / 32;
        for part in 0..=spec.parts.len() {
            let output = self.group.outputs.iter().find(|&&output| program.nodes[output].op == Op::Part(part));
            let ty = if part == 0 || spec.parts[part - 1].0 == Stored::U8 { Type::U32 } else { Type::F32 };
            let axes = &[units.clone(), 0..words][..if part == 0 { 2 } else { 1 }];
            b.function(module.function(&format!("store_part{part}")), axes, &[ty], |b, at, x| {
                output.into_iter().for_each(|&output| b.write(output, &flatten(at, &[words]), &x[0]));
                None
            });
        }
        b.include(module, &["quantize"]);
        Launch {
            label: format!("quantize {}", self.format),
            workgroups: units.len().div_ceil(THREADS),
            work: (units.len() * spec.group_size) as u64 * (60 + 2 * b.instructions()),
            iterations: 3 * spec.group_size as u64,
        }
    }
}
