//! A whole loop as one kernel.
//!
//! The carries are cut into equal lanes, one for each thread, and each element of a lane is a variable. The body is
//! then generated element by element, with short reductions unrolled and inner loops kept as loops. If every element
//! that it asks of a carry is in the thread's own lane, the lanes are independent. A small carry that cannot be cut,
//! such as a random key, is computed whole by every thread. Lanes that need their neighbours may form `teams`.

use super::builder::{Launch, register};
use super::index::Index;
use super::teams::{MAX_TEAM, Team};
use super::{Body, Builder, Built, Context, Role, Splittable, Value, tuning};
use crate::graph::{Node, Op, Trips};
use crate::plan::{Caps, Param};
use minijinja::context;
use rustc_hash::FxHashMap;
use std::ops::Range;

/// The most elements of one carry or row in a lane, and the longest reduction.
const MAX_WIDTH: usize = 32;
/// Bounds on a body, for the shader compiler's time and for our stack.
const MAX_STATEMENTS: usize = 6000;
const MAX_DEPTH: usize = 200;
/// Instructions that one thread may run in a dispatch.
const MAX_SERIAL_WORK: u64 = 1 << 24;

/// What the builder knows inside a loop kernel.
pub struct Lanes {
    /// Values of this region and later ones are computed in the kernel. Earlier ones are loaded.
    pub region: usize,
    pub steps: FxHashMap<Value, Index>,
    pub team: Option<Team>,
    count: usize,
    lane: Index,
    /// The variables that hold each carry.
    variables: FxHashMap<Value, Vec<String>>,
    depth: usize,
    /// Iterations of inner loops in one step, as the adapter's cap counts them: see [`Builder::repeated`].
    iterations: u64,
    /// The loop statements that have been written.
    loops: u64,
    misfit: Option<String>,
}

/// Some steps of a loop, cut into one chunk for each dispatch.
pub struct Chunks {
    pub steps: Range<usize>,
    pub chunk_steps: usize,
    /// How many loops of the plan lie around the one that counts the chunks.
    pub depth: usize,
}

/// How the carries are shared among threads.
#[derive(Clone, Copy)]
pub struct Division {
    pub lanes: usize,
    /// The lanes in a team, or 1 if they are independent.
    team: usize,
}

impl Division {
    pub fn teams(self) -> usize {
        self.lanes / self.team
    }
}

/// A unit is one team.
pub struct LoopKernel<'a> {
    pub body: &'a Body,
    pub division: Division,
    pub chunks: Chunks,
}

/// The most lanes that `body` can run in and the most steps that one dispatch may take, or why there are none.
pub fn find_lanes(context: Context, body: &Body) -> Result<(Division, usize), String> {
    let Trips::Counted { steps, .. } = body.trips else { return Err("its condition is read at every step".into()) };
    let largest = body.carries.iter().chain(&body.rows).map(|&value| context.program.ty(value).len).max().unwrap_or(1);
    let mut reason = None;
    let divides = |part: &usize| largest.is_multiple_of(*part);
    let alone = (1..=MAX_WIDTH).filter(divides).map(|width| Division { lanes: largest / width, team: 1 });
    let in_teams = (MAX_WIDTH + 1..=MAX_TEAM).filter(divides).map(|team| Division { lanes: largest, team });
    for division in alone.chain(in_teams) {
        let (mut b, lanes) = (Builder::new(context, &[]), division.lanes);
        b.enter_lanes(body, division, 0..division.teams());
        b.run_loop(body, &body.inits, "0u", "1u", 0..steps, |_, _, _, _| {});
        let Lanes { iterations, misfit, team, .. } = b.lanes.take().expect("it was entered");
        let cost = b.cost * team.as_ref().map_or(1, |team| team.helpers as u64);
        if team.is_some_and(|team| 4 * team.words > context.caps.workgroup_bytes || !tuning::suits_teams(lanes, cost)) {
            continue;
        }
        let bindings = b.accesses.len() + usize::from(b.reports_status) + 2 * body.carries.len() + body.rows.len();
        let most_steps = (context.caps.max_iterations / (iterations + 1)).min(MAX_SERIAL_WORK / b.cost) as usize;
        match misfit {
            // The first width that was tried gives the plainest account, unless a later one got further.
            Some(misfit) => reason = reason.or(Some(misfit)),
            None if bindings > context.caps.max_bindings => {
                reason = Some("it uses more arrays than a kernel can bind".into())
            }
            None if most_steps == 0 => reason = Some("one step is too long for one thread".into()),
            None => return Ok((division, most_steps.min((Caps::MAX_WORK / 2 / lanes as u64 / cost) as usize).max(1))),
        }
    }
    Err(reason.expect("a width of 1 was tried"))
}

