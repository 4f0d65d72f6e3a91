//! The suite's seeded checks of private pools, growable blocks, sleep, exports and the shortage callback.

use std::sync::{Arc, Mutex};

use fastrand::Rng;

use super::subject::{Live, Subject};
use super::suite::Conformance;
use crate::placement::PAGE;
use crate::sync::lock_std as lock;
use crate::{Contents, ErrorKind, Strategy};

fn overlap(a: Live, b: Live) -> bool {
    let [a_start, b_start] = [a, b].map(|block| block.ptr.addr().get());
    a_start < b_start + b.size && b_start < a_start + a.size
}

impl<S: Strategy> Conformance<S> {
    /// A few blocks of key 0, of random sizes.
    fn some_blocks(&self, subject: &Subject<S>, random: &mut Rng) -> Vec<Live> {
        let allocate = |_| {
            let (_, size, align) = self.request(random);
            subject.allocate(0, size, align).expect("the block can be had")
        };
        (0..6).map(allocate).collect()
    }

    /// Runs a script in which no block may touch those that are `held`, nor take their memory.
    fn churn_around(&self, subject: &Subject<S>, held: &[Live]) {
        let live = Mutex::default();
        self.script(subject, self.seed, &live, |_, error| {
            // A key that has a private pool cannot be removed.
            assert!(
                error.as_ref().is_none_or(|error| error.kind() == ErrorKind::Unsupported),
                "{error:?}"
            );
            let newest = lock(&live).last().copied();
            assert!(
                !held.iter().any(|&block| newest.is_some_and(|new| overlap(new, block))),
                "held memory was reused"
            );
        });
        lock(&live).drain(..).for_each(|block| subject.free(block));
        subject.manager.trim(0).expect("trim succeeds");
        held.iter().for_each(|&block| subject.check(block));
        subject.verify();
    }

    pub(super) fn private_pools(&self) {
        let (subject, random) = (self.subject(|builder| builder), &mut Rng::with_seed(self.seed));
        let private = subject.manager.private_pool(&0).expect("a private pool can be made");
        let route = private.route_thread();
        let first = self.some_blocks(&subject, random);
        let checkpoint = private.checkpoint();
        first.iter().for_each(|&block| subject.free(block));
        drop(route);
        self.churn_around(&subject, &first);

        let route = private.route_thread();
        for block in self.some_blocks(&subject, random) {
            subject.dismiss(block);
        }
        // SAFETY: the blocks that go are ours, and have no work.
        let restored = unsafe { private.restore(&checkpoint) }.expect("the layout can be restored");
        assert_eq!(restored.freed.len(), restored.allocated.len());
        drop((route, private));
        let again: Vec<_> =
            first.iter().map(|block| subject.admit(block.ptr, 0, block.size, 1)).collect();
        subject.verify();
        again.into_iter().for_each(|block| subject.free(block));
        subject.finish();
    }

    /// Each range that it commits stands in the model as a block.
    pub(super) fn growable_blocks(&self) {
        const RANGES: usize = 8;
        let (subject, random) = (self.subject(|builder| builder), &mut Rng::with_seed(self.seed));
        let size = (self.live_bytes() / 4 / RANGES).next_multiple_of(PAGE) + PAGE;
        let mut block = match subject.manager.growable(&0, RANGES * size) {
            Err(error) if subject.capabilities.virtual_memory().is_none() => {
                return assert_eq!(error.kind(), ErrorKind::Unsupported);
            }
            block => block.expect("addresses can be reserved"),
        };
        let mut committed = [None; RANGES];
        for step in 1..=4 * RANGES {
            let index = random.usize(..RANGES);
            let range = index * size..(index + 1) * size;
            if let Some(live) = committed[index].take() {
                subject.dismiss(live);
                block.decommit(range, None).expect("a range can be decommitted");
            } else {
                let start = block.as_non_null().map_addr(|base| base.saturating_add(range.start));
                block.commit(range, None).expect("a range can be committed");
                committed[index] = Some(subject.enter(start, size, step as u8));
            }
            if step % (2 * RANGES) == 0 {
                self.churn_around(&subject, &Vec::from_iter(committed.into_iter().flatten()));
            }
        }
        committed.into_iter().flatten().for_each(|live| _ = subject.dismiss(live));
        drop(block);
        subject.finish();
    }

