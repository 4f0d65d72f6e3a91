//! Device memory in a second process.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};

use subpool::providers::cuda::CudaStream;
use subpool::sharing::{Exporter, Importer};
use subpool::{MemoryType, SubPoolHandle};

use crate::gpu::Gpu;
use crate::{MIB, builder};

const MARK: &str = "SUBPOOL_TEST_IMPORTER";
const TEST: &str = "sharing::a_second_process_reads_and_killing_it_frees_the_hold";
const SIZES: [usize; 3] = [1024, 2048, 9 * MIB];

/// Reports how many words are wrong, and waits to be killed with the blocks open.
fn import(gpu: &Gpu, stream: &CudaStream, pool: SubPoolHandle, length: usize) {
    let (importer, mut handle) = (Importer::new(pool), vec![0; length]);
    let _blocks = SIZES.map(|size| {
        std::io::stdin().read_exact(&mut handle).unwrap();
        importer.open(&handle).unwrap().close().unwrap();
        let block = importer.open(&handle).unwrap();
        // SAFETY: the block stays open.
        unsafe { gpu.check(stream, block.as_non_null(), size / 4, size as u32) };
        block
    });
    eprintln!("{} wrong", gpu.wrong_words());
    std::io::stdin().read_exact(&mut handle).unwrap();
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_second_process_reads_and_killing_it_frees_the_hold() {
    let gpu = Gpu::open();
    let stream = CudaStream::new(&gpu.context).unwrap();
    for is_virtual in [true, false] {
        let provider = gpu.context.provider(MemoryType::Device).with_virtual_memory(is_virtual);
        let (manager, exporter) =
            (builder(Default::default(), provider).build().unwrap(), Exporter::new().unwrap());
        if let Ok(length) = std::env::var(MARK) {
            return import(&gpu, &stream, manager.sub_pool(&0).unwrap(), length.parse().unwrap());
        }
        let blocks = SIZES.map(|size| (manager.allocate(&0, size, 256).unwrap(), size));
        // SAFETY: the blocks are ours, and outlast this work.
        let handles = blocks.each_ref().map(|(block, size)| unsafe {
            gpu.fill(&stream, block.as_non_null(), size / 4, *size as u32);
            exporter.export(manager.registry(), block.as_non_null()).unwrap()
        });
        assert_eq!(gpu.wrong_words(), 0);

        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args(["--ignored", "--nocapture", "--exact", TEST])
            .env(MARK, handles[0].as_bytes().len().to_string());
        let mut child = command
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        handles
            .iter()
            .for_each(|handle| child.stdin.as_mut().unwrap().write_all(handle.as_bytes()).unwrap());
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
        assert_eq!(lines.next().unwrap(), "0 wrong", "{:?}", lines.collect::<Vec<_>>());
        drop((blocks, handles));
        manager.trim(0).unwrap();
        assert!(manager.stats().pending >= SIZES.iter().sum());

        child.kill().unwrap();
        child.wait().unwrap();
        while manager.stats().reserved > 0 {
            manager.trim(0).unwrap();
        }
        assert!(manager.close().is_clean());
    }
}
