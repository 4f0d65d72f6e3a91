//! Logs as people have them.

mod common;

use std::io::Write;

use common::*;

const FLAGS: [&str; 4] = ["--json", "--strategy", "arena", "--stall"];

/// All that the log decides.
fn result(log: impl AsRef<[u8]>) -> [serde_json::Value; 5] {
    let run = replay(log, &FLAGS).succeeded().json().remove(0);
    ["events", "peak_live", "peak_reserved", "provider_allocations", "fences_recorded"]
        .map(|field| run[field].clone())
}

fn gzip(text: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text).unwrap();
    encoder.finish().unwrap()
}

fn each_row(change: impl Fn(Vec<&str>) -> Vec<&str>) -> String {
    CLEAN.lines().map(|line| change(line.split(',').collect()).join(",") + "\n").collect()
}

#[test]
fn every_shape_gives_the_clean_files_result() {
    let expected = result(CLEAN);
    assert_eq!((&expected[0], &expected[1]), (&5.into(), &(1024 + 2_097_152).into()));
    let texts = [
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.trim_end().into(),
        format!("\u{feff}{CLEAN}"),
        CLEAN.replace(',', ";").replace('.', ","),
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', " , "),
        CLEAN.to_uppercase(),
        CLEAN.replace('\n', "\n\n,,,,,\n  \n"),
        format!("Allocations, by size; run \"7\n\nsep=,\n{CLEAN}# the end\n"),
        format!("\"{}\"", CLEAN.trim_end().replace(',', "\",\"").replace('\n', "\"\n\"")),
        each_row(|cells| cells.into_iter().rev().collect()),
        each_row(|cells| [&["\"a, b\nc\""], &cells[2..], &["note", ""]].concat()),
        CLEAN.replacen("0x10", "16", 2).replace("0x0\n", "(nil)\n").replacen("0x7f00", "32512", 1),
        CLEAN.replace("1024", "1024.0").replace("2097152", "\"2,097,152\""),
        CLEAN.replace("free,0x7f00,1024", "free,0x7f00,"),
        CLEAN.split_once('\n').unwrap().1.into(),
        CLEAN.split_once('\n').unwrap().1.replace('\n', ",\n"),
        CLEAN.replace("free", "deallocate"),
        CLEAN.replace("1,00:00:00.000030", "Thread,Time,Action,Pointer,Size,Stream\n1,0"),
    ];
    for text in texts {
        assert_eq!(result(&text), expected, "{text}");
    }
    let utf16: Vec<u8> =
        format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let (head, tail) = CLEAN.as_bytes().split_at(100);
    for bytes in
        [utf16, [gzip(head), gzip(tail)].concat(), [b"Caf\xe9\n", CLEAN.as_bytes()].concat()]
    {
        assert_eq!(result(bytes), expected);
    }
}

#[test]
fn rows_that_cannot_be_replayed_are_counted_and_reported() {
    let extra = "\
1,0,free,0x1234,512,0x99
1,0,allocate failure,(nil),99999999999999,0x0
1,0,allocate,(nil),5000,0x0
1,0,allocate,(nil),0,0x0
1,0,free,(nil),0,0x0
1,0,allocate,0x7f00,0,0x0
1,0,free,0x7f00,0,0x0
";
    let log = CLEAN.replace("1,00:00:00.000010", &format!("{extra}1,0"));
    assert_eq!(result(&log), result(CLEAN));
    let output = replay(log, &FLAGS);
    assert_eq!(
        ["failed_allocations", "zero_sizes", "unmatched_frees"]
            .map(|field| output.json()[0][field].clone()),
        [2, 4, 1]
    );
    assert!(output.stderr.contains("frees of blocks allocated before the log began (1)"));
}

