//! What several strategies need.

use crate::placement::{PAGE, Plan, SpanRequest};
use crate::{Error, ErrorKind};

/// Checks that a setting is a power of two from `least` to `most`.
pub(super) fn check_power_of_two(
    name: &str,
    value: usize,
    least: usize,
    most: usize,
) -> Result<(), Error> {
    if value.is_power_of_two() && (least..=most).contains(&value) {
        return Ok(());
    }
    let message = format!("the {name} is {value}, not a power of two from {least} to {most}");
    Err(Error::new(ErrorKind::InvalidConfig, message))
}

/// `slab_size` in whole pages, cut short if it would have too many blocks of `class`.
pub(super) fn slab_for(class: usize, slab_size: usize) -> usize {
    slab_size.next_multiple_of(PAGE).min(class * Plan::MAX_SLAB_BLOCKS / PAGE * PAGE)
}

/// No smaller region is kept whole by [`would_pin`].
pub(super) const LARGE_REGION: usize = 16 << 20;

/// Whether a region of `size` that is wholly idle should stay whole, as `request` is so much smaller
/// that it would only pin it. A slab lives long, so for that a smaller region counts.
pub(super) fn would_pin(size: usize, request: SpanRequest) -> bool {
    let large = if request.block_size().is_some() { LARGE_REGION } else { 4 * LARGE_REGION };
    size > large.max(32 * request.size()) && !request.is_last_try()
}
