//! What each tool is told.
//!
//! A queue may run its work on the CPU, long after the call that freed its memory. So the bytes of a block
//! that is queued stay open, and a program that is right gets no report.

use std::ops::Range;

use super::machine::{address_sanitizer, ask_valgrind};
use crate::contract::sanitizer::Sanitizer;

pub(super) fn find() -> Option<&'static dyn Sanitizer> {
    if address_sanitizer().is_some() {
        return Some(&AddressSanitizer);
    }
    // Valgrind's profilers do not answer this, and must see the fast paths.
    (Memcheck::ask(Memcheck::MAKE_DEFINED, 0..0) != 0).then_some(&Memcheck)
}

struct AddressSanitizer;

impl AddressSanitizer {
    fn mark(addresses: Range<usize>, is_open: bool) {
        let Some((poison, unpoison)) = address_sanitizer() else { return };
        // SAFETY: either writes only the tool's own record of these addresses.
        unsafe { (if is_open { unpoison } else { poison })(addresses.start, addresses.len()) };
    }
}

impl Sanitizer for AddressSanitizer {
    fn allocated(&self, block: Range<usize>, size: usize, is_queued: bool) {
        Self::mark(block.start..block.start + size, true);
        Self::mark(block.start + size..block.end, is_queued);
    }

    fn freed(&self, block: Range<usize>, is_queued: bool) {
        Self::mark(block, is_queued);
    }

    fn forget(&self, addresses: Range<usize>) {
        Self::mark(addresses, true);
    }
}

struct Memcheck;

impl Memcheck {
    const MALLOC_LIKE: usize = 0x1301;
    const FREE_LIKE: usize = 0x1302;
    const MAKE_NO_ACCESS: usize = 0x4d43_0000;
    const MAKE_DEFINED: usize = 0x4d43_0002;

    fn ask(request: usize, addresses: Range<usize>) -> usize {
        ask_valgrind([request, addresses.start, addresses.len(), 0, 0, 0])
    }

    fn mark(addresses: Range<usize>, is_open: bool) {
        Self::ask(if is_open { Self::MAKE_DEFINED } else { Self::MAKE_NO_ACCESS }, addresses);
    }
}

impl Sanitizer for Memcheck {
    fn allocated(&self, block: Range<usize>, size: usize, is_queued: bool) {
        // The bytes count as initialised, as Valgrind does not see a device write them.
        let (own_red_zone, is_initialised) = (0, 1);
        ask_valgrind([Self::MALLOC_LIKE, block.start, size, own_red_zone, is_initialised, 0]);
        Self::mark(block.start + size..block.end, is_queued);
    }

    fn freed(&self, block: Range<usize>, is_queued: bool) {
        Self::ask(Self::FREE_LIKE, block.start..block.start);
        Self::mark(block, is_queued);
    }

    fn forget(&self, addresses: Range<usize>) {
        Self::mark(addresses, true);
    }
}
