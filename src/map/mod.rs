//! The address map of a registry: which regions exist, and which block an address belongs to.

mod addresses;
mod label;
mod record;
mod recycler;
mod spanless;
mod store;
mod table;

pub(crate) use addresses::AddressMap;
pub use label::Tag;
pub(crate) use label::{Identity, LabelRef, OldLabel, OwnedLabelSet};
pub(crate) use record::{
    BlockRef, BlockView, Claimed, Class, END, Link, Loan, SpanInfo, SpanOwner, SpanRef,
};
pub(crate) use spanless::Spanless;
pub(crate) use store::LocalRecords;
