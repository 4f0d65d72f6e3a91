//! Finds the header, and from it the delimiter and the columns.

use std::borrow::Cow;
use std::io::{BufRead, BufReader};

use anyhow::{Result, anyhow, bail, ensure};
use csv::ByteRecord;

use super::fields;
use super::text::Text;

const DELIMITERS: [u8; 4] = *b",;\t|";
/// A title may stand above the header, but the header is within this many lines.
const MAX_PREAMBLE: usize = 100;
const OF_CALLS: [&str; 3] = ["Action", "Pointer", "Size"];
const OF_LIFETIMES: [&str; 3] = ["lower", "upper", "size"];
const RMM: [&str; 6] = ["Thread", "Time", "Action", "Pointer", "Size", "Stream"];

pub struct Header {
    /// How many lines stand before the rows.
    pub lines: usize,
    pub delimiter: u8,
    pub is_of_lifetimes: bool,
    /// The columns of [`OF_CALLS`], or of [`OF_LIFETIMES`].
    pub required: [usize; 3],
    pub stream: Option<usize>,
    names: Vec<String>,
}

/// A cell without the spaces around it, or the quotes that such spaces have kept the reader from taking.
pub fn clean(cell: &[u8]) -> Cow<'_, str> {
    let is_padding = |c: char| c.is_whitespace() || matches!(c, '"' | '\u{feff}');
    match String::from_utf8_lossy(cell) {
        Cow::Borrowed(text) => text.trim_matches(is_padding).into(),
        Cow::Owned(text) => text.trim_matches(is_padding).to_owned().into(),
    }
}

fn split(line: &[u8], delimiter: u8) -> Result<Vec<String>> {
    let mut cells = ByteRecord::new();
    let mut reader =
        csv::ReaderBuilder::new().has_headers(false).delimiter(delimiter).from_reader(line);
    reader.read_byte_record(&mut cells)?;
    Ok(cells.iter().map(|cell| clean(cell).into_owned()).collect())
}

impl Header {
    /// Reads up to the header, or takes RMM's for granted if its rows have none. Also returns what was
    /// read beyond it.
    pub fn find(text: &mut Text<'_>) -> Result<(Self, Vec<u8>)> {
        let (mut lines, mut read) = (BufReader::new(text), Vec::new());
        let mut assumed = None;
        for line in 1..=MAX_PREAMBLE {
            let (start, at_line) = (read.len(), |error| anyhow!("line {line}: {error}"));
            if lines.read_until(b'\n', &mut read).map_err(|error| at_line(anyhow!(error)))? == 0 {
                ensure!(line > 1, "line 1: the file is empty");
                break;
            }
            lines.get_mut().end_row();
            for delimiter in DELIMITERS {
                let cells = split(&read[start..], delimiter).map_err(at_line)?;
                let is_row = cells.len() >= RMM.len()
                    && cells[RMM.len()..].iter().all(String::is_empty)
                    && fields::action(&cells[2]).is_ok();
                if is_row && assumed.is_none() {
                    assumed = Self::of(RMM.map(String::from).into(), delimiter, 0)?;
                }
                if let Some(header) = Self::of(cells, delimiter, line).map_err(at_line)? {
                    return Ok((header, lines.buffer().to_vec()));
                }
            }
        }
        let Some(header) = assumed else {
            bail!(
                "line 1: there is no header with the columns Action, Pointer and Size, or lower, upper and size, here or in the next {MAX_PREAMBLE} lines, and no row of RMM's six columns"
            )
        };
        Ok((header, [&read[..], lines.buffer()].concat()))
    }

    /// The header, if the line names most of the required columns.
    fn of(names: Vec<String>, delimiter: u8, lines: usize) -> Result<Option<Self>> {
        let mut header = Self {
            lines,
            delimiter,
            is_of_lifetimes: false,
            required: [0; 3],
            stream: None,
            names,
        };
        let is_named =
            |names: &[&str; 3]| names.iter().filter_map(|name| header.column(name)).count() >= 2;
        let Some(required) = [OF_CALLS, OF_LIFETIMES].into_iter().find(is_named) else {
            return Ok(None);
        };
        let [first, second, third] = required.map(|name| {
            header.only_column(name)?.ok_or_else(|| anyhow!("the header has no column {name}"))
        });
        header.required = [first?, second?, third?];
        header.is_of_lifetimes = required == OF_LIFETIMES;
        header.stream = header.only_column("Stream")?;
        Ok(Some(header))
    }

    pub fn width(&self) -> usize {
        self.names.len()
    }

    /// The first column of that name.
    pub fn column(&self, name: &str) -> Option<usize> {
        self.names.iter().position(|other| other.eq_ignore_ascii_case(name))
    }

    fn only_column(&self, name: &str) -> Result<Option<usize>> {
        let count = self.names.iter().filter(|other| other.eq_ignore_ascii_case(name)).count();
        ensure!(count <= 1, "the header has more than one column {name}; remove or rename one");
        Ok(self.column(name))
    }

    /// Whether `row` is this header again.
    pub fn is_repeated_by(&self, row: &ByteRecord) -> bool {
        let column = self.required[0];
        row.get(column).is_some_and(|cell| clean(cell).eq_ignore_ascii_case(&self.names[column]))
    }
}
