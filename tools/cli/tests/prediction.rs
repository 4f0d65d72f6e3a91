//! The replay of a manager's own log, against the run that wrote it.

#[allow(dead_code, reason = "shared with the other tests")]
mod common;

use std::time::Duration;

use fastrand::Rng;
use subpool::strategies::{
    AnyConfig, AnyStrategy, ArenaConfig, BucketConfig, BuddyConfig, DirectConfig,
};
use subpool::testing::{Paging, Simulated, SimulatedStream};
use subpool::{PoolManager, Stats, StreamHandle, SubPool};

fn queue(random: &mut Rng) -> (SimulatedStream, StreamHandle) {
    let queue = if random.u8(..5) == 0 {
        SimulatedStream::new().thread_bound()
    } else {
        SimulatedStream::new()
    };
    (queue.clone(), StreamHandle::register(queue))
}

/// Runs a random job on a random device, and returns its counters before it ends.
fn record(seed: u64, config: AnyConfig, log: std::fs::File) -> Stats {
    let mut random = Rng::with_seed(seed);
    let (granularity, paging) = (
        4096 << random.u8(..10),
        random
            .choice([None, Some(Paging::Plain), Some(Paging::MapsOnce), Some(Paging::MapsTwice)])
            .unwrap(),
    );
    let mapping = move |_: &u8| {
        let device = Simulated::new().with_granularity(granularity).with_capacity(1 << 40);
        let device = paging
            .into_iter()
            .fold(device, |device, paging| device.with_virtual_memory(2 << 20).with_paging(paging));
        Ok(SubPool::<AnyStrategy, _>::with(config.clone(), device))
    };
    let mut builder = PoolManager::builder(mapping)
        .log(log)
        .pending_timeout(Duration::ZERO)
        .device_waits(random.u8(..4) == 0);
    match random.u8(..6) {
        0 => builder = builder.max_size(96 << 20),
        1 => builder = builder.cache_limit(8 << 20),
        2 => builder = builder.release_threshold(64 << 20),
        3 => builder = builder.headroom((1 << 40) - (256 << 20)),
        _ => {}
    }
    let manager = builder.build().unwrap();
    let mut queues: Vec<_> = (0..random.usize(1..4)).map(|_| queue(&mut random)).collect();
    let (keys, bits, rare, mut live) =
        (random.u8(1..4), random.u8(12..24), random.u32(40..3000), Vec::new());
    for _ in 0..9000 {
        let index = random.usize(..queues.len());
        let ((stream, handle), other) = (&queues[index], &queues[0].1);
        match random.u32(..rare) {
            0 => stream.stall(),
            1 | 2 => stream.resume(),
            3 => stream.step(),
            4 => {
                queues.iter().for_each(|(stream, _)| stream.resume());
                handle.synchronize().unwrap();
            }
            5 => manager.trim(random.usize(..50 << 20)).unwrap(),
            6 => manager.maintain().unwrap(),
            7 if random.u8(..9) == 0 => drop(manager.remove(&0)),
            8 if random.u8(..9) == 0 => {
                stream.resume();
                queues[index] = queue(&mut random);
            }
            _ if random.usize(..200) >= live.len() => {
                let (key, align, limit) =
                    (random.u8(..keys), 1 << random.u8(..14), 2 << random.u8(..bits));
                let size = random.usize(1..limit);
                live.extend(if random.bool() {
                    manager.allocate_raw(&key, size, align)
                } else {
                    manager.allocate_async(&key, size, align, handle)
                });
            }
            _ => {
                let ptr = live.swap_remove(random.usize(..live.len()));
                // SAFETY: the block is ours, and nothing uses it.
                unsafe {
                    match random.u8(..8) {
                        0 | 1 => manager.free(ptr),
                        2 => manager
                            .free_after(ptr, [handle.record().unwrap(), other.record().unwrap()]),
                        3 => manager.registry().free_after_streams(ptr, [handle, other]),
                        _ => manager.free_async(ptr, handle),
                    }
                }
                .unwrap();
            }
        }
    }
    manager.stats()
}

#[test]
fn a_replay_gives_the_runs_peak_and_provider_calls() {
    let strategies: [(_, AnyConfig); 4] = [
        ("arena", ArenaConfig::default().into()),
        ("bucket", BucketConfig::default().into()),
        ("buddy", BuddyConfig::default().into()),
        ("direct", DirectConfig::default().into()),
    ];
    let seeds = 16 * std::env::var("SUBPOOL_SEEDS").map_or(2, |seeds| seeds.parse().unwrap());
    let mut wrong = Vec::new();
    for (seed, (name, config)) in (0..seeds).zip(strategies.iter().cycle()) {
        let file = tempfile::NamedTempFile::new().unwrap();
        let stats = record(seed, config.clone(), file.reopen().unwrap());
        let path = file.path().to_str().unwrap();
        let run = common::subpool(&["replay", path, "--json", "--streams", "--strategy", name])
            .succeeded()
            .json()
            .remove(0);
        for (field, truth) in [
            ("peak_reserved", stats.peak_reserved as u64),
            ("provider_calls", stats.provider_calls),
        ] {
            let ratio = run[field].as_f64().unwrap() / truth as f64;
            println!("seed {seed}, {name}, {field}: {ratio:.4}");
            wrong.extend((!(0.9..=1.1).contains(&ratio)).then_some((seed, name, field, ratio)));
        }
    }
    assert_eq!(wrong, []);
}

