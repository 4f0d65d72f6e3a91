//! `subpool tune`.

#[allow(dead_code, reason = "shared with the other tests")]
mod common;

use common::*;
use serde_json::Value;

/// Each step leaves a block in a region of twice its size, whose hole is too short for any other.
fn pinning() -> String {
    let step = |n: usize| {
        format!("allocate,1,{0}\nfree,1,\nallocate,{1},{2}\n", 60 << 20, n + 2, 31 << 20)
    };
    format!("Action,Pointer,Size\n{}", (0..40).map(step).collect::<String>())
}

fn tune(logs: &[&str], flags: &[&str]) -> Output {
    let files: Vec<_> = logs.iter().map(|_| tempfile::NamedTempFile::new().unwrap()).collect();
    files.iter().zip(logs).for_each(|(file, log)| std::fs::write(file, log).unwrap());
    Output::of(command().arg("tune").args(files.iter().map(|file| file.path())).args(flags))
}

fn figures(run: &Value) -> [u64; 2] {
    ["peak_reserved", "provider_calls"].map(|field| run[field].as_u64().unwrap())
}

#[test]
fn every_row_can_be_replayed_and_the_choice_beats_the_defaults() {
    let rows = tune(&[&pinning()], &["--json"]).succeeded().json();
    for row in &rows {
        let flags = row["flags"].as_array().unwrap().iter().map(|flag| flag.as_str().unwrap());
        let flags: Vec<_> = flags.chain(["--json"]).collect();
        assert_eq!(figures(&replay(pinning(), &flags).succeeded().json()[0]), figures(row));
    }
    let usual =
        rows.iter().find(|row| row["is_default"] == true && row["strategy"] == "arena").unwrap();
    let chosen: Vec<_> = rows.iter().filter(|row| row["is_chosen"] == true).collect();
    assert!(
        chosen.len() == 1 && figures(chosen[0])[0] < figures(usual)[0] / 10 * 9,
        "{chosen:?} {usual}"
    );
}

#[test]
fn it_says_when_the_defaults_are_as_good() {
    let one_block = "Action,Pointer,Size\nallocate,1,67108864\n";
    let text = tune(&[one_block], &[]).succeeded().stdout;
    assert!(
        text.contains("The defaults are as good") && text.contains("ArenaConfig::default();"),
        "{text}"
    );
}

#[test]
fn a_choice_must_hold_on_every_log() {
    let pair = "allocate,1,209715200\nfree,1,\n";
    let repeating = format!("Action,Pointer,Size\n{}", pair.repeat(1000));
    let calls_on_it = |rows: Vec<Value>| {
        rows.iter().rfind(|row| row["is_chosen"] == true).map(|row| figures(row)[1])
    };
    assert!(
        calls_on_it(tune(&[&pinning(), &repeating], &["--json"]).succeeded().json()).unwrap() < 100
    );
}

#[test]
fn the_first_mapping_of_memory_does_not_count_as_a_cost_that_recurs() {
    // Weights that stay, and one step whose blocks `Bucket` would get from the driver each time.
    let row = |action, n: usize| format!("{action},{n},{}\n", (5 + n % 7) << 20);
    let allocations = (1..400).map(|n| row("allocate", n));
    let rows: String = allocations.chain((300..400).map(|n| row("free", n))).collect();
    let log = format!("Action,Pointer,Size\n{rows}");

    let chosen = tune(&[&log], &["--virtual", "--json"]).succeeded().json();
    let chosen = chosen.iter().find(|row| row["is_chosen"] == true).unwrap();
    assert!(chosen["strategy"] == "arena" && chosen["last_pass_driver_ms"] == 0.0, "{chosen}");
    let page = tempfile::NamedTempFile::new().unwrap();
    replay(log, &["--virtual", "--html", page.path().to_str().unwrap()]).succeeded();
    assert!(std::fs::read_to_string(page).unwrap().contains("Use Arena"));
}

#[test]
fn nothing_fits_under_too_small_a_maximum() {
    let output = tune(&[CLEAN], &["--max-size", "1M"]);
    assert!(output.status == 1 && output.stdout.contains("Nothing that was tried completes"));
}

#[test]
fn a_limits_string_means_the_same_as_its_flags() {
    let run = |flags: &str| {
        let flags: Vec<_> = flags.split(' ').chain(["--strategy=bucket", "--json"]).collect();
        figures(&replay(pinning(), &flags).succeeded().json()[0])
    };
    let flags =
        "--smallest-class=512 --largest-pooled=64M --capacity=16 --slab-size=2M --cache-limit=128M";
    assert_eq!(run(flags), run("--usm=1;128M;device:64M,16,2M"));

    let page = tempfile::NamedTempFile::new().unwrap();
    let html = ["--strategy=bucket", "--html", page.path().to_str().unwrap()];
    replay(CLEAN, &flags.split(' ').chain(html).collect::<Vec<_>>()).succeeded();
    assert!(
        std::fs::read_to_string(page)
            .unwrap()
            .contains("UR_L0_USM_ALLOCATOR='1;128M;device:64M,16,2M'")
    );
}
