//! A request fails for lack of memory only if it cannot fit.
//!
//! Random scripts run against a limit. At each refusal, an oracle that knows only the blocks and
//! their regions works out whether the request could have been served. More seeds:
//! `SUBPOOL_SEEDS=100 cargo test --test suite oracle`.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZero;
use std::ops::Range;
use std::sync::mpsc::{Sender, channel};

use fastrand::Rng;
use subpool::strategies::AnyConfig;
use subpool::testing::check_invariants;
use subpool::{ErrorKind, Registry};

use crate::common::*;

const LIMIT: usize = 48 * MIB;
const GRANULARITY: usize = 64 * KIB;
const PAGE: usize = 2 * MIB;
const LARGEST_CLASS: usize = 32 * KIB;
/// A small block keeps its whole slab, which lies within this distance of it.
const SLAB: usize = 128 * KIB;

/// A manager's index, and a key.
type Owner = (usize, u32);

#[derive(Clone)]
struct Held {
    owner: Owner,
    address: NonZero<usize>,
    /// What it keeps from other uses.
    kept: Range<usize>,
    region: Range<usize>,
    /// The stream that it was allocated on.
    stream: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
struct Request {
    owner: Owner,
    size: usize,
    align: usize,
    stream: Option<usize>,
}

struct World {
    rig: Rig,
    managers: Vec<Manager>,
    queues: [Queue; 2],
    live: Vec<Held>,
    pending: Vec<Held>,
}

impl World {
    /// With `is_device`, two managers share a small device. If not, one has a maximum size.
    fn new(rig: Rig, is_device: bool) -> Self {
        let (rig, registry) =
            (if is_device { rig.with_capacity(LIMIT) } else { rig }, Registry::new());
        let build = |_| {
            let builder = rig.builder().registry(&registry);
            if is_device { builder } else { builder.max_size(LIMIT) }.build().unwrap()
        };
        let managers = (0..1 + usize::from(is_device)).map(build).collect();
        Self {
            rig,
            managers,
            queues: [(); 2].map(|()| Queue::stalled()),
            live: Vec::new(),
            pending: Vec::new(),
        }
    }

    /// Returns whether it was refused.
    fn allocate(&mut self, request: Request) -> bool {
        let Request { owner, size, align, stream } = request;
        let manager = &self.managers[owner.0];
        let result = match stream {
            Some(index) => {
                manager.allocate_async(&owner.1, size, align, &self.queues[index].handle)
            }
            None => manager.allocate_raw(&owner.1, size, align),
        };
        let ptr = match result {
            Ok(ptr) => ptr,
            Err(error) => {
                assert!(matches!(error.kind(), ErrorKind::LimitExceeded | ErrorKind::OutOfMemory));
                assert_eq!(self.way_to_serve(request), None, "{request:?} was refused: {error}");
                return true;
            }
        };
        let found = manager.registry().lookup(ptr.as_ptr()).unwrap();
        let (start, base) = (ptr.addr().get(), found.region_base().addr().get());
        let (region, margin) =
            (base..base + found.region_size(), if size <= LARGEST_CLASS { SLAB } else { 0 });
        let kept = (start - margin).max(base)..(start + found.size() + margin).min(region.end);
        self.live.push(Held { owner, address: ptr.addr(), kept, region, stream });
        false
    }

    fn free(&mut self, index: usize) {
        let held = self.live.swap_remove(index);
        let (manager, ptr) = (&self.managers[held.owner.0], pointer(held.address));
        match held.stream {
            Some(index) => self.queues[index].free(manager, ptr).map(|()| self.pending.push(held)),
            None => free(manager, ptr),
        }
        .unwrap();
    }

    /// Completes every pending free, without telling the managers.
    fn catch_up(&mut self) {
        self.queues.iter().for_each(|queue| queue.stream.resume());
        self.queues = [(); 2].map(|()| Queue::stalled());
        self.live.iter_mut().for_each(|held| held.stream = None);
        self.pending.clear();
    }

    fn way_to_serve(&self, request: Request) -> Option<&'static str> {
        let is_virtual = |held: &&Held| held.region.len() > LIMIT;
        let all = || self.live.iter().chain(&self.pending);
        let pages = all()
            .filter(is_virtual)
            .flat_map(|held| held.kept.start / PAGE..held.kept.end.div_ceil(PAGE));
        let regions: BTreeMap<_, _> =
            all().filter(|held| !is_virtual(held)).map(|held| (held.region.start, held)).collect();
        let kept = pages.collect::<BTreeSet<_>>().len() * PAGE
            + regions.values().map(|held| held.region.len()).sum::<usize>();
        let padded = request.size + request.align.saturating_sub(GRANULARITY);
        if kept + padded.next_multiple_of(GRANULARITY) <= LIMIT {
            return Some("a region of its own fits");
        }
        let mut own = regions.values().filter(|held| held.owner == request.owner);
        own.any(|held| self.has_hole(&held.region, request)).then_some("there is a hole")
    }

