//! Decides, for one cut of a loop and one number of threads, which values are kept and where.
//!
//! Values are visited from last to first, so all reads of one are known when it is reached. It is computed where it is
//! read if that repeats no work, and otherwise gets a stage. A stage keeps its elements in registers if each thread
//! reads only its own, and otherwise in the item's memory.

use super::estimate::{Effort, typical_trips};
use super::items::Cut;
use super::memory::Lifetimes;
use super::methods::{self, longest_segment};
use crate::graph::{Matmul, Op, Prefix, Running, Scatter};
use crate::plan::Target;
use crate::program::{Body, Mapping, Method, Node, Program, Role, Stage, Value};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use std::hash::BuildHasher;

/// The longest chain of values without a stage, which bounds the generator's stack.
const MAX_DEPTH: usize = 48;
/// A thread that works alone picks among up to this many registers, where the position is not a constant.
const MAX_PICKED: usize = 8;
/// A value that would take much of the memory is computed up to this many times instead.
const MAX_REPEATS: u64 = 8;

/// One place at which a value is read.
#[derive(Clone, Copy)]
struct Read {
    /// The stage that reads it, and the loop body that that is in.
    position: Value,
    region: usize,
    path: Path,
    /// Whether the positions are known only when the kernel runs.
    is_dynamic: bool,
    /// How many elements a thread reads, and in how many places of the code.
    elements: u64,
    copies: u64,
    depth: usize,
    /// Whether it must not wait for the stage that reads it, or is the target of an update.
    is_early: bool,
    is_target: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Path {
    /// Each thread reads its own elements of a share of this length.
    Own(usize),
    Other(u64),
}

impl Read {
    fn elsewhere(self, user: Value, input: usize) -> Self {
        Self { path: Path::Other(FxBuildHasher.hash_one((self.path, user, input))), ..self }
    }

    /// This read, of `count` elements for each one, of which `copies` are written out.
    fn times(self, count: usize, copies: usize) -> Self {
        let (elements, is_dynamic) = (self.elements.saturating_mul(count as u64), self.is_dynamic || copies < count);
        Self { elements, copies: self.copies.saturating_mul(copies as u64), is_dynamic, ..self }
    }

    fn dynamic(self) -> Self {
        Self { is_dynamic: true, ..self }
    }
}

pub struct Stages<'a> {
    program: &'a Program,
    target: &'a Target,
    cut: &'a Cut<'a>,
    threads: usize,
    /// The most words of memory that an item can have.
    room: usize,
    /// The masks that are left out.
    unmasked: &'a FxHashSet<Value>,
    outermost: &'a Body,
    /// For each body, its loop's node, and how often it typically runs in one step of the outermost.
    regions: FxHashMap<usize, (Value, u64)>,
    reads: FxHashMap<Value, Vec<Read>>,
    pub stages: FxHashMap<Value, Stage>,
    pub lifetimes: Lifetimes,
    pub effort: Effort,
}

