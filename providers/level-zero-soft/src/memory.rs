//! Which addresses are allocated, reserved or mapped, and what that costs each device.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use level_zero_sys::*;

use crate::contents::{Contents, DEVICE_ADDRESSES, HostBuffer, PAGE};
use crate::driver::{DEVICES, Failure, Handle, Outcome, require};

pub(crate) const TOTAL_MEMORY: usize = 16 << 30;
pub(crate) const MAX_ALLOCATION: usize = 4 << 30;
/// Each device has this many memories, of equal size.
pub(crate) const MEMORIES: usize = 2;
const LARGE_PAGE: usize = 2 << 20;
const ADDRESS_SPACE: usize = 1 << 48;

/// The page size for virtual memory of this size.
pub(crate) fn page_size(size: usize) -> usize {
    if size >= LARGE_PAGE { LARGE_PAGE } else { PAGE }
}

/// An allocation or a mapping.
#[derive(Default)]
pub(crate) struct Extent {
    pub(crate) size: usize,
    pub(crate) memory_type: u32,
    pub(crate) device: Option<usize>,
    pub(crate) ordinal: u32,
    /// A bit for each device that it is resident on.
    pub(crate) resident: u32,
    pub(crate) buffer: Option<HostBuffer>,
    pub(crate) physical: Option<Handle>,
    pub(crate) is_imported: bool,
}

struct Physical {
    device: usize,
    size: usize,
    mapped: bool,
    /// The reserved range that had work queued when this left it. Such work keeps all the pages of
    /// its range resident.
    kept_by: Option<Range<usize>>,
}

#[derive(Default)]
pub(crate) struct Memory {
    pub(crate) contents: Contents,
    /// Bytes of device memory, shared memory and physical memory on each device.
    pub(crate) held: [usize; DEVICES],
    extents: BTreeMap<usize, Extent>,
    reserved: BTreeMap<usize, usize>,
    physical: HashMap<Handle, Physical>,
    deferred: Vec<Range<usize>>,
    /// Device addresses to use again, by size.
    vacant: HashMap<usize, Vec<usize>>,
    addresses_used: usize,
}

impl Memory {
    pub(crate) fn allocate(
        &mut self,
        mut new: Extent,
        align: usize,
        capacity: usize,
    ) -> Outcome<usize> {
        let step = if new.memory_type == ZE_MEMORY_TYPE_HOST { 4096 } else { PAGE };
        new.size = new.size.next_multiple_of(step);
        if let Some(device) = new.device {
            self.check_room(device, new.size, capacity)?;
        }
        let start = if new.memory_type == ZE_MEMORY_TYPE_DEVICE {
            self.take_addresses(new.size)?
        } else {
            let buffer = HostBuffer::new(new.size, align.clamp(step, PAGE));
            new.buffer
                .insert(buffer.ok_or(Failure::Code(ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY))?)
                .address()
        };
        if let Some(device) = new.device {
            self.held[device] += new.size;
        }
        self.extents.insert(start, new);
        Ok(start)
    }

    /// The addresses of the allocation at `start`, which may be freed.
    pub(crate) fn allocation(&self, start: usize) -> Outcome<Range<usize>> {
        let extent = self.extents.get(&start).filter(|it| it.physical.is_none() && !it.is_imported);
        let range = start..start + extent.ok_or(Failure::Misuse("no allocation starts here"))?.size;
        require(!self.deferred.contains(&range), "it is already freed")?;
        Ok(range)
    }

    pub(crate) fn free(&mut self, range: Range<usize>) {
        let Some(extent) = self.extents.remove(&range.start) else { return };
        if let Some(device) = extent.device {
            self.held[device] -= extent.size;
        }
        if extent.buffer.is_none() {
            self.vacant.entry(extent.size).or_default().push(range.start);
            self.contents.discard(range);
        }
    }

    pub(crate) fn defer_free(&mut self, range: Range<usize>) {
        self.deferred.push(range);
    }

    pub(crate) fn finish_deferred(&mut self, in_use: impl Fn(&Range<usize>) -> bool) {
        let unused: Vec<_> = self.deferred.extract_if(.., |range| !in_use(range)).collect();
        unused.into_iter().for_each(|range| self.free(range));
    }

    /// The extent around `address`, and where it ends.
    pub(crate) fn find(&mut self, address: usize) -> Option<(&mut Extent, usize)> {
        let (start, extent) = self.extents.range_mut(..=address).next_back()?;
        let end = start + extent.size;
        (address < end).then_some((extent, end))
    }

    /// Fails unless the bytes lie in one allocation, or in adjacent mappings.
    pub(crate) fn live(&mut self, start: usize, size: usize) -> Outcome<Range<usize>> {
        let (mut next, end) = (start, start.saturating_add(size));
        loop {
            let (extent, extent_end) =
                self.find(next).ok_or(Failure::Misuse("the memory is freed or unmapped"))?;
            let is_all = next == start && end <= extent_end;
            require(is_all || extent.physical.is_some(), "the range passes an allocation's end")?;
            if end <= extent_end {
                return Ok(start..end);
            }
            next = extent_end;
        }
    }

