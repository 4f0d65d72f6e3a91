//! What a process's forks, threads and peers do to a manager.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use subpool::providers::Host;
use subpool::sharing::{Exporter, Importer};
use subpool::strategies::Arena;
use subpool::{Builder, ErrorKind, PoolManager, SubPool};

use crate::common::*;

fn on_host(is_shared: bool) -> Builder<(), Arena, Host> {
    PoolManager::builder(move |()| Ok(SubPool::new(Host::new().with_shared_pages(is_shared))))
}

/// Runs `work` in a forked child, which is killed if it takes a minute. Returns the child's id.
fn fork(work: impl FnOnce()) -> libc::pid_t {
    // SAFETY: the child runs only `work`, and never returns to the test.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            libc::_exit(catch_unwind(AssertUnwindSafe(work)).is_err().into());
        }
        child
    }
}

fn succeeds(child: libc::pid_t) -> bool {
    let mut status = 0;
    // SAFETY: the pointer is to an integer.
    unsafe { libc::waitpid(child, &mut status, 0) == child && status == 0 }
}

#[test]
fn case_55_a_child_that_drops_what_it_inherited_changes_nothing_of_its_parents() {
    let path = std::env::temp_dir().join(format!("subpool-fork-{}.csv", std::process::id()));
    let mut file = File::options().read(true).write(true).create_new(true).open(&path).unwrap();
    std::fs::remove_file(path).unwrap();
    let manager = on_host(true).sanitizers(false).log(file.try_clone().unwrap()).build().unwrap();
    let block = manager.allocate(&(), 4 * MIB, 8).unwrap();
    let (exporter, other) = (Exporter::new().unwrap(), on_host(false).build().unwrap());
    let (shared, importer) =
        (manager.allocate(&(), MIB, 8).unwrap(), Importer::new(other.sub_pool(&()).unwrap()));
    // SAFETY: the blocks are ours, and hold only bytes.
    let export = unsafe {
        block.as_ptr().write_bytes(7, 4 * MIB);
        exporter.export(manager.registry(), shared.as_non_null()).unwrap()
    };
    let imported = importer.open(export.as_bytes()).unwrap();

    let mut inherited = Some((imported, export, exporter, shared, block, manager));
    assert!(succeeds(fork(|| drop(inherited.take()))));
    let (imported, export, _exporter, shared, block, manager) = inherited.unwrap();

    // SAFETY: these bytes were written.
    assert!(unsafe { std::slice::from_raw_parts(block.as_ptr(), 4 * MIB) } == vec![7; 4 * MIB]);
    drop(Importer::new(other.sub_pool(&()).unwrap()).open(export.as_bytes()).unwrap());
    drop((export, shared));
    manager.trim(0).unwrap();
    assert_eq!(manager.stats().pending, imported.size());
    manager.flush_log().unwrap();
    let mut log = String::new();
    file.rewind().and_then(|()| file.read_to_string(&mut log)).unwrap();
    let rows = |action| log.matches(action).count();
    assert_eq!([",begin,", ",allocate,", ",free,", ",close,"].map(rows), [1, 2, 1, 0]);
}

#[test]
fn a_child_goes_on_with_memory_that_it_has_a_copy_of_and_is_refused_the_rest() {
    let [copied, shared] = [false, true].map(|is_shared| on_host(is_shared).build().unwrap());
    let (rig, queue) = (Rig::virtual_arena(), Queue::running());
    let on_device = rig.manager();
    queue.cycle(&on_device, MIB);
    [&copied, &shared].into_iter().for_each(|manager| drop(manager.allocate(&(), 64, 8)));
    let mut inherited = Some((on_device.allocate(&0, MIB, 8).unwrap(), on_device, queue));
    assert!(succeeds(fork(|| {
        let (block, on_device, queue) = inherited.take().unwrap();
        rig.device.intercept(|call| panic!("{call:?}"));
        queue.stream.intercept(|call| panic!("{call:?}"));
        let before = (on_device.stats().provider_calls, queue.stream.fences_recorded());
        assert!(copied.allocate(&(), 64, 8).is_ok() && copied.allocate(&(), 8 * MIB, 8).is_ok());
        assert_eq!(kind(shared.allocate(&(), 64, 8)), Some(ErrorKind::Unsupported));
        assert_eq!(kind(on_device.allocate(&0, 64, 8)), Some(ErrorKind::Unsupported));
        drop((block, queue.handle));
        on_device.trim(0).unwrap();
        assert!(on_device.clone().close().errors.is_empty());
        assert_eq!((on_device.stats().provider_calls, queue.stream.fences_recorded()), before);
    })));
    assert!(shared.allocate(&(), 64, 8).is_ok());
}

