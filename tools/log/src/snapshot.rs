//! A PyTorch memory snapshot: the state at its end, and each device's trace up to that.

use std::collections::{BTreeMap, HashSet};
use std::io::Read;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::builder::Builder;
use super::events::{Event, Log, SnapshotFacts};
use super::pickle::{self, Node};
use super::text::{MAX_BYTES, damaged, too_large};

/// PyTorch aligns every block to 512 bytes.
const ALIGN: u8 = 9;

pub fn read(input: impl Read) -> Result<Vec<Log>> {
    let mut bytes = Vec::new();
    if input.take(MAX_BYTES + 1).read_to_end(&mut bytes).map_err(damaged)? as u64 > MAX_BYTES {
        return Err(too_large().into());
    }
    pickle::read(&bytes, |snapshot| read_devices(&snapshot))
}

fn read_devices(snapshot: &Node<'_>) -> Result<Vec<Log>> {
    let traces = snapshot.items_of("device_traces")?;
    let traces =
        traces.context("the pickle is no PyTorch memory snapshot: it has no `device_traces`")?;
    let mut segments: BTreeMap<u64, Vec<Node<'_>>> = BTreeMap::new();
    for segment in snapshot.items_of("segments")?.unwrap_or_default() {
        segments.entry(segment.number("device").unwrap_or(0)).or_default().push(segment);
    }
    let mut logs = Vec::new();
    for (device, trace) in traces.iter().enumerate() {
        let trace = trace.items()?;
        if trace.iter().any(|entry| entry.text("action") == "alloc") {
            let segments = segments.remove(&(device as u64)).unwrap_or_default();
            logs.push(
                read_device(device, &trace, &segments)
                    .with_context(|| format!("device {device}"))?,
            );
        }
    }
    ensure!(
        !logs.is_empty(),
        "the snapshot's traces have no allocation; call torch.cuda.memory._record_memory_history() before the job"
    );
    Ok(logs)
}

/// A block's address, size and stream.
type Block = (u64, u64, u64);

fn block_of(entry: &Node<'_>) -> Result<Block> {
    Ok((entry.number("addr")?, entry.number("size")?, entry.number("stream")?))
}

fn read_device(device: usize, trace: &[Node<'_>], segments: &[Node<'_>]) -> Result<Log> {
    let mut builder = Builder::default();
    builder.log.snapshot =
        Some(SnapshotFacts { device, pytorch_peak_reserved: peak_reserved(trace, segments)? });
    let older = older_blocks(trace, segments)?;
    let warning =
        format!("blocks from before the trace are allocated at its start ({})", older.len());
    builder.log.warnings.extend((!older.is_empty()).then_some(warning));
    for block in older {
        let event = event_of(block, 0, &mut builder);
        builder.allocate(block.0, event)?;
    }
    for (entry, number) in trace.iter().zip(1..) {
        add(entry, number, &mut builder).with_context(|| format!("trace entry {number}"))?;
    }
    builder.finish()
}

fn event_of((_, size, stream): Block, number: usize, builder: &mut Builder) -> Event {
    Event {
        size: size as usize,
        stream: builder.stream(stream, None),
        align: ALIGN,
        ..Event::at(number)
    }
}

fn add(entry: &Node<'_>, number: usize, builder: &mut Builder) -> Result<()> {
    if let Ok(time) = entry.number("time_us") {
        builder.tick(Duration::from_micros(time), number);
    }
    match &*entry.text("action") {
        "oom" => builder.log.skipped.failed_allocations += 1,
        // A trace may have only one of a free's two entries. The first counts.
        action @ ("alloc" | "free_requested" | "free_completed") => {
            let block = block_of(entry)?;
            let event = event_of(block, number, builder);
            if action == "alloc" {
                builder.allocate(block.0, event)?
            } else {
                builder.free(block.0, event)
            }
        }
        action => ensure!(!action.is_empty(), "it has no action"),
    }
    Ok(())
}

/// The blocks that were live when the trace began: it frees them, or they outlast it.
fn older_blocks(trace: &[Node<'_>], segments: &[Node<'_>]) -> Result<Vec<Block>> {
    let (mut seen, mut older) = (HashSet::new(), Vec::new());
    for (entry, number) in trace.iter().zip(1..) {
        if let action @ ("alloc" | "free_requested" | "free_completed") = &*entry.text("action") {
            let block = block_of(entry).with_context(|| format!("trace entry {number}"))?;
            older.extend((seen.insert(block.0) && action != "alloc").then_some(block));
        }
    }
    for segment in segments {
        let mut address = segment.number("address").context("a segment")?;
        for block in segment.items_of("blocks")?.unwrap_or_default() {
            let size = block.number("size").context("a segment's block")?;
            if block.text("state") == "active_allocated" && seen.insert(address) {
                let requested = block.number("requested_size").unwrap_or(size);
                older.push((address, requested, segment.number("stream").unwrap_or(0)));
            }
            address = address.wrapping_add(size);
        }
    }
    older.sort_unstable();
    Ok(older)
}

/// From what is reserved at the end, backwards.
fn peak_reserved(trace: &[Node<'_>], segments: &[Node<'_>]) -> Result<usize> {
    let sizes = segments.iter().map(|segment| segment.number("total_size").map(i128::from));
    let mut reserved = sizes.sum::<Result<i128>>().context("a segment")?;
    let (mut least, mut most) = (reserved, reserved);
    for entry in trace.iter().rev() {
        match &*entry.text("action") {
            "segment_alloc" | "segment_map" => reserved -= i128::from(entry.number("size")?),
            "segment_free" | "segment_unmap" => reserved += i128::from(entry.number("size")?),
            _ => {}
        }
        (least, most) = (least.min(reserved), most.max(reserved));
    }
    // It falls below zero if the segments have been left out.
    (most - least.min(0)).try_into().context("the segments add up to more than 64 bits can count")
}
