//! The choices that a device is opened with.

use crate::{Restriction, Tuning};
use std::path::PathBuf;

/// Choices for [`Device::with_options`](crate::Device::with_options). Fill in the rest with `..Options::default()`.
#[derive(Clone, Debug)]
pub struct Options {
    /// The most bytes of idle buffers to keep, 1 GiB by default. If the last evaluation used more, that much is kept.
    pub pool_cap: u64,
    /// The most bytes that arrays and temporaries may hold. Past it, evaluation fails with
    /// [`Error::OutOfMemory`](crate::Error::OutOfMemory).
    ///
    /// With `None` there is no limit, except on Metal, where allocating does not fail and the Mac would swap instead.
    /// There it is the working set that the system recommends, and `Some(u64::MAX)` lifts it.
    pub memory_budget: Option<u64>,
    /// Whether to fuse operations into one another. Turn it off to see each of them in a profile.
    pub fuse: bool,
    /// Use only what another kind of adapter has.
    pub restriction: Option<Restriction>,
    /// Fill each buffer with NaN before it is used, and have lazuli's kernels check every access against the bounds of
    /// its array. It is slow, and is for finding faults in kernels.
    pub guarded: bool,
    /// Bind at most this many bytes of a buffer at once, as a smaller GPU would. At least 1,024.
    pub max_binding_bytes: Option<u64>,
    /// Dispatch at most this many workgroups at once, and split larger kernels.
    pub max_workgroups: Option<u32>,
    /// Replaces the built-in tuning of products.
    pub tuning: Tuning,
    /// Where [`Device::tune`](crate::Device::tune) stores its profile, and where a device looks for one. By default it
    /// is `lazuli` in the user's cache folder. With `None`, the built-in tuning is used.
    ///
    /// Compiled kernels are kept there too, and so is the outcome of the check of a driver that lazuli has not been
    /// tested on. Other users must not be able to write to it, since the GPU runs what it finds there.
    pub tuning_folder: Option<PathBuf>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            pool_cap: 1 << 30,
            memory_budget: None,
            fuse: true,
            restriction: None,
            guarded: false,
            max_binding_bytes: None,
            max_workgroups: None,
            tuning: Tuning::default(),
            tuning_folder: dirs::cache_dir().map(|cache| cache.join("lazuli")),
        }
    }
}
