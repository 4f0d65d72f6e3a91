//! The values in a row.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Allocate,
    Free,
    Failure,
}

/// Quotes a cell for a message: cut short, and with no control characters.
pub fn quoted(text: &str) -> String {
    let shown: String = text.chars().take(40).flat_map(char::escape_debug).collect();
    format!("`{shown}{}`", if text.chars().nth(40).is_some() { "..." } else { "" })
}

pub fn action(text: &str) -> Result<Action> {
    let known = [
        ("allocate", Action::Allocate),
        ("free", Action::Free),
        ("deallocate", Action::Free),
        ("allocate failure", Action::Failure),
    ];
    let found = known.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    found.map(|(_, action)| action).ok_or_else(|| {
        anyhow!("the action {} is not allocate, free or allocate failure", quoted(text))
    })
}

/// A pointer or a stream. Only its identity matters, so bare digits may be taken as decimal.
pub fn handle(name: &str, text: &str) -> Result<u64> {
    let parsed = match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        _ if ["(nil)", "nil", "null", "nullptr"]
            .iter()
            .any(|null| null.eq_ignore_ascii_case(text)) =>
        {
            Some(0)
        }
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => text.parse().or_else(|_| u64::from_str_radix(text, 16)).ok(),
    };
    parsed.ok_or_else(|| {
        anyhow!("the {name} {} is not a 64-bit number, in hexadecimal or decimal", quoted(text))
    })
}

/// An alignment's logarithm.
pub fn align(bytes: usize) -> Result<u8> {
    ensure!(
        bytes.is_power_of_two() && bytes <= 1 << 30,
        "the alignment {bytes} is not a power of two up to 1 GiB"
    );
    Ok(bytes.ilog2() as u8)
}

/// Hours, minutes and seconds; or only the last two, as a spreadsheet saves them.
pub fn time(text: &str) -> Result<Duration> {
    let add = |sum: f64, part: &str| Some(60.0 * sum + part.replace(',', ".").parse::<f64>().ok()?);
    let seconds = text.split(':').try_fold(0.0, add).filter(|seconds| (0.0..1e9).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .with_context(|| format!("the time {} is not like 01:02:03.456", quoted(text)))
}

pub fn size(text: &str, delimiter: u8) -> Result<usize> {
    whole("size", text, delimiter)
}

/// A whole number, perhaps as a spreadsheet has written it.
pub fn whole(name: &str, text: &str, delimiter: u8) -> Result<usize> {
    if let Ok(size) = text.parse() {
        return Ok(size);
    }
    let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    let separator = text.chars().find(|c| !c.is_ascii_digit()).unwrap_or(',');
    let parts: Vec<&str> = text.split(separator).collect();
    let is_grouped = (1..=3).contains(&parts[0].len())
        && !parts[0].starts_with('0')
        && parts[1..].iter().all(|part| part.len() == 3);
    let may_be_decimal = separator == '.' || (separator == ',' && delimiter != b',');
    let has_zero_fraction =
        may_be_decimal && parts.len() == 2 && parts[1].bytes().all(|byte| byte == b'0');
    let digits = match parts.iter().all(|part| is_digits(part)) {
        true if parts.len() == 1 => text.to_owned(),
        true if is_grouped && has_zero_fraction => bail!(
            "the {name} {} could be {} or {}; write it with digits only",
            quoted(text),
            parts[0],
            parts.concat()
        ),
        true if has_zero_fraction => parts[0].to_owned(),
        true if is_grouped && (separator.is_whitespace() || ",.'’_".contains(separator)) => {
            parts.concat()
        }
        _ if text.contains(['e', 'E']) && text.replace(',', ".").parse::<f64>().is_ok() => {
            bail!(
                "the {name} {} may have been rounded; save the column as whole numbers",
                quoted(text)
            )
        }
        _ => bail!("the {name} {} is not a whole number from zero up", quoted(text)),
    };
    digits
        .parse()
        .map_err(|_| anyhow!("the {name} {} is more than 64 bits can count", quoted(text)))
}
