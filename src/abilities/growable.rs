//! Growable blocks: a range of addresses, of which the owner says what has memory.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use super::lease::Lease;
use crate::contract::span::{RegionId, SpanRequest};
use crate::contract::{MAX_SIZE, PAGE};
use crate::error::{Error, ErrorKind};
use crate::heaps::{GROWABLE, HeapRef};
use crate::map::Spanless;
use crate::order::{Ticket, Timeline};
use crate::pool::{Call, Depth, Drain, Grower, Pool};
use crate::pressure::{Asker, Pressure};
use crate::state::Operation;
use crate::sync::model_is_failing;

type Stream<'a> = Option<&'a Arc<Timeline>>;

pub(crate) struct GrowableBlock {
    lease: Arc<Lease>,
    region: RegionId,
    pub(crate) base: NonNull<u8>,
    /// Whole pages of 4 KiB.
    pub(crate) capacity: usize,
    pub(crate) committed: usize,
}

// SAFETY: the pointer is only an address with provenance.
unsafe impl Send for GrowableBlock {}
// SAFETY: as for `Send`.
unsafe impl Sync for GrowableBlock {}

impl GrowableBlock {
    pub(crate) fn new(lease: &Arc<Lease>, capacity: usize) -> Result<Self, Error> {
        let (pool, backing) = (&lease.pool, &lease.pool.backing);
        if !(1..=MAX_SIZE).contains(&capacity) {
            return Err(Error::new(
                ErrorKind::InvalidSize,
                "the capacity is not from 1 byte to 4 TiB",
            ));
        }
        if backing.keeps_memory {
            return Err(Error::new(ErrorKind::Unsupported, "a private pool gives no memory back"));
        }
        let (_permit, heap) = (pool.state.admit(Operation::Grow)?, pool.heaps.growable());
        let (held, capacity) = (backing.get_range(capacity)?, capacity.next_multiple_of(PAGE));
        let (base, label_set) = (held.base, pool.labels.as_ptr());
        let region = (base, held.size());
        backing.map.spanless.add(Spanless {
            base,
            size: capacity,
            region,
            label_set,
            is_imported: false,
        });
        let region = heap.add_growable(held);
        let block = Self { lease: lease.clone(), region, base, capacity, committed: 0 };
        block.tell("reserve", &(0..capacity), None);
        Ok(block)
    }

    fn pool(&self) -> &Pool {
        &self.lease.pool
    }

