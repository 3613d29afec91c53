//! Elementwise work, gathers and updates.

use super::builder::Launch;
use super::index::span;
use super::{Builder, Built, KernelGenerator};
use crate::graph::Op;
use crate::ir::{Builtin, Expr, Statement, Type};
use crate::program::Group;
use std::ops::Range;

/// A unit is four elements, so that no word is shared between dispatches.
const UNIT: usize = 4;

pub struct Map<'a> {
    pub group: &'a Group,
}

impl KernelGenerator for Map<'_> {
    fn units(&self) -> usize {
        self.group.len.div_ceil(UNIT)
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let (group, threads, elements) = (self.group, b.profile.map_threads, span(&units, 1, UNIT, self.group.len));
        let updates = |output: &usize| matches!(b.program.nodes[*output].op, Op::Update(_));
        let name = if group.outputs.iter().any(updates) { "update" } else { "map" };
        let own_words = group.outputs.iter().any(|output| !updates(output) && b.shares_words(*output));
        b.function("store".into(), std::slice::from_ref(&elements), &[], |b, at, _| {
            b.store_outputs(group, &at[0], own_words);
            None
        });
        let store = |at: Expr| Statement::Call(Expr::call("store", [at], Type::U32));

        // A thread's items are a workgroup's width apart, so that neighbours touch neighbouring words. They are
        // consecutive where it must own all the narrow elements of a word.
        let instructions = b.instructions();
        let takes_several = group.len >= b.profile.map_many_elements && instructions <= b.profile.unroll_max_cost;
        let items = if own_words || takes_several { UNIT } else { 1 };
        let (spacing, thread_spacing) = if own_words { (1, items) } else { (threads, 1) };
        let (first, end) = (b.runtime_u32(elements.start), b.runtime_u32(elements.end));
        let cost = b.entry_point(threads, |Builder { code, .. }| {
            let [workgroup, thread] = [Builtin::Workgroup, Builtin::Thread].map(Expr::builtin);
            let own = code.snapshot("own", first + workgroup * (threads * items) + thread * thread_spacing);
            code.when((&own + (items - 1) * spacing).less(&end), |code| {
                (0..items).for_each(|item| code.push(store(&own + item * spacing)));
                code.push(Statement::Return(None));
            });
            if items > 1 {
                let at = code.variable("at", own);
                code.repeat_while(at.less(end), items, |code| {
                    code.push(store(at.clone()));
                    code.assign(&at, &at + spacing);
                });
            }
        });
        b.finish(Launch {
            label: format!("{name} {}", group.len),
            workgroups: elements.len().div_ceil(threads * items),
            work: elements.len() as u64 * instructions,
            iterations: cost.iterations,
        })
    }
}