impl Splittable for LoopKernel<'_> {
    fn units(&self) -> usize {
        self.division.teams()
    }

    fn build(&self, mut b: Builder, units: Range<usize>) -> Built {
        let (body, chunks, Division { lanes, team }) = (self.body, &self.chunks, self.division);
        let (lasts, stacks) = body.outputs.split_at(body.carries.len());
        b.enter_lanes(body, self.division, units.clone());
        let store = |b: &mut Builder, like: Value, output: Value, start: Index, elements: &[String]| {
            let shared = b.is_shared(like);
            b.statement(if shared { "if lane == 0u && helper == 0u {" } else { "if helper == 0u {" });
            let outside = b.scope.expressions.clone();
            for (at, element) in b.own_positions(like).into_iter().zip(elements) {
                b.write(output, &(at + &start), element);
            }
            b.scope.expressions = outside;
            b.statement("}");
        };
        let carries =
            b.run_loop(body, &body.carries, "first_step", "steps", chunks.steps.clone(), |b, row, step, elements| {
                let start = step * b.program.ty(body.rows[row]).len as i64;
                store(b, body.rows[row], stacks[row], start, elements);
            });
        for (&last, elements) in lasts.iter().zip(carries) {
            store(&mut b, last, last, Index::default(), &elements);
        }

        assert_eq!(b.state().misfit, None, "a part of a loop kernel fits if the whole does");
        let helpers = b.state().team.as_ref().map_or(1, |team| team.helpers);
        let threads = if team > 1 { team * helpers } else { tuning::lane_threads(lanes) };
        let (own, steps) = (units.len() * team * helpers, chunks.chunk_steps.min(chunks.steps.len()) as u64);
        let variables = context! {
            threads,
            team,
            team_words => b.state().team.as_ref().map(|team| team.words),
            body => std::mem::take(&mut b.scope.text),
            first => b.size(units.start),
            end => b.size(units.end),
            first_step => b.size(chunks.steps.start),
            end_step => b.size(chunks.steps.end),
            chunk_steps => b.size(chunks.chunk_steps),
            chunk => b.param(Param::Counter(chunks.depth)),
        };
        let launch = Launch {
            label: format!("loop of {lanes} lanes"),
            workgroups: own.div_ceil(threads),
            work: own as u64 * steps * b.cost,
            iterations: steps * (b.state().iterations + 1),
        };
        b.finish("lanes.wgsl", variables, launch)
    }
}

