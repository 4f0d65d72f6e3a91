//! Which devices may use a context's mapped pages.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ops::Range;
use std::ptr::without_provenance_mut;

use super::driver::{Access, Driver, output};
use crate::{DeviceId, Error, ErrorKind};

pub(super) struct Peers {
    own: c_int,
    /// The other devices that can reach this one's memory, and whether each may.
    others: Vec<(c_int, bool)>,
    /// The size of each mapping, by address.
    mappings: BTreeMap<usize, usize>,
}

impl Peers {
    pub(super) fn new(driver: &Driver, own: c_int) -> Self {
        // SAFETY: the pointer is to an integer.
        let count = output(|count| unsafe { driver.cuDeviceGetCount(count) }).unwrap_or(0);
        let can_reach = |&other: &c_int| {
            // SAFETY: as above.
            let answer =
                || output(|answer| unsafe { driver.cuDeviceCanAccessPeer(answer, other, own) });
            other != own && matches!(answer(), Ok(1..))
        };
        let others = (0..count).filter(can_reach).map(|other| (other, true)).collect();
        Self { own, others, mappings: BTreeMap::new() }
    }

    /// Opens new mappings to the device and its peers: the address and size of each, one after the other.
    pub(super) fn admit(&mut self, driver: &Driver, new: &[(usize, usize)]) -> Result<(), Error> {
        let Some(&(start, _)) = new.first() else { return Ok(()) };
        let allowed = self.others.iter().filter(|(_, may)| *may).map(|&(peer, _)| peer);
        let access: Vec<_> =
            allowed.chain([self.own]).map(|device| Access::new(device, true)).collect();
        set_access(driver, start, new.iter().map(|(_, size)| size).sum(), &access)?;
        self.mappings.extend(new.iter().copied());
        Ok(())
    }

    /// The addresses of the mapping that has `address`.
    pub(super) fn mapping(&self, address: usize) -> Option<Range<usize>> {
        let (&start, size) = self.mappings.range(..=address).next_back()?;
        Some(start..start + size).filter(|mapping| mapping.contains(&address))
    }

    pub(super) fn forget(&mut self, start: usize) {
        self.mappings.remove(&start);
    }

    pub(super) fn choose(&mut self, driver: &Driver, wanted: &[DeviceId]) -> Result<(), Error> {
        let id = |device: c_int| DeviceId::new(device as u64);
        let is_known = |peer: &&DeviceId| {
            **peer == id(self.own) || self.others.iter().any(|&(other, _)| id(other) == **peer)
        };
        if let Some(peer) = wanted.iter().find(|peer| !is_known(peer)) {
            let message = format!("CUDA device {} cannot reach device {}", peer.get(), self.own);
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let chosen: Vec<_> =
            self.others.iter().map(|&(peer, _)| (peer, wanted.contains(&id(peer)))).collect();
        let changes = chosen.iter().filter(|choice| !self.others.contains(choice));
        let [new, old]: [Vec<_>; 2] = [true, false].map(|is_new| {
            changes.clone().map(|&(peer, may)| Access::new(peer, may == is_new)).collect()
        });
        for (&start, &size) in self.mappings.iter().filter(|_| !new.is_empty()) {
            set_access(driver, start, size, &new).inspect_err(|_| {
                self.mappings
                    .range(..=start)
                    .for_each(|(&start, &size)| _ = set_access(driver, start, size, &old));
            })?;
        }
        self.others = chosen;
        Ok(())
    }
}

pub(super) fn set_access(
    driver: &Driver,
    start: usize,
    size: usize,
    access: &[Access],
) -> Result<(), Error> {
    // SAFETY: the driver only reads the list, and refuses addresses that are not mapped.
    unsafe {
        driver.cuMemSetAccess(without_provenance_mut(start), size, access.as_ptr(), access.len())
    }
}
