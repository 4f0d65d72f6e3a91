//! A CSV with a row for each call: RMM's, which is also version 1 of ours.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::builder::Builder;
use super::events::{Event, Log};
use super::fields::{self, Action};
use super::own::Own;
use super::rows::{Row, Rows};

/// What the stream `0x2` means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Stream2 {
    /// One stream, as in subpool's own logs
    One,
    /// Another on each thread: CUDA's per-thread default stream
    PerThread,
}

struct Reader {
    builder: Builder,
    /// Set by the row that begins a log of version 2.
    own: Option<Own>,
    thread: Option<usize>,
    time: Option<usize>,
    stream_2: Option<Stream2>,
    /// Whether `stream_2` is a guess that could well be wrong, and the first two threads that use it.
    is_unsure: bool,
    on_stream_2: BTreeSet<String>,
    /// How the streams have been spelled.
    spellings: BTreeSet<String>,
    rows: usize,
    /// Those whose time cannot be read.
    untimed_rows: usize,
}

/// A row that allocates or frees.
pub struct Call {
    pub action: Action,
    pub pointer: u64,
    /// A free need not repeat it.
    pub size: Option<usize>,
    pub stream: u64,
}

pub fn read(rows: Rows<'_>, stream_2: Option<Stream2>) -> Result<Log> {
    let mut reader = Reader {
        builder: Builder::default(),
        own: None,
        thread: rows.header.column("Thread"),
        time: rows.header.column("Time"),
        stream_2,
        is_unsure: false,
        on_stream_2: BTreeSet::new(),
        spellings: BTreeSet::new(),
        rows: 0,
        untimed_rows: 0,
    };
    rows.each(|row| reader.add(row))?;
    reader.finish()
}

impl Call {
    fn of(row: &Row<'_>) -> Result<Self> {
        row.check_width()?;
        let [action, pointer, size] = row.header.required.map(|column| row.cell(column));
        let action = fields::action(&action)?;
        if action == Action::Failure {
            return Ok(Self { action, pointer: 0, size: None, stream: 0 });
        }
        let pointer = fields::handle("pointer", &pointer)?;
        let stream = row
            .header
            .stream
            .map_or(Ok(0), |column| fields::handle("stream", &row.cell(column)))?;
        let has_size = action == Action::Allocate || !size.is_empty();
        let size = has_size.then(|| fields::size(&size, row.header.delimiter)).transpose()?;
        Ok(Self { action, pointer, size, stream })
    }
}

impl Reader {
    fn add(&mut self, row: &Row<'_>) -> Result<()> {
        let action = row.cell(row.header.required[0]);
        let is_call = fields::action(&action).is_ok();
        let is_own =
            Own::knows(&action) && (self.own.is_some() || action.eq_ignore_ascii_case("begin"));
        if !is_call && !is_own && row.looks_like_comment() {
            return Ok(());
        }
        if row.is_unfinished && self.is_cut(row) {
            self.builder
                .log
                .warnings
                .push(format!("line {}, the last, is cut short, and is not replayed", row.line));
            return Ok(());
        }
        if is_own {
            return Own::add(&mut self.own, row, &mut self.builder);
        }
        if !is_call && is_foreign(row) {
            ensure!(
                !row.spans_lines(),
                "a quote is left open, and has taken in the lines up to here"
            );
            self.builder.log.skipped.foreign_lines += 1;
            return Ok(());
        }
        let call = Call::of(row)?;
        self.rows += 1;
        match &mut self.own {
            Some(own) => own.call(call, row, &mut self.builder),
            None => self.call(call, row),
        }
    }

    /// Whether a row with no line end may lack a part: its last cells, the end of its detail, or that
    /// of a stream which is known.
    fn is_cut(&self, row: &Row<'_>) -> bool {
        if self.own.is_some() {
            return row.all().count() < row.header.width()
                || !row.cell(row.header.width() - 1).is_empty();
        }
        let stream = row.cell(row.header.stream);
        let next_known = self.spellings.range(stream.to_string()..).next();
        let is_part =
            next_known.is_some_and(|known| *known != stream && known.starts_with(&*stream));
        let ends_early =
            row.all().count() < row.header.width() || row.cell(row.header.width() - 1).is_empty();
        match Call::of(row) {
            Ok(_) => is_part && row.header.stream == Some(row.header.width() - 1),
            Err(_) => ends_early || is_part || ["0x", "(", "(n", "(ni", "(nil"].contains(&&*stream),
        }
    }

