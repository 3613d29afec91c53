//! Sequences that share a store, and which pages each of them gets.
//!
//! Nothing counts references. A page is free if no sequence lists it, so none can leak.

use super::addresses::Row;
use super::sequence::Sequence;
use super::store::Store;
use super::{Addresses, Kind, Layout, PAGE_SIZE, Pages, Snapshot};
use crate::{Array, Device, Error, Pending, Result};
use slotmap::SlotMap;
use std::sync::Arc;

slotmap::new_key_type! { pub struct SequenceId; }

/// The fewest pages of a kind that a store in use has.
const FIRST_PAGES: usize = 4;
/// A shorter prefix is computed again, which costs less than copying the page that it ends in.
const MIN_SHARED_TOKENS: usize = 16;

pub struct Pool {
    store: Store,
    sequences: SlotMap<SequenceId, Sequence>,
    max_bytes: Option<u64>,
    steps: u64,
}

impl Pool {
    pub fn new(device: &Device, layout: &Arc<Layout>, max_bytes: Option<u64>) -> Self {
        Self { store: Store::new(device, layout), sequences: SlotMap::default(), max_bytes, steps: 0 }
    }

    pub fn layout(&self) -> Arc<Layout> {
        self.store.layout.clone()
    }

    /// A new sequence, which is a copy of `original` if there is one.
    pub fn add(&mut self, original: Option<SequenceId>) -> SequenceId {
        let mut sequence = original.map(|id| self.sequences[id].clone()).unwrap_or_default();
        sequence.owns_last_page = false;
        self.sequences.insert(sequence)
    }

    pub fn remove(&mut self, id: SequenceId) {
        self.sequences.remove(id);
        if self.sequences.values().all(|sequence| sequence.computed() == 0) {
            self.store = Store::new(&self.store.device, &self.store.layout);
        }
    }

    /// How many tokens the state of a sequence is for.
    pub fn computed(&self, id: SequenceId) -> usize {
        self.sequences[id].computed()
    }

    /// Forgets all but the first `len` tokens of a sequence.
    pub fn truncate(&mut self, id: SequenceId, len: usize) {
        let sequence = &mut self.sequences[id];
        sequence.tokens.truncate(len);
        sequence.branch = if sequence.branch <= len { sequence.branch } else { 0 };
        sequence.rewind(sequence.tokens.len(), &self.store.layout);
    }

    /// Adds a token that a generation has already fed to the model.
    pub fn confirm(&mut self, id: SequenceId, token: u32) {
        self.sequences[id].tokens.push(token);
    }

    /// Adds `tokens` to a sequence, which takes what state it can from others. At least its `last` so many tokens stay
    /// to be computed.
    pub fn extend(&mut self, id: SequenceId, tokens: &[u32], last: usize) {
        let (layout, sequence) = (&self.store.layout, &mut self.sequences[id]);
        let most = sequence.tokens.len() + tokens.len() - last;
        let is_long = layout.is_long(most + last);
        sequence.rewind(if is_long == sequence.is_long { most.min(sequence.tokens.len()) } else { 0 }, layout);
        sequence.tokens.extend(tokens);
        sequence.is_long = is_long;

        let sequence = &self.sequences[id];
        let least = sequence.computed() + MIN_SHARED_TOKENS;
        let others =
            self.sequences.values().filter(|other| least <= most.min(other.computed()) && other.is_long == is_long);
        let shared = Vec::from_iter(others.map(|other| {
            let common = other.tokens.iter().zip(&sequence.tokens[..most]).take_while(|(a, b)| a == b).count();
            (common, other.best_within(common, layout))
        }));
        let (sequence, longest) = (&mut self.sequences[id], shared.iter().map(|(common, _)| *common).max());
        if let Some(common) = longest.filter(|&common| common >= least && !layout.can_rewind_anywhere()) {
            sequence.branch = common;
        }
        let best = shared.into_iter().map(|(_, snapshot)| snapshot).max_by_key(|snapshot| snapshot.len);
        if let Some(best) = best.filter(|snapshot| snapshot.len >= least) {
            sequence.replace(best);
        }
    }

