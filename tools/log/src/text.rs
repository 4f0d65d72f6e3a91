//! A log's bytes as UTF-8 lines that end in line feeds, within limits.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

/// The most text in a log, once it is unpacked.
pub const MAX_BYTES: u64 = 2 << 30;
/// The most text from one row to the next. The reader looks ahead, so this is give or take 8 KiB.
const MAX_ROW: usize = 1 << 20;
/// The first byte of such a file, and of no text.
const GZIP: u8 = 0x1f;

pub fn too_large() -> io::Error {
    io::Error::other("the log is larger than the limit of 2 GiB; split it")
}

/// Refuses a file that is past the limit, in far less time and memory than it would take to read that much.
pub fn check_size(mut file: &File) -> io::Result<()> {
    /// No gzip file unpacks to more than this many times its size.
    const MOST_RATIO: u64 = 1032;

    let (metadata, mut first) = (file.metadata()?, [0]);
    let mut size = metadata.len();
    if metadata.is_file() && (MAX_BYTES / MOST_RATIO..=MAX_BYTES).contains(&size) {
        file.read_exact(&mut first).and_then(|()| file.rewind())?;
        if first == [GZIP] {
            // The size that gzip notes is only that of the last member, modulo 4 GiB. The reader reports any damage.
            let text = MultiGzDecoder::new(BufReader::new(file)).take(MAX_BYTES + 1);
            size = io::copy(&mut BufReader::with_capacity(1 << 18, text), &mut io::sink())
                .unwrap_or(0);
            file.rewind()?;
        }
    }
    if size > MAX_BYTES { Err(too_large()) } else { Ok(()) }
}

pub fn damaged(error: io::Error) -> io::Error {
    io::Error::other(format!("the file is cut short or damaged: {error}"))
}

/// Unpacks gzip, and passes on anything else.
pub fn unpack<'a>(input: impl Read + 'a) -> io::Result<Box<dyn BufRead + 'a>> {
    let mut input = BufReader::new(input);
    let is_gzip = input.fill_buf()?.first() == Some(&GZIP);
    Ok(if is_gzip { Box::new(BufReader::new(MultiGzDecoder::new(input))) } else { Box::new(input) })
}

pub struct Text<'a> {
    inner: Box<dyn Read + 'a>,
    total: u64,
    since_row: usize,
    /// The last byte, as it was in the file.
    last: u8,
    /// Whether the text has ended, and its last line had no line end.
    pub is_unfinished: bool,
}

impl<'a> Text<'a> {
    /// Decodes UTF-8 or UTF-16 by its byte-order mark.
    pub fn new(bytes: impl Read + 'a) -> Self {
        let inner = Box::new(
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes),
        );
        Self { inner, total: 0, since_row: 0, last: b'\n', is_unfinished: false }
    }

    pub fn end_row(&mut self) {
        self.since_row = 0;
    }

    /// Turns each kind of line end in `bytes` into one line feed, and returns the new length.
    fn normalise(&mut self, bytes: &mut [u8]) -> usize {
        let mut len = 0;
        for index in 0..bytes.len() {
            let byte = bytes[index];
            bytes[len] = if byte == b'\r' { b'\n' } else { byte };
            len += usize::from((std::mem::replace(&mut self.last, byte), byte) != (b'\r', b'\n'));
        }
        len
    }
}

impl Read for Text<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !buffer.is_empty() {
            let read = self.inner.read(buffer).map_err(damaged)?;
            if read == 0 {
                buffer[0] = b'\n';
                let is_open = !matches!(std::mem::replace(&mut self.last, b'\n'), b'\n' | b'\r');
                self.is_unfinished |= is_open;
                return Ok(usize::from(is_open));
            }
            self.total += read as u64;
            self.since_row += read;
            if self.total > MAX_BYTES {
                return Err(too_large());
            }
            if self.since_row > MAX_ROW {
                return Err(io::Error::other(
                    "the next row is longer than the limit of 1 MiB; is a quote left open?",
                ));
            }
            if let len @ 1.. = self.normalise(&mut buffer[..read]) {
                return Ok(len);
            }
        }
        Ok(0)
    }
}
