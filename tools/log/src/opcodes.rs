//! The part of the pickle protocol that a snapshot needs, and whose cost follows its length.
//!
//! The crate that builds the values trusts its input: it makes a table as long as any index that it
//! is given, and copies tuples, which can double with every two bytes.

use anyhow::{Context, Result, bail, ensure};

pub const CUT: &str = "the pickle is cut short or damaged";
/// How many lists and dictionaries may be in the making at once. A snapshot has fewer than ten.
const MAX_DEPTH: usize = 1000;

/// Checks that a pickle has only plain data, and returns it with its tuples, which nobody reads,
/// emptied.
pub fn plain_data(mut rest: &[u8]) -> Result<Vec<u8>> {
    let (mut plain, mut depth, mut remembered) = (Vec::with_capacity(rest.len()), 0_usize, 0);
    while !rest.is_empty() {
        let (start, opcode) = (rest, take(&mut rest, 1)?[0]);
        let argument = argument(opcode, &mut rest)?;
        match opcode {
            b'(' => depth += 1,
            b'e' | b'u' | b't' => depth = depth.saturating_sub(1),
            b'q' | b'r' | 0x94 => {
                ensure!(number(argument) <= remembered, "{CUT}: it numbers a value out of turn");
                remembered += 1;
            }
            _ => {}
        }
        ensure!(depth <= MAX_DEPTH, "the pickle is nested more than {MAX_DEPTH} deep");
        plain.extend_from_slice(match opcode {
            // `0` drops a value, `1` those since the mark, and `)` is an empty tuple.
            0x85 => b"0)",
            0x86 => b"00)",
            0x87 => b"000)",
            b't' => b"1)",
            _ => &start[..start.len() - rest.len()],
        });
    }
    Ok(plain)
}

/// Takes what belongs to `opcode`. These are the ones that Python writes in protocols 2 to 5 for
/// `None`, numbers, text, bytes, tuples, lists and dictionaries.
fn argument<'a>(opcode: u8, rest: &mut &'a [u8]) -> Result<&'a [u8]> {
    let length = match opcode {
        b'.' | b'(' | b')' | b't' | b']' | b'a' | b'e' | b'}' | b's' | b'u' | b'N' => 0,
        0x85..=0x89 | 0x94 => 0,
        0x80 | b'K' | b'h' | b'q' => 1,
        b'M' => 2,
        b'J' | b'j' | b'r' => 4,
        0x95 | b'G' => 8,
        0x8a | 0x8c | b'C' => number(take(rest, 1)?),
        b'X' | b'B' => number(take(rest, 4)?),
        _ => bail!(
            "the pickle is damaged, or no PyTorch memory snapshot: it has more than plain data (opcode {opcode:#04x})"
        ),
    };
    take(rest, length)
}

fn take<'a>(rest: &mut &'a [u8], length: usize) -> Result<&'a [u8]> {
    rest.split_off(..length).context(CUT)
}

fn number(little_endian: &[u8]) -> usize {
    little_endian.iter().rfold(0, |number, &byte| number << 8 | usize::from(byte))
}
