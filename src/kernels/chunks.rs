//! Operands that are strided views, such as the patches of a convolution, read a chunk at a time.
//!
//! Locating an element of such a view takes divisions. If no chunk crosses the end of its innermost axis, only the
//! first element of each needs them, and the others follow at a fixed step.

use super::Builder;
use super::index::Index;
use crate::graph::Layout;
use crate::program::{Program, Value};

/// A stack of views of a stored value, in which the elements of each chunk are evenly spaced.
pub(super) struct ChunkedView {
    pub base: Value,
    /// Outermost first. Each maps a chunk's number to that in the next view, and the last to a position in `base`.
    layouts: Vec<Layout>,
    /// Whether chunks are consecutive and aligned. Positions in `base` then count whole chunks, and not elements.
    pub is_aligned: bool,
    /// The distance from one element of a chunk to the next.
    pub step: isize,
}

impl ChunkedView {
    /// `value` in chunks of `chunk` elements, if it is such a view.
    pub fn of(program: &Program, mut value: Value, chunk: usize) -> Option<Self> {
        let mut layouts = Vec::new();
        loop {
            let (layout, base) = program.view(value)?;
            let (layout, step) = layout.chunk_starts(chunk)?;
            let whole = layout.in_units(chunk).filter(|_| step == 1);
            let is_aligned = whole.is_some();
            layouts.push(whole.unwrap_or(layout));
            if program.stored[base] {
                return Some(Self { base, layouts, is_aligned, step });
            }
            value = is_aligned.then_some(base)?;
        }
    }

    /// Whether a row of `chunks` has several runs, so that finding a position in it takes a division.
    pub fn has_broken_rows(&self, chunks: usize) -> bool {
        self.layouts.iter().any(|layout| layout.axes.last().is_some_and(|axis| axis.0 < chunks))
    }
}

impl Builder<'_> {
    /// The position in its base of the first element of the chunk of `view` that has this `number`.
    pub(super) fn locate_chunk(&mut self, view: &ChunkedView, number: Index, chunk: usize) -> Index {
        let position = view.layouts.iter().fold(number, |number, layout| self.locate(layout, &number));
        &position * if view.is_aligned { chunk as i64 } else { 1 }
    }
}
