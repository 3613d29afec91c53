//! Decides which values get a buffer, and which kernel computes each of the others.
//!
//! Values are visited from last to first, so all uses of one are known when it is reached. It is then, in order of
//! preference: computed where it is used; computed by its first user and stored for the rest; or the start of a
//! new group. Of a node that has a kernel of its own, fusion knows only the contract.
//!
//! Groups are then joined: products of the same vectors ([`siblings`]), a norm with its matvec ([`prologue`]) or
//! with attention ([`head_norms`]), and maps and reductions of the same elements ([`neighbours`]).

mod head_norms;
mod neighbours;
mod prologue;
mod repeat;
mod siblings;
mod uses;

use crate::graph::Op;
use crate::plan::Target;
use crate::program::{After, Core, Group, Node, Placement, Program, Read, Role, Value};
use repeat::MAX_USES;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::{BTreeMap, VecDeque};
use uses::{Path, Use, partners, read_of};

/// Bounds on one kernel, for the shader compiler's time and for our stack.
const MAX_COST: usize = 2048;
const MAX_NODES: usize = 128;
const MAX_STACKED_VIEWS: usize = 16;
/// Reductions in one kernel. Each adds a loop over the row, which counts toward the adapter's cap.
const MAX_STAGES: usize = 16;

/// What a region does, in order.
pub enum Item {
    /// Groups that do not need each other, and can share a dispatch.
    Groups(Vec<Group>),
    Loop(Value),
    /// A user's shader.
    Custom(Value),
    /// Memory that later groups fill in.
    Blank(Value),
}

/// A group that is still growing.
pub struct FusionGroup {
    pub group: Group,
    /// When it runs. At first that is the node which it started from.
    pub position: Value,
    /// What it would bind if it grew no further.
    pub reads: FxHashSet<Value>,
    pub cost: usize,
    nodes: usize,
    /// The positions at which it and the groups that have joined it started. Their uses still have those.
    members: Vec<Value>,
}

impl FusionGroup {
    fn outputs(&self) -> impl Iterator<Item = Value> {
        self.group.with_siblings().flat_map(|group| group.outputs.iter().copied())
    }

    fn all_anchors(&self) -> Vec<Value> {
        self.group.with_siblings().flat_map(Group::anchors).collect()
    }

    /// The arrays that it updates in place.
    fn targets(&self, program: &Program) -> impl Iterator<Item = Value> {
        let nodes = self.outputs().map(|output| &program.nodes[output]);
        nodes.filter(|node| matches!(node.op, Op::Update(_))).map(|node| node.inputs[0])
    }

    /// The arrays that must exist before it runs.
    fn needs(&self, program: &Program) -> impl Iterator<Item = Value> {
        self.reads.iter().copied().chain(self.targets(program)).map(|value| program.base(value))
    }

    /// Whether it reads or updates a result of `earlier`.
    fn follows(&self, program: &Program, earlier: &Self) -> bool {
        self.needs(program).any(|value| earlier.group.results().any(|result| result == value))
    }

    /// Whether it follows `earlier`, or updates an array that would have to be copied if that one ran later.
    fn must_follow(&self, program: &Program, earlier: &Self) -> bool {
        self.follows(program, earlier)
            || self.targets(program).any(|target| earlier.needs(program).any(|value| value == target))
    }
}

struct Fuser<'a> {
    program: &'a mut Program,
    target: &'a Target,
    /// Last first.
    groups: Vec<FusionGroup>,
    /// The items that are not groups, by their positions.
    others: BTreeMap<Value, Item>,
    /// Where each value is read. They are all known once it has been reached.
    uses: Vec<Vec<Use>>,
    /// Where a value is first needed in a buffer.
    needed_at: Vec<Option<Value>>,
    /// Where a value is updated in place.
    updated_at: FxHashMap<Value, Value>,
    parts: FxHashMap<Value, Vec<Value>>,
    loop_kernels: FxHashSet<usize>,
}

/// Marks what `program` stores, and gives the items of each region.
pub fn fuse(program: &mut Program, target: &Target) -> FxHashMap<usize, Vec<Item>> {
    let count = program.nodes.len();
    let (groups, others, updated_at, parts, loop_kernels) = Default::default();
    let (uses, needed_at) = (vec![Vec::new(); count], vec![None; count]);
    let mut fuser = Fuser { program, target, groups, others, uses, needed_at, updated_at, parts, loop_kernels };
    for result in fuser.program.results.clone() {
        fuser.need(result, count);
    }
    let mut first_use = vec![count; count];
    for value in (0..count).rev() {
        let uses = fuser.uses[value].clone();
        if !uses.is_empty() || fuser.needed_at[value].is_some() {
            first_use[value] =
                uses.iter().map(|used| used.position).chain(fuser.needed_at[value]).fold(count, Value::min);
            fuser.place(value, uses);
        }
    }

    let mut groups = std::mem::take(&mut fuser.groups);
    if target.fuse {
        let merged = siblings::merge(fuser.program, target, groups, &mut first_use);
        let in_order = fuser.add_prologues(merged.into());
        groups = fuser.join_neighbours(in_order);
    }
    let mut items = fuser.others;
    items.extend(groups.into_iter().map(|growing| (growing.position, Item::Groups(vec![growing.group]))));
    let mut regions: FxHashMap<usize, Vec<Item>> = FxHashMap::default();
    for (position, item) in items {
        regions.entry(program.region(position)).or_default().push(item);
    }
    regions
}

