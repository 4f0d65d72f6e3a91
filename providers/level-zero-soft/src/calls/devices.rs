//! Calls about the driver, its devices and contexts.

use std::ffi::{CStr, c_char};

use level_zero_sys::*;

use super::{Array, calls};
use crate::driver::{DEVICES, Handle, device_handle, device_index, require};
use crate::memory::{MAX_ALLOCATION, MEMORIES, TOTAL_MEMORY};

const DRIVER: Handle = 0x100;
/// The first group of engines only copies, so that ordinal 0 is the wrong guess.
pub(super) const COMPUTE_GROUP: u32 = 1;

fn name(text: &CStr) -> [c_char; 256] {
    std::array::from_fn(|index| text.to_bytes().get(index).map_or(0, |&byte| byte as c_char))
}

calls! {
    fn zeInit(_, _: u32) {
        Ok(())
    }

    fn zeInitDrivers(_, count: &mut u32, drivers: Array<Handle>, _: Handle) {
        // SAFETY: the specification ties the array to the count.
        unsafe { drivers.answer(count, &[DRIVER]) };
        Ok(())
    }

    fn zeDriverGet(_, count: &mut u32, drivers: Array<Handle>) {
        // SAFETY: the specification ties the array to the count.
        unsafe { drivers.answer(count, &[DRIVER]) };
        Ok(())
    }

    fn zeDriverGetApiVersion(driver, _: Handle, version: &mut u32) {
        *version = driver.settings.api_version;
        Ok(())
    }

    fn zeDriverGetProperties(_, _: Handle, _: Handle) {
        Ok(())
    }

    fn zeDriverGetExtensionProperties(
        driver,
        _: Handle,
        count: &mut u32,
        extensions: Array<ze_driver_extension_properties_t>,
    ) {
        let policies = (driver.settings.free_policies != 0).then_some(ZE_MEMORY_FREE_POLICIES_EXT_NAME);
        let names = policies.into_iter().chain([ZE_DEVICE_USABLEMEM_SIZE_PROPERTIES_EXT_NAME]);
        let extension = |text| ze_driver_extension_properties_t { name: name(text), version: 0x1_0000 };
        // SAFETY: the specification ties the array to the count.
        unsafe { extensions.answer(count, &Vec::from_iter(names.map(extension))) };
        Ok(())
    }

    fn zeDeviceGet(_, _: Handle, count: &mut u32, devices: Array<Handle>) {
        // SAFETY: the specification ties the array to the count.
        unsafe { devices.answer(count, &std::array::from_fn::<_, DEVICES, _>(device_handle)) };
        Ok(())
    }

    fn zeDeviceGetProperties(driver, device: Handle, properties: &mut ze_device_properties_t) {
        properties.uuid = [device_index(device)? as u8 + 1; 16];
        properties.r#type = ZE_DEVICE_TYPE_GPU;
        properties.maxMemAllocSize = MAX_ALLOCATION as u64;
        properties.name = name(c"Software device");
        // SAFETY: this is the only structure that the driver lets a caller chain here.
        let chained = unsafe { properties.pNext.cast::<ze_device_usablemem_size_ext_properties_t>().as_mut() };
        if let Some(usable) = chained {
            let is_known = usable.stype == ZE_STRUCTURE_TYPE_DEVICE_USABLEMEM_SIZE_EXT_PROPERTIES;
            require(is_known, "an unknown structure is chained")?;
            let held = driver.memory.held[device_index(device)?];
            usable.currUsableMemSize = driver.settings.capacity.saturating_sub(held) as u64;
        }
        Ok(())
    }

    fn zeDeviceGetMemoryProperties(
        _,
        _: Handle,
        count: &mut u32,
        memories: Array<ze_device_memory_properties_t>,
    ) {
        let totalSize = (TOTAL_MEMORY / MEMORIES) as u64;
        let memory = ze_device_memory_properties_t { totalSize, ..Default::default() };
        // SAFETY: the specification ties the array to the count.
        unsafe { memories.answer(count, &[memory; MEMORIES]) };
        Ok(())
    }

    fn zeDeviceGetMemoryAccessProperties(
        driver,
        _: Handle,
        properties: &mut ze_device_memory_access_properties_t,
    ) {
        properties.sharedSingleDeviceAllocCapabilities =
            u32::from(driver.settings.concurrent_access) * ZE_MEMORY_ACCESS_CAP_FLAG_CONCURRENT;
        Ok(())
    }

    fn zeDeviceGetCommandQueueGroupProperties(
        _,
        _: Handle,
        count: &mut u32,
        groups: Array<ze_command_queue_group_properties_t>,
    ) {
        let mut all = [ze_command_queue_group_properties_t::default(); 2];
        all[COMPUTE_GROUP as usize].flags = ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE;
        // SAFETY: the specification ties the array to the count.
        unsafe { groups.answer(count, &all) };
        Ok(())
    }

    fn zeDeviceCanAccessPeer(driver, device: Handle, peer: Handle, answer: &mut u8) {
        *answer = u8::from(device == peer || driver.settings.peer_access);
        Ok(())
    }

    fn zeContextCreate(driver, _: Handle, _: Handle, context: &mut Handle) {
        *context = driver.new_handle();
        driver.contexts.insert(*context);
        Ok(())
    }

    fn zeContextDestroy(driver, context: Handle) {
        require(!driver.queues.has_lists(context), "the context has command lists")?;
        require(driver.contexts.remove(&context), "no such context")
    }
}
