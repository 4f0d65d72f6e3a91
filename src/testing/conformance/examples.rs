//! The suite's fixed examples.

use std::alloc::Layout;
use std::ptr::NonNull;

use allocator_api2::alloc::Allocator;

use super::suite::Conformance;
use crate::sync::lock_std as lock;
use crate::{ErrorKind, Strategy};

impl<S: Strategy> Conformance<S> {
    pub(super) fn bad_requests(&self) {
        let subject = self.subject(|builder| builder);
        let refusal =
            |size, align| subject.manager.allocate(&0, size, align).err().map(|error| error.kind());
        assert_eq!(refusal(0, 8), Some(ErrorKind::InvalidSize));
        for align in [0, 3, 24, 1 << 47, 1 << 63] {
            assert_eq!(refusal(64, align), Some(ErrorKind::InvalidAlignment), "alignment {align}");
        }
        assert_eq!(subject.manager.stats().peak_reserved, 0, "a refused request reserved memory");

        // Again with a warm cache, whose fast path must refuse the same.
        let first = subject.allocate(0, 64, 8).expect("64 bytes can be had");
        let warm = [8, 24, 48, 72]
            .map(|size| subject.allocate(0, size, 8).expect("a small block can be had"));
        for (size, align) in [(8, 0), (8, 3), (8, 24), (24, 24), (48, 12), (72, 9), (0, 8), (0, 0)]
        {
            assert!(refusal(size, align).is_some(), "{size} bytes at alignment {align}");
        }
        for (below, align) in (0..=510).flat_map(|below| [1, 64, 4096].map(|align| (below, align)))
        {
            assert_eq!(refusal(usize::MAX - below, align), Some(ErrorKind::InvalidSize));
        }
        let second = subject.allocate(0, 64, 8).expect("the pool is still usable");
        warm.into_iter().chain([first, second]).for_each(|block| subject.free(block));
        subject.finish();
    }

    pub(super) fn large_alignments(&self) {
        let subject = self.subject(|builder| builder);
        let allocate =
            |size, align| subject.allocate(0, size, align).expect("the block can be had");
        let count = (self.live_bytes() / self.granule).min(64);
        let mut neighbours: Vec<_> =
            (0..count).map(|index| allocate(8 << (index % 12), 8)).collect();
        let large = (17..=21)
            .map(|bits| (4096, 1 << bits))
            .filter(|&(_, align)| align <= self.live_bytes() / 4);
        for (size, align) in [(8, 4096), (100, 512), (5000, 8192)].into_iter().chain(large) {
            let blocks = [allocate(size, align), allocate(size, align)];
            subject.free(std::mem::replace(&mut neighbours[align % count], allocate(size, 8)));
            subject.verify();
            blocks.into_iter().for_each(|block| subject.free(block));
        }
        neighbours.into_iter().for_each(|block| subject.free(block));
        subject.finish();
    }

    pub(super) fn bad_frees(&self) {
        let (subject, other) = (self.subject(|builder| builder), self.subject(|builder| builder));
        let refuses = |ptr: *mut u8, what: &str| {
            let before = subject.manager.stats();
            // SAFETY: no block of this manager starts there.
            let result = unsafe { subject.manager.free(NonNull::new(ptr).expect("not null")) };
            assert_eq!(
                result.map_err(|error| error.kind()),
                Err(ErrorKind::InvalidPointer),
                "{what}"
            );
            assert_eq!(subject.manager.stats(), before, "the free of {what} changed the counters");
        };
        for size in [64, 5000, self.live_bytes() / 8] {
            let [keep, block] =
                [(); 2].map(|()| subject.allocate(0, size, 8).expect("the block can be had"));
            let foreign = other.allocate(0, size, 8).expect("the block can be had");
            refuses(block.ptr.as_ptr().wrapping_add(8), "an interior pointer");
            refuses(block.ptr.as_ptr().wrapping_add(block.size - 1), "a block's last byte");
            refuses(foreign.ptr.as_ptr(), "another manager's pointer");
            refuses(NonNull::<u8>::dangling().as_ptr(), "a wild pointer");
            subject.free(block);
            assert!(
                subject.manager.registry().lookup(block.ptr.as_ptr()).is_none(),
                "lookup finds a freed block"
            );
            refuses(block.ptr.as_ptr(), "a freed pointer");
            // The model would notice if one block were given out twice.
            let again =
                [(); 2].map(|()| subject.allocate(0, size, 8).expect("the block can be had"));
            again.into_iter().chain([keep]).for_each(|block| subject.free(block));
            other.free(foreign);
        }
        subject.finish();
        other.finish();
    }

