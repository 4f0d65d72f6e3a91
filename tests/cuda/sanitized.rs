//! Kernels under NVIDIA's compute-sanitizer.

use std::process::Command;
use std::sync::Arc;

use subpool::providers::cuda::CudaStream;
use subpool::{MemoryType, StreamHandle};

use crate::gpu::{Gpu, address};
use crate::{MIB, builder};

const MARK: &str = "SUBPOOL_TEST_FAULT";
const TEST: &str = "sanitized::compute_sanitizer_reports_a_kernels_stray_write";

/// Writes the last bytes of blocks in recycled memory, and then commits `fault` on one of `size` bytes.
fn write(fault: &str, size: usize) {
    let gpu = Gpu::open();
    let stream = Arc::new(CudaStream::new(&gpu.context).unwrap());
    let order = StreamHandle::register(stream.clone());
    let provider = gpu.context.provider(MemoryType::Device);
    let manager = builder(Default::default(), provider).build().unwrap();
    let pool = manager.sub_pool(&0).unwrap();
    // SAFETY: each block is freed once, and a stray write lands in the pool's idle memory.
    unsafe {
        for size in [8 * MIB, 1000, 256, 4 * MIB, 32 * MIB] {
            let block = pool.allocate_async(size, 256, &order).unwrap();
            gpu.poke(&stream, address(block) + size as u64 - 1);
            pool.free_async(block, &order).unwrap();
        }
        let block = pool.allocate_async(size, 256, &order).unwrap();
        gpu.poke(&stream, address(block) + size as u64 - u64::from(fault != "overflow"));
        pool.free_async(block, &order).unwrap();
        if fault == "use-after-free" {
            gpu.poke(&stream, address(block));
        }
    }
    gpu.wrong_words();
}

#[test]
#[ignore = "needs an NVIDIA GPU, and compute-sanitizer"]
fn compute_sanitizer_reports_a_kernels_stray_write() {
    if let Ok(task) = std::env::var(MARK) {
        let (fault, size) = task.split_once(' ').unwrap();
        return write(fault, size.parse().unwrap());
    }
    let tasks = ["none 1000", "overflow 1000", "overflow 4194304", "use-after-free 4194304"];
    for task in tasks {
        let output = Command::new("compute-sanitizer")
            .args(["--error-exitcode", "1", "--report-api-errors", "no"])
            .arg(std::env::current_exe().unwrap())
            .args(["--ignored", "--exact", TEST])
            .env(MARK, task)
            .output()
            .unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        let is_faulty = !task.starts_with("none");
        let seen =
            (report.contains("Invalid __global__ write of size 1"), !output.status.success());
        assert_eq!(seen, (is_faulty, is_faulty), "{task}: {report}");
    }
}
