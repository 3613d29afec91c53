//! The carries of a loop kernel, as variables of its threads.

use crate::graph::{self, Op};
use crate::ir::routines::Exchange;
use crate::ir::{Builtin, Expr, Statement, Type, passes};
use crate::kernels::Builder;
use crate::kernels::index::Index;
use crate::program::{Body, Division, Node, Role, Value};
use rustc_hash::FxHashMap;
use std::ops::Range;

/// Bounds on a body, for the shader compiler's time and for our stack.
const MAX_STATEMENTS: usize = 6000;
const MAX_DEPTH: usize = 200;

/// What the builder knows inside a loop kernel.
pub struct Lanes {
    /// Values of this region and later ones are computed in the kernel. Earlier ones are loaded.
    pub region: usize,
    pub division: Division,
    pub steps: FxHashMap<Value, Index>,
    lane: Index,
    pub(super) lane_number: Expr,
    /// Whether this is the first of its lane's threads, which is the one that stores.
    pub(super) is_first_thread: Expr,
    pub(super) coupling: Option<Coupling>,
    /// The variables that hold each carry.
    variables: FxHashMap<Value, Vec<Expr>>,
    /// Whether this only finds out what a step costs, and how deep it is in the body.
    is_trial: bool,
    depth: usize,
    pub(super) obstacle: Option<String>,
}

/// What the builder knows of a workgroup of coupled lanes.
pub struct Coupling {
    first_lane: Index,
    /// This lane's place among them.
    member: Expr,
    /// Where each carry starts in workgroup memory.
    carries: FxHashMap<Value, usize>,
    /// How the threads of a lane combine their parts of a sum, and where in workgroup memory.
    pub exchange: Exchange,
    pub totals: usize,
    /// Whether they are now in different parts of a sum.
    pub are_apart: bool,
}

/// The steps that a loop takes: `count` from `first`, which is at most `most`, and all are within `steps`.
pub struct Trips {
    pub first: Expr,
    pub count: Expr,
    pub most: usize,
    pub steps: Range<usize>,
}

