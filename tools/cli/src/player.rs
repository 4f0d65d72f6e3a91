//! Makes a log's calls, and nothing else that would be timed with them.

use std::collections::HashMap;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use subpool::strategies::AnyStrategy;
use subpool::{
    Error, ErrorKind, Growable, PoolManager, PrivatePool, Provider, SubPool, SubPoolHandle,
};
use subpool_log::{After, Event, Growth, KeyFacts, Kind, Log, Other};

use crate::backend::Backend;
use crate::clock::{Clock, PACE};
use crate::settings::Candidate;
use crate::streams::Streams;

/// What RMM and the CUDA runtime align every block to.
const ALIGN: usize = 256;

type Blueprint = SubPool<AnyStrategy, Arc<dyn Provider>>;

pub struct Player<'a> {
    pub manager: PoolManager<u16, AnyStrategy, Arc<dyn Provider>>,
    pub streams: Streams<'a>,
    /// The address of each event of the last stretch that succeeded; zero for one that has none.
    pub addresses: Vec<usize>,
    log: &'a Log,
    candidate: &'a Candidate,
    backend: &'a Backend<'a>,
    /// What the mapping gives for the key that is being opened.
    next: Arc<Mutex<Option<Blueprint>>>,
    keys: Vec<Option<(SubPoolHandle, Option<PrivatePool>)>>,
    slots: Vec<Option<NonNull<u8>>>,
    /// What the next free waits for.
    after: &'a [After],
    growables: HashMap<u32, Growable>,
    pub clock: Arc<Clock>,
    /// The log's time at the start of this pass or, if it has no times, now.
    origin: Duration,
    /// The peak of the reserved bytes before the program last reset it.
    earlier_peak: usize,
}

impl<'a> Player<'a> {
    pub fn new(
        log: &'a Log,
        candidate: &'a Candidate,
        backend: &'a Backend<'a>,
    ) -> Result<Self, Error> {
        let next = Arc::<Mutex<Option<Blueprint>>>::default();
        let clock = Arc::new(Clock::new(backend.is_simulated()));
        let (for_mapping, for_manager) = (next.clone(), clock.clone());
        let builder = PoolManager::builder(move |_| {
            let next = for_mapping.lock().unwrap_or_else(PoisonError::into_inner).take();
            next.ok_or_else(|| Error::new(ErrorKind::InvalidConfig, "the key is not open"))
        });
        let (scene, recorded) = (backend.scene, log.manager.clone().unwrap_or_default());
        let manager = (candidate.set_up(builder, log))
            .max_size(scene.max_size.or(recorded.max_size).unwrap_or(usize::MAX))
            .headroom(scene.headroom.or(recorded.headroom).unwrap_or(0))
            .pending_timeout(Duration::from_secs(if backend.has_driver() { 10 } else { 0 }))
            .clock(move || for_manager.now())
            .build()?;
        let (streams, slots) = (Streams::new(backend, log.streams), vec![None; log.slots]);
        let (addresses, keys, growables, origin) = Default::default();
        let mut player = Self {
            manager,
            streams,
            addresses,
            log,
            candidate,
            backend,
            next,
            keys,
            slots,
            after: &[],
            growables,
            clock,
            origin,
            earlier_peak: 0,
        };
        // Bad settings are refused here, and not at some line of the log.
        let first = log
            .others
            .iter()
            .find_map(|other| if let Other::Open(facts) = other { Some(&**facts) } else { None });
        player.open(0, first.unwrap_or(&KeyFacts::default()))?;
        if first.is_some() {
            player.close(0)?;
        }
        Ok(player)
    }

    pub fn peak_reserved(&self) -> usize {
        self.manager.stats().peak_reserved.max(self.earlier_peak)
    }

    /// Goes back to the start of the log, after its [ending](Log::ending).
    pub fn rewind(&mut self) {
        self.origin = self.origin.saturating_add(self.log.duration.unwrap_or_default());
        self.clock.set(self.origin);
        self.streams.rewind();
    }

