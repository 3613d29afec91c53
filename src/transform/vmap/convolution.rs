//! Convolution and pooling for all lanes at once.

use super::rules::{Batcher, Lanes};
use crate::Array;
use crate::graph::{Convolution, Factor, Pooling};
use crate::ops::{convolve, max_pool};

impl Batcher {
    /// Lanes that share their weights make a larger batch. Otherwise each lane has groups of its own.
    pub(super) fn convolution(&self, one: Convolution, inputs: &[Lanes]) -> Array {
        if let (Factor::Weights, Lanes::Shared(weights)) = (one.operands()[1], &inputs[1]) {
            let all = Convolution { batch: self.lanes * one.batch, ..one };
            return convolve(all, [&self.spread(&inputs[0]), weights]).flatten();
        }
        let group_axis = |factor: Factor| if factor == Factor::Weights { 0 } else { 3 };
        let operands = [0, 1].map(|number| {
            let factor = one.operands()[number];
            let shape = [&[self.lanes], &one.shape(factor)[..]].concat();
            self.spread(&inputs[number]).shaped(&shape).move_axis(0, group_axis(factor))
        });
        let result = convolve(Convolution { groups: self.lanes * one.groups, ..one }, operands.each_ref());
        let axis = group_axis(one.result);
        result.shaped(&result.shape_with(axis as usize, &[self.lanes, one.groups])).move_axis(axis, 0).flatten()
    }

    pub(super) fn max_pool(&self, one: Pooling, x: &Lanes) -> Array {
        max_pool(Pooling { batch: self.lanes * one.batch, ..one }, &self.spread(x)).flatten()
    }
}
