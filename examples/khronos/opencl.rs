//! OpenCL's shared virtual memory in a pool, allocated and freed in the order of a command queue.

use std::ffi::c_void;
use std::ptr::{NonNull, null, null_mut};

use cl3::{command_queue, context, device, event, memory, platform};
use subpool::strategies::Arena;
use subpool::testing::StreamConformance;
use subpool::{
    Capabilities, Error, ErrorKind, Fence, MemoryType, PoolManager, Provider, RegionRequest,
    Stream, StreamHandle, SubPool,
};

/// An OpenCL object. Any thread may use one.
#[derive(Clone, Copy)]
struct Handle(*mut c_void);

// SAFETY: OpenCL's calls are thread-safe.
unsafe impl Send for Handle {}
// SAFETY: as for `Send`.
unsafe impl Sync for Handle {}

fn failed(code: i32) -> Error {
    Error::new(ErrorKind::Provider, "an OpenCL call failed").with_code(code.into())
}

/// A context's shared virtual memory.
struct Svm(Handle);

// SAFETY: `clSVMAlloc` gives distinct memory, with the alignment of OpenCL's largest type.
unsafe impl Provider for Svm {
    fn capabilities(&self) -> Capabilities {
        Capabilities::new(MemoryType::Shared).with_max_align(128)
    }

    fn allocate(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
        // SAFETY: the context is valid.
        let base = unsafe {
            memory::svm_alloc(
                self.0.0,
                memory::CL_MEM_READ_WRITE,
                request.size(),
                request.align() as u32,
            )
        };
        base.ok()
            .and_then(|base| NonNull::new(base.cast()))
            .ok_or_else(|| Error::new(ErrorKind::OutOfMemory, "clSVMAlloc failed"))
    }

    unsafe fn free(&self, base: NonNull<u8>, _: RegionRequest) -> Result<(), Error> {
        // SAFETY: the caller vouches for the region.
        unsafe { memory::svm_free(self.0.0, base.as_ptr().cast()) }.map_err(failed)
    }
}

struct Event(Handle);

// SAFETY: a marker completes after the commands before it.
unsafe impl Fence for Event {
    fn is_complete(&self) -> Result<bool, Error> {
        match event::get_event_info(self.0.0, event::CL_EVENT_COMMAND_EXECUTION_STATUS)
            .map_err(failed)?
            .to_int()
        {
            status @ ..0 => Err(failed(status)),
            status => Ok(status == event::CL_COMPLETE),
        }
    }

    fn wait(&self) -> Result<(), Error> {
        event::wait_for_events(&[self.0.0]).map_err(failed)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours. OpenCL keeps it for the commands that need it.
        let _ = unsafe { event::release_event(self.0.0) };
    }
}

/// An in-order command queue.
#[derive(Clone, Copy)]
struct Queue(Handle);

impl Queue {
    fn wait_for_event(self, event: Handle) -> Result<(), Error> {
        // SAFETY: the queue and the event are valid.
        let barrier =
            unsafe { command_queue::enqueue_barrier_with_wait_list(self.0.0, 1, &event.0) };
        barrier.map(|barrier| drop(Event(Handle(barrier)))).map_err(failed)
    }
}

// SAFETY: the queue runs its commands in order.
unsafe impl Stream for Queue {
    fn record(&self) -> Result<Box<dyn Fence>, Error> {
        // SAFETY: the queue is valid.
        let marker = unsafe { command_queue::enqueue_marker_with_wait_list(self.0.0, 0, null()) };
        let marker = Event(Handle(marker.map_err(failed)?));
        command_queue::flush(self.0.0).map_err(failed)?;
        Ok(Box::new(marker))
    }

    fn wait_for(&self, fence: &dyn Fence) -> Result<(), Error> {
        let foreign = || Error::new(ErrorKind::Unsupported, "the fence is not OpenCL's");
        self.wait_for_event(fence.downcast_ref::<Event>().ok_or_else(foreign)?.0)
    }
}

/// Holds up a queue until it is dropped.
struct Stall(Event);

impl Drop for Stall {
    fn drop(&mut self) {
        let _ = event::set_user_event_status(self.0.0.0, event::CL_COMPLETE);
    }
}

/// Queues a fill of a new block, a copy of it to `result`, and its free.
fn compute(
    manager: &PoolManager<(), Arena, Svm>,
    (queue, stream): (Queue, &StreamHandle),
    word: u32,
    result: &mut [u32],
) -> Result<(), Error> {
    let size = size_of_val(result);
    let block = manager.allocate_async(&(), size, 128, stream)?;
    let (ptr, pattern) = (block.as_ptr().cast(), (&raw const word).cast());
    // SAFETY: the block has `size` bytes, and the caller keeps `result` until the queue has finished.
    unsafe {
        let fill = command_queue::enqueue_svm_mem_fill(queue.0.0, ptr, pattern, 4, size, 0, null());
        drop(Event(Handle(fill.map_err(failed)?)));
        let copy = command_queue::enqueue_svm_mem_cpy(
            queue.0.0,
            0,
            result.as_mut_ptr().cast(),
            ptr,
            size,
            0,
            null(),
        );
        drop(Event(Handle(copy.map_err(failed)?)));
        manager.free_async(block, stream)
    }
}

fn main() -> Result<(), Error> {
    let none = || Error::new(ErrorKind::Unsupported, "there is no OpenCL device");
    let platform = *platform::get_platform_ids().map_err(failed)?.first().ok_or_else(none)?;
    let device = *device::get_device_ids(platform, device::CL_DEVICE_TYPE_ALL)
        .map_err(failed)?
        .first()
        .ok_or_else(none)?;
    let context =
        Handle(context::create_context(&[device], null(), None, null_mut()).map_err(failed)?);
    let new_queue = || {
        // SAFETY: the context has the device. The example keeps both, and its queues, to its end.
        let queue = unsafe {
            command_queue::create_command_queue_with_properties(context.0, device, null())
        };
        Queue(Handle(queue.expect("a queue can be made")))
    };
    let stall = |queue: &Queue| {
        let gate = Handle(event::create_user_event(context.0).expect("an event can be made"));
        queue.wait_for_event(gate).expect("a queue can wait");
        Stall(Event(gate))
    };
    StreamConformance::new(new_queue, stall).run();

    let manager = PoolManager::builder(move |()| Ok(SubPool::new(Svm(context)))).build()?;
    let queues = [new_queue(), new_queue()];
    let streams = queues.map(StreamHandle::register);
    let mut results: Vec<_> = (0..400).map(|index| vec![0; 32 << (index % 13)]).collect();
    // The first queue runs nothing until the end, so the second must never get its memory.
    let held = stall(&queues[0]);
    for (index, result) in results.iter_mut().enumerate() {
        compute(&manager, (queues[index % 2], &streams[index % 2]), index as u32, result)?;
    }
    drop(held);
    streams.iter().try_for_each(StreamHandle::synchronize)?;
    assert!((0..).zip(&results).all(|(index, result)| result.iter().all(|&word| word == index)));
    println!(
        "400 blocks took {} allocations, and moved their data rightly.",
        manager.stats().provider_allocations
    );
    assert!(manager.close().is_clean());
    Ok(())
}
