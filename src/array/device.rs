//! Opening a GPU, and asking what it holds and does.

use super::evaluate::{Data, Engine};
use crate::graph::Arena;
use crate::plan::{Caps, Target, TuningProfile};
use crate::runtime::{self, Connection, Gpu, Runner, System, TuningFile, lock};
use crate::{Adapter, Array, Counters, Error, Fault, Memory, Options, Profile, Result};
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, ThreadId};

/// A GPU, with its graph, its pool of buffers and its caches. Clones share them, and can go to other threads.
///
/// ```
/// let gpu = lazuli::Device::new()?;
/// let total = gpu.arange(5).sum(..);
/// assert_eq!(total.item::<i32>()?, 10);
/// drop(total);
/// assert_eq!(gpu.memory().live_bytes, 0);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[derive(Clone)]
pub struct Device(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub gpu: Arc<Gpu>,
    pub target: Target,
    adapter: Adapter,
    tuning_file: Option<TuningFile>,
    /// Never held across user code, I/O, wgpu or the drop of a payload, so building arrays never waits long.
    arena: Mutex<Arena<Data>>,
    /// Held for the whole of an evaluation, and taken before the arena.
    engine: Mutex<Engine>,
    /// The thread that holds the engine.
    driver: Mutex<Option<ThreadId>>,
}

/// The engine, locked.
pub(super) struct Driving<'a>(MutexGuard<'a, Engine>, &'a Shared);

impl Deref for Driving<'_> {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        &self.0
    }
}

impl DerefMut for Driving<'_> {
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.0
    }
}

impl Drop for Driving<'_> {
    fn drop(&mut self) {
        *lock(&self.1.driver) = None;
    }
}

impl Device {
    /// Opens the first of [`adapters`](crate::adapters), with all of its limits.
    pub fn new() -> Result<Self> {
        Self::with_options(Options::default())
    }

    /// Like [`Device::new`], with other [`Options`].
    pub fn with_options(options: Options) -> Result<Self> {
        Self::on(runtime::open(options.restriction, options.guarded)?, options)
    }

    pub(super) fn on(connection: Connection, options: Options) -> Result<Self> {
        if !options.tuning.is_valid() {
            return Err(Error::Invalid(format!("{:?} is outside the documented ranges", options.tuning)));
        }
        let mut caps = runtime::capabilities(&connection, options.restriction, options.guarded)?;
        if let Some(bytes) = options.max_binding_bytes {
            caps.max_binding_bytes =
                caps.max_binding_bytes.min(bytes.max(1024) / Caps::WINDOW_ALIGNMENT * Caps::WINDOW_ALIGNMENT);
        }
        caps.max_workgroups = caps.max_workgroups.min(options.max_workgroups.unwrap_or(u32::MAX).max(1).into());
        let adapter = connection.describe(caps.max_buffer_bytes);
        let (system, is_tested) = (System::of(&connection.device), connection.is_tested());
        let gpu = Gpu::new(connection, &caps, system, options.tuning_folder.as_deref());
        if !is_tested {
            let unchecked = Self::assemble(gpu.sibling(), Target::new(caps), adapter.clone(), None)?;
            caps = unchecked.trusted_caps(options.tuning_folder.as_deref())?;
        }
        gpu.set_cap(options.pool_cap);
        gpu.set_budget(options.memory_budget);
        let tuning_file = options.tuning_folder.map(|folder| TuningFile::new(&folder, &adapter, &caps));
        let profile = tuning_file.as_ref().and_then(|file| file.load(caps.class));
        let profile = profile.unwrap_or_else(|| TuningProfile::built_in(caps.class));
        Self::assemble(
            gpu,
            Target { caps, profile, overrides: options.tuning, fuse: options.fuse },
            adapter,
            tuning_file,
        )
    }

    fn assemble(gpu: Gpu, target: Target, adapter: Adapter, tuning_file: Option<TuningFile>) -> Result<Self> {
        let (gpu, (arena, driver)) = (Arc::new(gpu), Default::default());
        let engine = Mutex::new(Engine::new(Runner::new(gpu.clone(), &target.caps)?));
        Ok(Self(Arc::new(Shared { engine, gpu, target, adapter, tuning_file, arena, driver })))
    }

    /// Another device on the same queue, which plans for `target` and has arrays of its own.
    pub(crate) fn sibling(&self, target: Target) -> Result<Self> {
        Self::assemble(self.0.gpu.sibling(), target, self.adapter().clone(), None)
    }

