//! Whole buffers, reused by size, and the bind groups that name them.
//!
//! Buffers are not carved from slabs, because wgpu tracks hazards for each whole buffer.

use super::outbox::Submission;
use super::residency::Residency;
use super::{Gpu, Lease, Memory, lock};
use crate::{Error, Result};
use lru::LruCache;
use rustc_hash::{FxBuildHasher, FxHashSet};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard};
use wgpu::BufferUsages;

const MAX_BIND_GROUPS: usize = 1 << 15;
/// With unified memory, the host can write into buffers of at least this size. Smaller uploads gain nothing by that.
const LEAST_SHARED_BYTES: u64 = 1 << 18;

/// A buffer that stands in for a smaller one has at most this many bytes more, or else eight times as many.
const MOST_SLACK: u64 = 1 << 23;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Usage {
    Storage,
    Readback,
    /// Zeroed whenever no dispatch is using it.
    Scratch,
}

/// Sorted so that the oldest buffer of a size is taken first. Repeated work then gets the same buffers in the same
/// places, and finds its bind groups again.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    usage: Usage,
    pub bytes: u64,
    pub id: u64,
}

struct Idle {
    buffer: wgpu::Buffer,
    returned_at: u64,
    /// The last evaluation that took it.
    evaluation: u64,
    abandoned: Option<Submission>,
    is_unused: bool,
    /// Whether it last stood in for a smaller one.
    was_stand_in: bool,
}

/// A layout's number, then the id, offset and size of each buffer.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct GroupKey(pub u64, pub Vec<(u64, u64, u64)>);

pub struct Pool {
    idle: BTreeMap<Key, Idle>,
    groups: LruCache<GroupKey, wgpu::BindGroup, FxBuildHasher>,
    memory: Memory,
    clock: u64,
    cap: u64,
    budget: u64,
    evaluation: u64,
    running: bool,
    /// The bytes that the last evaluation took from the pool.
    working_set: u64,
    /// The bytes of buffers that are lent out, beyond those that were asked for. They count as pooled.
    slack: u64,
}

impl Default for Pool {
    fn default() -> Self {
        let (idle, memory) = Default::default();
        let groups = LruCache::unbounded_with_hasher(FxBuildHasher);
        Self {
            idle,
            groups,
            memory,
            clock: 0,
            cap: 0,
            budget: u64::MAX,
            evaluation: 0,
            running: false,
            working_set: 0,
            slack: 0,
        }
    }
}

/// What the pool has let go of, to be dropped outside its lock.
type Evicted = (Vec<wgpu::Buffer>, Vec<wgpu::BindGroup>);

impl Pool {
    /// Lets go of the longest idle buffers until at most `bytes` are left.
    fn shrink_to(&mut self, bytes: u64) -> Evicted {
        if self.memory.pooled_bytes <= bytes {
            return Evicted::default();
        }
        let mut by_age = BinaryHeap::from_iter(self.idle.iter().map(|(&key, idle)| Reverse((idle.returned_at, key))));
        let (mut buffers, mut ids) = (Vec::new(), FxHashSet::default());
        // This looks through the whole pool, so a large one loses a share of its buffers and not one at a time.
        let least = self.idle.len() / 64;
        while (self.memory.pooled_bytes > bytes || buffers.len() < least)
            && let Some(Reverse((_, key))) = by_age.pop()
        {
            buffers.push(self.remove(key).buffer);
            ids.insert(key.id);
        }
        // A bind group keeps its buffers alive.
        let stale =
            self.groups.iter().map(|group| group.0).filter(|key| key.1.iter().any(|entry| ids.contains(&entry.0)));
        let stale: Vec<GroupKey> = stale.cloned().collect();
        (buffers, stale.iter().filter_map(|key| self.groups.pop(key)).collect())
    }

    fn room_after(&self, bytes: u64) -> Result<u64> {
        let live = self.memory.live_bytes;
        self.budget.checked_sub(live + self.slack + bytes).ok_or(Error::OutOfMemory { bytes, live })
    }

    fn shrink(&mut self) -> Evicted {
        self.shrink_to(if self.running { u64::MAX } else { self.cap.max(self.working_set) })
    }

    fn remove(&mut self, key: Key) -> Idle {
        let idle = self.idle.remove(&key).expect("it has just been found");
        self.memory.pooled_bytes -= key.bytes;
        idle
    }

