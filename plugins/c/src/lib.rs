//! subpool as a C library. `include/subpool.h` is generated from these modules' comments.
//!
//! Every function trusts its caller as that header says: a handle is null or live, and any other
//! pointer is null or points to what its type and its `struct_size` say.

mod arguments;
mod callbacks;
mod closing;
mod context;
mod growable;
mod key;
mod manager;
mod mapping;
mod pool;
mod provider;
mod sharing;
mod stats;
mod status;
mod stream;
