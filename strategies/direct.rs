//! No pooling.

use crate::placement::{Growth, Placement, Plan, Reclaim, Region, RegionId, Span, SpanRequest};
use crate::{Capabilities, Error, Strategy};

/// The settings of [`Direct`]: there are none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DirectConfig {}

/// No pooling: each block is a region of its own, which goes back when the block is freed.
///
/// Lookup, checked frees, limits, counters and stream order all still work.
#[derive(Debug)]
pub struct Direct {
    /// Regions that the manager has not yet let go of.
    idle: Vec<RegionId>,
}

impl Strategy for Direct {
    type Config = DirectConfig;

    fn plan(_: &DirectConfig, _: &Capabilities) -> Result<Plan, Error> {
        Ok(Plan::new().with_largest_pooled(0))
    }

    fn new(_: &DirectConfig, _: &Capabilities) -> Self {
        Self { idle: Vec::new() }
    }

    fn allocate(&mut self, request: SpanRequest) -> Placement {
        Placement::Grow(Growth::new(request.size()))
    }

    fn add_region(&mut self, region: Region, request: SpanRequest) -> Span {
        Span::new(region.id(), 0, request.size())
    }

    fn free(&mut self, span: Span) -> bool {
        self.idle.push(span.region());
        true
    }

    fn reclaim(&mut self, reclaim: &mut Reclaim<'_>) {
        self.idle.retain(|&region| !reclaim.release_region(region));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::strategies::driver::*;

    #[test]
    fn each_span_has_a_region_that_goes_when_it_is_freed() {
        let mut direct = Driver::<Direct>::new(&DirectConfig::default(), true);
        let [first, _] = [4 * KIB, MIB].map(|size| direct.allocate(size));
        assert!(direct.strategy.free(first) && direct.reuse(4 * KIB, true).is_none());
        direct.reclaim(crate::placement::Cause::Routine, 0);
        assert_eq!(direct.books.regions, [0, MIB]);
    }
}
