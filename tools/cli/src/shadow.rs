//! The live blocks, kept apart from the pool, to check that no two overlap.

use std::collections::BTreeMap;
use subpool_log::{Event, Growth, Kind, Other};

#[derive(Default)]
pub struct Shadow {
    /// The last byte of each block, and the line that allocated it, by address.
    blocks: BTreeMap<usize, (usize, u32)>,
    pub live: usize,
    pub peak: usize,
    pub stretch_peak: usize,
}

impl Shadow {
    pub fn follow(
        &mut self,
        events: &[Event],
        others: &[Other],
        addresses: &[usize],
    ) -> Result<(), String> {
        self.stretch_peak = self.live;
        for (event, &address) in events.iter().zip(addresses) {
            if event.kind == Kind::Other {
                match others[event.slot as usize] {
                    Other::Growable(_, Growth::Commit(_)) => self.live += event.size,
                    Other::Growable(_, Growth::Decommit(_) | Growth::Unreserve) => {
                        self.live -= event.size
                    }
                    _ => {}
                }
                self.stretch_peak = self.stretch_peak.max(self.live);
                continue;
            }
            if event.kind == Kind::Free {
                self.blocks.remove(&address);
                self.live -= event.size;
                continue;
            }
            let last = address + (event.size - 1);
            if let Some((_, (_, line))) =
                self.blocks.range(..=last).next_back().filter(|(_, (end, _))| *end >= address)
            {
                return Err(format!(
                    "line {}: the block at {address:#x} overlaps the one from line {line}",
                    event.line
                ));
            }
            self.blocks.insert(address, (last, event.line));
            self.live += event.size;
            self.stretch_peak = self.stretch_peak.max(self.live);
        }
        self.peak = self.peak.max(self.stretch_peak);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shadow_notices_an_overlap_of_one_byte() {
        let allocation = |line| Event { size: 100, kind: Kind::Allocate, ..Event::at(line) };
        let events = [allocation(1), allocation(2)];
        assert_eq!(Shadow::default().follow(&events, &[], &[1000, 1100]), Ok(()));
        for second in [1099, 901] {
            let error = Shadow::default().follow(&events, &[], &[1000, second]).unwrap_err();
            assert!(error.starts_with("line 2:") && error.ends_with("from line 1"), "{error}");
        }
    }
}
