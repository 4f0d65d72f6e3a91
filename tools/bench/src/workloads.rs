//! What the contenders are made to do. Memory is never touched.

use std::hint::{black_box, spin_loop};
use std::sync::Barrier;
use std::sync::mpsc::{Receiver, channel};
use std::thread::scope;

use clap::ValueEnum;
use fastrand::Rng;
use serde::{Deserialize, Serialize};

use crate::contenders::Contender;
use crate::measure::time_each;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Workload {
    /// 64 B, with one other block live
    Hot,
    /// 10,000 live, replaced at random, log-uniform from 8 B to 32 KiB
    Mixed,
    /// `mixed` on two threads; the time in each
    Threads,
    /// 64 B blocks, freed by a second thread in batches of 256
    Handoff,
    /// 1,000 live, replaced at random, log-uniform from 64 KiB to 64 MiB
    Large,
    /// The pool of a random one of 1,000 blocks of 64 B
    #[value(name = "lookup-1k")]
    Lookup1k,
    /// The same among 100,000
    #[value(name = "lookup-100k")]
    Lookup100k,
    /// The same among 1,000,000
    #[value(name = "lookup-1m")]
    Lookup1m,
    /// The same among 1,000,000 blocks of 64 KiB
    LookupSlabs,
}

impl Workload {
    pub fn is_lookup(self) -> bool {
        matches!(self, Self::Lookup1k | Self::Lookup100k | Self::Lookup1m | Self::LookupSlabs)
    }

    pub fn job(self) -> Job {
        let pairs = match self {
            Self::Large | Self::LookupSlabs => 200_000,
            _ => 1_000_000,
        };
        Job { workload: self, threads: if self == Self::Threads { 2 } else { 1 }, pairs, seed: 0 }
    }
}

#[derive(Clone, Copy)]
pub struct Job {
    pub workload: Workload,
    pub threads: usize,
    pub pairs: usize,
    pub seed: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Sample {
    /// For each pair, or each lookup.
    pub nanos: f64,
    /// Peak reserved over the sum of the threads' peaks of live bytes, where the contender tells.
    pub footprint: Option<f64>,
}

impl Job {
    pub fn run(self, contender: &impl Contender) -> Sample {
        let timed = |nanos| Sample { nanos, footprint: None };
        match self.workload {
            Workload::Hot => timed(hot(contender, self.pairs)),
            Workload::Mixed | Workload::Threads => self.replace(contender, 10_000, 3..15),
            Workload::Large => self.replace(contender, 1_000, 16..26),
            Workload::Handoff => timed(handoff(contender, self.pairs)),
            Workload::Lookup1k => timed(lookup(contender, 1_000, 64, self.pairs)),
            Workload::Lookup100k => timed(lookup(contender, 100_000, 64, self.pairs)),
            Workload::Lookup1m => timed(lookup(contender, 1_000_000, 64, self.pairs)),
            Workload::LookupSlabs => timed(lookup(contender, 1_000_000, 64 << 10, self.pairs)),
        }
    }

