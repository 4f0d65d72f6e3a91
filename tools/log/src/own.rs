//! Version 2 of our log: what it adds to the rows that allocate and free, and its other rows.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};

use super::builder::Builder;
use super::calls::Call;
use super::events::{After, Event, KeyFacts, ManagerFacts, NO_STREAM, Other};
use super::fields::{self, Action, quoted};
use super::growable;
use super::rows::Row;

/// The rows that have no detail.
const PLAIN: [(&str, Other); 7] = [
    ("synchronize", Other::Synchronize),
    ("retire", Other::Retire),
    ("trim", Other::Trim),
    ("set release threshold", Other::SetReleaseThreshold),
    ("set max size", Other::SetMaxSize),
    ("maintain", Other::Maintain),
    ("reset peaks", Other::ResetPeaks),
];

pub struct Own {
    /// The columns Time, Key, Align and Detail.
    columns: [usize; 4],
    keys: HashMap<u64, u16>,
    vacant_keys: Vec<u16>,
    /// The fences that frees wait for.
    fences: HashSet<u64>,
    /// What has been said of each number that is not known as a stream or a fence yet.
    early: HashMap<u64, Other>,
    streams: HashSet<u64>,
    /// Where the events of the latest call start.
    last_call: Option<usize>,
}

/// The `name=value` pairs of a row.
struct Detail<'a>(Vec<(&'a str, &'a str)>);

impl<'a> Detail<'a> {
    fn of(text: &'a str) -> Result<Self> {
        let pair = |pair: &'a str| {
            pair.split_once('=')
                .with_context(|| format!("the detail {} has no value", quoted(pair)))
        };
        text.split_whitespace().map(pair).collect::<Result<_>>().map(Self)
    }

    fn text(&self, name: &str) -> Option<&'a str> {
        self.0.iter().find(|(other, _)| other.eq_ignore_ascii_case(name)).map(|&(_, value)| value)
    }

    fn number(&self, name: &str) -> Result<Option<usize>> {
        self.text(name).map(|text| fields::whole(name, text, b',')).transpose()
    }

    fn is_set(&self, name: &str) -> Result<bool> {
        Ok(self.number(name)?.is_some_and(|value| value != 0))
    }
}

impl Own {
    /// Whether this is the action of a row that neither allocates nor frees.
    pub fn knows(action: &str) -> bool {
        let names = ["begin", "open", "close", "progress"].into_iter().chain(growable::ACTIONS);
        names.chain(PLAIN.map(|(name, _)| name)).any(|name| name.eq_ignore_ascii_case(action))
    }

    /// Adds such a row. If there is no reader yet, the row is the one that begins a log.
    pub fn add(own: &mut Option<Self>, row: &Row<'_>, builder: &mut Builder) -> Result<()> {
        row.check_width()?;
        let action = row.cell(row.header.required[0]).to_ascii_lowercase();
        match own {
            Some(own) if action != "begin" => own.other(&action, row, builder),
            None if builder.log.calls == 0 => {
                Self::begin(row, builder).map(|begun| *own = Some(begun))
            }
            _ => bail!("another manager's log begins here; replay each on its own"),
        }
    }

    fn begin(row: &Row<'_>, builder: &mut Builder) -> Result<Self> {
        let column = |name| {
            row.header
                .column(name)
                .with_context(|| format!("a log of version 2 needs the column {name}"))
        };
        let columns = [column("Time")?, column("Key")?, column("Align")?, column("Detail")?];
        column("Stream")?;
        let text = row.cell(columns[3]);
        let detail = Detail::of(&text)?;
        let version = detail.number("version")?.context("the log's version is missing")?;
        ensure!(version == 2, "the log is of version {version}, which needs a newer subpool");
        builder.log.manager = Some(ManagerFacts {
            max_size: detail.number("max_size")?,
            headroom: detail.number("headroom")?,
            cache_limit: detail.number("cache_limit")?,
            release_threshold: detail.number("release_threshold")?,
            smallest_region: detail.number("smallest_region")?,
            device_waits: detail.is_set("device_waits")?,
            may_sleep: detail.is_set("may_sleep")?,
        });
        let (keys, fences, early, streams) = Default::default();
        Ok(Self { columns, keys, vacant_keys: Vec::new(), fences, early, streams, last_call: None })
    }

    fn other(&mut self, action: &str, row: &Row<'_>, builder: &mut Builder) -> Result<()> {
        self.tick(row, builder)?;
        let (text, mut event) = (row.cell(self.columns[3]), Event::at(row.line));
        let (detail, stream) =
            (Detail::of(&text)?, fields::handle("stream", &row.cell(row.header.stream))?);
        let other = match action {
            "open" => {
                let next =
                    self.vacant_keys.pop().map_or_else(|| u16::try_from(self.keys.len()), Ok);
                event.key = next.context("more than the limit of 65,536 keys are open at once")?;
                ensure!(
                    self.keys.insert(self.key_number(row)?, event.key).is_none(),
                    "the key is open already"
                );
                Other::Open(Box::new(key_facts(&detail)?))
            }
            "close" => {
                event.key = self.key(row)?;
                self.keys.remove(&self.key_number(row)?);
                self.vacant_keys.push(event.key);
                Other::Close
            }
            "progress" => return self.progress(stream, &detail, event, builder),
            _ => {
                event.size = fields::size(&row.cell(row.header.required[2]), row.header.delimiter)?;
                event.stream = self.stream(stream, row.line, builder);
                if growable::ACTIONS.contains(&action) {
                    let pointer = fields::handle("pointer", &row.cell(row.header.required[1]))?;
                    event.key = if action == "reserve" { self.key(row)? } else { 0 };
                    self.last_call = None;
                    return builder.grow(action, pointer, event);
                }
                PLAIN
                    .into_iter()
                    .find(|(name, _)| *name == action)
                    .context("the action is unknown")?
                    .1
            }
        };
        self.last_call = Some(builder.log.events.len());
        builder.other(other, event);
        Ok(())
    }

