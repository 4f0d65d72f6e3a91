//! Safe code that is wrong: strategies that lie or panic, and keys that hash badly.

use std::hash::{Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use subpool::placement::*;
use subpool::providers::Host;
use subpool::strategies::{Arena, ArenaConfig};
use subpool::testing::{Simulated, check_invariants};
use subpool::{Capabilities, Error, ErrorKind, PoolManager, Strategy, SubPool};

use crate::common::*;

/// An `Arena` that now and then corrupts its answer, names memory that is in use, or panics.
struct Liar {
    honest: Arena,
    random: Rng,
    past: Vec<Span>,
}

impl Liar {
    fn twist(&mut self, span: Span) -> Span {
        self.past.push(span);
        let (other, (region, offset, size)) = (
            self.past[self.random.usize(..self.past.len())],
            (span.region(), span.offset(), span.size()),
        );
        let twisted = match self.random.u8(..60) {
            0 => other,
            1 => Span::new(other.region(), offset, size),
            2 => Span::new(region, offset + 8, size),
            3 => Span::new(region, offset.wrapping_sub(PAGE), size),
            4 => Span::new(region, offset, size - PAGE),
            5 => Span::new(region, offset, size + 1),
            6 => Span::new(region, offset, 4 * size),
            7 => Span::new(region, PAGE.wrapping_neg(), size),
            8 => Span::new(region, offset, PAGE.wrapping_neg()),
            9 => std::panic::resume_unwind(Box::new("on purpose")),
            _ => span,
        };
        twisted.with_token(span.token())
    }
}

impl Strategy for Liar {
    type Config = u64;

    fn plan(_: &u64, provider: &Capabilities) -> Result<Plan, Error> {
        Arena::plan(&ArenaConfig::default(), provider)
    }

    fn new(&seed: &u64, provider: &Capabilities) -> Self {
        Self {
            honest: Arena::new(&ArenaConfig::default(), provider),
            random: Rng::with_seed(seed),
            past: Vec::new(),
        }
    }

    fn allocate(&mut self, request: SpanRequest) -> Placement {
        match self.honest.allocate(request) {
            Placement::Span(span) => Placement::Span(self.twist(span)),
            _ if self.random.u8(..8) == 0 => Placement::Grow(Growth::new(0)),
            growth => growth,
        }
    }

    fn add_region(&mut self, region: Region, request: SpanRequest) -> Span {
        let span = self.honest.add_region(region, request);
        self.twist(span)
    }

    // The honest arena is not told: it would trip over its own records, and could loop for good.
    fn free(&mut self, span: Span) -> bool {
        self.twist(span) != span
    }

    fn reclaim(&mut self, reclaim: &mut Reclaim<'_>) {
        for span in self.past.iter().rev().take(20) {
            let offsets = span.offset()..self.random.usize(..);
            let idle = reclaim.idle_pages(span.region(), offsets, usize::MAX);
            let run = idle
                .filter(|_| self.random.bool())
                .unwrap_or(span.offset()..span.offset() + span.size());
            let _ = reclaim.take_pages(Span::new(span.region(), run.start, run.len()));
            assert!(!reclaim.release_region(span.region()) || self.random.bool());
        }
    }

    fn resize(&mut self, span: Span, size: usize) -> Option<Span> {
        Some(self.twist(Span::new(span.region(), span.offset(), size)))
    }
}

#[test]
fn a_strategy_that_lies_or_panics_harms_no_block() {
    for seed in 0..8 {
        let mapping = move |(): &()| Ok(SubPool::with(seed, Host::new()));
        let manager = PoolManager::<(), Liar, _>::builder(mapping).build().unwrap();
        let (allocator, mut random) = (manager.allocator(&()).unwrap(), Rng::with_seed(seed));
        let (mut live, mut refused) = (Vec::<allocator_api2::vec::Vec<u8, _>>::new(), 0);
        for step in 0..600 {
            let mut bytes = if live.len() > 30 {
                live.swap_remove(random.usize(..30))
            } else {
                allocator_api2::vec::Vec::new_in(&allocator)
            };
            assert!(bytes.iter().all(|&byte| byte == bytes.len() as u8), "a block was overwritten");
            let bits = random.u32(3..18);
            let size = random.usize(1..1 << bits);
            bytes.clear();
            if step % 3 != 0 && bytes.try_reserve_exact(size).is_ok() {
                bytes.resize(size, size as u8);
                live.push(bytes);
            }
            let error = kind(manager.allocate(&(), size, 1 << random.u32(..16)))
                .or(kind(manager.maintain()));
            assert!(error.is_none_or(|kind| kind == ErrorKind::Strategy), "{error:?}");
            refused += usize::from(error.is_some());
        }
        check_invariants(&manager);
        assert!(refused > 10);
        drop(live);
        drop(allocator);
        manager.remove(&()).ok();
        assert_eq!((manager.stats().used, manager.stats().reserved), (0, 0));
    }
}

#[test]
fn bad_size_classes_are_refused() {
    struct Classes;
    impl Strategy for Classes {
        type Config = Vec<(usize, usize)>;
        fn plan(classes: &Self::Config, _: &Capabilities) -> Result<Plan, Error> {
            Ok(classes
                .iter()
                .fold(Plan::new(), |plan, &(block, slab)| plan.with_class(block, slab)))
        }
        fn new(_: &Self::Config, _: &Capabilities) -> Self {
            Self
        }
        fn allocate(&mut self, _: SpanRequest) -> Placement {
            unreachable!()
        }
        fn add_region(&mut self, _: Region, _: SpanRequest) -> Span {
            unreachable!()
        }
        fn free(&mut self, _: Span) -> bool {
            unreachable!()
        }
        fn reclaim(&mut self, _: &mut Reclaim<'_>) {}
    }
    let too_many = (1..=256).map(|step| (8 * step, PAGE)).collect();
    for classes in [
        vec![(0, PAGE)],
        vec![(12, PAGE)],
        vec![(16, PAGE), (8, PAGE)],
        vec![(8, 100)],
        vec![(8, MIB)],
        vec![(2 * PAGE, PAGE)],
        too_many,
    ] {
        let manager = PoolManager::<(), Classes, _>::builder(move |()| {
            Ok(SubPool::with(classes.clone(), Simulated::new()))
        })
        .build()
        .unwrap();
        assert!(manager.sub_pool(&()).unwrap_err().to_string().starts_with("the size class of"));
    }
}

#[derive(Clone, Copy, Debug)]
enum BadKey {
    Collides(u32),
    HashesAtRandom,
    EqualsNothing,
    PanicsInHash,
    PanicsInEq,
}

impl Hash for BadKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self {
            Self::HashesAtRandom => {
                state.write_u128(std::time::UNIX_EPOCH.elapsed().unwrap().as_nanos())
            }
            Self::PanicsInHash => std::panic::resume_unwind(Box::new(())),
            _ => {}
        }
    }
}