impl Builder<'_> {
    /// Makes the thread part of that `unit`, which is one of `units`.
    pub(super) fn enter_lanes(
        &mut self,
        body: &Body,
        division: Division,
        unit: Expr,
        units: Range<usize>,
        is_trial: bool,
    ) {
        let Division { coupled, threads_per_lane, .. } = division;
        let first_lane = &self.variable(&unit, units) * coupled as i64;
        let coupling = (coupled > 1).then(|| {
            let (thread, threads) = (Expr::builtin(Builtin::Thread), coupled * threads_per_lane);
            let (member, part) =
                (self.code.snapshot("member", &thread % coupled), self.code.snapshot("part", &thread / coupled));
            let exchange =
                Exchange { threads, members: threads_per_lane, spacing: coupled, thread, member: part, lanes: None };
            let totals = self.code.reserve_words(exchange.words(Type::U32));
            Coupling {
                first_lane: first_lane.clone(),
                member,
                carries: FxHashMap::default(),
                exchange,
                totals,
                are_apart: false,
            }
        });
        let (lane, lane_number, is_first_thread) = match &coupling {
            Some(Coupling { member, exchange, .. }) => {
                (self.variable(member, 0..coupled) + &first_lane, unit * coupled + member, exchange.member.equals(0))
            }
            None => (first_lane, unit, Expr::literal(1, Type::BOOL)),
        };
        let (region, (steps, variables, depth, obstacle)) = (body.region, Default::default());
        let lanes = Lanes {
            region,
            division,
            steps,
            lane,
            lane_number,
            is_first_thread,
            coupling,
            variables,
            is_trial,
            depth,
            obstacle,
        };
        self.lanes = Some(lanes);
    }

    pub(super) fn state(&mut self) -> &mut Lanes {
        self.lanes.as_mut().expect("only loop kernels have lanes")
    }

    /// Notes why the body cannot be one kernel, and gives a stand-in for an element of `value`. What is generated after
    /// that is never used.
    pub(super) fn obstacle(&mut self, value: Value, reason: impl Into<String>) -> Expr {
        self.state().obstacle.get_or_insert(reason.into());
        Expr::literal(0, Type::of(self.program.ty(value).dtype))
    }

    /// Whether every thread holds the whole of `value`.
    pub(super) fn is_whole(&mut self, value: Value) -> bool {
        !self.program.ty(value).len.is_multiple_of(self.state().division.lanes)
    }

    /// The elements of `value` that a thread holds.
    pub(super) fn own_positions(&mut self, value: Value) -> Vec<Index> {
        let len = self.program.ty(value).len;
        let (width, first) = if self.is_whole(value) {
            (len, Index::default())
        } else {
            let width = len / self.state().division.lanes;
            (width, &self.state().lane * width as i64)
        };
        if width > Division::MAX_WIDTH {
            self.obstacle(value, "its carries and outputs do not divide into the same lanes");
            return Vec::new();
        }
        (0..width as i64).map(|element| first.clone() + element).collect()
    }

    fn own_elements(&mut self, value: Value) -> Vec<Expr> {
        self.own_positions(value).iter().map(|at| self.element(value, at)).collect()
    }

    /// Generates a loop that starts from `inits`, and gives the variables that then hold each carry.
    pub(super) fn run_loop(
        &mut self,
        body: &Body,
        inits: &[Value],
        Trips { first, count, most, steps }: Trips,
        mut store_row: impl FnMut(&mut Self, usize, &Index, &[Expr]),
    ) -> Vec<Vec<Expr>> {
        let mut carries = Vec::new();
        for (&carry, &init) in body.carries.iter().zip(inits) {
            let positions = self.own_positions(carry);
            let start = |at: Index| {
                let start = if init == carry { self.load(init, &at) } else { self.element(init, &at) };
                self.code.variable("carry", start)
            };
            carries.push(Vec::from_iter(positions.into_iter().map(start)));
        }
        let counter = self.code.local("trip", Type::U32);
        let one_step = self.block(|b| {
            let is_reversed = matches!(body.trips, graph::Trips::Counted { reverse: true, .. });
            let step =
                b.code.snapshot("step", first + if is_reversed { &count - 1 - &counter } else { counter.clone() });
            let step = b.variable(&step, steps);
            b.state().steps.insert(body.step, step.clone());
            for (&carry, variables) in body.carries.iter().zip(&carries) {
                // Copies, so that carries can be swapped.
                let current = variables.iter().map(|variable| b.code.snapshot("now", variable.clone())).collect();
                b.state().variables.insert(carry, current);
            }
            b.publish(&body.carries, &carries);
            let next = Vec::from_iter(body.next.iter().map(|&next| b.own_elements(next)));
            let rows = Vec::from_iter(body.rows.iter().map(|&row| b.own_elements(row)));
            rows.iter().enumerate().for_each(|(row, elements)| store_row(b, row, &step, elements));
            for (variable, element) in carries.iter().flatten().zip(next.into_iter().flatten()) {
                b.code.assign(variable, element);
            }
        });
        // Unrolling spreads the cost of counting trips.
        let cost = passes::cost(&one_step);
        let unroll = if cost.loops == 0 && cost.instructions <= self.profile.unroll_max_cost { 4 } else { 1 };
        self.code.push(Statement::For { counter, count, most_trips: most as u64, unroll, body: one_step });
        carries
    }

    /// Shows coupled lanes each other's element of each of `carries` that has one for each, and is in these
    /// `variables`.
    fn publish(&mut self, carries: &[Value], variables: &[Vec<Expr>]) {
        let Some(Lanes { coupling: Some(coupling), division, is_first_thread, .. }) = &mut self.lanes else { return };
        // The others may still be reading those of the last step.
        self.code.push(Statement::Barrier);
        for (&carry, variables) in
            carries.iter().zip(variables).filter(|pair| self.program.ty(*pair.0).len == division.lanes)
        {
            let start = self.code.reserve_words(division.coupled * variables[0].ty().words());
            self.code.when(is_first_thread.clone(), |code| code.share(start, &coupling.member, &variables[0]));
            coupling.carries.insert(carry, start);
        }
        self.code.push(Statement::Barrier);
    }

    /// Element `at` of `value`, in a loop kernel.
    pub(in crate::kernels) fn element_in_lane(&mut self, value: Value, at: &Index) -> Expr {
        let (program, statements, lanes) = (self.program, self.code.locals(), self.state());
        if lanes.obstacle.is_some() || lanes.is_trial && (lanes.depth > MAX_DEPTH || statements > MAX_STATEMENTS) {
            return self.obstacle(value, "its body is too large");
        }
        lanes.depth += 1;
        let longest = if lanes.coupling.is_some() { Division::MAX_COUPLED } else { Division::MAX_WIDTH };
        let Node { op, inputs, role, region, .. } = &program.nodes[value];
        let name = match op {
            _ if *region < lanes.region => self.compute(value, at),
            Op::Input if *role == Role::Carry => self.carried(value, at),
            Op::Reduce(reduce) if reduce.rows.len <= longest => self.reduced(inputs[0], reduce, at),
            Op::Reduce(reduce) => self
                .obstacle(value, format!("it reduces {} elements, more than {}", reduce.rows.len, Division::MAX_WIDTH)),
            Op::Matmul(matmul) if matmul.masked || matmul.routing.is_some() => {
                self.obstacle(value, "it has a sparse or routed product")
            }
            Op::Matmul(matmul) if matmul.k <= longest => self.multiplied(value, matmul, at),
            Op::Matmul(_) => self.obstacle(value, "it has a large matrix product"),
            &Op::Part(part) if program.bodies.contains_key(&inputs[0]) => self.inner_loop(value, inputs[0], part, at),
            op if *op == Op::Input || op.pointwise_cost().is_some() => self.compute(value, at),
            Op::Update(_) | Op::Scatter(_) => self.obstacle(value, "it updates part of an array"),
            Op::PrefixSum(_) => self.obstacle(value, "it has a `cumsum`"),
            Op::Sort(_) | Op::GroupRows(_) => self.obstacle(value, "it sorts"),
            Op::Attention(_) => self.obstacle(value, "it has attention"),
            _ => self.obstacle(value, "it has an operation that needs a kernel of its own"),
        };
        self.state().depth -= 1;
        name
    }

    /// Element `at` of a carry, from the thread's own variables or from those that coupled lanes have published.
    fn carried(&mut self, carry: Value, at: &Index) -> Expr {
        let own = self.own_positions(carry).iter().position(|own| own == at);
        let own = own.and_then(|own| self.state().variables[&carry].get(own).cloned());
        own.or_else(|| self.published(carry, at))
            .unwrap_or_else(|| self.obstacle(carry, "elements of its carry depend on distant ones"))
    }

    fn published(&mut self, carry: Value, at: &Index) -> Option<Expr> {
        let Lanes { coupling, division, .. } = self.state();
        let (coupling, coupled) = (coupling.as_ref()?, division.coupled);
        let (start, member) = (*coupling.carries.get(&carry)?, &coupling.first_lane * -1 + at);
        let (low, high) = self.bounds(&member);
        (low >= 0 && high < coupled as i64).then(|| {
            let member = self.computed(&member);
            self.code.shared(start, &member, Type::of(self.program.ty(carry).dtype))
        })
    }

    /// Runs the loop `node`, once in a block, and gives element `at` of its `part`, the `output`.
    fn inner_loop(&mut self, output: Value, node: Value, part: usize, at: &Index) -> Expr {
        let body = &self.program.bodies[&node];
        let graph::Trips::Counted { steps, .. } = body.trips else {
            return self.obstacle(output, "it has a while_loop inside");
        };
        if !body.rows.is_empty() {
            return self.obstacle(output, "a loop inside it stacks its outputs");
        }
        let has_run = (node, Index::default());
        if !self.elements.iter().any(|known| known.contains_key(&has_run)) {
            let trips = Trips { first: 0.into(), count: self.runtime_u32(steps), most: steps, steps: 0..steps };
            let carries = self.run_loop(body, &body.inits, trips, |_, _, _, _| {});
            self.state().variables.extend(body.outputs.iter().copied().zip(carries));
            self.elements.last_mut().expect("a block is open").insert(has_run, 0.into());
        }
        self.carried(body.outputs[part], at)
    }
}
