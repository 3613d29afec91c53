//! Which checks an evaluated array still has to pass.
//!
//! Evaluation does not wait for the GPU, so an array may be used before anyone knows whether its indices were good.
//! It therefore lists the checks that it depends on, passes them to its descendants, and consults them when read.

use crate::Result;
use crate::graph::Function;
use crate::runtime::Status;
use std::sync::Arc;

/// Statuses, each with the sites that matter. Nearly always empty.
#[derive(Clone, Default)]
pub struct Suspicion(Vec<(Arc<Status>, u64)>);

impl Suspicion {
    /// Waits for the checks, and gives the first that failed.
    pub fn verdict(&self) -> Result<()> {
        self.0.iter().try_for_each(|(status, sites)| status.check(*sites))
    }

    pub fn add(&mut self, status: &Arc<Status>, sites: u64) {
        match self.0.iter_mut().find(|known| Arc::ptr_eq(&known.0, status)) {
            Some(known) => known.1 |= sites,
            None if sites != 0 => self.0.push((status.clone(), sites)),
            None => {}
        }
    }

    /// Without the checks that have passed, and with only the first that has failed.
    fn unsettled(&self) -> Self {
        let (arrived, pending): (Vec<_>, Vec<_>) = self.0.iter().cloned().partition(|(status, _)| status.has_arrived());
        Self(
            arrived
                .into_iter()
                .find(|(status, sites)| status.check(*sites).is_err())
                .map_or(pending, |failed| vec![failed]),
        )
    }

    /// What each result of `function` inherits from its parameters.
    pub fn inherited<'a>(function: &Function, params: impl Iterator<Item = Option<&'a Self>>) -> Vec<Self> {
        let mut nodes: Vec<Self> = params.map(|param| param.map(Self::unsettled).unwrap_or_default()).collect();
        for node in &function.nodes[function.params..] {
            let mut merged = Self::default();
            node.inputs
                .iter()
                .flat_map(|&input| &nodes[input].0)
                .for_each(|(status, sites)| merged.add(status, *sites));
            nodes.push(merged);
        }
        function.results.iter().map(|&result| nodes[result].clone()).collect()
    }
}
