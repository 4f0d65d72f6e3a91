//! The checks that a provider's memory is zero when it says so.

use std::mem::MaybeUninit;
use std::ptr::NonNull;

use super::suite::Conformance;
use crate::{Error, ErrorKind, RegionRequest, Strategy};

const DIRT: u8 = 0xa5;

fn must_be_unsupported(error: Error) {
    assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
}

impl<S: Strategy> Conformance<S> {
    /// Fills memory that is ours with dirt, if there is a way to.
    fn soil(&self, start: NonNull<u8>, size: usize) {
        match self.provider.copying() {
            // SAFETY: the memory is ours, and open to the CPU.
            _ if self.provider.capabilities().cpu_access() => unsafe {
                start.write_bytes(DIRT, size)
            },
            // SAFETY: the memory is ours.
            Some(copying) => unsafe { copying.copy_in(start, &vec![MaybeUninit::new(DIRT); size]) }
                .map_or_else(must_be_unsupported, drop),
            None => {}
        }
    }

    /// The contents of memory that is ours and has been written, unless there is no way to read it.
    fn contents(&self, start: NonNull<u8>, size: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![MaybeUninit::new(0); size];
        // SAFETY: as in `soil`, and every byte has a value before and after.
        unsafe {
            match self.provider.capabilities().cpu_access() {
                true => start.as_ptr().copy_to(bytes.as_mut_ptr().cast(), size),
                false => self
                    .provider
                    .copying()?
                    .copy_out(start, &mut bytes)
                    .map_err(must_be_unsupported)
                    .ok()?,
            }
            Some(bytes.iter().map(|byte| byte.assume_init()).collect())
        }
    }

    fn is_zero(&self, start: NonNull<u8>, size: usize) -> bool {
        self.contents(start, size).is_none_or(|bytes| bytes.iter().all(|&byte| byte == 0))
    }

    /// Calls the provider itself, as a manager would hide a `zero` that does nothing to fresh memory.
    pub(super) fn provider_zeroing(&self) {
        let capabilities = self.provider.capabilities();
        let align = capabilities.max_align().min(4096);
        // Later rounds get what earlier ones have soiled, if the provider reuses memory.
        for size in [8192, 256 << 10]
            .repeat(4)
            .into_iter()
            .map(|size: usize| size.next_multiple_of(capabilities.granularity()))
        {
            let request = RegionRequest::new(size, align);
            let regions =
                [(); 3].map(|()| self.provider.allocate(request).expect("a region can be had"));
            for base in regions {
                assert!(
                    !capabilities.fresh_is_zero() || self.is_zero(base, size),
                    "a new region is not zero, as the provider claims"
                );
                self.soil(base, size);
                let (before, middle) =
                    (self.contents(base, size), base.map_addr(|base| base.saturating_add(4096)));
                // SAFETY: these bytes are in a region that is ours.
                match unsafe { self.provider.zero(middle, size - 4096) } {
                    Ok(()) => assert!(
                        self.is_zero(middle, size - 4096),
                        "`zero` has left bytes that are not"
                    ),
                    Err(error) => must_be_unsupported(error),
                }
                assert!(
                    self.contents(base, 4096).as_deref()
                        == before.as_ref().map(|bytes| &bytes[..4096]),
                    "`zero` has changed other bytes"
                );
                self.soil(base, size);
            }
            regions.into_iter().for_each(|base| {
                // SAFETY: the regions are ours.
                unsafe { self.provider.free(base, request) }.expect("a region can be freed")
            });
        }
    }

    /// Through a manager, which reaches pages too.
    pub(super) fn zeroing(&self) {
        for size in [100, 200_000].repeat(2) {
            let subject = self.subject(|builder| builder.zeroed(true));
            match subject.manager.allocate(&0, size, 8) {
                Ok(block) => {
                    assert!(self.is_zero(block.as_non_null(), size), "new memory is not zero");
                    self.soil(block.as_non_null(), size);
                }
                Err(error) => must_be_unsupported(error),
            }
            subject.finish();
        }
    }
}