    pub fn play(&mut self, events: &[Event]) -> Result<(), String> {
        self.addresses.clear();
        for event in events {
            let address = self
                .step(event)
                .map_err(|error| format!("{} {}: {error}", self.log.unit(), event.line))?;
            self.addresses.push(address);
        }
        Ok(())
    }

    #[inline]
    fn step(&mut self, event: &Event) -> Result<usize, Error> {
        if event.kind == Kind::Other {
            return self.other(&self.log.others[event.slot as usize], event).map(|()| 0);
        }
        if self.log.duration.is_none() {
            self.origin += PACE;
            self.clock.set(self.origin);
        }
        self.streams.open(event.stream, false)?;
        let ptr = match self.slots[event.slot as usize].take() {
            Some(ptr) => self.free(ptr, event).map(|()| ptr)?,
            None => {
                let ptr =
                    self.allocate(event).or_else(|error| self.wait_and_allocate(event, error))?;
                *self.slots[event.slot as usize].insert(ptr)
            }
        };
        Ok(ptr.addr().get())
    }

    #[inline]
    fn allocate(&self, event: &Event) -> Result<NonNull<u8>, Error> {
        let pool = self.pool(event);
        let align =
            self.backend.scene.align.or(1_usize.checked_shl(event.align.into())).unwrap_or(ALIGN);
        match self.streams.handle(event.stream) {
            Some(stream) => pool.allocate_async(event.size, align, stream),
            None => pool.allocate_raw(event.size, align),
        }
    }

    /// Where the log's run had no need to wait for its streams, this one may.
    #[cold]
    fn wait_and_allocate(&mut self, event: &Event, error: Error) -> Result<NonNull<u8>, Error> {
        let may_help =
            error.shortage().is_some() && !self.backend.scene.stall && self.streams.catch_up();
        if may_help { self.allocate(event) } else { Err(error) }
    }

    #[inline]
    fn free(&mut self, ptr: NonNull<u8>, event: &Event) -> Result<(), Error> {
        if !self.after.is_empty() {
            return self.free_after(ptr);
        }
        // SAFETY: the block is ours, and nothing uses it.
        unsafe {
            match self.streams.handle(event.stream) {
                Some(stream) => self.manager.free_async(ptr, stream),
                None => self.manager.free(ptr),
            }
        }
    }

    #[cold]
    fn free_after(&mut self, ptr: NonNull<u8>) -> Result<(), Error> {
        let (mut fences, mut streams) = (Vec::new(), Vec::new());
        for &after in std::mem::take(&mut self.after) {
            let (After::Stream(stream) | After::Fence(_, stream)) = after;
            self.streams.open(stream, false)?;
            match after {
                After::Fence(number, _) => fences.push(self.streams.fence(number, stream)?),
                After::Stream(_) => streams.push(stream),
            }
        }
        let (registry, streams) = (
            self.manager.registry(),
            streams.iter().filter_map(|&index| self.streams.handle(index)),
        );
        // SAFETY: as in `free`.
        unsafe {
            if fences.is_empty() {
                registry.free_after_streams(ptr, streams)
            } else {
                registry.free_after(ptr, fences)
            }
        }
    }

