//! What a model remembers of a sequence.

use crate::nn::KvCache;
use crate::{Array, WeakArray};

/// The tokens that a new cache has room for.
pub(super) const FIRST_CAPACITY: usize = 256;

/// The tokens so far, with their keys and values. Steps write into it in place, and it doubles when it is full.
///
/// A call that fails leaves it as it was, and no larger.
#[derive(Debug)]
pub struct Cache {
    pub(super) layers: Vec<KvCache>,
    pub(super) tokens: Vec<u32>,
    /// For each step that may not have run yet, oldest first: how many tokens came before it, and the layers that it
    /// found.
    pending: Vec<(usize, Vec<[WeakArray; 2]>)>,
}

/// The length and the capacity of a cache before a call.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    len: usize,
    capacity: usize,
}

impl Cache {
    /// An empty cache, with layers of the shapes that are `like`.
    pub(super) fn new(like: &[KvCache]) -> Self {
        let empty = |layer: &KvCache| KvCache { keys: layer.keys.zeros_like(), values: layer.values.zeros_like() };
        Self { layers: like.iter().map(empty).collect(), tokens: Vec::new(), pending: Vec::new() }
    }

    /// How many tokens it holds.
    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Whether it holds no token.
    pub fn is_empty(&self) -> bool {
        self.tokens.is_empty()
    }

    /// The tokens that it holds.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Forgets all but the first `len` tokens, and the work for the others if that has not run.
    ///
    /// If a quarter of its room would now do, it shrinks when it is next used.
    pub fn truncate(&mut self, len: usize) {
        self.forget(len);
        let needed = self.len().next_power_of_two().max(FIRST_CAPACITY);
        if 4 * needed <= self.capacity() {
            self.shrink(needed);
        }
    }

    fn capacity(&self) -> usize {
        self.layers[0].keys.dim(2)
    }

    fn forget(&mut self, len: usize) {
        self.tokens.truncate(len);
        let forgotten = self.pending.split_off(self.pending.partition_point(|step| step.0 < self.tokens.len()));
        let upgrade =
            |[keys, values]: &[WeakArray; 2]| Some(KvCache { keys: keys.upgrade()?, values: values.upgrade()? });
        if let Some(layers) = forgotten.iter().find_map(|step| step.1.iter().map(upgrade).collect()) {
            self.layers = layers;
        }
    }

    fn shrink(&mut self, capacity: usize) {
        let is_empty = self.is_empty();
        for array in self.layers.iter_mut().flat_map(|layer| [&mut layer.keys, &mut layer.values]) {
            let kept = array.slice(2, ..capacity);
            *array = if is_empty { kept.zeros_like() } else { kept };
        }
    }

    /// Makes room for `len` tokens in all, for a step that is about to be added.
    pub(super) fn begin_step(&mut self, len: usize) {
        self.pending.retain(|step| step.1[0][0].is_alive());
        let found = self.layers.iter().map(|layer| [&layer.keys, &layer.values].map(Array::downgrade));
        self.pending.push((self.tokens.len(), found.collect()));
        self.layers.iter_mut().for_each(|layer| layer.reserve(len));
    }

    pub(super) fn mark(&self) -> Mark {
        Mark { len: self.len(), capacity: self.capacity() }
    }

    /// Takes back all that has happened since `mark`.
    pub(super) fn roll_back(&mut self, mark: Mark) {
        self.forget(mark.len);
        if self.capacity() > mark.capacity {
            self.shrink(mark.capacity);
            // One at a time, since memory may be short. Any that fails is copied when it is next used.
            for array in self.layers.iter().flat_map(|layer| [&layer.keys, &layer.values]).filter(|_| mark.len > 0) {
                let _ = array.eval_async();
            }
        }
    }
}