    /// The length at which a piece of a sequence's prompt should end, if there is one ahead: see [`Sequence::branch`].
    pub fn branch_ahead(&self, id: SequenceId) -> Option<usize> {
        Some(self.sequences[id].branch).filter(|&branch| branch > self.computed(id))
    }

    /// Whether the state of a sequence would be of no use once it has one more token.
    pub fn turns_long(&self, id: SequenceId) -> bool {
        let sequence = &self.sequences[id];
        self.store.layout.is_long(sequence.computed() + 1) != sequence.is_long
    }

    /// Refuses a sequence of `len` tokens if its keys and values alone would pass the limit.
    pub fn check_fits(&self, len: usize) -> Result<()> {
        let layout = &self.store.layout;
        let bytes = Kind::ALL
            .map(|kind| layout.needed_pages(kind, len).len() as u64 * layout.page_bytes(kind))
            .iter()
            .sum::<u64>();
        match self.max_bytes.filter(|&limit| bytes > limit) {
            Some(limit) => {
                Err(Error::Invalid(format!("{len} tokens need {bytes} bytes of cache, and the limit is {limit}")))
            }
            None => Ok(()),
        }
    }

    /// Lets go of all the state of a sequence, which keeps its tokens.
    pub fn evict(&mut self, id: SequenceId) {
        self.sequences[id].rewind(0, &self.store.layout);
    }

    /// Of the sequences that have state and are not `busy`, the one that was used longest ago.
    pub fn least_used(&self, busy: &[SequenceId]) -> Option<SequenceId> {
        let idle = self.sequences.iter().filter(|(id, sequence)| sequence.computed() > 0 && !busy.contains(id));
        idle.min_by_key(|(_, sequence)| sequence.last_used).map(|(id, _)| id)
    }

    pub fn forget_earlier_states(&mut self, id: SequenceId) {
        self.sequences[id].forget_earlier_states();
    }

    /// Gives back the memory of pages that are not in use, down to a power of two. Says whether there was any.
    pub fn shrink(&mut self) -> bool {
        let shrunk = Kind::ALL.map(|kind| {
            let used = self.used(kind).len();
            let capacity = if used == 0 { 0 } else { used.next_power_of_two().max(FIRST_PAGES) };
            capacity < self.store.capacity(kind) && self.resize(kind, capacity).is_ok()
        });
        shrunk.contains(&true)
    }

    /// The pages of `kind` that some sequence holds, in order.
    fn used(&self, kind: Kind) -> Vec<u32> {
        let mut is_used = vec![false; self.store.capacity(kind)];
        self.sequences
            .values()
            .flat_map(|sequence| sequence.pages(kind))
            .for_each(|page| is_used[page as usize] = true);
        (0..is_used.len() as u32).filter(|&page| is_used[page as usize]).collect()
    }

    /// The first `count` pages of `kind` that no sequence holds.
    fn free(&self, kind: Kind, count: usize) -> Vec<u32> {
        let used = if count == 0 { Vec::new() } else { self.used(kind) };
        (0..).filter(|page| used.binary_search(page).is_err()).take(count).collect()
    }

    fn resize(&mut self, kind: Kind, capacity: usize) -> Result<()> {
        let used = self.used(kind);
        if used.is_empty() {
            self.store.clear(kind, capacity);
        } else if capacity > self.store.capacity(kind) {
            self.store.grow(kind, capacity)?;
        } else {
            self.store.shrink(kind, &used, capacity);
            let new_number = |page| used.partition_point(|&other| other < page) as u32;
            self.sequences.values_mut().for_each(|sequence| sequence.renumber(kind, new_number));
        }
        Ok(())
    }

