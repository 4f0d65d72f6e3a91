//! A log's time, as one that only runs forwards.

use std::time::Duration;

/// A replay's clock moves in steps of this. A spreadsheet rounds times to it, and so changes nothing.
const TICK: Duration = Duration::from_millis(100);
/// Threads write their rows a little out of order. A time that falls back further than this starts
/// another run, or another day.
const DISORDER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Clock {
    /// The first and the latest time of the run that the log is in.
    run: Option<(Duration, Duration)>,
    /// The ticks of the runs before it.
    earlier: u32,
    ticks: u32,
    /// Whether any two rows have had different times.
    has_moved: bool,
}

fn ticks(time: Duration) -> u64 {
    ((time + TICK / 2).as_nanos() / TICK.as_nanos()) as u64
}

impl Clock {
    /// Notes a row's time. Returns the time since the log began, if that has reached another tick.
    pub fn see(&mut self, time: Duration) -> Option<Duration> {
        let (first, latest) = self.run.get_or_insert((time, time));
        self.has_moved |= time != *first;
        if latest.saturating_sub(time) > DISORDER || (time <= *first && *first < *latest) {
            (self.earlier, *first, *latest) = (self.ticks, time, time);
        }
        *latest = time.max(*latest);
        let in_run = u32::try_from(ticks(*latest) - ticks(*first)).unwrap_or(u32::MAX);
        let before = std::mem::replace(&mut self.ticks, self.earlier.saturating_add(in_run));
        (self.ticks > before).then(|| TICK * self.ticks)
    }

    /// How long the log lasts, unless it has no times.
    pub fn duration(&self) -> Option<Duration> {
        self.has_moved.then(|| TICK * self.ticks)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn duration(seconds: &[f64]) -> Option<f64> {
        let mut clock = Clock::default();
        seconds.iter().for_each(|&time| _ = clock.see(Duration::from_secs_f64(time)));
        clock.duration().map(|duration| duration.as_secs_f64())
    }

    #[test]
    fn it_runs_on_through_disorder_midnight_and_repeats() {
        assert_eq!(duration(&[5.0, 5.0]), None);
        assert_eq!(duration(&[5.0, 7.0, 6.5, 8.0]), Some(3.0));
        assert_eq!(duration(&[86_398.0, 86_399.0, 0.0, 2.0]), Some(3.0));
        assert_eq!(duration(&[0.0, 0.5, 0.0, 0.5, 0.0, 0.5]), Some(1.5));
    }
}
