//! A hook for logs and traces.

use std::sync::Arc;

use super::stats::Stats;
use crate::map::BlockRef;
use crate::order::Timeline;

/// One call, with the id of its stream or zero.
#[derive(Clone, Copy)]
pub(crate) enum Call {
    Allocate {
        address: usize,
        size: usize,
        stream: u64,
    },
    Failure {
        size: usize,
        stream: u64,
    },
    /// Seen before the address can be handed out again.
    Free {
        address: usize,
        stream: u64,
    },
}

/// Called with no pool lock held.
pub(crate) trait Observer: Send + Sync {
    /// Whether it needs [`Self::call`], which takes the sub-pool off its fast paths.
    fn sees_calls(&self) -> bool;

    fn call(&self, call: Call);

    fn retired(&self, _stats: Stats) {}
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
    pub(super) fn allocated(
        &self,
        block: Option<BlockRef>,
        size: usize,
        stream: Option<&Timeline>,
    ) {
        if self.see_calls {
            let stream = stream.map_or(0, |stream| stream.id);
            self.tell(match block {
                Some(block) => Call::Allocate { address: block.ptr().addr().get(), size, stream },
                None => Call::Failure { size, stream },
            });
        }
    }

    #[inline]
    pub(super) fn freed(&self, block: BlockRef, stream: Option<&Timeline>) {
        if self.see_calls {
            let stream = stream.map_or(0, |stream| stream.id);
            self.tell(Call::Free { address: block.ptr().addr().get(), stream });
        }
    }

    pub(super) fn retired(&self, stats: impl Fn() -> Stats) {
        self.list.iter().for_each(|observer| observer.retired(stats()));
    }

    #[cold]
    fn tell(&self, call: Call) {
        self.list.iter().for_each(|observer| observer.call(call));
    }
}
