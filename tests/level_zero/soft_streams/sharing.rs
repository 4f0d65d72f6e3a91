//! Device memory in a second process.

use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};
use std::ptr::NonNull;

use subpool::providers::level_zero::LevelZeroStream;
use subpool::sharing::{Exporter, Importer};
use subpool::strategies::Arena;
use subpool::{MemoryType, PoolManager, Provider, SubPool};

use crate::rig::{self, KIB, Region, Soft};

const MARK: &str = "SUBPOOL_TEST_IMPORTER";
const TEST: &str = "soft_streams::sharing::a_second_process_reads_and_writes_a_block";
const SIZE: usize = 100 * KIB;

#[test]
#[ignore = "needs the soft-streams rig"]
fn a_second_process_reads_and_writes_a_block() {
    let _soft = Soft::take();
    let (context, device) = rig::open();
    let (stream, provider) = (
        LevelZeroStream::new(&context, device).unwrap(),
        rig::provider(&context, MemoryType::Device),
    );
    let manager =
        PoolManager::<(), Arena, _>::builder(move |()| Ok(SubPool::new(provider.clone())))
            .build()
            .unwrap();
    // SAFETY: each block is live or open until the work on it has run.
    let replace = |ptr, old: Option<u8>, new| unsafe {
        assert!(old.is_none_or(|old| rig::read_back(&context, &stream, ptr, SIZE) == [old; SIZE]));
        rig::fill(&stream, ptr, SIZE, new);
        rig::synchronize(&stream);
    };
    if std::env::var_os(MARK).is_some() {
        let mut handle = Vec::new();
        std::io::stdin().read_to_end(&mut handle).unwrap();
        let block = Importer::new(manager.sub_pool(&()).unwrap()).open(&handle).unwrap();
        replace(block.as_non_null(), Some(21), 42);
        return block.close().unwrap();
    }

    let [_neighbour, block] = [(); 2].map(|()| manager.allocate(&(), SIZE, 256).unwrap());
    replace(block.as_non_null(), None, 21);
    // SAFETY: the block is ours.
    let handle =
        unsafe { Exporter::new().unwrap().export(manager.registry(), block.as_non_null()) }
            .unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    let mut child = command
        .args(["--ignored", "--exact", TEST])
        .env(MARK, "1")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(handle.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{output:?}");
    replace(block.as_non_null(), Some(42), 0);
}

#[test]
#[ignore = "needs the soft-streams rig"]
fn case_65_a_descriptor_may_arrive_with_the_number_that_it_had() {
    let _soft = Soft::take();
    let (context, device) = rig::open();
    let (stream, provider) = (
        LevelZeroStream::new(&context, device).unwrap(),
        rig::provider(&context, MemoryType::Device),
    );
    let (region, sharing) = (Region::new(&provider, 128 * KIB), provider.sharing().unwrap());
    // SAFETY: the region is live, and the import open, until the work on each has run.
    unsafe {
        rig::fill(&stream, region.base, SIZE, 21);
        rig::synchronize(&stream);
        let whole = NonNull::slice_from_raw_parts(region.base, 128 * KIB);
        let mut piece = sharing.export(region.base, whole).unwrap();
        // As if the exporter's descriptor had had the number that this one has.
        let number = piece.descriptor.as_ref().unwrap().as_raw_fd().to_ne_bytes();
        let handle = piece.bytes.len() - size_of::<level_zero_sys::ze_ipc_mem_handle_t>();
        piece.bytes[handle..handle + 8].copy_from_slice([number; 2].as_flattened());

        let base = sharing.import(128 * KIB, &mut std::iter::once(Ok(piece))).unwrap();
        assert_eq!(rig::read_back(&context, &stream, base, SIZE), [21; SIZE]);
        sharing.close(base, 128 * KIB).unwrap();
    }
}
