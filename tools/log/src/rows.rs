//! The rows under a header.

use std::borrow::Cow;
use std::io::{Chain, Cursor, Read};

use anyhow::{Context, Result, anyhow, ensure};
use csv::ByteRecord;

use super::header::{Header, clean};
use super::text::Text;

pub struct Rows<'a> {
    pub header: Header,
    reader: csv::Reader<Chain<Cursor<Vec<u8>>, Text<'a>>>,
}

pub struct Row<'a> {
    pub header: &'a Header,
    cells: &'a ByteRecord,
    pub line: usize,
    /// It is the last, and has no line end: it may have been cut.
    pub is_unfinished: bool,
}

impl<'a> Rows<'a> {
    pub fn new(mut text: Text<'a>) -> Result<Self> {
        let (header, rest) = Header::find(&mut text)?;
        let reader = csv::ReaderBuilder::new()
            .has_headers(false)
            .flexible(true)
            .delimiter(header.delimiter)
            .from_reader(Cursor::new(rest).chain(text));
        Ok(Self { header, reader })
    }

    /// Visits each row that is not blank, or the header again.
    pub fn each(mut self, mut visit: impl FnMut(&Row<'_>) -> Result<()>) -> Result<()> {
        let (mut cells, mut next) = (ByteRecord::new(), ByteRecord::new());
        let mut current = self.read(&mut cells, self.header.lines)?;
        while let Some(line) = current {
            // A fault in this row comes before one in the next.
            let following = self.read(&mut next, line);
            let is_unfinished =
                matches!(following, Ok(None)) && self.reader.get_ref().get_ref().1.is_unfinished;
            if !cells.iter().all(|cell| clean(cell).is_empty())
                && !self.header.is_repeated_by(&cells)
            {
                let row = Row { header: &self.header, cells: &cells, line, is_unfinished };
                visit(&row).with_context(|| format!("line {line}"))?;
            }
            current = following?;
            std::mem::swap(&mut cells, &mut next);
        }
        Ok(())
    }

    /// Returns the row's line.
    fn read(&mut self, cells: &mut ByteRecord, previous: usize) -> Result<Option<usize>> {
        let is_row = self
            .reader
            .read_byte_record(cells)
            .map_err(|error| anyhow!("after line {previous}: {error}"))?;
        self.reader.get_mut().get_mut().1.end_row();
        // Every line ends in a line feed, which the reader has just passed.
        Ok(is_row.then(|| self.header.lines + self.reader.position().line() as usize - 1))
    }
}

impl Row<'_> {
    /// Empty if the row or the header has no such column.
    pub fn cell(&self, column: impl Into<Option<usize>>) -> Cow<'_, str> {
        column.into().and_then(|column| self.cells.get(column)).map(clean).unwrap_or_default()
    }

    pub fn all(&self) -> impl Iterator<Item = Cow<'_, str>> {
        self.cells.iter().map(clean)
    }

    pub fn looks_like_comment(&self) -> bool {
        self.cells.as_slice().starts_with(b"#")
    }

    /// Whether a quoted cell runs over a line end.
    pub fn spans_lines(&self) -> bool {
        self.cells.as_slice().contains(&b'\n')
    }

    pub fn check_width(&self) -> Result<()> {
        let (header, fields) = (self.header, self.cells.len());
        let is_whole = header.required.iter().chain(&header.stream).all(|&column| column < fields);
        ensure!(
            is_whole && self.all().skip(header.width()).all(|cell| cell.is_empty()),
            "the row has {fields} fields, but the header has {}",
            header.width()
        );
        Ok(())
    }
}
