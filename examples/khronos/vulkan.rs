//! Vulkan buffers in pooled `VkDeviceMemory`: a block is a handle and an offset.

use std::sync::Arc;

use ash::vk;
use subpool::providers::{Pointerless, RegionFactory};
use subpool::strategies::Arena;
use subpool::{Block, Capabilities, Error, ErrorKind, MemoryType, PoolManager, SubPool};

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

/// One memory type of a device. This and the mapping are the whole adapter.
struct Heap {
    device: Arc<ash::Device>,
    memory_type: u32,
}

impl RegionFactory for Heap {
    type Region = vk::DeviceMemory;

    fn capabilities(&self) -> Capabilities {
        Capabilities::new(MemoryType::Device)
    }

    fn create(&self, size: usize) -> Result<vk::DeviceMemory, Error> {
        let info = vk::MemoryAllocateInfo::default()
            .allocation_size(size as u64)
            .memory_type_index(self.memory_type);
        // SAFETY: the type is one of the device's.
        unsafe { self.device.allocate_memory(&info, None) }.map_err(|code| {
            let is_full = code == vk::Result::ERROR_OUT_OF_DEVICE_MEMORY;
            let kind = if is_full { ErrorKind::OutOfMemory } else { ErrorKind::Provider };
            Error::new(kind, "vkAllocateMemory failed").with_code(code.as_raw().into())
        })
    }

    fn destroy(&self, memory: &vk::DeviceMemory, _: usize) -> Result<(), Error> {
        // SAFETY: the memory is ours, and its buffers have gone with their blocks.
        unsafe { self.device.free_memory(*memory, None) };
        Ok(())
    }
}

/// The key is the index of a memory type.
type Manager = PoolManager<u32, Arena, Pointerless<Heap>>;

struct Buffer {
    device: Arc<ash::Device>,
    handle: vk::Buffer,
    size: u64,
    memory: vk::DeviceMemory,
    block: Block,
}

impl Buffer {
    fn new(
        device: &Arc<ash::Device>,
        manager: &Manager,
        memory_type: u32,
        size: u64,
    ) -> Outcome<Self> {
        let usage = vk::BufferUsageFlags::TRANSFER_SRC | vk::BufferUsageFlags::TRANSFER_DST;
        // SAFETY: the block has the size and the alignment that the buffer needs.
        unsafe {
            let handle = device
                .create_buffer(&vk::BufferCreateInfo::default().size(size).usage(usage), None)?;
            let needs = device.get_buffer_memory_requirements(handle);
            let block =
                manager.allocate(&memory_type, needs.size as usize, needs.alignment as usize)?;
            let memory = *block.attachment().ok_or("the block has no memory")?;
            device.bind_buffer_memory(handle, memory, block.offset() as u64)?;
            Ok(Self { device: device.clone(), handle, size, memory, block })
        }
    }

