//! Logs that users have stored, and the flags and JSON fields that their scripts rely on.

#[allow(dead_code, reason = "shared with the other tests")]
mod common;

use serde_json::json;

#[test]
fn a_version_1_log_gives_the_released_fields() {
    let flags = "--strategy direct --provider simulated --max-size 1G --virtual --streams --json";
    let flags: Vec<_> = flags.split(' ').collect();
    let run = common::replay(include_str!("stored/version-1.csv"), &flags).succeeded().json();
    let expected = json!({
        "strategy": "direct", "events": 40, "peak_live": 13_128_186, "failed_allocations": 1,
        "zero_sizes": 0, "unmatched_frees": 0, "error": null,
    });
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(run[0].get(field), Some(value), "{field}");
    }
    for field in ["peak_reserved", "provider_allocations", "fences_recorded"] {
        assert!(run[0][field].is_u64(), "{field}");
    }
    assert!(run[0]["ns_per_call"].is_f64());
}