    /// Keeps `live` blocks on each thread, with sizes from two to the power of `bits`.
    fn replace(
        self,
        contender: &impl Contender,
        live: usize,
        bits: std::ops::Range<u32>,
    ) -> Sample {
        let scripts: Vec<_> = (0..self.threads as u64)
            .map(|thread| Script::new(64 * self.seed + thread, live, bits.clone()))
            .collect();
        let start = Barrier::new(self.threads);
        let run = |script: &Script| {
            let mut blocks: Vec<_> =
                script.first.iter().map(|&size| Some(contender.allocate(size as usize))).collect();
            let mut play = |steps: &[(u32, u32)]| {
                for &(slot, size) in steps {
                    let slot = &mut blocks[slot as usize];
                    slot.take().into_iter().for_each(|block| contender.free(block));
                    *slot = Some(contender.allocate(size as usize));
                }
            };
            play(&script.steps[..WARM_UP]);
            start.wait();
            let nanos =
                time_each(self.pairs, || play(&script.steps[WARM_UP..WARM_UP + self.pairs]));
            start.wait();
            std::mem::forget(blocks);
            nanos
        };
        let total: f64 = scope(|scope| {
            let others: Vec<_> =
                scripts[1..].iter().map(|script| scope.spawn(|| run(script))).collect();
            run(&scripts[0])
                + others
                    .into_iter()
                    .map(|thread| thread.join().expect("no thread panics"))
                    .sum::<f64>()
        });
        let live: usize = scripts.iter().map(|script| script.peak_live(WARM_UP + self.pairs)).sum();
        let footprint = contender.peak_reserved().map(|bytes| bytes as f64 / live as f64);
        Sample { nanos: total / self.threads as f64, footprint }
    }
}

const WARM_UP: usize = 100_000;
const MAX_PAIRS: usize = 1_000_000;

/// Sizes and slots, drawn before the clock starts. The work of drawing and of reading them is the
/// same for any number of pairs, so that it drops out of an instruction count.
struct Script {
    first: Vec<u32>,
    steps: Vec<(u32, u32)>,
}

impl Script {
    fn new(seed: u64, live: usize, bits: std::ops::Range<u32>) -> Self {
        let size = |random: &mut Rng| {
            (f64::from(bits.start) + random.f64() * bits.len() as f64).exp2() as u32
        };
        let mut random = Rng::with_seed(seed);
        let first = (0..live).map(|_| size(&mut random)).collect();
        Self {
            first,
            steps: (0..WARM_UP + MAX_PAIRS)
                .map(|_| (random.u32(..live as u32), size(&mut random)))
                .collect(),
        }
    }

    fn peak_live(&self, steps: usize) -> usize {
        let mut sizes = self.first.clone();
        let mut live: usize = sizes.iter().map(|&size| size as usize).sum();
        let mut peak = live;
        let peaks = self.steps.iter().map(|&(slot, size)| {
            live =
                live + size as usize - std::mem::replace(&mut sizes[slot as usize], size) as usize;
            peak = peak.max(live);
            peak
        });
        peaks.collect::<Vec<_>>()[steps - 1]
    }
}

fn hot(contender: &impl Contender, pairs: usize) -> f64 {
    let _other = contender.allocate(64);
    let play = |pairs| {
        (0..pairs).for_each(|_| contender.free(black_box(contender.allocate(black_box(64)))))
    };
    play(WARM_UP);
    time_each(pairs, || play(pairs))
}

fn handoff<C: Contender>(contender: &C, pairs: usize) -> f64 {
    const BATCH: usize = 256;
    const IN_FLIGHT: usize = 8;
    /// Polls, because waking a sleeping thread would cost more than a batch does.
    fn next<T>(from: &Receiver<T>) -> T {
        loop {
            match from.try_recv() {
                Ok(batch) => return batch,
                Err(_) => spin_loop(),
            }
        }
    }
    let ((send_full, full), (send_empty, empty)) = (channel::<Vec<C::Block>>(), channel());
    (0..IN_FLIGHT)
        .for_each(|_| send_empty.send(Vec::with_capacity(BATCH)).expect("the receiver lives"));
    let (warm_up, batches) = (WARM_UP / BATCH, pairs / BATCH);
    scope(|scope| {
        scope.spawn(move || {
            for _ in 0..warm_up + batches {
                let mut batch = next(&full);
                batch.drain(..).for_each(|block| contender.free(block));
                send_empty.send(batch).expect("the receiver lives");
            }
        });
        let produce = |batches| {
            for _ in 0..batches {
                let mut batch = next(&empty);
                batch.extend((0..BATCH).map(|_| contender.allocate(black_box(64))));
                send_full.send(batch).expect("the receiver lives");
            }
        };
        produce(warm_up);
        time_each(batches * BATCH, || produce(batches))
    })
}

fn lookup<C: Contender>(contender: &C, live: usize, size: usize, lookups: usize) -> f64 {
    let blocks: Vec<_> = (0..live).map(|_| contender.allocate(size)).collect();
    let mut random = Rng::with_seed(0);
    let pointers: Vec<_> =
        (0..WARM_UP + MAX_PAIRS).map(|_| C::address(&blocks[random.usize(..live)])).collect();
    std::mem::forget(blocks);
    let play = |pointers: &[*const u8]| assert!(pointers.iter().all(|&ptr| contender.owns(ptr)));
    play(&pointers[..WARM_UP]);
    time_each(lookups, || play(&pointers[WARM_UP..WARM_UP + lookups]))
}
