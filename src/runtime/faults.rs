//! Failures on request, for tests.

use super::lock;
use std::sync::Mutex;

/// A failure that [`Device::inject`](crate::Device::inject) can bring about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// The driver refuses to allocate a buffer.
    OutOfMemory,
    /// The device is destroyed just before a submission.
    Lost,
    /// A dispatch and the rest of its pass do not run, and the driver reports success, as Metal does after its
    /// watchdog has killed them.
    Killed,
    /// The same for an upload or a copy, and for those that follow it before the next kernel.
    KilledCopy,
}

/// A fault, and how many more of its occasions it lets pass.
#[derive(Default)]
pub struct Injected(Mutex<Option<(Fault, u64)>>);

impl Injected {
    pub fn set(&self, fault: Option<(Fault, u64)>) {
        *lock(&self.0) = fault;
    }

    /// Counts an occasion for `fault`. Memory stays short, and the others strike once.
    pub fn strikes(&self, fault: Fault) -> bool {
        let mut injected = lock(&self.0);
        let Some((_, spared)) = injected.as_mut().filter(|injected| injected.0 == fault) else { return false };
        let strikes = *spared == 0;
        *spared = spared.saturating_sub(1);
        injected.take_if(|_| strikes && fault != Fault::OutOfMemory);
        strikes
    }
}
