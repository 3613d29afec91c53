//! The wgpu device, with its failures turned into errors.

use super::faults::{Fault, Injected};
use super::outbox::{Outbox, Submission};
use super::pool::Pool;
use super::residency::Residency;
use super::stored_pipelines::StoredPipelines;
use super::{Connection, Counters, System, lock};
use crate::plan::Caps;
use crate::{Error, Result};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

pub(super) const LOST: &str = "the device was lost";

/// How long a wait spins before it sleeps. Waking a thread can take 200 µs, which would be much of a shorter wait.
const SPIN: Duration = Duration::from_millis(1);
/// Until this much has passed it takes short naps, which end about 100 µs sooner than the driver's wait. Windows
/// cannot sleep so briefly.
const NAPS: Duration = Duration::from_millis(if cfg!(windows) { 0 } else { 10 });
const NAP: Duration = Duration::from_micros(20);

/// What all threads share of one device.
pub struct Gpu {
    pub(super) outbox: Outbox,
    pub(super) device: wgpu::Device,
    pub(super) queue: wgpu::Queue,
    pub(super) pool: Mutex<Pool>,
    pub(super) max_buffer_bytes: u64,
    /// The bytes in each buffer of an array that takes several.
    pub(super) piece_bytes: u64,
    pub(super) max_binding_bytes: u64,
    pub(super) max_work: u64,
    pub(super) unified_memory: bool,
    /// The budget unless another is set.
    pub(super) working_set: Option<u64>,
    pub(super) residency: Option<Residency>,
    pub(super) stored_pipelines: Option<StoredPipelines>,
    pub(super) injected: Injected,
    counters: Mutex<Counters>,
    /// The first thing that went wrong with the device. No result can be trusted after it.
    fault: Arc<OnceLock<String>>,
    /// Its callbacks are the application's.
    pub(super) is_borrowed: bool,
}

/// The outcome of mapping a buffer, once there is one.
pub(super) type Mapped = Arc<OnceLock<Result<(), wgpu::BufferAsyncError>>>;

impl Gpu {
    /// Compiled kernels are kept under `folder`.
    pub fn new(connection: Connection, caps: &Caps, system: System, folder: Option<&Path>) -> Self {
        let Connection { device, queue, is_borrowed, .. } = connection;
        let fault = Arc::new(OnceLock::new());
        if !is_borrowed {
            let (on_error, on_loss) = (fault.clone(), fault.clone());
            device.on_uncaptured_error(Arc::new(move |error| drop(on_error.set(error.to_string()))));
            device.set_device_lost_callback(move |_, message| drop(on_loss.set(format!("{LOST}: {message}"))));
        }
        let Caps { max_buffer_bytes, max_binding_bytes, max_work, unified_memory, .. } = *caps;
        let (pool, injected, counters) = Default::default();
        let (working_set, residency) = (system.working_set, system.residency.and_then(Residency::start));
        let gpu = Self {
            outbox: Outbox::new(&queue, &fault),
            stored_pipelines: folder.and_then(|folder| StoredPipelines::new(folder, &device)),
            device,
            queue,
            pool,
            max_buffer_bytes,
            piece_bytes: caps.buffer_bytes(u64::MAX),
            max_binding_bytes,
            max_work,
            unified_memory,
            working_set,
            residency,
            injected,
            counters,
            fault,
            is_borrowed,
        };
        gpu.set_budget(None);
        gpu
    }

    /// The same device, with a pool and counters of its own. A fault of either is one of both.
    pub fn sibling(&self) -> Self {
        let (device, queue, fault) = (self.device.clone(), self.queue.clone(), self.fault.clone());
        let (pool, injected, counters) = Default::default();
        let (outbox, stored_pipelines, residency) = (Outbox::new(&queue, &fault), self.stored_pipelines.clone(), None);
        let sibling =
            Self { outbox, device, queue, pool, injected, counters, fault, residency, stored_pipelines, ..*self };
        sibling.set_budget(self.check_budget(0).ok().or(Some(0)));
        sibling
    }

    pub fn counters(&self) -> Counters {
        *lock(&self.counters)
    }

    pub fn count(&self, add: impl FnOnce(&mut Counters)) {
        add(&mut lock(&self.counters));
    }

    pub(super) fn healthy(&self) -> Result<()> {
        self.fault.get().map_or(Ok(()), |fault| Err(Error::Device(fault.clone())))
    }

