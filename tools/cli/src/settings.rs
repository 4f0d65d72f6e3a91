//! A strategy with its settings: as flags, as a manager, and as Rust.

use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;
use serde::Serialize;
use subpool::strategies::{
    AnyConfig, AnyStrategy, ArenaConfig, Bucket, BucketConfig, BuddyConfig, DirectConfig,
};
use subpool::usm::{UsmKey, UsmSettings, UsmStrategy};
use subpool::{Builder, DeviceId, Provider, SubPool};
use subpool_log::{KeyFacts, Log};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Strategy {
    Bucket,
    Buddy,
    Arena,
    Direct,
}

impl Strategy {
    pub const ALL: [Self; 4] = [Self::Bucket, Self::Buddy, Self::Arena, Self::Direct];

    pub fn name(self) -> &'static str {
        ["bucket", "buddy", "arena", "direct"][self as usize]
    }
}

/// What is not given is as a log of subpool's own has it, or else the library's default.
#[derive(Args, Clone, Debug, Default)]
pub struct Settings {
    /// The most idle bytes kept
    #[arg(long, value_name = "BYTES", value_parser = bytes, help_heading = "Any strategy")]
    pub cache_limit: Option<usize>,
    /// Automatic release never goes below this
    #[arg(long, value_name = "BYTES", value_parser = bytes, help_heading = "Any strategy")]
    pub release_threshold: Option<usize>,
    /// A larger request goes straight to the provider
    #[arg(long, value_name = "BYTES", value_parser = bytes, help_heading = "Any strategy")]
    pub largest_pooled: Option<usize>,
    /// The least that a sub-pool grows by
    #[arg(long, value_name = "BYTES", value_parser = bytes, help_heading = "Any strategy")]
    pub smallest_region: Option<usize>,
    /// No two blocks share a unit of this many bytes
    #[arg(long, value_name = "BYTES", value_parser = bytes, help_heading = "Any strategy")]
    pub smallest_class: Option<usize>,
    /// Whether a stream may wait for another, so that the pool need not grow
    #[arg(long, value_name = "BOOL", help_heading = "Any strategy")]
    pub device_waits: Option<bool>,
    /// Unified Runtime's settings, in the form of UR_L0_USM_ALLOCATOR; "" for their defaults
    #[arg(long, value_name = "LIMITS", value_parser = usm, help_heading = "Any strategy")]
    pub usm: Option<UsmSettings>,

    /// Size classes between one power of two and the next
    #[arg(long, value_name = "COUNT", help_heading = "Arena")]
    pub classes_per_doubling: Option<usize>,
    /// By what fraction reserved bytes may exceed the peak of used bytes before pages move
    #[arg(long, value_name = "FRACTION", help_heading = "Arena")]
    pub slack: Option<f64>,
    /// Memory that has not been needed for this long goes back, by the log's clock
    #[arg(long, value_name = "SECONDS", value_parser = seconds, help_heading = "Arena")]
    pub decay: Option<Duration>,
    /// Whether freed large blocks are kept whole while use is steady; for buddy too
    #[arg(long, value_name = "BOOL", help_heading = "Arena")]
    pub parking: Option<bool>,
    /// Whether idle pages move
    #[arg(long, value_name = "BOOL", help_heading = "Arena")]
    pub moving_pages: Option<bool>,
    /// Whether to grow in place where the provider has virtual memory
    #[arg(long, value_name = "BOOL", help_heading = "Arena")]
    pub grow_in_place: Option<bool>,

    /// The smallest slab
    #[arg(long, value_name = "BYTES", value_parser = bytes, help_heading = "Bucket")]
    pub slab_size: Option<usize>,
    /// How many idle slabs a large class keeps
    #[arg(long, value_name = "COUNT", help_heading = "Bucket")]
    pub capacity: Option<usize>,

    /// The size that regions double up to
    #[arg(long, value_name = "BYTES", value_parser = bytes, help_heading = "Buddy")]
    pub region_size: Option<usize>,
    /// How many regions with no blocks are kept
    #[arg(long, value_name = "COUNT", help_heading = "Buddy")]
    pub idle_regions: Option<usize>,
}

pub fn bytes(text: &str) -> Result<usize, String> {
    let parsed = parse_size::Config::new().with_binary().parse_size(text);
    parsed.map(|bytes| bytes as usize).map_err(|error| error.to_string())
}

pub fn above_zero(text: &str) -> Result<usize, String> {
    Some(bytes(text)?).filter(|&bytes| bytes > 0).ok_or_else(|| "it must be above zero".into())
}

fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

fn usm(text: &str) -> Result<UsmSettings, subpool::Error> {
    text.parse()
}

