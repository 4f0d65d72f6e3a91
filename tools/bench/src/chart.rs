//! The speed-ups as a chart: a panel of bars for each workload.

use crate::contenders::Name;
use crate::measure::spelling;
use crate::peers::Cell;
use crate::workloads::Workload;

const SHOWN: [Name; 7] = [
    Name::ArenaHandle,
    Name::ArenaKey,
    Name::ArenaC,
    Name::Jemalloc,
    Name::Mimalloc,
    Name::System,
    Name::OffsetAllocator,
];
const LABELS: usize = 120;
const PANEL: usize = 150;
const LONGEST_BAR: f64 = 100.0;
const TOP: usize = 60;
const PITCH: usize = 22;

pub fn draw(workloads: &[Workload], names: &[Name], cells: &[Vec<Option<Cell>>]) -> String {
    let rows: Vec<_> = names.iter().enumerate().filter(|(_, name)| SHOWN.contains(name)).collect();
    let panels: Vec<_> =
        workloads.iter().zip(cells).filter(|(workload, _)| !workload.is_lookup()).collect();
    let (width, bottom) = (LABELS + PANEL * panels.len(), TOP + PITCH * rows.len());
    let mut parts = vec![
        format!(r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {}" font-family="sans-serif" font-size="13">"#, bottom + 8),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        r#"<text x="8" y="20" font-weight="bold">Times as fast as UMF's disjoint pool (the dashed line); each panel has its own scale</text>"#.into(),
    ];
    for (row, (_, name)) in rows.iter().enumerate() {
        parts.push(format!(
            r#"<text x="{}" y="{}" text-anchor="end">{}</text>"#,
            LABELS - 8,
            TOP + PITCH * row + 13,
            spelling(*name)
        ));
    }
    for (panel, (workload, cells)) in panels.into_iter().enumerate() {
        let speed_ups: Vec<f64> =
            rows.iter().map(|&(index, _)| cells[index].map_or(0.0, |cell| cell.speed_up)).collect();
        let (left, scale) = (
            (LABELS + PANEL * panel) as f64,
            LONGEST_BAR / speed_ups.iter().copied().fold(1.0, f64::max),
        );
        parts.push(format!(
            r#"<text x="{left}" y="{}" font-weight="bold">{}</text>"#,
            TOP - 12,
            spelling(workload)
        ));
        parts.push(format!(
            r#"<path d="M{:.1} {}V{bottom}" stroke="gray" stroke-dasharray="3"/>"#,
            left + scale,
            TOP - 5
        ));
        for (row, (&(_, name), speed_up)) in rows.iter().zip(speed_ups).enumerate() {
            let (top, length) = (TOP + PITCH * row, speed_up * scale);
            let colour = if SHOWN[..3].contains(name) { "#2166ac" } else { "#b4b4b4" };
            parts.push(format!(
                r#"<rect x="{left}" y="{top}" width="{length:.1}" height="17" fill="{colour}"/>"#
            ));
            parts.push(format!(
                r#"<text x="{:.1}" y="{}">{speed_up:.1}</text>"#,
                left + length.max(scale) + 4.0,
                top + 13
            ));
        }
    }
    parts.join("\n") + "\n</svg>\n"
}
