//! The USM preset, and Unified Runtime's settings.

use subpool::providers::Residency;
use subpool::strategies::{Arena, Bucket, Buddy, Direct};
use subpool::testing::Simulated;
use subpool::usm::UsmKind::{Device, Host, ReadOnlyShared, Shared};
use subpool::usm::*;
use subpool::{DeviceId, Error, ErrorKind, MemoryType};

use crate::common::*;

const GPU: DeviceId = DeviceId::new(0x1000);

/// The defaults, with these changes to the switch, the cache limit and some kinds.
fn settings(
    pooling: bool,
    cache_limit: Option<usize>,
    changes: &[(UsmKind, [usize; 3])],
) -> UsmSettings {
    let mut settings = UsmSettings::default();
    (settings.pooling, settings.cache_limit) = (pooling, cache_limit);
    for &(kind, values) in changes {
        let limits = settings.limits_mut(kind);
        [limits.largest_pooled, limits.capacity, limits.slab_size] = values;
    }
    settings
}

fn from(variables: &[(&str, &str)]) -> Result<UsmSettings, Error> {
    UsmSettings::from_variables(|name| {
        variables.iter().find(|(other, _)| *other == name).map(|(_, value)| value.to_string())
    })
}

fn context<S: UsmStrategy>(settings: UsmSettings) -> UsmContext<S, Simulated> {
    UsmContext::new(settings, |_| Ok(Simulated::new())).unwrap()
}

#[test]
fn the_defaults_are_unified_runtimes() {
    let defaults = UsmSettings::default();
    let row = |kind| {
        let limits = defaults.limits(kind);
        [limits.smallest_class, limits.largest_pooled, limits.capacity, limits.slab_size]
    };
    let expected = [
        [256, 2 * MIB, 4, 64 * KIB],
        [512, 4 * MIB, 4, 64 * KIB],
        [512, 0, 0, 2 * MIB],
        [512, 4 * MIB, 4, 2 * MIB],
    ];
    assert_eq!([Host, Device, Shared, ReadOnlyShared].map(row), expected);
    assert_eq!(from(&[("UR_L0_USM_RESIDENT", "0x002")]).unwrap(), defaults);
}

#[test]
fn limits_strings_mean_what_their_authors_meant() {
    let usual = [MIB, 4, 64 * KIB];
    let every: Vec<_> = UsmKind::ALL.iter().map(|&kind| (kind, [MIB, 8, 128 * KIB])).collect();
    for (text, expected) in [
        (
            "1;32M;host:1M,4,64K;device:1M,4,64K;shared:0,0,2M",
            settings(true, Some(32 * MIB), &[(Host, usual), (Device, usual)]),
        ),
        (";;1M,8,128K", settings(true, None, &every)),
        ("device:,8", settings(true, None, &[(Device, [4 * MIB, 8, 64 * KIB])])),
        ("device:1g;device:2m,2", settings(true, None, &[(Device, [2 * MIB, 2, 64 * KIB])])),
        ("host:1M;0;16M", settings(false, Some(16 * MIB), &[(Host, usual)])),
        ("1;shared:128K,4,64K", settings(true, None, &[(Shared, [128 * KIB, 4, 64 * KIB])])),
        ("1;4294967296", settings(true, Some(4 * GIB), &[])),
        ("Device:1M,9", settings(true, None, &[(Device, [MIB, 9, 64 * KIB])])),
        (" 1 ; 32MB ", settings(true, Some(32 * MIB), &[])),
        (
            "read_only_shared:,,4k;",
            settings(true, None, &[(ReadOnlyShared, [4 * MIB, 4, 4 * KIB])]),
        ),
        ("", UsmSettings::default()),
    ] {
        assert_eq!(text.parse::<UsmSettings>().unwrap(), expected, "{text}");
    }
}

