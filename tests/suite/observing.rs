//! Logs and snapshots.

use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use subpool::ErrorKind;
use subpool::strategies::BucketConfig;

use crate::common::*;

#[derive(Clone, Default)]
struct Shared(Arc<Mutex<Vec<u8>>>);

impl Shared {
    fn text(&self) -> String {
        String::from_utf8(self.0.lock().unwrap().clone()).unwrap()
    }
}

impl Write for Shared {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_log_has_every_call_with_its_requested_size() {
    let (log, queue) = (Shared::default(), Queue::running());
    let manager = Rig::virtual_arena().builder().log(log.clone()).max_size(GIB).build().unwrap();
    let neighbour = manager.allocate(&0, 60, 8).unwrap();
    let small = [(); 500].map(|()| manager.allocate(&0, 60, 8).unwrap().as_ptr())[499];
    let large = queue.cycle(&manager, 1_000_001);
    manager.allocate(&0, 2 * GIB, 8).unwrap_err();
    assert_eq!(manager.close().leaks.len(), 1);

    let text = log.text();
    let rows: Vec<_> = text.lines().map(|line| line.splitn(3, ',').last().unwrap()).collect();
    let stream = queue.handle.id().get();
    assert_eq!(rows[0], "Action,Pointer,Size,Stream,Key,Align,Detail");
    assert!(rows[1].starts_with("begin,") && rows[1].contains("version=2 max_size=1073741824"));
    assert!(rows[2].starts_with("open,") && rows[2].contains("page_size=2097152"));
    let expected = [
        format!("free,{small:p},60,0x0,0,0,"),
        format!("allocate,{large:p},1000001,{stream:#x},0,8,"),
        format!("free,{large:p},1000001,{stream:#x},0,0,"),
        "allocate failure,0x0,2147483648,0x0,0,8,".into(),
        "close,0x0,0,0x0,0,0,".into(),
    ];
    assert_eq!(rows[1003..], expected);
    drop(neighbour);
}

#[test]
fn a_log_is_whole_though_blocks_outlive_the_manager() {
    let log = Shared::default();
    let actions = || {
        log.text()
            .lines()
            .skip(2)
            .map(|row| row.split(',').nth(2).unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    let manager = Rig::virtual_arena().builder().log(log.clone()).build().unwrap();
    let [first, _second] = [(); 2].map(|()| manager.allocate(&0, 64, 8).unwrap());
    drop(manager);
    assert_eq!(actions(), ["open", "allocate", "allocate", "close"]);
    drop(first);
    assert_eq!(actions()[4..], ["free"]);
}

#[test]
fn a_log_that_cannot_be_written_fails_no_call_and_is_reported() {
    let manager = Rig::virtual_arena().builder().log(io::Cursor::new([0; 16])).build().unwrap();
    assert!((0..1000).all(|_| manager.allocate(&0, 64, 8).is_ok()));
    assert_eq!(manager.close().errors[0].kind(), ErrorKind::Io);
}

#[test]
fn a_snapshot_has_each_region_with_its_live_blocks() {
    let manager = Rig::new(BucketConfig::default()).manager();
    let [first, _, third, oversize] =
        [64, 64, 64, 5 * MIB].map(|size| manager.allocate(&3, size, 8).ok());
    let blocks = [first, third, oversize].map(Option::unwrap);
    let [sub_pool] = &manager.snapshot()[..] else { panic!("there is one key") };
    let regions: Vec<_> =
        sub_pool.regions.iter().map(|region| (region.extent.size, region.blocks.len())).collect();
    let found = sub_pool
        .regions
        .iter()
        .flat_map(|region| &region.blocks)
        .map(|block| (block.address, block.size));
    assert_eq!((sub_pool.key, regions), (3, vec![(64 * KIB, 2), (5 * MIB, 1)]));
    assert!(found.eq(blocks.iter().map(|block| (block.as_ptr().addr(), block.size()))));
}
