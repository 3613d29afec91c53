//! What a model remembers of a sequence.

use crate::nn::KvCache;

/// The keys and values of the tokens so far. Steps write into it in place, and it doubles when it is full.
#[derive(Debug)]
pub struct Cache {
    pub(super) layers: Vec<KvCache>,
    pub(super) len: usize,
}

impl Cache {
    /// How many tokens it holds.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds no token.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Forgets all but the first `len` tokens. It costs nothing.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }
}
