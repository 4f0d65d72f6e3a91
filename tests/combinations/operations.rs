//! Each thing that a user can do, and what it does to the model.

use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, LazyLock};

use subpool::sharing::Exporter;
use subpool::testing::SimulatedStream;
use subpool::{Contents, Error, ErrorKind, StreamHandle};

use crate::device::{PAGE, Paging};
use crate::world::{Home, KEY, LIMIT, Live, OTHER_KEY, World};

static EXPORTER: LazyLock<Exporter> = LazyLock::new(|| Exporter::new().unwrap());

macro_rules! operations {
    ($($name:ident),* $(,)?) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Op { $($name),* }

        impl Op {
            pub const ALL: [Self; [$(Op::$name),*].len()] = [$(Self::$name),*];
        }
    };
}

operations![
    AllocateSmall,
    AllocateLarge,
    AllocateOnStream,
    AllocatePrivate,
    AllocateHuge,
    Crowd,
    NewVector,
    GrowVectors,
    FreeOldest,
    FreeNewest,
    FreeOnStream,
    Commit,
    CommitOnStream,
    Decommit,
    DecommitOnStream,
    Trim,
    Synchronize,
    ReplaceStream,
    AddPrivate,
    DropPrivate,
    RouteThread,
    Capture,
    EndRoutes,
    Checkpoint,
    Restore,
    Export,
    EndExport,
    Sleep,
    SleepPrivate,
    SleepAgainstWake,
    Wake,
    WakePrivate,
    Remove,
    Close,
];

impl Op {
    pub fn is_sleep(self) -> bool {
        matches!(self, Self::Sleep | Self::SleepPrivate | Self::SleepAgainstWake)
    }
}

impl World {
    /// Does `op` if there is anything to do it to, and checks the result.
    pub fn apply(&mut self, op: Op) {
        self.history.push(op);
        let (failures, extra) =
            (self.device.failures(), self.size_seed % 4 * PAGE + self.size_seed % 4096);
        // Calls that only give memory back fail only if the provider does.
        let released = match op {
            Op::AllocateSmall => self.allocate(Home::Key, 64 + extra % 1000, false),
            Op::AllocateLarge => self.allocate(Home::Key, 3 * PAGE + extra, false),
            Op::AllocateOnStream => self.allocate(Home::Key, 2 * PAGE + extra, true),
            Op::AllocatePrivate => self.allocate(Home::Private, 5 * PAGE / 2 + extra, false),
            Op::AllocateHuge => self.allocate(Home::Private, 14 * PAGE + extra, false),
            Op::Crowd => self.crowd(),
            Op::NewVector => self.new_vector(),
            Op::GrowVectors => self.grow_vectors(),
            Op::FreeOldest => self.free(false, false),
            Op::FreeNewest => self.free(true, false),
            Op::FreeOnStream => self.free(true, true),
            Op::Commit | Op::CommitOnStream => self.commit(op == Op::CommitOnStream),
            Op::Decommit | Op::DecommitOnStream => self.decommit(op == Op::DecommitOnStream),
            Op::Trim => self.manager.trim(0),
            Op::Synchronize => self.synchronize(),
            Op::ReplaceStream => self.replace_stream(),
            Op::Sleep | Op::SleepAgainstWake => self.sleep(Home::Key, op == Op::SleepAgainstWake),
            Op::SleepPrivate => self.sleep(Home::Private, false),
            Op::Remove => self.remove(),
            Op::Close => self.close(),
            Op::Restore => self.restore(),
            Op::Export => self.export(),
            _ => {
                self.apply_infallible(op);
                Ok(())
            }
        };
        if let Err(error) = released {
            assert!(
                error.kind() == ErrorKind::Provider && self.device.failures() > failures,
                "{error}"
            );
        }
        self.check();
    }

