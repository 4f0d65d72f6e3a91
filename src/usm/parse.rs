//! Unified Runtime's environment variables, and its limits string.

use std::str::FromStr;

use super::{Trace, UsmKind, UsmSettings};
use crate::contract::capabilities::MemoryType;
use crate::error::{Error, ErrorKind};
use crate::providers::Residency;

/// A setting's names, of which the first that is set wins.
const LIMITS: &[&str] = &["UR_L0_USM_ALLOCATOR", "SYCL_PI_LEVEL_ZERO_USM_ALLOCATOR"];
const DISABLE: &[&str] = &[
    "UR_L0_DISABLE_USM_ALLOCATOR",
    "SYCL_PI_LEVEL_ZERO_DISABLE_USM_ALLOCATOR",
    "SYCL_PI_LEVEL0_DISABLE_USM_ALLOCATOR",
];
const TRACE: &[&str] = &["UR_L0_USM_ALLOCATOR_TRACE", "SYCL_PI_LEVEL_ZERO_USM_ALLOCATOR_TRACE"];
const RESIDENCY: &[&str] = &["UR_L0_USM_RESIDENT", "SYCL_PI_LEVEL_ZERO_USM_RESIDENT"];
const SELECTS_V2: &[&str] = &["UR_LOADER_USE_LEVEL_ZERO_V2", "SYCL_UR_USE_LEVEL_ZERO_V2"];

type Apply<'a> = &'a dyn Fn(&mut UsmSettings, &str) -> Result<(), String>;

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
        Self::default().with_variables(get)
    }

    /// These settings, changed by whichever of those variables `get` has.
    pub fn with_variables(self, get: impl Fn(&str) -> Option<String>) -> Result<Self, Error> {
        let mut settings = self;
        let is_v2 = SELECTS_V2.iter().find_map(|name| truth(get(name)?.trim()));
        let apply_disable = |settings: &mut Self, text: &str| {
            settings.pooling &= !disables(text, is_v2);
            Ok(())
        };
        let variables: &[(&[&str], Apply<'_>)] = if is_v2 == Some(true) {
            // The second adapter knows fewer names, and either of its switches turns pooling off.
            &[
                (&LIMITS[..1], &apply_limits),
                (&DISABLE[..1], &apply_disable),
                (&DISABLE[1..2], &apply_disable),
                (TRACE, &apply_trace),
            ]
        } else {
            &[
                (LIMITS, &apply_limits),
                (DISABLE, &apply_disable),
                (TRACE, &apply_trace),
                (RESIDENCY, &apply_residency),
            ]
        };
        for (names, apply) in variables {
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

fn truth(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "y" | "yes" | "t" | "true" | "1" => Some(true),
        "n" | "no" | "f" | "false" | "0" => Some(false),
        _ => None,
    }
}

/// The first Level Zero adapter takes any value as a yes, and the second only a yes. Where it is not
/// known which is meant, a plain no is a no.
fn disables(text: &str, is_v2: Option<bool>) -> bool {
    match is_v2 {
        Some(is_v2) => !is_v2 || truth(text) == Some(true),
        None => truth(text) != Some(false),
    }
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

/// Applies an integer as C writes it, whose hexadecimal digits are for host, shared and device memory.
fn apply_residency(settings: &mut UsmSettings, text: &str) -> Result<(), String> {
    if text.is_empty() {
        return Ok(());
    }
    let malformed = || {
        format!(
            "`{text}` is not a number with three hexadecimal digits from 0 to 2, for host, shared and device memory, such as 0x012"
        )
    };
    let (digits, radix) = match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => (digits, 16),
        None => (text, if text.starts_with('0') { 8 } else { 10 }),
    };
    let value = u32::from_str_radix(digits, radix)
        .ok()
        .filter(|value| value >> 12 == 0)
        .ok_or_else(malformed)?;
    for (memory_type, shift) in
        [(MemoryType::Device, 0), (MemoryType::Shared, 4), (MemoryType::Host, 8)]
    {
        let residency = match value >> shift & 0xf {
            0 => Residency::None,
            1 => Residency::Own,
            2 => Residency::Peers,
            _ => return Err(malformed()),
        };
        settings.set_residency(memory_type, residency);
    }
    Ok(())
}