#[test]
fn bad_or_ambiguous_input_is_refused_with_its_line_and_cause() {
    let size = |text| CLEAN.replace(",256,", &format!(",{text},"));
    let cases = [
        (String::new(), "line 1: the file is empty"),
        ("a,b\n1,2\n".into(), "line 1: there is no header"),
        (CLEAN.replace("Size", "Bytes"), "line 1: the header has no column Size"),
        (CLEAN.replace("Time", "size"), "line 1: the header has more than one column Size"),
        (CLEAN.lines().next().unwrap().into(), "there is no allocation to replay"),
        (
            CLEAN.split_once('\n').unwrap().1.replacen("allocate", "get", 1),
            "line 1: the action `get`",
        ),
        (CLEAN.replacen("free", "release", 1), "line 4: the action `release`"),
        (CLEAN.replacen("0x9a00", "1.4E+14", 1), "line 3: the pointer `1.4E+14`"),
        (CLEAN.replacen("0x10", "main", 1), "line 3: the stream `main`"),
        (
            CLEAN.replacen("0x9a00", "0x7f00", 1),
            "line 3: 0x7f00 is allocated again, but its block from line 2",
        ),
        (
            format!("{}\n", &CLEAN[..CLEAN.len() - 8]),
            "line 6: the row has 5 fields, but the header has 6",
        ),
        (size("1,024"), "line 5: the row has 7 fields"),
        (size("-5"), "line 5: the size `-5` is not a whole number"),
        (size("2.5"), "line 5: the size `2.5` is not a whole number"),
        (size("256.000"), "line 5: the size `256.000` could be 256 or 256000"),
        (size("2.56E+02"), "line 5: the size `2.56E+02` may have been rounded"),
        (
            size("99999999999999999999"),
            "line 5: the size `99999999999999999999` is more than 64 bits",
        ),
        (size("18446744073709551615"), "line 5: the live blocks add up to more"),
        (format!("title\n\n{}", size("x")).replace('\n', "\r\n\r\n"), "line 13: the size `x`"),
        (
            size(&"9".repeat(2 << 20)),
            "after line 4: the next row is longer than the limit of 1 MiB",
        ),
    ];
    for (text, cause) in cases {
        replay(text, &FLAGS).refused(cause);
    }
    let packed = gzip(CLEAN.as_bytes());
    replay(&packed[..packed.len() - 6], &FLAGS).refused("the file is cut short or damaged");
}

#[test]
fn a_file_past_the_limit_is_refused_unread() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(3 << 30).unwrap();
    subpool(&["replay", file.path().to_str().unwrap()]).refused("larger than the limit of 2 GiB");
}

#[test]
fn a_log_that_is_cut_anywhere_in_its_last_row_replays_the_rows_before() {
    let (whole, last) = CLEAN.trim_end().rsplit_once('\n').unwrap();
    let expected = result(whole);
    for end in 1..last.len() {
        let log = format!("{whole}\n{}", &last[..end]);
        assert_eq!(result(&log), expected, "{log}");
        assert!(replay(log, &FLAGS).stderr.contains("line 6, the last, is cut short"));
    }
}

#[test]
fn lines_of_another_program_are_counted_unless_they_are_most() {
    let noise = "[worker 3] step 12 done\nloss 0.5, lr 1e-4, a, b, c, d\n";
    let log = CLEAN.replace("1,00:00:00.000020", &format!("{noise}1,0"));
    assert_eq!(result(&log), result(CLEAN));
    assert!(replay(log, &FLAGS).stderr.contains("lines that are no part of the log (2)"));
    replay(format!("{CLEAN}{}", noise.repeat(3)), &FLAGS).refused("6 lines are something else");
    let open_quote = CLEAN.replace("1,00:00:00.000020", "\"so it begins\n1,0");
    replay(open_quote, &FLAGS).refused("a quote is left open");
}

#[test]
fn stream_2_is_one_for_each_thread_but_in_our_own_logs() {
    let streams = |first: usize, hour: &str, flags: &[&str]| {
        let row =
            |thread| format!("{thread},{hour}:00:00.000001,allocate,{:#x},256,0x2\n", thread << 12);
        let output = replay((first..first + 5).map(row).collect::<String>(), flags).succeeded();
        (
            output.stdout.split(' ').nth(3).unwrap().parse::<usize>().unwrap(),
            output.stderr.contains("--stream-2"),
        )
    };
    assert_eq!(streams(48_211, "00", &[]), (5, false));
    assert_eq!(streams(7, "14", &[]), (5, true));
    assert_eq!(streams(1, "00", &[]), (1, true));
    assert_eq!(streams(1, "00", &["--stream-2", "per-thread"]), (5, false));
    assert_eq!(streams(48_211, "14", &["--stream-2", "one"]), (1, false));
}

