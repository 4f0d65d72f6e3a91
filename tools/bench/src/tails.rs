//! The slowest single calls, with many blocks live.

use std::time::Instant;

use anyhow::Result;
use subpool::strategies::Arena;
use subpool::testing::Simulated;
use subpool::{PoolManager, SubPool};

use crate::measure::{header, row};

/// Each call's least time over the runs, which leaves out what the machine adds to one of them.
struct Least(Vec<u64>);

impl Least {
    fn time<T>(&mut self, index: usize, call: impl FnOnce() -> T) -> T {
        let started = Instant::now();
        let result = call();
        self.0[index] = self.0[index].min(started.elapsed().as_nanos() as u64);
        result
    }

    /// The median, the 99.9th percentile and the maximum, in microseconds.
    fn summary(mut self) -> String {
        self.0.sort_unstable();
        let at = |permille: usize| self.0[(self.0.len() - 1) * permille / 1000] as f64 / 1e3;
        format!("{:.2}, {:.1}, {:.0}", at(500), at(999), at(1000))
    }
}

pub fn report(runs: usize) -> Result<()> {
    header("microseconds: median, 99.9%, maximum", ["allocate", "free"]);
    for (name, sizes) in [("8 B to 1 KiB", 8..1 << 10), ("36 to 128 KiB", 36 << 10..128 << 10)] {
        for count in [50_000, 500_000] {
            let [mut allocations, mut frees] = [(); 2].map(|()| Least(vec![u64::MAX; count]));
            for _ in 0..runs {
                let mapping =
                    |(): &()| Ok(SubPool::new(Simulated::new().with_virtual_memory(2 << 20)));
                let manager = PoolManager::<(), Arena, _>::builder(mapping).build()?;
                let mut random = fastrand::Rng::with_seed(0);
                let mut blocks = Vec::with_capacity(count);
                for index in 0..count {
                    let size = random.usize(sizes.clone());
                    blocks.push(allocations.time(index, || manager.allocate(&(), size, 8))?);
                }
                random.shuffle(&mut blocks);
                for (index, block) in blocks.into_iter().enumerate() {
                    frees.time(index, || drop(block));
                }
            }
            row(format!("{count} blocks of {name}"), [allocations.summary(), frees.summary()]);
        }
    }
    Ok(())
}
