//! A hook for logs and traces.

use std::sync::Arc;

use super::request::Request;
use super::stats::Stats;
use crate::map::BlockRef;
use crate::order::{Event, Timeline};

/// Something that a sub-pool was asked to do.
#[derive(Clone, Copy)]
pub(crate) enum Call<'a> {
    /// With the block, unless it has failed.
    Allocate(Request<'a>, Option<BlockRef>),
    /// Seen before the address can be handed out again, as is the next.
    Free(usize, Option<&'a Timeline>),
    FreeAfter(usize, &'a [After]),
    /// A free has made its calls to streams and fences.
    Freed,
    Stream(&'a Timeline, Event),
    Maintain,
    /// Idle memory has been released, down to this many bytes in the manager.
    Trim(usize),
    /// A call on a growable block, by its name in the log, with the addresses that it has changed.
    Growable {
        action: &'static str,
        address: usize,
        size: usize,
        stream: Option<&'a Timeline>,
    },
}

/// What a free waits for.
pub(crate) enum After {
    /// The work on a stream.
    Stream(Arc<Timeline>),
    /// A fence of the user's.
    Fence(Arc<Timeline>),
}

/// Watches one sub-pool. It is called with no pool lock held.
pub(crate) trait Observer: Send + Sync {
    /// Whether it needs [`Self::call`], which takes the sub-pool off its fast paths.
    fn sees_calls(&self) -> bool {
        true
    }

    fn call(&self, call: Call<'_>);

    fn retired(&self, _: Stats) {}
}

pub(super) struct Observers {
    all: Vec<Arc<dyn Observer>>,
    /// Those that see each call.
    of_calls: Vec<Arc<dyn Observer>>,
}

impl Observers {
    pub(super) fn new(all: Vec<Arc<dyn Observer>>) -> Self {
        Self {
            of_calls: all.iter().filter(|observer| observer.sees_calls()).cloned().collect(),
            all,
        }
    }

    pub(super) fn see_calls(&self) -> bool {
        !self.of_calls.is_empty()
    }

    #[inline]
    pub(super) fn tell(&self, call: Call<'_>) {
        self.of_calls.iter().for_each(|observer| observer.call(call));
    }

    pub(super) fn retired(&self, stats: impl Fn() -> Stats) {
        self.all.iter().for_each(|observer| observer.retired(stats()));
    }
}
