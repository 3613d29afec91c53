//! Puts small kernels that do not need each other into one dispatch.
//!
//! Such a kernel takes about as long as it takes to start it, and wgpu lets no dispatch start before the last has ended.
//! So the updates of a network's parameters, or of a cache's keys and values, cost little more together than one alone.

use super::fuse::Item;
use super::select;
use crate::graph::Op;
use crate::plan::Target;
use crate::program::{Group, Program, Role, Schedule, Value};
use rustc_hash::FxHashSet;

/// More would make a shader that is slow to compile, for little gain.
const MAX_MEMBERS: usize = 8;
const MAX_COST: usize = 2048;
/// An array that is shared is copied before it is updated, and a bundle's copies all exist at once. This many are
/// enough for a cache's keys and values.
const MAX_LARGE_UPDATES: usize = 2;
/// A kernel moves past at most this many others, which bounds both the search and how long its buffers wait.
const REACH: usize = 8;

/// The buffers that an item touches.
#[derive(Default)]
struct Footprint {
    reads: FxHashSet<Value>,
    writes: FxHashSet<Value>,
    /// The arrays that it updates in place. Whatever else reads one has to run first, or it would be copied.
    overwrites: FxHashSet<Value>,
    /// Roughly the instructions for one element.
    cost: usize,
}

impl Footprint {
    fn of(program: &Program, group: &Group) -> Self {
        let mut found = Self { writes: group.results().collect(), ..Self::default() };
        let (mut pending, mut seen) = (Vec::from_iter(group.results()), FxHashSet::default());
        while let Some(value) = pending.pop() {
            let node = &program.nodes[value];
            let is_own = found.writes.contains(&value) || group.first_kernel() == Some(value);
            if program.stored[value] && !is_own {
                found.reads.insert(value);
            } else if seen.insert(value) {
                found.overwrites.extend(matches!(node.op, Op::Update(_)).then(|| node.inputs[0]));
                found.cost += node.op.pointwise_cost().unwrap_or(0);
                pending.extend(&node.inputs);
            }
        }
        found
    }

    /// Whether it has to come after `earlier`.
    fn follows(&self, earlier: &Self) -> bool {
        !self.reads.is_disjoint(&earlier.writes) || !self.overwrites.is_disjoint(&earlier.reads)
    }

    fn absorb(&mut self, other: Self) {
        self.reads.extend(other.reads);
        self.writes.extend(other.writes);
        self.overwrites.extend(other.overwrites);
        self.cost += other.cost;
    }
}

/// What a small kernel asks of the others in its dispatch.
#[derive(Clone, Copy)]
struct Small {
    /// The threads of its workgroups, unless any number will do.
    threads: Option<usize>,
    /// Whether it reads only small arrays. If it ran later, it would keep them for longer.
    can_wait: bool,
    /// How many large arrays it updates.
    large_updates: usize,
}

impl Small {
    fn of(program: &Program, target: &Target, group: &Group, footprint: &Footprint) -> Option<Self> {
        let is_small = |value: Value| program.ty(value).len < target.profile.map_many_elements;
        let threads = match select::schedule(program, target, group) {
            Schedule::Map { .. } if group.len < target.profile.map_many_elements => None,
            Schedule::Reduce(shape) if is_small(program.nodes[group.first_kernel()?].inputs[0]) => Some(shape.threads),
            _ => return None,
        };
        // An upload is part of the work of its first reader, and a bundle would hold all of its members' at once.
        let is_large_upload = |value: Value| matches!(program.nodes[value].role, Role::Host(_)) && !is_small(value);
        let Footprint { reads, overwrites, .. } = footprint;
        (!reads.iter().copied().any(is_large_upload)).then(|| Self {
            threads,
            can_wait: reads.difference(overwrites).copied().all(is_small),
            large_updates: overwrites.iter().filter(|&&value| !is_small(value)).count(),
        })
    }
}

