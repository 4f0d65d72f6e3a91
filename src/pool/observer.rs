//! A hook for logs and traces.

use std::sync::Arc;

use super::request::Request;
use super::stats::Stats;
use crate::map::BlockRef;
use crate::order::{Event, Timeline};

/// Something that a sub-pool was asked to do.
#[derive(Clone, Copy)]
pub(crate) enum Call<'a> {
    /// With the block's address, unless it has failed.
    Allocate(Request<'a>, Option<usize>),
    /// Seen before the address can be handed out again, as is the next.
    Free(usize, Option<&'a Timeline>),
    FreeAfter(usize, &'a [After]),
    /// A free has made its calls to streams and fences.
    Freed,
    Stream(&'a Timeline, Event),
    Maintain,
}

/// What a free waits for: the work on a stream, or a fence, whose stream may be known.
pub(crate) struct After {
    pub(crate) stream: Option<Arc<Timeline>>,
    pub(crate) fence: Option<Arc<Timeline>>,
}

/// Watches one sub-pool. It is called with no pool lock held.
pub(crate) trait Observer: Send + Sync {
    /// Whether it needs [`Self::call`], which takes the sub-pool off its fast paths.
    fn sees_calls(&self) -> bool;

    fn call(&self, call: Call<'_>);

    fn retired(&self, stats: Stats);
}

pub(super) struct Observers {
    list: Vec<Arc<dyn Observer>>,
    /// Every call must take a slow path, where they see it.
    pub(super) see_calls: bool,
}

impl Observers {
    pub(super) fn new(list: Vec<Arc<dyn Observer>>) -> Self {
        Self { see_calls: list.iter().any(|observer| observer.sees_calls()), list }
    }

    #[inline]
    pub(super) fn allocated(&self, request: &Request<'_>, block: Option<BlockRef>) {
        if self.see_calls {
            self.tell(Call::Allocate(*request, block.map(|block| block.ptr().addr().get())));
        }
    }

    #[inline]
    pub(super) fn freed(&self, block: BlockRef, stream: Option<&Timeline>) {
        if self.see_calls {
            self.tell(Call::Free(block.ptr().addr().get(), stream));
        }
    }

    pub(super) fn freed_after(&self, block: BlockRef, after: impl Iterator<Item = After>) {
        if self.see_calls {
            self.tell(Call::FreeAfter(block.ptr().addr().get(), &after.collect::<Vec<_>>()));
        }
    }

    #[inline]
    pub(super) fn end_free(&self) {
        if self.see_calls {
            self.tell(Call::Freed);
        }
    }

    pub(super) fn retired(&self, stats: impl Fn() -> Stats) {
        self.list.iter().for_each(|observer| observer.retired(stats()));
    }

    #[cold]
    pub(super) fn tell(&self, call: Call<'_>) {
        self.list.iter().for_each(|observer| observer.call(call));
    }
}