    /// Whether a region that is not virtual has room, where a stream may use pending blocks too.
    fn has_hole(&self, region: &Range<usize>, request: Request) -> bool {
        let size = request.size.next_multiple_of(4 * KIB);
        // A region that was got for an alignment is used only from that on.
        let (size, step, start) = match self.rig.config {
            AnyConfig::Arena(_) if !self.rig.is_virtual() => {
                (size, 4 * KIB, region.start.next_multiple_of(MIB))
            }
            AnyConfig::Buddy(_) if region.len().is_power_of_two() && region.len() > 2 * MIB => {
                (size.next_power_of_two(), size.next_power_of_two(), region.start)
            }
            _ => return false,
        };
        let all = || self.live.iter().chain(&self.pending).filter(|held| held.region == *region);
        // An unpooled block has its region to itself.
        if all().any(|held| held.kept.len() + GRANULARITY + request.align.max(MIB) > region.len()) {
            return false;
        }
        let blocking =
            self.live.iter().chain(self.pending.iter().filter(|_| request.stream.is_none()));
        let blocking: Vec<_> = blocking.filter(|held| held.region == *region).collect();
        (start..=region.end - size).step_by(step).any(|start| {
            start.is_multiple_of(request.align)
                && blocking
                    .iter()
                    .all(|held| held.kept.end <= start || start + size <= held.kept.start)
        })
    }
}

/// Takes the world, makes some calls, and gives it back: each thread has a cache of its own.
type Turn = (World, u64, Sender<(World, usize)>);

fn play(world: &mut World, seed: u64, has_streams: bool) -> usize {
    let (mut random, mut refusals) = (Rng::with_seed(seed), 0);
    for _ in 0..25 {
        match random.u8(..100) {
            0..2 if has_streams => world.catch_up(),
            0..42 if !world.live.is_empty() => world.free(random.usize(..world.live.len())),
            _ => {
                let bits = if random.bool() { random.u32(6..24) } else { random.u32(18..24) };
                refusals += usize::from(world.allocate(Request {
                    owner: (random.usize(..world.managers.len()), random.u32(..3)),
                    size: random.usize(1 << (bits - 1)..=1 << bits),
                    align: if random.u8(..6) == 0 { 1 << random.u32(..21) } else { 8 },
                    stream: (has_streams && random.bool()).then(|| random.usize(..2)),
                }));
            }
        }
    }
    if refusals > 3 {
        (0..world.live.len() / 3).for_each(|_| world.free(random.usize(..world.live.len())));
    }
    refusals
}

fn check(is_device: bool, has_streams: bool) {
    let seeds = std::env::var("SUBPOOL_SEEDS").map_or(3, |count| count.parse().expect("a number"));
    for (seed, rig) in (0..seeds).flat_map(|seed: u64| Rig::all().map(move |rig| (seed, rig))) {
        let threads = [(); 3].map(|()| {
            let (sender, turns) = channel::<Turn>();
            std::thread::spawn(move || {
                for (mut world, seed, reply) in turns {
                    let refusals = play(&mut world, seed, has_streams);
                    reply.send((world, refusals)).unwrap();
                }
            });
            sender
        });
        let (mut world, mut refusals) = (World::new(rig, is_device), 0);
        for (turn, thread) in (0..120).zip(threads.iter().cycle()) {
            let (reply, result) = channel();
            thread.send((world, seed << 32 | turn, reply)).unwrap();
            let (next, refused) =
                result.recv().unwrap_or_else(|_| panic!("seed {seed}, turn {turn}"));
            (world, refusals) = (next, refusals + refused);
        }
        assert!(refusals > 20, "the limit was hardly met");
        world.managers.iter().for_each(check_invariants);
        world.catch_up();
        (0..world.live.len()).for_each(|_| world.free(0));
        world.managers.iter().for_each(|manager| manager.trim(0).unwrap());
        world.rig.assert_all_returned();
    }
}

#[test]
fn under_a_maximum_size() {
    check(false, false);
}

#[test]
fn under_a_maximum_size_with_streams() {
    check(false, true);
}

#[test]
fn on_a_small_device() {
    check(true, false);
}

#[test]
fn on_a_small_device_with_streams() {
    check(true, true);
}