#[test]
fn a_bad_limits_string_names_the_variable_the_segment_and_the_cause() {
    for (text, segment, cause) in [
        ("1;1M,4,64K", "1M,4,64K", "the cache limit `1M,4,64K` is not a whole number"),
        ("device:-1", "device:-1", "the largest pooled size `-1` is not a whole number"),
        ("device:K", "device:K", "the largest pooled size `K` is not a whole number"),
        ("gpu:1M", "gpu:1M", "the type `gpu` is not"),
        ("1,4,256", "1,4,256", "the on/off switch"),
        ("1;99999999999G", "99999999999G", "is too large"),
        ("host:1,2,3,4", "host:1,2,3,4", "more than three fields"),
    ] {
        let error = from(&[("SYCL_PI_LEVEL_ZERO_USM_ALLOCATOR", text)]).unwrap_err();
        let (message, start) = (
            error.to_string(),
            format!("SYCL_PI_LEVEL_ZERO_USM_ALLOCATOR: in the segment `{segment}`, "),
        );
        assert!(
            error.kind() == ErrorKind::InvalidConfig
                && message.starts_with(&start)
                && message.contains(cause),
            "{message}"
        );
    }
}

#[test]
fn every_name_of_every_variable_is_read_and_the_first_that_is_set_wins() {
    type Variable<'a> = (&'a [&'a str], [&'a str; 2], fn(&UsmSettings) -> bool);
    let variables: [Variable; 4] = [
        (&["UR_L0_USM_ALLOCATOR", "SYCL_PI_LEVEL_ZERO_USM_ALLOCATOR"], ["1;1M", "1"], |s| {
            s.cache_limit == Some(MIB)
        }),
        (
            &[
                "UR_L0_DISABLE_USM_ALLOCATOR",
                "SYCL_PI_LEVEL_ZERO_DISABLE_USM_ALLOCATOR",
                "SYCL_PI_LEVEL0_DISABLE_USM_ALLOCATOR",
            ],
            ["Yes", "0"],
            |s| !s.pooling,
        ),
        (
            &["UR_L0_USM_ALLOCATOR_TRACE", "SYCL_PI_LEVEL_ZERO_USM_ALLOCATOR_TRACE"],
            ["2", "0"],
            |s| s.trace == Trace::Counts,
        ),
        (&["UR_L0_USM_RESIDENT", "SYCL_PI_LEVEL_ZERO_USM_RESIDENT"], ["0x120", "2"], |s| {
            [MemoryType::Host, MemoryType::Shared, MemoryType::Device].map(|of| s.residency(of))
                == [Residency::Own, Residency::Peers, Residency::None]
        }),
    ];
    for (names, [on, off], applies) in variables {
        assert!(names.iter().all(|name| applies(&from(&[(name, on)]).unwrap())), "{names:?}");
        assert!(
            names.windows(2).all(|pair| !applies(&from(&[(pair[0], off), (pair[1], on)]).unwrap())),
            "{names:?}"
        );
    }
    assert!(
        ["0x003", "0x1002", "0x", "two"]
            .iter()
            .all(|text| from(&[("UR_L0_USM_RESIDENT", text)]).is_err())
    );
}

#[test]
fn whatever_string_parses_makes_a_working_pool_and_the_rest_are_errors() {
    let pieces = [
        ";",
        ";",
        ",",
        ",",
        ":",
        "device:",
        "host:",
        "0",
        "1",
        "4",
        "64",
        "999999999999",
        "k",
        "M",
        "g",
        " ",
        "-",
        "é",
    ];
    let (mut random, mut parsed) = (fastrand::Rng::with_seed(6), 0);
    for _ in 0..3000 {
        let text: String =
            (0..random.usize(..9)).map(|_| pieces[random.usize(..pieces.len())]).collect();
        match text.parse() {
            Ok(settings) => {
                parsed += usize::from(
                    context::<Bucket>(settings)
                        .default_pool()
                        .allocate(&UsmKey::on_device(GPU), 100, 8)
                        .expect(&text)
                        .size()
                        >= 512,
                )
            }
            Err(error) => {
                assert!(error.to_string().starts_with("in the segment"), "{text}: {error}")
            }
        }
    }
    assert!(parsed > 500);
}

