//! Saving and restoring which blocks of a private pool are live.

use std::num::NonZero;
use std::ptr::NonNull;

use super::drain::Depth;
use super::request::Request;
use super::scope::Scope;
use super::state::Pool;
use crate::contract::span::Span;
use crate::error::{Error, ErrorKind};

/// The heap and the span of each block, by address.
pub(crate) type Layout = std::collections::BTreeMap<NonZero<usize>, (usize, Span)>;

type Pointers = Vec<NonNull<u8>>;

impl Pool {
    /// The blocks that are live, and those that are put off.
    pub(crate) fn layouts(&self) -> (Layout, Layout) {
        let (mut live, mut put_off) = (Layout::new(), Layout::new());
        for (index, heap) in self.heaps.iter().enumerate() {
            for (span, address, is_live) in heap.lock().spans() {
                if is_live { &mut live } else { &mut put_off }.insert(address, (index, span));
            }
        }
        (live, put_off)
    }

    /// Frees the live blocks that are not in `wanted`, and makes live those that are. Returns both.
    pub(crate) fn restore(&self, wanted: &Layout) -> Result<(Pointers, Pointers), Error> {
        self.budget().check_open()?;
        if self.is_asleep() {
            return Err(Error::asleep());
        }
        self.budget().note(self.gather(Depth::All));
        let (mut live, put_off) = self.layouts();
        let mut missing = wanted.clone();
        missing.retain(|address, place| live.get(address) != Some(place));
        live.retain(|address, place| wanted.get(address) != Some(place));

        let map = &self.backing.map;
        let views: Vec<_> = live.keys().filter_map(|address| map.find(address.get())).collect();
        let exported =
            views.iter().filter(|view| view.is_lent()).map(|view| (view.base.addr(), view.size));
        let is_needed = |(start, size): (NonZero<usize>, usize)| {
            let before = missing.range(..start.saturating_add(size)).next_back();
            before.is_some_and(|(other, (_, span))| other.get() + span.size > start.get())
        };
        let taken = || {
            Error::new(
                ErrorKind::Unsupported,
                "cannot restore: a block that waits for a fence, or is exported, is in the way",
            )
        };
        if put_off
            .iter()
            .map(|(&start, (_, span))| (start, span.size))
            .chain(exported)
            .any(is_needed)
        {
            return Err(taken());
        }

        let freed: Pointers = views.iter().map(|view| view.base).collect();
        freed.iter().try_for_each(|&ptr| Scope { map, manager: None }.free(ptr))?;
        let place = |&(heap, span): &(usize, Span)| {
            let block = self.heaps.get(heap).lock().place_at(span).ok_or_else(taken)?.block(0);
            self.note_size(block, span.size);
            self.observers
                .allocated(&Request { size: span.size, align: 1, stream: None }, Some(block));
            Ok(block.ptr())
        };
        Ok((freed, missing.values().map(place).collect::<Result<_, Error>>()?))
    }
}