    fn apply_infallible(&mut self, op: Op) {
        match op {
            Op::Wake => self.wake(Home::Key),
            Op::WakePrivate => self.wake(Home::Private),
            Op::AddPrivate if self.private.is_none() => {
                self.private = self.manager.private_pool(&KEY).ok();
                assert_eq!(self.private.is_none(), self.closed.is_some());
            }
            Op::DropPrivate => self.drop_private(),
            Op::RouteThread => self.route = self.private.as_ref().map(|pool| pool.route_thread()),
            Op::Capture if self.capture.is_none() => {
                self.capture =
                    self.private.as_ref().map(|pool| pool.capture(&self.handle).unwrap());
                self.is_stream_captured = self.capture.is_some();
            }
            Op::EndRoutes => {
                (self.route, self.capture, self.is_stream_captured) = (None, None, false)
            }
            Op::Checkpoint => {
                let own = self.live.iter().filter(|block| block.home == Home::Private);
                let blocks = own.map(|block| (block.ptr, block.size)).collect();
                self.checkpoint = self.private.as_ref().map(|pool| (pool.checkpoint(), blocks));
            }
            Op::EndExport => self.export = None,
            _ => {}
        }
    }

    /// The sub-pool that serves a request under the key.
    fn destination(&self, on_stream: bool) -> Home {
        let is_routed = self.route.is_some() || (on_stream && self.is_stream_captured);
        if is_routed { Home::Private } else { Home::Key }
    }

    /// Why `home` can serve nothing, if that is so.
    pub fn obstacle(&self, home: Home) -> Option<ErrorKind> {
        let closed = self.closed.as_ref().map(|_| ErrorKind::Unsupported);
        closed.or(self.is_asleep(home).then_some(ErrorKind::Asleep))
    }

    fn add(&mut self, ptr: NonNull<u8>, size: usize, home: Home) -> &mut Live {
        let block =
            Live { ptr, size, home, mark: (self.history.len() % 255) as u8 + 1, vector: None };
        // SAFETY: the block is ours.
        block.probes().for_each(|byte| unsafe { *byte = block.mark });
        self.live.push(block);
        self.live.last_mut().unwrap()
    }

    fn allocate(&mut self, at: Home, size: usize, on_stream: bool) -> Result<(), Error> {
        let Some(pool) = self.pool(at) else { return Ok(()) };
        let home = if at == Home::Key { self.destination(on_stream) } else { at };
        let has_hole =
            home == Home::Private && self.private_holes().iter().any(|&hole| hole >= size);
        let failures = self.device.failures();
        let result = match on_stream {
            true => pool.allocate_async(size, 8, &self.handle),
            false => pool.allocate_raw(size, 8),
        };
        match (result, self.obstacle(home)) {
            (Ok(ptr), None) => {
                self.check_new(&(ptr.addr().get()..ptr.addr().get() + size), on_stream);
                let stats = self.pool(home).unwrap().stats();
                let has_grown = stats.reserved - stats.idle.backing > self.private_bytes;
                assert!(!(has_hole && has_grown), "a private pool grew, and had a hole");
                self.add(ptr, size, home);
            }
            // A private pool's last page may be partly used.
            (Err(error), None) if !has_hole => {
                self.judge(&error, size + PAGE * usize::from(home == Home::Private), failures)
            }
            (result, obstacle) => assert_eq!(
                result.map_err(|error| error.kind()).err(),
                obstacle.or(Some(ErrorKind::Provider))
            ),
        }
        Ok(())
    }

    /// Has another key take all that is left, in a block that the shortage callback can free.
    fn crowd(&mut self) -> Result<(), Error> {
        self.spill.lock().unwrap().take();
        self.manager.trim(0)?;
        let (size, failures) = (LIMIT - self.device.held(), self.device.failures());
        if size > 0 && self.closed.is_none() {
            match self.manager.allocate(&OTHER_KEY, size, 8) {
                Ok(block) => *self.spill.lock().unwrap() = Some(block),
                Err(error) => self.judge(&error, size, failures),
            }
        }
        Ok(())
    }

    fn new_vector(&mut self) -> Result<(), Error> {
        let (home, allocator) =
            (self.destination(false), self.pool(Home::Key).unwrap().allocator()?);
        let mut vector = allocator_api2::vec::Vec::<u8, _>::new_in(allocator);
        if vector.try_reserve_exact(PAGE).is_ok() {
            assert_eq!(self.obstacle(home), None);
            let ptr = NonNull::new(vector.as_mut_ptr()).unwrap();
            self.check_new(&(ptr.addr().get()..ptr.addr().get() + PAGE), false);
            self.add(ptr, PAGE, home).vector = Some(vector);
        }
        Ok(())
    }

