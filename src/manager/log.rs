//! A manager's calls, as version 2 of the CSV log. `docs/logs.md` has the format.

use std::fmt::{self, Write as _};
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Instant;

use hashbrown::{HashMap, HashSet};

use super::log_file::LogFile;
use crate::backing::Settings;
use crate::error::{Error, ErrorKind, contain};
use crate::order::{Event, Progress, Timeline, Watch};
use crate::pool::{After, Blueprint, Call, Observer, Request, Stats};
use crate::sync::{Mutex, thread};

pub(crate) struct Log {
    state: Mutex<State>,
    watch: Arc<Watch>,
}

struct State {
    writer: LogFile,
    started: Instant,
    /// The size that each live block was asked for with, which its free repeats.
    sizes: HashMap<usize, usize>,
    /// What was last said of each stream or fence that is not known to have caught up.
    behind: HashMap<u64, Progress>,
    keys: u64,
    open_keys: u64,
    /// The last call, if every sub-pool reports it, and the keys that have.
    last: Option<(&'static str, u64)>,
    reporters: HashSet<u64>,
    /// The first failure. Nothing is written after it, so the log has no gaps.
    failure: Option<Error>,
}

/// The cells after the action. Those that do not apply are zero.
#[derive(Default)]
struct Cells {
    address: usize,
    size: usize,
    stream: u64,
    key: u64,
    align: usize,
    detail: String,
}

impl Cells {
    fn with(mut self, name: &str, value: impl fmt::Display) -> Self {
        let gap = if self.detail.is_empty() { "" } else { " " };
        _ = write!(self.detail, "{gap}{name}={value}");
        self
    }

    fn with_any(self, name: &str, value: Option<impl fmt::Display>) -> Self {
        value.into_iter().fold(self, |cells, value| cells.with(name, value))
    }
}

impl Log {
    pub(crate) fn new(writer: Box<dyn Write + Send>, settings: &Settings) -> Self {
        let mut state = State {
            writer: LogFile::new(writer),
            started: Instant::now(),
            sizes: HashMap::new(),
            behind: HashMap::new(),
            keys: 0,
            open_keys: 0,
            last: None,
            reporters: HashSet::new(),
            failure: None,
        };
        state.write(|writer| {
            writeln!(writer, "Thread,Time,Action,Pointer,Size,Stream,Key,Align,Detail")
        });
        let cells = Cells::default()
            .with("version", 2)
            .with_any("max_size", Some(settings.max_size).filter(|&bytes| bytes < usize::MAX))
            .with_any("headroom", Some(settings.headroom).filter(|&bytes| bytes > 0))
            .with_any("cache_limit", settings.cache_limit.as_ref().map(|limit| limit.bytes()))
            .with("release_threshold", settings.release_threshold)
            .with("smallest_region", settings.smallest_region)
            .with("device_waits", u8::from(settings.device_waits))
            .with("may_sleep", u8::from(settings.may_sleep));
        state.row("begin", cells);
        Self { state: Mutex::new(state), watch: Arc::default() }
    }

    pub(super) fn flush(&self) -> Result<(), Error> {
        let mut state = self.state.lock();
        state.write(Write::flush);
        state.failure.clone().map_or(Ok(()), Err)
    }

    /// Notes a call on the manager, with its number of bytes.
    pub(super) fn note(&self, action: &'static str, size: usize) {
        self.add(action, |_| Cells { size, ..Cells::default() });
    }

    /// Notes a new sub-pool, and returns its observer.
    pub(super) fn open(
        self: &Arc<Self>,
        blueprint: &Blueprint,
        settings: &Settings,
    ) -> Arc<dyn Observer> {
        let Blueprint { capabilities, provider, plan, .. } = blueprint;
        let handles = provider.page_handles();
        let cells = Cells::default()
            .with("type", format!("{:?}", capabilities.memory_type()).to_lowercase())
            .with("granularity", capabilities.granularity())
            .with("max_align", capabilities.max_align())
            .with_any("page_size", capabilities.virtual_memory().map(|pages| pages.page_size()))
            .with_any("addresses_per_page", handles.map(|it| 1 + u8::from(it.maps_twice())))
            .with_any("pages_per_handle", handles.map(|it| it.most_pages().min(1 << 30)))
            .with_any("free", (settings.headroom > 0).then(|| provider.free_memory()).flatten())
            .with_any("smallest_class", plan.classes.first().map(|&(block, _)| block))
            .with_any("largest_pooled", blueprint.chosen_largest)
            .with_any("private", plan.keeps_memory.then_some(1));
        let mut key = 0;
        self.add("open", |state| {
            (key, state.keys) = (state.keys, state.keys + 1);
            state.open_keys += 1;
            Cells { key, ..cells }
        });
        Arc::new(KeyLog { log: self.clone(), key })
    }

    /// The timeline's number. From now on its progress is logged.
    fn name(&self, timeline: &Timeline) -> u64 {
        timeline.add_watch(&self.watch);
        timeline.id
    }

    /// Adds a row, after those that say what the streams had been seen to do by then.
    fn add(&self, action: &'static str, cells: impl FnOnce(&mut State) -> Cells) {
        let mut state = self.state.lock();
        self.add_progress(&mut state, false);
        let cells = cells(&mut state);
        state.row(action, cells);
    }

