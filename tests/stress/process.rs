//! Processes with limits, and threads that end oddly.

use std::ffi::c_void;
use std::process::Command;
use std::ptr::NonNull;
use std::thread;

use subpool::providers::Host;
use subpool::strategies::{AnyConfig, AnyStrategy};
use subpool::{Block, Builder, Contents, ErrorKind, PoolManager, SubPool};

use crate::common::*;
use crate::heap;

/// Runs `body` in a process of its own, as the test `name` of this file.
fn in_child_process(name: &str, body: impl FnOnce()) {
    const MARK: &str = "SUBPOOL_TEST_CHILD";
    if std::env::var_os(MARK).is_some() {
        return body();
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    let output =
        child.args(["--exact", &format!("process::{name}")]).env(MARK, "1").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
}

fn limit_addresses(bytes: usize) {
    let limit = libc::rlimit { rlim_cur: bytes as u64, rlim_max: bytes as u64 };
    // SAFETY: the pointer is to a limit.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
}

#[test]
fn few_addresses_serve_a_small_key_and_a_large_one() {
    in_child_process("few_addresses_serve_a_small_key_and_a_large_one", || {
        limit_addresses(3 * GIB);
        for Rig { config, .. } in Rig::all() {
            let mapping = move |_: &u8| Ok(SubPool::with(config.clone(), Host::new()));
            let manager = PoolManager::<_, AnyStrategy, _>::builder(mapping).build().unwrap();
            let _both = [(0, 64), (1, 3 * GIB / 2)]
                .map(|(key, size)| manager.allocate(&key, size, 8).unwrap());
        }
    });
}

#[test]
fn few_addresses_suffice_to_refuse_terabytes() {
    in_child_process("few_addresses_suffice_to_refuse_terabytes", || {
        limit_addresses(2 * GIB);
        for rig in Rig::all().map(|rig| rig.with_capacity(GIB)) {
            assert_eq!(
                kind(rig.manager().allocate(&0, 4096 * GIB, 8)),
                Some(ErrorKind::OutOfMemory)
            );
        }
    });
}

/// Makes `membarrier` fail in this thread and those that it starts, as some sandboxes do.
fn forbid_membarrier() {
    use libc::*;

    let step = |code: u32, skipped, k| sock_filter { code: code as u16, jt: 0, jf: skipped, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, 1, SYS_membarrier as u32),
        step(BPF_RET | BPF_K, 0, SECCOMP_RET_ERRNO | ENOSYS as u32),
        step(BPF_RET | BPF_K, 0, SECCOMP_RET_ALLOW),
    ];
    let program = sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the pointer is to a program, which the kernel copies.
    unsafe {
        assert_eq!(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
        assert_eq!(syscall(SYS_membarrier, 0, 0, 0), -1);
    }
}

/// Threads allocate and free while another keeps breaking into their caches.
fn contend(manager: &Manager) {
    let work = || {
        for round in 0..50_000 {
            let pair = [(); 2].map(|()| manager.allocate(&0, 64 << (round % 12), 8).unwrap());
            assert_ne!(pair[0].as_ptr(), pair[1].as_ptr());
        }
    };
    thread::scope(|scope| {
        let threads = [(); 2].map(|()| scope.spawn(work));
        work();
        while !threads.iter().all(|thread| thread.is_finished()) {
            manager.trim(0).unwrap();
        }
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
    subpool::testing::check_invariants(manager);
    assert_eq!(manager.stats().used, 0);
}

#[test]
fn locks_work_without_membarrier() {
    in_child_process("locks_work_without_membarrier", || {
        forbid_membarrier();
        contend(&Rig::virtual_arena().manager());
    });
}

#[test]
fn locks_work_when_membarrier_goes_after_they_are_biased() {
    in_child_process("locks_work_when_membarrier_goes_after_they_are_biased", || {
        let manager = Rig::virtual_arena().manager();
        (0..2000).for_each(|round| drop(manager.allocate(&0, 64 << (round % 12), 8)));
        forbid_membarrier();
        contend(&manager);
    });
}

#[test]
fn threads_that_only_free_as_they_end_leave_no_metadata() {
    unsafe extern "C" fn free_block(block: *mut c_void) {
        // SAFETY: it is the box that the thread left under the key.
        drop(unsafe { Box::from_raw(block.cast::<Block>()) });
    }

    let (_turn, manager, mut key) = (heap::take_turn(), Rig::virtual_arena().manager(), 0);
    // SAFETY: the pointer is to a key.
    assert_eq!(unsafe { libc::pthread_key_create(&mut key, Some(free_block)) }, 0);
    let bytes_after = |threads| {
        for _ in 0..threads {
            let block = Box::new(manager.allocate(&0, 64, 8).unwrap());
            // SAFETY: the key is valid, and its destructor takes a box.
            let leave =
                move || unsafe { libc::pthread_setspecific(key, Box::into_raw(block).cast()) };
            assert_eq!(thread::spawn(leave).join().unwrap(), 0);
        }
        heap::bytes()
    };
    let (early, late) = (bytes_after(1000), bytes_after(9000));
    assert!(late <= early + 16 * KIB, "{early} bytes grew to {late}");
    assert_eq!(manager.stats().used, 0);
}

fn on_host(config: AnyConfig) -> Builder<(), AnyStrategy, Host> {
    PoolManager::builder(move |()| Ok(SubPool::with(config.clone(), Host::new())))
}

/// The process's addresses and its resident memory, in bytes.
fn footprint() -> [usize; 2] {
    let text = std::fs::read_to_string("/proc/self/statm").unwrap();
    // SAFETY: it only reads a setting.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    [0, 1].map(|field| text.split(' ').nth(field).unwrap().parse::<usize>().unwrap() * page)
}

#[test]
fn case_46_the_copy_of_sleeping_contents_leaves_the_process_at_each_wake() {
    in_child_process(
        "case_46_the_copy_of_sleeping_contents_leaves_the_process_at_each_wake",
        || {
            let manager = on_host(AnyConfig::default()).may_sleep(true).build().unwrap();
            let (pool, mut own) = (manager.sub_pool(&()).unwrap(), Vec::new());
            let block = pool.allocate(128 * MIB, 8).unwrap();
            // SAFETY: the block is ours.
            unsafe { block.as_ptr().write_bytes(1, 128 * MIB) };
            let [_, awake] = footprint();
            for _ in 0..3 {
                // SAFETY: the block is not used before the wake.
                unsafe { pool.sleep(Contents::Keep) }.unwrap();
                own.extend((0..100).map(|_| vec![1_u8; 10_000]));
                pool.wake().unwrap();
                assert!(footprint()[1] < awake + 16 * MIB, "{:?} after {awake}", footprint());
            }
        },
    );
}

#[test]
fn case_60_small_blocks_fill_few_addresses_and_get_an_error() {
    in_child_process("case_60_small_blocks_fill_few_addresses_and_get_an_error", || {
        limit_addresses(footprint()[0] + 96 * MIB);
        for (size, Rig { config, .. }) in
            [8, 256].into_iter().flat_map(|size| Rig::all().take(3).map(move |rig| (size, rig)))
        {
            // Each block leads to the one before, so that the test itself needs no memory.
            let (manager, mut last) = (on_host(config).build().unwrap(), None::<NonNull<u8>>);
            let error = loop {
                match manager.allocate_raw(&(), size, 8) {
                    // SAFETY: the block is ours, and has room for a pointer.
                    Ok(ptr) => unsafe { ptr.cast().write(last.replace(ptr)) },
                    Err(error) => break error,
                }
            };
            assert!(
                error.kind() == ErrorKind::OutOfMemory && manager.stats().used > 32 * MIB,
                "{error}"
            );
            while let Some(ptr) = last {
                // SAFETY: the block is ours, and was written above.
                unsafe {
                    last = ptr.cast().read();
                    manager.free(ptr).unwrap();
                }
            }
        }
    });
}
