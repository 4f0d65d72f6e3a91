//! A log for each pool, where `SUBPOOL_LOG` asks for them.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use subpool::usm::UsmKind;

/// Its file is made with its first allocation, as adapters make many pools that they never use.
pub(crate) struct Log {
    path: PathBuf,
    /// What has not been written yet: the rows before that.
    held: Vec<u8>,
    file: Option<File>,
}

impl Log {
    pub(crate) fn from_environment(kind: Option<UsmKind>) -> Option<Self> {
        static POOLS: AtomicUsize = AtomicUsize::new(0);

        let mut path = std::env::var_os("SUBPOOL_LOG").filter(|prefix| !prefix.is_empty())?;
        let kind = kind.map_or("other".into(), |kind| kind.to_string());
        path.push(format!("-{}-{kind}-{}.csv", std::process::id(), POOLS.fetch_add(1, Relaxed)));
        Some(Self { path: path.into(), held: Vec::new(), file: None })
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.held.extend(bytes);
        if self.file.is_none() && self.held.windows(9).any(|text| text == b",allocate") {
            self.file = Some(File::create(&self.path)?);
        }
        self.file.as_mut().map_or(Ok(()), |file| file.write_all(&std::mem::take(&mut self.held)))
    }
}

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // The program has no other way to hear of it. A manager writes nothing after a failure.
        let complain = |path: &PathBuf, error: &io::Error| {
            _ = writeln!(io::stderr(), "subpool: cannot write the log {path:?}: {error}")
        };
        self.append(bytes).inspect_err(|error| complain(&self.path, error)).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