    fn call(&mut self, Call { action, pointer, size, stream }: Call, row: &Row<'_>) -> Result<()> {
        if self.stream_2.is_none() {
            self.guess_stream_2(row);
        }
        match fields::time(&row.cell(self.time)) {
            Ok(time) => self.builder.tick(time, row.line),
            Err(_) => self.untimed_rows += usize::from(!row.cell(self.time).is_empty()),
        }
        let is_replayed = match action {
            Action::Allocate => pointer != 0 && size != Some(0),
            Action::Free => self.builder.accepts_free(pointer, size),
            Action::Failure => false,
        };
        let mut event = Event { size: size.unwrap_or(0), ..Event::at(row.line) };
        if is_replayed {
            event.stream = self.stream(stream, row);
        }
        match action {
            Action::Allocate => self.builder.allocate(pointer, event)?,
            Action::Free if is_replayed => self.builder.free(pointer, event),
            Action::Free => {}
            Action::Failure => self.builder.log.skipped.failed_allocations += 1,
        }
        Ok(())
    }

    /// Our logs number threads from one, and time from zero. RMM's have the system's, and the time of day.
    fn guess_stream_2(&mut self, first: &Row<'_>) {
        let (thread, time) = (first.cell(self.thread).parse::<u64>(), first.cell(self.time));
        self.is_unsure = thread.as_ref().is_ok_and(|&thread| thread < 1024);
        let starts_at_zero =
            time.chars().take_while(char::is_ascii_digit).all(|digit| digit == '0');
        let is_ours = starts_at_zero && thread.is_ok_and(|thread| thread < 100);
        self.stream_2 = Some(if is_ours { Stream2::One } else { Stream2::PerThread });
    }

    fn stream(&mut self, handle: u64, row: &Row<'_>) -> u32 {
        let (spelling, thread) = (row.cell(row.header.stream), row.cell(self.thread));
        if !self.spellings.contains(&*spelling) {
            self.spellings.insert(spelling.into_owned());
        }
        if handle == 2 && self.on_stream_2.len() < 2 {
            self.on_stream_2.insert(thread.to_string());
        }
        let is_per_thread = handle == 2 && self.stream_2 == Some(Stream2::PerThread);
        self.builder.stream(handle, is_per_thread.then_some(&thread))
    }

    fn finish(mut self) -> Result<Log> {
        let foreign = self.builder.log.skipped.foreign_lines;
        ensure!(
            foreign <= self.rows,
            "this is mostly not an allocation log: {foreign} lines are something else, and {} are calls",
            self.rows
        );
        let warning =
            format!("times that are not like 01:02:03.456 are ignored ({})", self.untimed_rows);
        self.builder.log.warnings.extend((self.untimed_rows > 0).then_some(warning));
        if self.is_unsure && self.on_stream_2.len() > 1 {
            self.builder.log.warnings.push(match self.stream_2 {
                Some(Stream2::One) => "stream 0x2 is taken as one stream, as in subpool's own logs; if it is CUDA's per-thread default stream, add --stream-2 per-thread".into(),
                _ => "stream 0x2 is taken as CUDA's per-thread default stream; if it is one stream, add --stream-2 one".into(),
            });
        }
        self.builder.finish()
    }
}

/// Whether a row that has no known action is no damaged row of the log either.
fn is_foreign(row: &Row<'_>) -> bool {
    let [_, pointer, size] = row.header.required.map(|column| row.cell(column));
    let has_values = row.check_width().is_ok()
        && fields::handle("pointer", &pointer).is_ok()
        && fields::size(&size, row.header.delimiter).is_ok();
    !has_values && !row.all().any(|cell| fields::action(&cell).is_ok())
}
