//! Where memory comes from.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use subpool::DeviceId;
use subpool::providers::numa::Node;
use subpool::providers::{cuda, level_zero};

use crate::arguments::{create, invalid, read_struct, required, slice};
use crate::callbacks::{Callbacks, ProviderOps};
use crate::status::{Status, end, guard};

/// Gives memory for any key that it has the type and the device of.
#[derive(Clone)]
pub enum Provider {
    Host,
    Cuda(cuda::Context),
    LevelZero(level_zero::Context),
    Callbacks(Arc<Callbacks>),
}

/// The host's memory, whatever the key.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_provider_host(out: Option<&mut MaybeUninit<Box<Provider>>>) -> Status {
    guard(|| create(out, || Ok(Provider::Host)))
}

/// The memory of one CUDA device, whatever the key's. `context` is a `CUcontext` that outlives all of it,
/// or null for the primary context of the device `ordinal`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn subpool_provider_cuda(
    ordinal: u32,
    context: *mut c_void,
    out: Option<&mut MaybeUninit<Box<Provider>>>,
) -> Status {
    let open = || match context.is_null() {
        true => cuda::Context::primary(ordinal as usize),
        // SAFETY: the caller's promise.
        false => unsafe { cuda::Context::borrow(context) },
    };
    guard(|| create(out, || open().map(Provider::Cuda)))
}

/// Names the other CUDA devices that may use the provider's pages, those that are mapped already too. Until
/// then, they are all that can reach it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn subpool_provider_cuda_set_peers(
    provider: Option<&Provider>,
    ordinals: *const u32,
    count: usize,
) -> Status {
    guard(|| {
        let Provider::Cuda(context) = required(provider, "provider")? else {
            return Err(invalid("the provider is not CUDA's".into()));
        };
        // SAFETY: the caller's promise.
        let ordinals = unsafe { slice(ordinals, count, "ordinals") }?.iter();
        context.set_peers(&Vec::from_iter(ordinals.map(|&peer| DeviceId::new(peer.into()))))
    })
}

/// The memory of a Level Zero context, whose handles outlive all of it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn subpool_provider_level_zero(
    driver: *mut c_void,
    context: *mut c_void,
    devices: *const *mut c_void,
    device_count: usize,
    out: Option<&mut MaybeUninit<Box<Provider>>>,
) -> Status {
    // SAFETY: the caller's promise.
    let open = || unsafe {
        level_zero::Context::borrow(driver, context, slice(devices, device_count, "devices")?)
    };
    guard(|| create(out, || open().map(Provider::LevelZero)))
}

/// Gives the host's NUMA node that is nearest to a device of a CUDA or Level Zero provider, or -1 if none is
/// known. `device` is as in a key.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_provider_nearest_node(
    provider: Option<&Provider>,
    device: u64,
    node: Option<&mut MaybeUninit<i32>>,
) -> Status {
    guard(|| {
        let nearest = match required(provider, "provider")? {
            Provider::Cuda(context) => context.nearest_node(),
            Provider::LevelZero(context) => {
                let found = context.devices().iter().find(|other| other.id().get() == device);
                found
                    .ok_or_else(|| invalid("the device is not the provider's".into()))?
                    .nearest_node()
            }
            Provider::Host | Provider::Callbacks(_) => Node::Any,
        };
        required(node, "node")?.write(nearest.number().map_or(-1, |number| number as i32));
        Ok(())
    })
}

/// Memory from callbacks, which get `user`. The table is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn subpool_provider_create(
    ops: *const ProviderOps,
    user: *mut c_void,
    out: Option<&mut MaybeUninit<Box<Provider>>>,
) -> Status {
    // SAFETY: the table is as long as it says.
    let callbacks = || Callbacks::new(unsafe { read_struct(ops, "ops") }?, user);
    guard(|| create(out, || Ok(Provider::Callbacks(Arc::new(callbacks()?)))))
}

/// Ends the handle. The managers and streams that use the provider keep it.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_provider_destroy(provider: Option<Box<Provider>>) {
    end(provider);
}