    /// Makes sure that `more` pages of each kind are free. The store doubles when it is full, and shrinks once a
    /// quarter of it would do, with the pages that are `promised` to prompts which are still being read.
    fn make_room(&mut self, more: [usize; 3], promised: usize) -> Result<()> {
        let (layout, old) = (self.layout(), Kind::ALL.map(|kind| self.store.capacity(kind)));
        let needed = Kind::ALL.map(|kind| self.used(kind).len() + more[kind as usize]);
        let mut new = Kind::ALL.map(|kind| {
            let (needed, old) = (needed[kind as usize], old[kind as usize]);
            let ample = (needed + if kind == Kind::Full { promised } else { 0 }).next_power_of_two().max(FIRST_PAGES);
            if needed > old || 4 * ample <= old { ample } else { old }
        });
        let bytes = |pages: [usize; 3]| {
            Kind::ALL.map(|kind| pages[kind as usize] as u64 * layout.page_bytes(kind)).iter().sum::<u64>()
        };
        if let Some(limit) = self.max_bytes.filter(|&limit| bytes(new) > limit) {
            if bytes(needed) > limit {
                return Err(Error::OutOfMemory { bytes: bytes(more), live: bytes(needed) - bytes(more) });
            }
            new = needed.map(|pages| (pages as u128 * u128::from(limit) / u128::from(bytes(needed))) as usize);
        }
        // Those that shrink go first.
        let mut changed =
            Vec::from_iter(Kind::ALL.into_iter().filter(|&kind| new[kind as usize] != old[kind as usize]));
        changed.sort_by_key(|&kind| new[kind as usize] > old[kind as usize]);
        changed.into_iter().try_for_each(|kind| {
            let (needed, new) = (needed[kind as usize], new[kind as usize]);
            // The device may have memory for less than the double.
            self.resize(kind, new).or_else(|_| self.resize(kind, new.min(needed + needed / 8)))
        })
    }

    /// Whether a sequence has filled part of a page of `kind` whose rest may be another's.
    fn must_copy_last_page(&self, id: SequenceId, kind: Kind) -> bool {
        let sequence = &self.sequences[id];
        if kind == Kind::Recurrent || sequence.owns_last_page || sequence.computed().is_multiple_of(PAGE_SIZE) {
            return false;
        }
        let Some(&last) = sequence.current().pages[kind as usize].numbers.last() else { return false };
        self.sequences.iter().any(|(other, it)| other != id && it.pages(kind).any(|page| page == last))
    }

    /// How many new pages of `kind` a sequence whose state is for `len` tokens needs for `count` more.
    fn new_pages(&self, kind: Kind, len: usize, count: usize) -> usize {
        let end = |len| self.store.layout.needed_pages(kind, len).end;
        end(len + count) - if kind == Kind::Recurrent { 0 } else { end(len) }
    }

    /// Gives the sequences `ids` the pages for `count` more tokens each. A `spare` row is one more, which starts anew.
    fn prepare(&mut self, ids: &[SequenceId], count: usize, spare: bool) -> Result<Vec<Row>> {
        let rows = Vec::from_iter(ids.iter().copied().map(Some).chain(spare.then_some(None)));
        let copies = Kind::ALL
            .map(|kind| Vec::from_iter(rows.iter().map(|id| id.is_some_and(|id| self.must_copy_last_page(id, kind)))));
        let more = Kind::ALL.map(|kind| {
            let new = rows.iter().map(|id| self.new_pages(kind, id.map_or(0, |id| self.computed(id)), count));
            new.zip(&copies[kind as usize]).map(|(new, &is_copied)| new + usize::from(is_copied)).sum()
        });
        let unread = self.sequences.iter().filter_map(|(id, sequence)| {
            let len = sequence.computed() + if ids.contains(&id) { count } else { 0 };
            (len > 0).then(|| self.new_pages(Kind::Full, len, sequence.tokens.len().saturating_sub(len)))
        });
        self.make_room(more, unread.sum())?;

        let row = |id: &Option<SequenceId>| {
            let (before, is_long) =
                id.map(|id| (self.sequences[id].current(), self.sequences[id].is_long)).unwrap_or_default();
            Row {
                after: Snapshot { len: before.len + count, is_landmark: count > 1, ..before.clone() },
                before,
                is_long,
            }
        };
        let mut rows = Vec::from_iter(rows.iter().map(row));
        for kind in Kind::ALL {
            let (mut free, mut from, mut to) =
                (self.free(kind, more[kind as usize]).into_iter(), Vec::new(), Vec::new());
            for (Row { before, after, .. }, &is_copied) in rows.iter_mut().zip(&copies[kind as usize]) {
                let pages = &mut after.pages[kind as usize].numbers;
                if is_copied {
                    from.extend(pages.pop());
                    pages.extend(free.next().inspect(|&page| to.push(page)));
                } else if kind == Kind::Recurrent {
                    pages.clear();
                }
                pages.extend(free.by_ref().take(self.new_pages(kind, before.len, count)));
            }
            if !from.is_empty() {
                self.store.write(kind, &to, self.store.read(kind, &from)?)?;
            }
        }
        Ok(rows)
    }