    pub(super) fn blocks_outlive_the_manager(&self) {
        let subject = self.subject(|builder| builder);
        let sizes = [16, 3000, 100_000, self.live_bytes() / 4];
        let blocks =
            sizes.map(|size| subject.manager.allocate(&0, size, 8).expect("the block can be had"));
        let (registry, watch) = (subject.manager.registry().clone(), subject.watch.clone());
        assert_eq!(
            subject.manager.close().leaks.len(),
            blocks.len(),
            "close must name each live block"
        );
        for block in blocks {
            assert!(
                lock(&watch).usage.holds(block.as_non_null().addr().get(), block.size()),
                "a live block lost its memory"
            );
            assert_eq!(
                registry.lookup(block.as_ptr()).map(|found| found.size()),
                Some(block.size())
            );
            std::thread::scope(|scope| drop(scope.spawn(move || drop(block)).join()));
        }
        let watch = lock(&watch);
        assert_eq!(
            (watch.bytes, watch.ranges, &watch.violations[..]),
            (0, 0, &[][..]),
            "memory outlived the last block"
        );
    }

    pub(super) fn rust_allocator(&self) {
        let subject = self.subject(|builder| builder);
        let allocator = subject.manager.allocator(&0).map_err(|error| error.kind());
        if !subject.capabilities.cpu_access() {
            return assert_eq!(allocator.err(), Some(ErrorKind::Unsupported));
        }
        let allocator = allocator.expect("the CPU has access");
        let layout = |size, align| Layout::from_size_align(size, align).expect("a valid layout");
        let empty = allocator.allocate(layout(0, 64)).expect("nothing can always be had");
        assert_eq!((empty.addr().get() % 64, subject.manager.stats().peak_reserved), (0, 0));

        let large = self.live_bytes() / 8;
        let steps = [
            (8, 1),
            (16, 4096),
            (11, 1),
            (6, 1),
            (70_000, 8),
            (large, 8),
            (2 * large, 8),
            (90_000, 8),
            (40, 8),
            (0, 8),
        ];
        let (mut ptr, mut old) = (empty.cast::<u8>(), layout(0, 64));
        for new in steps.map(|(size, align)| layout(size, align)) {
            // SAFETY: the block is this allocator's and fits `old`, whose bytes are all written.
            unsafe {
                let changed = if new.size() > old.size() {
                    allocator.grow_zeroed(ptr, old, new)
                } else {
                    allocator.shrink(ptr, old, new)
                };
                ptr = changed.expect("the block can change its size").cast();
                let bytes = std::slice::from_raw_parts_mut(ptr.as_ptr(), new.size());
                let (kept, added) = bytes.split_at(old.size().min(new.size()));
                assert!(ptr.addr().get().is_multiple_of(new.align()), "{new:?} is misaligned");
                assert!(
                    kept.iter().enumerate().all(|(index, &byte)| byte == index as u8 | 1),
                    "{old:?} to {new:?} lost its contents"
                );
                assert!(added.iter().all(|&byte| byte == 0), "{old:?} to {new:?} was not zeroed");
                bytes.iter_mut().enumerate().for_each(|(index, byte)| *byte = index as u8 | 1);
            }
            crate::testing::check_invariants(&subject.manager);
            old = new;
        }
        drop(allocator);
        subject.finish();
    }
}