    fn heap(&self) -> HeapRef<'_> {
        self.pool().heaps.at(GROWABLE)
    }

    fn tell(&self, action: &'static str, part: &Range<usize>, stream: Stream<'_>) {
        let (address, stream) = (self.base.addr().get() + part.start, stream.map(|it| &**it));
        self.pool().tell(Call::Growable { action, address, size: part.len(), stream });
    }

    fn check(&self, range: &Range<usize>) -> Result<(), Error> {
        if range.start <= range.end && range.end <= self.capacity {
            return Ok(());
        }
        let message = format!("that is no range within the capacity of {} bytes", self.capacity);
        Err(Error::new(ErrorKind::InvalidSize, message))
    }

    pub(crate) fn commit(&mut self, range: Range<usize>, stream: Stream<'_>) -> Result<(), Error> {
        self.check(&range)?;
        let pool = &*self.lease.pool;
        pool.state.check(Operation::Grow)?;
        stream.map_or(Ok(()), |stream| stream.health().and_then(|()| pool.admit(stream)))?;
        let pages = range.start / PAGE * PAGE..range.end.next_multiple_of(PAGE);
        let parts = self.heap().uncommitted(self.region, pages);
        let size = parts.iter().map(Range::len).sum();
        if range.is_empty() || size == 0 {
            return Ok(());
        }
        let pressure = Pressure::new(&pool.backing);
        let shortage = match self.try_to_commit(&parts, stream, &pressure) {
            Ok(Some(())) => None,
            Ok(None) => {
                Some(Error::new(ErrorKind::Provider, "its old pages could not be unmapped"))
            }
            Err(error) if error.is_shortage() => Some(error),
            Err(error) => return Err(error),
        };
        if let Some(error) = shortage {
            let asker = Asker { key: &*pool.identity().key, size: &|| size, align: PAGE };
            pressure.recover(&asker, error, &|pressure| {
                Drain::new(pool).gather(Depth::Shortage);
                self.try_to_commit(&parts, stream, pressure)
            })?;
        }
        pool.decay();
        parts.iter().for_each(|part| self.tell("commit", part, stream));
        self.committed += size;
        Ok(())
    }

    /// `None` while pages that were decommitted there are on their way out.
    fn try_to_commit(
        &self,
        parts: &[Range<usize>],
        stream: Stream<'_>,
        pressure: &Pressure<'_>,
    ) -> Result<Option<()>, Error> {
        let (pool, heap) = (self.pool(), self.heap());
        let request = SpanRequest::new(parts.iter().map(Range::len).sum(), PAGE);
        let may_wait = pool.budget().settings.device_waits || pressure.is_short();
        let (mut grower, mut mapping) = loop {
            let grower = Grower::new(pool, request, (stream, may_wait), pressure)?;
            match heap.begin_commit(self.region, parts, stream.map(|stream| &**stream)) {
                Ok(mapping) => break (grower, mapping),
                Err(tickets) if tickets.is_empty() => return Ok(None),
                Err(tickets) => {
                    // The wait must hold up neither a sleep nor a request that is short.
                    drop(grower);
                    self.wait_for(&tickets, stream)?;
                }
            }
        };
        match grower.map_in_place_of_idle(GROWABLE, &mut mapping) {
            Ok(pending) => {
                heap.end_commit(self.region, parts, (&mapping, pending));
                Ok(Some(()))
            }
            Err(error) => {
                Drain::new(pool).release_named(heap.abort_commit(self.region, parts, mapping));
                Err(error)
            }
        }
    }

    /// Makes `stream` wait on the device if it can, and else blocks. No other addresses would do.
    fn wait_for(&self, tickets: &[Ticket], stream: Stream<'_>) -> Result<(), Error> {
        let budget = self.pool().budget();
        for ticket in tickets.iter().filter(|ticket| !budget.pass(ticket, stream.map(|it| &**it))) {
            budget.call(|| ticket.timeline.wait(ticket.epoch)).transpose()?;
            if !ticket.is_complete() {
                let message = "another stream may still be using that range, and gives no fence";
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
        }
        Ok(())
    }

    pub(crate) fn decommit(
        &mut self,
        range: Range<usize>,
        stream: Stream<'_>,
    ) -> Result<(), Error> {
        self.check(&range)?;
        let pages = range.start.next_multiple_of(PAGE)..range.end / PAGE * PAGE;
        if pages.is_empty() || self.pool().state.is_inherited() {
            return Ok(());
        }
        stream.map_or(Ok(()), |stream| self.pool().admit(stream))?;
        let (parts, released) = loop {
            let (after, mut drain) =
                (stream.map(|it| (it, it.epoch_now())), Drain::new(self.pool()));
            match self.heap().decommit(self.region, pages.clone(), after) {
                Ok((parts, named)) => {
                    drain.note_change();
                    drain.release_named(named);
                    break (parts, drain.finish());
                }
                Err(tickets) => {
                    drop(drain);
                    self.wait_for(&tickets, stream)?;
                }
            }
        };
        parts.iter().for_each(|part| self.tell("decommit", part, stream));
        self.committed -= parts.iter().map(Range::len).sum::<usize>();
        released.and_then(|()| stream.map_or(Ok(()), |stream| stream.health()))
    }
}

impl Drop for GrowableBlock {
    fn drop(&mut self) {
        if model_is_failing() || self.pool().state.is_inherited() {
            return;
        }
        let decommitted = self.decommit(0..self.capacity, None);
        self.pool().budget().note(decommitted);
        self.tell("unreserve", &(0..self.capacity), None);
        self.pool().backing.map.spanless.remove(self.base.addr().get());
        Drain::new(self.pool()).release_named(self.heap().remove_growable(self.region));
    }
}