    pub(crate) fn target(&self) -> &Target {
        &self.0.target
    }

    pub(crate) fn tuning_file(&self) -> Option<&TuningFile> {
        self.0.tuning_file.as_ref()
    }

    /// Waits for other threads' evaluations. One inside this thread's own would wait for ever, and is refused.
    pub(super) fn engine(&self) -> Result<Driving<'_>> {
        let this_thread = Some(thread::current().id());
        if *lock(&self.0.driver) == this_thread {
            return Err(Error::Invalid(
                "a wgpu callback or a `Source` cannot evaluate on the device that is running it: use `eval_in_background`".into(),
            ));
        }
        let driving = Driving(lock(&self.0.engine), &self.0);
        *lock(&self.0.driver) = this_thread;
        Ok(driving)
    }

    pub(crate) fn arena(&self) -> MutexGuard<'_, Arena<Data>> {
        lock(&self.0.arena)
    }

    /// The adapter that it runs on.
    pub fn adapter(&self) -> &Adapter {
        &self.0.adapter
    }

    /// The memory and the nodes that it holds now.
    pub fn memory(&self) -> Memory {
        let nodes = self.arena().len();
        Memory { nodes, ..self.0.gpu.memory() }
    }

    /// Changes [`Options::memory_budget`]. Idle buffers past it are freed. Arrays keep their values, and can be read.
    pub fn set_memory_budget(&self, bytes: Option<u64>) {
        self.0.gpu.set_budget(bytes);
    }

    /// Changes [`Options::pool_cap`].
    pub fn set_pool_cap(&self, bytes: u64) {
        self.0.gpu.set_cap(bytes);
    }

    /// Makes a fault happen after that many of its occasions have gone well, to test how a program copes. `None` calls
    /// it off, which also ends a shortage of memory.
    ///
    /// ```
    /// # use lazuli::{Error, Fault};
    /// # let gpu = lazuli::Device::new()?;
    /// let x = gpu.arange(1000) * 2;
    /// gpu.inject(Some((Fault::OutOfMemory, 0)))?;
    /// assert!(matches!(x.eval(), Err(Error::OutOfMemory { .. })));
    /// gpu.inject(None)?;
    /// x.eval()?;
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    pub fn inject(&self, fault: Option<(Fault, u64)>) -> Result<()> {
        self.engine()?.runner.inject(fault)
    }

    /// Starts [`Memory::peak_bytes`] again from what is live now.
    pub fn reset_peak(&self) {
        self.0.gpu.reset_peak();
    }

    /// What it has done so far.
    pub fn counters(&self) -> Counters {
        self.0.gpu.counters()
    }

    /// Checks that `arrays` could all be on the GPU at once, by taking their memory and giving it back to the pool.
    ///
    /// Nothing is computed or read, so a model that is too large is found out before it is loaded.
    pub fn reserve<'a>(&self, arrays: impl IntoIterator<Item = &'a Array>) -> Result<()> {
        let sizes: Vec<u64> = arrays.into_iter().map(Array::bytes).collect();
        self.engine()?.runner.reserve(&sizes)
    }

    /// Waits for the GPU, then gives every idle buffer back to the driver.
    pub fn trim(&self) -> Result<()> {
        self.engine()?.runner.trim()
    }

    /// Runs `work`, and times each kernel that the device dispatches meanwhile.
    ///
    /// Kernels are timed one by one, which adds some microseconds to each, and every evaluation waits for the GPU.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let profile = gpu.profile(|| gpu.linspace(0.0, 1.0, 1000).exp().sum(..).eval())?;
    /// assert!(profile.kernels.iter().any(|kernel| kernel.label == "reduce 1x1000"));
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    pub fn profile(&self, work: impl FnOnce() -> Result<()>) -> Result<Profile> {
        struct Stop<'a>(&'a Device, &'a mut Profile);
        impl Drop for Stop<'_> {
            fn drop(&mut self) {
                *self.1 = self.0.engine().map(|mut engine| engine.runner.finish_profile()).unwrap_or_default();
            }
        }
        self.engine()?.runner.start_profile()?;
        let mut profile = Profile::default();
        let stop = Stop(self, &mut profile);
        work()?;
        drop(stop);
        Ok(profile)
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl std::hash::Hash for Device {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

/// Names the adapter. `{:#?}` adds the limits and features that its kernels are chosen by.
impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({} on {})", self.adapter().name, self.adapter().backend)?;
        if f.alternate() { write!(f, " {:?}", self.0.target.caps) } else { Ok(()) }
    }
}