    /// What is late was seen by the call whose row is there already.
    fn add_progress(&self, state: &mut State, is_late: bool) {
        let changes = std::mem::take(&mut *self.watch.lock());
        changes.into_iter().for_each(|(id, progress)| state.note_progress(id, progress, is_late));
    }

    /// Adds the row of a call that each sub-pool reports in turn, unless it is there already.
    fn add_once(&self, action: &'static str, stream: u64, key: u64) {
        let mut state = self.state.lock();
        let is_repeat = state.last == Some((action, stream)) && state.reporters.insert(key);
        self.add_progress(&mut state, is_repeat);
        if !is_repeat {
            state.row(action, Cells { stream, ..Cells::default() });
            state.reporters = HashSet::from_iter([key]);
        }
        state.last = Some((action, stream));
    }
}

impl State {
    fn write(&mut self, write: impl FnOnce(&mut LogFile) -> io::Result<()>) {
        if self.failure.is_none() {
            let failed =
                |error| Error::new(ErrorKind::Io, format!("cannot write the log: {error}"));
            let written = contain(ErrorKind::Io, || write(&mut self.writer).map_err(failed));
            self.failure = written.and_then(|result| result).err();
        }
    }

    fn row(&mut self, action: &str, Cells { address, size, stream, key, align, detail }: Cells) {
        let (thread, elapsed) = (thread::slot(), self.started.elapsed());
        let (seconds, micros) = (elapsed.as_secs(), elapsed.subsec_micros());
        let (hours, minutes, seconds) = (seconds / 3600, seconds / 60 % 60, seconds % 60);
        // In one piece, so that a process that ends without a flush leaves only whole rows.
        let row = format!(
            "{thread},{hours:02}:{minutes:02}:{seconds:02}.{micros:06},{action},{address:#x},{size},{stream:#x},{key},{align},{detail}\n"
        );
        self.last = None;
        self.write(|writer| writer.write_all(row.as_bytes()));
        // The manager may be gone, and a block that is never freed keeps this from being dropped.
        if self.open_keys == 0 {
            self.write(Write::flush);
        }
    }

    /// A stream that keeps up needs no row.
    fn note_progress(&mut self, id: u64, progress: Progress, is_late: bool) {
        let Progress { fenced, completed, is_eager } = progress;
        let is_news = match fenced > completed {
            true => self.behind.insert(id, progress) != Some(progress),
            false => self.behind.remove(&id).is_some() || is_eager,
        };
        if is_news {
            let cells = Cells { stream: id, ..Cells::default() }
                .with("fenced", fenced)
                .with("completed", completed);
            self.row(
                "progress",
                cells
                    .with_any("eager", is_eager.then_some(1))
                    .with_any("late", is_late.then_some(1)),
            );
        }
    }
}

/// The observer of one sub-pool.
struct KeyLog {
    log: Arc<Log>,
    key: u64,
}

impl KeyLog {
    fn free(&self, cells: Cells) {
        self.log.add("free", |state| Cells {
            size: state.sizes.remove(&cells.address).unwrap_or(0),
            key: self.key,
            ..cells
        });
    }
}

impl Observer for KeyLog {
    fn call(&self, call: Call<'_>) {
        let (log, key) = (&self.log, self.key);
        let name = |timeline: Option<&Timeline>| timeline.map_or(0, |timeline| log.name(timeline));
        thread::claim_slot();
        match call {
            Call::Allocate(Request { size, align, stream }, block) => {
                let address = block.map(|block| block.ptr().addr().get());
                let stream = name(stream.map(|stream| &**stream));
                log.add(if address.is_some() { "allocate" } else { "allocate failure" }, |state| {
                    state.sizes.extend(address.map(|address| (address, size)));
                    Cells {
                        address: address.unwrap_or(0),
                        size,
                        stream,
                        key,
                        align,
                        detail: String::new(),
                    }
                });
            }
            Call::Free(address, stream) => {
                self.free(Cells { address, stream: name(stream), ..Cells::default() })
            }
            Call::FreeAfter(address, after) => {
                let add = |cells: Cells, after: &After| match after {
                    // The stream that a fence came from is not known.
                    After::Fence(fence) => {
                        cells.with("fence", format_args!("{:#x}@0x0", log.name(fence)))
                    }
                    After::Stream(stream) => {
                        cells.with("stream", format_args!("{:#x}", log.name(stream)))
                    }
                };
                self.free(after.iter().fold(Cells { address, ..Cells::default() }, add));
            }
            Call::Stream(stream, Event::Synchronized) => {
                log.add_once("synchronize", log.name(stream), key)
            }
            Call::Stream(stream, Event::Retired) => log.add_once("retire", log.name(stream), key),
            Call::Freed => log.add_progress(&mut log.state.lock(), true),
            Call::Growable { action, address, size, stream } => {
                let stream = name(stream);
                log.add(action, |_| Cells { address, size, stream, key, ..Cells::default() })
            }
            Call::Maintain => log.add_once("maintain", 0, key),
            Call::Trim(keep) => log.note("trim", keep),
        }
    }

    fn retired(&self, _: Stats) {
        self.log.add("close", |state| {
            state.open_keys -= 1;
            Cells { key: self.key, ..Cells::default() }
        });
    }
}
