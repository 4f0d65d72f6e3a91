//! The allocators that are compared.

mod c;
mod others;
mod ours;
mod umf;

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, ValueEnum};
use subpool::strategies::{Arena, ArenaConfig, Bucket, BucketConfig, Buddy};

use crate::workloads::{Job, Sample, Workload};
use ours::{Handle, Keyed, Owned, Streamed};
use umf::{Flavour, Umf};

/// What every block is asked to be aligned to.
const ALIGN: usize = 8;

/// An allocator under test. Any failure panics.
pub trait Contender: Sync {
    type Block: Send;

    fn allocate(&self, size: usize) -> Self::Block;
    fn free(&self, block: Self::Block);

    fn address(_: &Self::Block) -> *const u8 {
        unreachable!("this contender has no lookup")
    }

    /// Looks up the pool of `ptr`, and returns whether it is this one.
    fn owns(&self, _ptr: *const u8) -> bool {
        unreachable!("this contender has no lookup")
    }

    fn peak_reserved(&self) -> Option<usize> {
        None
    }
}

/// A bare pointer, as C code would pass it between threads.
pub struct Pointer(*mut u8);

// SAFETY: nothing is read through it, and every contender frees on any thread.
unsafe impl Send for Pointer {}

impl Pointer {
    #[inline]
    fn new(ptr: *mut u8) -> Self {
        assert!(!ptr.is_null(), "an allocation failed");
        Self(ptr)
    }
}

#[derive(Args)]
pub struct Libraries {
    /// Intel's libumf
    #[arg(long, global = true, default_value = "libumf.so.1")]
    umf: PathBuf,
    /// Our plug-in for it
    #[arg(long, global = true, default_value = "libsubpool_umf.so")]
    plugin: PathBuf,
    /// Our C library
    #[arg(long, global = true, default_value = "libsubpool.so")]
    library: PathBuf,
}

impl Libraries {
    pub fn arguments(&self) -> Vec<OsString> {
        let paths =
            [("--umf", &self.umf), ("--plugin", &self.plugin), ("--library", &self.library)];
        paths.into_iter().flat_map(|(flag, path)| [flag.into(), path.into()]).collect()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Name {
    Umf,
    UmfTuned,
    ArenaHandle,
    ArenaKey,
    ArenaBlock,
    ArenaC,
    ArenaInUmf,
    ArenaStream,
    ArenaUnparked,
    BucketHandle,
    BucketKey,
    BucketTuned,
    BucketInUmf,
    BuddyHandle,
    Jemalloc,
    Mimalloc,
    System,
    OffsetAllocator,
}

impl Name {
    pub fn is_umf(self) -> bool {
        matches!(self, Self::Umf | Self::UmfTuned)
    }

    pub fn is_ours(self) -> bool {
        !self.is_umf()
            && !matches!(
                self,
                Self::Jemalloc | Self::Mimalloc | Self::System | Self::OffsetAllocator
            )
    }

    pub fn takes_part_in(self, workload: Workload) -> bool {
        !workload.is_lookup()
            || self.is_umf()
            || matches!(self, Self::ArenaHandle | Self::BucketHandle | Self::BuddyHandle)
    }

    pub fn run(self, libraries: &Libraries, job: Job) -> Result<Sample> {
        /// The process is about to end, so nothing is torn down.
        fn run(job: Job, contender: impl Contender) -> Sample {
            job.run(&*std::mem::ManuallyDrop::new(contender))
        }
        Ok(match self {
            Self::Umf => run(job, Umf::new(libraries, Flavour::Disjoint)?),
            Self::UmfTuned => run(job, Umf::new(libraries, Flavour::TunedDisjoint)?),
            Self::ArenaHandle => run(job, Handle::<Arena>::new()?),
            Self::ArenaKey => run(job, Keyed::<Arena>::new()?),
            Self::ArenaBlock => run(job, Owned(Handle::<Arena>::new()?)),
            Self::ArenaInUmf => {
                run(job, Umf::new(libraries, Flavour::Plugin("subpoolArenaPoolOps"))?)
            }
            Self::ArenaC => run(job, c::ThroughC::new(&libraries.library)?),
            Self::ArenaStream => run(job, Streamed(Keyed::new()?)),
            Self::ArenaUnparked => {
                run(job, Handle::<Arena>::with(ArenaConfig::default().parking(false))?)
            }
            Self::BucketTuned => run(
                job,
                Handle::<Bucket>::with(
                    BucketConfig::default().largest_pooled(64 << 20).capacity(1024),
                )?,
            ),
            Self::BucketHandle => run(job, Handle::<Bucket>::new()?),
            Self::BucketKey => run(job, Keyed::<Bucket>::new()?),
            Self::BucketInUmf => {
                run(job, Umf::new(libraries, Flavour::Plugin("subpoolBucketPoolOps"))?)
            }
            Self::BuddyHandle => run(job, Handle::<Buddy>::new()?),
            #[cfg(feature = "peers")]
            Self::Jemalloc => run(job, others::Jemalloc),
            #[cfg(feature = "peers")]
            Self::Mimalloc => run(job, others::Mimalloc),
            #[cfg(not(feature = "peers"))]
            Self::Jemalloc | Self::Mimalloc => {
                anyhow::bail!("it was built without the feature `peers`")
            }
            Self::System => run(job, others::System),
            Self::OffsetAllocator => run(job, others::Offsets::new(job.workload)),
        })
    }
}