impl Builder<'_> {
    fn enter_lanes(&mut self, body: &Body, Division { lanes: count, team }: Division, own: Range<usize>) {
        let (team, lane) = if team > 1 {
            let (team, lane) = self.join_team(team, own);
            (Some(team), lane)
        } else {
            (None, self.variable("lane", own))
        };
        let (steps, variables, depth, iterations, loops, misfit) = Default::default();
        self.lanes =
            Some(Lanes { region: body.region, steps, team, count, lane, variables, depth, iterations, loops, misfit });
    }

    pub(super) fn state(&mut self) -> &mut Lanes {
        self.lanes.as_mut().expect("only loop kernels have lanes")
    }

    /// Notes why the body cannot be one kernel. What is generated after that is never used.
    fn misfit(&mut self, reason: impl Into<String>) -> String {
        self.state().misfit.get_or_insert(reason.into());
        String::new()
    }

    /// Whether every thread holds the whole of `value`.
    fn is_shared(&mut self, value: Value) -> bool {
        !self.program.ty(value).len.is_multiple_of(self.state().count)
    }

    /// The elements of `value` that a thread holds.
    fn own_positions(&mut self, value: Value) -> Vec<Index> {
        let len = self.program.ty(value).len;
        let (width, first) = if self.is_shared(value) {
            (len, Index::default())
        } else {
            let width = len / self.state().count;
            (width, &self.state().lane * width as i64)
        };
        if width > MAX_WIDTH {
            self.misfit("its carries and outputs do not divide into the same lanes");
            return Vec::new();
        }
        (0..width as i64).map(|element| first.clone() + element).collect()
    }

    fn own_elements(&mut self, value: Value) -> Vec<String> {
        self.own_positions(value).iter().map(|at| self.element(value, at)).collect()
    }

    /// Generates `count` steps from `first`, and gives the variables that then hold each carry.
    fn run_loop(
        &mut self,
        body: &Body,
        inits: &[Value],
        first: &str,
        count: &str,
        steps: Range<usize>,
        mut store_row: impl FnMut(&mut Self, usize, &Index, &[String]),
    ) -> Vec<Vec<String>> {
        let mut carries = Vec::new();
        for (&carry, &init) in body.carries.iter().zip(inits) {
            let mut variables = Vec::new();
            for at in self.own_positions(carry) {
                let start = if init == carry { self.load(init, &at) } else { self.element(init, &at) };
                let variable = self.fresh("carry");
                self.statement(&format!("var {variable}: {} = {start};", register(self.program.ty(carry).dtype)));
                variables.push(variable);
            }
            carries.push(variables);
        }

        let (values, expressions) = (self.scope.values.clone(), self.scope.expressions.clone());
        let (trip, step) = (self.fresh("trip"), self.fresh("step"));
        let (before, cost, loops) = (std::mem::take(&mut self.scope.text), self.cost, self.state().loops);
        let reverse = matches!(body.trips, Trips::Counted { reverse: true, .. });
        let offset = if reverse { format!("{count} - 1u - {trip}") } else { trip.clone() };
        self.statement(&format!("let {step} = {first} + {offset};"));
        let step = self.variable(&step, steps);
        self.state().steps.insert(body.step, step.clone());
        for (&carry, variables) in body.carries.iter().zip(&carries) {
            // Copies, so that carries can be swapped.
            let current = variables.iter().map(|variable| self.name(variable.clone())).collect();
            self.state().variables.insert(carry, current);
        }
        let (program, lanes) = (self.program, self.state().count);
        let divided = body.carries.iter().zip(&carries).filter(|(carry, _)| program.ty(**carry).len == lanes);
        self.publish(&Vec::from_iter(divided.filter_map(|(&carry, variables)| Some((carry, variables.first()?)))));
        let next: Vec<_> = body.next.iter().map(|&next| self.own_elements(next)).collect();
        let rows: Vec<_> = body.rows.iter().map(|&row| self.own_elements(row)).collect();
        for (row, elements) in rows.iter().enumerate() {
            store_row(self, row, &step, elements);
        }
        for (variable, element) in carries.iter().flatten().zip(next.iter().flatten()) {
            self.statement(&format!("{variable} = {element};"));
        }
        let one = format!("{{\n{}    {trip}++;\n    }}", std::mem::replace(&mut self.scope.text, before));
        self.statement(&format!("var {trip} = 0u;"));
        // Only a body without loops is unrolled, which keeps the count of iterations simple.
        let unroll = if self.state().loops == loops { tuning::unrolled_steps(self.cost - cost) } else { 1 };
        if unroll > 1 {
            self.state().loops += 1;
            self.statement(&format!("while {count} - {trip} >= {unroll}u {{ {} }}", one.repeat(unroll)));
        }
        self.statement(&format!("while {trip} < {count} {one}"));
        (self.scope.values, self.scope.expressions) = (values, expressions);
        carries
    }

    /// Element `at` of `value`, if this is a loop kernel.
    pub(super) fn lane_element(&mut self, value: Value, at: &Index) -> Option<String> {
        let lanes = self.lanes.as_mut()?;
        if lanes.misfit.is_some() || lanes.depth > MAX_DEPTH || self.names > MAX_STATEMENTS {
            return Some(self.misfit("its body is too large"));
        }
        lanes.depth += 1;
        let longest = if lanes.team.is_some() { MAX_TEAM } else { MAX_WIDTH };
        let program = self.program;
        let Node { op, inputs, .. } = &program.nodes[value];
        let name = match op {
            _ if program.regions[value] < lanes.region => self.compute(value, at),
            Op::Input if program.roles[value] == Role::Carry => self.pick(value, at),
            Op::Reduce(reduce) if reduce.rows.len <= longest => self.reduced(inputs[0], reduce, at),
            Op::Reduce(reduce) => {
                self.misfit(format!("it reduces {} elements, more than {MAX_WIDTH}", reduce.rows.len))
            }
            &Op::Part(part) if program.bodies.contains_key(&inputs[0]) => self.inner_loop(inputs[0], part, at),
            op if *op == Op::Input || op.pointwise_cost().is_some() => self.compute(value, at),
            Op::Product(_) | Op::Matvec(_) | Op::Vecmat(_) => self.misfit("it has a large matrix product"),
            Op::Scatter(_) => self.misfit("it updates part of an array"),
            Op::RunningSums(_) => self.misfit("it has a `cumsum`"),
            Op::SortRuns(_) | Op::MergeRuns(_) => self.misfit("it sorts"),
            Op::Attention(_) | Op::MergeAttention(_) => self.misfit("it has attention"),
            _ => self.misfit("it has an operation that needs a kernel of its own"),
        };
        self.state().depth -= 1;
        Some(name)
    }

    /// The variable that holds element `at` of a carry.
    fn pick(&mut self, value: Value, at: &Index) -> String {
        let own = self.own_positions(value).iter().position(|own| own == at);
        let own = own.and_then(|own| self.state().variables[&value].get(own).cloned());
        match own.or_else(|| self.team_element(value, at)) {
            Some(variable) => variable,
            None => self.misfit("elements of its carry depend on distant ones"),
        }
    }

    /// Counts the cost and the iterations of a loop of `trips` that `generate` writes.
    ///
    /// An adapter that caps iterations also counts the pass that leaves a loop. It runs the body once more with no
    /// thread active, and so counts one for each loop inside too.
    pub(super) fn repeated<T>(&mut self, trips: usize, generate: impl FnOnce(&mut Self) -> T) -> T {
        let (cost, iterations, loops) = (self.cost, self.state().iterations, self.state().loops);
        let result = generate(self);
        self.cost = cost.saturating_add((self.cost - cost).saturating_mul(trips as u64)).min(1 << 40).max(cost);
        let lanes = self.state();
        let inside = (lanes.iterations - iterations + 1).saturating_mul(trips as u64);
        lanes.loops += 1;
        lanes.iterations = iterations.saturating_add(inside).saturating_add(lanes.loops - loops).min(1 << 40);
        result
    }

    /// Runs the loop `node`, once in a scope, and gives element `at` of one of its last carries.
    fn inner_loop(&mut self, node: Value, part: usize, at: &Index) -> String {
        let body = &self.program.bodies[&node];
        let Trips::Counted { steps, .. } = body.trips else { return self.misfit("it has a while_loop inside") };
        if !body.rows.is_empty() {
            return self.misfit("a loop inside it stacks its outputs");
        }
        let done = (node, Index::default());
        if !self.scope.values.contains_key(&done) {
            let count = self.size(steps);
            let carries =
                self.repeated(steps, |b| b.run_loop(body, &body.inits, "0u", &count, 0..steps, |_, _, _, _| {}));
            self.state().variables.extend(body.outputs.iter().copied().zip(carries));
            self.scope.values.insert(done, String::new());
        }
        self.pick(body.outputs[part], at)
    }
}
