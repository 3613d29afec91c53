//! Keeps the pool's buffers wired into the GPU's memory between evaluations.
//!
//! macOS unwires a buffer after about a second without use, and the next kernel that binds it waits while all of it is
//! wired again. A request for a residency set prevents that for a short time, so a thread renews the request until the
//! device has been idle for some minutes.

use super::lock;
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

const RENEW_EVERY: Duration = Duration::from_millis(500);
const RENEW_FOR: Duration = Duration::from_secs(180);

/// The calls of Metal's `MTLResidencySet`.
pub trait ResidencySet: Send {
    /// The set keeps the buffer allocated until its removal has been committed.
    fn add(&mut self, buffer: &wgpu::Buffer);
    fn remove(&mut self, buffer: &wgpu::Buffer);
    fn clear(&mut self);
    /// Applies the changes so far.
    fn commit(&mut self);
    fn request(&mut self);
    fn end(&mut self);
}

struct State {
    set: Box<dyn ResidencySet>,
    has_changes: bool,
    /// When the device was last used, for as long as residency is being requested.
    last_use: Option<Instant>,
    is_closed: bool,
}

impl State {
    fn commit(&mut self) {
        if std::mem::take(&mut self.has_changes) {
            self.set.commit();
        }
    }

    /// Renews the request, or ends it if the device has been idle for too long.
    fn renew(&mut self, now: Instant) {
        if self.last_use.take_if(|last_use| now.saturating_duration_since(*last_use) > RENEW_FOR).is_some() {
            self.set.end();
        } else if self.last_use.is_some() {
            self.set.request();
        }
    }
}

/// The state, and what wakes the thread when renewing starts or the device is dropped.
pub struct Residency(Arc<(Mutex<State>, Condvar)>);

impl Residency {
    /// It is none if no thread can be started.
    pub fn start(set: Box<dyn ResidencySet>) -> Option<Self> {
        let state = State { set, has_changes: false, last_use: None, is_closed: false };
        let residency = Self(Arc::new((Mutex::new(state), Condvar::new())));
        let shared = residency.0.clone();
        let thread = std::thread::Builder::new().name("lazuli-residency".into());
        thread.spawn(move || keep_renewing(&shared.0, &shared.1)).ok().map(|_| residency)
    }

    pub fn add(&self, buffer: &wgpu::Buffer) {
        let mut state = lock(&self.0.0);
        state.set.add(buffer);
        state.has_changes = true;
    }

    /// Takes out `buffers` at once, so that dropping them frees their memory.
    pub fn remove(&self, buffers: &[wgpu::Buffer]) {
        let mut state = lock(&self.0.0);
        buffers.iter().for_each(|buffer| state.set.remove(buffer));
        state.has_changes = true;
        state.commit();
    }

    /// Notes the end of an evaluation. Its new buffers are committed together.
    pub fn note_use(&self) {
        let mut state = lock(&self.0.0);
        state.commit();
        if state.last_use.replace(Instant::now()).is_none() {
            self.0.1.notify_one();
        }
    }
}

/// The thread sleeps without a timer while there is nothing to renew.
fn keep_renewing(state: &Mutex<State>, wake: &Condvar) -> Option<()> {
    let mut state = lock(state);
    while !state.is_closed {
        state.renew(Instant::now());
        state = match state.last_use {
            Some(_) => wake.wait_timeout(state, RENEW_EVERY).ok()?.0,
            None => wake.wait(state).ok()?,
        };
    }
    None
}

impl Drop for Residency {
    fn drop(&mut self) {
        let mut state = lock(&self.0.0);
        if state.last_use.take().is_some() {
            state.set.end();
        }
        state.set.clear();
        state.set.commit();
        state.is_closed = true;
        self.0.1.notify_one();
    }
}

#[cfg(test)]
mod tests;