    fn lend(&mut self, gpu: &Arc<Gpu>, key: Key, buffer: wgpu::Buffer, last_taken: Option<u64>, slack: u64) -> Lease {
        if last_taken != Some(self.evaluation) {
            self.working_set += key.bytes;
        }
        if key.usage == Usage::Storage {
            self.slack += slack;
            self.memory.live_bytes += key.bytes - slack;
            self.memory.live_buffers += 1;
            self.memory.peak_bytes = self.memory.peak_bytes.max(self.memory.live_bytes);
        }
        let (evaluation, is_unused) = (self.evaluation, true.into());
        Lease {
            gpu: gpu.clone(),
            key,
            buffer,
            evaluation,
            abandoned: Mutex::default(),
            is_unused,
            slack,
            rest: Vec::new(),
        }
    }

    fn lend_idle(&mut self, gpu: &Arc<Gpu>, key: Key, slack: u64) -> Lease {
        let idle = self.remove(key);
        let mut lease = self.lend(gpu, key, idle.buffer, Some(idle.evaluation), slack);
        (lease.abandoned, lease.is_unused) = (idle.abandoned.into(), idle.is_unused.into());
        lease
    }
}

/// While this lives, the pool evicts nothing that it does not have to.
pub struct Running<'a>(&'a Gpu);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let mut pool = lock(&self.0.pool);
        pool.running = false;
        self.0.shrink(pool);
        self.0.residency.iter().for_each(Residency::note_use);
    }
}

impl Gpu {
    /// Bounds the idle bytes.
    pub fn set_cap(&self, cap: u64) {
        let mut pool = lock(&self.pool);
        pool.cap = cap;
        self.shrink(pool);
    }

    pub(super) fn take_back(&self, lease: &Lease) {
        let (&Lease { key, evaluation, slack, .. }, buffer) = (lease, lease.buffer.clone());
        let (abandoned, is_unused) = (lock(&lease.abandoned).take(), lease.is_unused.load(Ordering::Relaxed));
        let mut pool = lock(&self.pool);
        if key.usage == Usage::Storage {
            pool.slack -= slack;
            pool.memory.live_bytes -= key.bytes - slack;
            pool.memory.live_buffers -= 1;
        }
        pool.memory.pooled_bytes += key.bytes;
        pool.clock += 1;
        let (returned_at, was_stand_in) = (pool.clock, lease.is_stand_in());
        pool.idle.insert(key, Idle { buffer, returned_at, evaluation, abandoned, is_unused, was_stand_in });
        self.shrink(pool);
    }

    fn shrink(&self, mut pool: MutexGuard<Pool>) {
        let evicted = pool.shrink();
        drop(pool);
        self.free(evicted);
    }

    fn free(&self, (buffers, _groups): Evicted) {
        if let Some(residency) = self.residency.as_ref().filter(|_| !buffers.is_empty()) {
            residency.remove(&buffers);
        }
    }

    /// Bounds the idle and the live bytes together.
    pub fn set_budget(&self, budget: Option<u64>) {
        lock(&self.pool).budget = budget.or(self.working_set).unwrap_or(u64::MAX);
        self.evict(self.check_budget(0).unwrap_or(0));
    }

    /// Records the size of a cache.
    pub fn note(&self, change: impl FnOnce(&mut Memory)) {
        change(&mut lock(&self.pool).memory);
    }

    pub fn memory(&self) -> Memory {
        let wgpu = self.device.get_internal_counters().hal;
        let (wgpu_buffers, wgpu_bytes) = (wgpu.buffers.read() as usize, wgpu.buffer_memory.read() as u64);
        let pool = lock(&self.pool);
        let pooled_bytes = pool.memory.pooled_bytes + pool.slack;
        Memory { pooled_bytes, pooled_buffers: pool.idle.len(), wgpu_buffers, wgpu_bytes, ..pool.memory }
    }

    pub fn reset_peak(&self) {
        let memory = &mut lock(&self.pool).memory;
        memory.peak_bytes = memory.live_bytes;
    }

