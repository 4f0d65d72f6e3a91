//! The command, as a user runs it.

mod common;

use common::*;

/// Each shipped log, with its peak of live bytes and the driver allocations that UMF makes on it.
const LOGS: [(&str, u64, u64); 4] = [
    ("resnet50-train", 6_057_040_912, 3_546),
    ("gpt2-train-varlen", 25_241_792_536, 23_999),
    ("llama-generate", 3_735_017_370, 6_750),
    ("bert-serve-streams", 1_130_235_584, 20_255),
];

fn shipped(name: &str) -> String {
    format!("{}/../../logs/{name}.csv.gz", env!("CARGO_MANIFEST_DIR"))
}

fn arena(name: &str, flags: &[&str]) -> serde_json::Value {
    subpool(&[&["replay", &shipped(name), "--json", "--strategy", "arena"], flags].concat())
        .succeeded()
        .json()
        .remove(0)
}

fn footprint(run: &serde_json::Value) -> f64 {
    run["peak_reserved"].as_f64().unwrap() / run["peak_live"].as_f64().unwrap()
}

fn geometric_mean(ratios: [f64; 4]) -> f64 {
    ratios.iter().product::<f64>().powf(0.25)
}

#[test]
fn every_log_replays_under_every_strategy_to_its_peak() {
    for ((name, peak_live, _), flags) in
        LOGS.into_iter().flat_map(|log| [(log, "--provider=simulated"), (log, "--streams")])
    {
        let runs = subpool(&["replay", &shipped(name), "--json", flags]).succeeded().json();
        assert!(runs.iter().map(|run| &run["strategy"]).eq(["bucket", "buddy", "arena", "direct"]));
        assert!(
            runs.iter().all(|run| run["peak_live"] == peak_live
                && footprint(run) >= 1.0
                && run["ns_per_call"].is_f64()),
            "{name}"
        );
    }
}

#[test]
fn arena_is_lean_in_separate_regions() {
    let footprints = LOGS.map(|(name, _, umf_allocations)| {
        let run = arena(name, &[]);
        assert!(run["provider_allocations"].as_u64().unwrap() <= umf_allocations / 5, "{run}");
        footprint(&run)
    });
    assert!(geometric_mean(footprints) <= 1.30, "{footprints:?}");
}

#[test]
fn arena_is_leaner_with_virtual_memory() {
    let footprints = LOGS.map(|(name, ..)| footprint(&arena(name, &["--virtual", "--streams"])));
    assert!(geometric_mean(footprints) <= 1.02, "{footprints:?}");
}

#[test]
fn case_67_a_long_job_keeps_its_footprint() {
    for (name, ..) in LOGS {
        let [first, last] = ["1", "60"]
            .map(|passes| footprint(&arena(name, &["--virtual", "--streams", "--passes", passes])));
        assert!(first <= 1.03 && last <= 1.05 && last - first <= 0.03, "{name}: {first}, {last}");
    }
}

#[test]
fn pages_that_cannot_move_yet_cost_no_more_than_fixed_ones() {
    for name in ["gpt2-train-varlen", "llama-generate"] {
        let [once, fixed] = ["map-once", "fixed"]
            .map(|pages| footprint(&arena(name, &["--virtual", "--stall", "--pages", pages])));
        assert!(once <= fixed * 1.01, "{name}: {once}, {fixed}");
    }
}

/// Each step frees a block, and asks for a larger one. The rows are `pause` microseconds apart.
fn concatenation(pause: usize) -> String {
    let calls = (0..16_000).flat_map(|step| {
        [format!("allocate,{},{}", step + 65, (step / 64 + 1) << 20), format!("free,{},", step + 1)]
    });
    let row =
        |(call, index): (String, usize)| format!("{:.6},{call}\n", (index * pause) as f64 / 1e6);
    format!("Time,Action,Pointer,Size\n{}", calls.zip(0..).map(row).collect::<String>())
}

