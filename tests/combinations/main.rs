//! Every ability with every other, on real memory whose contents are checked.
//!
//! A longer run, with every failure and each pair on every setup: `SUBPOOL_SEEDS=13 cargo test --test combinations`.
#![cfg(target_os = "linux")]

mod device;
mod growable;
mod operations;
mod oracle;
mod world;

use operations::Op::{self, *};
use world::{Setup, World};

/// The ways into each state that a sub-pool can be in. Each comes after [`BUSY`].
const STATES: [&[Op]; 11] = [
    &[],
    &[Commit, DecommitOnStream],
    &[RouteThread, NewVector, NewVector],
    &[Capture, AllocateOnStream, FreeOnStream],
    &[AllocatePrivate, AllocateHuge, Checkpoint, FreeNewest],
    &[Export, FreeNewest],
    &[DropPrivate, Commit, Sleep],
    &[DropPrivate, Sleep, Crowd],
    &[AllocatePrivate, SleepPrivate],
    &[AllocatePrivate, FreeNewest, Close],
    &[DropPrivate, Remove],
];
/// Leaves blocks that are live, pending and idle.
const BUSY: [Op; 8] = [
    AddPrivate,
    NewVector,
    AllocateSmall,
    AllocateLarge,
    AllocateOnStream,
    FreeOnStream,
    AllocateLarge,
    FreeOldest,
];

fn seeds() -> usize {
    std::env::var("SUBPOOL_SEEDS").map_or(1, |count| count.parse().expect("a number"))
}

/// Runs `pair` in `state`, with its provider call number `failing` failing. Returns whether it made that many.
fn walk(setup: Setup, state: &[Op], pair: [Op; 2], failing: usize) -> bool {
    let mut world = World::new(setup);
    BUSY.iter().chain(state).for_each(|&op| world.apply(op));
    world.device.fail_call(failing);
    pair.into_iter().for_each(|op| world.apply(op));
    let has_failed = world.device.stop_failing();
    world.finish();
    has_failed
}

/// Takes `share` of every two states, so that two threads can run it.
fn walk_every_pair(share: usize) {
    let pairs = Op::ALL.iter().flat_map(|&first| Op::ALL.map(|second| [first, second]));
    for (number, state) in STATES.iter().enumerate().skip(share).step_by(2) {
        for (index, pair) in pairs.clone().enumerate() {
            // Neighbouring pairs get different setups, and more seeds give each pair more of them.
            for seed in 0..seeds().min(Setup::ALL.len()) {
                let setup =
                    Setup::ALL[(number + index + index / Op::ALL.len() + seed) % Setup::ALL.len()];
                // With one seed, each pair meets failures in every fourth state.
                if seeds() > 1 || (number + index) % 4 == 0 {
                    (0..).find(|&failing| !walk(setup, state, pair, failing));
                } else {
                    walk(setup, state, pair, usize::MAX);
                }
            }
        }
    }
}

#[test]
fn every_pair_of_operations_in_half_the_states_with_a_failure_at_each_call() {
    walk_every_pair(0);
}

#[test]
fn every_pair_of_operations_in_the_other_states_with_a_failure_at_each_call() {
    walk_every_pair(1);
}

#[test]
fn an_export_that_has_ended_is_not_in_the_way_of_a_restore() {
    for setup in Setup::ALL {
        let mut world = World::new(setup);
        let replace_a_block = [AddPrivate, AllocateHuge, Checkpoint, FreeNewest, AllocatePrivate];
        let ops = replace_a_block.into_iter().chain([Export, Restore, EndExport, Restore]);
        ops.for_each(|op| world.apply(op));
        world.finish();
    }
}

#[test]
fn random_operations_agree_with_the_model() {
    let mut refusals = 0;
    for (seed, setup) in
        (0..20 * seeds() as u64).flat_map(|seed| Setup::ALL.map(|setup| (seed, setup)))
    {
        let (mut world, mut random) = (World::new(setup), fastrand::Rng::with_seed(seed));
        for step in 0..300 {
            let op = Op::ALL[random.usize(..Op::ALL.len())];
            if random.u8(..40) == 0 {
                world.device.fail_call(random.usize(..8));
            }
            // Little can follow a close, and a sleep would otherwise take half the run.
            if (op != Close || step > 280) && (!op.is_sleep() || random.u8(..4) == 0) {
                world.size_seed = random.usize(..);
                world.apply(op);
            }
        }
        world.device.stop_failing();
        refusals += world.shortages;
        world.finish();
    }
    assert!(refusals > 100, "the limit was hardly met");
}
