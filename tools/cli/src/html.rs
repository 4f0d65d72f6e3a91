//! The page of `--html`. It has no script, and maud escapes all text.

use std::collections::BTreeSet;

use maud::{DOCTYPE, Markup, PreEscaped, html};
use subpool::{Extent, RegionSnapshot};

use crate::advice::{Input, Trial};
use crate::replay::{Picture, Run, Sample};
use crate::report::{self, Advice, COLUMNS, bytes, count};

const WIDTH: f64 = 1000.0;

pub fn page(inputs: &[Input], trials: &[Trial], advice: &Advice) -> String {
    let mut names: Vec<_> = inputs.iter().map(|input| input.name.as_str()).collect();
    names.dedup();
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (names.join(", ")) " - subpool" }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { (names.join(", ")) }
                section.advice {
                    h2 { "Recommendation" }
                    p { (advice.sentences.join(" ").replace('`', "")) }
                    @for (place, text) in &advice.snippets { h3 { (place.replace('`', "")) } pre { (text) } }
                }
                @for (index, input) in inputs.iter().enumerate() {
                    @if names.len() > 1 { h2 { (input.name) } }
                    (section(input, index, trials, advice))
                }
            }
        }
    };
    page.into_string()
}

fn section(input: &Input, log: usize, trials: &[Trial], advice: &Advice) -> Markup {
    let drawn = || {
        trials.iter().filter_map(|trial| {
            Some((&trial.candidate, &trial.runs[log], trial.runs[log].picture.as_ref()?))
        })
    };
    // One scale for all, so that the strategies can be compared by eye.
    let most = drawn().map(|(_, run, _)| run.peak_reserved).max().unwrap_or(0).max(1);
    html! {
        p { (report::summary(&input.log)) @for warning in report::warnings(&input.log) { "; " (warning) } "." }
        .table { table {
            tr { @for column in COLUMNS { th { (column) } } }
            @for index in 0..trials.len() {
                tr.chosen[advice.chosen == Some(index)] {
                    @for cell in report::row(trials, index, log, advice.is_of_search.then_some(advice)) { td { (cell) } }
                }
            }
        } }
        @for (candidate, run, picture) in drawn() {
            h2 { (candidate.strategy.name()) " " small { (candidate.flags().join(" ")) } }
            @if let Some(error) = &run.error { p.failure { (error) } }
            (excess(run, picture))
            div { span.swatch.live {} "live" span.swatch.idle {} "reserved, but not live" }
            h3 { "Bytes over time" }
            (chart(&picture.samples, input.log.calls.max(1), most))
            (map(&picture.regions, most))
        }
    }
}

/// Where the bytes above the live ones were.
fn excess(run: &Run, Picture { stats, live, .. }: &Picture) -> Markup {
    let parts = [
        ("rounding", stats.used.saturating_sub(*live), "blocks are larger than was asked for"),
        ("holes", stats.idle.heaps + stats.idle.backing, "between blocks, and regions with none"),
        ("caches", stats.idle.caches + stats.idle.deferred, "free blocks in slabs"),
        ("pending", stats.pending, "freed on a stream, and not yet seen complete"),
        (
            "at another time",
            run.peak_reserved.saturating_sub(stats.reserved),
            "reserved bytes peaked higher than this",
        ),
    ];
    let total: usize = parts.iter().map(|(_, size, _)| size).sum();
    html! {
        h3 { "At the peak, " (bytes(total)) " above the live bytes went to" }
        .table { table.excess {
            @for (name, size, meaning) in parts {
                tr { td { (name) } td { (bytes(size)) } td { meter value=(size) max=(total.max(1)) {} } td { (meaning) } }
            }
        } }
    }
}

/// Up to six round numbers from zero to `most`: multiples of 1, 2 or 5 times a power of ten, in the largest unit
/// that it reaches, which is a power of `base`. Below three of those, they are halves.
fn ticks(most: usize, base: usize) -> impl Iterator<Item = usize> {
    let unit = base.pow(most.max(1).ilog(base));
    let steps = [1, 2, 5, 10, 20, 50, 100, 200].map(|multiple| unit.saturating_mul(multiple));
    let step = [unit / 2].into_iter().chain(steps).find(|&step| step > 0 && most / step < 6);
    (0..=most).step_by(step.unwrap_or(unit))
}

