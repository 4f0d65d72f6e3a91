//! What takes several GPUs, or a driver that fails, on a stand-in for the driver.

use std::ffi::c_int;
use std::fmt::Write;
use std::process::Command;

use libloading::Library;
use subpool::providers::cuda::{Context, CudaStream};
use subpool::providers::numa::{self, Node};
use subpool::strategies::DirectConfig;
use subpool::{Block, DeviceId, ErrorKind, MemoryType, Stream};

use crate::{MIB, builder};

const MARK: &str = "SUBPOOL_CUDA_STAND_IN";

/// Builds the stand-in, in which every other function that the provider loads is unsupported, and
/// runs the test on it in another process.
fn run_on_stand_in(test: &str) {
    let mut source = include_str!("stand_in.c").to_owned();
    let declared = include_str!("../../providers/cuda/driver.rs")
        .lines()
        .filter_map(|line| line.strip_prefix("    cu"));
    for name in declared.filter_map(|rest| Some(format!("cu{}", rest.split_once('(')?.0))) {
        if !source.contains(&format!(" {name}(")) && !source.contains(&format!(" {name})")) {
            writeln!(source, "ANSWER(UNSUPPORTED, {name})").unwrap();
        }
    }
    let folder = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join(test.replace("::", "-"));
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(folder.join("driver.c"), source).unwrap();
    let mut build = Command::new("cc");
    build.args(["-shared", "-fPIC", "driver.c", "-o", "libcuda.so.1"]).current_dir(&folder);
    assert!(build.status().unwrap().success());

    let mut child = Command::new(std::env::current_exe().unwrap());
    let output = child
        .args(["--exact", test])
        .env(MARK, "1")
        .env("LD_LIBRARY_PATH", folder)
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
}

fn symbol<T: Copy>(name: &str) -> T {
    // SAFETY: the stand-in has no initialisers, and stays loaded. Callers name its symbols' types.
    unsafe {
        let library = Box::leak(Box::new(Library::new("libcuda.so.1").unwrap()));
        *library.get(format!("stand_in_{name}")).unwrap()
    }
}

fn read(name: &str) -> c_int {
    // SAFETY: only this thread uses the stand-in.
    unsafe { *symbol::<*mut c_int>(name) }
}

fn write(name: &str, value: c_int) {
    // SAFETY: as in `read`.
    unsafe { *symbol::<*mut c_int>(name) = value }
}

#[test]
fn an_event_that_falls_into_a_capture_is_no_fence() {
    if std::env::var_os(MARK).is_none() {
        return run_on_stand_in("stand_in::an_event_that_falls_into_a_capture_is_no_fence");
    }
    // SAFETY: null is the default stream.
    let stream =
        unsafe { CudaStream::wrap(&Context::primary(0).unwrap(), std::ptr::null_mut()) }.unwrap();
    assert!(stream.record().unwrap().is_complete().unwrap());
    for capture in [2, 1] {
        write("capture_at_record", capture);
        assert_eq!(stream.record().err().map(|error| error.kind()), Some(ErrorKind::Unsupported));
    }
    assert_eq!(read("is_ruined"), 0);
}

#[test]
fn peers_can_use_pages_whenever_those_were_mapped() {
    if std::env::var_os(MARK).is_none() {
        return run_on_stand_in("stand_in::peers_can_use_pages_whenever_those_were_mapped");
    }
    let users_of: extern "C" fn(*mut u8) -> c_int = symbol("users");
    let users =
        |block: &Block| [0, 2 * MIB].map(|offset| users_of(block.as_ptr().wrapping_add(offset)));

    let context = Context::primary(0).unwrap();
    let manager =
        builder(Default::default(), context.provider(MemoryType::Device)).build().unwrap();
    let allocate = || manager.allocate(&0, 4 * MIB, 256);
    let first = allocate().unwrap();
    assert_eq!(users(&first), [0b111; 2]);

    context.set_peers(&[]).unwrap();
    let second = allocate().unwrap();
    context.set_peers(&[DeviceId::new(2)]).unwrap();
    assert_eq!([users(&first), users(&second)], [[0b101; 2]; 2]);

    assert_eq!(context.set_peers(&[DeviceId::new(3)]).unwrap_err().kind(), ErrorKind::Unsupported);
    write("calls_until_access_fails", 3);
    assert!(context.set_peers(&[DeviceId::new(1)]).is_err());
    assert_eq!([users(&first), users(&second)], [[0b101; 2]; 2]);

    write("calls_until_access_fails", 1);
    assert_eq!(allocate().unwrap_err().kind(), ErrorKind::Provider);
    assert_eq!(users_of(second.as_ptr().wrapping_add(4 * MIB)), -1);
    assert_eq!((read("handles"), read("without_rdma"), manager.stats().reserved), (4, 0, 8 * MIB));
}

