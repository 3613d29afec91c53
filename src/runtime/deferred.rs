//! An answer that is worked out once, by whoever first needs it.

use super::lock;
use std::sync::{Arc, Mutex, OnceLock};

/// Holds a source `S` until the answer `T` has been made from it, and then lets it go.
///
/// Making the answer may wait for the GPU, so no lock on the source is held meanwhile.
pub struct Deferred<S, T> {
    source: Mutex<Option<Arc<S>>>,
    answer: OnceLock<T>,
}

impl<S, T> Deferred<S, T> {
    pub fn new(source: S) -> Self {
        Self { source: Mutex::new(Some(Arc::new(source))), answer: OnceLock::new() }
    }

    pub fn get(&self) -> Option<&T> {
        self.answer.get()
    }

    pub fn get_or_make(&self, make: impl FnOnce(&S) -> T) -> &T {
        self.answer.get_or_init(|| {
            let source = lock(&self.source).clone().expect("it is taken only here");
            let answer = make(&source);
            lock(&self.source).take();
            answer
        })
    }

    /// Whether the answer has been made, or its source passes `test`. It never waits for the answer.
    pub fn is_made_or(&self, test: impl FnOnce(&S) -> bool) -> bool {
        lock(&self.source).as_deref().is_none_or(test)
    }
}