/// Calls `method` on `target` if there is a value for it.
fn set<T, V>(target: T, value: Option<V>, method: impl FnMut(T, V) -> T) -> T {
    value.into_iter().fold(target, method)
}

/// A number of bytes with its largest whole unit, as flags and limits strings take it.
pub fn short(bytes: usize) -> String {
    let unit = [(30, "G"), (20, "M"), (10, "K")]
        .into_iter()
        .find(|(bits, _)| bytes > 0 && bytes.trailing_zeros() >= *bits);
    unit.map_or(bytes.to_string(), |(bits, name)| format!("{}{name}", bytes >> bits))
}

/// One setting that is given.
struct Given {
    /// The flag without its dashes, which with underscores is mostly the method too.
    name: &'static str,
    /// `None` for one of the manager's.
    strategy: Option<Strategy>,
    flag: String,
    rust: String,
}

impl Settings {
    fn given(&self, strategy: Strategy) -> Vec<Given> {
        let size = |bytes: Option<usize>| {
            bytes.map(|bytes| {
                (
                    short(bytes),
                    short(bytes)
                        .replace('K', " << 10")
                        .replace('M', " << 20")
                        .replace('G', " << 30"),
                )
            })
        };
        let plain = |text: Option<String>| text.map(|text| (text.clone(), text));
        let (count, truth) = (
            |n: Option<usize>| plain(n.map(|n| n.to_string())),
            |on: Option<bool>| plain(on.map(|on| on.to_string())),
        );
        let decay = self.decay.map(|time| format!("{:?}", time.as_secs_f64()));
        let (arena, bucket, buddy) =
            (Some(Strategy::Arena), Some(Strategy::Bucket), Some(Strategy::Buddy));
        let all = [
            ("cache-limit", None, size(self.cache_limit)),
            ("release-threshold", None, size(self.release_threshold)),
            ("largest-pooled", None, size(self.largest_pooled)),
            ("smallest-region", None, size(self.smallest_region)),
            ("device-waits", None, truth(self.device_waits)),
            (
                "smallest-class",
                Some(strategy),
                size(self.smallest_class).filter(|_| strategy != Strategy::Direct),
            ),
            ("classes-per-doubling", arena, count(self.classes_per_doubling)),
            ("slack", arena, plain(self.slack.map(|slack| format!("{slack:?}")))),
            (
                "decay",
                arena,
                decay.map(|time| {
                    (time.clone(), format!("std::time::Duration::from_secs_f64({time})"))
                }),
            ),
            (
                "parking",
                if strategy == Strategy::Buddy { buddy } else { arena },
                truth(self.parking),
            ),
            ("moving-pages", arena, truth(self.moving_pages)),
            ("grow-in-place", arena, truth(self.grow_in_place)),
            ("slab-size", bucket, size(self.slab_size)),
            ("capacity", bucket, count(self.capacity)),
            ("region-size", buddy, size(self.region_size)),
            ("idle-regions", buddy, count(self.idle_regions)),
        ];
        let given = |(name, strategy, value): (_, _, Option<_>)| {
            value.map(|(flag, rust)| Given { name, strategy, flag, rust })
        };
        all.into_iter().filter_map(given).collect()
    }

    /// Refuses a setting that none of `strategies` has.
    pub fn check(&self, strategies: &[Strategy]) -> Result<()> {
        for Given { name, strategy, .. } in self.given(strategies[0]) {
            if let Some(owner) = strategy.filter(|owner| !strategies.contains(owner)) {
                bail!("--{name} is a setting of {}, not of {}", owner.name(), strategies[0].name());
            }
        }
        Ok(())
    }
}

/// What a replay is of.
#[derive(Clone, Debug)]
pub struct Candidate {
    pub strategy: Strategy,
    pub settings: Settings,
}

impl Candidate {
    fn given(&self) -> impl Iterator<Item = Given> {
        let applies = |given: &Given| given.strategy.is_none_or(|owner| owner == self.strategy);
        self.settings.given(self.strategy).into_iter().filter(applies)
    }

    /// How many settings are given.
    pub fn changes(&self) -> usize {
        self.given().count() + usize::from(self.settings.usm.is_some())
    }

    /// The settings, as `replay` takes them.
    pub fn flags(&self) -> Vec<String> {
        self.given().map(|Given { name, flag, .. }| format!("--{name}={flag}")).collect()
    }

    /// The same with the strategy.
    pub fn replay_flags(&self) -> Vec<String> {
        [vec![format!("--strategy={}", self.strategy.name())], self.flags()].concat()
    }