#[test]
fn case_55_a_child_can_make_a_manager_whatever_other_threads_were_doing() {
    let use_a_manager = || {
        let (manager, queue) = (Rig::virtual_arena().manager(), Queue::running());
        queue.cycle(&manager, 64);
    };
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                std::thread::spawn(use_a_manager).join().unwrap();
            }
        });
        // The child's thread is new to the library, as the forking one never calls it.
        let all_succeed = (0..100).all(|_| succeeds(fork(use_a_manager)));
        is_over.store(true, Relaxed);
        assert!(all_succeed);
    });
}

#[test]
fn case_56_an_importer_gives_up_on_an_exporter_whose_worker_has_outlived_it() {
    let ((mut handles, mut sender), (mut go_on, mut tell)) =
        (std::io::pipe().unwrap(), std::io::pipe().unwrap());
    let exporter = fork(|| {
        let manager = on_host(true).build().unwrap();
        let block = manager.allocate(&(), MIB, 8).unwrap();
        // SAFETY: the block is ours, and holds only bytes.
        let export =
            unsafe { Exporter::new().unwrap().export(manager.registry(), block.as_non_null()) };
        sender.write_all(export.as_ref().unwrap().as_bytes()).unwrap();
        go_on.read_exact(&mut [0]).unwrap();
        fork(|| go_on.read_exact(&mut [0]).unwrap());
        // SAFETY: it ends this process, with nothing dropped.
        unsafe { libc::raise(libc::SIGKILL) };
    });
    // The read below then fails, and does not hang, if the exporter has died.
    drop(sender);
    let (mut handle, manager) = ([0; 24], on_host(false).build().unwrap());
    handles.read_exact(&mut handle).unwrap();
    let importer = Importer::new(manager.sub_pool(&()).unwrap());
    let opened = importer.open(&handle).unwrap();
    tell.write_all(&[0]).unwrap();
    assert!(!succeeds(exporter));

    let error = importer.open(&handle).unwrap_err();
    assert!(
        error.kind() == ErrorKind::InvalidHandle && error.to_string().contains("does not answer")
    );
    opened.close().unwrap();
    tell.write_all(&[0]).unwrap();
}

#[test]
fn case_57_a_threads_first_allocation_may_come_from_a_keys_destructor() {
    static HAS_ALLOCATED: AtomicBool = AtomicBool::new(false);

    unsafe extern "C" fn allocate(manager: *mut libc::c_void) {
        // SAFETY: the test keeps the manager until the thread has ended.
        let manager = unsafe { &*manager.cast::<Manager>() };
        let sizes = [64, MIB].map(|size| manager.allocate(&0, size, 8).is_ok());
        HAS_ALLOCATED.store(sizes == [true; 2], Relaxed);
    }
    let (manager, mut key) = (Rig::virtual_arena().manager(), 0);
    // SAFETY: the pointer is to a key.
    assert_eq!(unsafe { libc::pthread_key_create(&mut key, Some(allocate)) }, 0);
    // SAFETY: the key is valid.
    let set = || unsafe { libc::pthread_setspecific(key, (&raw const manager).cast()) };
    assert_eq!(std::thread::scope(|scope| scope.spawn(set).join().unwrap()), 0);
    assert!(HAS_ALLOCATED.load(Relaxed));
}
