//! Device work for the tests, through bindings that are not the provider's own.

use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicU32, Ordering};

use cudarc::driver::sys::*;
use subpool::providers::cuda::{Context, CudaStream};

#[track_caller]
pub fn succeed(result: CUresult) {
    assert_eq!(result, CUresult::CUDA_SUCCESS);
}

pub fn address(ptr: NonNull<u8>) -> u64 {
    ptr.addr().get() as u64
}

/// The first device, current on this thread, with the kernels loaded and a count of wrong words.
pub struct Gpu {
    pub context: Context,
    spin: CUfunction,
    check: CUfunction,
    poke: CUfunction,
    wrong: CUdeviceptr,
}

impl Gpu {
    pub fn open() -> Self {
        let context = Context::primary(0).unwrap();
        let (mut module, [mut spin, mut check, mut poke], mut wrong) =
            (null_mut(), [null_mut(); 3], 0);
        // SAFETY: the context is valid, the source ends in a zero, and the rest are outputs.
        unsafe {
            succeed(cuCtxSetCurrent(context.as_raw().cast()));
            succeed(cuModuleLoadData(
                &mut module,
                concat!(include_str!("kernels.ptx"), "\0").as_ptr().cast(),
            ));
            succeed(cuModuleGetFunction(&mut spin, module, c"spin".as_ptr()));
            succeed(cuModuleGetFunction(&mut check, module, c"check".as_ptr()));
            succeed(cuModuleGetFunction(&mut poke, module, c"poke".as_ptr()));
            succeed(cuMemAlloc_v2(&mut wrong, 8));
            succeed(cuMemsetD8_v2(wrong, 0, 8));
            succeed(cuCtxSynchronize());
        }
        Self { context, spin, check, poke, wrong }
    }

    /// # Safety
    ///
    /// The arguments suit the kernel.
    unsafe fn launch<const N: usize>(
        kernel: CUfunction,
        threads: u32,
        stream: &CudaStream,
        mut arguments: [u64; N],
    ) {
        let mut pointers = arguments.each_mut().map(|argument| (&raw mut *argument).cast());
        // SAFETY: the caller's promise.
        succeed(unsafe {
            cuLaunchKernel(
                kernel,
                1,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream.as_raw().cast(),
                pointers.as_mut_ptr(),
                null_mut(),
            )
        });
    }

    pub fn spin(&self, stream: &CudaStream, micros: u64) {
        // SAFETY: the kernel takes one number.
        unsafe { Self::launch(self.spin, 1, stream, [micros * 1000]) }
    }

    /// # Safety
    ///
    /// The words are device memory until the work has run.
    pub unsafe fn fill(&self, stream: &CudaStream, ptr: NonNull<u8>, words: usize, pattern: u32) {
        // SAFETY: the caller's promise.
        succeed(unsafe { cuMemsetD32Async(address(ptr), pattern, words, stream.as_raw().cast()) });
    }

    /// # Safety
    ///
    /// As for [`Self::fill`].
    pub unsafe fn check(&self, stream: &CudaStream, ptr: NonNull<u8>, words: usize, pattern: u32) {
        // SAFETY: the caller's promise.
        unsafe {
            Self::launch(
                self.check,
                1024,
                stream,
                [address(ptr), words as u64, pattern.into(), self.wrong],
            )
        }
    }

    /// # Safety
    ///
    /// The byte is device memory that nothing needs, until the work has run.
    pub unsafe fn poke(&self, stream: &CudaStream, at: u64) {
        // SAFETY: the caller's promise.
        unsafe { Self::launch(self.poke, 1, stream, [at]) }
    }

    /// Waits for all work, and returns how many words the checks found wrong.
    pub fn wrong_words(&self) -> u64 {
        let mut wrong = 0_u64;
        // SAFETY: both ends are 8 bytes long.
        unsafe {
            succeed(cuCtxSynchronize());
            succeed(cuMemcpyDtoH_v2((&raw mut wrong).cast(), self.wrong, 8));
        }
        wrong
    }
}

/// Holds up a stream's later work, until it is dropped.
pub struct Stall(&'static AtomicU32);

impl Stall {
    pub fn new(stream: &CudaStream) -> Self {
        let mut flag = null_mut();
        // SAFETY: the word is pinned, and is never freed.
        unsafe {
            succeed(cuMemHostAlloc(&mut flag, 4, CU_MEMHOSTALLOC_DEVICEMAP));
            flag.cast::<u32>().write(0);
            succeed(cuStreamWaitValue32_v2(stream.as_raw().cast(), flag.addr() as u64, 1, 0));
            Self(AtomicU32::from_ptr(flag.cast()))
        }
    }
}

impl Drop for Stall {
    fn drop(&mut self) {
        self.0.store(1, Ordering::SeqCst);
    }
}