    #[cold]
    fn other(&mut self, other: &'a Other, event: &Event) -> Result<(), Error> {
        let (scene, given) = (self.backend.scene, &self.candidate.settings);
        self.streams.open(event.stream, matches!(other, Other::Progress { is_eager: true, .. }))?;
        match *other {
            Other::Open(ref facts) => self.open(event.key, facts)?,
            Other::Close => self.close(event.key)?,
            Other::Refused if self.has_the_logs_limit() => {
                self.allocate(event).map_or(Ok(()), |ptr| self.free(ptr, event))?;
            }
            Other::After(ref after) if scene.uses_streams() => self.after = after,
            Other::Progress { fenced, completed, .. } => {
                self.streams.advance(event.stream, fenced, completed)
            }
            Other::Signal(number) => self.streams.signal(number),
            Other::Synchronize => {
                self.streams.handle(event.stream).map_or(Ok(()), |stream| stream.synchronize())?
            }
            Other::Retire => self.streams.retire(event.stream)?,
            Other::Trim => self.manager.trim(event.size)?,
            Other::Maintain => self.manager.maintain()?,
            Other::SetReleaseThreshold if given.release_threshold.is_none() => {
                self.manager.set_release_threshold(event.size)
            }
            Other::SetMaxSize if scene.max_size.is_none() => {
                self.manager.set_soft_max_size(event.size)?
            }
            Other::ResetPeaks => {
                self.earlier_peak = self.peak_reserved();
                self.manager.reset_peaks();
            }
            Other::Clock(now) => self.clock.set(self.origin.saturating_add(now)),
            Other::Growable(number, growth) => self.grow(number, growth, event)?,
            Other::Refused | Other::After(_) | Other::SetReleaseThreshold | Other::SetMaxSize => {}
        }
        Ok(())
    }

    /// Only then would a request that the log's run was refused be refused again.
    fn has_the_logs_limit(&self) -> bool {
        let scene = self.backend.scene;
        let has_its_device = self.backend.is_simulated() && scene.device_size.is_none();
        let had_headroom = self.log.manager.as_ref().is_some_and(|it| it.headroom.is_some());
        (scene.max_size.is_none() && self.manager.max_size() < usize::MAX)
            || (scene.headroom.is_none() && had_headroom && has_its_device)
    }

    fn grow(&mut self, number: u32, growth: Growth, event: &Event) -> Result<(), Error> {
        let (stream, range) =
            (self.streams.handle(event.stream), |start| start..start + event.size);
        match (growth, self.growables.get_mut(&number)) {
            (Growth::Commit(start), Some(block)) => block.commit(range(start), stream),
            (Growth::Decommit(start), Some(block)) => block.decommit(range(start), stream),
            (Growth::Reserve, _) => {
                let block = self.pool(event).growable(event.size)?;
                self.growables.insert(number, block);
                Ok(())
            }
            _ => {
                self.growables.remove(&number);
                Ok(())
            }
        }
    }

    #[inline]
    fn pool(&self, event: &Event) -> &SubPoolHandle {
        &self.keys[usize::from(event.key)].as_ref().expect("the reader has checked the key").0
    }

    fn open(&mut self, key: u16, facts: &KeyFacts) -> Result<(), Error> {
        let blueprint = self.candidate.sub_pool(facts, self.backend.provider(facts, &self.clock));
        *self.next.lock().unwrap_or_else(PoisonError::into_inner) = Some(blueprint);
        let private = facts.is_private.then(|| self.manager.private_pool(&key)).transpose()?;
        let handle = private
            .as_ref()
            .map_or_else(|| self.manager.sub_pool(&key), |pool| Ok(pool.sub_pool().clone()))?;
        self.keys.resize(self.keys.len().max(usize::from(key) + 1), None);
        self.keys[usize::from(key)] = Some((handle, private));
        Ok(())
    }

    fn close(&mut self, key: u16) -> Result<(), Error> {
        self.keys[usize::from(key)] = None;
        self.manager.remove(&key).map(drop)
    }

    /// Frees what the log has left live, and checks that all memory has gone back.
    pub fn finish(mut self) -> Result<(), String> {
        self.streams.catch_up();
        self.growables.clear();
        // SAFETY: the blocks are ours, and nothing uses them.
        let freed = self.slots.iter().flatten().map(|&ptr| unsafe { self.manager.free(ptr) });
        freed.fold(Ok(()), Result::and).map_err(|error| error.to_string())?;
        let report = self.manager.close();
        if report.is_clean() { Ok(()) } else { Err(report.to_string()) }
    }
}
