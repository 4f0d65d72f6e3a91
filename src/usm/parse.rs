//! Unified Runtime's environment variables, and its limits string.

use std::str::FromStr;

use super::{Trace, UsmKind, UsmSettings};
use crate::contract::capabilities::MemoryType;
use crate::error::{Error, ErrorKind};
use crate::providers::Residency;

/// A setting's names, of which the first that is set wins, and how its value applies.
type Variable = (&'static [&'static str], fn(&mut UsmSettings, &str) -> Result<(), String>);

const VARIABLES: [Variable; 4] = [
    (&["UR_L0_USM_ALLOCATOR", "SYCL_PI_LEVEL_ZERO_USM_ALLOCATOR"], apply_limits),
    (
        &[
            "UR_L0_DISABLE_USM_ALLOCATOR",
            "SYCL_PI_LEVEL_ZERO_DISABLE_USM_ALLOCATOR",
            "SYCL_PI_LEVEL0_DISABLE_USM_ALLOCATOR",
        ],
        apply_disable,
    ),
    (&["UR_L0_USM_ALLOCATOR_TRACE", "SYCL_PI_LEVEL_ZERO_USM_ALLOCATOR_TRACE"], apply_trace),
    (&["UR_L0_USM_RESIDENT", "SYCL_PI_LEVEL_ZERO_USM_RESIDENT"], apply_residency),
];

impl UsmSettings {
    /// The defaults, changed by Unified Runtime's environment variables. This is the only place
    /// where the library reads the environment.
    ///
    /// # Errors
    ///
    /// [`InvalidConfig`](ErrorKind::InvalidConfig), naming the variable, the part and the cause.
    pub fn from_env() -> Result<Self, Error> {
        Self::from_variables(|name| {
            std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
        })
    }

    /// Like [`from_env`](Self::from_env), with the variables from `get`.
    pub fn from_variables(get: impl Fn(&str) -> Option<String>) -> Result<Self, Error> {
        let mut settings = Self::default();
        for (names, apply) in VARIABLES {
            if let Some((name, value)) = names.iter().find_map(|name| Some((name, get(name)?))) {
                apply(&mut settings, value.trim()).map_err(|cause| invalid(cause).context(name))?;
            }
        }
        Ok(settings)
    }
}

/// The defaults, changed by a limits string such as `1;32M;device:1M,4,64K`.
impl FromStr for UsmSettings {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut settings = Self::default();
        apply_limits(&mut settings, text).map_err(invalid)?;
        Ok(settings)
    }
}

fn invalid(cause: String) -> Error {
    Error::new(ErrorKind::InvalidConfig, cause)
}

fn apply_limits(settings: &mut UsmSettings, text: &str) -> Result<(), String> {
    let mut plain_segments = 0;
    for segment in text.split(';').map(str::trim) {
        let is_plain = segment.chars().next().is_none_or(|first| first.is_ascii_digit());
        plain_segments += usize::from(is_plain);
        let applied = match plain_segments {
            _ if segment.is_empty() => Ok(()),
            1 if is_plain => switch(segment).map(|is_on| settings.pooling = is_on),
            2 if is_plain => {
                number("cache limit", segment).map(|bytes| settings.cache_limit = Some(bytes))
            }
            _ => apply_kinds(settings, segment),
        };
        applied.map_err(|cause| {
            let is_misplaced = is_plain && plain_segments <= 2 && segment.contains(',');
            let hint = if is_misplaced {
                " (limits for every type come third, as in `;;1M,4,64K`)"
            } else {
                ""
            };
            format!("in the segment `{segment}`, {cause}{hint}")
        })?;
    }
    Ok(())
}

fn switch(segment: &str) -> Result<bool, String> {
    if !segment.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err("the on/off switch, which comes before the cache limit, is not 0 or 1".into());
    }
    Ok(segment.bytes().any(|byte| byte != b'0'))
}

