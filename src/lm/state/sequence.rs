//! The pages of one sequence, now and at a few earlier lengths.

use super::{Kind, Layout};
use std::ops::Range;

/// How many states a sequence keeps from the ends of the pieces of its prompts, to go back to.
const KEPT_SNAPSHOTS: usize = 2;

/// Consecutive pages of a sequence.
#[derive(Clone, Debug, Default)]
pub struct Pages {
    /// How many of the sequence's pages come before these.
    pub first: usize,
    /// Where each is in the store.
    pub numbers: Vec<u32>,
}

impl Pages {
    /// The sequence's pages in `range`, if these are among them.
    fn only(&self, range: Range<usize>) -> Option<Self> {
        let numbers = self.numbers.get(range.start.checked_sub(self.first)?..range.end - self.first)?;
        Some(Self { first: range.start, numbers: numbers.to_vec() })
    }
}

/// The state after the first `len` tokens of a sequence.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub len: usize,
    /// Of each [`Kind`].
    pub pages: [Pages; 3],
    /// Whether it is worth keeping when later ones exist.
    pub is_landmark: bool,
}

impl Snapshot {
    /// The state after the first `len` of its tokens, if that can be had from it.
    pub fn at(&self, len: usize, layout: &Layout) -> Option<Self> {
        if len > self.len || len < self.len && layout.has(Kind::Recurrent) {
            return None;
        }
        let [full, window, recurrent] =
            Kind::ALL.map(|kind| self.pages[kind as usize].only(layout.needed_pages(kind, len)));
        Some(Self { len, pages: [full?, window?, recurrent?], is_landmark: self.is_landmark })
    }
}

#[derive(Clone, Debug, Default)]
pub struct Sequence {
    /// Its state may lag behind these, and while a generation runs ahead it may be for more.
    pub tokens: Vec<u32>,
    /// From the shortest to the current one.
    snapshots: Vec<Snapshot>,
    /// How many tokens it was last found to have in common with another sequence. A window or a recurrence cannot go
    /// back there later, so a piece of its prompt ends there, and that state is kept for further sequences to share.
    pub branch: usize,
    /// Whether its state is that of a long sequence: see [`Layout::long_after`].
    pub is_long: bool,
    /// Whether it is known that no other sequence needs the rest of its last page.
    pub owns_last_page: bool,
    /// When it was last stepped, by the pool's count of steps.
    pub last_used: u64,
}

impl Sequence {
    /// How many tokens its state is for.
    pub fn computed(&self) -> usize {
        self.snapshots.last().map_or(0, |snapshot| snapshot.len)
    }

    pub fn current(&self) -> Snapshot {
        self.snapshots.last().cloned().unwrap_or_default()
    }

    /// The state for as many of the first `len` tokens as can be had without computing anything.
    pub fn best_within(&self, len: usize, layout: &Layout) -> Snapshot {
        let candidates = self.snapshots.iter().filter_map(|snapshot| snapshot.at(len.min(snapshot.len), layout));
        candidates.max_by_key(|snapshot| snapshot.len).unwrap_or_default()
    }

    /// Lets go of the state for all but the first `len` tokens, and of more if it must.
    pub fn rewind(&mut self, len: usize, layout: &Layout) {
        if self.computed() > len {
            let best = self.best_within(len, layout);
            self.snapshots.retain(|snapshot| snapshot.len < best.len);
            self.snapshots.push(best);
            self.owns_last_page = false;
        }
    }

    /// Takes a state that comes from elsewhere in the place of all its own.
    pub fn replace(&mut self, snapshot: Snapshot) {
        (self.snapshots, self.owns_last_page) = (vec![snapshot], false);
    }

    /// Adds the state after a step. The one before stays, since a generation runs a step ahead of its reader.
    pub fn advance(&mut self, snapshot: Snapshot, layout: &Layout) {
        if layout.can_rewind_anywhere() {
            self.snapshots.clear();
        }
        let previous = self.snapshots.pop();
        self.snapshots.retain(|snapshot| snapshot.is_landmark || snapshot.len == self.branch);
        let older = ..self.snapshots.len().saturating_sub(KEPT_SNAPSHOTS);
        self.snapshots.extract_if(older, |snapshot| snapshot.len != self.branch).for_each(drop);
        self.snapshots.extend(previous.into_iter().chain([snapshot]));
        self.owns_last_page = true;
    }

    pub fn forget_earlier_states(&mut self) {
        self.snapshots.drain(..self.snapshots.len().saturating_sub(1));
    }

    /// Each page of `kind` that it holds, perhaps several times.
    pub fn pages(&self, kind: Kind) -> impl Iterator<Item = u32> {
        self.snapshots.iter().flat_map(move |snapshot| snapshot.pages[kind as usize].numbers.iter().copied())
    }

    pub fn renumber(&mut self, kind: Kind, new_number: impl Fn(u32) -> u32) {
        let pages = self.snapshots.iter_mut().flat_map(|snapshot| &mut snapshot.pages[kind as usize].numbers);
        pages.for_each(|page| *page = new_number(*page));
    }
}