    pub(super) fn start_evaluation(&self) -> Running<'_> {
        let mut pool = lock(&self.pool);
        pool.evaluation += 1;
        (pool.running, pool.working_set) = (true, 0);
        Running(self)
    }

    pub(super) fn evict(&self, keep: u64) {
        let evicted = lock(&self.pool).shrink_to(keep);
        self.free(evicted);
    }

    /// The bytes that the budget would have left after allocating `bytes`.
    pub(super) fn check_budget(&self, bytes: u64) -> Result<u64> {
        lock(&self.pool).room_after(bytes)
    }

    /// The size of the buffer for `bytes`. There are sixteen sizes to each doubling.
    pub(super) fn size_class(&self, bytes: u64) -> u64 {
        bytes.max(1).next_multiple_of((bytes.next_power_of_two() / 32).max(256)).min(self.max_buffer_bytes)
    }

    /// Whether so many buffers for arrays are idle of each size, and the budget has room for them all.
    pub(super) fn has_idle(&self, sizes: &[(u64, usize)]) -> bool {
        let pool = lock(&self.pool);
        let has = |&(bytes, count): &(u64, usize)| {
            let first = Key { usage: Usage::Storage, bytes, id: 0 };
            pool.idle.range(first..=Key { id: u64::MAX, ..first }).nth(count - 1).is_some()
        };
        sizes.iter().all(has) && pool.room_after(sizes.iter().map(|&(bytes, count)| bytes * count as u64).sum()).is_ok()
    }

    /// An idle buffer for a temporary of `bytes`, if there is none of its own size but one that is somewhat larger. So
    /// work on a new, shorter length makes no buffer. One that this evaluation has wanted for itself is left alone.
    pub(super) fn stand_in(self: &Arc<Self>, bytes: u64) -> Option<Lease> {
        let (size, mut pool) = (self.size_class(bytes), lock(&self.pool));
        let slack = MOST_SLACK.max(7 * size).min(pool.room_after(size).ok()? / 64);
        let first = Key { usage: Usage::Storage, bytes: size, id: 0 };
        let is_free =
            |(key, idle): &(&Key, &Idle)| key.bytes == size || idle.was_stand_in || idle.evaluation != pool.evaluation;
        let (&key, _) = pool.idle.range(first..=Key { bytes: size + slack, id: u64::MAX, ..first }).find(is_free)?;
        (key.bytes > size).then(|| pool.lend_idle(self, key, key.bytes - size))
    }

    /// An idle buffer of exactly the size `larger`, for a temporary of `bytes`.
    pub(super) fn stand_in_of(self: &Arc<Self>, larger: u64, bytes: u64) -> Option<Lease> {
        let (first, mut pool) = (Key { usage: Usage::Storage, bytes: larger, id: 0 }, lock(&self.pool));
        pool.room_after(larger).ok()?;
        let (&key, _) = pool.idle.range(first..=Key { id: u64::MAX, ..first }).next()?;
        Some(pool.lend_idle(self, key, larger - self.size_class(bytes)))
    }

    pub(super) fn acquire(self: &Arc<Self>, usage: Usage, bytes: u64) -> Result<Lease> {
        if bytes <= self.max_buffer_bytes {
            return self.acquire_buffer(usage, bytes);
        }
        self.check_budget(bytes)?;
        let starts = (0..bytes).step_by(self.piece_bytes as usize);
        let mut pieces = starts.map(|start| self.acquire_buffer(usage, self.piece_bytes.min(bytes - start)));
        let mut first = pieces.next().expect("there are several")?;
        first.rest = pieces.collect::<Result<_>>()?;
        Ok(first)
    }

    fn acquire_buffer(self: &Arc<Self>, usage: Usage, bytes: u64) -> Result<Lease> {
        let bytes = self.size_class(bytes);
        let mut pool = lock(&self.pool);
        // A budget that was lowered below what is live must not keep that from being read.
        let room = if usage == Usage::Storage { pool.room_after(bytes)? } else { pool.room_after(0).unwrap_or(0) };
        let first = Key { usage, bytes, id: 0 };
        if let Some((&key, _)) = pool.idle.range(first..=Key { id: u64::MAX, ..first }).next() {
            return Ok(pool.lend_idle(self, key, 0));
        }
        pool.clock += 1;
        let key = Key { id: pool.clock, ..first };
        drop(pool);

        self.evict(room);
        let storage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let usages = match usage {
            Usage::Storage if self.unified_memory && bytes >= LEAST_SHARED_BYTES => storage | BufferUsages::MAP_WRITE,
            Usage::Storage => storage,
            Usage::Scratch => BufferUsages::STORAGE,
            Usage::Readback => BufferUsages::MAP_READ | BufferUsages::COPY_DST,
        };
        let buffer = self.create_buffer(bytes, usages).or_else(|_| {
            self.evict(0);
            self.wait_idle()?;
            self.create_buffer(bytes, usages)
        })?;
        self.residency.iter().for_each(|residency| residency.add(&buffer));
        Ok(lock(&self.pool).lend(self, key, buffer, None, 0))
    }

    pub(super) fn bind_group(&self, key: &GroupKey, create: impl FnOnce() -> wgpu::BindGroup) -> wgpu::BindGroup {
        if let Some(group) = lock(&self.pool).groups.get(key) {
            return group.clone();
        }
        let group = self.watched(create);
        self.count(|counters| counters.bind_groups_created += 1);
        let mut pool = lock(&self.pool);
        pool.groups.put(key.clone(), group.clone());
        let oldest = (pool.groups.len() > MAX_BIND_GROUPS).then(|| pool.groups.pop_lru());
        drop((pool, oldest));
        group
    }
}