#[test]
fn moves_take_their_share_of_the_logs_own_time() {
    let run = |pause| {
        let flags = ["--virtual", "--streams", "--strategy=arena", "--json"];
        replay(concatenation(pause), &flags).succeeded().json()[0]["driver_ms"].as_f64().unwrap()
    };
    let [tight, paced, stated] = [1, 200, 0].map(run);
    assert!(tight < 1300.0 && tight + 100.0 < paced && paced < tight + 300.0, "{tight} {paced}");
    assert!((paced - stated).abs() < 50.0 && run(200) == paced, "{paced} {stated}");
}

#[test]
fn every_log_completes_within_a_twentieth_over_its_live_bytes() {
    for (name, peak_live, _) in LOGS {
        assert!(
            footprint(&arena(
                name,
                &["--virtual", "--streams", "--max-size", &(peak_live / 20 * 21).to_string()]
            )) <= 1.05
        );
    }
}

#[test]
fn one_stalled_stream_completes_within_three_percent_over_its_live_bytes() {
    for (name, peak_live, _) in &LOGS[..3] {
        let run = arena(
            name,
            &["--virtual", "--stall", "--max-size", &(peak_live / 100 * 103).to_string()],
        );
        assert!(footprint(&run) <= 1.03, "{run}");
    }
}

#[test]
fn the_table_has_a_row_for_each_strategy() {
    let output = replay(CLEAN, &["--provider", "host"]).succeeded();
    assert!(
        output.stdout.starts_with(
            "5 events on 2 streams; 2.00 MiB live at the peak\n\nstrategy  peak reserved"
        ),
        "{}",
        output.stdout
    );
    assert_eq!(output.stdout.lines().filter(|line| line.ends_with("  ok")).count(), 4);
}

#[test]
fn a_failed_allocation_is_status_1_and_names_its_line() {
    let output = replay(CLEAN, &["--max-size", "1M", "--json"]);
    assert_eq!(output.status, 1);
    assert!(
        output.stderr.contains("arena: line 3: cannot allocate 2097152 bytes"),
        "{}",
        output.stderr
    );
    assert!(output.json().iter().all(|run| run["events"] == 1 && run["error"].is_string()));
}

#[test]
fn bad_arguments_are_status_2() {
    for flags in [
        &["--max-size", "0"][..],
        &["--max-size", "lots"],
        &["--strategy", "best"],
        &["--stall", "--provider", "cuda"],
        &["--html", "/"],
        &["--strategy", "buddy", "--slack", "0.1"],
        &["--slack=-1"],
        &["--smallest-class", "100"],
        &["--granularity", "5000"],
        &["--usm", "gpu:1M"],
        &["--align", "3"],
    ] {
        assert_eq!(replay(CLEAN, flags).status, 2, "{flags:?}");
    }
    subpool(&["replay", "no-such-file"]).refused("no-such-file: No such file");
}

#[test]
fn each_setting_changes_the_result() {
    let cases: [(&str, &[&str]); 5] = [
        (
            "arena",
            &[
                "--cache-limit=1M",
                "--largest-pooled=1M",
                "--smallest-region=1G",
                "--decay=0",
                "--granularity=32M",
                "--align=1M",
                "--usm=",
            ],
        ),
        (
            "arena --virtual --stall",
            &[
                "--slack=0.5",
                "--moving-pages=false",
                "--grow-in-place=false",
                "--page-size=8M",
                "--pages=fixed",
                "--device-waits=true",
            ],
        ),
        ("bucket", &["--slab-size=2M", "--capacity=0", "--release-threshold=9G", "--usm=0"]),
        (
            "arena --virtual --page-size=4K --granularity=4K",
            &["--smallest-class=4K", "--classes-per-doubling=1"],
        ),
        ("buddy", &["--region-size=1G", "--idle-regions=0"]),
    ];
    let log = shipped("bert-serve-streams");
    let figures = |flags: String| {
        let flags: Vec<_> = flags.split_whitespace().collect();
        let run = subpool(&[&["replay", &log, "--json", "--strategy"], &flags[..]].concat())
            .succeeded()
            .json()
            .remove(0);
        ["peak_reserved", "provider_calls"].map(|field| run[field].clone())
    };
    for (base, settings) in cases {
        let usual = figures(base.into());
        settings.iter().for_each(|setting| {
            assert_ne!(figures(format!("{base} {setting}")), usual, "{setting}")
        });
    }
}

