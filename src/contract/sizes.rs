//! The sizes that bound everything else.

/// Regions and spans start and end on multiples of this many bytes: 4 KiB.
pub const PAGE: usize = 4096;

/// No block or region is larger than this, which keeps the records of any one of them small and
/// all arithmetic on sizes far from overflow.
pub(crate) const MAX_SIZE: usize = 1 << 42;
pub(crate) const MAX_ALIGN: usize = 1 << 30;

#[inline(always)]
pub(crate) fn is_valid_align(align: usize) -> bool {
    align.is_power_of_two() && align <= MAX_ALIGN
}
