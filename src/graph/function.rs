//! Closed graphs: the bodies of loops and compiled calls, and the snapshot that an evaluation compiles.

use super::{Callee, Op, Type};
use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;
use std::hash::{BuildHasher, Hash, Hasher};
use std::panic::Location;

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
#[derive(Clone, Debug, Eq)]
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

    /// Which results depend on the `marked` parameters.
    pub fn dependent_results(&self, marked: &[bool]) -> Vec<bool> {
        // For each node, whether its value does, or each of its parts.
        let mut all = Vec::from_iter(marked.iter().map(|&marked| vec![marked]));
        for node in &self.nodes[self.params..] {
            let inputs = Vec::from_iter(node.inputs.iter().map(|&input| all[input][0]));
            all.push(match &node.op {
                Op::Part(part) => vec![all[node.inputs[0]].get(*part).copied().unwrap_or(inputs[0])],
                Op::Call(callee, Callee::Plain) => callee.dependent_results(&inputs),
                Op::Loop(repeated) => repeated.dependence(&inputs).1,
                _ => vec![inputs.contains(&true)],
            });
        }
        self.results.iter().map(|&result| all[result][0]).collect()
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
    /// For as long as any element of the first carry, the condition, is true, and `most` times at most. It has no rows.
    ///
    /// The body is masked: where the condition is false it changes no carry, fails no check and enters no inner loop.
    /// So a step too many is harmless, and the lanes of a `vmap` can stop at different times.
    While { most: Option<usize> },
}

impl Trips {
    /// A branch is a loop that runs once or not at all.
    pub const IF: Self = Self::While { most: Some(1) };
    /// A single step.
    pub const ONCE: Self = Self::Counted { steps: 1, reverse: false };

    /// The most steps that it takes, if there is a bound.
    pub fn most(self) -> Option<usize> {
        match self {
            Self::Counted { steps, .. } => Some(steps),
            Self::While { most } => most,
        }
    }

    pub fn has_condition(self) -> bool {
        matches!(self, Self::While { .. })
    }
}

/// A body that takes `step, carries..., captures...` and gives `carries..., rows...`.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Loop {
    pub body: Function,
    pub carries: usize,
    pub trips: Trips,
    /// Where the user wrote it.
    pub site: &'static Location<'static>,
}

impl Loop {
    /// The types of the last carries and of the stacks.
    pub fn output_types(&self) -> impl Iterator<Item = Type> {
        let copies = |output: usize| if output < self.carries { 1 } else { self.trips.most().unwrap_or(0) };
        self.body.result_types().enumerate().map(move |(output, ty)| Type { len: ty.len * copies(output), ..ty })
    }

    /// Which parameters of the body depend at some step on the `marked` inputs of the loop, and which outputs do.
    pub fn dependence(&self, marked: &[bool]) -> (Vec<bool>, Vec<bool>) {
        let mut params = [&[false], marked].concat();
        loop {
            let mut outputs = self.body.dependent_results(&params);
            if !join(&mut params[1..=self.carries], &mut outputs) {
                return (params, outputs);
            }
        }
    }

    /// Adds to `wanted` the carries that feed it, and says which of the loop's inputs are then used.
    fn needs(&self, wanted: &mut [bool]) -> Vec<bool> {
        wanted[0] |= self.trips.has_condition();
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