    /// Advances each of the sequences `ids` by `count` tokens, in a batch of `batch` rows. Rows after theirs are idle.
    ///
    /// `run` updates the arrays of state. If it fails, no sequence has changed.
    pub fn step<T>(
        &mut self,
        ids: &[SequenceId],
        [batch, count]: [usize; 2],
        run: impl FnOnce(Addresses, &mut Vec<Array>) -> Result<T>,
    ) -> Result<T> {
        let outcome = self.prepare(ids, count, batch > ids.len()).and_then(|mut rows| {
            rows.resize(batch, rows[rows.len() - 1].clone());
            let addresses = Addresses::new(&self.store.device, &self.store.layout, &rows);
            Ok((self.store.submit(|arrays| run(addresses, arrays))?, rows))
        });
        if self.store.is_lost {
            self.sequences.values_mut().for_each(|sequence| sequence.replace(Snapshot::default()));
            self.store = Store::new(&self.store.device, &self.store.layout);
        }
        let ((result, rows), layout) = (outcome?, &self.store.layout);
        self.steps += 1;
        for (&id, Row { after, .. }) in ids.iter().zip(rows) {
            self.sequences[id].advance(after.at(after.len, layout).expect("it has all its pages"), layout);
            self.sequences[id].last_used = self.steps;
        }
        Ok(result)
    }

    /// Something that is ready when the GPU has done all the steps so far.
    pub fn fence(&self) -> Result<Option<Pending<Vec<bool>>>> {
        self.store.fence()
    }

    /// Copies of the state of a sequence, of each kind, without any that is ahead of its tokens.
    pub fn export(&self, id: SequenceId) -> Result<Exported> {
        let sequence = &self.sequences[id];
        let (state, mut arrays) = (sequence.best_within(sequence.tokens.len(), &self.store.layout), Vec::new());
        for kind in Kind::ALL.into_iter().filter(|_| state.len > 0) {
            arrays.push(self.store.read(kind, &state.pages[kind as usize].numbers)?);
        }
        Ok(Exported { len: state.len, is_long: sequence.is_long, arrays })
    }

    /// Gives a sequence, which has its tokens, a state that was exported.
    pub fn import(&mut self, id: SequenceId, Exported { len, is_long, arrays }: Exported) -> Result<()> {
        let ranges = Kind::ALL.map(|kind| self.store.layout.needed_pages(kind, len));
        self.make_room(ranges.clone().map(|range| range.len()), 0)?;
        let pages = Kind::ALL.map(|kind| {
            let range = &ranges[kind as usize];
            Pages { first: range.start, numbers: self.free(kind, range.len()) }
        });
        for (kind, contents) in Kind::ALL.into_iter().zip(arrays) {
            self.store.write(kind, &pages[kind as usize].numbers, contents)?;
        }
        self.sequences[id].replace(Snapshot { len, pages, is_landmark: true });
        self.sequences[id].is_long = is_long;
        Ok(())
    }
}

/// The state of a sequence, apart from any pool.
pub struct Exported {
    /// The tokens that it is for.
    pub len: usize,
    pub is_long: bool,
    /// For each [`Kind`], the whole pages that [`Layout::needed_pages`] names, of each array.
    pub arrays: Vec<Vec<Array>>,
}
