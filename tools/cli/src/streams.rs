//! The streams of a replay. Without a driver, they get as far as the log says that they had.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};

use subpool::{Error, Fence, Stream, StreamHandle};

use crate::backend::Backend;

/// How many fences have completed.
type Count = Arc<AtomicU64>;

/// A fence that is complete once a count has reached it.
struct Mark(Count, u64);

// SAFETY: no work runs in a replay, so any answer is true.
unsafe impl Fence for Mark {
    fn is_complete(&self) -> Result<bool, Error> {
        Ok(self.0.load(Relaxed) >= self.1)
    }

    fn wait(&self) -> Result<(), Error> {
        self.0.fetch_max(self.1, Relaxed);
        Ok(())
    }
}

struct Queue {
    driver: Option<Box<dyn Stream>>,
    /// How many fences the log says there are by the end of the call in progress.
    fenced: AtomicU64,
    completed: Count,
    /// How many there were when this pass began.
    origin: AtomicU64,
    /// No fence of it completes unless someone waits for it.
    is_stalled: bool,
    is_eager: bool,
    /// What the next fence is to be, if it stands for one that the program has recorded.
    next: Mutex<Option<Mark>>,
    recorded: Arc<AtomicUsize>,
}

// SAFETY: every call goes unchanged to a stream that keeps the contract, or no work runs.
unsafe impl Stream for Queue {
    fn record(&self) -> Result<Box<dyn Fence>, Error> {
        self.recorded.fetch_add(1, Relaxed);
        if let Some(driver) = &self.driver {
            return driver.record();
        }
        let own = || {
            let step = u64::from(self.is_stalled);
            Mark(self.completed.clone(), self.fenced.fetch_add(step, Relaxed).saturating_add(step))
        };
        Ok(Box::new(
            self.next.lock().unwrap_or_else(PoisonError::into_inner).take().unwrap_or_else(own),
        ))
    }

    fn wait_for(&self, fence: &dyn Fence) -> Result<(), Error> {
        self.driver.as_ref().map_or(Ok(()), |driver| driver.wait_for(fence))
    }

    fn records_from_any_thread(&self) -> bool {
        self.driver.as_ref().map_or(!self.is_eager, |driver| driver.records_from_any_thread())
    }
}

pub struct Streams<'a> {
    backend: &'a Backend<'a>,
    /// Each is registered when it is first named. It has no handle once it is retired.
    all: Vec<Option<(Arc<Queue>, Option<StreamHandle>)>>,
    /// The program's own fences that have not been seen complete.
    fences: HashMap<u64, Count>,
    recorded: Arc<AtomicUsize>,
}

impl<'a> Streams<'a> {
    /// It has none unless the replay is in stream order.
    pub fn new(backend: &'a Backend<'a>, count: usize) -> Self {
        let count = if backend.scene.uses_streams() { count } else { 0 };
        Self {
            backend,
            all: (0..count).map(|_| None).collect(),
            fences: HashMap::new(),
            recorded: Arc::default(),
        }
    }

    pub fn fences_recorded(&self) -> usize {
        self.recorded.load(Relaxed)
    }

    #[inline]
    pub fn open(&mut self, index: u32, is_eager: bool) -> Result<(), Error> {
        if let Some(slot @ None) = self.all.get_mut(index as usize) {
            let queue = Arc::new(Queue {
                driver: self.backend.queue()?,
                fenced: AtomicU64::new(0),
                completed: Count::default(),
                origin: AtomicU64::new(0),
                is_stalled: self.backend.scene.stall,
                is_eager,
                next: Mutex::default(),
                recorded: self.recorded.clone(),
            });
            *slot = Some((queue.clone(), Some(StreamHandle::register(queue))));
        }
        Ok(())
    }

    #[inline]
    pub fn handle(&self, index: u32) -> Option<&StreamHandle> {
        self.all.get(index as usize)?.as_ref()?.1.as_ref()
    }

    fn queue(&self, index: u32) -> Option<&Queue> {
        self.all.get(index as usize)?.as_ref().map(|(queue, _)| &**queue)
    }

    pub fn advance(&self, index: u32, fenced: u64, completed: u64) {
        if let Some(queue) = self.queue(index).filter(|_| !self.backend.scene.stall) {
            let origin = queue.origin.load(Relaxed);
            queue.fenced.store(origin.saturating_add(fenced), Relaxed);
            queue.completed.fetch_max(origin.saturating_add(completed), Relaxed);
        }
    }

    /// Makes ready for another pass, whose counts of fences start at zero again.
    pub fn rewind(&mut self) {
        if !self.backend.scene.stall {
            self.catch_up();
        }
        for slot in &mut self.all {
            slot.take_if(|(_, handle)| handle.is_none());
            slot.iter()
                .for_each(|(queue, _)| queue.origin.store(queue.fenced.load(Relaxed), Relaxed));
        }
    }

    pub fn retire(&mut self, index: u32) -> Result<(), Error> {
        let handle = self.all.get_mut(index as usize).and_then(|slot| slot.as_mut()?.1.take());
        handle.map_or(Ok(()), StreamHandle::retire)
    }

    /// The fence that the program had recorded, on the stream at `index` if that is known.
    pub fn fence(&mut self, number: u64, index: u32) -> Result<Box<dyn Fence>, Error> {
        let mark = Mark(self.meet(number), 1);
        let Some((queue, handle)) = self.queue(index).zip(self.handle(index)) else {
            return Ok(Box::new(mark));
        };
        *queue.next.lock().unwrap_or_else(PoisonError::into_inner) = Some(mark);
        handle.record()
    }

    pub fn signal(&mut self, number: u64) {
        if !self.backend.scene.stall {
            self.meet(number).store(1, Relaxed);
        }
    }

    /// The count of a fence. It is asked for twice, in either order: for its free, and for its signal.
    fn meet(&mut self, number: u64) -> Count {
        self.fences
            .remove(&number)
            .unwrap_or_else(|| self.fences.entry(number).or_default().clone())
    }

    /// Completes every fence so far, and returns whether that is news.
    pub fn catch_up(&mut self) -> bool {
        let mut is_news = !self.fences.is_empty();
        self.fences.drain().for_each(|(_, count)| count.store(1, Relaxed));
        for (queue, _) in self.all.iter().flatten() {
            let fenced = queue.fenced.load(Relaxed);
            is_news |= queue.completed.fetch_max(fenced, Relaxed) < fenced;
        }
        is_news
    }
}
