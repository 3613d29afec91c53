//! Decides which values get a buffer, and which kernel computes each of the others.
//!
//! Values are visited from last to first, so all uses of one are known when it is reached. It is then, in order of
//! preference: computed where it is used; computed by its first user and stored for the rest; or the start of a
//! new job.

use super::merge::merge_products;
use super::prologue;
use crate::graph::{Layout, Node, Op};
use crate::kernels::{Context, Core, Job, Program, Role, Value, matvec_few, tuning, vecmat};
use crate::plan::Caps;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use std::collections::BTreeSet;
use std::hash::BuildHasher;

/// Bounds on one kernel, for the shader compiler's time and for our stack.
const MAX_COST: usize = 2048;
const MAX_NODES: usize = 128;
const MAX_STACKED_VIEWS: usize = 16;
/// Reductions in one kernel. Each adds a loop over the row, which counts toward the adapter's cap.
const MAX_STAGES: usize = 16;
/// A value is computed in at most this many places.
const MAX_USES: usize = 4;
/// Values this small, such as random keys, may be computed by several kernels.
const TINY: usize = 16;

/// What a region does, in order.
pub enum Item {
    Job(Job),
    Loop(Value),
    /// A user's shader.
    Custom(Value),
    /// Memory that later jobs fill in.
    Blank(Value),
}

/// Which elements of a value a job reads, given the element that it is working on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Path {
    Same,
    /// The one for the element's row, in rows of this length.
    Row(usize),
    /// Another of the same row, in rows of this length.
    Near(usize, u64),
    Other(u64),
}

#[derive(Clone, Copy)]
struct Use {
    /// None if the user can only read memory, or a view of it.
    job: Option<usize>,
    /// When it happens.
    position: Value,
    path: Path,
    reads: u64,
    /// The views that it has passed through since the last operation.
    views: usize,
}

impl Use {
    fn direct(position: Value) -> Self {
        Self { job: None, position, path: Path::Other(0), reads: 0, views: 0 }
    }

    fn elsewhere(self, user: Value, input: usize) -> Self {
        Self { path: Path::Other(FxBuildHasher.hash_one((self.path, user, input))), ..self }
    }

    fn through(self, view: Value, layout: &Layout, base_len: usize) -> Self {
        let stays_within =
            |len: usize| self.path == Path::Same || matches!(self.path, Path::Near(run, _) if len.is_multiple_of(run));
        let path = match (self.path, layout.offset, &layout.axes[..]) {
            (_, 0, &[(len, 0)]) if base_len == 1 && stays_within(len) => Path::Row(len),
            (_, 0, &[(rows, 1), (len, 0)]) if base_len == rows && stays_within(len) => Path::Row(len),
            (Path::Same, ..) if layout.len() == base_len && layout.shuffled_run() > 0 => {
                Path::Near(layout.shuffled_run(), view as u64)
            }
            _ => self.elsewhere(view, 0).path,
        };
        Self { path, views: self.views + 1, ..self }
    }
}

/// A job that is still growing.
pub struct Open {
    pub job: Job,
    pub position: Value,
    /// What it would bind if it grew no further.
    pub reads: FxHashSet<Value>,
    pub cost: usize,
    nodes: usize,
}

struct Fuser<'a> {
    program: &'a mut Program,
    caps: &'a Caps,
    jobs: Vec<Open>,
    others: Vec<(Value, Item)>,
    uses: Vec<Vec<Use>>,
    /// Where a value is first needed in a buffer.
    needed_at: Vec<Option<Value>>,
    /// Where a value is updated in place.
    updated_at: FxHashMap<Value, Value>,
    parts: FxHashMap<Value, Vec<Value>>,
    loop_kernels: FxHashSet<usize>,
}

