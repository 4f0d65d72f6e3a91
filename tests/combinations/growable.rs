//! The operations on a growable block, and its part of the model.

use std::ops::Range;

use subpool::{Error, ErrorKind, Growable};

use crate::device::{PAGE, Paging};
use crate::oracle::overlap;
use crate::world::{Home, World};

/// Ranges are whole units, so two of them can share a page.
const UNIT: usize = PAGE / 2;
const UNITS: usize = 16;

pub struct Grown {
    pub block: Growable,
    pub home: Home,
    /// What the first and the last byte of each unit are, if it is committed.
    marks: [Option<u8>; UNITS],
}

impl Grown {
    fn addresses(&self, units: Range<usize>) -> Range<usize> {
        let base = self.block.as_ptr().addr();
        base + units.start * UNIT..base + units.end * UNIT
    }

    fn probes(&self, unit: usize) -> [*mut u8; 2] {
        [0, UNIT - 1].map(|offset| self.block.as_ptr().wrapping_add(unit * UNIT + offset))
    }

    /// The addresses of each run of committed units.
    pub fn runs(&self) -> Vec<Range<usize>> {
        let units: Vec<_> = (0..UNITS).filter(|&unit| self.marks[unit].is_some()).collect();
        let runs = units.chunk_by(|one, next| one + 1 == *next);
        runs.map(|run| self.addresses(run[0]..run[0] + run.len())).collect()
    }

    /// # Safety
    ///
    /// Its sub-pool is awake.
    pub unsafe fn is_intact(&self) -> bool {
        // SAFETY: the caller's promise, and these bytes were written.
        let has = |unit, mark| self.probes(unit).iter().all(|&byte| unsafe { *byte } == mark);
        (0..UNITS).all(|unit| self.marks[unit].is_none_or(|mark| has(unit, mark)))
    }
}

fn bytes(units: &Range<usize>) -> Range<usize> {
    units.start * UNIT..units.end * UNIT
}

impl World {
    /// Each overlaps that of the operation before it, at least in a walk.
    fn some_units(&self) -> Range<usize> {
        let seed = self.size_seed.wrapping_add(self.history.len());
        let start = seed % 4 + self.size_seed / 4 % 6;
        start..start + 5 + self.size_seed / 24 % 3
    }

    fn reserve_growable(&mut self) -> Result<(), Error> {
        let lacks_pages = (self.setup.paging == Paging::None).then_some(ErrorKind::Unsupported);
        match (
            self.pool(Home::Key).unwrap().growable(UNITS * UNIT),
            self.obstacle(Home::Key).or(lacks_pages),
        ) {
            (block, None) => {
                self.grown = Some(Grown { block: block?, home: Home::Key, marks: [None; UNITS] })
            }
            (block, obstacle) => assert_eq!(block.err().map(|error| error.kind()), obstacle),
        }
        Ok(())
    }

    pub fn commit(&mut self, on_stream: bool) -> Result<(), Error> {
        if self.grown.is_none() {
            self.reserve_growable()?;
        }
        let Some(mut grown) = self.grown.take() else { return Ok(()) };
        let (units, failures) = (self.some_units(), self.device.failures());
        let new: Vec<_> = units.clone().filter(|&unit| grown.marks[unit].is_none()).collect();
        let addresses = grown.addresses(units.clone());
        // Pages that have moved there can be pending too, and the model does not know where those are.
        let may_wait = !on_stream
            && (self.manager.stats().pages_moved > 0
                || self.pending.iter().any(|(range, _)| overlap(range, &addresses)));
        let result = match may_wait {
            true => self.while_running(|_| grown.block.commit(bytes(&units), None)),
            false => grown.block.commit(bytes(&units), on_stream.then_some(&self.handle)),
        };
        let obstacle = self.obstacle(grown.home);
        for &unit in new.iter().filter(|_| result.is_ok()) {
            self.check_new(&grown.addresses(unit..unit + 1), on_stream);
            let mark = *grown.marks[unit].insert((self.history.len() % 255) as u8 + 1);
            // SAFETY: the unit is committed.
            grown.probes(unit).into_iter().for_each(|byte| unsafe { *byte = mark });
        }
        self.grown = Some(grown);
        match (result, obstacle) {
            // No fence can be had of a stream that is being captured.
            (Err(error), None) if error.kind() == ErrorKind::Unsupported => {
                assert!(self.capture.is_some(), "{error}")
            }
            // The provider may have refused to unmap these addresses, in an earlier call.
            (Err(error), None) if error.kind() == ErrorKind::Provider => {
                assert!(self.device.failures() > 0, "{error}")
            }
            (Err(error), None) => self.judge(&error, units.len() * UNIT + PAGE, failures),
            (result, obstacle) => assert_eq!(result.err().map(|error| error.kind()), obstacle),
        }
        Ok(())
    }

    pub fn decommit(&mut self, on_stream: bool) -> Result<(), Error> {
        let units = self.some_units();
        let Some(grown) = &mut self.grown else { return Ok(()) };
        if on_stream && grown.marks[units.clone()].iter().any(Option::is_some) {
            self.stream.submit();
        }
        let committed = grown.block.committed();
        let result = grown.block.decommit(bytes(&units), on_stream.then_some(&self.handle));
        // It would have to wait for another stream, which is being captured.
        if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported) {
            assert!(on_stream && self.capture.is_some() && !self.is_stream_captured, "{result:?}");
            assert_eq!(grown.block.committed(), committed);
            return Ok(());
        }
        for unit in units {
            if grown.marks[unit].take().is_some() && on_stream {
                self.pending.push((grown.addresses(unit..unit + 1), false));
            }
        }
        if !on_stream && grown.runs().is_empty() {
            self.grown = None;
        }
        result
    }
}
