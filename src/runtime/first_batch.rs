//! How many dispatches the first batch of a plan has.
//!
//! A short one gets an idle GPU started sooner. But between two batches the GPU waits and its caches are emptied, which
//! costs an H200 up to 30 µs. So the first batch grows for as long as it arrives while the GPU still has earlier work,
//! as when tokens are generated, and shrinks when it does not.

use super::stream::{FIRST_BATCH, MAX_BATCH};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub struct FirstBatch(AtomicUsize);

impl FirstBatch {
    pub fn new() -> Self {
        Self(AtomicUsize::new(FIRST_BATCH))
    }

    pub fn dispatches(&self) -> usize {
        self.0.load(Relaxed)
    }

    /// It grows far more slowly than it shrinks, so that few batches are late.
    pub fn note_arrival(&self, is_late: bool) {
        let old = self.dispatches();
        self.0.store(if is_late { old * 3 / 4 } else { old + old / 16 }.clamp(FIRST_BATCH, MAX_BATCH), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sizes of 100 batches after as many others, if those of more than `most` dispatches are late.
    fn settled(most: usize) -> Vec<usize> {
        let batch = FirstBatch::new();
        let sizes = std::iter::repeat_with(|| batch.dispatches()).inspect(|&size| batch.note_arrival(size > most));
        sizes.skip(100).take(100).collect()
    }

    #[test]
    fn it_settles_just_below_the_size_that_is_late() {
        assert_eq!(settled(0), [FIRST_BATCH; 100]);
        assert_eq!(settled(usize::MAX), [MAX_BATCH; 100]);
        let sizes = settled(100);
        assert!(sizes.iter().all(|size| (75..107).contains(size)), "{sizes:?}");
        assert!(sizes.iter().filter(|&&size| size > 100).count() <= 20, "{sizes:?}");
    }
}
