//! The keys and values of the tokens so far.

use crate::{Array, DType, Device};

const FIRST_CAPACITY: usize = 256;

/// What a model remembers of a sequence. Steps write into it in place, and it doubles when it is full.
#[derive(Debug)]
pub struct Cache {
    /// For each layer, keys and values of `[1, kv_heads, capacity, head_dim]`.
    pub(super) layers: Vec<[Array; 2]>,
    pub(super) len: usize,
}

impl Cache {
    pub(super) fn new(device: &Device, layers: usize, kv_heads: usize, head_dim: usize, dtype: DType) -> Self {
        let empty = device.zeros([1, kv_heads, FIRST_CAPACITY, head_dim], dtype);
        Self { layers: vec![[empty.clone(), empty]; layers], len: 0 }
    }

    /// How many tokens it holds.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds no token.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn reserve(&mut self, tokens: usize) {
        for array in self.layers.iter_mut().flatten().filter(|array| array.dim(2) < tokens) {
            *array = array.pad(2, 0, tokens.next_power_of_two() - array.dim(2), 0);
        }
    }
}
