//! The arrays that hold the pages.

use super::{Kind, Layout};
use crate::{Array, Device, Pending, Result};
use std::sync::Arc;

/// No change to it stays lazy, so one that fails is taken back at once and cannot fail later work.
pub struct Store {
    pub device: Device,
    pub layout: Arc<Layout>,
    arrays: Vec<Array>,
    /// The pages of each [`Kind`].
    capacity: [usize; 3],
    /// Whether a failure has damaged the arrays, so that no page can be trusted.
    pub is_lost: bool,
}

impl Store {
    /// A store without pages.
    pub fn new(device: &Device, layout: &Arc<Layout>) -> Self {
        let arrays = layout.arrays.iter().map(|it| device.zeros([1, it.heads, 0, it.features], it.dtype)).collect();
        Self { device: device.clone(), layout: layout.clone(), arrays, capacity: [0; 3], is_lost: false }
    }

    pub fn capacity(&self, kind: Kind) -> usize {
        self.capacity[kind as usize]
    }

    /// The numbers of the arrays of `kind`.
    fn numbers(&self, kind: Kind) -> Vec<usize> {
        (0..self.arrays.len()).filter(|&number| self.layout.arrays[number].kind == kind).collect()
    }

    fn places(&self, kind: Kind, pages: &[u32]) -> Array {
        let size = kind.page_size() as u32;
        let places = pages.iter().flat_map(|page| page * size..(page + 1) * size);
        self.device.from_vec(places.collect(), [pages.len() * kind.page_size()])
    }

    /// Submits what `change` does to the arrays. If that fails, they are as they were.
    pub fn submit<T>(&mut self, change: impl FnOnce(&mut Vec<Array>) -> Result<T>) -> Result<T> {
        let before = Vec::from_iter(self.arrays.iter().map(Array::downgrade));
        let outcome = change(&mut self.arrays).and_then(|result| self.device.eval_async(&self.arrays).map(|()| result));
        if outcome.is_err() {
            match before.iter().map(|array| array.upgrade()).collect() {
                Some(arrays) => self.arrays = arrays,
                // The change ran, and wrote only to places that nothing uses yet. Or the device failed half-way.
                None => self.is_lost = self.device.eval_async(&self.arrays).is_err(),
            }
        }
        outcome
    }

    /// Gives the arrays of `kind` room for `capacity` pages, and forgets all that they hold.
    pub fn clear(&mut self, kind: Kind, capacity: usize) {
        for number in self.numbers(kind) {
            let stored = self.layout.arrays[number];
            let shape = [1, stored.heads, capacity * kind.page_size(), stored.features];
            self.arrays[number] = self.device.zeros(shape, stored.dtype);
        }
        self.capacity[kind as usize] = capacity;
    }

    /// Adds pages of `kind`, up to `capacity`. It copies one array at a time, since memory may be short.
    pub fn grow(&mut self, kind: Kind, capacity: usize) -> Result<()> {
        let [old, new] = [self.capacity(kind), capacity].map(|pages| pages * kind.page_size());
        for number in self.numbers(kind) {
            let grown = self.arrays[number].pad(2, 0, new - old, 0);
            if let Err(error) = grown.eval_async() {
                self.replace_each(kind, |array| if array.dim(2) > old { array.slice(2, ..old) } else { array.clone() });
                return Err(error);
            }
            self.arrays[number] = grown;
        }
        self.capacity[kind as usize] = capacity;
        Ok(())
    }

    /// Keeps only these `pages` of `kind`, which become the first of `capacity`.
    pub fn shrink(&mut self, kind: Kind, pages: &[u32], capacity: usize) {
        // Growing may have left memory for the old arrays and no more, so the usual case needs no list of places.
        let places = (!pages.iter().copied().eq(0..pages.len() as u32)).then(|| self.places(kind, pages));
        let [kept, room] = [pages.len(), capacity].map(|pages| pages * kind.page_size());
        self.replace_each(kind, |array| {
            let used = places.as_ref().map_or_else(|| array.slice(2, ..kept), |places| array.take(places, 2));
            used.pad(2, 0, room - kept, 0)
        });
        self.capacity[kind as usize] = capacity;
    }

    /// Replaces arrays by smaller ones. One for which there is no memory now is copied when it is next used.
    fn replace_each(&mut self, kind: Kind, smaller: impl Fn(&Array) -> Array) {
        for number in self.numbers(kind) {
            self.arrays[number] = smaller(&self.arrays[number]);
            let _ = self.arrays[number].eval_async();
        }
    }

    /// Copies of these `pages` of each array of `kind`.
    pub fn read(&self, kind: Kind, pages: &[u32]) -> Result<Vec<Array>> {
        let places = self.places(kind, pages);
        let copies = Vec::from_iter(self.numbers(kind).into_iter().map(|number| self.arrays[number].take(&places, 2)));
        self.device.eval_async(&copies).map(|()| copies)
    }

    /// Fills these `pages` with `contents`, such as [`Store::read`] gives.
    pub fn write(&mut self, kind: Kind, pages: &[u32], contents: Vec<Array>) -> Result<()> {
        let (places, numbers) = (self.places(kind, pages), self.numbers(kind));
        self.submit(|arrays| {
            numbers.into_iter().zip(contents).for_each(|(number, new)| arrays[number].update_at(2, &places, &new));
            Ok(())
        })
    }

    /// Something that is ready when the GPU has done all that has been submitted.
    pub fn fence(&self) -> Result<Option<Pending<Vec<bool>>>> {
        let last = self.arrays.last().filter(|array| array.size() > 0);
        last.map(|array| array.flatten().slice(0, ..1).isnan().to_vec_async()).transpose()
    }
}