    fn progress(
        &mut self,
        id: u64,
        detail: &Detail<'_>,
        event: Event,
        builder: &mut Builder,
    ) -> Result<()> {
        let count = |name| {
            Ok::<_, anyhow::Error>(
                detail.number(name)?.with_context(|| format!("the detail lacks {name}"))? as u64,
            )
        };
        let (fenced, completed) = (count("fenced")?, count("completed")?);
        let progress = Other::Progress { fenced, completed, is_eager: detail.is_set("eager")? };
        if self.streams.contains(&id) {
            let stream = builder.stream(id, None);
            builder.other(progress, Event { stream, ..event });
        } else if completed >= fenced && self.fences.remove(&id) {
            builder.other(Other::Signal(id), event);
        } else {
            self.early.extend((!self.fences.contains(&id)).then_some((id, progress)));
            return Ok(());
        }
        // Some calls are logged before they end, and what they have seen, after.
        if detail.is_set("late")?
            && let Some(start) = &mut self.last_call
        {
            builder.log.events[*start..].rotate_right(1);
            *start += 1;
        }
        Ok(())
    }

    pub fn call(&mut self, call: Call, row: &Row<'_>, builder: &mut Builder) -> Result<()> {
        self.tick(row, builder)?;
        let stream = fields::handle("stream", &row.cell(row.header.stream))?;
        let event = Event { stream: self.stream(stream, row.line, builder), ..Event::at(row.line) };
        if call.action == Action::Free {
            let after = self.after(row, builder)?;
            self.last_call = Some(builder.log.events.len());
            if builder.accepts_free(call.pointer, call.size) {
                if !after.is_empty() {
                    builder.other(Other::After(after), event);
                }
                builder.free(call.pointer, event);
            }
            return Ok(());
        }
        self.last_call = None;
        let [size, align] = [("size", row.header.required[2]), ("alignment", self.columns[2])]
            .map(|(name, column)| fields::whole(name, &row.cell(column), row.header.delimiter));
        let (event, align) = (Event { size: size?, key: self.key(row)?, ..event }, align?);
        if call.action == Action::Allocate {
            return builder.allocate(call.pointer, Event { align: fields::align(align)?, ..event });
        }
        builder.log.skipped.failed_allocations += 1;
        if let Ok(align) = fields::align(align) {
            builder.other(Other::Refused, Event { align, ..event });
        }
        Ok(())
    }

    /// What a free waits for.
    fn after(&mut self, row: &Row<'_>, builder: &mut Builder) -> Result<Vec<After>> {
        let text = row.cell(self.columns[3]);
        let wait = |&(name, value): &(&str, &str)| {
            let (fence, stream) = match value.split_once('@') {
                Some((fence, stream)) => (Some(fields::handle(name, fence)?), stream),
                None => (None, value),
            };
            let stream = self.stream(fields::handle("stream", stream)?, row.line, builder);
            let Some(fence) = fence else {
                ensure!(stream != NO_STREAM, "a free waits for stream 0");
                return Ok(After::Stream(stream));
            };
            self.early.remove(&fence);
            self.fences.insert(fence);
            Ok(After::Fence(fence, stream))
        };
        Detail::of(&text)?.0.iter().map(wait).collect()
    }

    fn stream(&mut self, id: u64, line: usize, builder: &mut Builder) -> u32 {
        if id == 0 {
            return NO_STREAM;
        }
        let stream = builder.stream(id, None);
        if self.streams.insert(id)
            && let Some(progress) = self.early.remove(&id)
        {
            builder.other(progress, Event { stream, ..Event::at(line) });
        }
        stream
    }

    fn key_number(&self, row: &Row<'_>) -> Result<u64> {
        fields::whole("key", &row.cell(self.columns[1]), row.header.delimiter).map(|key| key as u64)
    }

    fn key(&self, row: &Row<'_>) -> Result<u16> {
        let number = self.key_number(row)?;
        self.keys
            .get(&number)
            .copied()
            .with_context(|| format!("no earlier row opens the key {number}"))
    }

    fn tick(&self, row: &Row<'_>, builder: &mut Builder) -> Result<()> {
        fields::time(&row.cell(self.columns[0])).map(|time| builder.tick(time, row.line))
    }
}

fn key_facts(detail: &Detail<'_>) -> Result<KeyFacts> {
    Ok(KeyFacts {
        memory_type: detail.text("type").map(str::to_ascii_lowercase),
        granularity: detail.number("granularity")?,
        max_align: detail.number("max_align")?,
        page_size: detail.number("page_size")?,
        addresses_per_page: detail.number("addresses_per_page")?,
        pages_per_handle: detail.number("pages_per_handle")?,
        free: detail.number("free")?,
        smallest_class: detail.number("smallest_class")?,
        largest_pooled: detail.number("largest_pooled")?,
        is_private: detail.is_set("private")?,
    })
}
