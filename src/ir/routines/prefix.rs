//! Running totals across the threads of a workgroup.

use super::Combine;
use crate::ir::{Code, Expr, Statement, Type};

/// Threads look back over their own block of this many, and then over the blocks before it.
const BLOCK: usize = 16;

/// What comes before one thread's value.
///
/// A running total is `before_block + (in_block + x)`, in that order. Each of the two is added up one term after
/// another, so a thread starts at exactly the total at which the one before it ended, whatever the rounding.
pub struct Prefix {
    pub in_block: Expr,
    /// None if a run is one block at most.
    pub before_block: Option<Expr>,
    /// The total of the whole run, if it has several blocks.
    pub total: Option<Expr>,
}

impl Prefix {
    /// The words of workgroup memory that values of `ty` pass through, in a workgroup of `threads`.
    pub fn words(threads: usize, ty: Type) -> usize {
        (threads + threads / BLOCK) * ty.words()
    }

    /// Combines the `own` values of runs of `run` threads, a power of two up to 256. All `threads` must take part.
    ///
    /// It uses workgroup memory from word `of_threads` on, which no thread may still be reading.
    pub fn across(
        code: &mut Code,
        [threads, run]: [usize; 2],
        thread: &Expr,
        own: &Expr,
        nothing: &Expr,
        combine: Combine,
        of_threads: usize,
    ) -> Self {
        let ty = own.ty();
        // The total of the `count` values from a multiple of that, up to `place`, and the total of them all.
        let look_back = |code: &mut Code, start: usize, place: &Expr, count: usize| {
            let (first, position) = (code.name(place / count * count), code.name(place % count));
            let (mut before, mut all) = (nothing.clone(), nothing.clone());
            for other in 0..count {
                let value = code.shared(start, &(&first + other), ty);
                if other + 1 < count {
                    let counted = code.snapshot("counted", Expr::from(other).less(&position).select(&value, nothing));
                    before = code.snapshot("before", combine(before, counted));
                }
                all = code.snapshot("all", combine(all, value));
            }
            (before, all)
        };
        code.share(of_threads, thread, own);
        code.push(Statement::Barrier);
        let (in_block, _) = look_back(code, of_threads, thread, run.min(BLOCK));
        if run <= BLOCK {
            return Self { in_block, before_block: None, total: None };
        }
        let (of_blocks, block) = (of_threads + threads * ty.words(), code.name(thread / BLOCK));
        code.when((thread % BLOCK).equals(BLOCK - 1), |code| {
            let total = code.snapshot("total", combine(in_block.clone(), own.clone()));
            code.share(of_blocks, &block, &total);
        });
        code.push(Statement::Barrier);
        let (before_block, total) = look_back(code, of_blocks, &block, run / BLOCK);
        Self { in_block, before_block: Some(before_block), total: Some(total) }
    }
}