const OWN: &str = "\
Thread,Time,Action,Pointer,Size,Stream,Key,Align,Detail
1,00:00:00.000000,begin,0x0,0,0x0,0,0,version=2
1,00:00:00.000000,open,0x0,0,0x0,0,0,type=device
1,00:00:00.000000,allocate,0x1000,8388608,0x0,0,8,
1,00:00:00.000000,free,0x1000,8388608,0x0,0,0,
1,00:00:01.000000,maintain,0x0,0,0x0,0,0,
1,00:00:20.000000,maintain,0x0,0,0x0,0,0,
1,00:00:20.000000,allocate,0x1000,8388608,0x0,0,8,
";

#[test]
fn memory_decays_by_the_logs_clock() {
    let regions = |log: &str, decay| {
        common::replay(log, &["--json", "--strategy=arena", decay]).succeeded().json()[0]["provider_allocations"].clone()
    };
    assert_eq!(regions(OWN, "--decay=10"), 2);
    assert_eq!(regions(OWN, "--decay=30"), 1);
    assert_eq!(regions(&OWN.replace(":20.", ":02."), "--decay=10"), 1);
}

#[test]
fn a_request_that_the_headroom_refused_is_replayed() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mapping = |_: &u8| Ok(SubPool::new(Simulated::new().with_capacity(96 << 20)));
    let manager = PoolManager::<_, AnyStrategy, _>::builder(mapping).log(file.reopen().unwrap());
    let manager = manager.headroom(32 << 20).build().unwrap();
    let _live = manager.allocate(&0, 40 << 20, 8).unwrap();
    manager.allocate(&0, 40 << 20, 8).unwrap_err();
    manager.flush_log().unwrap();
    let log = std::fs::read_to_string(file.path()).unwrap();
    let replay = |flags: &[&str]| {
        let flags = [&["--strategy=arena", "--json"], flags].concat();
        common::replay(&log, &flags).succeeded().json().remove(0)
    };
    assert_eq!(replay(&[])["provider_calls"], manager.stats().provider_calls);
    // With more room it would succeed, and add a block that the program never had.
    for flag in ["--headroom=0", "--device-size=1G"] {
        assert_eq!(replay(&[flag])["peak_reserved"], manager.stats().peak_reserved);
    }
}

#[test]
fn a_log_that_cannot_be_followed_is_refused() {
    common::replay(OWN.replace("version=2", "version=3"), &[])
        .refused("line 2: the log is of version 3");
    common::replay(OWN.replace("0x0,0,8", "0x0,5,8"), &[])
        .refused("line 4: no earlier row opens the key 5");
    common::replay(OWN.replace("0,8,", "0,9,"), &[]).refused("line 4: the alignment 9");
    common::replay(OWN.repeat(2), &[]).refused("line 10: another manager's log begins here");
}

#[test]
fn a_growable_block_is_replayed() {
    let (file, stream) = (tempfile::NamedTempFile::new().unwrap(), SimulatedStream::new());
    let mapping = |_: &u8| Ok(SubPool::new(Simulated::new().with_virtual_memory(2 << 20)));
    let manager = PoolManager::<_, AnyStrategy, _>::builder(mapping).log(file.reopen().unwrap());
    let (manager, stream) = (manager.build().unwrap(), StreamHandle::register(stream));
    drop(manager.allocate(&0, 100 << 20, 8).unwrap());
    let mut block = manager.growable(&0, 1 << 40).unwrap();
    for step in 1..=8 {
        block.commit(0..step << 27, Some(&stream)).unwrap();
        block.decommit(1 << 20..step << 26, Some(&stream)).unwrap();
    }
    let stats = manager.stats();
    manager.flush_log().unwrap();
    let log = std::fs::read_to_string(file.path()).unwrap();
    let replay = |log: &str, passes| {
        common::replay(log, &["--strategy=arena", "--streams", "--json", "--passes", passes])
    };
    let run = replay(&log, "1").succeeded().json().remove(0);
    assert_eq!(
        (&run["peak_live"], &run["peak_reserved"]),
        (&(1 << 30).into(), &stats.peak_reserved.into())
    );
    assert_eq!(run["provider_calls"], stats.provider_calls);
    assert_eq!(replay(&log, "3").succeeded().json()[0]["peak_live"], 1 << 30);
    replay(&log.replace(",reserve,", ",commit,"), "1").refused("no earlier row reserves");
}
