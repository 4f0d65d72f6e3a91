//! `subpool devices`.

use std::io::Write;

use anyhow::Result;
use subpool::providers::numa::{self, Node};
use subpool::providers::{Host, cuda, level_zero};
use subpool::testing::Simulated;
use subpool::usm::UsmSettings;
use subpool::{Error, MemoryType, Provider};

use crate::report::bytes;

pub fn list(out: &mut impl Write) -> Result<()> {
    let settings = UsmSettings::from_env()?;
    let host = format!("anonymous mappings, on the NUMA nodes {:?}", numa::nodes());
    let providers = [
        ("simulated", Ok(vec![describe("addresses only", &Simulated::new())])),
        ("host", Ok(vec![describe(&host, &Host::new())])),
        ("level-zero", level_zero_devices()),
        ("cuda", cuda_devices()),
    ];
    for (name, devices) in providers {
        for line in devices.unwrap_or_else(|error| vec![format!("not available: {error}")]) {
            writeln!(out, "{name:10}  {line}")?;
        }
    }
    Ok(writeln!(out, "\nUSM settings: {settings}")?)
}

fn level_zero_devices() -> Result<Vec<String>, Error> {
    let context = level_zero::Context::open()?;
    let lines = context.devices().iter().enumerate().map(|(index, device)| {
        let name = name(index, device.name(), device.total_memory(), device.nearest_node());
        let provider = context.provider(MemoryType::Device, Some(device.id()))?;
        // SAFETY: no sub-pool is made from it.
        Ok(describe(&name, &unsafe { provider.with_virtual_memory(true) }))
    });
    lines.collect()
}

fn cuda_devices() -> Result<Vec<String>, Error> {
    let lines = (0..cuda::Context::device_count()?).map(|index| {
        let context = cuda::Context::primary(index)?;
        let name =
            name(index, context.device_name(), context.total_memory(), context.nearest_node());
        Ok(describe(&name, &context.provider(MemoryType::Device)))
    });
    lines.collect()
}

fn name(index: usize, model: &str, memory: usize, nearest: Node) -> String {
    let node = nearest.number().map(|node| format!(", nearest to NUMA node {node}"));
    format!("device {index}: {model}, {}{}", bytes(memory), node.unwrap_or_default())
}

fn describe(name: &str, provider: &impl Provider) -> String {
    let capabilities = provider.capabilities();
    let pages = capabilities
        .virtual_memory()
        .map(|pages| format!("virtual memory in pages of {}", bytes(pages.page_size())));
    let streams = if provider.supports_streams() { "streams" } else { "no streams" };
    let free =
        provider.free_memory().map(|free| format!("; {} free", bytes(free))).unwrap_or_default();
    format!(
        "{name}{free}; regions in steps of {}; {}; {streams}",
        bytes(capabilities.granularity()),
        pages.unwrap_or("no virtual memory".into())
    )
}