    /// Makes each vector that may be touched a page longer.
    fn grow_vectors(&mut self) -> Result<(), Error> {
        for _ in 0..self.live.len() {
            let mut block = self.live.remove(0);
            let is_exported = self.export.as_ref().is_some_and(|export| export.1 == block.range());
            let may_grow =
                !self.is_asleep(block.home) && !is_exported && block.home != Home::Retired;
            if let Some(mut vector) = block.vector.take_if(|_| may_grow) {
                if vector.try_reserve_exact(block.size + PAGE).is_ok() {
                    let ptr = NonNull::new(vector.as_mut_ptr()).unwrap();
                    let home = if ptr == block.ptr { block.home } else { self.destination(false) };
                    block = Live { ptr, home, ..block };
                    // SAFETY: the vector's bytes are ours, and these were written.
                    assert!(block.probes().all(|byte| unsafe { *byte } == block.mark));
                    block.size += PAGE;
                    self.check_new(&block.range(), false);
                    // SAFETY: the vector's bytes are ours.
                    block.probes().for_each(|byte| unsafe { *byte = block.mark });
                }
                block.vector = Some(vector);
            }
            self.live.push(block);
        }
        Ok(())
    }

    fn free(&mut self, is_newest: bool, on_stream: bool) -> Result<(), Error> {
        let is_it = |block: &Live| block.vector.is_none() || (is_newest && !on_stream);
        let index = if is_newest {
            self.live.iter().rposition(is_it)
        } else {
            self.live.iter().position(is_it)
        };
        let Some(block) = index.map(|index| self.live.remove(index)) else { return Ok(()) };
        if block.vector.is_some() {
            return Ok(());
        }
        let size = self.manager.registry().lookup(block.ptr.as_ptr()).unwrap().size();
        // SAFETY: the block is ours, and its only work is on the stream.
        unsafe {
            if !on_stream {
                return self.manager.free(block.ptr);
            }
            self.stream.submit();
            self.pending.push((block.range().start..block.range().start + size, false));
            self.manager.free_async(block.ptr, &self.handle)
        }
    }

    /// Lets the stream run during `call`.
    pub fn while_running<T>(&mut self, call: impl FnOnce(&Self) -> T) -> T {
        self.stream.resume();
        let result = call(self);
        self.note_completion();
        if !self.is_stream_captured {
            // A fence on a stalled stream would not tell the manager so.
            self.handle.synchronize().or_else(|_| self.handle.synchronize()).unwrap();
        }
        self.stream.stall();
        result
    }

    /// Notes that all work has run. During a capture, the manager may have no way to see that.
    fn note_completion(&mut self) {
        self.pending.iter_mut().for_each(|(_, is_done)| *is_done = true);
        self.pending.retain(|_| self.capture.is_some());
    }

    fn synchronize(&mut self) -> Result<(), Error> {
        if self.capture.is_none() {
            return self.while_running(|world| world.handle.synchronize());
        }
        assert!(!self.is_stream_captured || self.handle.synchronize().is_err());
        Ok(())
    }

    /// Retires the stream once its work has run, as the test could not steer it afterwards.
    fn replace_stream(&mut self) -> Result<(), Error> {
        std::mem::replace(&mut self.stream, SimulatedStream::new()).resume();
        self.stream.stall();
        self.is_stream_captured = false;
        self.note_completion();
        std::mem::replace(&mut self.handle, StreamHandle::register(self.stream.clone())).retire()
    }

    /// A pool that is dropped in its sleep cannot be woken, so this wakes it first.
    fn drop_private(&mut self) {
        self.wake(Home::Private);
        if !self.is_asleep(Home::Private) {
            self.apply_infallible(Op::EndRoutes);
            (self.private, self.checkpoint, self.private_bytes) = (None, None, 0);
            self.retire(Home::Private);
        }
    }

    fn retire(&mut self, home: Home) {
        let homes = self
            .live
            .iter_mut()
            .map(|block| &mut block.home)
            .chain(self.export.iter_mut().map(|export| &mut export.2))
            .chain(self.grown.iter_mut().map(|grown| &mut grown.home));
        homes.filter(|other| **other == home).for_each(|home| *home = Home::Retired);
    }

    fn export(&mut self) -> Result<(), Error> {
        self.export = None;
        let Some(block) = self.live.last() else { return Ok(()) };
        // SAFETY: the block is ours, and nobody imports it.
        match unsafe { EXPORTER.export(self.manager.registry(), block.ptr) } {
            Err(error) if self.is_asleep(block.home) => assert_eq!(error.kind(), ErrorKind::Asleep),
            export => self.export = Some((export?, block.range(), block.home)),
        }
        assert!(self.export.is_none() || !self.is_asleep(block.home));
        Ok(())
    }

