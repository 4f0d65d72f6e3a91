//! When the device is full, a callback moves the oldest buffer to the host, and the request goes on.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};

use subpool::strategies::Arena;
use subpool::testing::Simulated;
use subpool::{Block, Error, MemoryType, PoolManager, SubPool, SubPoolHandle};

const MIB: usize = 1 << 20;

#[derive(Default)]
struct Buffers {
    on_device: Mutex<VecDeque<Block>>,
    on_host: Mutex<Vec<Block>>,
    host: OnceLock<SubPoolHandle>,
}

impl Buffers {
    fn spill_one(&self) -> Option<()> {
        let oldest = self.on_device.lock().ok()?.pop_front()?;
        let copy = self.host.get()?.allocate(oldest.size(), 256).ok()?;
        // An adapter would copy the contents here.
        self.on_host.lock().ok()?.push(copy);
        Some(())
    }
}

fn main() -> Result<(), Error> {
    let buffers = Arc::<Buffers>::default();
    let weak = Arc::downgrade(&buffers);
    let manager = PoolManager::<MemoryType, Arena, _>::builder(|&memory| {
        let capacity = if memory == MemoryType::Device { 64 * MIB } else { 1024 * MIB };
        Ok(SubPool::new(Simulated::new().with_virtual_memory(2 * MIB).with_capacity(capacity)))
    })
    .on_shortage(move |&memory, shortage| {
        println!("{} bytes are wanted: {shortage}", shortage.size);
        memory == MemoryType::Device
            && weak.upgrade().and_then(|buffers| buffers.spill_one()).is_some()
    })
    .build()?;
    buffers.host.set(manager.sub_pool(&MemoryType::Host)?).expect("it is set once");

    for _ in 0..6 {
        let block = manager.allocate(&MemoryType::Device, 16 * MIB, 256)?;
        buffers.on_device.lock().unwrap().push_back(block);
    }
    assert_eq!(buffers.on_device.lock().unwrap().len(), 4);
    assert_eq!(buffers.on_host.lock().unwrap().len(), 2);
    Ok(())
}

#[test]
fn it_runs() {
    main().unwrap();
}