struct Entry {
    item: Item,
    /// It is not known for a loop or a user's shader, so nothing moves past those.
    footprint: Option<Footprint>,
    small: Option<Small>,
}

impl Entry {
    fn new(program: &Program, target: &Target, item: Item) -> Self {
        let (footprint, small) = match &item {
            Item::Groups(groups) => {
                let footprint = Footprint::of(program, &groups[0]);
                let small = Small::of(program, target, &groups[0], &footprint);
                (Some(footprint), small)
            }
            &Item::Blank(value) => {
                (Some(Footprint { writes: [value].into_iter().collect(), ..Default::default() }), None)
            }
            Item::Loop(_) | Item::Custom(_) => (None, None),
        };
        Self { item, footprint, small }
    }

    fn follows(&self, earlier: &Self) -> bool {
        self.footprint.as_ref().zip(earlier.footprint.as_ref()).is_none_or(|(own, earlier)| own.follows(earlier))
    }

    /// Its groups, their footprint and their needs, if they are small.
    fn as_small(&self) -> Option<(&[Group], &Footprint, Small)> {
        let Item::Groups(groups) = &self.item else { return None };
        Some((groups, self.footprint.as_ref()?, self.small?))
    }

    /// Whether it can share a dispatch with `earlier`.
    fn fits_beside(&self, earlier: &Self, target: &Target) -> bool {
        let (Some((_, own, own_needs)), Some((groups, other, other_needs))) = (self.as_small(), earlier.as_small())
        else {
            return false;
        };
        // An array that is overwritten is bound only as a result. One more is for the status buffer.
        let results = own.writes.len() + other.writes.len() - own.overwrites.len() - other.overwrites.len();
        own.reads.union(&other.reads).count() + results < target.caps.max_bindings
            && groups.len() < MAX_MEMBERS
            && own_needs.large_updates + other_needs.large_updates <= MAX_LARGE_UPDATES
            && own.cost + other.cost <= MAX_COST
            && own_needs.threads.zip(other_needs.threads).is_none_or(|(own, other)| own == other)
            && !own.follows(other)
    }

    fn absorb(&mut self, other: Self) {
        let (Item::Groups(own), Item::Groups(others), Some(footprint), Some(needs)) =
            (&mut self.item, other.item, other.footprint, other.small)
        else {
            unreachable!("only small groups are bundled")
        };
        own.extend(others);
        self.footprint.get_or_insert_default().absorb(footprint);
        self.small = self.small.map(|own| Small {
            threads: own.threads.or(needs.threads),
            can_wait: own.can_wait && needs.can_wait,
            large_updates: own.large_updates + needs.large_updates,
        });
    }
}

/// `items`, which each have at most one group, with the small groups bundled. A group joins an earlier one where that
/// runs, if it needs nothing from in between. Or the earlier one waits for it, if nothing in between needs that.
pub fn bundle(program: &Program, target: &Target, items: Vec<Item>) -> Vec<Item> {
    let mut entries: Vec<Entry> = Vec::new();
    for item in items {
        let entry = Entry::new(program, target, item);
        let mut places = (entries.len().saturating_sub(REACH + 1)..entries.len())
            .filter(|&place| entry.fits_beside(&entries[place], target));
        let can_rise = |&place: &usize| !entries[place + 1..].iter().any(|between| entry.follows(between));
        let can_wait = |&place: &usize| {
            entries[place].small.is_some_and(|small| small.can_wait)
                && !entries[place + 1..].iter().any(|between| between.follows(&entries[place]))
        };
        if let Some(place) = places.clone().find(can_rise) {
            entries[place].absorb(entry);
        } else if let Some(place) = places.rfind(can_wait) {
            let mut earlier = entries.remove(place);
            earlier.absorb(entry);
            entries.push(earlier);
        } else {
            entries.push(entry);
        }
    }
    entries.into_iter().map(|entry| entry.item).collect()
}