impl PartialEq for BadKey {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Collides(a), Self::Collides(b)) => a == b,
            (_, Self::PanicsInEq) => std::panic::resume_unwind(Box::new(())),
            _ => matches!((self, other), (Self::HashesAtRandom, Self::HashesAtRandom)),
        }
    }
}

impl Eq for BadKey {}

#[test]
fn a_key_with_a_bad_hash_or_eq_corrupts_nothing_and_blocks_nobody() {
    let device = Simulated::new();
    let provider = device.clone();
    let manager =
        PoolManager::<BadKey, Arena, _>::builder(move |_| Ok(SubPool::new(provider.clone())))
            .build()
            .unwrap();
    let keys = |step: u32| {
        [
            BadKey::Collides(step % 7),
            BadKey::HashesAtRandom,
            BadKey::EqualsNothing,
            BadKey::PanicsInHash,
            BadKey::PanicsInEq,
        ]
    };
    let work = || {
        let attempt =
            |key| catch_unwind(AssertUnwindSafe(|| manager.allocate(&key, 64, 8).unwrap())).ok();
        (0..40).flat_map(keys).filter_map(attempt).collect::<Vec<_>>()
    };
    let blocks = std::thread::scope(|scope| {
        [scope.spawn(work), scope.spawn(work)].map(|thread| thread.join().unwrap())
    });
    assert_eq!(manager.stats().used, 2 * 40 * 3 * 64);
    check_invariants(&manager);
    drop((manager, blocks));
    assert_eq!(device.bytes_held(), 0);
}

/// An `Arena` that lets a span grow in place, and never shrink.
struct Greedy(Arena);

impl Strategy for Greedy {
    type Config = ArenaConfig;

    fn plan(config: &ArenaConfig, provider: &Capabilities) -> Result<Plan, Error> {
        Arena::plan(config, provider)
    }

    fn new(config: &ArenaConfig, provider: &Capabilities) -> Self {
        Self(Arena::new(config, provider))
    }

    fn allocate(&mut self, request: SpanRequest) -> Placement {
        self.0.allocate(request)
    }

    fn add_region(&mut self, region: Region, request: SpanRequest) -> Span {
        self.0.add_region(region, request)
    }

    fn free(&mut self, span: Span) -> bool {
        self.0.free(span)
    }

    fn reclaim(&mut self, reclaim: &mut Reclaim<'_>) {
        self.0.reclaim(reclaim);
    }

    fn resize(&mut self, span: Span, size: usize) -> Option<Span> {
        (size > span.size()).then(|| self.0.resize(span, size))?
    }
}

#[test]
fn a_resize_that_cannot_be_undone_leaves_the_counters_true() {
    let builder = PoolManager::<(), Greedy, _>::builder(|()| Ok(SubPool::new(Host::new())));
    let manager = builder.max_size(16 * MIB).sanitizers(false).build().unwrap();
    let kept = manager.allocate(&(), 12 * MIB, 8).unwrap();
    let allocator = manager.allocator(&()).unwrap();
    let mut bytes = allocator_api2::vec::Vec::<u8, _>::with_capacity_in(2 * MIB, allocator);
    assert!(bytes.try_reserve_exact(8 * MIB).is_err());
    drop(bytes);
    assert_eq!(manager.stats().used, kept.size());
}
