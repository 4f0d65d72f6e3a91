//! A context, its devices, and what is kept for each of them.

use std::ffi::{CStr, c_void};
use std::sync::{Arc, OnceLock};
use std::{fmt, ptr};

use level_zero_sys::*;

use super::device::Device;
use super::events::{Events, runs_no_work};
use super::native::{Handle, Native, call, create, enumerate, not_installed, text};
use super::pages::Pages;
use super::queue::Queue;
use super::residency::Peers;
use crate::{DeviceId, Error, ErrorKind};

/// How long the first barrier on a device is waited for. A device that takes longer is only busy.
const PROBE_NANOSECONDS: u64 = 100_000_000;

/// A Level Zero context and its devices. Clones share it.
///
/// Providers, streams and fences keep it alive. No drop waits for the device: if the last of them
/// goes while a stream still has work, an [opened](Self::open) context is destroyed after that work, when
/// a manager is next built or maintained. A borrowed one keeps our events and lists until its owner destroys it.
#[derive(Clone)]
pub struct Context(Arc<Shared>);

struct Shared {
    native: Arc<Native>,
    devices: Vec<Device>,
    /// In the order of `devices`.
    states: Vec<DeviceState>,
    events: Arc<Events>,
    has_free_policies: bool,
    says_free_memory: bool,
    has_in_order_lists: bool,
}

struct DeviceState {
    peers: Peers,
    pages: Pages,
    /// The queue that zeroes memory, or none if the driver runs no work.
    utility: OnceLock<Option<Queue>>,
}

/// A device's place in one context.
#[derive(Clone, Copy, Debug)]
pub(super) struct DeviceIndex(usize);

