//! Makes one kernel of maps and reductions that run near each other, and go over the same elements.
//!
//! The two gradients of `a * b` are such groups, and so are the mean and the maximum of one array, or a norm and its
//! gradient. Together they load what they share only once, and what one computes for the other stays in registers.

use super::uses::{Path, Use};
use super::{Fuser, FusionGroup, MAX_COST, MAX_NODES, MAX_STAGES};
use crate::program::{Core, Runs, Value};
use rustc_hash::FxHashSet;

/// A group moves past at most this many others, which bounds both the search and how long its buffers wait.
const REACH: usize = 8;

impl FusionGroup {
    fn runs(&self) -> Option<Runs> {
        if let Core::Reductions { runs, .. } = self.group.core { Some(runs) } else { None }
    }

    /// The elements that it goes over.
    fn elements(&self) -> usize {
        self.runs().map_or(self.group.len, |runs| runs.rows.shape().iter().product())
    }
}

impl Fuser<'_> {
    /// The `groups`, which are in order, with those joined that gain by it. The later of two moves up to the earlier,
    /// and what it needs from in between goes before both.
    ///
    /// If `L` joins `E` and needs `b`, then `E a b c L` becomes `b EL a c`. Those four take the first four positions.
    pub(super) fn join_neighbours(&mut self, groups: Vec<FusionGroup>) -> Vec<FusionGroup> {
        let mut joined: Vec<FusionGroup> = Vec::new();
        for group in groups {
            joined.push(group);
            let mut later = joined.len() - 1;
            while let Some((earlier, needed)) = self.partner(&joined[..later], &joined[later]) {
                let positions = Vec::from_iter(joined[earlier..later].iter().map(|it| it.position));
                let (mut own, other) = (joined.remove(later), joined.remove(earlier));
                self.join(other, &mut own);
                for (moved, place) in needed.iter().rev().enumerate() {
                    joined[earlier + moved..*place].rotate_right(1);
                }
                later = earlier + needed.len();
                joined.insert(later, own);
                joined[earlier..].iter_mut().zip(positions).for_each(|(it, position)| it.position = position);
            }
        }
        joined
    }

    /// The place of the nearest of the groups `before` that `later` should join, and those in between that have to run
    /// first, from last to first.
    fn partner(&self, before: &[FusionGroup], later: &FusionGroup) -> Option<(usize, Vec<usize>)> {
        let mut needed = Vec::<usize>::new();
        for (place, earlier) in before.iter().enumerate().rev().take(1 + REACH) {
            if !self.is_near(earlier, later) {
                break;
            }
            if needed.iter().any(|&between| before[between].must_follow(self.program, earlier)) {
                needed.push(place);
            } else if self.gains(earlier, later, place + 1 == before.len()) && self.fits(earlier, later) {
                return Some((place, needed));
            } else if later.must_follow(self.program, earlier) {
                needed.push(place);
            }
        }
        None
    }

    /// Whether one kernel has a shape that suits both, and is faster than two.
    fn gains(&self, earlier: &FusionGroup, later: &FusionGroup, is_adjacent: bool) -> bool {
        let (program, elements) = (&*self.program, earlier.elements());
        let is_large = elements >= self.target.profile.map_many_elements;
        let is_dependent = || later.follows(program, earlier);
        let shares_loads = || {
            let is_shared = |array: Value| earlier.needs(program).any(|other| other == array);
            is_large && later.needs(program).any(|array| program.ty(array).len >= elements && is_shared(array))
        };
        match (&earlier.group.core, &later.group.core) {
            // Small maps share a dispatch. Large ones that share nothing else would only keep their arrays for longer.
            (Core::Map, Core::Map) if later.group.len == elements => {
                is_dependent() || shares_loads() || is_adjacent && (!is_large || earlier.reads == later.reads)
            }
            (Core::Reductions { runs, .. }, Core::Reductions { .. }) if later.runs() == Some(*runs) => {
                is_dependent() || shares_loads()
            }
            // A large map is faster by itself than in the threads of a column, or of a part of a row.
            (Core::Reductions { runs, .. }, Core::Map) => {
                let len = later.group.len;
                (len == runs.count() || len == elements && runs.are_whole_rows()) && is_dependent()
            }
            _ => false,
        }
    }

    /// Whether one kernel can do the work of both.
    fn fits(&self, earlier: &FusionGroup, later: &FusionGroup) -> bool {
        let (program, caps) = (&*self.program, &self.target.caps);
        let both = || [earlier, later].into_iter();
        let arrays = FxHashSet::from_iter(both().flat_map(|it| it.needs(program).chain(it.group.results())));
        // A thread has a result of `earlier` only for its own element, or for that element's row.
        let is_at_hand = |result: Value| {
            let runs = earlier.runs().filter(|runs| runs.are_whole_rows());
            let row = runs.filter(|runs| runs.count() == program.ty(result).len).map(|runs| Path::Row(runs.rows.len));
            let mut uses = self.uses[result].iter().filter(|used| later.members.contains(&used.position));
            // A view is stored only to end a stack of them, or to keep it from being overwritten.
            let is_view = program.nodes[result].op.is_free();
            uses.all(|used| !is_view && (used.path == Path::Same || Some(used.path) == row))
        };
        both().all(|it| it.targets(program).next().is_none())
            && arrays.iter().all(|&array| program.ty(array).bytes() <= caps.max_binding_bytes)
            // One is for the status buffer.
            && arrays.len() < caps.max_bindings
            && earlier.cost + later.cost <= MAX_COST
            && earlier.nodes + later.nodes <= MAX_NODES
            && earlier.group.stages().len() + later.group.stages().len() <= MAX_STAGES
            && earlier.group.results().all(is_at_hand)
    }

    /// Has `later` do the work of `earlier` too. A result that only those two use is no longer stored.
    fn join(&mut self, earlier: FusionGroup, later: &mut FusionGroup) {
        let (runs, elements, program) = (earlier.runs(), earlier.elements(), &mut *self.program);
        let mut results = Vec::from_iter(earlier.group.results().chain(later.group.results()));
        later.members.extend(earlier.members);
        later.reads.extend(earlier.reads);
        later.reads.retain(|read| !results.contains(read));
        (later.cost, later.nodes) = (earlier.cost + later.cost, earlier.nodes + later.nodes);
        results.retain(|&result| {
            let is_inside = |used: &Use| later.members.contains(&used.position);
            program.stored[result] = self.needed_at[result].is_some() || !self.uses[result].iter().all(is_inside);
            program.stored[result]
        });

        let group = &mut later.group;
        let (of_elements, of_runs) = results.into_iter().partition(|&it| program.ty(it).len == elements);
        (group.len, group.outputs, group.row_outputs, group.passing) = (elements, of_elements, of_runs, Vec::new());
        let Some(runs) = runs else { return };
        group.core = Core::Reductions { runs, stages: [earlier.group.stages(), group.stages()].concat() };
        // Elements that need none of the last totals are stored as they are read, which saves a pass over the run.
        if !group.needs_last_phase(program, &group.outputs) {
            group.passing = std::mem::replace(&mut group.outputs, std::mem::take(&mut group.row_outputs));
            group.len = runs.count();
        }
    }
}
