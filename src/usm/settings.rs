//! Unified Runtime's settings and their defaults.

use std::fmt;

use super::UsmKind;
use crate::contract::capabilities::MemoryType;
use crate::providers::Residency;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// The settings of one kind of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UsmLimits {
    /// No two blocks share a unit of this many bytes.
    pub smallest_class: usize,
    /// A larger request goes straight to the driver.
    pub largest_pooled: usize,
    /// How many idle regions a large class keeps. Only `Bucket` has this.
    pub capacity: usize,
    /// The smallest slab. Only `Bucket` has this.
    pub slab_size: usize,
}

/// How much the pools of a context print on standard error.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Trace {
    /// Nothing.
    #[default]
    Off,
    /// The settings, and each sub-pool's totals when it is retired.
    Totals,
    /// Also how many calls each sub-pool served and made.
    Counts,
    /// Also every call.
    Calls,
}

/// The settings of a [`UsmContext`](super::UsmContext). The defaults are Unified Runtime's.
///
/// A limits string parses into one, and [`from_env`](Self::from_env) reads all of Unified Runtime's
/// variables:
///
/// ```
/// use subpool::usm::{UsmKind, UsmSettings};
///
/// let mut settings: UsmSettings = "1;32M;device:1M,8".parse()?;
/// assert_eq!(settings.cache_limit, Some(32 << 20));
/// assert_eq!(settings.limits(UsmKind::Device).capacity, 8);
/// settings.limits_mut(UsmKind::Shared).largest_pooled = 128 << 10;
/// # Ok::<(), subpool::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UsmSettings {
    /// Whether to pool at all.
    pub pooling: bool,
    /// The most idle bytes, over all the pools of the context.
    pub cache_limit: Option<usize>,
    /// How much to print.
    pub trace: Trace,
    limits: [UsmLimits; 4],
    residency: [Residency; 3],
}

impl Default for UsmSettings {
    fn default() -> Self {
        let limits = |smallest_class, largest_pooled, capacity, slab_size| UsmLimits {
            smallest_class,
            largest_pooled,
            capacity,
            slab_size,
        };
        Self {
            pooling: true,
            cache_limit: None,
            trace: Trace::Off,
            limits: [
                limits(256, 2 * MIB, 4, 64 * KIB),
                limits(512, 4 * MIB, 4, 64 * KIB),
                limits(512, 0, 0, 2 * MIB),
                limits(512, 4 * MIB, 4, 2 * MIB),
            ],
            residency: [MemoryType::Host, MemoryType::Device, MemoryType::Shared]
                .map(Residency::default_for),
        }
    }
}

impl UsmSettings {
    /// The settings of one kind of memory.
    pub fn limits(&self, kind: UsmKind) -> &UsmLimits {
        &self.limits[kind as usize]
    }

    /// The settings of one kind of memory, to change.
    pub fn limits_mut(&mut self, kind: UsmKind) -> &mut UsmLimits {
        &mut self.limits[kind as usize]
    }

    /// Where new memory of this type is made resident.
    pub fn residency(&self, memory_type: MemoryType) -> Residency {
        self.residency[memory_type as usize]
    }

    /// Sets where new memory of this type is made resident.
    pub fn set_residency(&mut self, memory_type: MemoryType, residency: Residency) {
        self.residency[memory_type as usize] = residency;
    }
}

/// Displays as a table.
impl fmt::Display for UsmSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pooling = if self.pooling { "on" } else { "off" };
        let cache_limit = self.cache_limit.map_or("none".into(), with_suffix);
        writeln!(
            f,
            "pooling {pooling}, cache limit {cache_limit}, trace level {}",
            self.trace as u8
        )?;
        write!(f, "{:16}  smallest class  largest pooled  capacity  smallest slab  residency", "")?;
        UsmKind::ALL.iter().try_for_each(|&kind| {
            let UsmLimits { smallest_class, largest_pooled, capacity, slab_size } =
                *self.limits(kind);
            let [class, largest, slab] =
                [smallest_class, largest_pooled, slab_size].map(with_suffix);
            let residency = format!("{:?}", self.residency(kind.memory_type())).to_lowercase();
            write!(
                f,
                "\n{kind:16}  {class:>14}  {largest:>14}  {capacity:>8}  {slab:>13}  {residency}"
            )
        })
    }
}

fn with_suffix(bytes: usize) -> String {
    let exact = [(30, 'G'), (20, 'M'), (10, 'K')]
        .into_iter()
        .find(|&(bits, _)| bytes > 0 && bytes.trailing_zeros() >= bits);
    exact.map_or_else(|| bytes.to_string(), |(bits, suffix)| format!("{}{suffix}", bytes >> bits))
}