#[test]
fn the_page_is_self_contained_and_a_file_name_stays_text() {
    let folder = tempfile::tempdir().unwrap();
    let [log, page] = ["<img src=x onerror=\"a()\">&.csv", "page.html"]
        .map(|name| folder.path().join(name).to_str().unwrap().to_owned());
    std::fs::write(&log, CLEAN).unwrap();
    subpool(&["replay", &log, "--html", &page]).succeeded();
    let page = std::fs::read_to_string(page).unwrap();
    assert!(page.contains("<h1>&lt;img src=x onerror=&quot;a()&quot;&gt;&amp;.csv</h1>"));
    assert!(page.find("Recommendation") < page.find("<table"));
    assert!(
        ["rounding", "holes", "caches", "pending"]
            .iter()
            .all(|part| page.matches(&format!("<td>{part}")).count() == 4)
    );
    assert!(["<img", "<script", "http", "NaN"].iter().all(|text| !page.contains(text)));
    assert_eq!((page.matches("<svg").count(), page.matches("2 blocks in").count()), (8, 4));
}

#[test]
fn devices_lists_each_provider_and_the_settings_in_force() {
    let devices = |limits| Output::of(command().arg("devices").env("UR_L0_USM_ALLOCATOR", limits));
    let listing = devices("1;32M").succeeded().stdout;
    assert!(
        ["simulated ", "\nhost ", "NUMA nodes [0", "\nlevel-zero ", "\ncuda ", "cache limit 32M"]
            .iter()
            .all(|text| listing.contains(text)),
        "{listing}"
    );
    devices("gpu:1M").refused("UR_L0_USM_ALLOCATOR: in the segment `gpu:1M`");
}

#[test]
fn a_headroom_takes_its_share_of_the_device_and_a_node_must_exist() {
    let status = |headroom| {
        replay(CLEAN, &["--strategy=arena", "--device-size=8M", "--headroom", headroom]).status
    };
    assert_eq!(["4M", "6M"].map(status), [0, 1]);
    replay(CLEAN, &["--node=0"]).refused("--node is for the host provider");
    assert!(replay(CLEAN, &["--provider=host", "--node=999"]).stderr.contains("NUMA node 999"));
}

#[test]
fn the_page_never_overwrites_a_log() {
    let folder = tempfile::tempdir().unwrap();
    let [log, link] =
        ["log.csv", "link"].map(|name| folder.path().join(name).to_str().unwrap().to_owned());
    std::fs::write(&log, CLEAN).unwrap();
    std::fs::hard_link(&log, &link).unwrap();
    for verb in ["replay", "tune"] {
        subpool(&[verb, &log, "--html", &link]).refused("would overwrite the log");
        let from_input = std::fs::File::open(&log).unwrap();
        Output::of(command().args([verb, "-", "--html", &log]).stdin(from_input))
            .refused("would overwrite");
    }
    assert_eq!(std::fs::read_to_string(log).unwrap(), CLEAN);
}

#[test]
fn a_packed_file_past_the_limit_is_refused_before_it_is_read() {
    let mut member = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    std::io::Write::write_all(&mut member, &vec![b'x'; 1 << 20]).unwrap();
    replay(member.finish().unwrap().repeat(2049), &[]).refused("larger than the limit of 2 GiB");
}
