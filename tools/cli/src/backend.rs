//! The provider and the streams that a replay runs on.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
use subpool::providers::Host;
use subpool::providers::cuda::{self, CudaStream};
use subpool::providers::level_zero::{self, LevelZeroStream};
use subpool::testing::{Paging, Simulated, SimulatedStream};
use subpool::{DeviceId, Error, Fence, MemoryType, Provider, Stream, StreamHandle};

use crate::args::{PagingChoice, ProviderChoice, ReplayArgs};

pub struct Backend {
    pub provider: Arc<dyn Provider>,
    driver: Driver,
}

enum Driver {
    None { stalls: bool },
    LevelZero(level_zero::Context, DeviceId),
    Cuda(cuda::Context),
}

impl Backend {
    pub fn open(args: &ReplayArgs) -> Result<Self> {
        let none = Driver::None { stalls: args.stall };
        let is_gpu = matches!(args.provider, ProviderChoice::LevelZero | ProviderChoice::Cuda);
        ensure!(
            !(args.stall && is_gpu),
            "--stall needs simulated streams, which only the simulated and host providers have"
        );
        let (provider, driver): (Arc<dyn Provider>, _) = match args.provider {
            ProviderChoice::Simulated if args.virtual_memory => {
                let paging = match args.pages {
                    PagingChoice::MapTwice => Paging::MapsTwice,
                    PagingChoice::MapOnce => Paging::MapsOnce,
                    PagingChoice::Fixed => Paging::Plain,
                };
                (Arc::new(Simulated::new().with_virtual_memory(2 << 20).with_paging(paging)), none)
            }
            ProviderChoice::Simulated => (Arc::new(Simulated::new()), none),
            #[cfg(target_os = "linux")]
            ProviderChoice::Host if args.virtual_memory => {
                (Arc::new(Host::new().with_shared_pages(true)), none)
            }
            ProviderChoice::Host => (Arc::new(Host::new()), none),
            ProviderChoice::LevelZero => {
                let context = level_zero::Context::open()?;
                let device = context.devices()[0].id();
                (
                    Arc::new(
                        context
                            .provider(MemoryType::Device, Some(device))?
                            .with_virtual_memory(args.virtual_memory),
                    ),
                    Driver::LevelZero(context, device),
                )
            }
            ProviderChoice::Cuda => {
                let context = cuda::Context::primary(0)?;
                (Arc::new(context.provider(MemoryType::Device)), Driver::Cuda(context))
            }
        };
        ensure!(
            !args.virtual_memory || provider.capabilities().virtual_memory().is_some(),
            "--virtual: the device has no virtual memory"
        );
        ensure!(
            !args.uses_streams() || provider.supports_streams(),
            "--streams: the device does not support stream-ordered memory"
        );
        Ok(Self { provider, driver })
    }

    pub fn streams(&self, count: usize) -> Result<Streams> {
        let mut streams =
            Streams { handles: Vec::new(), stalled: Vec::new(), fences: Arc::default() };
        for _ in 0..count {
            let inner: Box<dyn Stream> = match &self.driver {
                Driver::LevelZero(context, device) => {
                    Box::new(LevelZeroStream::new(context, *device)?)
                }
                Driver::Cuda(context) => Box::new(CudaStream::new(context)?),
                Driver::None { stalls } => {
                    let stream = SimulatedStream::new();
                    if *stalls {
                        stream.stall();
                        streams.stalled.push(stream.clone());
                    }
                    Box::new(stream)
                }
            };
            streams
                .handles
                .push(StreamHandle::register(Counted { inner, fences: streams.fences.clone() }));
        }
        Ok(streams)
    }
}

/// The streams of one run.
pub struct Streams {
    pub handles: Vec<StreamHandle>,
    stalled: Vec<SimulatedStream>,
    fences: Arc<AtomicUsize>,
}

impl Streams {
    pub fn fences_recorded(&self) -> usize {
        self.fences.load(Relaxed)
    }

    pub fn resume(&self) {
        self.stalled.iter().for_each(SimulatedStream::resume);
    }
}

struct Counted {
    inner: Box<dyn Stream>,
    fences: Arc<AtomicUsize>,
}

// SAFETY: every call goes unchanged to a stream that keeps the contract.
unsafe impl Stream for Counted {
    fn record(&self) -> Result<Box<dyn Fence>, Error> {
        self.fences.fetch_add(1, Relaxed);
        self.inner.record()
    }

    fn wait_for(&self, fence: &dyn Fence) -> Result<(), Error> {
        self.inner.wait_for(fence)
    }

    fn records_from_any_thread(&self) -> bool {
        self.inner.records_from_any_thread()
    }
}
