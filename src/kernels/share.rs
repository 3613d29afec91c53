//! The elements of a run that one thread of a reduction takes.

use super::Builder;
use super::index::Index;
use crate::ir::Expr;
use crate::program::{ReduceShape, Runs};

/// Consecutive elements of a run.
pub struct Chunk {
    /// The position of the first in the whole input.
    pub first: Index,
    /// Whether it is inside the run, if it may not be. If it is not, it repeats the last that is.
    pub exists: Option<Expr>,
}

/// Every `threads_per_run`th chunk of a run, from that of the thread's own number on.
pub struct Share {
    runs: Runs,
    shape: ReduceShape,
    /// The position of the run's row, the run's number in that, and how many chunks the run has.
    row_start: Index,
    part: Index,
    len: Expr,
    member: Expr,
    /// All its chunks, if they stay in registers.
    resident: Option<Vec<Chunk>>,
}

impl Share {
    pub fn new(
        b: &mut Builder,
        runs: Runs,
        shape: ReduceShape,
        [row_start, part]: [Index; 2],
        len: Expr,
        member: &Expr,
    ) -> Self {
        let mut share = Self { runs, shape, row_start, part, len, member: member.clone(), resident: None };
        share.resident = shape.resident.map(|inside| share.chunks(b, member, shape.chunks, inside));
        share
    }

    /// `count` of its chunks from the number `first` on, of which so many are sure to be `inside` the run.
    fn chunks(&self, b: &mut Builder, first: &Expr, count: usize, inside: usize) -> Vec<Chunk> {
        let ReduceShape { threads_per_run, width, .. } = self.shape;
        let chunk = |item: usize| {
            let wanted = first + item * threads_per_run;
            let exists = (item >= inside).then(|| b.code.snapshot("exists", wanted.less(&self.len)));
            let number = b.code.snapshot("chunk", if item < inside { wanted } else { wanted.min(&self.len - 1) });
            Chunk { first: &self.in_row(b, &number) * (width * self.runs.rows.inner) as i64 + &self.row_start, exists }
        };
        (0..count).map(chunk).collect()
    }

    /// The number in the row of the chunk that has this `number` in the run.
    fn in_row(&self, b: &mut Builder, number: &Expr) -> Index {
        let [in_run, in_row] = [self.runs.run, self.runs.rows.len].map(|len| len / self.shape.width);
        let number = &self.part * in_run as i64 + &b.variable(number, 0..in_run);
        if self.runs.per_row() == 1 {
            return number;
        }
        // The last run may be short. Views need no division to find the row once they know that it ends there.
        let ((least, most), number) = (b.bounds(&number), b.computed(&number));
        b.variable(&number, least as usize..in_row.min(most as usize + 1))
    }

    /// Calls `write` for all its chunks if they are resident. Otherwise it calls it for those of each trip of a loop:
    /// several at a time while that many are left, and then one.
    pub fn each(&self, b: &mut Builder, write: impl Fn(&mut Builder, &[Chunk])) {
        if let Some(chunks) = &self.resident {
            return write(b, chunks);
        }
        let ReduceShape { threads_per_run, width, chunks, .. } = self.shape;
        let at = b.code.variable("k", self.member.clone());
        let mut left = (self.runs.run / width).div_ceil(threads_per_run);
        for count in [chunks, 1].into_iter().skip(usize::from(chunks == 1)) {
            b.repeat_while((&at + (count - 1) * threads_per_run).less(&self.len), left / count, |b| {
                let chunks = self.chunks(b, &at, count, count);
                write(b, &chunks);
                b.code.assign(&at, &at + count * threads_per_run);
            });
            left = count - 1;
        }
    }
}