    /// As [`Self::live`], but the program's own memory will do too.
    pub(crate) fn copyable(&mut self, start: usize, size: usize) -> Outcome<Range<usize>> {
        let is_programs = start < DEVICE_ADDRESSES && self.find(start).is_none();
        if is_programs { Ok(start..start + size) } else { self.live(start, size) }
    }

    /// Reserves addresses, aligned to no more than 64 KiB.
    pub(crate) fn reserve(&mut self, size: usize) -> Outcome<usize> {
        check_pages(size)?;
        let start = self.take_addresses(size)?;
        self.reserved.insert(start, size);
        Ok(start)
    }

    pub(crate) fn unreserve(&mut self, start: usize, size: usize) -> Outcome {
        require(self.reserved.get(&start) == Some(&size), "this is not one reserved range")?;
        require(self.extents.range(start..start + size).next().is_none(), "pages are mapped")?;
        self.reserved.remove(&start);
        self.vacant.entry(size).or_default().push(start);
        Ok(())
    }

    pub(crate) fn create_physical(
        &mut self,
        handle: Handle,
        device: usize,
        size: usize,
        capacity: usize,
    ) -> Outcome {
        check_pages(size)?;
        self.check_room(device, size, capacity)?;
        self.held[device] += size;
        self.physical.insert(handle, Physical { device, size, mapped: false, kept_by: None });
        Ok(())
    }

    pub(crate) fn destroy_physical(
        &mut self,
        handle: Handle,
        in_use: impl Fn(&Range<usize>) -> bool,
    ) -> Outcome {
        let &mut Physical { device, size, ref kept_by, .. } = self.unmapped(handle)?;
        require(!kept_by.as_ref().is_some_and(in_use), "queued work keeps the memory resident")?;
        self.held[device] -= size;
        self.physical.remove(&handle);
        Ok(())
    }

    pub(crate) fn map(&mut self, start: usize, size: usize, handle: Handle) -> Outcome {
        let end = start.saturating_add(size);
        let around = self.reserved.range(..=start).next_back();
        require(around.is_some_and(|(base, size)| end <= base + size), "it is not reserved")?;
        require(start.is_multiple_of(page_size(size)), "it does not start on a page")?;
        let before = self.extents.range(..end).next_back();
        require(before.is_none_or(|(base, it)| base + it.size <= start), "it is already mapped")?;

        let physical = self.unmapped(handle)?;
        require(physical.size == size, "the physical memory has another size")?;
        physical.mapped = true;
        let mapping = Extent {
            size,
            memory_type: ZE_MEMORY_TYPE_DEVICE,
            device: Some(physical.device),
            physical: Some(handle),
            ..Extent::default()
        };
        self.extents.insert(start, mapping);
        Ok(())
    }

    pub(crate) fn unmap(
        &mut self,
        start: usize,
        size: usize,
        in_use: impl Fn(&Range<usize>) -> bool,
    ) -> Outcome {
        require(!in_use(&(start..start.saturating_add(size))), "queued work uses the pages")?;
        let around =
            self.reserved.range(..=start).next_back().map(|(&base, size)| base..base + size);
        let handle =
            self.extents.get(&start).filter(|it| it.size == size).and_then(|it| it.physical);
        let physical = handle.and_then(|handle| self.physical.get_mut(&handle));
        let physical = physical.ok_or(Failure::Misuse("this is not one mapping"))?;
        (physical.mapped, physical.kept_by) = (false, around.filter(in_use));
        self.extents.remove(&start);
        self.contents.discard(start..start + size);
        Ok(())
    }

    pub(crate) fn objects(&self) -> usize {
        self.extents.len() + self.reserved.len() + self.physical.len()
    }

    fn unmapped(&mut self, handle: Handle) -> Outcome<&mut Physical> {
        let physical = self.physical.get_mut(&handle).filter(|physical| !physical.mapped);
        physical.ok_or(Failure::Misuse("the physical memory is mapped or destroyed"))
    }

    fn check_room(&self, device: usize, size: usize, capacity: usize) -> Outcome {
        let fits = size <= capacity.saturating_sub(self.held[device]);
        fits.then_some(()).ok_or(Failure::Code(ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY))
    }

    fn take_addresses(&mut self, size: usize) -> Outcome<usize> {
        if let Some(start) = self.vacant.get_mut(&size).and_then(Vec::pop) {
            return Ok(start);
        }
        if size > ADDRESS_SPACE - self.addresses_used {
            return Err(Failure::Code(ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY));
        }
        self.addresses_used += size;
        Ok(DEVICE_ADDRESSES + ADDRESS_SPACE - self.addresses_used)
    }
}

fn check_pages(size: usize) -> Outcome {
    require(size > 0 && size.is_multiple_of(page_size(size)), "the size is not whole pages")
}
