use std::sync::Arc;

use super::owner::{Found, Heaps, Search};
use super::place::Need;
use super::reclaim::Round;
use crate::backing::Backing;
use crate::contract::span::{Effort, SpanRequest};
use crate::map::SpanRef;
use crate::order::Timeline;
use crate::strategies::{Arena, ArenaConfig};
use crate::testing::Simulated;
use crate::{Strategy, StreamHandle};

const MIB: usize = 1 << 20;

/// Heaps with one region, which is full of spans of 1 MiB.
fn full<const N: usize>() -> (Heaps, [SpanRef; N]) {
    let (backing, config) = (Backing::alone(Simulated::new(), usize::MAX), ArenaConfig::default());
    let capabilities = backing.capabilities.clone();
    let plan = Arena::plan(&config, &capabilities).unwrap();
    let new_strategy =
        Arc::new(move || Box::new(<Arena as Strategy>::new(&config, &capabilities)) as _);
    let heaps = Heaps::new(new_strategy, &plan, Backing::nobody(), backing.clone());
    let request = SpanRequest { may_grow: true, ..SpanRequest::new(MIB, 1) };
    let spans = [(); N].map(|()| {
        match heaps.find(Search { request, stream: None, home: 0, may_wait: false }) {
            Ok(Some(Found::Span(span))) => span,
            Ok(Some(Found::Needs(heap, Need::Region(_)))) => {
                let held =
                    backing.get_region(backing.request_for(N * MIB, 1), (1, false), None).unwrap();
                let Ok(Found::Span(span)) = heaps.add_region(heap, held, request) else {
                    panic!("no span")
                };
                span
            }
            _ => panic!("neither a span nor a need"),
        }
    });
    (heaps, spans)
}

fn offset_for(heaps: &Heaps, stream: Option<&Timeline>, effort: Effort) -> Option<usize> {
    let request = SpanRequest { effort, ..SpanRequest::new(MIB, 1) };
    let found = heaps.find(Search { request, stream, home: 0, may_wait: false }).unwrap()?;
    let Found::Span(span) = found else { panic!("it may not grow") };
    assert_eq!(heaps.check_invariants(), Ok(()));
    Some(span.span().offset / MIB)
}

fn free(heaps: &Heaps, record: SpanRef, pending_on: Option<&Arc<Timeline>>) {
    let (mut heap, span) = (heaps.at(0).lock(), record.span());
    assert!(record.first_block().claim_own());
    pending_on
        .inspect(|stream| heap.mark_pending(span.region, span.range(), stream, stream.epoch_now()));
    assert!(heap.free(record).is_none());
}

fn stalled() -> (crate::testing::SimulatedStream, StreamHandle) {
    let stream = crate::testing::SimulatedStream::new();
    stream.stall();
    (stream.clone(), StreamHandle::register(stream))
}

#[test]
fn only_a_thorough_search_gets_past_many_pending_holes() {
    let ((heaps, spans), (_, handle)) = (full::<42>(), stalled());
    free(&heaps, spans[40], None);
    spans[..40].iter().step_by(2).for_each(|&span| free(&heaps, span, Some(&handle.timeline)));
    assert_eq!(offset_for(&heaps, None, Effort::Quick), None);
    assert_eq!(offset_for(&heaps, None, Effort::Thorough), Some(40));
    assert_eq!(offset_for(&heaps, None, Effort::LastTry), None);
    assert!(offset_for(&heaps, Some(&handle.timeline), Effort::Quick).is_some());
}

#[test]
fn a_region_is_named_only_once_its_frees_are_complete() {
    let ((heaps, [first, second]), (stream, handle)) = (full::<2>(), stalled());
    free(&heaps, first, None);
    free(&heaps, second, Some(&handle.timeline));
    let bytes = heaps.bytes();
    assert_eq!((bytes.in_spans, bytes.outside_spans, bytes.pending), (0, 2 * MIB, MIB));

    let named = heaps.at(0).lock().reclaim(Round::down_to(0));
    assert_eq!((named.bytes, named.blockers.len()), (0, 1));
    stream.resume();
    assert!(named.blockers[0].poll());
    assert_eq!(heaps.at(0).lock().reclaim(Round::down_to(0)).bytes, 2 * MIB);
}

#[test]
fn a_search_tries_another_heap_only_if_nobody_is_busy_there() {
    let ((heaps, spans), (stream, handle)) = (full::<4>(), stalled());
    spans[..3].iter().for_each(|&span| free(&heaps, span, None));
    let search =
        Search { request: SpanRequest::new(MIB, 1), stream: None, home: 1, may_wait: false };
    let finds = || heaps.find(search).unwrap().is_some();
    let locked = heaps.at(0).lock();
    assert!(!finds());
    drop(locked);
    assert!(finds());

    free(&heaps, spans[3], Some(&handle.timeline));
    assert!(!finds());
    stream.resume();
    assert!(finds());
}

#[test]
fn a_thread_takes_a_slab_from_a_heap_that_is_nearly_full_only_at_its_last_try() {
    let (heaps, spans) = full::<32>();
    let finds = |effort| {
        let request = SpanRequest { block_size: Some(64), effort, ..SpanRequest::new(4096, 4096) };
        heaps.find(Search { request, stream: None, home: 1, may_wait: false }).unwrap().is_some()
    };
    spans[..3].iter().for_each(|&span| free(&heaps, span, None));
    assert_eq!([Effort::Quick, Effort::Thorough, Effort::LastTry].map(finds), [false, false, true]);
    spans[3..5].iter().for_each(|&span| free(&heaps, span, None));
    assert!(finds(Effort::Quick));
}