/// Marks what `program` stores, and gives the items of each region.
pub fn fuse(program: &mut Program, caps: &Caps) -> FxHashMap<usize, Vec<Item>> {
    let count = program.nodes.len();
    let (jobs, others, updated_at, parts, loop_kernels) = Default::default();
    let (uses, needed_at) = (vec![Vec::new(); count], vec![None; count]);
    let mut fuser = Fuser { program, caps, jobs, others, uses, needed_at, updated_at, parts, loop_kernels };
    for result in fuser.program.results.clone() {
        fuser.need(result, count);
    }
    let mut first_use = vec![count; count];
    for value in (0..count).rev() {
        let uses = std::mem::take(&mut fuser.uses[value]);
        if !uses.is_empty() || fuser.needed_at[value].is_some() {
            first_use[value] =
                uses.iter().map(|used| used.position).chain(fuser.needed_at[value]).fold(count, Value::min);
            fuser.place(value, uses);
        }
    }

    let mut items = fuser.others;
    let jobs = if caps.fuse { merge_products(fuser.program, caps, fuser.jobs, &first_use) } else { fuser.jobs };
    let others = BTreeSet::from_iter(items.iter().map(|item| item.0));
    let mut jobs = jobs.into_iter().peekable();
    while let Some(mut open) = jobs.next() {
        let comes_just_before = |earlier: &Open| {
            program.regions[earlier.position] == program.regions[open.position]
                && others.range(earlier.position..open.position).next().is_none()
        };
        if let Some(norm) = jobs.next_if(|norm| comes_just_before(norm) && prologue::fits(program, caps, norm, &open)) {
            prologue::join(program, norm, &mut open);
        }
        items.push((open.position, Item::Job(open.job)));
    }
    items.sort_by_key(|item| item.0);
    let mut regions: FxHashMap<usize, Vec<Item>> = FxHashMap::default();
    for (position, item) in items {
        regions.entry(program.regions[position]).or_default().push(item);
    }
    regions
}

