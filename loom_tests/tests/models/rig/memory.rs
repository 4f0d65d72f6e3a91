//! Stands in for the contents of the device's memory.

use std::sync::Arc;

use loom::alloc::Track;
use loom::cell::UnsafeCell;
use loom::sync::Mutex;
use subpool::placement::PAGE;
use subpool::testing::{CallKind, Simulated, SimulatedFence, SimulatedStream};

use super::Address;
use super::strategy::EIGHTH;

/// The size of the smallest block.
const UNIT: usize = EIGHTH;

/// A cell for each unit. Loom fails a model in which two uses of a cell are not ordered.
pub struct Memory {
    units: Vec<UnsafeCell<Unit>>,
    /// The device keeps the memory, so loom reports a leak if a sub-pool never drops its provider.
    _leak_check: Track<()>,
}

#[derive(Default)]
struct Unit {
    /// The size of the live block that it is part of.
    block_size: Option<usize>,
    /// The work that has been queued on it.
    work: Vec<SimulatedFence>,
}

// SAFETY: loom runs one thread at a time, and checks each use of a cell.
unsafe impl Sync for Memory {}

impl Memory {
    pub const BASE: usize = 0xff00_0000_0000_0000;
    const SIZE: usize = 10 * PAGE;

    /// The memory of `device`, which then checks each region that it gets back. The pool catches a
    /// provider's panic, so a failure there reaches the model as an error.
    pub fn watch(device: &Simulated) -> Arc<Self> {
        let units = (0..Self::SIZE / UNIT).map(|_| UnsafeCell::default()).collect();
        let memory = Arc::new(Self { units, _leak_check: Track::new(()) });
        let (watched, driver) = (memory.clone(), Mutex::new(()));
        device.intercept(move |call| {
            // The device's own lock is one that loom cannot see.
            let _ordered = driver.lock().unwrap();
            if call.kind == CallKind::Free {
                watched.each(call.address, call.size, |unit| unit.assert_idle("released"));
            }
            Ok(())
        });
        memory
    }

    /// Notes that the pool has handed out `block`.
    pub fn acquire(&self, block: Address, size: usize) {
        self.each(block.get(), size, |unit| {
            unit.assert_idle("handed out");
            unit.block_size = Some(size);
        });
    }

    /// Notes that the pool has handed out `block` for work on `stream`.
    pub fn acquire_on(&self, block: Address, size: usize, stream: &SimulatedStream) {
        self.each(block.get(), size, |unit| {
            assert!(unit.block_size.replace(size).is_none(), "a live block was handed out");
            let is_ordered = unit.work.iter().all(|work| stream.is_after(work));
            assert!(is_ordered, "a stream got memory that another is still using");
        });
    }

    /// Notes that `block` is about to be freed, perhaps with `work` still queued on it.
    pub fn give_up(&self, block: Address, work: Option<SimulatedFence>) {
        let mut size = 0;
        self.each(block.get(), UNIT, |unit| size = unit.block_size.expect("the block is live"));
        self.each(block.get(), size, |unit| {
            unit.block_size = None;
            unit.work.extend(work.clone());
        });
    }

    fn each(&self, address: usize, size: usize, mut visit: impl FnMut(&mut Unit)) {
        for unit in &self.units[(address - Self::BASE) / UNIT..][..size / UNIT] {
            // SAFETY: no other thread runs during the visit.
            unit.with_mut(|unit| visit(unsafe { &mut *unit }));
        }
    }
}

impl Unit {
    fn assert_idle(&self, event: &str) {
        assert!(self.block_size.is_none(), "a live block's memory was {event}");
        let is_done = self.work.iter().all(SimulatedFence::is_done);
        assert!(is_done, "memory was {event} with work still queued on it");
    }
}
