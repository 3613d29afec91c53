//! The gradients of a convolution, which are convolutions, and that of max pooling.

use super::custom_vjp;
use super::tape::{Entry, Pass};
use crate::graph::{Convolution, Pooling};
use crate::ops::{Winners, convolve};
use crate::{Array, DType};

impl Pass<'_> {
    /// The cotangent takes the place of the result among the three factors, and each operand is solved for in turn.
    pub(super) fn convolution(&mut self, convolution: Convolution, entry: &Entry, g: &Array) {
        let values = [0, 1].map(|number| self.tape.value(entry.inputs[number]));
        // As for a product, bf16 can use matrix units on the way back, and a cotangent is often too small for f16.
        let g = g.astype(if values.iter().all(|x| x.dtype() == DType::BF16) { DType::BF16 } else { DType::F32 });
        for (number, result) in convolution.operands().into_iter().enumerate() {
            let back = Convolution { result, cotangent: Some(convolution.result), ..convolution };
            let operands = back.operands().map(|it| if it == convolution.result { &g } else { values[1 - number] });
            self.add(entry.inputs[number], || convolve(back, operands));
        }
    }

    pub(super) fn max_pool(&mut self, pooling: Pooling, entry: &Entry, g: &Array) {
        let largest = self.tape.value(entry.parts[0].expect("it has a cotangent"));
        let winners = Winners::new(pooling, self.tape.value(entry.inputs[0]), largest);
        // Spreading reads overlapping views too, so a second derivative needs its transpose.
        let spread = custom_vjp(g.clone(), |g| winners.spread(&g), |_, _, cotangent| winners.gather(&cotangent));
        self.add(entry.inputs[0], || spread);
    }
}