    fn restore(&mut self) -> Result<(), Error> {
        let is_vector = |block: &Live| block.home == Home::Private && block.vector.is_some();
        let Some((checkpoint, blocks)) = self.checkpoint.clone() else { return Ok(()) };
        if self.live.iter().any(is_vector) || !self.pending.is_empty() {
            return Ok(());
        }
        // SAFETY: the blocks are ours, and have no work.
        match unsafe { self.private.as_ref().unwrap().restore(&checkpoint) } {
            Ok(restored) => {
                assert_eq!(self.obstacle(Home::Private), None);
                self.live.retain(|block| !restored.freed.contains(&block.ptr));
                for &(ptr, size) in
                    blocks.iter().filter(|(ptr, _)| restored.allocated.contains(ptr))
                {
                    self.check_new(&(ptr.addr().get()..ptr.addr().get() + size), false);
                    self.add(ptr, size, Home::Private);
                }
            }
            Err(error) => {
                let is_exported = self.export.as_ref().map(|_| ErrorKind::Unsupported);
                assert_eq!(
                    Some(error.kind()),
                    self.obstacle(Home::Private).or(is_exported),
                    "{error}"
                );
            }
        }
        Ok(())
    }

    fn sleep(&mut self, home: Home, against_wake: bool) -> Result<(), Error> {
        let Some(pool) = self.pool(home) else { return Ok(()) };
        // SAFETY: the model uses no block of a pool that says that it sleeps.
        let sleep = || unsafe { pool.sleep(Contents::Keep) };
        let result = match against_wake && self.capture.is_none() && !self.is_asleep(home) {
            false => self.while_running(|_| sleep()),
            true => std::thread::scope(|scope| {
                let is_waiting = Arc::<AtomicBool>::default();
                let (flag, stream) = (is_waiting.clone(), self.stream.clone());
                stream.intercept(move |_| {
                    flag.store(true, SeqCst);
                    Ok(())
                });
                let sleeper = scope.spawn(sleep);
                while !is_waiting.load(SeqCst) && !sleeper.is_finished() {
                    std::thread::yield_now();
                }
                let _may_be_refused = pool.wake();
                self.while_running(|_| sleeper.join().unwrap())
            }),
        };
        let is_exported = self.export.as_ref().is_some_and(|export| export.2 == home);
        if self.setup.paging == Paging::None || is_exported || self.capture.is_some() {
            assert_eq!(result.map_err(|error| error.kind()), Err(ErrorKind::Unsupported));
            return Ok(());
        }
        assert!(
            against_wake || result.is_err() || (pool.is_asleep() && pool.stats().reserved == 0)
        );
        self.asleep[home as usize] = pool.is_asleep();
        result
    }

    pub fn wake(&mut self, home: Home) {
        let (Some(pool), failures) = (self.pool(home), self.device.failures()) else { return };
        match pool.wake() {
            Ok(()) => self.asleep[home as usize] = false,
            Err(error) => self.judge(&error, pool.stats().asleep + pool.stats().reserved, failures),
        }
    }

    fn remove(&mut self) -> Result<(), Error> {
        if self.closed.is_some() {
            return Ok(());
        }
        let result = self.manager.remove(&KEY);
        let private = self.private.as_ref().map(|_| ErrorKind::Unsupported);
        if let Some(obstacle) = private.or(self.obstacle(Home::Key)) {
            assert_eq!(result.map_err(|error| error.kind()), Err(obstacle));
            return Ok(());
        }
        self.retire(Home::Key);
        result.map(drop)
    }

    fn close(&mut self) -> Result<(), Error> {
        self.closed = self.pool(Home::Key);
        let report = self.while_running(|world| world.manager.clone().close());
        let committed = self.grown.iter().flat_map(|grown| grown.runs()).count();
        assert_eq!(
            report.leaks.len(),
            self.live.len() + committed + self.spill.lock().unwrap().iter().count()
        );
        let is_excused =
            self.device.failures() > 0 || self.capture.is_some() || self.export.is_some();
        assert!(report.errors.is_empty() || is_excused, "{report}");
        Ok(())
    }
}