impl Fuser<'_> {
    fn need(&mut self, value: Value, position: Value) {
        self.needed_at[value] = Some(self.needed_at[value].map_or(position, |known| known.min(position)));
    }

    fn add_use(&mut self, value: Value, new: Use) {
        // Uses by one job arrive together, so only the latest can be the same.
        let same = |old: &Use| (old.job, old.position, old.path) == (new.job, new.position, new.path);
        if !self.uses[value].iter().rev().take(2 * MAX_USES).any(same) {
            self.uses[value].push(new);
        }
    }

    fn place(&mut self, value: Value, mut uses: Vec<Use>) {
        let (node, region) = (self.program.nodes[value].clone(), self.program.regions[value]);
        let in_loop_kernel = self.loop_kernels.contains(&region);
        if matches!(node.op, Op::Loop(_)) {
            return self.place_loop(value, in_loop_kernel);
        }
        if in_loop_kernel {
            return node.inputs.iter().for_each(|&input| self.add_use(input, Use::direct(value)));
        }
        if matches!(node.op, Op::Custom(_)) {
            node.inputs.iter().for_each(|&input| self.need(input, value));
            return self.others.push((value, Item::Custom(value)));
        }
        if self.program.is_free(value) {
            let stacked = uses.iter().any(|used| used.views >= MAX_STACKED_VIEWS);
            if !stacked && !self.is_overwritten_before(value, &uses) {
                return self.inline(value, &uses);
            }
        } else if matches!(node.op, Op::Input | Op::Empty | Op::Part(_)) {
            self.program.stored[value] = true;
            if let Op::Part(_) = node.op {
                self.need(node.inputs[0], value);
                self.parts.entry(node.inputs[0]).or_default().push(value);
            } else if self.program.roles[value] == Role::Computed {
                self.others.push((value, Item::Blank(value)));
            }
            return;
        } else if self.caps.fuse || matches!(node.op, Op::Dequantize(_)) {
            for used in uses
                .extract_if(.., |used| {
                    used.job.is_none_or(|job| self.program.regions[self.jobs[job].position] != region)
                })
                .collect::<Vec<_>>()
            {
                self.need(value, used.position);
            }
            if self.is_overwritten_before(value, &uses) {
                return self.start_job(value);
            }
            if self.is_worth_repeating(value, &uses) {
                return self.inline(value, &uses);
            }
            if self.join_first_user(value, &uses) {
                return;
            }
        }
        self.start_job(value);
    }

    fn place_loop(&mut self, value: Value, in_loop_kernel: bool) {
        let body = &self.program.bodies[&value];
        let (inits, results) = (body.inits.clone(), [&body.next[..], &body.rows].concat());
        let is_kernel = in_loop_kernel || body.lanes.is_ok();
        if is_kernel {
            self.loop_kernels.insert(body.region);
        }
        for (values, inside_kernel) in [(inits, in_loop_kernel), (results, is_kernel)] {
            for used in values {
                if inside_kernel { self.add_use(used, Use::direct(value)) } else { self.need(used, value) }
            }
        }
        if !in_loop_kernel {
            self.others.push((value, Item::Loop(value)));
        }
    }

    /// Whether putting off `value` would have it read an array that has been updated since, which would force a copy.
    fn is_overwritten_before(&self, value: Value, uses: &[Use]) -> bool {
        let last_use = uses.iter().map(|used| used.position).max();
        let reads = self.program.nodes[value].inputs.iter().map(|&input| self.program.base(input));
        let mut updates = reads.filter_map(|base| self.updated_at.get(&base));
        updates.any(|&update| update > value && last_use >= Some(update))
    }

    /// Whether the job stays within bounds if it computes `value` too, and stores that many `more` outputs.
    fn has_room(&self, job: usize, value: Value, more: usize) -> bool {
        let (open, node) = (&self.jobs[job], &self.program.nodes[value]);
        let new = node.inputs.iter().filter(|&&input| !open.reads.contains(&input) && self.is_bound(input));
        let is_vecmat = |value: Value| matches!(self.program.nodes[value].op, Op::Vecmat(_));
        let scratch = usize::from(open.job.anchors().chain([value]).any(is_vecmat));
        // One for the status buffer, and one in case a matvec reads a buffer at two widths.
        let bindings = open.reads.len() - usize::from(open.reads.contains(&value))
            + new.count()
            + open.job.outputs.len()
            + more
            + scratch
            + 2;
        let cost = open.cost + node.op.pointwise_cost().unwrap_or(0);
        bindings <= self.caps.max_bindings && cost <= MAX_COST && open.nodes < MAX_NODES
    }

    fn is_bound(&self, value: Value) -> bool {
        !self.program.is_free(self.program.base(value))
    }

    fn is_worth_repeating(&self, value: Value, uses: &[Use]) -> bool {
        let Node { op, ty, .. } = &self.program.nodes[value];
        let (Some(cost), None, [first, ..]) = (op.pointwise_cost(), self.needed_at[value], uses) else { return false };
        // Work for a whole row is hoisted by the shader compiler, and conversions are cheaper than their results.
        let is_light = matches!(op, Op::Cast | Op::Dequantize(_));
        let reads: u64 = uses.iter().filter(|used| !matches!(used.path, Path::Row(_))).map(|used| used.reads).sum();
        let is_cheap = is_light || reads.saturating_sub(ty.len as u64) * cost as u64 <= tuning::FREE_WORK;
        let is_local = ty.len <= TINY || uses.iter().all(|used| used.job == first.job);
        is_cheap
            && is_local
            && uses.len() <= MAX_USES
            && uses.iter().filter_map(|used| used.job).all(|job| self.has_room(job, value, 0))
    }

    /// Has the first job that uses `value` compute it, and store it if anything else needs it.
    fn join_first_user(&mut self, value: Value, uses: &[Use]) -> bool {
        let Some(&Use { job: Some(job), position, .. }) = uses.iter().min_by_key(|used| used.position) else {
            return false;
        };
        let (own, later): (Vec<&Use>, Vec<&Use>) = uses.iter().partition(|used| used.job == Some(job));
        let Node { op, ty, .. } = &self.program.nodes[value];
        let in_step = ty.len == self.jobs[job].job.len && own.iter().all(|used| used.path == Path::Same);
        let is_stored = !later.is_empty() || self.needed_at[value].is_some();
        let in_time = self.needed_at[value].is_none_or(|needed| needed > position);
        if is_stored && !(in_step && in_time) || !self.has_room(job, value, usize::from(is_stored)) {
            return false;
        }
        let fits = match (op, &self.jobs[job].job.core) {
            (Op::Scatter(_), _) => false,
            (Op::Reduce(reduce), core) => {
                let rows = reduce.rows;
                let row = (rows.inner == 1 && rows.runs() == 1).then_some(Path::Row(rows.len));
                let lines_up = own.iter().all(|used| used.path == Path::Same || Some(used.path) == row);
                let is_next_stage =
                    matches!(core, Core::Rows { rows: known, stages } if *known == rows && stages.len() < MAX_STAGES);
                lines_up && (matches!(core, Core::Map) || is_next_stage)
            }
            (Op::Matvec(product) | Op::Product(product), &Core::Anchor { anchor, twin: None }) => {
                let [own, other] = [value, anchor].map(|value| &self.program.nodes[value]);
                let others = product.weights().end..;
                let context = Context { program: self.program, caps: self.caps, counters: &[] };
                in_step
                    && (matches!(op, Op::Matvec(_)) || matvec_few::takes_twin(context, *product, own.inputs[0]))
                    && own.op == other.op
                    && own.inputs[0] == other.inputs[0]
                    && own.inputs[others.clone()] == other.inputs[others]
            }
            (op, core) => in_step && (op.pointwise_cost().is_some() || matches!(core, Core::Map)),
        };
        if fits {
            if is_stored {
                self.program.stored[value] = true;
                self.jobs[job].job.outputs.push(value);
            }
            self.take_in(job, value);
        }
        fits
    }

    fn start_job(&mut self, value: Value) {
        let Node { op, inputs, ty } = &self.program.nodes[value];
        let len = if matches!(op, Op::Scatter(_)) { self.program.ty(inputs[1]).len } else { ty.len };
        let job = Job {
            core: Core::Map,
            outputs: self.parts.remove(&value).unwrap_or(vec![value]),
            len,
            companions: Vec::new(),
            prologue: None,
        };
        self.jobs.push(Open { job, position: value, reads: FxHashSet::default(), cost: 0, nodes: 0 });
        self.take_in(self.jobs.len() - 1, value);
        self.program.stored[value] = true;
    }

    /// Has `job` compute each element of `value` once.
    fn take_in(&mut self, job: usize, value: Value) {
        let Open { job: Job { core, len, .. }, position, .. } = &mut self.jobs[job];
        match (&self.program.nodes[value].op, &mut *core) {
            (Op::Reduce(_), Core::Rows { stages, .. }) => stages.insert(0, value),
            (Op::Reduce(reduce), _) => *core = Core::Rows { rows: reduce.rows, stages: vec![value] },
            (op, _) if op.pointwise_cost().is_some() || matches!(op, Op::Scatter(_)) => {}
            (_, Core::Anchor { twin, .. }) => *twin = Some(value),
            _ => *core = Core::Anchor { anchor: value, twin: None },
        }
        let used = Use { job: Some(job), position: *position, path: Path::Same, reads: *len as u64, views: 0 };
        self.inline(value, &[used]);
    }

    /// Has each of `uses` compute `value`, so that they become uses of its inputs.
    fn inline(&mut self, value: Value, uses: &[Use]) {
        let Node { op, inputs, .. } = self.program.nodes[value].clone();
        let bound: Vec<Value> = inputs[usize::from(matches!(op, Op::Scatter(_)))..]
            .iter()
            .copied()
            .filter(|&input| self.is_bound(input))
            .collect();
        for &used in uses {
            if let Some(open) = used.job.map(|job| &mut self.jobs[job]) {
                open.reads.remove(&value);
                open.reads.extend(&bound);
                open.cost += op.pointwise_cost().unwrap_or(0);
                open.nodes += usize::from(!self.program.is_free(value));
            }
            for (number, &input) in inputs.iter().enumerate() {
                let (len, same) = (self.program.ty(input).len, Use { views: 0, ..used });
                let other = |times: usize| Use { reads: (len * times) as u64, ..same.elsewhere(value, number) };
                let new = match (&op, number) {
                    (Op::View(layout), _) => used.through(value, layout, len),
                    (Op::Scatter(_), 0) => {
                        self.need(input, value);
                        self.updated_at.insert(input, value);
                        continue;
                    }
                    (Op::Concat(_) | Op::Dequantize(_), _) | (Op::Gather(_), 0) => same.elsewhere(value, number),
                    (Op::Reduce(_), _) => Use { reads: len as u64, ..same },
                    (Op::Vecmat(product), _) if !product.weights().contains(&number) => other(vecmat::bands(*product)),
                    (Op::Matvec(product) | Op::Product(product), _) if number >= product.weights().end => other(1),
                    (Op::Attention(attention), 0) if attention.queries > 1 => Use::direct(used.position),
                    (Op::Product(_), 1)
                        if matches!(self.program.nodes[self.program.base(input)].op, Op::Dequantize(_)) =>
                    {
                        other(1)
                    }
                    (Op::Matvec(_) | Op::Vecmat(_) | Op::Product(_) | Op::MergeRuns(_) | Op::MergeAttention(_), _)
                    | (Op::Attention(_), 1 | 2)
                    | (Op::Search(_), 0 | 2) => Use::direct(used.position),
                    (Op::Attention(_) | Op::Quantize(_) | Op::RunningSums(_) | Op::SortRuns(_), _) => other(1),
                    _ => same,
                };
                self.add_use(input, new);
            }
        }
    }
}
