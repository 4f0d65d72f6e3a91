//! Where a log's bytes go, through a fork and at exit.

use std::io::{self, BufWriter, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use crate::error::{ErrorKind, contain};
use crate::sync::lock_std as lock;
use crate::sync::process::{Maker, between_forks, on_exit};

type Buffered = Mutex<BufWriter<Box<dyn Write + Send>>>;
type Entry = (Maker, Weak<Buffered>);

/// Programs often end with their managers alive. `None` until the first log is made.
static OPEN: Mutex<Option<Vec<Entry>>> = Mutex::new(None);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// A buffered writer that is flushed at exit, and that a forked child leaves to its parent.
pub(super) struct LogFile {
    writer: Arc<Buffered>,
    maker: Maker,
}

impl LogFile {
    pub(super) fn new(writer: Box<dyn Write + Send>) -> Self {
        let (writer, maker) = (Arc::new(Mutex::new(BufWriter::new(writer))), Maker::this_process());
        let is_first = between_forks(|| {
            let mut open = lock(&OPEN);
            let (is_first, open) = (open.is_none(), open.get_or_insert_default());
            open.retain(|(_, other)| other.strong_count() > 0);
            open.push((maker, Arc::downgrade(&writer)));
            is_first
        });
        if is_first {
            on_exit(flush_all);
        }
        Self { writer, maker }
    }
}

extern "C" fn flush_all() {
    IS_EXITING.store(true, Relaxed);
    let open = between_forks(|| lock(&OPEN).clone()).unwrap_or_default();
    let own = open.iter().filter(|(maker, _)| !maker.is_parent());
    for writer in own.filter_map(|(_, writer)| writer.upgrade()) {
        let _ = contain(ErrorKind::Io, || lock(&writer).flush());
    }
}

impl Write for LogFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if !self.maker.is_parent() {
            lock(&self.writer).write_all(bytes)?;
        }
        // Destructors that run after the exit handler still free blocks.
        if IS_EXITING.load(Relaxed) {
            self.flush()?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.maker.is_parent() { Ok(()) } else { lock(&self.writer).flush() }
    }
}

impl Drop for LogFile {
    fn drop(&mut self) {
        if self.maker.is_parent() {
            // Dropping the writer would write the parent's buffered rows a second time.
            std::mem::forget(self.writer.clone());
        }
    }
}
