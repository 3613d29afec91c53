//! Decides whether a value is computed again at each of its uses, or stored once.

use super::Fuser;
use super::uses::{Path, Use, partners};
use crate::graph::{Op, Prim, Reduce};
use crate::program::{After, Contract, Node, Value};
use rustc_hash::FxHashSet;

/// A value is computed in at most this many places.
pub const MAX_USES: usize = 4;
/// Values this small, such as random keys, may be computed by several kernels.
const TINY: usize = 16;
/// How many operations back the arrays may lie from which several kernels each compute a large value.
const MAX_DEPTH: usize = 3;
/// How many operations back to look for what a value is made of.
const MAX_SEARCH_DEPTH: usize = 8;
/// About so many instructions for each element take no longer than loading and storing it.
const MAX_HIDDEN_COST: u64 = 32;

/// Whether `op` takes an instruction or two, and gives the same bits in every kernel on every driver.
fn is_trivial(op: &Op) -> bool {
    match op {
        Op::Elementwise(Prim::Add | Prim::Subtract | Prim::Multiply | Prim::Less | Prim::LessEqual | Prim::Equal) => {
            true
        }
        Op::Elementwise(prim) => prim.only_selects(),
        _ => matches!(op, Op::Cast | Op::Bitcast),
    }
}

impl Fuser<'_> {
    pub(super) fn is_worth_repeating(&self, value: Value, uses: &[Use]) -> bool {
        let Node { op, ty, .. } = &self.program.nodes[value];
        let (Some(cost), None, [_, ..]) = (op.pointwise_cost(), self.needed_at[value], uses) else { return false };
        let kernels = FxHashSet::from_iter(uses.iter().map(|used| used.group)).len();
        let saves_traffic = kernels > 1 && self.saves_traffic(value, kernels as u64);
        // Conversions are cheaper than their results.
        let is_light = matches!(op, Op::Cast | Op::Dequantize(_)) || ty.len == 1 && is_trivial(op);
        let reads: u64 = uses.iter().filter(|used| !self.is_once_a_row(value, used)).map(|used| used.reads).sum();
        let can_join_users = |kernel: &Contract| partners(self.program, kernel, uses).is_some();
        // Up to half as much work again, as padding asks for, costs less than storing and loading the results.
        let is_cheap = is_light
            || 2 * reads <= 3 * (ty.len * if saves_traffic { kernels } else { 1 }) as u64
            || reads.saturating_sub(ty.len as u64) * cost as u64 <= self.target.profile.free_work
                && self.kernel_before(value, MAX_SEARCH_DEPTH).is_none_or(can_join_users);
        // A kernel of many rows computes this for each at no cost, and then does not wait for the other kernel.
        let is_for_rows = |used: &Use| {
            matches!(used.path, Path::Row(_)) && used.reads >= self.target.profile.map_many_elements as u64
        };
        let frees_kernel = (is_trivial(op) || matches!(op, Op::Checked(_))) && uses.iter().any(is_for_rows);
        is_cheap
            && (kernels == 1 || ty.len <= TINY || saves_traffic || frees_kernel)
            && uses.len() <= MAX_USES
            && uses.iter().filter_map(|used| used.group).all(|group| self.has_room(group, value, 0))
    }

    /// Whether a use of `value` needs one element for a whole row, and computing it there costs next to nothing.
    fn is_once_a_row(&self, value: Value, used: &Use) -> bool {
        let (Path::Row(len), Some(group)) = (used.path, used.group) else { return false };
        match self.groups[group].group.first_kernel().map(|kernel| &self.program.nodes[kernel].op) {
            // The shader compiler moves it out of a thread's loop, if all the terms there are of that row.
            Some(Op::Reduce(Reduce { rows, .. })) => len.is_multiple_of(rows.len * rows.inner),
            // Work on a row's total lets that reduction join the group.
            _ if self.is_made_of_totals(value, len, MAX_SEARCH_DEPTH) => true,
            // Light work hides behind loads, and a little more takes less time than a dispatch for it would.
            _ => {
                let cost = self.cost_with_inputs(value, MAX_SEARCH_DEPTH);
                cost <= MAX_HIDDEN_COST || cost * used.reads <= self.target.profile.dispatch_work()
            }
        }
    }

    /// Roughly the instructions for an element of `value`, if it is computed from arrays that need a buffer anyway.
    fn cost_with_inputs(&self, value: Value, depth: usize) -> u64 {
        let Node { op, inputs, .. } = &self.program.nodes[value];
        let Some(own) = op.pointwise_cost().filter(|_| depth > 0 && self.needed_at[value].is_none()) else { return 0 };
        own as u64 + inputs.iter().map(|&input| self.cost_with_inputs(input, depth - 1)).sum::<u64>()
    }

    /// Whether `value` is elementwise work on the totals of rows of `len`.
    fn is_made_of_totals(&self, value: Value, len: usize, depth: usize) -> bool {
        let Node { op, inputs, .. } = &self.program.nodes[value];
        if let Some(contract) = self.program.contract(value) {
            return matches!(contract.after, After::Runs(runs) if runs.are_whole_rows() && runs.rows.len == len);
        }
        depth > 0
            && matches!(op, Op::Elementwise(_) | Op::Cast)
            && inputs.iter().any(|&input| self.is_made_of_totals(input, len, depth - 1))
    }

    /// The contract of the kernel whose results `value` is elementwise work on, if nothing else uses those. That kernel
    /// can store it in their place, so to repeat it saves no dispatch, unless the kernel can then join its users.
    fn kernel_before(&self, value: Value, depth: usize) -> Option<&Contract> {
        let node = &self.program.nodes[value];
        if let Some(contract) = self.program.contract(value) {
            return (contract.after != After::Nothing).then_some(contract);
        }
        let is_elementwise = depth > 0 && matches!(node.op, Op::Elementwise(_) | Op::Cast);
        let is_private = |&&input: &&Value| self.program.uses[input] == 1 && self.program.region(input) == node.region;
        let mut inputs = node.inputs.iter().filter(|_| is_elementwise).filter(is_private);
        inputs.find_map(|&input| self.kernel_before(input, depth - 1))
    }

    /// Whether so many `kernels` move fewer bytes if each computes the large `value` for itself. They do for the f32
    /// form of an array of a half type, for example.
    fn saves_traffic(&self, value: Value, kernels: u64) -> bool {
        let ty = self.program.ty(value);
        ty.len >= self.target.profile.map_many_elements
            && self.traffic_of_inputs(value, kernels, MAX_DEPTH) < kernels * ty.bytes()
    }

    /// The least bytes that it takes to give the inputs of `value` to so many `kernels`, beyond what one would read.
    /// It is `u64::MAX` if they should not each compute it.
    fn traffic_of_inputs(&self, value: Value, kernels: u64, depth: usize) -> u64 {
        let node = &self.program.nodes[value];
        if depth == 0 || !is_trivial(&node.op) {
            return u64::MAX;
        }
        let arrays = node.inputs.iter().map(|&input| self.program.base(input));
        let traffic = |array: Value| {
            let Node { op, ty, .. } = &self.program.nodes[array];
            if matches!(op, Op::Input | Op::Part(_)) || self.needed_at[array].is_some() {
                return (kernels - 1) * ty.bytes();
            }
            // To store a shorter value, such as the total of each row, may take a pass of its own.
            let stored = if ty.len >= node.ty.len { kernels * ty.bytes() } else { u64::MAX };
            stored.min(self.traffic_of_inputs(array, kernels, depth - 1))
        };
        let arrays = FxHashSet::from_iter(arrays.filter(|&array| !self.program.is_free(array)));
        arrays.into_iter().map(traffic).fold(0, u64::saturating_add)
    }
}
