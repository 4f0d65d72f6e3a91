//! A table of buffers, each live from its `lower` time until just before its `upper`.

use anyhow::{Context, Result, ensure};

use super::builder::Builder;
use super::events::{Event, Log};
use super::fields;
use super::rows::Rows;

pub fn read(rows: Rows<'_>) -> Result<Log> {
    let (mut builder, mut steps, mut timeless) = (Builder::default(), Vec::new(), 0);
    let (stream, alignment) = (builder.stream(0, None), rows.header.column("alignment"));
    rows.each(|row| {
        let number = |name, column| fields::whole(name, &row.cell(column), row.header.delimiter);
        let [lower, upper, size] = row.header.required;
        if row.looks_like_comment() && number("size", size).is_err() {
            return Ok(());
        }
        row.check_width()?;
        let is_sum =
            ["total", "totals", "sum"].iter().any(|word| row.cell(0).eq_ignore_ascii_case(word));
        ensure!(!is_sum, "this may be a row of totals; remove it, or give the buffer another name");
        let (lower, upper) = (number("lower time", lower)?, number("upper time", upper)?);
        ensure!(lower <= upper, "the buffer ends at {upper}, before it begins at {lower}");
        let mut event = Event { size: number("size", size)?, stream, ..Event::at(row.line) };
        if let Some(column) = alignment.filter(|&column| !row.cell(column).is_empty()) {
            event.align = fields::align(number("alignment", column)?)?;
        }
        if lower == upper {
            timeless += 1;
        } else {
            steps.extend([(lower, true, event), (upper, false, event)]);
        }
        Ok(())
    })?;
    // At one time, frees come first. Otherwise the order is the table's.
    steps.sort_unstable_by_key(|&(time, begins, event)| (time, begins, event.line));
    for (_, begins, event) in steps {
        let name = u64::from(event.line);
        if begins {
            builder.allocate(name, event).with_context(|| format!("line {name}"))?;
        } else if builder.accepts_free(name, Some(event.size)) {
            builder.free(name, event);
        }
    }
    let warning = format!("buffers that end when they begin are not replayed ({timeless})");
    builder.log.warnings.extend((timeless > 0).then_some(warning));
    builder.finish()
}
