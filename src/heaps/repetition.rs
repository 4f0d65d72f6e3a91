//! Noticing a job that moves pages for the same requests over and over.
//!
//! Such a job may never fit within the slack, and would pay for its moves for good. It gets some new
//! pages at each such miss, until it fits. A job whose requests vary keeps meeting new misses, and keeps its footprint.

use hashbrown::HashMap;

/// How often one miss must recur, with no new one in between.
const REPEATS: u32 = 32;
/// The same once the job has been seen to repeat: new pages bring out other misses of its pattern.
const LATER_REPEATS: u32 = 2;
/// One in this many of a pattern's missing pages is new. The others still move, or the holes that
/// earlier moves have left would keep their pages for good.
pub(super) const NEW_SHARE: usize = 4;
const MOST_REMEMBERED: usize = 4096;

#[derive(Default)]
pub(super) struct Repetition {
    /// By the size asked for and the bytes in use: the streak in which it was last seen, and how often.
    misses: HashMap<(usize, usize), (u64, u32)>,
    /// Counts the new misses.
    streak: u64,
    /// How many more new misses may be part of a pattern that has repeated.
    credit: usize,
}

impl Repetition {
    /// Notes a miss that would move pages, and returns whether it belongs to a pattern.
    pub(super) fn note(&mut self, size: usize, in_use: usize) -> bool {
        let Some((streak, count)) = self.misses.get_mut(&(size, in_use)) else {
            if self.misses.len() == MOST_REMEMBERED {
                self.misses.clear();
            }
            match self.credit.checked_sub(1) {
                Some(credit) => self.credit = credit,
                None => self.streak += 1,
            }
            self.misses.insert((size, in_use), (self.streak, 0));
            return false;
        };
        *count = if std::mem::replace(streak, self.streak) == self.streak {
            count.saturating_add(1)
        } else {
            1
        };
        let count = *count;
        if count == REPEATS && self.credit == 0 {
            self.credit = self.misses.len();
        }
        count >= if self.credit > 0 { LATER_REPEATS } else { REPEATS }
    }
}