    pub(super) fn sleep_and_wake(&self) {
        let (subject, random) =
            (self.subject(|builder| builder.may_sleep(true)), &mut Rng::with_seed(self.seed));
        let (pool, mut live) =
            (subject.manager.sub_pool(&0).expect("the key has a sub-pool"), Vec::new());
        let can_keep = subject.capabilities.cpu_access() || self.provider.copying().is_some();
        for contents in [Contents::Keep, Contents::Discard, Contents::Keep] {
            live.extend(self.some_blocks(&subject, random));
            random.shuffle(&mut live);
            live.drain(..2).for_each(|block| subject.free(block));
            let freed_asleep = live.pop().map(|block| subject.dismiss(block));
            // SAFETY: no block is touched before the wake.
            let slept = unsafe { pool.sleep(contents) }.map_err(|error| error.kind());
            if subject.capabilities.virtual_memory().is_some()
                && (can_keep || contents == Contents::Discard)
            {
                assert_eq!(
                    (slept, lock(&subject.watch).bytes),
                    (Ok(()), 0),
                    "memory is held in sleep"
                );
                assert_eq!(
                    pool.allocate(8, 8).err().map(|error| error.kind()),
                    Some(ErrorKind::Asleep)
                );
            } else {
                assert_eq!(slept, Err(ErrorKind::Unsupported));
            }
            // SAFETY: the block is ours.
            freed_asleep
                .inspect(|&ptr| unsafe { pool.free(ptr) }.expect("a sleeping block can be freed"));
            subject.verify();
            pool.wake().expect("there is room to wake");
            if contents == Contents::Discard {
                live.iter().for_each(|&block| subject.stamp(block));
            }
            live.iter().for_each(|&block| subject.check(block));
            subject.verify();
        }
        live.into_iter().for_each(|block| subject.free(block));
        drop(pool);
        subject.finish();
    }

    /// The callback frees one block at a time, so no request fails while any is left.
    pub(super) fn shortage_callback(&self) {
        type Spill = Box<dyn FnMut() -> bool + Send>;
        let (spill, max_size) = (Arc::new(Mutex::new(None::<Spill>)), self.live_bytes() / 2);
        let theirs = spill.clone();
        let subject = Arc::new(self.subject(|builder| {
            builder.max_size(max_size).on_shortage(move |_, shortage| {
                assert_eq!(shortage.max_size, Some(max_size));
                lock(&theirs).as_mut().is_some_and(|spill| spill())
            })
        }));
        let (live, random) = (Arc::<Mutex<Vec<Live>>>::default(), &mut Rng::with_seed(self.seed));
        let (owner, victims) = (subject.clone(), live.clone());
        *lock(&spill) =
            Some(Box::new(move || lock(&victims).pop().map(|block| owner.free(block)).is_some()));
        for _ in 0..self.steps / 10 {
            let (key, size, align) = self.request(random);
            let block = subject.allocate(key, size, align).expect("the callback makes room");
            lock(&live).push(block);
        }
        lock(&live).drain(..).for_each(|block| subject.free(block));
        lock(&spill).take();
        Arc::into_inner(subject).expect("the callback has let go").finish();
    }

    /// Importing is left out, as a driver may refuse it in the process that exports.
    #[cfg(target_os = "linux")]
    pub(super) fn exports(&self) {
        let (subject, random) = (self.subject(|builder| builder), &mut Rng::with_seed(self.seed));
        let exporter = crate::sharing::Exporter::new().expect("an exporter can start");
        let blocks = self.some_blocks(&subject, random);
        // SAFETY: the blocks are ours.
        let export =
            |block: &Live| unsafe { exporter.export(subject.manager.registry(), block.ptr) };
        let exports: Result<Vec<_>, _> = blocks.iter().map(export).collect();
        blocks.iter().for_each(|&block| subject.free(block));
        match exports {
            Ok(_held) => self.churn_around(&subject, &blocks),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}"),
        }
        subject.finish();
    }
}