#[test]
fn handles_of_several_sizes_are_mapped_and_unmapped_whole() {
    if std::env::var_os(MARK).is_none() {
        return run_on_stand_in("stand_in::handles_of_several_sizes_are_mapped_and_unmapped_whole");
    }
    let users_of: extern "C" fn(*mut u8) -> c_int = symbol("users");
    let provider = Context::primary(0).unwrap().provider(MemoryType::Device);
    let (manager, size) = (builder(Default::default(), provider).build().unwrap(), 4110 * MIB);
    write("calls_until_access_fails", 1);
    assert_eq!(manager.allocate(&0, size, 256).unwrap_err().kind(), ErrorKind::Provider);
    assert_eq!(read("handles"), 0);

    let block = manager.allocate(&0, size, 256).unwrap();
    let last = block.as_ptr().wrapping_add(size - 1);
    assert_eq!((read("handles"), users_of(last)), (256 + 3, 0b111));
    drop(block);
    manager.trim(0).unwrap();
    assert_eq!((read("handles"), users_of(last)), (0, -1));
}

#[test]
fn pinned_pages_are_near_the_device_and_open_to_all() {
    if std::env::var_os(MARK).is_none() {
        return run_on_stand_in("stand_in::pinned_pages_are_near_the_device_and_open_to_all");
    }
    let users_of: extern "C" fn(*mut u8) -> c_int = symbol("users");
    let context = Context::primary(0).unwrap();
    assert_eq!(context.nearest_node(), Node::Preferred(0));
    for config in crate::strategies() {
        let allocate =
            |provider| builder(config.clone(), provider).build()?.allocate(&0, 4 * MIB, 256);
        let pinned = context.provider(MemoryType::Host);
        for (provider, node) in [
            (pinned.clone(), 0),
            (pinned.clone().with_node(Node::Required(5)), 5),
            (pinned.clone().with_node(Node::Preferred(999)), numa::nodes()[0]),
        ] {
            let block = allocate(provider).unwrap();
            assert_eq!((read("node"), users_of(block.as_ptr())), (node as c_int, 0b1000_1111));
        }
        write("full_node", 6);
        let kind_on =
            |node| allocate(pinned.clone().with_node(Node::Required(node))).unwrap_err().kind();
        assert_eq!([6, 999].map(kind_on), [ErrorKind::OutOfMemory, ErrorKind::Unsupported]);
        assert_eq!(read("handles"), 0);
    }
}

#[test]
fn without_such_pages_memory_is_touched_and_registered() {
    if std::env::var_os(MARK).is_none() {
        return run_on_stand_in("stand_in::without_such_pages_memory_is_touched_and_registered");
    }
    write("lacks_host_pages", 1);
    let provider = Context::primary(0).unwrap().provider(MemoryType::Host);
    let manager = builder(DirectConfig::default().into(), provider).build().unwrap();
    let blocks = [1, 65 * MIB].map(|size| manager.allocate(&0, size, 256).unwrap());
    assert_eq!((read("registered"), read("untouched")), (2, 0));
    drop(blocks);
    assert_eq!(read("registered"), 0);
}

#[test]
fn compute_sanitizer_is_told_of_each_block() {
    if std::env::var_os(MARK).is_none() {
        return run_on_stand_in("stand_in::compute_sanitizer_is_told_of_each_block");
    }
    let (name, folder) = ("libsanitizer-collection.so", std::env::var("LD_LIBRARY_PATH").unwrap());
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cuda/sanitizer.c");
    let mut build = Command::new("cc");
    assert!(
        build
            .args(["-shared", "-fPIC", source, "-o", name, "-L.", "-l:libcuda.so.1"])
            .current_dir(folder)
            .status()
            .unwrap()
            .success()
    );
    // SAFETY: it has no initialisers, it stays loaded, and this is the function's type.
    let may_touch: extern "C" fn(*mut u8) -> c_int = unsafe {
        *Box::leak(Box::new(Library::new(name).unwrap())).get("stand_in_may_touch").unwrap()
    };

    let provider = Context::primary(0).unwrap().provider(MemoryType::Device);
    let builder = || builder(Default::default(), provider.clone());
    let manager = builder().build().unwrap();
    let neighbour = manager.allocate(&0, 1000, 256).unwrap();
    for size in [8 * MIB, 1000, 256, 4 * MIB, 32 * MIB] {
        let block = manager.allocate(&0, size, 256).unwrap();
        let last = block.as_ptr().wrapping_add(block.size() - 1);
        assert_eq!((block.size(), may_touch(last), may_touch(last.wrapping_add(1))), (size, 1, 0));
        drop(block);
        assert_eq!((may_touch(last), may_touch(neighbour.as_ptr())), (0, 1));
    }

    // These are pages, which the tool refuses.
    let sleeper = builder().may_sleep(true).build().unwrap();
    let (private, mut cache) =
        (manager.private_pool(&0).unwrap(), manager.growable(&0, MIB).unwrap());
    cache.commit(0..MIB, None).unwrap();
    let blocks =
        [sleeper.allocate(&0, MIB, 256).unwrap(), private.sub_pool().allocate(MIB, 256).unwrap()];
    for unguarded in blocks.iter().map(Block::as_ptr).chain([cache.as_non_null().as_ptr()]) {
        assert_eq!(may_touch(unguarded), -1);
    }
}
