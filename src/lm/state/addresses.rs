//! Where one step reads and writes the state of its sequences.

use super::{Kind, Layout, PAGE_SIZE, Snapshot};
use crate::{Array, Device, tree};

/// The pages of one kind, for each sequence of a batch.
pub struct PageTable {
    /// `[batch, pages]`, from the first that a sequence still has.
    pub pages: Array,
    /// `[batch]`: the tokens in those pages, the new ones included.
    pub lengths: Array,
    /// `[batch, tokens]`: where each new token goes.
    pub places: Array,
}
tree!(PageTable { pages, lengths, places });

pub struct Addresses {
    /// `[batch]`: the position of each sequence's first new token.
    pub positions: Array,
    /// A sequence that is alone in a step, and whose pages are the first of the store in order, needs no table.
    full: Option<PageTable>,
    window: Option<PageTable>,
    /// The page that has each sequence's recurrent state, and the one that gets the next.
    pub slots: Option<[Array; 2]>,
    /// `[batch]`, if the network asks.
    pub is_long: Option<Array>,
}
tree!(Addresses { positions, full, window, slots, is_long });

/// One sequence in a step.
#[derive(Clone)]
pub struct Row {
    pub before: Snapshot,
    /// It still has the pages that this step is the last to need.
    pub after: Snapshot,
    pub is_long: bool,
}

/// A number for each row. One number is passed with the dispatch, and needs no upload.
fn each(device: &Device, rows: &[Row], number: impl Fn(&Row) -> usize) -> Array {
    match rows {
        [only] => device.scalar(number(only) as u32).reshape([1]),
        _ => device.from_vec(rows.iter().map(|row| number(row) as u32).collect(), [rows.len()]),
    }
}

impl PageTable {
    fn new(device: &Device, rows: &[Row], kind: Kind) -> Self {
        let all = Vec::from_iter(rows.iter().map(|row| &row.after.pages[kind as usize]));
        // Few widths need few plans.
        let width = all.iter().map(|pages| pages.numbers.len()).fold(4, usize::max).next_power_of_two();
        let table = all.iter().flat_map(|pages| pages.numbers.iter().copied().chain(std::iter::repeat(0)).take(width));
        let places = rows.iter().zip(&all).flat_map(|(row, pages)| {
            let place =
                |token: usize| pages.numbers[token / PAGE_SIZE - pages.first] as usize * PAGE_SIZE + token % PAGE_SIZE;
            (row.before.len..row.after.len).map(move |token| place(token) as u32)
        });
        let places = match Vec::from_iter(places) {
            only if only.len() == 1 => device.scalar(only[0]).reshape([1, 1]),
            all => device.from_vec(all, [rows.len(), rows[0].after.len - rows[0].before.len]),
        };
        Self {
            pages: device.from_vec(table.collect(), [rows.len(), width]),
            lengths: each(device, rows, |row| row.after.len - row.after.pages[kind as usize].first * PAGE_SIZE),
            places,
        }
    }
}

impl Addresses {
    pub(super) fn new(device: &Device, layout: &Layout, rows: &[Row]) -> Self {
        let full = &rows[0].after.pages[Kind::Full as usize].numbers;
        let is_in_order = rows.len() == 1 && full.iter().copied().eq(0..full.len() as u32);
        let slot =
            |state: &Snapshot| state.pages[Kind::Recurrent as usize].numbers.first().map_or(0, |&page| page as usize);
        Self {
            positions: each(device, rows, |row| row.before.len),
            full: (layout.has(Kind::Full) && !is_in_order).then(|| PageTable::new(device, rows, Kind::Full)),
            window: layout.has(Kind::Window).then(|| PageTable::new(device, rows, Kind::Window)),
            slots: (layout.has(Kind::Recurrent))
                .then(|| [each(device, rows, |row| slot(&row.before)), each(device, rows, |row| slot(&row.after))]),
            is_long: layout.long_after.map(|_| each(device, rows, |row| row.is_long.into()).equal(1)),
        }
    }

    pub fn table(&self, kind: Kind) -> Option<&PageTable> {
        if kind == Kind::Window { self.window.as_ref() } else { self.full.as_ref() }
    }
}
