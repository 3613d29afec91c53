//! A scan in pieces, for histories that are larger than the GPU.

use super::scan::TracedScan;
use super::tree::unflatten;
use crate::{Array, Result, Scan, Tree};
use std::marker::PhantomData;

/// An iterator over the pieces of a scan, from [`Scan::chunks`].
pub struct Chunks<C, Y> {
    scan: TracedScan,
    carries: Vec<Array>,
    done: usize,
    chunk_steps: usize,
    failed: bool,
    trees: PhantomData<fn() -> (C, Y)>,
}

/// Some consecutive rows of a scan's outputs.
#[non_exhaustive]
pub struct Chunk<Y> {
    /// The rows. Their work has been submitted, so reading them waits only for that.
    pub rows: Y,
    /// How many steps have run, these included.
    pub done: usize,
    /// How many steps there are in all.
    pub total: usize,
}

impl Scan {
    /// Runs the scan `rows` rows of output at a time, with the same results as [`Scan::run`].
    ///
    /// The GPU holds only the chunks that you keep, and all full chunks share one plan. Each says how far the scan has
    /// got. To cancel, stop iterating; [`Chunks::carry`] is then the state to resume from. A reversed scan gives its
    /// last rows first.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let mut chunks = lazuli::Scan::new().length(1000).chunks(300, gpu.scalar(0), (), |c, ()| (&c + 1, c));
    /// let mut history = Vec::new();
    /// for chunk in &mut chunks {
    ///     let chunk = chunk?;
    ///     history.extend(chunk.rows.to_vec::<i32>()?);
    ///     eprintln!("{} of {} steps", chunk.done, chunk.total);
    /// }
    /// assert_eq!((history[999], chunks.carry().item::<i32>()?), (999, 1000));
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn chunks<C: Tree, X: Tree, Y: Tree>(
        self,
        rows: usize,
        init: C,
        xs: X,
        body: impl FnOnce(C, X) -> (C, Y),
    ) -> Chunks<C, Y> {
        assert!(rows > 0, "scan: a chunk needs at least one row");
        let (scan, carries) = self.trace(init, xs, body);
        Chunks {
            scan,
            carries,
            done: 0,
            chunk_steps: rows.saturating_mul(self.thin),
            failed: false,
            trees: PhantomData,
        }
    }
}

impl<C: Tree, Y> Chunks<C, Y> {
    /// The carry after the chunks that have been given so far.
    pub fn carry(&self) -> C {
        unflatten(&self.scan.carry, self.carries.clone())
    }
}

impl<C: Tree, Y: Tree> Iterator for Chunks<C, Y> {
    type Item = Result<Chunk<Y>>;

    fn next(&mut self) -> Option<Self::Item> {
        let total = self.scan.steps;
        if self.failed || self.done == total {
            return None;
        }
        let done = total.min(self.done.saturating_add(self.chunk_steps));
        let (lasts, stacks) = self.scan.run(self.carries.clone(), self.done..done);
        if let Err(error) = self.scan.device.eval_async(lasts.iter().chain(&stacks)) {
            self.failed = true;
            return Some(Err(error));
        }
        (self.carries, self.done) = (lasts, done);
        Some(Ok(Chunk { rows: unflatten(&self.scan.output, stacks), done, total }))
    }
}
