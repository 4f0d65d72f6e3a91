//! A model gives up its memory while another job runs, and finds its weights where they were.

use subpool::providers::Host;
use subpool::strategies::Arena;
use subpool::{Contents, Error, ErrorKind, PoolManager, SubPool};

const MIB: usize = 1 << 20;

fn main() -> Result<(), Error> {
    let manager = PoolManager::<&str, Arena, _>::builder(|_| Ok(SubPool::new(Host::new())))
        .max_size(64 * MIB)
        .may_sleep(true)
        .build()?;
    let model = manager.sub_pool(&"model")?;
    let weights = model.allocate(48 * MIB, 256)?;

    // SAFETY: the block is ours, and is not touched again before the wake.
    unsafe {
        weights.as_ptr().write_bytes(7, 48 * MIB);
        model.sleep(Contents::Keep)?;
    }
    assert_eq!(manager.stats().reserved, 0);

    let other_job = manager.allocate(&"other", 48 * MIB, 256)?;
    assert_eq!(model.wake().map_err(|error| error.kind()), Err(ErrorKind::LimitExceeded));
    drop(other_job);
    model.wake()?;

    // SAFETY: the block is awake, and all of it was written.
    let bytes = unsafe { std::slice::from_raw_parts(weights.as_ptr(), 48 * MIB) };
    assert!(bytes.iter().all(|&byte| byte == 7));
    println!("48 MiB slept, and woke at {:p} with their contents.", weights.as_ptr());
    Ok(())
}

#[test]
fn it_runs() {
    main().unwrap();
}
