//! A graph is captured in a private pool, and replays safely after the rest of the pool has churned.

use subpool::strategies::Arena;
use subpool::testing::{Simulated, SimulatedStream};
use subpool::{Error, PoolManager, StreamHandle, SubPool};

const MIB: usize = 1 << 20;

fn main() -> Result<(), Error> {
    let device = Simulated::new().with_virtual_memory(2 * MIB);
    let provider = device.clone();
    let manager =
        PoolManager::<(), Arena, _>::builder(move |()| Ok(SubPool::new(provider.clone())))
            .build()?;
    let stream = StreamHandle::register(SimulatedStream::new());

    // The graph keeps the address of a temporary, which is freed before the capture ends.
    let graph_pool = manager.private_pool(&())?;
    let capture = graph_pool.capture(&stream)?;
    let temporary = manager.allocate_async(&(), 8 * MIB, 256, &stream)?;
    // SAFETY: the block is ours, and its work is on this stream.
    unsafe { manager.free_async(temporary, &stream)? };
    drop(capture);

    for size in (1..20).map(|count| count * MIB) {
        assert_ne!(manager.allocate(&(), size, 256)?.as_non_null(), temporary);
        manager.trim(0)?;
    }

    // A replay uses that address again. This would fail if it had no memory.
    device.touch(temporary, 8 * MIB, None)?;
    assert_eq!(device.bytes_held(), 8 * MIB);

    drop(graph_pool);
    manager.trim(0)?;
    assert_eq!(device.bytes_held(), 0);
    println!("The graph's 8 MiB stayed in place for as long as its pool lived.");
    Ok(())
}

#[test]
fn it_runs() {
    main().unwrap();
}
