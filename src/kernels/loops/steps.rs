//! The loops of a loop kernel: their carries, their conditions, and the order of a step.

use super::item::Element;
use crate::graph::{Op, Trips};
use crate::ir::{Block, Expr, Statement, Type, passes};
use crate::kernels::Builder;
use crate::kernels::index::Index;
use crate::program::{Body, Mapping, Method, Share, Value};
use std::ops::Range;

/// The steps that a counted loop takes: `count` from `first`, which is at most `most`, and all are within `steps`.
pub struct Steps {
    pub first: Expr,
    pub count: Expr,
    pub most: usize,
    pub steps: Range<usize>,
}

/// The variables that hold a thread's elements of a carry, with their positions. A carry in memory has none.
type Variables = Vec<(Index, Expr)>;

impl Builder<'_> {
    /// Generates the loop `node`, and says what one step costs. The outermost loads its carries from their buffers.
    pub(super) fn run_loop(&mut self, node: Value, Steps { first, count, most, steps }: Steps) -> passes::Cost {
        let body = &self.program.bodies[&node];
        let is_outermost = body.region == self.item().region;
        let init = |b: &mut Self, carry: usize, at: &Index| match is_outermost {
            true => b.load(body.carries[carry], at),
            false => b.element(body.inits[carry], at),
        };
        let carries = Vec::from_iter(
            body.carries
                .iter()
                .enumerate()
                .map(|(number, &carry)| self.start_carry(carry, &|b, at| init(b, number, at))),
        );
        let goes_on = body.condition().map(|condition| {
            let any = self.any(condition, &|b, at| init(b, 0, at));
            self.code.variable("goes_on", any)
        });
        self.settle();

        let counter =
            if goes_on.is_some() { self.code.variable("trip", 0.into()) } else { self.code.local("trip", Type::U32) };
        let one_step = self.block(|b| {
            let is_reversed = matches!(body.trips, Trips::Counted { reverse: true, .. });
            let step =
                b.code.snapshot("step", first + if is_reversed { &count - 1 - &counter } else { counter.clone() });
            let step = b.variable(&step, steps);
            b.step_of(node, &step, &carries, goes_on.as_ref().filter(|_| body.trips != Trips::IF));
        });
        let cost = passes::cost(&one_step);
        let statement = match goes_on {
            Some(condition) if body.trips == Trips::IF => {
                Statement::If { condition, then: one_step, otherwise: Block::new() }
            }
            Some(goes_on) => {
                let body_and_count =
                    one_step.into_iter().chain([Statement::Assign(counter.clone(), &counter + 1)]).collect();
                let condition = if body.trips.most().is_some() { goes_on & counter.less(count) } else { goes_on };
                Statement::While { condition, most_trips: most as u64, body: body_and_count }
            }
            None => {
                // Unrolling spreads the cost of counting trips.
                let unroll = if cost.loops == 0 && cost.instructions <= self.profile.unroll_max_cost { 4 } else { 1 };
                Statement::For { counter, count, most_trips: most as u64, unroll, body: one_step }
            }
        };
        self.code.push(statement);
        for ((&carry, &last), variables) in body.carries.iter().zip(&body.outputs).zip(carries) {
            self.item().registers.insert(if is_outermost { carry } else { last }, variables);
        }
        cost
    }

    fn start_carry(&mut self, carry: Value, init: &dyn Fn(&mut Self, &Index) -> Expr) -> Variables {
        self.keep(carry, &mut |b, element| init(b, &element.at));
        let first = self.item().registers.remove(&carry).filter(|_| self.schedule().stages[&carry].memory.is_none());
        first.into_iter().flatten().map(|(at, x)| (at, self.code.variable("carry", x))).collect()
    }

    fn step_of(&mut self, node: Value, step: &Index, carries: &[Variables], goes_on: Option<&Expr>) {
        let (program, stages) = (self.program, &self.schedule().stages);
        let body = &program.bodies[&node];
        self.item().steps.insert(body.step, step.clone());
        for (&carry, variables) in body.carries.iter().zip(carries) {
            // Copies, so that carries can be swapped.
            let now = variables
                .iter()
                .map(|(at, variable)| (at.clone(), self.code.snapshot("now", variable.clone())))
                .collect();
            self.item().registers.insert(carry, now);
        }
        for value in (body.step..node).filter(|&value| program.region(value) == body.region) {
            match &program.nodes[value].op {
                Op::Loop(_) => self.inner_loop(value),
                _ if stages.contains_key(&value) => self.run_stage(value),
                _ => {}
            }
        }
        (0..body.rows.len()).for_each(|row| self.stack_row(body, row, step));
        if let Some(goes_on) = goes_on {
            let any = self.any(body.carries[0], &|b, at| b.element(body.next[0], at));
            self.code.assign(goes_on, any);
        }
        self.advance(body, carries);
        self.settle();
    }

    fn inner_loop(&mut self, node: Value) {
        let (body, stages) = (&self.program.bodies[&node], &self.schedule().stages);
        if body.outputs.iter().any(|output| stages.contains_key(output)) {
            let steps = body.steps();
            let count = if body.trips.most().is_some_and(|most| most > 1) { self.runtime_u32(steps) } else { 1.into() };
            self.run_loop(node, Steps { first: 0.into(), count, most: steps, steps: 0..steps });
        }
    }

    /// Stores this step's row of a stack: in its buffer, or for an inner loop in the item's memory.
    fn stack_row(&mut self, body: &Body, number: usize, step: &Index) {
        let (row, stack) = (body.rows[number], body.outputs[body.carries.len() + number]);
        if body.region == self.item().region {
            let (share, start) = (self.schedule().rows[number], step * self.program.ty(row).len as i64);
            return self.store_share(row, share, stack, &start);
        }
        let Some(stage) = self.schedule().stages.get(&stack) else { return };
        let (start, share) =
            (stage.memory.expect("a stack is in memory"), Share { len: stage.share.len / body.steps(), ..stage.share });
        self.in_step(|b| {
            b.for_own(share, &mut |b, element| {
                let x = b.element(row, &element.at);
                let local = step * share.len as i64 + &element.local;
                b.store_local(start..start + stage.share.len, &Element { local, ..element }, &x);
            });
        });
    }

    /// Writes the item's `share` of `value` to the buffer of `output`, from `start` on.
    pub(super) fn store_share(&mut self, value: Value, share: Share, output: Value, start: &Index) {
        let is_first_item =
            (share.inner.is_none() && self.schedule().items > 1).then(|| self.item().is_first_item.clone());
        self.in_step(|b| {
            b.for_own(share, &mut |b, Element { at, is_writer, .. }| {
                let x = b.element(value, &at);
                let is_writer = is_writer.into_iter().chain(is_first_item.clone()).reduce(|a, b| a & b);
                b.provided(is_writer, |b| b.write(output, &(at + start), &x));
            });
        });
    }

    /// Gives the carries their next values. All of those are read before any carry is replaced.
    fn advance(&mut self, body: &Body, carries: &[Variables]) {
        let (stages, threads) = (&self.schedule().stages, self.schedule().threads);
        let is_there = |carry: Value, next: Value| {
            carry == next
                || stages[&carry].memory.is_some()
                    && stages.get(&next).is_some_and(|next| next.memory == stages[&carry].memory)
        };
        let changing =
            body.carries.iter().zip(&body.next).zip(carries).filter(|((carry, next), _)| !is_there(**carry, **next));
        let mut gathered = Vec::new();
        for ((&carry, &next), variables) in changing {
            let (stage, mut elements) = (stages[&carry], Vec::new());
            let is_looped = matches!(Mapping::new(stage.share.len, threads), Mapping::Looped(_));
            let staging = if let Method::Carry { staging } = stage.method { staging } else { None };
            if !is_looped || staging.is_some() {
                self.in_step(|b| {
                    b.for_own(stage.share, &mut |b, element| {
                        let x = b.element(next, &element.at);
                        match staging {
                            Some(start) => b.store_local(start..start + stage.share.len, &element, &x),
                            None => elements.push(x),
                        }
                    });
                });
            }
            gathered.push((carry, next, variables, staging, elements));
        }
        for (carry, next, variables, staging, elements) in gathered {
            let (stage, ty, mut elements) =
                (stages[&carry], Type::of(self.program.ty(carry).dtype), elements.into_iter());
            if stage.memory.is_none() {
                variables.iter().zip(elements).for_each(|((_, variable), x)| self.code.assign(variable, x));
                continue;
            }
            self.keep(carry, &mut |b, element| match staging {
                Some(start) => b.load_local(start..start + stage.share.len, &element.local, ty),
                None => elements.next().unwrap_or_else(|| b.element(next, &element.at)),
            });
        }
    }
}
