//! Handles that keep nothing alive.

use super::{Array, Device, Spec};
use crate::graph::Id;

/// A handle to an array that neither keeps its value alive nor stops it from being updated in place.
///
/// It lets a program take back lazy work. The old value of an array exists for as long as the updates to it have not
/// run, as after an evaluation that failed.
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// let mut x = gpu.arange(3) * 2;
/// let before = x.downgrade();
/// x.update(0, 1, &gpu.arange(2));
/// assert_eq!(before.upgrade().unwrap().shape(), [3]);
/// x.eval()?;
/// assert!(before.upgrade().is_none());
/// # Ok::<(), lazuli::Error>(())
/// ```
#[derive(Clone)]
pub struct WeakArray {
    device: Device,
    id: Id,
    spec: Spec,
}

impl Array {
    /// A [`WeakArray`] for this array.
    pub fn downgrade(&self) -> WeakArray {
        WeakArray { device: self.device().clone(), id: self.id(), spec: Spec::of(self) }
    }
}

impl WeakArray {
    /// Whether something still needs the array. This never waits.
    pub fn is_alive(&self) -> bool {
        self.device.arena().contains(self.id)
    }

    /// The array, if something still needs it. This waits for other threads' evaluations, which may be overwriting it.
    pub fn upgrade(&self) -> Option<Array> {
        let _engine = self.device.engine().ok()?;
        let is_alive = self.device.arena().retain(self.id);
        is_alive.then(|| Array::adopt(&self.device, self.id, self.spec.dtype, &self.spec.shape))
    }
}

impl std::fmt::Debug for WeakArray {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "weak {}{:?}", self.spec.dtype, self.spec.shape)
    }
}