#[test]
fn keys_drop_what_does_not_count() {
    assert_eq!(UsmKey::new(MemoryType::Host, Some(GPU), true), UsmKey::host());
    assert_eq!(UsmKey::new(MemoryType::Device, Some(GPU), true), UsmKey::on_device(GPU));
    assert_ne!(UsmKey::shared(GPU), UsmKey::read_only_shared(GPU));
    assert_ne!(UsmKey::shared(DeviceId::new(0)), UsmKey::new(MemoryType::Shared, None, false));
    assert_eq!(UsmKey::read_only_shared(GPU).to_string(), "read_only_shared on 0x1000");
}

#[test]
fn each_kind_is_pooled_as_its_settings_say() {
    fn kept<S: UsmStrategy>(text: &str) -> [bool; 5] {
        let requests = [
            (UsmKey::host(), 1),
            (UsmKey::host(), 3 * MIB),
            (UsmKey::on_device(GPU), 3 * MIB),
            (UsmKey::shared(GPU), 1),
            (UsmKey::read_only_shared(GPU), 1),
        ];
        requests.map(|(key, size)| {
            let context = context::<S>(text.parse().unwrap());
            assert!(
                context
                    .default_pool()
                    .allocate(&key, size, 1)
                    .unwrap()
                    .size()
                    .is_multiple_of(context.settings().limits(key.kind()).smallest_class)
            );
            context.default_pool().stats().reserved > 0
        })
    }
    for kept in [kept::<Bucket>, kept::<Buddy>, kept::<Arena>] {
        assert_eq!(
            [kept(""), kept("0"), kept("1;0")],
            [[true, false, true, false, true], [false; 5], [false; 5]]
        );
    }
    assert_eq!(kept::<Direct>(""), [false; 5]);
}

#[test]
fn a_device_has_one_default_stream_pool_which_pools_every_kind_and_size() {
    let (context, queue) = (context::<Arena>(UsmSettings::default()), Queue::stalled());
    let [pool, again, other] =
        [GPU, GPU, DeviceId::new(2)].map(|device| context.default_stream_pool(device).unwrap());
    assert!(pool.id() == again.id() && pool.id() != other.id());
    for key in
        [UsmKey::host(), UsmKey::on_device(GPU), UsmKey::shared(GPU), UsmKey::read_only_shared(GPU)]
    {
        let ptr = pool.allocate_async(&key, 100 * MIB, 8, &queue.handle).unwrap();
        assert_eq!(context.registry().lookup(ptr.as_ptr()).unwrap().manager_id(), pool.id());
        // SAFETY: the block is ours.
        unsafe { context.registry().free_async(ptr, &queue.handle) }.unwrap();
        assert_eq!(pool.allocate_async(&key, 100 * MIB, 8, &queue.handle).unwrap(), ptr);
    }
}

/// A test's standard error can only be read from outside, so it runs itself.
#[test]
fn each_trace_level_prints_more() {
    const VARIABLE: &str = "UR_L0_USM_ALLOCATOR_TRACE";
    if std::env::var_os(VARIABLE).is_some() {
        let context = context::<Bucket>(UsmSettings::from_env().unwrap());
        return drop(context.default_pool().allocate(&UsmKey::host(), 100, 8));
    }
    let lines = [
        "pooling on",
        "host: peak reserved 65536",
        "host: 1 allocations and 1 frees",
        "host: allocated 100 bytes at 0x",
    ];
    for (level, shown) in [0, 2, 3, 4].into_iter().enumerate() {
        let mut command = std::process::Command::new(std::env::current_exe().unwrap());
        let output = command
            .args(["--exact", "usm::each_trace_level_prints_more"])
            .env(VARIABLE, level.to_string())
            .output()
            .unwrap();
        let printed = String::from_utf8(output.stderr).unwrap();
        assert!(
            lines.iter().enumerate().all(|(index, line)| printed.contains(line) == (index < shown)),
            "level {level}: {printed}"
        );
    }
}

