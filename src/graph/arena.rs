//! The nodes of one device, and the counts that free them.

use super::{Inputs, Node, Op, Type};
use rustc_hash::FxHashSet;
use slotmap::SlotMap;

slotmap::new_key_type! {
    /// Names a node. A freed node's id never names another.
    pub struct Id;
}

/// After an evaluation, arrays at the end of a lazy chain this long are evaluated too.
const MAX_UNREAD_DEPTH: u32 = 128;

/// One run of a traced function. Inner traces are greater than outer ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Trace(pub(super) u64);

/// An array was used outside the traced function that made it.
#[derive(Debug)]
pub struct Escaped;

pub(super) struct Entry<P> {
    pub node: Node<Id>,
    pub data: Option<P>,
    /// Public handles to it.
    pub handles: u32,
    /// Nodes that have it as an input.
    pub uses: u32,
    /// Later nodes have greater numbers.
    pub order: u64,
    /// The innermost trace whose parameters it depends on.
    pub trace: Option<Trace>,
    /// Whether it is elementwise work on nothing but constants.
    pub is_constant: bool,
    /// Its outputs, if it has several. They own it, not the other way round, so some may be gone.
    pub parts: Vec<Id>,
    /// Its position in the last list of nodes that was copied out with it.
    pub place: usize,
    /// The longest chain of unevaluated nodes that led here when it was made.
    depth: u32,
    /// Its chain is evaluated unasked from this depth on. It doubles each time that such an evaluation fails.
    depth_limit: u32,
}

/// A graph whose evaluated nodes hold a `P`.
///
/// Nodes name only earlier nodes, so counting references frees everything. Methods hand back the payloads that
/// they let go, for the caller to drop once the arena's lock is released.
pub struct Arena<P> {
    pub(super) entries: SlotMap<Id, Entry<P>>,
    clock: u64,
    open_traces: FxHashSet<Trace>,
    deep: FxHashSet<Id>,
}

impl<P> Default for Arena<P> {
    fn default() -> Self {
        Self { entries: SlotMap::default(), clock: 0, open_traces: FxHashSet::default(), deep: FxHashSet::default() }
    }
}

impl<P> Arena<P> {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn contains(&self, id: Id) -> bool {
        self.entries.contains_key(id)
    }

    pub fn data(&self, id: Id) -> Option<&P> {
        self.entries[id].data.as_ref()
    }

    pub fn is_traced(&self, id: Id) -> bool {
        self.entries[id].trace.is_some()
    }

    fn insert(&mut self, node: Node<Id>, data: Option<P>, trace: Option<Trace>, depth: u32) -> Id {
        self.clock += 1;
        let order = self.clock;
        let is_constant =
            node.op.pointwise_cost().is_some() && node.inputs.iter().all(|&input| self.entries[input].is_constant);
        let limits = node.inputs.iter().map(|&input| self.entries[input].depth_limit);
        let depth_limit = limits.fold(MAX_UNREAD_DEPTH, u32::max);
        self.entries.insert(Entry {
            node,
            data,
            handles: 1,
            uses: 0,
            order,
            trace,
            is_constant,
            parts: Vec::new(),
            place: 0,
            depth,
            depth_limit,
        })
    }

    /// Adds a node that holds `data`, with one handle.
    pub fn leaf(&mut self, ty: Type, data: P) -> Id {
        self.insert(Node::input(ty), Some(data), None, 0)
    }

    /// Adds a parameter of an open trace, with one handle.
    pub fn parameter(&mut self, ty: Type, trace: Trace) -> Id {
        self.insert(Node::input(ty), None, Some(trace), 0)
    }

