//! A sub-pool's size classes.

use crate::contract::span::SpanRequest;
use crate::contract::strategy::Plan;
use crate::contract::{MAX_SIZE, PAGE};
use crate::error::{Error, ErrorKind};
use crate::map::Class;

/// What the table gives for a size that has no class. No slab is ever filed under it.
const NO_CLASS: Class = Class::MAX;
const STEP: usize = 8;
/// The table covers sizes up to this; larger classes are searched for.
const MAX_TABULATED: usize = 32 << 10;

pub(crate) struct Classes {
    /// The class of each size, in steps of [`STEP`].
    table: [Class; MAX_TABULATED / STEP],
    /// The block and slab size of each class.
    sizes: Box<[(usize, usize)]>,
    has_short_slabs: bool,
}

/// One test for three things: `align` is a power of two, at most a page, and divides `block_size`.
#[inline(always)]
pub(super) fn is_aligned(block_size: usize, align: usize) -> bool {
    (block_size | PAGE | align) & align.wrapping_sub(1) == 0
}

impl Classes {
    /// Checks a strategy's classes, and tabulates them.
    pub(crate) fn new(plan: &Plan) -> Result<Self, Error> {
        let mut previous = 0;
        for (index, &(block, slab)) in plan.classes.iter().enumerate() {
            let fault = if index >= usize::from(NO_CLASS) {
                "is one too many"
            } else if block <= previous || !block.is_multiple_of(STEP) {
                "is not a multiple of 8 above the class before it"
            } else if !slab.is_multiple_of(PAGE) || slab > MAX_SIZE {
                "has a slab that is not whole pages, up to 4 TiB"
            } else if !(1..=Plan::MAX_SLAB_BLOCKS).contains(&(slab / block)) {
                "does not have 1 to 32767 blocks in a slab"
            } else {
                previous = block;
                continue;
            };
            let message = format!("the size class of {block} bytes in slabs of {slab} {fault}");
            return Err(Error::new(ErrorKind::Strategy, message));
        }
        let mut classes = Self {
            table: [NO_CLASS; MAX_TABULATED / STEP],
            sizes: plan.classes.as_slice().into(),
            has_short_slabs: plan.has_short_slabs,
        };
        let step = |size: usize| size.min(plan.largest_pooled).min(MAX_TABULATED) / STEP;
        let mut first = 0;
        for (class, &(block, _)) in plan.classes.iter().enumerate() {
            classes.table[first..step(block)].fill(class as Class);
            first = step(block);
        }
        Ok(classes)
    }

    pub(crate) fn len(&self) -> usize {
        self.sizes.len()
    }

    /// The class of `size` rounded up to `align`. Its blocks may still not be aligned enough.
    /// `None` for a size or an alignment of zero.
    #[inline]
    pub(crate) fn guess(&self, size: usize, align: usize) -> Option<Class> {
        Self::step_of(size, align).map(|step| self.table[step])
    }

    /// Where the request is in every sub-pool's table, if it is small enough to be there.
    #[inline(always)]
    pub(crate) fn step_of(size: usize, align: usize) -> Option<usize> {
        let last = size.wrapping_sub(1) | align.wrapping_sub(1);
        (last < MAX_TABULATED).then_some(last / STEP)
    }

    /// Whether `class` exists, and `align` is a power of two at which all its blocks start.
    #[inline]
    pub(crate) fn is_aligned(&self, class: Class, align: usize) -> bool {
        self.sizes.get(usize::from(class)).is_some_and(|&(block, _)| is_aligned(block, align))
    }

    /// The smallest class whose blocks have this size and alignment.
    #[inline]
    pub(crate) fn find(&self, size: usize, align: usize) -> Option<Class> {
        if align > PAGE || size > self.sizes.last()?.0 {
            return None;
        }
        let first = match self.guess(size, align) {
            None | Some(NO_CLASS) => self.sizes.partition_point(|&(block, _)| block < size),
            Some(class) => usize::from(class),
        };
        let aligned =
            self.sizes.get(first..)?.iter().position(|(block, _)| block & (align - 1) == 0)?;
        Some((first + aligned) as Class)
    }

    pub(crate) fn slab_request(&self, class: Class) -> SpanRequest {
        let (block_size, size) = self.sizes[usize::from(class)];
        SpanRequest { block_size: Some(block_size), ..SpanRequest::new(size, PAGE) }
    }

    /// The shortest slab of `class`, if the strategy allows any but the usual one.
    pub(crate) fn short_slab_request(&self, class: Class) -> Option<SpanRequest> {
        let usual = self.slab_request(class);
        let size = self.sizes[usize::from(class)].0.next_multiple_of(PAGE);
        (self.has_short_slabs && size < usual.size).then_some(SpanRequest { size, ..usual })
    }
}
