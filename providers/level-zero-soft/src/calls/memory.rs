//! Calls about allocations, residency and virtual memory.

use std::ffi::c_void;
use std::fs::File;
use std::os::fd::{BorrowedFd, RawFd};

use level_zero_sys::*;

use super::calls;
use crate::contents::DEVICE_ADDRESSES;
use crate::driver::{Driver, Failure, Handle, Outcome, device_handle, device_index, require};
use crate::memory::{Extent, MAX_ALLOCATION, MEMORIES, TOTAL_MEMORY, page_size};

/// # Safety
///
/// `next` is null, or points to a descriptor.
unsafe fn allocate(
    driver: &mut Driver,
    extent: Extent,
    align: usize,
    next: *const c_void,
) -> Outcome<usize> {
    require(extent.size > 0, "the size is zero")?;
    require((extent.ordinal as usize) < MEMORIES, "no such memory")?;
    // SAFETY: every descriptor starts with its type, and this type has these flags.
    let is_relaxed = unsafe {
        next.cast::<u32>().as_ref() == Some(&ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC)
            && (*next.cast::<ze_relaxed_allocation_limits_exp_desc_t>()).flags
                == ZE_RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE
    };
    if extent.size > if is_relaxed { TOTAL_MEMORY } else { MAX_ALLOCATION } {
        return Err(Failure::Code(ZE_RESULT_ERROR_UNSUPPORTED_SIZE));
    }
    driver.memory.allocate(extent, align, driver.settings.capacity)
}

fn residency(driver: &mut Driver, start: usize, size: usize) -> Outcome<&mut u32> {
    let end = start.saturating_add(size);
    let found = driver.memory.find(start).filter(|&(_, extent_end)| end <= extent_end);
    Ok(&mut found.ok_or(Failure::Misuse("this is not in one allocation or mapping"))?.0.resident)
}

