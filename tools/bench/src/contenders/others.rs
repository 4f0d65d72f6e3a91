//! The C allocators, and `offset-allocator` in a mutex.

use std::hint::black_box;
use std::sync::Mutex;

use offset_allocator::{Allocation, Allocator};

use super::{ALIGN, Contender, Pointer};
use crate::workloads::Workload;

macro_rules! c_allocator {
    ($name:ident, $malloc:path, $free:path) => {
        pub struct $name;

        impl Contender for $name {
            type Block = Pointer;

            #[inline]
            fn allocate(&self, size: usize) -> Pointer {
                // SAFETY: any size may be asked for.
                Pointer::new(black_box(unsafe { $malloc(size) }).cast())
            }

            #[inline]
            fn free(&self, block: Pointer) {
                // SAFETY: the block is this allocator's, and ours.
                unsafe { $free(block.0.cast()) }
            }
        }
    };
}

#[cfg(feature = "peers")]
c_allocator!(Jemalloc, tikv_jemalloc_sys::malloc, tikv_jemalloc_sys::free);
#[cfg(feature = "peers")]
c_allocator!(Mimalloc, libmimalloc_sys::mi_malloc, libmimalloc_sys::mi_free);
c_allocator!(System, libc::malloc, libc::free);

pub struct Offsets {
    allocator: Mutex<Allocator>,
    /// Its offsets have 32 bits, so they count units of two to this power.
    unit_bits: u32,
}

impl Offsets {
    pub fn new(workload: Workload) -> Self {
        let unit = if workload == Workload::Large { 4096 } else { ALIGN };
        Self {
            allocator: Mutex::new(Allocator::with_max_allocs(u32::MAX / 2, 1 << 20)),
            unit_bits: unit.ilog2(),
        }
    }
}

impl Contender for Offsets {
    type Block = Allocation;

    #[inline]
    fn allocate(&self, size: usize) -> Allocation {
        let units = ((size - 1) >> self.unit_bits) as u32 + 1;
        self.allocator.lock().expect("no thread panics").allocate(units).expect("there is room")
    }

    #[inline]
    fn free(&self, block: Allocation) {
        self.allocator.lock().expect("no thread panics").free(block);
    }
}
