//! Which memory is behind which addresses, and the work that is still using it.

use std::collections::BTreeMap;
use std::ops::Range;

use hashbrown::HashMap;

use super::stream::{SimulatedFence, SimulatedStream};
use crate::PageHandle;

/// A region or a mapping, by its address, or a page wherever it is mapped.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Memory {
    At(usize),
    Page(PageHandle),
}

struct Work {
    /// Where the memory starts, as this work sees it.
    through: usize,
    offsets: Range<usize>,
    fence: SimulatedFence,
}

#[derive(Default)]
pub(super) struct Usage {
    /// The size of each run, and what is behind it, by address.
    runs: BTreeMap<usize, (usize, Memory)>,
    work: HashMap<Memory, Vec<Work>>,
}

impl Usage {
    /// Whether any of the bytes has memory behind it.
    pub(super) fn touches(&self, address: usize, size: usize) -> bool {
        let before = self.runs.range(..=address.saturating_add(size.saturating_sub(1))).next_back();
        before.is_some_and(|(&start, &(len, _))| start + (len - 1) >= address)
    }

    pub(super) fn add(&mut self, address: usize, size: usize, page: Option<PageHandle>) {
        self.runs.insert(address, (size, page.map_or(Memory::At(address), Memory::Page)));
    }

    /// Removes a run, or says which rule that would break.
    pub(super) fn remove(
        &mut self,
        address: usize,
        size: usize,
        page: Option<PageHandle>,
    ) -> Result<(), &'static str> {
        let memory = page.map_or(Memory::At(address), Memory::Page);
        if self.runs.get(&address) != Some(&(size, memory)) {
            return Err("memory came back that is not out, or not as it went");
        }
        if let Some(mut work) = self.work.remove(&memory) {
            work.retain(|work| !work.fence.is_done());
            let is_in_use = work.iter().any(|work| work.through == address);
            self.work.extend((!work.is_empty()).then_some((memory, work)));
            if is_in_use {
                return Err("memory was released while a stream was using it");
            }
        }
        self.runs.remove(&address);
        Ok(())
    }

    /// The start, the memory and the offsets in each run that the bytes lie in, up to the first gap.
    fn parts(
        &self,
        mut address: usize,
        mut size: usize,
    ) -> impl Iterator<Item = (usize, Memory, Range<usize>)> {
        std::iter::from_fn(move || {
            let (&start, &(len, memory)) = self.runs.range(..=address).next_back()?;
            let offsets = address - start..len.min((address - start).saturating_add(size));
            (address, size) = (address.wrapping_add(offsets.len()), size - offsets.len());
            (!offsets.is_empty()).then_some((start, memory, offsets))
        })
    }

    /// Whether every one of the bytes has memory behind it.
    pub(super) fn holds(&self, address: usize, size: usize) -> bool {
        self.parts(address, size).map(|(.., offsets)| offsets.len()).sum::<usize>() == size
    }

    /// Whether `stream`, or anyone if that is `None`, could use the bytes without a race, through
    /// whatever address other work has reached the same memory.
    pub(super) fn is_safe(
        &self,
        address: usize,
        size: usize,
        stream: Option<&SimulatedStream>,
    ) -> bool {
        let is_before =
            |fence| stream.map_or_else(|| SimulatedFence::is_done(fence), |s| s.is_after(fence));
        self.parts(address, size).all(|(_, memory, offsets)| {
            let overlaps =
                |work: &&Work| work.offsets.start < offsets.end && offsets.start < work.offsets.end;
            self.work
                .get(&memory)
                .into_iter()
                .flatten()
                .filter(overlaps)
                .all(|work| is_before(&work.fence))
        })
    }

    pub(super) fn add_work(&mut self, address: usize, size: usize, fence: &SimulatedFence) {
        for (through, memory, offsets) in self.parts(address, size).collect::<Vec<_>>() {
            let work = self.work.entry(memory).or_default();
            work.retain(|work| !work.fence.is_done());
            work.push(Work { through, offsets, fence: fence.clone() });
        }
    }
}