    /// Runs `create`, and gives what wgpu objects to as an error that does not outlast it.
    pub(super) fn scoped<T>(&self, filter: wgpu::ErrorFilter, create: impl FnOnce() -> T) -> Result<T, wgpu::Error> {
        let scope = self.device.push_error_scope(filter);
        let created = create();
        pollster::block_on(scope.pop()).map_or(Ok(created), Err)
    }

    /// Notes that the device is beyond use, and gives the first such cause.
    pub(super) fn fail(&self, cause: impl ToString) -> Error {
        Error::Device(self.fault.get_or_init(|| cause.to_string()).clone())
    }

    /// Runs `work`, so that what wgpu objects to becomes our fault and never reaches an application's handler.
    pub(super) fn watched<T>(&self, work: impl FnOnce() -> T) -> T {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        if !self.is_borrowed {
            return work();
        }
        let outer = self.device.push_error_scope(Internal);
        let middle = self.device.push_error_scope(OutOfMemory);
        let inner = self.device.push_error_scope(Validation);
        let result = work();
        for error in [inner.pop(), middle.pop(), outer.pop()].into_iter().filter_map(pollster::block_on) {
            self.fail(error);
        }
        result
    }

    pub(super) fn create_buffer(&self, size: u64, usage: wgpu::BufferUsages) -> Result<wgpu::Buffer> {
        let mapped_at_creation = usage == wgpu::BufferUsages::MAP_WRITE | wgpu::BufferUsages::COPY_SRC;
        let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation };
        let create = || self.scoped(wgpu::ErrorFilter::OutOfMemory, || self.device.create_buffer(&descriptor)).ok();
        let buffer = if self.injected.strikes(Fault::OutOfMemory) { None } else { self.watched(create) };
        let buffer = buffer.ok_or_else(|| Error::OutOfMemory { bytes: size, live: self.memory().live_bytes })?;
        self.count(|counters| counters.buffers_created += 1);
        self.healthy().map(|()| buffer)
    }

    pub(super) fn create_encoder(&self) -> wgpu::CommandEncoder {
        self.watched(|| self.device.create_command_encoder(&Default::default()))
    }

    /// False if it timed out.
    pub(super) fn poll(&self, how: wgpu::PollType) -> Result<bool> {
        // wgpu panics if the device is lost while it waits.
        let cause = match catch_unwind(AssertUnwindSafe(|| self.device.poll(how))) {
            Ok(Ok(_)) => return self.healthy().map(|()| true),
            Ok(Err(wgpu::PollError::Timeout)) => return self.healthy().map(|()| false),
            Ok(Err(error)) => error.to_string(),
            Err(_) => LOST.to_owned(),
        };
        Err(self.fail(cause))
    }

    /// Waits for one submission, or for all.
    pub(super) fn wait(&self, submission: Option<&Submission>) -> Result<()> {
        let index = match submission {
            Some(submission) => Some(self.outbox.send(submission).ok_or_else(|| self.fail(LOST))?),
            None => {
                self.outbox.send_all();
                None
            }
        };
        let (start, wait) =
            (Instant::now(), |timeout| wgpu::PollType::Wait { submission_index: index.clone(), timeout });
        let ends_within = |limit: Duration, pause: fn()| {
            while start.elapsed() < limit {
                if self.poll(wait(Some(Duration::ZERO)))? {
                    return Ok(true);
                }
                pause();
            }
            Result::<bool>::Ok(false)
        };
        if ends_within(SPIN, std::hint::spin_loop)? {
            return Ok(());
        }
        // The GPU must have its next work by the time that this thread wakes.
        self.outbox.send_all();
        if ends_within(NAPS, || std::thread::sleep(NAP))? { Ok(()) } else { self.poll(wait(None)).map(drop) }
    }

    /// Waits for all the work that has been submitted.
    pub(super) fn wait_idle(&self) -> Result<()> {
        self.wait(None)
    }

    /// Waits until the buffer that `submission` maps is mapped.
    pub(super) fn wait_mapped(&self, mapped: &Mapped, submission: Option<&Submission>) -> Result<()> {
        // Another thread's poll may be the one that runs the callback, a moment after ours returns.
        loop {
            if let Some(outcome) = mapped.get() {
                return self.healthy().and(outcome.clone().map_err(|error| Error::Device(error.to_string())));
            }
            self.wait(submission)?;
            if mapped.get().is_none() {
                std::thread::yield_now();
            }
        }
    }
}
