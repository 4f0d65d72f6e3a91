//! Which stream a fence of the user's came from, so that a sub-pool that gets the fence can ask
//! about it when that stream is synchronised.
//!
//! A fence is the stream's own type, with no room for a note, so the latest few are remembered by
//! address. A wrong or missing answer changes only when the fence is asked about.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::timeline::Timeline;
use crate::contract::stream::Fence;
use crate::sync::global;

const REMEMBERED: usize = 64;

type Origins = VecDeque<(usize, Weak<Timeline>)>;

global!(fn origins() -> Mutex<Origins> = Mutex::new(VecDeque::new()));

fn with_origins<R>(fence: &dyn Fence, visit: impl FnOnce(&mut Origins, usize) -> R) -> R {
    let address = std::ptr::from_ref(fence).addr();
    origins(|origins| visit(&mut origins.lock().unwrap_or_else(PoisonError::into_inner), address))
}

pub(super) fn note_origin(fence: &dyn Fence, timeline: &Arc<Timeline>) {
    with_origins(fence, |origins, address| {
        origins.truncate(REMEMBERED - 1);
        origins.push_front((address, Arc::downgrade(timeline)));
    });
}

pub(crate) fn origin_of(fence: &dyn Fence) -> Option<Arc<Timeline>> {
    let found = with_origins(fence, |origins, address| {
        origins.remove(origins.iter().position(|(other, _)| *other == address)?)
    });
    found?.1.upgrade()
}