#[test]
fn residency_is_an_integer_as_c_reads_it() {
    let read = |text| from(&[("UR_L0_USM_RESIDENT", text)]).map_err(|error| error.kind());
    assert!(["274", "0422", "0X112"].into_iter().all(|text| read(text) == read("0x112")));
    assert_eq!((read("16"), read("020")), (read("0x010"), read("0x010")));
    assert!(["12", "222", "08", "-1"].into_iter().all(|text| read(text).is_err()));
}

#[test]
fn the_off_switch_is_read_as_the_adapter_in_use_does() {
    let pooling = |value, v2: &[_]| {
        from(&[&[("UR_L0_DISABLE_USM_ALLOCATOR", value)], v2].concat()).unwrap().pooling
    };
    let adapters: [&[_]; 3] =
        [&[("UR_LOADER_USE_LEVEL_ZERO_V2", "0")], &[("UR_LOADER_USE_LEVEL_ZERO_V2", "1")], &[]];
    for (value, expected) in [
        ("1", [false; 3]),
        ("on", [false, true, false]),
        ("", [false, true, false]),
        ("0", [false, true, true]),
    ] {
        assert_eq!(adapters.map(|v2| pooling(value, v2)), expected, "{value}");
    }
}

#[test]
fn the_second_adapter_has_two_switches_and_ignores_the_old_names() {
    for selector in ["UR_LOADER_USE_LEVEL_ZERO_V2", "SYCL_UR_USE_LEVEL_ZERO_V2"] {
        let on_v2 = |variables: &[_]| from(&[&[(selector, "1")], variables].concat()).unwrap();
        let ignored = [("SYCL_PI_LEVEL_ZERO_USM_ALLOCATOR", "0"), ("UR_L0_USM_RESIDENT", "0x111")];
        assert_eq!(on_v2(&ignored), UsmSettings::default());
        let switches = [
            ("UR_L0_DISABLE_USM_ALLOCATOR", "0"),
            ("SYCL_PI_LEVEL_ZERO_DISABLE_USM_ALLOCATOR", "1"),
        ];
        assert!(!on_v2(&switches).pooling);
    }
}

#[test]
fn default_pools_can_be_recorded_and_device_memory_can_be_read_only() {
    let (device, path) = (
        DeviceId::new(3),
        std::env::temp_dir().join(format!("subpool-usm-{}.csv", std::process::id())),
    );
    let log = path.clone();
    let usm =
        UsmContext::<Bucket, _>::new(UsmSettings::default(), |_| Ok(Simulated::new())).unwrap();
    let set_up = move |device: Option<_>, builder: subpool::Builder<_, _, _>| match device {
        None => builder.log(std::fs::File::create(&log).unwrap()),
        Some(_) => builder.max_size(MIB),
    };
    let usm = usm.with_default_pools(set_up).unwrap();
    assert_eq!(usm.default_stream_pool(device).unwrap().max_size(), MIB);

    let keys = [UsmKey::on_device(device), UsmKey::read_only_on_device(device)];
    let blocks = keys.map(|key| usm.default_pool().allocate(&key, 100, 8).unwrap());
    let [plain, read_only] =
        blocks.each_ref().map(|block| usm.registry().lookup(block.as_ptr()).unwrap());
    assert_ne!(plain.region_base(), read_only.region_base());
    let key = *read_only.key::<UsmKey>().unwrap();
    assert_eq!(
        (key.is_read_only(), key.kind(), key.device(), read_only.size()),
        (true, UsmKind::Device, Some(device), 512)
    );
    assert!(!keys[0].is_read_only() && UsmKey::read_only_shared(device).is_read_only());
    usm.default_pool().flush_log().unwrap();
    assert_eq!(std::fs::read_to_string(&path).unwrap().matches("allocate").count(), 2);
    std::fs::remove_file(path).unwrap();
}
