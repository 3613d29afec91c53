//! The passes that a kernel of several reductions makes over its runs.

use super::{Group, Program, Value};
use rustc_hash::FxHashMap;

/// Counts the passes that have to end before a group can compute a value.
struct Passes<'a> {
    program: &'a Program,
    group: &'a Group,
    known: FxHashMap<Value, usize>,
}

impl<'a> Passes<'a> {
    fn new(program: &'a Program, group: &'a Group) -> Self {
        Self { program, group, known: FxHashMap::default() }
    }

    fn before(&mut self, value: Value) -> usize {
        if let Some(&known) = self.known.get(&value) {
            return known;
        }
        if self.program.stored[value] && self.group.results().all(|result| result != value) {
            return 0;
        }
        let inputs = self.program.nodes[value].inputs.iter().map(|&input| self.before(input)).max().unwrap_or(0);
        let passes = inputs + usize::from(self.group.stages().contains(&value));
        self.known.insert(value, passes);
        passes
    }
}

impl Group {
    /// Its stages, in phases. Those of a phase need only the totals of earlier phases, so they share one pass.
    pub fn phases(&self, program: &Program) -> Vec<Vec<Value>> {
        let (mut passes, mut phases) = (Passes::new(program, self), Vec::<Vec<Value>>::new());
        for &stage in self.stages() {
            let number = passes.before(stage) - 1;
            phases.resize(phases.len().max(number + 1), Vec::new());
            phases[number].push(stage);
        }
        phases
    }

    /// Whether any of `values` needs a total of the last of its phases.
    pub fn needs_last_phase(&self, program: &Program, values: &[Value]) -> bool {
        let (mut passes, phases) = (Passes::new(program, self), self.phases(program).len());
        values.iter().any(|&value| passes.before(value) == phases)
    }
}
