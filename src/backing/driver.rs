//! The one way into a provider.

use std::ptr::NonNull;
use std::sync::Arc;

use super::budget::Budget;
use super::counters::Account;
use crate::contract::provider::Provider;
use crate::contract::sanitizer::Sanitizer;
use crate::error::{Error, ErrorKind, contain};

/// A provider whose calls are counted, cannot panic, and end when its manager is abandoned.
pub(crate) struct Driver {
    provider: Arc<dyn Provider>,
    sanitizer: Option<&'static dyn Sanitizer>,
    pub(crate) budget: Arc<Budget>,
    pub(crate) account: Account,
}

impl Driver {
    pub(super) fn new(
        provider: Arc<dyn Provider>,
        sanitizer: Option<&'static dyn Sanitizer>,
        budget: Arc<Budget>,
        account: Account,
    ) -> Self {
        Self { provider, sanitizer, account, budget }
    }

    /// Has a sanitizer, if there is one, allow any use of `bytes`, ahead of the provider's.
    #[inline]
    pub(super) fn unguard(&self, bytes: NonNull<[u8]>) {
        let start = bytes.addr().get();
        self.sanitizer.inspect(|sanitizer| sanitizer.forget(start..start + bytes.len()));
    }

    /// Asks something that is no call into the driver proper, and so is not counted.
    pub(super) fn ask<T>(&self, question: impl FnOnce(&dyn Provider) -> T) -> Option<T> {
        self.budget.call(|| contain(ErrorKind::Provider, || question(&*self.provider)).ok())?
    }

    #[inline]
    pub(crate) fn call<T>(
        &self,
        call: impl FnOnce(&dyn Provider) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let abandoned = || Err(Error::new(ErrorKind::Unsupported, "the manager is abandoned"));
        self.try_call(call).unwrap_or_else(abandoned)
    }

    /// Once the driver is gone, so is its memory: there is nothing to give back.
    #[inline]
    pub(crate) fn call_to_release(
        &self,
        call: impl FnOnce(&dyn Provider) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let result = self.try_call(call).unwrap_or(Ok(()));
        // From a free, that kind says that the block is still live.
        let kind_of =
            |kind| if kind == ErrorKind::InvalidPointer { ErrorKind::Provider } else { kind };
        result.map_err(|error| error.map_kind(kind_of).context("cannot release memory"))
    }

    #[inline]
    fn try_call<T>(
        &self,
        call: impl FnOnce(&dyn Provider) -> Result<T, Error>,
    ) -> Option<Result<T, Error>> {
        self.budget.call(|| {
            self.account.count(1, |counters| &counters.provider_calls);
            // A provider may be a pool itself, whose limit and whose sleep are not this one's.
            let kind_of = |kind| match kind {
                ErrorKind::LimitExceeded => ErrorKind::OutOfMemory,
                ErrorKind::Asleep | ErrorKind::Strategy => ErrorKind::Provider,
                kind => kind,
            };
            contain(ErrorKind::Provider, || call(&*self.provider))?
                .map_err(|error| error.map_kind(kind_of))
        })
    }

    /// Notes that the provider has given `bytes` that were charged.
    #[inline]
    pub(super) fn gained(&self, bytes: usize) {
        self.budget.keep(bytes);
        self.account.add_reserved(bytes as isize);
        self.account.count(1, |counters| &counters.provider_allocations);
    }

    /// Notes that the provider has taken back `bytes` that were named for release.
    #[inline]
    pub(super) fn returned(&self, bytes: usize) {
        self.account.add_reserved(-(bytes as isize));
        self.account.count(bytes, |counters| &counters.released);
        self.account.count(1, |counters| &counters.provider_frees);
        self.budget.refund(bytes);
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if self.budget.is_abandoned() {
            // Its destructor would call the driver.
            std::mem::forget(self.provider.clone());
        }
    }
}