    pub fn rust(&self, max_size: Option<usize>) -> String {
        let call = |Given { name, rust, .. }| {
            format!(
                ".{}({rust})",
                name.replace("grow-in-place", "virtual-memory").replace('-', "_")
            )
        };
        let (own, managers): (Vec<_>, Vec<_>) =
            self.given().partition(|given| given.strategy.is_some());
        let managers = managers
            .into_iter()
            .map(call)
            .chain(max_size.map(|bytes| format!(".max_size({bytes})")));
        format!(
            "let config = {0:?}Config::default(){1};\nlet mapping = move |key: &Key| Ok(SubPool::with(config.clone(), provider_for(key)?));\nlet manager = PoolManager::<Key, {0:?}, _>::builder(mapping)\n{2}    .build()?;",
            self.strategy,
            own.into_iter().map(call).collect::<String>(),
            managers.map(|call| format!("    {call}\n")).collect::<String>(),
        )
    }

    /// The value of `UR_L0_USM_ALLOCATOR` that says the same for device memory, if there is one.
    pub fn limits_string(&self) -> Option<String> {
        let Settings { largest_pooled, capacity, slab_size, smallest_class, cache_limit, .. } =
            self.settings;
        let expressed = 4 + usize::from(cache_limit.is_some());
        (self.strategy == Strategy::Bucket
            && smallest_class == Some(512)
            && self.changes() == expressed)
            .then_some(())?;
        let limit = cache_limit.map(short).unwrap_or_default();
        Some(format!(
            "1;{limit};device:{},{},{}",
            short(largest_pooled?),
            capacity?,
            short(slab_size?)
        ))
    }

    pub fn set_up<K: subpool::Key, S, P>(
        &self,
        builder: Builder<K, S, P>,
        log: &Log,
    ) -> Builder<K, S, P> {
        let (given, recorded) = (&self.settings, log.manager.clone().unwrap_or_default());
        let usual = given.usm.as_ref().map_or(recorded.cache_limit, |usm| usm.cache_limit);
        let builder = set(builder, given.cache_limit.or(usual), Builder::cache_limit);
        let builder = set(
            builder,
            given.release_threshold.or(recorded.release_threshold),
            Builder::release_threshold,
        );
        let builder = set(
            builder,
            given.smallest_region.or(recorded.smallest_region),
            Builder::smallest_region,
        );
        builder
            .device_waits(given.device_waits.unwrap_or(recorded.device_waits))
            .may_sleep(recorded.may_sleep)
    }

    pub fn sub_pool<P: Provider>(
        &self,
        recorded: &KeyFacts,
        provider: P,
    ) -> SubPool<AnyStrategy, P> {
        let given = &self.settings;
        let key = match recorded.memory_type.as_deref() {
            Some("host") => UsmKey::host(),
            Some("shared") => UsmKey::shared(DeviceId::new(0)),
            _ => UsmKey::on_device(DeviceId::new(0)),
        };
        let limits = given.usm.as_ref().map(|usm| usm.limits(key.kind()));
        let usual = limits
            .map(|limits| limits.smallest_class)
            .or(recorded.smallest_class.filter(|class| class.is_power_of_two() && *class <= 4096));
        let class = given.smallest_class.or(usual).unwrap_or(8);
        let config: AnyConfig = match self.strategy {
            Strategy::Bucket => {
                let config = limits
                    .map_or_else(BucketConfig::default, Bucket::usm_config)
                    .smallest_class(class);
                let config = set(config, given.slab_size, BucketConfig::slab_size);
                set(config, given.capacity, BucketConfig::capacity).into()
            }
            Strategy::Buddy => {
                let config = set(
                    BuddyConfig::default().smallest_class(class),
                    given.region_size,
                    BuddyConfig::region_size,
                );
                let config = set(config, given.parking, BuddyConfig::parking);
                set(config, given.idle_regions, BuddyConfig::idle_regions).into()
            }
            Strategy::Arena => {
                let config = ArenaConfig::default().smallest_class(class);
                let config =
                    set(config, given.classes_per_doubling, ArenaConfig::classes_per_doubling);
                let config = set(config, given.slack, ArenaConfig::slack);
                let config = set(config, given.decay, ArenaConfig::decay);
                let config = set(config, given.parking, ArenaConfig::parking);
                let config = set(config, given.moving_pages, ArenaConfig::moving_pages);
                set(config, given.grow_in_place, ArenaConfig::virtual_memory).into()
            }
            Strategy::Direct => DirectConfig::default().into(),
        };
        let largest = given.largest_pooled.or(recorded.largest_pooled.filter(|_| limits.is_none()));
        let sub_pool = set(SubPool::with(config, provider), largest, SubPool::largest_pooled);
        set(sub_pool, given.usm.as_ref(), |sub_pool, usm| usm.apply(key, sub_pool))
    }
}
