//! How much memory an arena has needed lately.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// The clock is read after this many frees at the latest.
const FREES_PER_TICK: u32 = 256;

/// Tracks the peak of the bytes in use over a sliding window, and seldom needs the clock for it.
#[derive(Debug)]
pub(super) struct Decay {
    window: Duration,
    in_use: usize,
    /// The peak since the last tick.
    peak: usize,
    frees: u32,
    /// Peaks that no later one has reached, each with the time of its tick.
    history: VecDeque<(Instant, usize)>,
}

impl Decay {
    pub(super) fn new(window: Duration) -> Self {
        Self { window, in_use: 0, peak: 0, frees: 0, history: VecDeque::new() }
    }

    pub(super) fn in_use(&self) -> usize {
        self.in_use
    }

    #[inline]
    pub(super) fn add(&mut self, bytes: usize) {
        self.in_use += bytes;
        self.peak = self.peak.max(self.in_use);
    }

    /// Returns whether it is time for a tick: use has halved, which must be dated, or many frees
    /// have gone by.
    #[inline]
    pub(super) fn subtract(&mut self, bytes: usize) -> bool {
        self.in_use -= bytes;
        self.frees = self.frees.saturating_add(1);
        self.in_use < self.peak / 2 || self.frees >= FREES_PER_TICK || self.window.is_zero()
    }

    /// Dates the peak since the last tick, and returns the peak over the window.
    pub(super) fn tick(&mut self, now: Instant) -> usize {
        let peak = std::mem::replace(&mut self.peak, self.in_use);
        self.frees = 0;
        while self.history.back().is_some_and(|&(_, earlier)| earlier <= peak) {
            self.history.pop_back();
        }
        // A long fall would make a long history; a higher peak can stand in for those just after it.
        let len = self.history.len();
        match self.history.back_mut() {
            Some((time, _)) if len >= 64 => *time = now,
            _ => self.history.push_back((now, peak)),
        }
        while self.history.front().is_some_and(|&(time, _)| now.duration_since(time) >= self.window)
        {
            self.history.pop_front();
        }
        self.history.front().map_or(self.in_use, |&(_, peak)| peak)
    }
}
