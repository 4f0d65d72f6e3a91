//! A CUDA context, and making it current.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::fmt;
use std::sync::{Arc, Mutex};

use super::device::Device;
use super::driver::{self, Driver, Handle, output};
use super::peers::Peers;
use crate::providers::numa::Node;
use crate::sync::lock_std as lock;
use crate::{DeviceId, Error, ErrorKind};

/// A CUDA context, from which providers and streams are made. Clones are the same context.
#[derive(Clone)]
pub struct Context(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub(super) driver: &'static Driver,
    pub(super) handle: Handle,
    pub(super) device: Device,
    is_primary: bool,
    /// Events that no fence has. One may be recorded again while a wait for it is still queued.
    pub(super) spare_events: Mutex<Vec<Handle>>,
    /// For the regions that had to be aligned by hand: by how much, by their addresses.
    pub(super) paddings: Mutex<HashMap<usize, usize>>,
    pub(super) peers: Mutex<Peers>,
}

impl Context {
    /// How many devices there are. A missing driver is [`ErrorKind::Unsupported`].
    pub fn device_count() -> Result<usize, Error> {
        let driver = Driver::get()?;
        // SAFETY: the pointer is to an integer.
        output(|count| unsafe { driver.cuDeviceGetCount(count) }).map(|count| count as usize)
    }

    /// The primary context of a device, which is the one that the CUDA runtime uses.
    pub fn primary(ordinal: usize) -> Result<Self, Error> {
        let (driver, count) = (Driver::get()?, Self::device_count()?);
        if ordinal >= count {
            return Err(Error::new(
                ErrorKind::InvalidConfig,
                format!("there is no CUDA device {ordinal}; there are {count}"),
            ));
        }
        // SAFETY: the pointer is to an integer.
        let device = Device::query(
            driver,
            output(|device| unsafe { driver.cuDeviceGet(device, ordinal as c_int) })?,
        )?;
        // SAFETY: the pointer is to a handle.
        let handle =
            output(|handle| unsafe { driver.cuDevicePrimaryCtxRetain(handle, device.ordinal) })?;
        Ok(Self::new(driver, handle, device, true))
    }

    /// A context of the adapter's own, which is never destroyed here.
    ///
    /// # Safety
    ///
    /// `context` is a `CUcontext` that outlives this value and all that is made from it.
    pub unsafe fn borrow(context: *mut c_void) -> Result<Self, Error> {
        let (driver, handle) = (Driver::get()?, Handle(context));
        // SAFETY: the caller vouches for the context, and the pointer is to an integer.
        let ordinal = unsafe {
            with_current(driver, handle, || output(|device| driver.cuCtxGetDevice(device)))
        }?;
        Ok(Self::new(driver, handle, Device::query(driver, ordinal)?, false))
    }

    fn new(driver: &'static Driver, handle: Handle, device: Device, is_primary: bool) -> Self {
        Self(Arc::new(Shared {
            driver,
            handle,
            peers: Mutex::new(Peers::new(driver, device.ordinal)),
            device,
            is_primary,
            spare_events: Mutex::default(),
            paddings: Mutex::default(),
        }))
    }

    /// Sets the other devices that may read and write the virtual memory of this context's
    /// providers. Until then they are all those that can reach it.
    ///
    /// It applies to pages that are mapped already, so no work of a former peer may be using them.
    /// Each peer makes mapping slower. After an error, nothing has changed.
    pub fn set_peers(&self, peers: &[DeviceId]) -> Result<(), Error> {
        self.0.enter(|driver| lock(&self.0.peers).choose(driver, peers))
    }

    /// The bytes that the device has free now, by the driver's count.
    pub fn free_memory(&self) -> Result<usize, Error> {
        // SAFETY: the pointers are to sizes.
        self.0.enter(|driver| output(|free| unsafe { driver.cuMemGetInfo_v2(free, &mut 0) }))
    }

    /// The device's id, which is its ordinal.
    pub fn device(&self) -> DeviceId {
        DeviceId::new(self.0.device.ordinal as u64)
    }

    /// The device's name.
    pub fn device_name(&self) -> &str {
        &self.0.device.name
    }

    /// The device's memory, in bytes.
    pub fn total_memory(&self) -> usize {
        self.0.device.total_memory
    }

    /// A preference for the host's node that is nearest to the device, if the driver names one.
    pub fn nearest_node(&self) -> Node {
        self.0.device.nearest_node
    }

    /// The `CUcontext`.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.handle.0
    }
}

impl Shared {
    /// Makes driver calls with this context current, in the mode in which they are allowed while a
    /// graph is being captured elsewhere. In any other, querying an event would end that capture.
    pub(super) fn enter<T>(
        &self,
        calls: impl FnOnce(&Driver) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut mode = driver::CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a mode, and the context is retained or vouched for.
        unsafe {
            self.driver.cuThreadExchangeStreamCaptureMode(&mut mode)?;
            let result = with_current(self.driver, self.handle, || calls(self.driver));
            let _ = self.driver.cuThreadExchangeStreamCaptureMode(&mut mode);
            result
        }
    }
}

/// # Safety
///
/// `context` is valid.
unsafe fn with_current<T>(
    driver: &Driver,
    context: Handle,
    calls: impl FnOnce() -> Result<T, Error>,
) -> Result<T, Error> {
    // SAFETY: the pointers are to handles, and the caller vouches for the context.
    unsafe {
        if output(|current| driver.cuCtxGetCurrent(current))? == context {
            return calls();
        }
        driver.cuCtxPushCurrent_v2(context)?;
        let result = calls();
        // The calls have taken effect, so theirs is the result, whatever this one gives.
        let _ = output(|popped| driver.cuCtxPopCurrent_v2(popped));
        result
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let events = std::mem::take(&mut *lock(&self.spare_events));
        let _ = self.enter(|driver| {
            // SAFETY: the events are ours, and the driver puts off destroying one that is in use.
            events.iter().try_for_each(|&event| unsafe { driver.cuEventDestroy_v2(event) })
        });
        if self.is_primary {
            // SAFETY: this balances the retain in `primary`.
            let _ = unsafe { self.driver.cuDevicePrimaryCtxRelease_v2(self.device.ordinal) };
        }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("handle", &self.as_raw())
            .field("device", &self.device_name())
            .finish()
    }
}
