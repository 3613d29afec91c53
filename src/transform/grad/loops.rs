//! The gradient of a loop: another that runs the other way, and computes each step again from its stacked carries.

use super::activity::{reached_in_loop, settle};
use super::tape::{Entry, Pass, Slot, Tape};
use crate::array::repeat::Repeat;
use crate::graph::{Callee, Function, Inputs, Loop, Node, Op, Trips, Type};
use crate::{Array, DType, INFER};
use std::ops::Range;

/// The most elements that a loop stacks in order to defer products.
const MAX_DEFERRED: usize = 1 << 26;

/// Terms `a.t() @ b` of the cotangents of a loop's captures, where `a` is a cotangent too. One product of the stacks of
/// `a` and `b` sums such a term over all the steps, much faster than a small product at each.
#[derive(Default)]
pub struct Deferred {
    captures: Range<Slot>,
    /// The elements that each step may still stack.
    room: usize,
    terms: Vec<(Slot, [Array; 2])>,
}

impl Deferred {
    /// Keeps the `factors` of a term of the cotangent of `slot` for after the loop, and says whether it could.
    pub fn try_defer(&mut self, slot: Slot, factors: [&Array; 2]) -> bool {
        let size = factors[0].size() + factors[1].size();
        let fits = self.captures.contains(&slot) && size <= self.room;
        if fits {
            self.room -= size;
            self.terms.push((slot, factors.map(Array::clone)));
        }
        fits
    }
}

impl Loop {
    /// The same loop, which also stacks the carries that each step finds.
    pub(super) fn with_history(&self) -> Self {
        let results = self.body.results.iter().copied().chain(1..=self.carries).collect();
        Self { body: Function::new(self.body.params, self.body.nodes.clone(), results), ..*self }
    }

    /// A loop that always takes `steps`, at each of which it runs the body of this one if its condition is still true.
    pub(super) fn as_counted(&self, steps: usize) -> Self {
        let params = &self.body.nodes[..self.body.params];
        // A function of `params` that is one operation on some of them.
        let around = |params: Vec<Node>, op: Op, inputs: Inputs| {
            let (count, mut nodes) = (params.len(), params);
            nodes.push(Node { op, inputs, ty: Type::TUPLE });
            nodes.extend(self.output_types().enumerate().map(|(part, ty)| Node {
                op: Op::Part(part),
                inputs: [count].into_iter().collect(),
                ty,
            }));
            Function::new(count, nodes, (count + 1..=count + self.carries).collect())
        };
        // The branch has a step of its own, so it takes that of the loop as its last capture.
        let (count, call) = (params.len(), Op::Call(self.body.clone().into(), Callee::Plain));
        let body = around([params, &params[..1]].concat(), call, [count].into_iter().chain(1..count).collect());
        let branch = Op::Loop(Self { body, trips: Trips::IF, ..*self }.into());
        let body = around(params.to_vec(), branch, (1..count).chain([0]).collect());
        Self { body, trips: Trips::Counted { steps, reverse: false }, ..*self }
    }

    /// The capture whose row for this step `node` reads, if it does, as a scan reads its inputs.
    fn row_source(&self, node: &Node, steps: usize) -> Option<usize> {
        let (Op::Gather(place), &[source, index]) = (&node.op, &node.inputs[..]) else { return None };
        let viewed =
            |&node: &usize| matches!(self.body.nodes[node].op, Op::View(_)).then(|| self.body.nodes[node].inputs[0]);
        let is_step = std::iter::successors(Some(index), viewed).last() == Some(0);
        let is_row = place.base.is_identity(place.stride) && place.stride * steps == self.body.nodes[source].ty.len;
        (is_step && is_row && (1 + self.carries..self.body.params).contains(&source)).then_some(source)
    }