impl Context {
    /// Creates a context on the first driver that has a GPU, with all that driver's devices.
    ///
    /// A missing loader or driver is [`ErrorKind::Unsupported`], and says what to install.
    pub fn open() -> Result<Self, Error> {
        let loader = Loader::get().map_err(not_installed)?;
        let mut failure = Error::new(ErrorKind::Unsupported, "no Level Zero driver has a device");
        for driver in loader.gpu_drivers().map_err(not_installed)? {
            // SAFETY: the driver is the loader's, and the array has the length that is given.
            let devices = enumerate(ptr::null_mut(), |count, array| unsafe {
                call!(loader, zeDeviceGet(driver, count, array))
            });
            match devices {
                Ok(devices) if devices.is_empty() => {}
                Ok(devices) => {
                    let desc = ze_context_desc_t::default();
                    // SAFETY: the driver is the loader's, and the descriptor is initialised.
                    let context = create(|context| unsafe {
                        call!(loader, zeContextCreate(driver, &desc, context))
                    })?;
                    let native = Native { loader, context: context.into(), owned: true };
                    // SAFETY: all the handles come from this driver.
                    return unsafe { Self::new(native, driver, &devices) };
                }
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// Uses an adapter's own `ze_driver_handle_t`, `ze_context_handle_t` and `ze_device_handle_t`s,
    /// and never destroys them. A device that is listed twice counts once.
    ///
    /// # Safety
    ///
    /// The handles come from the process's shared Level Zero loader, and the context is one of that
    /// driver for those devices. They stay valid until the result, its clones, and every provider,
    /// stream and fence made from them have been dropped.
    pub unsafe fn borrow(
        driver: *mut c_void,
        context: *mut c_void,
        devices: &[*mut c_void],
    ) -> Result<Self, Error> {
        if devices.is_empty() || [driver, context].iter().chain(devices).any(|raw| raw.is_null()) {
            return Err(invalid("a context needs a driver, a context and a device, none null"));
        }
        let loader = Loader::get().map_err(not_installed)?;
        // SAFETY: the caller's promise.
        unsafe {
            Self::new(Native { loader, context: Handle(context), owned: false }, driver, devices)
        }
    }

    /// # Safety
    ///
    /// These are the context's driver and devices, and they last as long as it does.
    unsafe fn new(
        native: Native,
        driver: *mut c_void,
        raw_devices: &[*mut c_void],
    ) -> Result<Self, Error> {
        let (loader, native) = (native.loader, Arc::new(native));
        let mut version = 0;
        // SAFETY: the caller vouches for the driver.
        unsafe { call!(loader, zeDriverGetApiVersion(driver, &mut version)) }?;
        // SAFETY: likewise, and the array has the length that is given.
        let extensions = enumerate(Default::default(), |count, array| unsafe {
            call!(loader, zeDriverGetExtensionProperties(driver, count, array))
        })?;
        let has =
            |name: &CStr| extensions.iter().any(|it| text(&it.name).as_bytes() == name.to_bytes());

        let (mut handles, mut devices) = (Vec::new(), Vec::new());
        for &raw in raw_devices {
            if !handles.contains(&Handle(raw)) {
                handles.push(Handle(raw));
                // SAFETY: the caller vouches for the device.
                devices.push(unsafe { Device::describe(loader, raw) }?);
            }
        }
        let state = |&device| DeviceState {
            peers: Peers::new(native.clone(), device, &handles),
            pages: Pages::new(native.clone(), device),
            utility: OnceLock::new(),
        };
        Ok(Self(Arc::new(Shared {
            devices,
            states: handles.iter().map(state).collect(),
            events: Arc::new(Events::new(native.clone(), handles)),
            native,
            has_free_policies: has(ZE_MEMORY_FREE_POLICIES_EXT_NAME),
            says_free_memory: has(ZE_DEVICE_USABLEMEM_SIZE_PROPERTIES_EXT_NAME),
            has_in_order_lists: version >= ZE_API_VERSION_1_7,
        })))
    }

    /// The devices: at least one.
    pub fn devices(&self) -> &[Device] {
        &self.0.devices
    }

    /// The `ze_context_handle_t`.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.native.context.0
    }

    /// Sets the other devices on which the memory of `device` is resident, where its provider has
    /// [`Residency::Peers`](crate::providers::Residency::Peers). Until then they are all those that can reach
    /// that memory.
    ///
    /// It applies to regions and mappings that exist or are being made, and evicts them from former
    /// peers. If a new peer has no room for them, nothing changes.
    pub fn set_peers(&self, device: DeviceId, peers: &[DeviceId]) -> Result<(), Error> {
        let handle = |&peer| Ok(self.device(self.index_of(peer)?).handle);
        let peers = peers.iter().map(handle).collect::<Result<Vec<_>, Error>>()?;
        self.peers(self.index_of(device)?).choose(&peers)
    }

    pub(super) fn index_of(&self, id: DeviceId) -> Result<DeviceIndex, Error> {
        let index = self.devices().iter().position(|device| device.id() == id);
        index.map(DeviceIndex).ok_or_else(|| {
            invalid(format!("device {:#x} is not in this Level Zero context", id.get()))
        })
    }

    pub(super) fn indices(&self) -> impl Iterator<Item = DeviceIndex> {
        (0..self.devices().len()).map(DeviceIndex)
    }

    pub(super) fn native(&self) -> &Native {
        &self.0.native
    }

    pub(super) fn events(&self) -> Arc<Events> {
        self.0.events.clone()
    }

    /// The bytes that `device` has free now, if the driver says.
    pub(super) fn free_memory(&self, device: &Device) -> Option<usize> {
        let mut usable =
            self.0.says_free_memory.then_some(ze_device_usablemem_size_ext_properties_t {
                stype: ZE_STRUCTURE_TYPE_DEVICE_USABLEMEM_SIZE_EXT_PROPERTIES,
                pNext: ptr::null_mut(),
                currUsableMemSize: 0,
            })?;
        let mut properties =
            ze_device_properties_t { pNext: (&raw mut usable).cast(), ..Default::default() };
        // SAFETY: the device is this context's, and the driver knows both structures.
        let code =
            unsafe { self.0.native.loader.zeDeviceGetProperties(device.handle.0, &mut properties) };
        (code == ZE_RESULT_SUCCESS).then_some(usable.currUsableMemSize as usize)
    }

    pub(super) fn has_free_policies(&self) -> bool {
        self.0.has_free_policies
    }

    pub(super) fn device(&self, index: DeviceIndex) -> &Device {
        &self.0.devices[index.0]
    }

    pub(super) fn peers(&self, index: DeviceIndex) -> &Peers {
        &self.0.states[index.0].peers
    }

    pub(super) fn pages(&self, index: DeviceIndex) -> &Pages {
        &self.0.states[index.0].pages
    }

    pub(super) fn new_queue(&self, index: DeviceIndex) -> Result<Queue, Error> {
        Queue::new(self.events(), self.device(index), self.0.has_in_order_lists)
    }

    /// The device's queue for zeroing, or [`ErrorKind::Unsupported`] if it runs no work. Other
    /// errors may pass, and are not remembered.
    pub(super) fn utility_queue(&self, index: DeviceIndex) -> Result<&Queue, Error> {
        let utility = &self.0.states[index.0].utility;
        let known = match utility.get() {
            Some(known) => known,
            None => match self.probe(index) {
                Err(error) if error.kind() != ErrorKind::Unsupported => return Err(error),
                probed => utility.get_or_init(|| probed.ok()),
            },
        };
        known.as_ref().ok_or_else(runs_no_work)
    }

    /// Tries a barrier: the one command that a driver which runs no work takes without crashing.
    fn probe(&self, index: DeviceIndex) -> Result<Queue, Error> {
        let queue = self.new_queue(index)?;
        // The validation layer's lifetime check refuses every command, however valid.
        let is_refusal =
            |error: &Error| error.code() == Some(ZE_RESULT_ERROR_INVALID_ARGUMENT.into());
        let event = queue
            .record()
            .map_err(|error| if is_refusal(&error) { runs_no_work() } else { error })?;
        event.wait(PROBE_NANOSECONDS).inspect_err(|error| {
            if error.kind() == ErrorKind::Unsupported {
                event.write_off();
            }
        })?;
        Ok(queue)
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("handle", &self.as_raw())
            .field("owned", &self.0.native.owned)
            .field("devices", &self.devices())
            .finish()
    }
}

pub(super) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidConfig, message.into())
}