#[test]
fn a_table_of_lifetimes_replays_in_time_order() {
    let table =
        "id,lower,upper,size\nlate,10,30,4000\nearly,0,10,3000\nlong,5,30,500\nnever,7,7,99999\n";
    let output = replay(table, &FLAGS).succeeded();
    assert_eq!(
        (&output.json()[0]["events"], &output.json()[0]["peak_live"]),
        (&6.into(), &4500.into())
    );
    assert!(output.stderr.contains("end when they begin are not replayed (1)"));
    replay(table.replace("5,30", "31,30"), &FLAGS).refused("line 4: the buffer ends at 30");
    replay(format!("{table}Total,22,77,107499\n"), &FLAGS)
        .refused("line 6: this may be a row of totals");
    replay(table.replace("upper", "end"), &FLAGS).refused("the header has no column upper");
}

/// The figures are those that `torch.cuda.memory_stats` gave for the same run, on an H100.
#[test]
fn a_pytorch_snapshot_replays_beside_what_pytorch_reserved() {
    let snapshot = include_bytes!("stored/snapshot.pickle.gz");
    let run = replay(snapshot, &FLAGS).succeeded().json().remove(0);
    assert_eq!(
        ["device", "peak_live", "pytorch_peak_reserved"].map(|field| &run[field]),
        [0, 340_852_776, 455_081_984]
    );
    assert!(replay(snapshot, &[]).stdout.contains("PyTorch reserved 434.00 MiB"));
}

/// A dictionary whose `device_traces` is what `opcodes` build.
fn with_traces(opcodes: &[&[u8]]) -> Vec<u8> {
    [b"\x80\x04}\x8c\x0ddevice_traces", &*opcodes.concat(), b"s."].concat()
}

const TRACE: &[u8] =
    b"]}(\x8c\x06action\x8c\x05alloc\x8c\x04addrK\x01\x8c\x04sizeK\x08\x8c\x06streamK\x00ua";

#[test]
fn a_pickle_is_only_ever_data() {
    let runs = replay(with_traces(&[b"](", TRACE, b"q\x00]h\x00e"]), &FLAGS).succeeded().json();
    assert!(runs.iter().map(|run| &run["device"]).eq(&[0, 2].map(serde_json::Value::from)));

    replay(b"\x80\x02cos\nsystem\n(Vexit 3\ntR.", &FLAGS).refused("more than plain data");
    replay(b"\x80\x02}.", &FLAGS).refused("no PyTorch memory snapshot");
    replay(with_traces(&[b"]]a"]), &FLAGS).refused("_record_memory_history");
    replay(b"\x80\x02}\x8c\x0ddevice", &FLAGS).refused("cut short");
    replay(b"\x80\x02}N]", &FLAGS).refused("cut short");
}

#[test]
fn a_small_pickle_cannot_cost_much() {
    let refused = |opcodes: &[&[u8]], cause| replay(with_traces(opcodes), &FLAGS).refused(cause);
    refused(&[b"]r\xff\xff\xff\xff"], "out of turn");
    refused(&[&b"(".repeat(1001)], "nested more than 1000 deep");
    refused(&[&b"]".repeat(100_000), &b"a".repeat(99_999)], "no allocation");
    let (list, again) = (b"N".repeat(9000), b"h\x00".repeat(9000));
    refused(&[b"](]q\x00(", &list, b"e", &again, b"e"], "more items than it has bytes");

    // Each tuple has the one before it twice.
    let doubling = b"h\x00\x86q\x00".repeat(100);
    let pickle = with_traces(&[b"](", TRACE, b")q\x00", &doubling, b"e"]);
    assert_eq!(replay(pickle, &FLAGS).succeeded().json()[0]["peak_live"], 8);
}

#[test]
#[cfg(target_os = "linux")]
fn a_log_too_large_for_memory_is_status_2() {
    let endless = "ulimit -v 150000; (echo Action,Pointer,Size; yes 'allocate,1,8\nfree,1,8') | \"$0\" replay -";
    let mut shell = std::process::Command::new("sh");
    Output::of(shell.args(["-c", endless, env!("CARGO_BIN_EXE_subpool")])).refused("out of memory");
}