/// Applies `[type:][largest pooled][,[capacity][,smallest slab]]`.
fn apply_kinds(settings: &mut UsmSettings, segment: &str) -> Result<(), String> {
    let (kinds, fields) = match segment.split_once(':') {
        None => (UsmKind::ALL, segment),
        Some((name, fields)) => {
            let known =
                UsmKind::ALL.iter().find(|kind| kind.name().eq_ignore_ascii_case(name.trim()));
            let unknown =
                || format!("the type `{name}` is not host, device, shared or read_only_shared");
            (std::slice::from_ref(known.ok_or_else(unknown)?), fields)
        }
    };
    let mut fields = fields.split(',').map(str::trim);
    let mut field = |name| {
        fields.next().filter(|text| !text.is_empty()).map(|text| number(name, text)).transpose()
    };
    let (largest_pooled, capacity, slab_size) =
        (field("largest pooled size")?, field("capacity")?, field("smallest slab")?);
    if fields.any(|extra| !extra.is_empty()) {
        return Err("there are more than three fields".into());
    }
    if slab_size.is_some_and(|bytes| bytes > 1 << 30) {
        return Err("the smallest slab is more than 1 GiB".into());
    }
    for &kind in kinds {
        let limits = settings.limits_mut(kind);
        limits.largest_pooled = largest_pooled.unwrap_or(limits.largest_pooled);
        limits.capacity = capacity.unwrap_or(limits.capacity);
        limits.slab_size = slab_size.unwrap_or(limits.slab_size);
    }
    Ok(())
}

fn number(name: &str, text: &str) -> Result<usize, String> {
    let (digits, suffix) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let bits = match suffix.trim().to_ascii_lowercase().as_str() {
        _ if digits.is_empty() => None,
        "" | "b" => Some(0),
        "k" | "kb" | "kib" => Some(10),
        "m" | "mb" | "mib" => Some(20),
        "g" | "gb" | "gib" => Some(30),
        _ => None,
    };
    let bits = bits.ok_or_else(|| {
        format!("the {name} `{text}` is not a whole number, with or without k, m or g")
    })?;
    let value = digits.parse::<usize>().ok().and_then(|value| value.checked_mul(1 << bits));
    value.ok_or_else(|| format!("the {name} `{text}` is too large"))
}

fn apply_disable(settings: &mut UsmSettings, text: &str) -> Result<(), String> {
    settings.pooling &=
        !["y", "yes", "t", "true", "1"].iter().any(|yes| yes.eq_ignore_ascii_case(text));
    Ok(())
}

fn apply_trace(settings: &mut UsmSettings, text: &str) -> Result<(), String> {
    settings.trace = match text.parse::<u64>() {
        _ if text.is_empty() => Trace::Off,
        Ok(0) => Trace::Off,
        Ok(1) => Trace::Totals,
        Ok(2) => Trace::Counts,
        Ok(_) => Trace::Calls,
        Err(_) => return Err(format!("the level `{text}` is not 0, 1, 2 or 3")),
    };
    Ok(())
}

/// Applies hexadecimal digits for host, shared and device memory, of which leading zeros may be left out.
fn apply_residency(settings: &mut UsmSettings, text: &str) -> Result<(), String> {
    if text.is_empty() {
        return Ok(());
    }
    let malformed =
        || format!("`{text}` is not three digits from 0 to 2, for host, shared and device memory");
    let digits = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text);
    if digits.is_empty() || digits.trim_start_matches('0').len() > 3 {
        return Err(malformed());
    }
    let from_the_right = digits.bytes().rev().chain(std::iter::repeat(b'0'));
    for (memory_type, digit) in
        [MemoryType::Device, MemoryType::Shared, MemoryType::Host].into_iter().zip(from_the_right)
    {
        let residency = match digit {
            b'0' => Residency::None,
            b'1' => Residency::Own,
            b'2' => Residency::Peers,
            _ => return Err(malformed()),
        };
        settings.set_residency(memory_type, residency);
    }
    Ok(())
}
