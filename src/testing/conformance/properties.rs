//! The suite's seeded random scripts.

use std::sync::Mutex;

use fastrand::Rng;

use super::subject::{Live, Subject};
use super::suite::Conformance;
use crate::sync::lock_std as lock;
use crate::testing::stream::SimulatedStream;
use crate::{Error, ErrorKind, Fence, Strategy, StreamHandle};

/// A stream, as the test steers it and as the manager knows it.
struct Lane(SimulatedStream, StreamHandle);

impl Lane {
    fn new(random: &mut Rng) -> Self {
        let stream = if random.u8(..4) == 0 {
            SimulatedStream::new().thread_bound()
        } else {
            SimulatedStream::new()
        };
        stream.stall();
        Self(stream.clone(), StreamHandle::register(stream))
    }
}

impl<S: Strategy> Conformance<S> {
    /// A key, a size and an alignment. Every order of magnitude is as likely as any other.
    pub(super) fn request(&self, random: &mut Rng) -> (u8, usize, usize) {
        let bits = random.u32(..=(self.live_bytes() / 8).ilog2());
        let align_bits = if random.u8(..8) == 0 { random.u32(..18) } else { 3 };
        (random.u8(..2), random.usize(1..=1 << bits), 1 << align_bits)
    }

    /// Whether to allocate next. Use swells and ebbs, so that memory keeps becoming idle.
    fn should_allocate(&self, random: &mut Rng, step: usize, live: &[Live]) -> bool {
        let footprint: usize = live.iter().map(|block| block.size.max(self.granule)).sum();
        let odds = if (step / 250).is_multiple_of(2) { 7 } else { 3 };
        live.is_empty() || (footprint < self.live_bytes() && random.u8(..10) < odds)
    }

    /// Runs a script on the calling thread, in which blocks may be anyone's from `live`.
    pub(super) fn script(
        &self,
        subject: &Subject<S>,
        seed: u64,
        live: &Mutex<Vec<Live>>,
        mut after_step: impl FnMut(usize, Option<Error>),
    ) {
        let mut random = Rng::with_seed(seed);
        for step in 0..self.steps {
            let mut blocks = lock(live);
            let victim = (!self.should_allocate(&mut random, step, &blocks)).then(|| {
                let index = random.usize(..blocks.len());
                blocks.swap_remove(index)
            });
            drop(blocks);
            let (key, size, align) = self.request(&mut random);
            let result = match (victim, random.u8(..100)) {
                (Some(block), _) => {
                    subject.free(block);
                    Ok(())
                }
                (None, 0) => subject.manager.trim(size),
                (None, 1) => subject.manager.maintain(),
                (None, 2) => subject.manager.remove(&key).map(drop),
                (None, _) => subject.allocate(key, size, align).map(|block| lock(live).push(block)),
            };
            after_step(step, result.err());
        }
    }

    fn on_one_thread(
        &self,
        subject: Subject<S>,
        mut check: impl FnMut(&Subject<S>, Option<Error>),
    ) {
        let live = Mutex::default();
        self.script(&subject, self.seed, &live, |step, error| {
            check(&subject, error);
            if step.is_multiple_of(64) {
                subject.verify();
            }
        });
        assert_eq!(
            subject.manager.stats().peak_reserved,
            lock(&subject.watch).peak,
            "the peak is not exact"
        );
        lock(&live).drain(..).for_each(|block| subject.free(block));
        check(&subject, None);
        subject.finish();
    }

    pub(super) fn random_calls(&self) {
        self.on_one_thread(self.subject(|builder| builder), |_, error| {
            assert!(error.is_none(), "{error:?}")
        });
    }

    pub(super) fn random_calls_under_a_maximum(&self) {
        let max_size = self.live_bytes() / 2;
        self.on_one_thread(self.subject(|builder| builder.max_size(max_size)), |subject, error| {
            assert!(
                error.as_ref().is_none_or(|error| error.kind() == ErrorKind::LimitExceeded),
                "{error:?}"
            );
            assert!(lock(&subject.watch).peak <= max_size, "the maximum size was passed");
        });
    }

    pub(super) fn random_calls_under_a_cache_limit(&self) {
        let limit = self.live_bytes() / 16;
        let mut steps = 0_usize;
        self.on_one_thread(self.subject(|builder| builder.cache_limit(limit)), |subject, error| {
            assert!(error.is_none(), "{error:?}");
            steps += 1;
            if steps.is_multiple_of(200) || steps > self.steps {
                let before = subject.manager.stats().reserved;
                subject.manager.trim(0).expect("trim succeeds");
                let idle = before - subject.manager.stats().reserved;
                assert!(idle <= limit, "{idle} bytes were idle, under a cache limit of {limit}");
            }
        });
    }

