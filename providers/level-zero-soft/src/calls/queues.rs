//! Calls about immediate command lists and events.

use level_zero_sys::*;

use super::devices::COMPUTE_GROUP;
use super::{Array, calls};
use crate::driver::{Failure, Handle, device_index, require};
use crate::queues::{Command, Work};

/// # Safety
///
/// `waits` is null, or has `count` events.
unsafe fn command(work: Work, signal: Handle, count: u32, waits: &Array<Handle>) -> Command {
    // SAFETY: the caller's promise.
    let waits = unsafe { waits.read(count as usize) };
    Command { work, signal: (signal != 0).then_some(signal), waits }
}

calls! {
    fn zeCommandListCreateImmediate(
        driver,
        context: Handle,
        device: Handle,
        desc: &ze_command_queue_desc_t,
        list: &mut Handle,
    ) {
        device_index(device)?;
        require(driver.contexts.contains(&context), "no such context")?;
        require(desc.ordinal == COMPUTE_GROUP, "these engines do not compute")?;
        let in_order = desc.flags & ZE_COMMAND_QUEUE_FLAG_IN_ORDER != 0;
        *list = driver.new_handle();
        // An older driver may take the flag and ignore it.
        let in_order = in_order && driver.settings.api_version >= ZE_API_VERSION_1_7;
        driver.queues.create_list(*list, context, in_order);
        Ok(())
    }

    fn zeCommandListDestroy(driver, list: Handle) {
        driver.queues.destroy_list(list)
    }

    fn zeCommandListAppendBarrier(
        driver,
        list: Handle,
        signal: Handle,
        count: u32,
        waits: Array<Handle>,
    ) {
        // SAFETY: the specification ties the array to the count.
        driver.queues.append(list, unsafe { command(Work::Barrier, signal, count, &waits) })
    }

    fn zeCommandListAppendMemoryFill(
        driver,
        list: Handle,
        start: usize,
        pattern: Array<u8>,
        pattern_size: usize,
        size: usize,
        signal: Handle,
        count: u32,
        waits: Array<Handle>,
    ) {
        // SAFETY: the specification ties the pattern to its size.
        let pattern = unsafe { pattern.read(pattern_size) };
        require(pattern.len().is_power_of_two(), "the pattern's size is no power of two")?;
        let work = Work::Fill { target: driver.memory.live(start, size)?, pattern };
        // SAFETY: the specification ties the array to the count.
        driver.queues.append(list, unsafe { command(work, signal, count, &waits) })
    }

    fn zeCommandListAppendMemoryCopy(
        driver,
        list: Handle,
        to: usize,
        from: usize,
        size: usize,
        signal: Handle,
        count: u32,
        waits: Array<Handle>,
    ) {
        let (source, target) = (driver.memory.copyable(from, size)?, driver.memory.copyable(to, size)?);
        let work = Work::Copy { source, target };
        // SAFETY: the specification ties the array to the count.
        driver.queues.append(list, unsafe { command(work, signal, count, &waits) })
    }

    fn zeEventPoolCreate(
        driver,
        _: Handle,
        desc: &ze_event_pool_desc_t,
        _: u32,
        _: Array<Handle>,
        pool: &mut Handle,
    ) {
        require(desc.flags & ZE_EVENT_POOL_FLAG_HOST_VISIBLE != 0, "the host cannot see the pool")?;
        *pool = driver.new_handle();
        driver.queues.create_pool(*pool, desc.count);
        Ok(())
    }

    fn zeEventPoolDestroy(driver, pool: Handle) {
        driver.queues.destroy_pool(pool)
    }

    fn zeEventCreate(driver, pool: Handle, desc: &ze_event_desc_t, event: &mut Handle) {
        *event = driver.new_handle();
        driver.queues.create_event(*event, pool, desc.index)
    }

    fn zeEventDestroy(driver, event: Handle) {
        driver.queues.destroy_event(event)
    }

    fn zeEventHostSignal(driver, event: Handle) {
        driver.queues.signal(event)
    }

    fn zeEventHostSynchronize(driver, event: Handle, timeout: u64) {
        match driver.advance(event)? {
            true => Ok(()),
            false if timeout == u64::MAX => Err(Failure::Blocked),
            // There is no clock: any other timeout is over at once.
            false => Err(Failure::Code(ZE_RESULT_NOT_READY)),
        }
    }

    fn zeEventQueryStatus(driver, event: Handle) {
        driver.advance(event)?.then_some(()).ok_or(Failure::Code(ZE_RESULT_NOT_READY))
    }

    fn zeEventHostReset(driver, event: Handle) {
        driver.queues.reset(event)
    }
}
