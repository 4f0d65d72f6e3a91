//! Sharing blocks between processes.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};

use subpool::providers::Host;
use subpool::sharing::{Export, Exporter, Importer};
use subpool::strategies::{AnyConfig, AnyStrategy};
use subpool::testing::{CallKind, check_invariants};
use subpool::{Block, Contents, Error, ErrorKind, PoolManager, Registry, SubPool};

use crate::common::*;

fn builder(config: AnyConfig, is_shared: bool) -> subpool::Builder<u32, AnyStrategy, Host> {
    let mapping =
        move |_: &u32| Ok(SubPool::with(config.clone(), Host::new().with_shared_pages(is_shared)));
    PoolManager::builder(mapping)
}

fn on_host(config: AnyConfig, is_shared: bool) -> PoolManager<u32, AnyStrategy, Host> {
    builder(config, is_shared).build().unwrap()
}

fn export(exporter: &Exporter, registry: &Registry, block: &Block) -> Result<Export, Error> {
    // SAFETY: the block is live, and no block has a Rust value in it.
    unsafe { exporter.export(registry, block.as_non_null()) }
}

#[test]
fn both_sides_see_one_memory_until_the_importer_closes() {
    for config in Rig::all().filter(|rig| !rig.is_virtual()).map(|rig| rig.config) {
        let (ours, theirs, exporter) =
            (on_host(config.clone(), true), on_host(config, false), Exporter::new().unwrap());
        let importer = Importer::new(theirs.sub_pool(&5).unwrap());
        for size in [40, 100 * KIB, 7 * MIB + 1] {
            let (_neighbour, block) =
                (ours.allocate(&0, size, 8).unwrap(), ours.allocate(&0, size, 8).unwrap());
            let bytes: Vec<_> = (0..size).map(|index| (index % 251) as u8).collect();
            let handle = export(&exporter, ours.registry(), &block).unwrap();
            let [imported, again] = [(); 2].map(|()| importer.open(handle.as_bytes()).unwrap());
            assert_eq!((imported.as_ptr(), imported.size()), (again.as_ptr(), block.size()));
            // SAFETY: the block is ours.
            unsafe { block.as_ptr().copy_from(bytes.as_ptr(), size) };
            drop((block, handle, again));
            ours.trim(0).unwrap();
            assert!(ours.stats().pending >= size);

            // SAFETY: the block is open, and these bytes were written.
            assert!(unsafe { std::slice::from_raw_parts(imported.as_ptr(), size) } == bytes);
            let last = imported.as_ptr().wrapping_add(size - 1);
            let found = theirs.registry().lookup(last).unwrap();
            assert_eq!(
                (found.base(), found.key(), found.is_imported()),
                (imported.as_non_null(), Some(&5_u32), true)
            );
            assert_eq!(
                // SAFETY: the free is refused.
                kind(unsafe { theirs.free(imported.as_non_null()) }),
                Some(ErrorKind::InvalidPointer)
            );
            imported.close().unwrap();
            assert!(theirs.registry().lookup(last).is_none());
            ours.maintain().unwrap();
            assert_eq!(ours.stats().pending, 0);
        }
        assert!(ours.close().is_clean());
    }
}

#[test]
fn a_killed_importer_lets_go() {
    const MARK: &str = "SUBPOOL_TEST_IMPORTER";
    let manager = builder(AnyConfig::default(), true).sanitizers(false).build().unwrap();
    if let Ok(length) = std::env::var(MARK) {
        let mut handle = vec![0; length.parse().unwrap()];
        std::io::stdin().read_exact(&mut handle).unwrap();
        let _block = Importer::new(manager.sub_pool(&0).unwrap()).open(&handle).unwrap();
        eprintln!("open");
        return std::io::stdin().read_exact(&mut [0]).unwrap();
    }
    let block = manager.allocate(&0, 6 * MIB, 8).unwrap();
    let handle = export(&Exporter::new().unwrap(), manager.registry(), &block).unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "sharing::a_killed_importer_lets_go", "--nocapture"]);
    command.env(MARK, handle.as_bytes().len().to_string());
    let mut child =
        command.stdin(Stdio::piped()).stderr(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    child.stdin.as_mut().unwrap().write_all(handle.as_bytes()).unwrap();
    assert_eq!(
        BufReader::new(child.stderr.take().unwrap()).lines().next().unwrap().unwrap(),
        "open"
    );
    drop((block, handle));
    manager.trim(0).unwrap();
    assert_eq!(manager.stats().reserved, 6 * MIB);

    child.kill().unwrap();
    child.wait().unwrap();
    while manager.stats().reserved > 0 {
        manager.trim(0).unwrap();
    }
}

#[test]
fn a_bad_handle_or_block_is_refused_with_its_cause() {
    let (host, exporter) = (on_host(AnyConfig::default(), true), Exporter::new().unwrap());
    let block = host.allocate(&0, MIB, 8).unwrap();
    let handle = export(&exporter, host.registry(), &block).unwrap();
    let (bytes, importer) = (handle.as_bytes().to_vec(), Importer::new(host.sub_pool(&0).unwrap()));
    let refuses = |importer: &Importer, bytes: &[u8], cause: &str| {
        let error = importer.open(bytes).unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidHandle && error.to_string().contains(cause),
            "{error}"
        );
    };
    (0..bytes.len()).for_each(|length| refuses(&importer, &bytes[..length], "handle"));
    for index in 0..bytes.len() {
        let mut changed = bytes.clone();
        changed[index] ^= 1;
        refuses(&importer, &changed, "handle");
    }
    refuses(
        &Importer::new(Rig::virtual_arena().manager().sub_pool(&0).unwrap()),
        &bytes,
        "another provider's",
    );
    drop(handle);
    refuses(&importer, &bytes, "no longer exported");
    drop(exporter);
    refuses(&importer, &bytes, "gone");

    let (private, exporter) = (on_host(AnyConfig::default(), false), Exporter::new().unwrap());
    let error =
        export(&exporter, private.registry(), &private.allocate(&0, MIB, 8).unwrap()).unwrap_err();
    assert!(error.to_string().contains("with_shared_pages"), "{error}");
    // SAFETY: no block starts there.
    let inside = unsafe { exporter.export(host.registry(), block.as_non_null().add(8)) };
    assert_eq!(kind(inside), Some(ErrorKind::InvalidPointer));
    drop((block, importer));
    assert!(host.close().is_clean() && private.close().is_clean());
}