    pub(super) fn random_calls_on_threads(&self) {
        let (subject, live) = (self.subject(|builder| builder), Mutex::default());
        std::thread::scope(|scope| {
            let (subject, live) = (&subject, &live);
            let script = move |seed| {
                self.script(subject, seed, live, |_, error| assert!(error.is_none(), "{error:?}"))
            };
            let threads =
                [1, 2, 3, 4].map(|thread| scope.spawn(move || script(self.seed ^ thread << 32)));
            // Unlike the end of the scope, a join waits for a thread's destructors.
            threads.into_iter().for_each(|thread| thread.join().expect("no thread panics"));
        });
        subject.verify();
        lock(&live).drain(..).for_each(|block| subject.free(block));
        subject.finish();
    }

    pub(super) fn random_calls_on_streams(&self) {
        self.on_streams(self.subject(|builder| builder.max_size(4 * self.live_bytes())));
    }

    pub(super) fn streams_under_a_maximum(&self) {
        self.on_streams(self.subject(|builder| builder.max_size(self.live_bytes() / 2)));
    }

    pub(super) fn streams_with_device_waits(&self) {
        self.on_streams(
            self.subject(|builder| builder.max_size(4 * self.live_bytes()).device_waits(true)),
        );
    }

    /// Streams lag, are retired and catch up at random. The watch fails the check if memory is
    /// reused or released before the work that is ordered ahead of its free.
    fn on_streams(&self, subject: Subject<S>) {
        let mut random = Rng::with_seed(self.seed);
        let (mut lanes, mut retired) = ([(); 3].map(|()| Lane::new(&mut random)), Vec::new());
        let mut live = Vec::new();
        for step in 0..self.steps {
            let (index, (key, size, align)) =
                (random.usize(..lanes.len()), self.request(&mut random));
            let Lane(stream, handle) = &lanes[index];
            let result = match random.u8(..100) {
                0 => subject.manager.trim(0),
                1 => subject.manager.maintain(),
                2 => {
                    let Lane(stream, handle) =
                        std::mem::replace(&mut lanes[index], Lane::new(&mut random));
                    retired.push(stream);
                    handle.retire()
                }
                3..6 => {
                    retired.drain(..).for_each(|stream| stream.resume());
                    stream.resume();
                    stream.stall();
                    Ok(())
                }
                6..20 => {
                    (0..random.u8(..8)).for_each(|_| stream.step());
                    Ok(())
                }
                choice if !self.should_allocate(&mut random, step, &live) => {
                    let block = live.swap_remove(random.usize(..live.len()));
                    Self::free_somehow(
                        &subject,
                        block,
                        choice,
                        [&lanes[index], &lanes[(index + 1) % lanes.len()]],
                    )
                }
                20..30 => subject.allocate(key, size, align).map(|block| live.push(block)),
                _ => subject.manager.allocate_async(&key, size, align, handle).map(|ptr| {
                    let block = subject.admit(ptr, key, size, align);
                    let is_safe = lock(&subject.watch).usage.is_safe(
                        ptr.addr().get(),
                        block.size,
                        Some(stream),
                    );
                    assert!(is_safe, "a stream got memory that another is still using");
                    live.push(block);
                }),
            };
            assert!(
                result.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::LimitExceeded),
                "{result:?}"
            );
            if step.is_multiple_of(64) {
                subject.verify();
            }
        }
        live.into_iter().for_each(|block| subject.free(block));
        retired.iter().chain(lanes.iter().map(|lane| &lane.0)).for_each(SimulatedStream::resume);
        subject.finish();
    }

    /// Frees a block plainly, as after a failed enqueue; or after work on one stream, or on two.
    fn free_somehow(
        subject: &Subject<S>,
        block: Live,
        choice: u8,
        lanes: [&Lane; 2],
    ) -> Result<(), Error> {
        let ptr = subject.dismiss(block);
        let work_on = |lane: &Lane| {
            let work = lane.0.submit();
            lock(&subject.watch).usage.add_work(ptr.addr().get(), block.size, &work);
            Box::new(work) as Box<dyn Fence>
        };
        // SAFETY: the block is ours, and each free is ordered after the work that was just queued.
        unsafe {
            match choice % 8 {
                0 => subject.manager.free(ptr),
                1 => subject.manager.free_after(ptr, lanes.map(work_on)),
                _ => {
                    work_on(lanes[0]);
                    subject.manager.free_async(ptr, &lanes[0].1)
                }
            }
        }
    }
}
