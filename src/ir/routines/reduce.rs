//! Reductions within a thread, a subgroup and a workgroup.

use super::Combine;
use crate::ir::{Code, Expr, Statement, Type};

/// The total of `terms` in one thread, by a tree, so that few of its instructions wait for each other.
pub fn in_pairs(terms: &[Expr], combine: Combine) -> Expr {
    match terms {
        [only] => only.clone(),
        _ => combine(in_pairs(&terms[..terms.len() / 2], combine), in_pairs(&terms[terms.len() / 2..], combine)),
    }
}

/// Sets of a workgroup's threads, each of which combines one value from each of its members.
#[derive(Clone)]
pub struct Exchange {
    pub threads: usize,
    /// The threads of a set, and how far apart they are. Above 16, or with subgroups, the first is a power of two.
    pub members: usize,
    pub spacing: usize,
    /// This thread's number in the workgroup and in its set.
    pub thread: Expr,
    pub member: Expr,
    /// The size of a subgroup, if it is known and members are neighbours. They then exchange within subgroups first.
    pub lanes: Option<usize>,
}

impl Exchange {
    /// The words of workgroup memory that a total of `ty` passes through.
    pub fn words(&self, ty: Type) -> usize {
        let lanes = self.lanes.unwrap_or(1);
        if self.members > lanes { ty.words() * self.threads / lanes } else { 0 }
    }

    /// Gives each member the total of its set's `own` values. All the threads of the workgroup must take part.
    ///
    /// It uses workgroup memory from word `start` on, which no thread may still be reading. If `only_first`, the other
    /// members may return instead.
    pub fn total(&self, code: &mut Code, own: Expr, combine: Combine, start: usize, only_first: bool) -> Expr {
        match self.lanes {
            _ if self.members == 1 => own,
            Some(lanes) => self.through_subgroups(code, own, combine, start, lanes),
            None => self.through_memory(code, own, combine, start, only_first),
        }
    }

    fn through_subgroups(&self, code: &mut Code, own: Expr, combine: Combine, start: usize, lanes: usize) -> Expr {
        // Threads that took different ways through their loads may not have met again without this.
        code.push(Statement::Barrier);
        let in_subgroup = shuffled(code, own, combine, self.members.min(lanes));
        let (parts, subgroup, lane) = (self.members / lanes, &self.thread / lanes, &self.thread % lanes);
        if parts <= 1 {
            return in_subgroup;
        }
        code.when(lane.equals(0), |code| code.share(start, &subgroup, &in_subgroup));
        code.push(Statement::Barrier);
        let first = code.snapshot("first", subgroup / parts * parts + lane % parts);
        let own =
            gathered(code, combine, start, (0..parts).step_by(lanes).map(|other| &first + other), in_subgroup.ty());
        shuffled(code, own, combine, parts.min(lanes))
    }

    fn through_memory(&self, code: &mut Code, own: Expr, combine: Combine, start: usize, only_first: bool) -> Expr {
        let Self { members, spacing, thread, member, .. } = self;
        let (leaders, ty) = ((*members).min(if *members <= 256 { 16 } else { 32 }), own.ty());
        code.share(start, thread, &own);
        code.push(Statement::Barrier);
        if *members > leaders {
            code.when(member.less(leaders), |code| {
                let places = (0..*members).step_by(leaders).map(|other| thread + other * spacing);
                let total = gathered(code, combine, start, places, ty);
                code.share(start, thread, &total);
            });
            code.push(Statement::Barrier);
        }
        if only_first {
            code.return_if(member.differs_from(0));
        }
        let first = code.snapshot("first", thread - member * *spacing);
        let of_leaders =
            |code: &mut Code| gathered(code, combine, start, (0..leaders).map(|leader| &first + leader * spacing), ty);
        if only_first || *members <= 256 {
            return of_leaders(code);
        }
        // With so many members, one more barrier costs less than each of them combining the leaders' totals.
        code.when(member.equals(0), |code| {
            let total = of_leaders(code);
            code.share(start, &first, &total);
        });
        code.push(Statement::Barrier);
        code.shared(start, &first, ty)
    }
}

/// Gives each of `count` neighbouring lanes the total of them all.
fn shuffled(code: &mut Code, own: Expr, combine: Combine, count: usize) -> Expr {
    (0..count.ilog2()).fold(own, |total, bit| {
        let other = Expr::call("subgroupShuffleXor", [total.clone(), (1usize << bit).into()], total.ty());
        let other = code.snapshot("other", other);
        code.snapshot("total", combine(total, other))
    })
}

/// The total of what is at these `places` of workgroup memory.
fn gathered(code: &mut Code, combine: Combine, start: usize, places: impl Iterator<Item = Expr>, ty: Type) -> Expr {
    let parts = Vec::from_iter(places.map(|place| code.shared(start, &place, ty)));
    code.snapshot("total", in_pairs(&parts, combine))
}