    /// The body with each such row as a further parameter, and the capture that each comes from.
    ///
    /// Their cotangents can then be stacked, which a loop kernel can do.
    fn with_rows_as_params(&self, steps: usize) -> (Function, Vec<usize>) {
        let Function { params, nodes, results, .. } = &self.body;
        let source = |index: usize| self.row_source(&nodes[index], steps);
        let mut order = Vec::from_iter(0..nodes.len());
        order[*params..].sort_by_key(|&index| source(index).is_none());
        let mut moved = vec![0; nodes.len()];
        order.iter().enumerate().for_each(|(new, &old)| moved[old] = new);
        let renumbered = |old: &[usize]| Vec::from_iter(old.iter().map(|&old| moved[old]));
        let new = order.iter().map(|&index| match source(index) {
            Some(_) => Node::input(nodes[index].ty),
            None => Node { inputs: renumbered(&nodes[index].inputs).into(), ..nodes[index].clone() },
        });
        let sources = Vec::from_iter(order.iter().filter_map(|&index| source(index)));
        (Function::new(params + sources.len(), new.collect(), renumbered(results)), sources)
    }
}

impl Pass<'_> {
    /// The parameters of a body whose cotangents the way back carries, and the values that those start from.
    ///
    /// It carries the cotangent of each carry, and the sum so far for each capture. Those sums start from what the
    /// captures already have, so a loop inside another adds to the same one, in place.
    fn carried(
        &mut self,
        inputs: &[Slot],
        lasts: &[Option<Array>],
        wanted: impl Fn(usize) -> bool,
    ) -> (Vec<usize>, Vec<Array>) {
        let carried = Vec::from_iter((1..=inputs.len()).filter(|&param| wanted(param)));
        let start = |&param: &usize| match lasts.get(param - 1) {
            Some(Some(last)) => last.clone(),
            Some(None) => self.tape.device.zeros([self.tape.value(inputs[param - 1]).size()], DType::F32),
            None => self.take(inputs[param - 1]),
        };
        let starts = carried.iter().map(start).collect();
        (carried, starts)
    }

    /// Goes back through a branch, by another with the same condition.
    pub(super) fn branch(&mut self, repeated: &Loop, entry: &Entry, cotangents: &[Option<Array>]) {
        let (outer, inputs, carries) = (self.tape, &entry.inputs, repeated.carries);
        let (active, _) = settle(repeated, &outer.activity(inputs));
        let reached = reached_in_loop(&repeated.body, carries, &Vec::from_iter(cotangents.iter().map(Option::is_some)));
        let (carried, starts) = self.carried(inputs, cotangents, |param| active[param] && reached[param]);
        let inits = [vec![outer.value(inputs[0]).clone()], starts].concat();
        let repeat = Repeat::new(&outer.device, Trips::IF, inits).made_from(repeated);

        let mut tape = Tape::new(&outer.device);
        let arguments =
            [&repeat.step, &repeat.carries[0]].into_iter().chain(inputs[1..].iter().map(|&input| outer.value(input)));
        let params = Vec::from_iter(arguments.zip(active).map(|(array, active)| tape.input(array, active)));
        let results = tape.record(&repeated.body, &params);
        let mut pass = Pass::new(&tape);
        for (&param, cotangent) in carried.iter().zip(&repeat.carries[1..]) {
            pass.add(if param <= carries { results[param - 1] } else { param }, || cotangent.clone());
        }
        pass.run();
        // Lanes whose condition is false have zero cotangents, which add nothing. One condition can mask everything.
        let (condition, mut next) = (&repeat.carries[0], vec![repeat.carries[0].clone()]);
        for (&param, old) in carried.iter().zip(&repeat.carries[1..]) {
            next.push(if condition.size() == 1 { condition.select(pass.take(param), old) } else { pass.take(param) });
        }
        let (lasts, _) = repeat.finish(next, Vec::new());
        carried.iter().zip(&lasts[1..]).for_each(|(&param, last)| self.add(inputs[param - 1], || last.clone()));
    }

    #[track_caller]
    pub(super) fn repeat(&mut self, repeated: &Loop, entry: &Entry, cotangents: &[Option<Array>]) {
        let Trips::Counted { steps, reverse } = repeated.trips else {
            panic!(
                "grad: `while_loop` has no gradient: use `bounded_while_loop`, or put `stop_gradient` on what goes into it"
            )
        };
        let (outer, inputs, carries) = (self.tape, &entry.inputs, repeated.carries);
        let (body, sources) = repeated.with_rows_as_params(steps);
        let (active, _) = settle(repeated, &outer.activity(inputs));
        // A carry that the result does not depend on gets no cotangent, which saves the work of carrying zeros back.
        let reached = reached_in_loop(&body, carries, &Vec::from_iter(cotangents.iter().map(Option::is_some)));

        let (carried, starts) = self.carried(inputs, &cotangents[..carries], |param| active[param] && reached[param]);
        let trips = Trips::Counted { steps, reverse: !reverse };
        let repeat = Repeat::new(&outer.device, trips, starts.clone()).made_from(repeated);
        let row = |stack: &Array| stack.shaped(&[steps, stack.size() / steps]).take_trusted(&repeat.step, 0);

        let mut tape = Tape::new(&outer.device);
        let arguments = [repeat.step.clone()].into_iter().chain(entry.history.iter().map(row));
        let arguments = arguments.chain(inputs[carries..].iter().map(|&capture| outer.value(capture).clone()));
        let rows = sources.iter().map(|&source| (row(outer.value(inputs[source - 1])), active[source]));
        let params =
            Vec::from_iter(arguments.zip(active.clone()).chain(rows).map(|(array, active)| tape.input(&array, active)));
        let results = tape.record(&body, &params);
        // What the loop gave as an output is read back, where computing it again would take a kernel of its own. Not
        // so a reduction: the gradient of `max` looks for its exact bits among inputs that have been computed again.
        let is_read_back = |result: usize| result >= body.params && !matches!(body.nodes[result].op, Op::Reduce(_));
        if body.nodes[body.params..].iter().any(|node| node.op.pointwise_cost().is_none()) {
            let outputs = body.results.iter().zip(results.iter().zip(&entry.parts)).skip(carries);
            for (_, (&result, stack)) in outputs.filter(|output| is_read_back(*output.0)) {
                stack.iter().for_each(|&stack| tape.entries[result].value = row(outer.value(stack)));
            }
        }

        let mut pass = Pass::new(&tape);
        // The last product reads the stacks whole.
        let room = MAX_DEFERRED.min(outer.device.target().caps.max_binding_bytes as usize / 4);
        pass.deferred = Deferred { captures: 1 + carries..1 + inputs.len(), room: room / steps, terms: Vec::new() };
        for (&param, cotangent) in carried.iter().zip(&repeat.carries) {
            pass.add(if param <= carries { results[param - 1] } else { param }, || cotangent.clone());
        }
        for (&result, stack) in results.iter().zip(cotangents).skip(carries) {
            stack.iter().for_each(|stack| pass.add(result, || row(stack)));
        }
        pass.run();
        let next = Vec::from_iter(carried.iter().map(|&param| pass.take(param)));
        let is_changed = Vec::from_iter(next.iter().zip(&repeat.carries).map(|(next, carry)| next.id() != carry.id()));

        // Each value is stacked once, and not at all if it is a row of a stack already.
        let mut rows = Vec::from_iter((1..=carries).map(|param| tape.value(param).clone()));
        let mut place = |row: Array| {
            rows.iter().position(|known| known.id() == row.id()).unwrap_or_else(|| {
                rows.push(row);
                rows.len() - 1
            })
        };
        let stacked =
            sources.into_iter().zip(1 + inputs.len()..).filter(|&(source, row)| active[source] && reached[row]);
        let stacked = Vec::from_iter(stacked.map(|(source, param)| (source, place(pass.take(param)))));
        let deferred = pass.deferred.terms.into_iter();
        let deferred = Vec::from_iter(deferred.map(|(param, factors)| (param, factors.map(|x| (x.dim(-1), place(x))))));

        let (lasts, stacks) = repeat.finish(next, rows.split_off(carries));
        let stacks = [&entry.history[..], &stacks].concat();
        for (number, param) in carried.into_iter().enumerate() {
            self.add(inputs[param - 1], || if is_changed[number] { &lasts[number] } else { &starts[number] }.clone());
        }
        stacked.into_iter().for_each(|(param, place)| self.add(inputs[param - 1], || stacks[place].clone()));
        for (param, factors) in deferred {
            let [a, b] = factors.map(|(width, place)| stacks[place].reshape([INFER, width]));
            self.add(inputs[param - 1], || a.t().cotangent_matmul(&b));
        }
    }
}
