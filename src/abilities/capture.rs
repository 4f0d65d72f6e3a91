//! Keeping a graph's capture safe from the calls that would end it.

use std::sync::Arc;

use crate::error::Error;
use crate::order::Timeline;
use crate::pool::Pool;
use crate::state::Operation;
use crate::sync::model_is_failing;

/// While this lives, nothing calls the stream, and no sub-pool of the manager or on the device frees a
/// region or falls asleep.
pub(crate) struct Capture {
    pool: Arc<Pool>,
    stream: Arc<Timeline>,
}

impl Capture {
    /// Waits for the calls of those kinds that are under way.
    pub(crate) fn begin(pool: &Arc<Pool>, stream: &Arc<Timeline>) -> Result<Self, Error> {
        pool.state.check(Operation::Route)?;
        stream.begin_capture()?;
        pool.backing.groups().iter().for_each(|group| group.begin_capture());
        Ok(Self { pool: pool.clone(), stream: stream.clone() })
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        if model_is_failing() || self.pool.state.is_inherited() {
            return;
        }
        self.pool.budget().note(self.stream.end_capture());
        self.pool.backing.groups().iter().for_each(|group| group.end_capture());
    }
}