calls! {
    fn zeMemAllocHost(
        driver,
        _: Handle,
        desc: &ze_host_mem_alloc_desc_t,
        size: usize,
        align: usize,
        start: &mut usize,
    ) {
        let extent = Extent { size, memory_type: ZE_MEMORY_TYPE_HOST, ..Extent::default() };
        // SAFETY: `pNext` is as the specification says.
        *start = unsafe { allocate(driver, extent, align, desc.pNext) }?;
        Ok(())
    }

    fn zeMemAllocDevice(
        driver,
        _: Handle,
        desc: &ze_device_mem_alloc_desc_t,
        size: usize,
        align: usize,
        device: Handle,
        start: &mut usize,
    ) {
        let (memory_type, device) = (ZE_MEMORY_TYPE_DEVICE, Some(device_index(device)?));
        let ordinal = desc.ordinal;
        let extent = Extent { size, memory_type, device, ordinal, ..Extent::default() };
        // SAFETY: `pNext` is as the specification says.
        *start = unsafe { allocate(driver, extent, align, desc.pNext) }?;
        Ok(())
    }

    fn zeMemAllocShared(
        driver,
        _: Handle,
        desc: &ze_device_mem_alloc_desc_t,
        _: &ze_host_mem_alloc_desc_t,
        size: usize,
        align: usize,
        device: Handle,
        start: &mut usize,
    ) {
        let memory_type = ZE_MEMORY_TYPE_SHARED;
        let device = (device != 0).then(|| device_index(device)).transpose()?;
        let ordinal = desc.ordinal;
        let extent = Extent { size, memory_type, device, ordinal, ..Extent::default() };
        // SAFETY: `pNext` is as the specification says.
        *start = unsafe { allocate(driver, extent, align, desc.pNext) }?;
        Ok(())
    }

    fn zeMemFree(driver, _: Handle, start: usize) {
        let range = driver.memory.allocation(start)?;
        require(!driver.queues.touches(&range), "queued work uses the memory")?;
        driver.memory.free(range);
        Ok(())
    }

    fn zeMemFreeExt(driver, _: Handle, desc: &ze_memory_free_ext_desc_t, start: usize) {
        if desc.freePolicy & driver.settings.free_policies == 0 {
            return Err(Failure::Code(ZE_RESULT_ERROR_UNSUPPORTED_FEATURE));
        }
        let range = driver.memory.allocation(start)?;
        if desc.freePolicy == ZE_DRIVER_MEMORY_FREE_POLICY_EXT_FLAG_BLOCKING_FREE {
            driver.queues.run_all(&mut driver.memory)?;
            if driver.queues.touches(&range) {
                return Err(Failure::Blocked);
            }
        }
        driver.memory.defer_free(range);
        driver.memory.finish_deferred(|range| driver.queues.touches(range));
        Ok(())
    }

    fn zeMemGetAllocProperties(
        driver,
        _: Handle,
        address: usize,
        properties: &mut ze_memory_allocation_properties_t,
        device: Option<&mut Handle>,
    ) {
        let found = driver.memory.find(address).map(|(it, _)| (it.memory_type, it.device));
        let (memory_type, index) = found.unwrap_or((ZE_MEMORY_TYPE_UNKNOWN, None));
        properties.r#type = memory_type;
        if let Some(&mut ref mut device) = device {
            *device = index.map_or(0, device_handle);
        }
        Ok(())
    }

    fn zeMemGetIpcHandle(driver, _: Handle, start: usize, handle: &mut ze_ipc_mem_handle_t) {
        let range = driver.memory.allocation(start)?;
        if start < DEVICE_ADDRESSES {
            return Err(Failure::Code(ZE_RESULT_ERROR_UNSUPPORTED_FEATURE));
        }
        let exported = driver.memory.contents.export(range);
        let descriptor = exported.map_err(|_| Failure::Code(ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY))?;
        // Intel's driver writes the number twice, to see whether the importer has changed the first.
        handle.data[..8].copy_from_slice([descriptor.to_ne_bytes(); 2].as_flattened());
        Ok(())
    }

    fn zeMemPutIpcHandle(_, _: Handle, _: ze_ipc_mem_handle_t) {
        Ok(())
    }

    fn zeMemOpenIpcHandle(
        driver,
        _: Handle,
        device: Handle,
        handle: ze_ipc_mem_handle_t,
        _: u32,
        start: &mut usize,
    ) {
        device_index(device)?;
        let raw = RawFd::from_ne_bytes(std::array::from_fn(|index| handle.data[index]));
        require(raw > 0, "the handle has no descriptor")?;
        require(handle.data[..4] != handle.data[4..8], "the exporter's descriptor would be fetched")?;
        let invalid = |_| Failure::Misuse("the descriptor is not this process's");
        // SAFETY: the caller keeps the descriptor open.
        let file = File::from(unsafe { BorrowedFd::borrow_raw(raw) }.try_clone_to_owned().map_err(invalid)?);
        let (size, memory_type) = (file.metadata().map_err(invalid)?.len() as usize, ZE_MEMORY_TYPE_DEVICE);
        require(size > 0, "the descriptor is not an allocation's")?;
        let extent = Extent { size, memory_type, is_imported: true, ..Extent::default() };
        *start = driver.memory.allocate(extent, 1, 0)?;
        driver.memory.contents.import(*start..*start + size, file);
        Ok(())
    }

    fn zeMemCloseIpcHandle(driver, _: Handle, start: usize) {
        let found = driver.memory.find(start).filter(|(it, end)| it.is_imported && end - it.size == start);
        let range = start..found.ok_or(Failure::Misuse("no import starts here"))?.1;
        require(!driver.queues.touches(&range), "queued work uses the memory")?;
        driver.memory.free(range);
        Ok(())
    }

    fn zeContextMakeMemoryResident(driver, _: Handle, device: Handle, start: usize, size: usize) {
        *residency(driver, start, size)? |= 1 << device_index(device)?;
        Ok(())
    }

    fn zeContextEvictMemory(driver, _: Handle, device: Handle, start: usize, size: usize) {
        *residency(driver, start, size)? &= !(1 << device_index(device)?);
        Ok(())
    }

    fn zeVirtualMemQueryPageSize(_, _: Handle, _: Handle, size: usize, page: &mut usize) {
        *page = page_size(size);
        Ok(())
    }

    fn zeVirtualMemReserve(driver, _: Handle, _: usize, size: usize, start: &mut usize) {
        if !driver.settings.virtual_memory {
            return Err(Failure::Code(ZE_RESULT_ERROR_UNSUPPORTED_FEATURE));
        }
        *start = driver.memory.reserve(size)?;
        Ok(())
    }

    fn zeVirtualMemFree(driver, _: Handle, start: usize, size: usize) {
        driver.memory.unreserve(start, size)
    }

    fn zePhysicalMemCreate(
        driver,
        _: Handle,
        device: Handle,
        desc: &ze_physical_mem_desc_t,
        physical: &mut Handle,
    ) {
        *physical = driver.new_handle();
        let capacity = driver.settings.capacity;
        driver.memory.create_physical(*physical, device_index(device)?, desc.size, capacity)
    }

    fn zePhysicalMemDestroy(driver, _: Handle, physical: Handle) {
        driver.memory.destroy_physical(physical, |range| driver.queues.touches(range))
    }

    fn zeVirtualMemMap(
        driver,
        _: Handle,
        start: usize,
        size: usize,
        physical: Handle,
        offset: usize,
        access: u32,
    ) {
        require(offset == 0, "only whole physical memory can be mapped")?;
        require(access == ZE_MEMORY_ACCESS_ATTRIBUTE_READWRITE, "the pages are not writable")?;
        driver.memory.map(start, size, physical)
    }

    fn zeVirtualMemUnmap(driver, _: Handle, start: usize, size: usize) {
        driver.memory.unmap(start, size, |range| driver.queues.touches(range))
    }
}