impl<'a> Stages<'a> {
    /// Plans the loop `node`, all of whose operations a kernel can do.
    pub fn new(
        program: &'a Program,
        target: &'a Target,
        (node, body): (Value, &'a Body),
        cut: &'a Cut,
        unmasked: &'a FxHashSet<Value>,
        threads: usize,
        room: usize,
    ) -> Self {
        let (regions, reads, stages, lifetimes, effort) = Default::default();
        let mut plan = Self {
            program,
            target,
            cut,
            threads,
            room,
            unmasked,
            outermost: body,
            regions,
            reads,
            stages,
            lifetimes,
            effort,
        };
        plan.regions.insert(body.region, (node, 1));
        plan.end_of_step(node, body, cut.rows.iter().map(|share| Some(share.len)).collect());
        for value in (body.step..node).rev() {
            plan.place(value);
        }
        plan
    }

    /// `value`, or what it selects if it is a mask that is left out.
    fn resolved(&self, mut value: Value) -> Value {
        while self.unmasked.contains(&value) {
            value = self.program.nodes[value].inputs[0];
        }
        value
    }

    /// The read of a stage at `position`, in which each thread takes its own elements of `len`.
    fn own(&self, position: Value, region: usize, len: usize) -> Read {
        let (elements, copies, is_dynamic) = match Mapping::new(len, self.threads) {
            Mapping::Replicated => (len, len, false),
            Mapping::Spread(rounds) => (rounds, rounds, true),
            Mapping::Looped(rounds) => (rounds, 1, true),
        };
        let (path, elements, copies) = (Path::Own(len), elements as u64, copies as u64);
        Read { position, region, path, is_dynamic, elements, copies, depth: 0, is_early: false, is_target: false }
    }

    fn add(&mut self, value: Value, read: Read) {
        let value = self.resolved(value);
        if value < self.outermost.step {
            return self.spend(&read, usize::from(!self.program.is_free(self.program.base(value))) * 2);
        }
        let reads = self.reads.entry(value).or_default();
        match reads
            .iter_mut()
            .rev()
            .take(8)
            .find(|old| (old.position, old.region, old.path) == (read.position, read.region, read.path))
        {
            Some(same) => (same.is_early, same.is_target) = (same.is_early | read.is_early, false),
            None => reads.push(read),
        }
    }

    /// Counts `cost` instructions for each element of `read`.
    fn spend(&mut self, read: &Read, cost: usize) {
        self.effort.instructions += read.elements as f64 * cost as f64 * self.regions[&read.region].1 as f64;
        self.effort.statements += read.copies as f64 * f64::from(cost > 0);
    }

    fn wait(&mut self, region: usize, barriers: u64) {
        self.effort.barriers += if self.threads > 1 { (barriers * self.regions[&region].1) as f64 } else { 0.0 };
    }

    /// Adds the reads with which a step of the loop `node` ends. An item stores that many elements of each of `rows`.
    fn end_of_step(&mut self, node: Value, body: &Body, rows: Vec<Option<usize>>) {
        self.effort.diverges |= body.condition().is_some_and(|condition| self.cut.share(condition).inner.is_some());
        let lens = Vec::from_iter(body.carries.iter().map(|&carry| Some(self.cut.share(carry).len)).chain(rows));
        for (&value, len) in body.next.iter().chain(&body.rows).zip(lens) {
            len.into_iter().for_each(|len| self.add(value, self.own(node, body.region, len)));
        }
        self.lifetimes.loops.push((
            node,
            body.carries.iter().zip(&body.next).map(|(&carry, &next)| (carry, self.resolved(next))).collect(),
        ));
    }

    fn inner_loop(&mut self, node: Value) {
        let (body, around) = (&self.program.bodies[&node], self.program.region(node));
        if !body.outputs.iter().any(|output| self.stages.contains_key(output)) {
            return;
        }
        self.regions
            .insert(body.region, (node, self.regions[&around].1.saturating_mul(typical_trips(body)).min(1 << 40)));
        let stacks = body.outputs[body.carries.len()..].iter().map(|stack| self.stages.get(stack));
        let rows = Vec::from_iter(stacks.map(|stack| stack.map(|stack| stack.share.len / body.steps())));
        self.end_of_step(node, body, rows);
        for (&init, &carry) in body.inits.iter().zip(&body.carries) {
            self.add(init, self.own(body.step, around, self.cut.share(carry).len));
        }
    }

    /// When `read` is over, seen from `region`: a value that an inner loop reads must last until that loop ends.
    fn end_of(&self, read: &Read, region: usize) -> Value {
        let (mut position, mut inside) = (read.position, read.region);
        while inside != region {
            position = self.regions[&inside].0;
            inside = self.program.region(position);
        }
        position
    }

    fn place(&mut self, value: Value) {
        let node = &self.program.nodes[value];
        let reads = self.reads.remove(&value).unwrap_or_default();
        if let Op::Loop(_) = node.op {
            return self.inner_loop(value);
        }
        if reads.is_empty() && !(node.role == Role::Carry && self.regions.contains_key(&node.region)) {
            return;
        }
        let share = self.cut.share(value);
        let (own, method) =
            (self.own(value, node.region, share.len), methods::choose(self.program, self.cut, value, self.threads));
        if self.is_computed_in_place(value, method, &own, &reads) {
            for read in reads {
                let is_free = self.program.is_free(value);
                let read = Read { depth: read.depth + 1, is_early: read.is_early && is_free, is_target: false, ..read };
                self.read_inputs(value, method, read);
            }
            return;
        }
        self.read_inputs(value, method, own);
        self.keep(value, Stage { share, memory: None, method }, &reads);
    }

    /// Whether `value` needs no stage, because each of its `reads` computes it.
    fn is_computed_in_place(&self, value: Value, method: Method, own: &Read, reads: &[Read]) -> bool {
        let (program, node) = (self.program, &self.program.nodes[value]);
        let is_row = matches!(node.op, Op::Gather(_))
            && program.base(node.inputs[0]) < self.outermost.step
            && program.nodes[program.base(node.inputs[1])].role == Role::Step;
        if program.is_free(value) {
            return true;
        }
        let is_here = |read: &Read| read.region == node.region && !read.is_early && read.depth < MAX_DEPTH;
        let elements = reads.iter().fold(0, |sum: u64, read| sum.saturating_add(read.elements));
        let is_large = self.cut.share(value).len > self.room / 8;
        let repeats_little = match is_large {
            true => reads.len() <= 4 && elements <= MAX_REPEATS * own.elements,
            false => reads.len() == 1 && elements <= own.elements,
        };
        is_row && is_large
            || matches!(method, Method::Elements | Method::Sums { members: 1 })
                && repeats_little
                && reads.iter().all(is_here)
    }

    /// Adds the reads that computing `value` for `read` makes.
    fn read_inputs(&mut self, value: Value, method: Method, read: Read) {
        let Node { op, inputs, region, .. } = &self.program.nodes[value];
        let at_stage = |plan: &Self, len: usize| Read { is_early: true, ..plan.own(value, *region, len) };
        match (method, op) {
            (Method::Carry { .. } | Method::Stack, _) => {}
            (Method::Sums { members }, _) => self.read_terms(value, members, read),
            (Method::SortedSums { members }, Op::Scatter(scatter)) => {
                let term = read.times(longest_segment(scatter).div_ceil(members), 1).elsewhere(value, 1).dynamic();
                self.spend(&term, 10);
                self.wait(*region, 2);
                self.add(inputs[0], read);
                self.add(inputs[1], term);
            }
            (Method::Prefix { members }, Op::Prefix(Prefix { kind, rows, .. })) => {
                let rows_read = self.own(value, *region, self.cut.share(value).len / rows.len * members);
                let passes = if members > 1 && matches!(kind, Running::Recurrence(_)) { 2 } else { 1 };
                let read = rows_read.times(passes * rows.len.div_ceil(members), 1).elsewhere(value, 0).dynamic();
                self.spend(&read, 12);
                self.wait(*region, if members > 1 { 8 } else { 0 });
                inputs.iter().for_each(|&input| self.add(input, read));
            }
            (Method::Update { values } | Method::Scatter { values }, _) => {
                let written = match op {
                    Op::Scatter(Scatter { place, axis, .. }) => {
                        let count = place.base.axes[*axis].0;
                        at_stage(self, values.len / count).times(count, 1).elsewhere(value, 1).dynamic()
                    }
                    _ => at_stage(self, values.len),
                };
                self.spend(&written, if matches!(op, Op::Update(_)) { 3 } else { 20 });
                self.add(inputs[0], Read { is_target: true, ..read });
                inputs[1..].iter().for_each(|&input| self.add(input, written));
            }
            _ => {
                self.spend(&read, if self.program.is_free(value) { 0 } else { op.pointwise_cost().unwrap_or(0) + 1 });
                for (number, &input) in inputs.iter().enumerate() {
                    self.add(
                        input,
                        match op {
                            Op::Gather(_) if number == 0 => read.elsewhere(value, number).dynamic(),
                            Op::Search(search) if number % 2 == 0 => {
                                let probes = 1 + search.len.ilog2() as usize;
                                read.elsewhere(value, number).times(probes, probes).dynamic()
                            }
                            // At constant positions, only the piece that is meant gets read.
                            Op::Concat(widths) if !read.is_dynamic => {
                                let share = |count: u64| {
                                    (count * widths[number] as u64).div_ceil(widths.iter().sum::<usize>() as u64)
                                };
                                Read {
                                    elements: share(read.elements),
                                    copies: share(read.copies),
                                    ..read.elsewhere(value, number)
                                }
                            }
                            Op::View(_) | Op::Concat(_) | Op::Dequantize(_) => read.elsewhere(value, number),
                            _ => read,
                        },
                    );
                }
            }
        }
    }

    /// Adds the reads of the sums that are `value`.
    fn read_terms(&mut self, value: Value, members: usize, read: Read) {
        let (Node { op, inputs, region, .. }, len) = (&self.program.nodes[value], self.cut.share(value).len);
        let (terms, factors) = match op {
            Op::Reduce(reduce) => (reduce.rows.len, &inputs[..]),
            Op::Matmul(matmul) => (matmul.k, &inputs[..]),
            Op::Scatter(Scatter { place, axis, .. }) => {
                self.add(inputs[0], read);
                (place.base.axes[*axis].0, &inputs[1..])
            }
            _ => unreachable!("{op:?} is no sum"),
        };
        let (each, unroll) = (terms.div_ceil(members), self.target.profile.loop_fold_unroll);
        let term = Read { is_dynamic: read.is_dynamic || members > 1, ..read }
            .times(each, if each > 2 * unroll { 2 * unroll } else { each });
        self.spend(&term, if matches!(op, Op::Scatter(_)) { 3 } else { 1 });
        if members > 1 {
            let is_exchanged = members == self.threads;
            self.wait(*region, if is_exchanged { (len * (2 + members.ilog2() as usize)) as u64 } else { 2 });
            self.spend(&read, if is_exchanged { 4 * members.ilog2() as usize } else { 3 * members });
        }
        // The terms of a lone sum are dealt to the threads just as the elements of a stage are.
        let is_own = len == 1
            && members == self.threads
            && matches!(op, Op::Reduce(_) | Op::Matmul(Matmul { format: None, .. }));
        for (number, &factor) in factors.iter().enumerate() {
            self.add(
                factor,
                if is_own { Read { path: Path::Own(terms), ..term } } else { term.elsewhere(value, number) },
            );
        }
    }

    /// Gives `value` its stage, and memory if its `reads` need that.
    fn keep(&mut self, value: Value, stage: Stage, reads: &[Read]) {
        let (node, len) = (&self.program.nodes[value], stage.share.len);
        let is_beyond_registers = |read: &&Read| match Mapping::new(len, self.threads) {
            Mapping::Replicated => read.is_dynamic && len > MAX_PICKED || read.is_target,
            Mapping::Spread(_) => read.path != Path::Own(len) || read.is_target,
            Mapping::Looped(_) => true,
        };
        let loads = Vec::from_iter(reads.iter().filter(is_beyond_registers).copied());
        let is_written_in_memory = matches!(
            stage.method,
            Method::Prefix { .. } | Method::Update { .. } | Method::Scatter { .. } | Method::Stack
        );
        if is_written_in_memory || !loads.is_empty() || matches!(Mapping::new(len, self.threads), Mapping::Looped(_)) {
            loads.iter().filter(|read| !read.is_target).for_each(|read| self.spend(read, 2));
            self.wait(node.region, 1);
            self.lifetimes.in_memory.insert(value);
        }
        let end = reads.iter().map(|read| self.end_of(read, node.region)).max().unwrap_or(value);
        let mut last = reads.iter().filter(|read| self.end_of(read, node.region) == end);
        if let (Some(read), None) = (last.next(), last.next())
            && read.is_target
            && read.region == node.region
            && self.stages[&read.position].share == stage.share
        {
            self.lifetimes.same_place.insert(read.position, value);
        }
        let mut span = value..=end;
        if node.role == Role::Carry || stage.method == Method::Stack {
            let whole = if node.role == Role::Carry { self.regions[&node.region].0 } else { node.inputs[0] };
            span = self.program.bodies[&whole].step..=end.max(whole);
        } else if let Op::Part(part) = node.op {
            self.lifetimes.same_place.insert(value, self.program.bodies[&node.inputs[0]].carries[part]);
        }
        self.lifetimes.spans.insert(value, span);
        self.stages.insert(value, stage);
    }
}
