//! Observers that help to find a program's faults: one tells a sanitizer of each block, and one remembers
//! where each came from.

use std::backtrace::Backtrace;
use std::ops::Range;
use std::sync::Arc;

use hashbrown::HashMap;

use crate::contract::sanitizer::Sanitizer;
use crate::pool::{Call, Observer};
use crate::sync::Mutex;

pub(crate) struct Sanitizing {
    sanitizer: &'static dyn Sanitizer,
    /// The addresses of each live block, and whether it was allocated on a stream.
    blocks: Mutex<HashMap<usize, (Range<usize>, bool)>>,
}

impl Sanitizing {
    pub(crate) fn new(sanitizer: &'static dyn Sanitizer) -> Self {
        Self { sanitizer, blocks: Mutex::default() }
    }

    fn free(&self, address: usize, is_queued: bool) {
        let block = self.blocks.lock().remove(&address);
        if let Some((block, was_queued)) = block {
            self.sanitizer.freed(block, is_queued || was_queued);
        }
    }
}

impl Observer for Sanitizing {
    fn call(&self, call: Call<'_>) {
        match call {
            Call::Allocate(request, Some(block)) => {
                let (start, is_queued) = (block.ptr().addr().get(), request.stream.is_some());
                let addresses = start..start + block.span.block_size();
                block.note_red_zone_after(request.size);
                self.blocks.lock().insert(start, (addresses.clone(), is_queued));
                self.sanitizer.allocated(addresses, request.size, is_queued);
            }
            Call::Free(address, stream) => self.free(address, stream.is_some()),
            Call::FreeAfter(address, _) => self.free(address, true),
            _ => {}
        }
    }
}

/// Where a block came from, if its manager [keeps that](crate::Builder::origins).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Origin {
    /// What [`name_block`](crate::PoolManager::name_block) has called it.
    pub name: Option<String>,
    /// The calls that allocated it.
    pub backtrace: Arc<Backtrace>,
}

/// Those of a manager's live blocks, by address.
#[derive(Default)]
pub(crate) struct Origins(Mutex<HashMap<usize, Origin>>);

impl Origins {
    pub(crate) fn of(&self, address: usize) -> Option<Origin> {
        self.0.lock().get(&address).cloned()
    }

    /// Returns whether a block starts at `address`.
    pub(crate) fn name(&self, address: usize, name: &str) -> bool {
        self.0.lock().get_mut(&address).map(|origin| origin.name = Some(name.into())).is_some()
    }
}

impl Observer for Origins {
    fn call(&self, call: Call<'_>) {
        match call {
            Call::Allocate(_, Some(block)) => {
                let origin = Origin { name: None, backtrace: Arc::new(Backtrace::force_capture()) };
                self.0.lock().insert(block.ptr().addr().get(), origin);
            }
            Call::Free(address, _) | Call::FreeAfter(address, _) => {
                _ = self.0.lock().remove(&address)
            }
            _ => {}
        }
    }
}
