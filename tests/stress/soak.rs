//! Threads that come and go make random calls on managers, keys and streams that do too, over
//! devices that fail at random.
//!
//! A longer run: `SUBPOOL_SOAK_CALLS=100000000 cargo test --release --test stress soak -- --nocapture`.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, RwLock};

use fastrand::Rng;
use subpool::testing::{CallKind, SimulatedFence, check_invariants};
use subpool::{Error, ErrorKind, Registry};

use crate::common::*;
use crate::heap;

const THREADS: usize = 6;
const CALLS_PER_THREAD: usize = 4000;
const LIVE_PER_THREAD: usize = 150;

/// Every block that is live, and every freed one that device work may still be using.
#[derive(Default)]
struct Oracle {
    live: BTreeMap<usize, usize>,
    busy: Vec<(usize, usize, SimulatedFence)>,
    violations: Vec<String>,
}

impl Oracle {
    fn check_unused(
        &mut self,
        what: &str,
        address: usize,
        size: usize,
        is_ordered_after: impl Fn(&SimulatedFence) -> bool,
    ) {
        self.busy.retain(|(.., work)| !work.is_done());
        let is_live = self
            .live
            .range(..address + size)
            .next_back()
            .is_some_and(|(start, len)| start + len > address);
        let is_busy = self.busy.iter().any(|(start, len, work)| {
            *start < address + size && start + len > address && !is_ordered_after(work)
        });
        if is_live || is_busy {
            self.violations.push(format!(
                "{size} bytes at {address:#x} were {what} while {}",
                if is_live { "live" } else { "busy" }
            ));
        }
    }
}

struct World {
    registry: Registry,
    rigs: Vec<Rig>,
    managers: Vec<RwLock<Manager>>,
    oracle: Arc<Mutex<Oracle>>,
    /// Live blocks that any thread may take.
    exchange: Mutex<Vec<NonZero<usize>>>,
    /// A stream that all threads use, and synchronize. Only the holder of the lock stalls it.
    shared: (Queue, Mutex<()>),
}

fn manager(rig: &Rig, registry: &Registry, random: &mut Rng) -> Manager {
    let builder = rig.builder().registry(registry).device_waits(random.bool());
    match random.u8(..3) {
        0 => builder.max_size(96 * MIB),
        1 => builder.cache_limit(8 * MIB),
        _ => builder,
    }
    .build()
    .unwrap()
}

impl World {
    fn new(seed: u64) -> Self {
        let (registry, oracle) = (Registry::new(), Arc::<Mutex<Oracle>>::default());
        let rigs: Vec<_> = Rig::all().map(|rig| rig.with_capacity(256 * MIB)).collect();
        for rig in &rigs {
            let (oracle, random) = (oracle.clone(), Mutex::new(Rng::with_seed(seed)));
            rig.device.intercept(move |call| {
                if matches!(call.kind, CallKind::Free | CallKind::Unmap | CallKind::Unreserve) {
                    oracle.lock().unwrap().check_unused(
                        "released",
                        call.address,
                        call.size,
                        |_| false,
                    );
                }
                // A release that fails is tried again, but not once its sub-pool has gone.
                let may_fail = matches!(
                    call.kind,
                    CallKind::Allocate | CallKind::Create | CallKind::Map | CallKind::Reserve
                );
                match random.lock().unwrap().u8(..100) {
                    0 if may_fail => Err(Error::new(ErrorKind::Provider, "on purpose")),
                    1 if may_fail => Err(Error::new(ErrorKind::OutOfMemory, "on purpose")),
                    _ => Ok(()),
                }
            });
        }
        let managers = rigs
            .iter()
            .map(|rig| RwLock::new(manager(rig, &registry, &mut Rng::with_seed(seed))))
            .collect();
        Self {
            registry,
            rigs,
            managers,
            oracle,
            exchange: Mutex::default(),
            shared: (Queue::running(), Mutex::default()),
        }
    }

    fn allocate(
        &self,
        manager: &Manager,
        queue: Option<&Queue>,
        random: &mut Rng,
    ) -> Option<NonNull<u8>> {
        let bits = if random.u8(..8) == 0 { random.u32(..23) } else { random.u32(..13) };
        let (key, size, align) = (
            random.u32(..3),
            random.usize(1..=1 << bits),
            if random.bool() { 8 } else { 1 << random.u32(..15) },
        );
        let result = queue.map_or_else(
            || manager.allocate_raw(&key, size, align),
            |queue| manager.allocate_async(&key, size, align, &queue.handle),
        );
        let is_explained = |error: &Error| {
            matches!(error.kind(), ErrorKind::LimitExceeded | ErrorKind::OutOfMemory)
                || error.to_string().contains("on purpose")
        };
        let ptr = result.inspect_err(|error| assert!(is_explained(error), "{error}")).ok()?;
        let found = self
            .registry
            .lookup(ptr.as_ptr().wrapping_add(size - 1))
            .expect("a live block is found");
        assert_eq!(
            (found.base(), found.key(), found.manager_id(), ptr.addr().get() % align),
            (ptr, Some(&key), manager.id(), 0)
        );
        let mut oracle = self.oracle.lock().unwrap();
        oracle.check_unused("handed out", ptr.addr().get(), found.size(), |work| {
            queue.is_some_and(|queue| queue.stream.is_after(work))
        });
        oracle.live.insert(ptr.addr().get(), found.size());
        Some(ptr)
    }