#[test]
fn every_kind_of_free_waits_for_the_export() {
    for rig in Rig::all() {
        let (manager, exporter, queue) = (
            rig.builder().max_size(64 * MIB).build().unwrap(),
            Exporter::new().unwrap(),
            Queue::running(),
        );
        for (size, way) in
            [64, 32 * MIB].into_iter().flat_map(|size| (0..3).map(move |way| (size, way)))
        {
            let ptr = queue.allocate(&manager, size).unwrap();
            // SAFETY: the block is ours, and has no work.
            let handles = unsafe {
                let handles = [(); 2].map(|()| exporter.export(manager.registry(), ptr).unwrap());
                match way {
                    0 => manager.free(ptr),
                    1 => manager.free_async(ptr, &queue.handle),
                    _ => manager.free_after(ptr, [Box::new(queue.stream.submit()) as _]),
                }
                .unwrap();
                handles
            };
            assert_eq!(kind(free(&manager, ptr)), Some(ErrorKind::InvalidPointer));
            for handle in handles {
                assert_ne!(queue.cycle(&manager, size), ptr);
                assert!(queue.allocate(&manager, 64 * MIB).is_err());
                rig.device.touch(ptr, size, None).unwrap();
                check_invariants(&manager);
                drop(handle);
            }
            queue.cycle(&manager, 64 * MIB);
        }
        assert!(manager.close().is_clean());
        rig.assert_all_returned();
    }
}

#[test]
fn an_export_outlives_its_manager_and_a_failure_holds_nothing() {
    let (rig, exporter) = (Rig::virtual_arena(), Exporter::new().unwrap());
    let (manager, other) = (rig.builder().may_sleep(true).build().unwrap(), rig.manager());
    let (block, importer) =
        (manager.allocate(&0, 8 * MIB, 8).unwrap(), Importer::new(other.sub_pool(&0).unwrap()));
    rig.device.fail(CallKind::Export, 1, ErrorKind::Provider);
    assert_eq!(kind(export(&exporter, manager.registry(), &block)), Some(ErrorKind::Provider));
    let handle = export(&exporter, manager.registry(), &block).unwrap();
    for call in [CallKind::Export, CallKind::Reserve] {
        rig.device.fail(call, 1, ErrorKind::Provider);
        assert_eq!(kind(importer.open(handle.as_bytes())), Some(ErrorKind::Provider));
    }
    assert_eq!(
        // SAFETY: it is refused.
        kind(unsafe { manager.sub_pool(&0).unwrap().sleep(Contents::Keep) }),
        Some(ErrorKind::Unsupported)
    );
    drop((block, manager));
    assert_eq!(rig.device.bytes_held(), 8 * MIB);
    drop(handle);
    rig.assert_all_returned();
}

#[test]
fn a_stream_reuses_at_once_a_block_whose_export_has_ended() {
    let (manager, queue) = (on_host(AnyConfig::default(), true), Queue::stalled());
    let allocate = || manager.allocate_async(&0, 4 * MIB, 8, &queue.handle).unwrap();
    let ptr = allocate();
    // SAFETY: the block is live and ours, and has no Rust value in it.
    unsafe {
        drop(Exporter::new().unwrap().export(manager.registry(), ptr).unwrap());
        manager.free_async(ptr, &queue.handle).unwrap();
    }
    assert_eq!(allocate(), ptr);
}

/// The importer is a process of its own, so that it can be left with few descriptors.
#[test]
fn many_pages_open_in_batches_or_with_few_descriptors_to_spare() {
    const MARK: &str = "SUBPOOL_TEST_SPARE_DESCRIPTORS";
    const SIZE: usize = 300 * MIB;
    let manager = on_host(AnyConfig::default(), true);
    let marks = |start: *mut u8| {
        (0..SIZE).step_by(MIB).map(move |at| (start.wrapping_add(at).cast::<usize>(), at))
    };
    if let Ok(spare) = std::env::var(MARK) {
        let (mut handle, importer) = (Vec::new(), Importer::new(manager.sub_pool(&0).unwrap()));
        std::io::stdin().read_to_end(&mut handle).unwrap();
        let limit = libc::rlimit { rlim_cur: 200, rlim_max: 200 };
        // SAFETY: it only reads the limit.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
        let files: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
        let _taken: Vec<_> = files.into_iter().skip(spare.parse().unwrap()).collect();
        let imported = importer.open(&handle).unwrap();
        // SAFETY: the block is open, and the exporter has written these words.
        return assert!(marks(imported.as_ptr()).all(|(word, at)| unsafe { word.read() } == at));
    }
    let block = manager.allocate(&0, SIZE, 8).unwrap();
    // SAFETY: the block is ours.
    marks(block.as_ptr()).for_each(|(word, at)| unsafe { word.write(at) });
    let handle = export(&Exporter::new().unwrap(), manager.registry(), &block).unwrap();
    for spare in ["100", "2"] {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["many_pages_open_in_batches"]).env(MARK, spare);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(handle.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
    }
}