impl Fuser<'_> {
    /// Whether only groups run between these two.
    fn is_near(&self, earlier: &FusionGroup, later: &FusionGroup) -> bool {
        self.program.region(earlier.position) == self.program.region(later.position)
            && self.others.range(earlier.position..later.position).next().is_none()
    }

    /// The `groups`, which are last first, in order and with each norm in the kernel that uses it, if it fits there.
    fn add_prologues(&mut self, mut groups: VecDeque<FusionGroup>) -> Vec<FusionGroup> {
        let mut in_order = VecDeque::new();
        while let Some(mut growing) = groups.pop_front() {
            let before = groups.iter().take_while(|earlier| self.is_near(earlier, &growing));
            let before = Vec::from_iter(before.take(1 + prologue::REACH));
            let of_vector = prologue::find(self.program, self.target, &before, &growing).map(|place| vec![place]);
            let places = of_vector.or_else(|| self.head_norms(&before, &growing)).unwrap_or_default();
            for position in Vec::from_iter(places.into_iter().map(|place| before[place].position)) {
                let place = groups.iter().position(|norm| norm.position == position).expect("it was found there");
                prologue::join(self.program, groups.remove(place).expect("it is there"), &mut growing);
            }
            in_order.push_front(growing);
        }
        in_order.into()
    }

    fn need(&mut self, value: Value, position: Value) {
        self.needed_at[value] = Some(self.needed_at[value].map_or(position, |known| known.min(position)));
    }

    fn add_use(&mut self, value: Value, new: Use) {
        // Uses by one group arrive together, so only the latest can be the same.
        let same = |old: &Use| (old.group, old.position, old.path) == (new.group, new.position, new.path);
        if !self.uses[value].iter().rev().take(2 * MAX_USES).any(same) {
            self.uses[value].push(new);
        }
    }

    fn place(&mut self, value: Value, mut uses: Vec<Use>) {
        let (node, region) = (self.program.nodes[value].clone(), self.program.region(value));
        let in_loop_kernel = self.loop_kernels.contains(&region);
        if matches!(node.op, Op::Loop(_)) {
            return self.place_loop(value, in_loop_kernel);
        }
        if in_loop_kernel {
            return node.inputs.iter().for_each(|&input| self.add_use(input, Use::from_memory(value)));
        }
        if matches!(node.op, Op::Custom(_)) {
            node.inputs.iter().for_each(|&input| self.need(input, value));
            self.others.insert(value, Item::Custom(value));
            return;
        }
        if self.program.is_free(value) {
            let stacked = uses.iter().any(|used| used.views >= MAX_STACKED_VIEWS);
            if !stacked && !self.is_overwritten_before(value, &uses) {
                return self.inline(value, &uses);
            }
            // A view of what needs no buffer, such as positions, has not been counted among its users' reads.
            for used in &uses {
                if let Ok(user) = self.groups.binary_search_by(|growing| used.position.cmp(&growing.position)) {
                    self.groups[user].reads.insert(value);
                }
            }
        } else if matches!(node.op, Op::Input | Op::Empty | Op::Part(_)) {
            self.program.stored[value] = true;
            if let Op::Part(_) = node.op {
                self.need(node.inputs[0], value);
                self.parts.entry(node.inputs[0]).or_default().push(value);
            } else if self.program.nodes[value].role == Role::Computed {
                self.others.insert(value, Item::Blank(value));
            }
            return;
        } else if self.target.fuse || matches!(node.op, Op::Dequantize(_)) {
            for used in uses
                .extract_if(.., |used| {
                    used.group.is_none_or(|group| self.program.region(self.groups[group].position) != region)
                })
                .collect::<Vec<_>>()
            {
                self.need(value, used.position);
            }
            if self.is_overwritten_before(value, &uses) {
                return self.start_group(value);
            }
            if self.is_worth_repeating(value, &uses) {
                return self.inline(value, &uses);
            }
            if self.join_first_user(value, &uses) {
                return;
            }
        }
        self.start_group(value);
    }

    fn place_loop(&mut self, value: Value, in_loop_kernel: bool) {
        let body = &self.program.bodies[&value];
        let (inits, results) = (body.inits.clone(), [&body.next[..], &body.rows].concat());
        let is_kernel = in_loop_kernel || matches!(body.placement, Placement::Kernel(_));
        if is_kernel {
            self.loop_kernels.insert(body.region);
        }
        for (values, inside_kernel) in [(inits, in_loop_kernel), (results, is_kernel)] {
            for used in values {
                if inside_kernel { self.add_use(used, Use::from_memory(value)) } else { self.need(used, value) }
            }
        }
        if !in_loop_kernel {
            self.others.insert(value, Item::Loop(value));
        }
    }

    /// Whether putting off `value` would have it read an array that has been updated since, which would force a copy.
    fn is_overwritten_before(&self, value: Value, uses: &[Use]) -> bool {
        let last_use = uses.iter().map(|used| used.position).max();
        let reads = self.program.nodes[value].inputs.iter().map(|&input| self.program.base(input));
        let mut updates = reads.filter_map(|base| self.updated_at.get(&base));
        updates.any(|&update| update > value && last_use >= Some(update))
    }

    /// Whether the group stays within bounds if it computes `value` too, and stores that many `more` outputs.
    fn has_room(&self, group: usize, value: Value, more: usize) -> bool {
        let (growing, node) = (&self.groups[group], &self.program.nodes[value]);
        let new = node.inputs.iter().filter(|&&input| !growing.reads.contains(&input) && self.is_bound(input));
        let contracts = growing.group.anchors().chain([value]).filter_map(|anchor| self.program.contract(anchor));
        let extra = contracts.map(|contract| contract.extra_bindings).max().unwrap_or(0);
        // One for the status buffer, and one in case a matvec reads a buffer at two widths.
        let bindings = growing.reads.len() - usize::from(growing.reads.contains(&value))
            + new.count()
            + growing.group.outputs.len()
            + growing.group.passing.len()
            + more
            + extra
            + 2;
        let cost = growing.cost + node.op.pointwise_cost().unwrap_or(0);
        bindings <= self.target.caps.max_bindings && cost <= MAX_COST && growing.nodes < MAX_NODES
    }

    fn is_bound(&self, value: Value) -> bool {
        !self.program.is_free(self.program.base(value))
    }

    /// Has the first group that uses `value` compute it, and store it if anything else needs it.
    fn join_first_user(&mut self, value: Value, uses: &[Use]) -> bool {
        let Some(&Use { group: Some(group), position, .. }) = uses.iter().min_by_key(|used| used.position) else {
            return false;
        };
        let (own, later): (Vec<&Use>, Vec<&Use>) = uses.iter().partition(|used| used.group == Some(group));
        let Group { core, len, .. } = &self.groups[group].group;
        let contract = self.program.contract(value).filter(|_| matches!(core, Core::Map));
        let partners = contract.and_then(|contract| partners(self.program, contract, own.iter().copied()));
        let in_step = self.program.ty(value).len == *len
            && (partners.is_some() || own.iter().all(|used| used.path == Path::Same));
        let is_stored = !later.is_empty() || self.needed_at[value].is_some();
        let in_time = self.needed_at[value].is_none_or(|needed| needed > position);
        if is_stored && in_time && self.is_passing(value, group, &own) && self.has_room(group, value, 1) {
            self.program.stored[value] = true;
            self.groups[group].group.passing.push(value);
            self.inline(value, &[Use { reads: self.program.ty(value).len as u64, views: 0, ..*own[0] }]);
            return true;
        }
        if is_stored && !(in_step && in_time) || !self.has_room(group, value, usize::from(is_stored)) {
            return false;
        }
        let fits = self.fits_core(value, &self.groups[group].group, in_step, &own);
        if fits {
            let known = &mut self.groups[group].group.partners;
            *known = known.or(partners);
            if is_stored {
                self.program.stored[value] = true;
                self.groups[group].group.outputs.push(value);
            }
            self.take_in(group, value);
        }
        fits
    }

    /// Whether `group` reduces, and computes each element of `value` for its `own` uses without storing as many
    /// results.
    fn is_passing(&self, value: Value, group: usize, own: &[&Use]) -> bool {
        let (Node { op, ty, .. }, group) = (&self.program.nodes[value], &self.groups[group].group);
        let reads_all = |reduction: Value| {
            let node = &self.program.nodes[reduction];
            read_of(node, 0) == Some(Read::InStep) && self.program.ty(node.inputs[0]).len == ty.len
        };
        op.pointwise_cost().is_some()
            && ty.len != group.len
            && group.first_kernel().is_some_and(reads_all)
            && own.iter().all(|used| used.path == Path::Same)
    }

    /// Whether `group` can compute `value` for its `own` uses, which may all be `in_step` with it.
    fn fits_core(&self, value: Value, Group { core, partners, .. }: &Group, in_step: bool, own: &[&Use]) -> bool {
        let node = &self.program.nodes[value];
        let Some(contract) = self.program.contract(value) else { return in_step && node.op.pointwise_cost().is_some() };
        match (contract.after, core) {
            (After::Runs(runs), _) => {
                let row = runs.are_whole_rows().then_some(Path::Row(runs.rows.len));
                let lines_up = own.iter().all(|used| used.path == Path::Same || Some(used.path) == row);
                let is_next_stage = matches!(core, Core::Reductions { runs: known, stages } if *known == runs && stages.len() < MAX_STAGES);
                lines_up && (matches!(core, Core::Map) || is_next_stage)
            }
            (After::Elementwise, Core::Map) => in_step,
            (After::Elementwise, &Core::Anchor { anchor, paired: None }) if partners.is_none() => {
                let (other, Some(free)) = (&self.program.nodes[anchor], &contract.beside.pair) else { return false };
                let agree = |number: usize| free.contains(&number) || node.inputs[number] == other.inputs[number];
                in_step && (&node.op, &node.choice) == (&other.op, &other.choice) && (0..node.inputs.len()).all(agree)
            }
            _ => false,
        }
    }

    fn start_group(&mut self, value: Value) {
        let Node { op, inputs, ty, .. } = &self.program.nodes[value];
        let len = if matches!(op, Op::Update(_)) { self.program.ty(inputs[1]).len } else { ty.len };
        let group = Group {
            core: Core::Map,
            outputs: self.parts.remove(&value).unwrap_or(vec![value]),
            len,
            passing: Vec::new(),
            row_outputs: Vec::new(),
            siblings: Vec::new(),
            prologues: Vec::new(),
            partners: None,
        };
        let (reads, members) = (FxHashSet::default(), vec![value]);
        self.groups.push(FusionGroup { group, position: value, reads, cost: 0, nodes: 0, members });
        self.take_in(self.groups.len() - 1, value);
        self.program.stored[value] = true;
    }

    /// Has `group` compute each element of `value` once.
    fn take_in(&mut self, group: usize, value: Value) {
        let FusionGroup { group: Group { core, len, .. }, position, .. } = &mut self.groups[group];
        match (self.program.contract(value).map(|contract| contract.after), &mut *core) {
            (None, _) => {}
            (Some(After::Runs(_)), Core::Reductions { stages, .. }) => stages.insert(0, value),
            (Some(After::Runs(runs)), _) => *core = Core::Reductions { runs, stages: vec![value] },
            (_, Core::Anchor { paired, .. }) => *paired = Some(value),
            _ => *core = Core::Anchor { anchor: value, paired: None },
        }
        let used = Use { group: Some(group), position: *position, path: Path::Same, reads: *len as u64, views: 0 };
        self.inline(value, &[used]);
    }

    /// Has each of `uses` compute `value`, so that they become uses of its inputs.
    fn inline(&mut self, value: Value, uses: &[Use]) {
        let node = self.program.nodes[value].clone();
        let Node { op, inputs, .. } = &node;
        let bound: Vec<Value> = inputs[usize::from(matches!(op, Op::Update(_)))..]
            .iter()
            .copied()
            .filter(|&input| self.is_bound(input))
            .collect();
        for &used in uses {
            if let Some(growing) = used.group.map(|group| &mut self.groups[group]) {
                growing.reads.remove(&value);
                growing.reads.extend(&bound);
                growing.cost += op.pointwise_cost().unwrap_or(0);
                growing.nodes += usize::from(!self.program.is_free(value));
            }
            for (number, &input) in inputs.iter().enumerate() {
                let (len, same) = (self.program.ty(input).len, Use { views: 0, ..used });
                let new = match (read_of(&node, number), op, number) {
                    (Some(Read::Memory), ..) => Use::from_memory(used.position),
                    (Some(Read::InStep), ..) => Use { reads: len as u64, ..same },
                    (Some(Read::Elements { times }), ..) => {
                        Use { reads: (len * times) as u64, ..same.elsewhere(value, number) }
                    }
                    (_, Op::View(layout), _) => used.through(value, layout, len),
                    (_, Op::Update(_), 0) => {
                        self.need(input, value);
                        self.updated_at.insert(input, value);
                        continue;
                    }
                    (_, Op::Concat(_) | Op::Dequantize(_), _) | (_, Op::Gather(_), 0) => same.elsewhere(value, number),
                    _ => same,
                };
                self.add_use(input, new);
            }
        }
    }
}