    fn free(&self, ptr: NonNull<u8>, queue: Option<&Queue>, by_fence: bool) {
        let (mut oracle, work) =
            (self.oracle.lock().unwrap(), queue.map(|queue| queue.stream.submit()));
        let size = oracle.live.remove(&ptr.addr().get()).expect("the block is live");
        oracle.busy.extend(work.clone().map(|work| (ptr.addr().get(), size, work)));
        drop(oracle);
        // SAFETY: the block is ours, and its free is ordered after its work.
        let result = unsafe {
            match queue.zip(work) {
                Some((_, work)) if by_fence => self.registry.free_after(ptr, [Box::new(work) as _]),
                Some((queue, _)) => self.registry.free_async(ptr, &queue.handle),
                None => self.registry.free(ptr),
            }
        };
        result.unwrap();
    }

    fn work(&self, seed: u64) {
        let (mut random, mut queue, mut live) =
            (Rng::with_seed(seed), Queue::stalled(), Vec::<NonNull<u8>>::new());
        let mut index = 0;
        for _ in 0..CALLS_PER_THREAD {
            let current = self.managers[index].read().unwrap().clone();
            let on = [None, None, Some(&queue), Some(&self.shared.0)][random.usize(..4)];
            match random.u16(..1000) {
                0 => {
                    *self.managers[index].write().unwrap() =
                        manager(&self.rigs[index], &self.registry, &mut random)
                }
                1 => _ = current.remove(&random.u32(..3)).unwrap(),
                2..4 => current.trim(random.usize(..8 * MIB)).unwrap(),
                4 => self.registry.maintain().unwrap(),
                5 => drop(current.set_tag(seed)),
                6 => {
                    let Queue { stream, handle } = std::mem::replace(&mut queue, Queue::stalled());
                    handle.retire().unwrap();
                    stream.resume();
                }
                7..10 => {
                    // The shared stream may be waiting for this thread's, so that runs meanwhile.
                    queue.stream.resume();
                    if let Ok(_only_one) = self.shared.1.try_lock() {
                        self.shared.0.stream.resume();
                        self.shared.0.handle.synchronize().unwrap();
                        self.shared.0.stream.stall();
                    }
                    queue.stream.stall();
                }
                10..25 => {
                    queue.stream.resume();
                    queue.stream.stall();
                }
                25..40 => index = random.usize(..self.managers.len()),
                40..100 if !live.is_empty() => {
                    // No block starts at an odd address, but this one's neighbours come and go.
                    let stray = live[random.usize(..live.len())]
                        .as_ptr()
                        .wrapping_offset(random.isize(-40_000..40_000) | 1);
                    let found = self.registry.lookup(stray);
                    assert!(found.is_none_or(
                        |found| stray.addr() - found.base().addr().get() < found.size()
                    ));
                    assert_eq!(
                        kind(free(&current, NonNull::new(stray).unwrap())),
                        Some(ErrorKind::InvalidPointer)
                    );
                }
                100..200 if !live.is_empty() => {
                    let mut exchange = self.exchange.lock().unwrap();
                    exchange.push(live.swap_remove(0).addr());
                    let surplus = exchange.len().saturating_sub(LIVE_PER_THREAD);
                    live.extend(exchange.drain(..surplus).map(pointer));
                }
                choice if random.usize(..2 * LIVE_PER_THREAD) < live.len() => {
                    self.free(live.swap_remove(random.usize(..live.len())), on, choice % 16 == 0)
                }
                _ => live.extend(self.allocate(&current, on, &mut random)),
            }
        }
        live.into_iter().for_each(|ptr| self.free(ptr, None, false));
        queue.stream.resume();
    }
}

fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |text| text.parse().expect("a number"))
}

#[test]
fn nothing_is_lost_given_out_twice_or_leaked() {
    let _turn = heap::take_turn();
    let (calls, seed) =
        (setting("SUBPOOL_SOAK_CALLS", 1_000_000), setting("SUBPOOL_SOAK_SEED", 0) as u64);
    let (world, rounds) = (World::new(seed), calls.div_ceil(THREADS * CALLS_PER_THREAD).max(8));
    let mut metadata = Vec::with_capacity(rounds);
    for round in 0..rounds {
        std::thread::scope(|scope| {
            let spawn = |thread| {
                let world = &world;
                scope.spawn(move || world.work(seed << 32 | (round * THREADS + thread) as u64))
            };
            (0..THREADS)
                .map(spawn)
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|thread| thread.join().unwrap());
        });
        assert_eq!(world.oracle.lock().unwrap().violations, [""; 0], "in round {round}");
        world.managers.iter().for_each(|manager| check_invariants(&manager.read().unwrap()));
        metadata.push(heap::bytes());
    }
    let [early, late] =
        [&metadata[..rounds / 2], &metadata[rounds / 2..]].map(|half| *half.iter().max().unwrap());
    println!(
        "{} calls; peak metadata of {early} bytes in the first half, and {late} in the second",
        rounds * THREADS * CALLS_PER_THREAD
    );
    assert!(late < early + early / 2);

    let leftovers = std::mem::take(&mut *world.exchange.lock().unwrap());
    leftovers.into_iter().for_each(|address| world.free(pointer(address), None, false));
    world.shared.0.stream.resume();
    drop(world.managers);
    world.registry.maintain().unwrap();
    world.rigs.iter().for_each(Rig::assert_all_returned);
}
