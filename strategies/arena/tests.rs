use super::{Arena, ArenaConfig};
use crate::Strategy;
use crate::placement::{Cause, Span};
use crate::strategies::driver::*;

/// An arena with virtual memory, and blocks of these many MiB one after the other.
fn arena<const N: usize>(sizes: [usize; N]) -> (Driver<Arena>, [Span; N]) {
    let mut arena = Driver::new(&ArenaConfig::default(), true);
    let spans = sizes.map(|size| arena.allocate(size * MIB));
    (arena, spans)
}

fn place(span: Span) -> (usize, usize) {
    (span.offset() / MIB, span.size() / MIB)
}

#[test]
fn the_smallest_hole_serves_and_neighbours_merge() {
    let (mut arena, [large, _, small, next, _]) = arena([5, 1, 3, 4, 1]);
    [large, small].into_iter().for_each(|span| _ = arena.strategy.free(span));
    let span = arena.reuse(2 * MIB, false).unwrap();
    assert_eq!(place(span), (6, 2));
    [span, next].into_iter().for_each(|span| _ = arena.strategy.free(span));
    assert_eq!(arena.reuse(7 * MIB, false).map(place), Some((6, 7)));
}

#[test]
fn pages_move_from_the_smallest_holes_and_go_back_from_the_largest() {
    for (cause, expected) in
        [(Cause::Move, [(6, 2), (11, 1)].as_slice()), (Cause::Pressure, &[(2, 3)])]
    {
        let (mut arena, [five, _, two, _, three, _]) = arena([5, 1, 2, 1, 3, 1]);
        [five, two, three].into_iter().for_each(|span| _ = arena.strategy.free(span));
        arena.books.regions = vec![13 * MIB];
        arena.reclaim(cause, 3 * MIB);
        assert_eq!(arena.books.pages.iter().copied().map(place).collect::<Vec<_>>(), expected);
    }
}

#[test]
fn a_miss_extends_the_largest_hole_that_has_addresses_after_it() {
    let (mut arena, [walled, _, open, gap, _, last]) = arena([4, 1, 2, 6, 1, 1]);
    arena.strategy.free_unmapped(gap, &[gap.range()]);
    [walled, open, last].into_iter().for_each(|span| _ = arena.strategy.free(span));
    assert_eq!(arena.reuse(5 * MIB, true), None);
    assert_eq!([5, 5].map(|size| place(arena.allocate(size * MIB))), [(5, 5), (14, 5)]);
}

#[test]
fn small_spans_have_addresses_of_their_own_until_the_last_try() {
    let (mut arena, [large]) = arena([4]);
    arena.strategy.free(large);
    assert_eq!(arena.reuse(64 * KIB, false), None);
    assert_eq!(arena.reuse(64 * KIB, true).map(Span::region), Some(large.region()));
    assert_ne!(arena.allocate(64 * KIB).region(), large.region());
}

#[test]
fn whatever_happens_all_offsets_merge_again() {
    let (mut random, (mut arena, [first])) = (fastrand::Rng::with_seed(3), arena([1]));
    let mut live = vec![first];
    for _ in 0..20_000 {
        let index = random.usize(..live.len());
        let size = random.usize(128..1000) * 4 * KIB;
        match random.u8(..4) {
            0 => live[index] = arena.strategy.resize(live[index], size).unwrap_or(live[index]),
            1 if live.len() > 20 => _ = arena.strategy.free(live.swap_remove(index)),
            2 | 3 if live.len() > 40 => {
                let span = live.swap_remove(index);
                let gap = span.offset() / MIB * MIB..span.range().end.next_multiple_of(MIB);
                arena.strategy.free_unmapped(span, std::slice::from_ref(&gap));
            }
            _ if live.len() < 60 => live.push(arena.allocate(size)),
            _ => {}
        }
        live.sort_by_key(|span| span.offset());
        assert!(live.is_sorted_by(|a, b| a.range().end <= b.offset()));
    }
    let everything = 0..1024 * MIB;
    live.into_iter()
        .for_each(|span| arena.strategy.free_unmapped(span, std::slice::from_ref(&everything)));
    assert_eq!((place(arena.allocate(1024 * MIB)), arena.books.regions.len()), ((0, 1024), 1));
}
