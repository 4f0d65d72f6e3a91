//! The bytes that name an exported block.

use crate::error::{Error, ErrorKind};

const FORMAT: &[u8; 8] = b"subpool2";

/// Both numbers are random, so that a handle that is stale or damaged names nothing.
#[derive(Clone, Copy)]
pub(super) struct Handle {
    pub(super) exporter: u64,
    pub(super) export: u64,
}

impl Handle {
    pub(super) fn to_bytes(self) -> Vec<u8> {
        [*FORMAT, self.exporter.to_le_bytes(), self.export.to_le_bytes()].concat()
    }

    pub(super) fn parse(bytes: &[u8]) -> Result<Self, Error> {
        let message = match bytes.as_chunks() {
            ([format, exporter, export], []) if format == FORMAT => {
                return Ok(Self {
                    exporter: u64::from_le_bytes(*exporter),
                    export: u64::from_le_bytes(*export),
                });
            }
            ([format, ..], _) if format != FORMAT && format.starts_with(b"subpool") => {
                "the handle is from another version of subpool".into()
            }
            ([format, ..], _) if format != FORMAT => {
                "the bytes are no handle of a shared block".into()
            }
            _ => format!("the handle has {} bytes, not 24", bytes.len()),
        };
        Err(Error::new(ErrorKind::InvalidHandle, message))
    }
}
