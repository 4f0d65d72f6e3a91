//! Keeps regions and mappings resident on their device and its peers.

use std::collections::HashMap;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock};

use super::native::{Handle, Native, call, is_device_lost};
use crate::sync::lock_std as lock;
use crate::{Error, ErrorKind};

/// A region or a mapping.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Extent {
    start: Handle,
    size: usize,
}

impl Extent {
    pub(super) fn new(start: NonNull<u8>, size: usize) -> Self {
        Self { start: start.into(), size }
    }
}

/// One device's peers, and its memory that follows them.
pub(super) struct Peers {
    native: Arc<Native>,
    own: Handle,
    others: Vec<Handle>,
    /// The default peers: those of `others` that can reach this device's memory.
    reachable: OnceLock<Arc<[Handle]>>,
    /// The user's choice. Read-locked from before an extent is made resident until it is in
    /// `followers`, so that a change sees every extent or is seen by it.
    chosen: RwLock<Option<Arc<[Handle]>>>,
    /// Each extent, with the peers that it is resident on. Locked after `chosen`, and for the whole
    /// of a change, so that no extent is freed under it.
    followers: Mutex<HashMap<Extent, Arc<[Handle]>>>,
}

impl Peers {
    pub(super) fn new(native: Arc<Native>, own: Handle, devices: &[Handle]) -> Self {
        Self {
            native,
            own,
            others: devices.iter().copied().filter(|&device| device != own).collect(),
            reachable: OnceLock::new(),
            chosen: RwLock::default(),
            followers: Mutex::default(),
        }
    }

    /// Makes `extent` resident on the device and its peers, present and future. After an error the
    /// caller frees it.
    ///
    /// # Safety
    ///
    /// The extent is memory of this context until [`forget`](Self::forget) is called for it.
    pub(super) unsafe fn admit(&self, extent: Extent) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        let has_residency = unsafe { make_resident(&self.native, self.own, extent) }?;
        let chosen = self.chosen.read().unwrap_or_else(PoisonError::into_inner);
        let peers = match &*chosen {
            Some(peers) => peers.clone(),
            None if has_residency => self.reachable(),
            // Intel's driver in capture mode has no residency, and aborts if asked about peers.
            None => Arc::default(),
        };
        for &peer in peers.iter() {
            // SAFETY: the caller's promise.
            unsafe { make_resident(&self.native, peer, extent) }?;
        }
        lock(&self.followers).insert(extent, peers);
        Ok(())
    }

    /// Runs `release` on an extent that no change of peers can touch any more. If that fails, the
    /// extent follows the peers as before.
    pub(super) fn forget(
        &self,
        extent: Extent,
        release: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        // First, because another thread may be given the address as soon as it is released.
        let Some(peers) = lock(&self.followers).remove(&extent) else { return release() };
        release().inspect_err(|_| {
            // SAFETY: it was admitted before, and is still held.
            if unsafe { self.admit(extent) }.is_err() {
                lock(&self.followers).insert(extent, peers);
            }
        })
    }

    /// Moves every follower to the peers among `wanted`, or, after an error, none.
    pub(super) fn choose(&self, wanted: &[Handle]) -> Result<(), Error> {
        let new: Arc<[Handle]> =
            self.others.iter().copied().filter(|device| wanted.contains(device)).collect();
        let mut chosen = self.chosen.write().unwrap_or_else(PoisonError::into_inner);
        let mut followers = lock(&self.followers);

        let gains: Vec<_> = (followers.iter())
            .flat_map(|(&extent, old)| difference(&new, old).map(move |peer| (peer, extent)))
            .collect();
        for (done, &(peer, extent)) in gains.iter().enumerate() {
            // SAFETY: a follower is not freed while the lock is held.
            if let Err(error) = unsafe { make_resident(&self.native, peer, extent) } {
                // SAFETY: likewise.
                gains[..done]
                    .iter()
                    .for_each(|&(peer, extent)| unsafe { self.evict(peer, extent) });
                return Err(error);
            }
        }
        for (&extent, old) in followers.iter_mut() {
            // SAFETY: likewise.
            difference(old, &new).for_each(|peer| unsafe { self.evict(peer, extent) });
            *old = new.clone();
        }
        *chosen = Some(new);
        Ok(())
    }

    fn reachable(&self) -> Arc<[Handle]> {
        let can_reach = |other: &Handle| {
            let mut answer = 0;
            // SAFETY: both are devices of this context.
            let asked = unsafe {
                call!(self.native.loader, zeDeviceCanAccessPeer(other.0, self.own.0, &mut answer))
            };
            asked.is_ok() && answer != 0
        };
        self.reachable
            .get_or_init(|| self.others.iter().copied().filter(can_reach).collect())
            .clone()
    }

    /// Memory that cannot be evicted only stays resident, so there is nothing to report.
    ///
    /// # Safety
    ///
    /// The extent is memory of this context.
    unsafe fn evict(&self, peer: Handle, Extent { start, size }: Extent) {
        let context = self.native.context.0;
        // SAFETY: the caller's promise.
        unsafe { self.native.loader.zeContextEvictMemory(context, peer.0, start.0, size) };
    }
}

fn difference<'a>(these: &'a [Handle], those: &'a [Handle]) -> impl Iterator<Item = Handle> + 'a {
    these.iter().copied().filter(|device| !those.contains(device))
}

/// Says whether the driver did it. Only a full or lost device is an error: after any other refusal
/// the memory still works.
///
/// # Safety
///
/// The device and the extent belong to this context.
pub(super) unsafe fn make_resident(
    native: &Native,
    device: Handle,
    Extent { start, size }: Extent,
) -> Result<bool, Error> {
    let (loader, context) = (native.loader, native.context.0);
    // SAFETY: the caller's promise.
    match unsafe { call!(loader, zeContextMakeMemoryResident(context, device.0, start.0, size)) } {
        Err(error) if error.kind() == ErrorKind::OutOfMemory || is_device_lost(&error) => {
            Err(error)
        }
        result => Ok(result.is_ok()),
    }
}