fn chart(samples: &[Sample], events: usize, most: usize) -> Markup {
    const LEFT: f64 = 80.0;
    const TOP: f64 = 10.0;
    const BOTTOM: f64 = 170.0;
    let x = |event: usize| LEFT + (WIDTH - LEFT) * event as f64 / events as f64;
    let y = |bytes: usize| BOTTOM - (BOTTOM - TOP) * bytes as f64 / most as f64;
    let area = |value: fn(&Sample) -> usize| {
        let steps =
            samples.iter().map(|sample| format!("V{:.1}H{:.1}", y(value(sample)), x(sample.event)));
        format!("M{LEFT} {BOTTOM}{}V{BOTTOM}Z", steps.collect::<String>())
    };
    html! {
        svg viewBox={ "0 0 " (WIDTH) " 192" } role="img" aria-label="Live and reserved bytes over the log's events" {
            @for level in ticks(most, 1024) {
                line.grid x1=(LEFT) x2=(WIDTH) y1=(y(level)) y2=(y(level)) {}
                text x=(LEFT - 6.0) y=(y(level) + 4.0) text-anchor="end" { (bytes(level).replace(".00", "")) }
            }
            path.idle d=(area(|sample| sample.reserved)) {}
            path.live d=(area(|sample| sample.live)) {}
            @for event in ticks(events, 1000) {
                line.grid x1=(x(event)) x2=(x(event)) y1=(BOTTOM) y2=(BOTTOM + 4.0) {}
                text x=(x(event)) y="187" text-anchor=(if event == 0 { "start" } else { "end" }) {
                    (count(event)) @if event == 0 { " events" }
                }
            }
        }
    }
}

/// The reserved memory laid end to end, in rows, as positions in pixels.
#[derive(Default)]
struct Strip {
    live: Vec<(f64, f64)>,
    /// Where regions, and runs of mapped pages, start.
    edges: BTreeSet<usize>,
    end: f64,
}

impl Strip {
    fn add(&mut self, run: Extent, blocks: &[Extent], bytes_per_pixel: f64) {
        let width = run.size as f64 / bytes_per_pixel;
        // Edges closer than this would hide what lies between them.
        if self.edges.last().is_none_or(|&last| self.end - last as f64 >= 3.0) {
            self.edges.insert(self.end.round() as usize);
        }
        let first = blocks.partition_point(|block| block.address < run.address);
        for block in
            blocks[first..].iter().take_while(|block| block.address - run.address < run.size)
        {
            let start = self.end + (block.address - run.address) as f64 / bytes_per_pixel;
            let width = block.size as f64 / bytes_per_pixel;
            match self.live.last_mut() {
                // Blocks within a pixel of each other become one bar, of their total width.
                Some((_, end)) if start - *end < 1.0 => *end += width,
                _ => self.live.push((start, start + width)),
            }
        }
        self.end += width;
    }
}

fn map(regions: &[RegionSnapshot], most: usize) -> Markup {
    const ROWS: f64 = 10.0;
    const PITCH: f64 = 16.0;
    const HEIGHT: f64 = 13.0;
    let (bytes_per_pixel, mut strip) = (most as f64 / (ROWS * WIDTH), Strip::default());
    for region in regions {
        region.backed.iter().for_each(|&run| strip.add(run, &region.blocks, bytes_per_pixel));
    }
    let bars = |&(start, end): &(f64, f64)| {
        let rows = (start / WIDTH) as usize..(end / WIDTH).ceil() as usize;
        let bar = |row: f64| {
            let (left, right) = ((start - row * WIDTH).max(0.0), (end - row * WIDTH).min(WIDTH));
            format!("M{left:.2} {}H{right:.2}v{HEIGHT}H{left:.2}Z", row * PITCH)
        };
        rows.map(|row| bar(row as f64)).collect::<String>()
    };
    let edge = |&at: &usize| {
        format!("M{} {}v{HEIGHT}", at as f64 % WIDTH, (at as f64 / WIDTH).floor() * PITCH)
    };
    let blocks: usize = regions.iter().map(|region| region.blocks.len()).sum();
    html! {
        h3 {
            "At the peak of live bytes: " (count(blocks)) " blocks in " (count(regions.len()))
            @if regions.len() == 1 { " region" } @else { " regions" }
            ", laid end to end in rows of " (bytes(most / ROWS as usize))
        }
        svg viewBox={ "0 0 " (WIDTH) " " ((strip.end / WIDTH).ceil().max(1.0) * PITCH) } role="img" aria-label="A map of the regions" {
            path.idle d=(bars(&(0.0, strip.end))) {}
            path.live d=(strip.live.iter().map(bars).collect::<String>()) {}
            path.edge d=(strip.edges.iter().map(edge).collect::<String>()) {}
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn ticks_are_round() {
        let ticks = |most, base| Vec::from_iter(super::ticks(most, base));
        assert_eq!(ticks(87_654, 1000), [0, 20_000, 40_000, 60_000, 80_000]);
        assert_eq!(ticks(1400 << 20, 1024), [0, 512 << 20, 1 << 30]);
        assert_eq!(ticks(15_000 << 20, 1024), [0, 5 << 30, 10 << 30]);
        assert_eq!(ticks(1, 1000), [0, 1]);
    }
}