    /// Adds an operation, with one handle.
    pub fn push(&mut self, node: Node<Id>) -> Result<Id, Escaped> {
        let (mut trace, mut depth) = (None, 0);
        for &input in &node.inputs {
            let input = &self.entries[input];
            if input.trace.is_some_and(|trace| !self.open_traces.contains(&trace)) {
                return Err(Escaped);
            }
            trace = trace.max(input.trace);
            depth = depth.max(input.depth.saturating_add(1));
        }
        for &input in &node.inputs {
            self.entries[input].uses += 1;
        }
        let whole = matches!(node.op, Op::Part(_)).then(|| node.inputs[0]);
        let has_value = trace.is_none() && !node.op.has_parts();
        let id = self.insert(node, None, trace, depth);
        if let Some(whole) = whole {
            self.entries[whole].parts.push(id);
        }
        if has_value && self.is_deep(id) {
            self.deep.insert(id);
        }
        Ok(id)
    }

    pub fn open_trace(&mut self) -> Trace {
        self.clock += 1;
        self.open_traces.insert(Trace(self.clock));
        Trace(self.clock)
    }

    pub fn close_trace(&mut self, trace: Trace) {
        self.open_traces.remove(&trace);
    }

    /// Adds a handle, and says whether the node was still there to take it.
    pub fn retain(&mut self, id: Id) -> bool {
        self.entries.get_mut(id).map(|entry| entry.handles += 1).is_some()
    }

    /// Drops one handle, and frees whatever only it kept alive.
    #[must_use]
    pub fn release(&mut self, id: Id) -> Vec<P> {
        let entry = &mut self.entries[id];
        entry.handles -= 1;
        let mut freed = Vec::new();
        if entry.handles == 0 {
            self.deep.remove(&id);
            let inputs = self.remove_if_unused(id, &mut freed);
            self.unuse(inputs, &mut freed);
        }
        freed
    }

    /// Gives a node its value, and lets go of its inputs. The node may have been freed in the meantime.
    pub fn commit(&mut self, id: Id, data: P, freed: &mut Vec<P>) {
        let Some(entry) = self.entries.get_mut(id) else { return freed.push(data) };
        freed.extend(entry.data.replace(data));
        (entry.depth, entry.depth_limit, entry.is_constant) = (0, MAX_UNREAD_DEPTH, false);
        let ty = entry.node.ty;
        let inputs = std::mem::replace(&mut entry.node, Node::input(ty)).inputs;
        self.deep.remove(&id);
        self.unuse(inputs, freed);
    }

    /// The ends of the long lazy chains, in order, each once and with a new handle.
    pub fn take_deep(&mut self) -> Vec<Id> {
        let mut ends: Vec<Id> = std::mem::take(&mut self.deep).into_iter().collect();
        ends.sort_unstable_by_key(|&id| self.entries[id].order);
        for &id in &ends {
            self.entries[id].handles += 1;
        }
        ends
    }

    /// Notes that evaluating `id` failed. Nothing that is made from its chain is evaluated unasked until the chain is
    /// twice as long, so all the attempts together take a time that is linear in its length.
    pub fn postpone(&mut self, id: Id) {
        let (limit, mut pending) = (self.entries[id].depth.saturating_mul(2), vec![id]);
        while let Some(id) = pending.pop() {
            let entry = &mut self.entries[id];
            if entry.data.is_none() && entry.depth_limit < limit {
                entry.depth_limit = limit;
                pending.extend(&entry.node.inputs);
                self.deep.remove(&id);
            }
        }
    }

    /// Whether `id` is at the end of a chain that is long enough to be evaluated unasked.
    pub fn is_deep(&self, id: Id) -> bool {
        self.entries[id].depth >= self.entries[id].depth_limit
    }

    /// A work list, not recursion: chains can be millions of nodes long.
    fn unuse(&mut self, mut pending: Inputs<Id>, freed: &mut Vec<P>) {
        while let Some(id) = pending.pop() {
            self.entries[id].uses -= 1;
            pending.extend(self.remove_if_unused(id, freed));
        }
    }

    fn remove_if_unused(&mut self, id: Id, freed: &mut Vec<P>) -> Inputs<Id> {
        let Entry { handles: 0, uses: 0, .. } = self.entries[id] else { return Inputs::new() };
        let entry = self.entries.remove(id).expect("it was just read");
        freed.extend(entry.data);
        entry.node.inputs
    }
}