    /// # Safety
    ///
    /// The memory is visible to the host and coherent, and the device has filled it and is idle.
    unsafe fn is_full_of(&self, word: u32) -> Outcome<bool> {
        // SAFETY: the caller's promise.
        unsafe {
            let start = self.device.map_memory(
                self.memory,
                self.block.offset() as u64,
                self.size,
                Default::default(),
            )?;
            let is_full = std::slice::from_raw_parts(start.cast::<u32>(), self.size as usize / 4)
                .iter()
                .all(|&other| other == word);
            self.device.unmap_memory(self.memory);
            Ok(is_full)
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the example drops buffers only while the device is idle.
        unsafe { self.device.destroy_buffer(self.handle, None) }
    }
}

/// Fills each pair's first buffer with its index, copies that to the second, and waits.
///
/// # Safety
///
/// The buffers are the device's, which has a queue of family 0.
unsafe fn fill_and_copy(device: &ash::Device, pairs: &[[Buffer; 2]]) -> Outcome<()> {
    // SAFETY: the caller's promise, and barriers order the writes before their reads.
    unsafe {
        let pool = device.create_command_pool(&Default::default(), None)?;
        let commands = device.allocate_command_buffers(
            &vk::CommandBufferAllocateInfo::default().command_pool(pool).command_buffer_count(1),
        )?;
        let barrier = |stage, access| {
            let barrier = vk::MemoryBarrier::default()
                .src_access_mask(vk::AccessFlags::TRANSFER_WRITE)
                .dst_access_mask(access);
            device.cmd_pipeline_barrier(
                commands[0],
                vk::PipelineStageFlags::TRANSFER,
                stage,
                Default::default(),
                &[barrier],
                &[],
                &[],
            );
        };
        device.begin_command_buffer(commands[0], &Default::default())?;
        for (index, [from, _]) in (0..).zip(pairs) {
            device.cmd_fill_buffer(commands[0], from.handle, 0, from.size, index);
        }
        barrier(vk::PipelineStageFlags::TRANSFER, vk::AccessFlags::TRANSFER_READ);
        for [from, to] in pairs {
            device.cmd_copy_buffer(
                commands[0],
                from.handle,
                to.handle,
                &[vk::BufferCopy::default().size(from.size)],
            );
        }
        barrier(vk::PipelineStageFlags::HOST, vk::AccessFlags::HOST_READ);
        device.end_command_buffer(commands[0])?;
        device.queue_submit(
            device.get_device_queue(0, 0),
            &[vk::SubmitInfo::default().command_buffers(&commands)],
            vk::Fence::null(),
        )?;
        device.device_wait_idle()?;
        device.destroy_command_pool(pool, None);
    }
    Ok(())
}

fn run(device: &Arc<ash::Device>, memory_type: u32) -> Outcome<()> {
    let theirs = device.clone();
    let manager = Manager::builder(move |&memory_type| {
        Ok(SubPool::new(Pointerless::new(Heap { device: theirs.clone(), memory_type })))
    })
    // A device may allow only 4,096 allocations.
    .smallest_region(16 << 20)
    .build()?;

    let mut pairs = Vec::new();
    for round in 0..3 {
        for index in 0..200 {
            let new =
                || Buffer::new(device, &manager, memory_type, (4 << (index % 17)) + 4 * round);
            pairs.push([new()?, new()?]);
        }
        // SAFETY: the type is visible to the host and coherent, and the device is idle after the copies.
        unsafe {
            fill_and_copy(device, &pairs)?;
            for (index, [_, to]) in (0..).zip(&pairs) {
                assert!(to.is_full_of(index)?, "buffer {index} has wrong data");
            }
        }
        pairs.retain(|[from, _]| from.size % 3 == 0);
    }
    println!(
        "1,200 buffers took {} allocations, and moved their data rightly.",
        manager.stats().provider_allocations
    );
    drop(pairs);
    assert!(manager.close().is_clean());
    Ok(())
}

fn main() -> Outcome<()> {
    // SAFETY: each object is used only while it and its parents live.
    unsafe {
        let entry = ash::Entry::load()?;
        let instance = entry.create_instance(&Default::default(), None)?;
        let physical =
            *instance.enumerate_physical_devices()?.first().ok_or("there is no Vulkan device")?;
        let wanted = vk::MemoryPropertyFlags::HOST_VISIBLE | vk::MemoryPropertyFlags::HOST_COHERENT;
        let memory = instance.get_physical_device_memory_properties(physical);
        let index = memory
            .memory_types_as_slice()
            .iter()
            .position(|memory| memory.property_flags.contains(wanted));
        let queues = [vk::DeviceQueueCreateInfo::default().queue_priorities(&[1.0])];
        let device = Arc::new(instance.create_device(
            physical,
            &vk::DeviceCreateInfo::default().queue_create_infos(&queues),
            None,
        )?);
        run(&device, index.ok_or("no memory is visible to the host")? as u32)?;
        device.destroy_device(None);
        instance.destroy_instance(None);
    }
    Ok(())
}
