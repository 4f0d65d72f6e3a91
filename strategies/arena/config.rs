//! An arena's settings.

use std::time::Duration;

/// The settings of [`Arena`](crate::strategies::Arena).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ArenaConfig {
    pub(super) smallest_class: usize,
    pub(super) classes_per_doubling: usize,
    pub(super) arenas: usize,
    pub(super) decay: Duration,
    pub(super) virtual_memory: bool,
    pub(super) parking: bool,
    pub(super) moving_pages: bool,
    /// In millionths, so that settings can be compared.
    pub(super) slack: Option<u32>,
}

impl Default for ArenaConfig {
    fn default() -> Self {
        Self {
            smallest_class: 8,
            classes_per_doubling: 4,
            arenas: 64,
            decay: Duration::from_secs(10),
            virtual_memory: true,
            parking: true,
            moving_pages: true,
            slack: Some(20_000),
        }
    }
}

impl ArenaConfig {
    /// Every class is a multiple of this power of two, up to 4 KiB, so that blocks share no smaller
    /// unit, such as a GPU's cache line. 8 by default.
    #[must_use]
    pub fn smallest_class(mut self, bytes: usize) -> Self {
        self.smallest_class = bytes;
        self
    }

    /// How many size classes lie between one power of two and the next: 1, 2, 4, 8 or 16. More
    /// waste less in each block, and more in slabs that are partly full. 4 by default.
    #[must_use]
    pub fn classes_per_doubling(mut self, classes: usize) -> Self {
        self.classes_per_doubling = classes;
        self
    }

    /// How many arenas, each with its own lock, threads spread over when they contend. 64 by default.
    #[must_use]
    pub fn arenas(mut self, arenas: usize) -> Self {
        self.arenas = arenas;
        self
    }

    /// Memory that has not been needed for this long goes back, on a slow path or in
    /// [`maintain`](crate::PoolManager::maintain). Ten seconds by default.
    #[must_use]
    pub fn decay(mut self, time: Duration) -> Self {
        self.decay = time;
        self
    }

    /// Whether to grow in place where the provider has virtual memory, in place of taking separate
    /// regions. On by default.
    #[must_use]
    pub fn virtual_memory(mut self, enabled: bool) -> Self {
        self.virtual_memory = enabled;
        self
    }

    /// Whether, while use is steady, a freed block of over 32 KiB is kept whole for a request of
    /// nearly its size. That is several times as fast as a merge and a split, and can reserve a
    /// tenth more. On by default.
    #[must_use]
    pub fn parking(mut self, enabled: bool) -> Self {
        self.parking = enabled;
        self
    }

    /// Whether idle pages move to where a block needs them, where the provider has
    /// [page handles](crate::PageHandles). On by default.
    #[must_use]
    pub fn moving_pages(mut self, enabled: bool) -> Self {
        self.moving_pages = enabled;
        self
    }

    /// By what fraction, from 0 to 1000, the reserved bytes may exceed the peak of the used bytes
    /// before pages move. More slack means fewer driver calls. 0.02 by default.
    #[must_use]
    pub fn slack(mut self, fraction: f64) -> Self {
        self.slack = (0.0..=1000.0).contains(&fraction).then(|| (fraction * 1e6).round() as u32);
        self
    }
}
