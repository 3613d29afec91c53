//! Closed graphs: the bodies of loops and compiled calls, and the snapshot that an evaluation compiles.

use super::{Op, Type};
use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;
use std::hash::{BuildHasher, Hash, Hasher};

/// Most nodes have few, and allocating for them is much of what building and evaluating a graph costs the host.
pub type Inputs<I = usize> = SmallVec<[I; 2]>;

/// An operation on earlier nodes, which `I` names.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Node<I = usize> {
    pub op: Op,
    pub inputs: Inputs<I>,
    pub ty: Type,
}

impl<I> Node<I> {
    pub fn input(ty: Type) -> Self {
        Self { op: Op::Input, inputs: Inputs::new(), ty }
    }
}

/// A graph that owns no array. Its first `params` nodes are its parameters.
#[derive(Debug, Eq)]
pub struct Function {
    digest: u64,
    pub params: usize,
    pub nodes: Vec<Node>,
    pub results: Vec<usize>,
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        // `==` would call `memcmp` for each empty list of inputs, which is very slow on some CPUs.
        let same = |(a, b): (&Node, &Node)| a.op == b.op && a.ty == b.ty && a.inputs.iter().eq(&b.inputs);
        (self.digest, self.params, self.nodes.len(), &self.results)
            == (other.digest, other.params, other.nodes.len(), &other.results)
            && self.nodes.iter().zip(&other.nodes).all(same)
    }
}

impl Hash for Function {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.digest);
    }
}

impl Function {
    pub fn new(params: usize, nodes: Vec<Node>, results: Vec<usize>) -> Self {
        Self { digest: FxBuildHasher.hash_one((params, &nodes, &results)), params, nodes, results }
    }

    /// The function of fewer parameters, in which parameter `i` has become parameter `places[i]`. New places count up.
    pub fn with_params_merged(self, places: &[usize]) -> Self {
        let mut nodes = Vec::new();
        for (param, &place) in self.nodes.iter().zip(places) {
            nodes.extend((place == nodes.len()).then(|| param.clone()));
        }
        let params = nodes.len();
        let moved = |node: usize| places.get(node).copied().unwrap_or_else(|| node - self.params + params);
        let rest = self.nodes.into_iter().skip(self.params);
        nodes.extend(rest.map(|node| Node { inputs: node.inputs.into_iter().map(moved).collect(), ..node }));
        Self::new(params, nodes, self.results.into_iter().map(moved).collect())
    }

    pub fn result_types(&self) -> impl Iterator<Item = Type> {
        self.results.iter().map(|&result| self.nodes[result].ty)
    }

    /// What is needed to compute the `wanted` results.
    pub fn needs(&self, wanted: &[bool]) -> Needs {
        let mut needs = Needs { nodes: vec![false; self.nodes.len()], results: FxHashMap::default() };
        for (&result, &wanted) in self.results.iter().zip(wanted) {
            needs.nodes[result] |= wanted;
        }
        for (index, node) in self.nodes.iter().enumerate().rev() {
            if !needs.nodes[index] || node.ty.len == 0 {
                continue;
            }
            if let Op::Part(part) = node.op
                && let Some(callee) = self.nodes[node.inputs[0]].callee()
            {
                needs.results.entry(node.inputs[0]).or_insert_with(|| vec![false; callee.results.len()])[part] = true;
            }
            let used = match (&node.op, needs.results.get_mut(&index)) {
                (Op::Call(callee, _), Some(wanted)) => callee.needs(wanted).nodes,
                (Op::Loop(callee), Some(wanted)) => callee.needs(wanted),
                _ => Vec::new(),
            };
            for (position, &input) in node.inputs.iter().enumerate() {
                needs.nodes[input] |= used.get(position).is_none_or(|&used| used);
            }
        }
        needs
    }
}

impl Node {
    pub fn callee(&self) -> Option<&Function> {
        match &self.op {
            Op::Call(function, _) => Some(function),
            Op::Loop(repeated) => Some(&repeated.body),
            _ => None,
        }
    }
}

/// The part of a function that some of its results depend on.
pub struct Needs {
    pub nodes: Vec<bool>,
    /// For each call and loop, the results of its function that have to be computed.
    pub results: FxHashMap<usize, Vec<bool>>,
}

/// How often a loop's body runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Trips {
    /// Once for each step below `steps`.
    Counted { steps: usize, reverse: bool },
    /// For as long as the first carry, a bool, is true.
    While,
}

/// A body that takes `step, carries..., captures...` and gives `carries..., rows...`.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Loop {
    pub body: Function,
    pub carries: usize,
    pub trips: Trips,
}

impl Loop {
    /// Adds to `wanted` the carries that feed it, and says which of the loop's inputs are then used.
    fn needs(&self, wanted: &mut [bool]) -> Vec<bool> {
        wanted[0] |= self.trips == Trips::While;
        loop {
            let mut used = self.body.needs(wanted).nodes[1..self.body.params].to_vec();
            if !join(&mut wanted[..self.carries], &mut used) {
                return used;
            }
        }
    }
}

/// Sets each of `known` and its partner in `found` if either is set, and says whether `known` gained any.
pub fn join(known: &mut [bool], found: &mut [bool]) -> bool {
    known.iter_mut().zip(found).fold(false, |grew, (known, found)| {
        let is_new = *found && !*known;
        *known |= *found;
        *found = *known;
        grew || is_new
    })
}
