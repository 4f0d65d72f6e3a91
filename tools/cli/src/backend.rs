//! The providers and the queues that a replay runs on.

use std::sync::Arc;

use anyhow::{Result, ensure};
use subpool::providers::Host;
use subpool::providers::cuda::{self, CudaStream};
use subpool::providers::level_zero::{self, LevelZeroStream};
use subpool::providers::numa::Node;
use subpool::testing::{Paging, Simulated};
use subpool::{DeviceId, Error, MemoryType, Provider, Stream};
use subpool_log::KeyFacts;

use crate::args::{PagingChoice, ProviderChoice, Scene};
use crate::clock::Clock;

pub struct Backend<'a> {
    pub scene: &'a Scene,
    /// `None` for simulated ones, which are made for each key.
    provider: Option<Arc<dyn Provider>>,
    driver: Option<Driver>,
}

enum Driver {
    LevelZero(level_zero::Context, DeviceId),
    Cuda(cuda::Context),
}

impl<'a> Backend<'a> {
    pub fn open(choice: ProviderChoice, node: Option<u32>, scene: &'a Scene) -> Result<Self> {
        ensure!(
            node.is_none() || choice == ProviderChoice::Host,
            "--node is for the host provider"
        );
        let host = Host::new().with_node(node.map_or(Node::Any, Node::Required));
        let is_gpu = matches!(choice, ProviderChoice::LevelZero | ProviderChoice::Cuda);
        ensure!(
            !(scene.stall && is_gpu),
            "--stall needs simulated streams, which only the simulated and host providers have"
        );
        let (provider, driver): (Arc<dyn Provider>, _) = match choice {
            ProviderChoice::Simulated => return Ok(Self { scene, provider: None, driver: None }),
            #[cfg(target_os = "linux")]
            ProviderChoice::Host if scene.virtual_memory => {
                (Arc::new(host.with_shared_pages(true)), None)
            }
            ProviderChoice::Host => (Arc::new(host), None),
            ProviderChoice::LevelZero => {
                let context = level_zero::Context::open()?;
                let device = context.devices()[0].id();
                let provider = context.provider(MemoryType::Device, Some(device))?;
                // SAFETY: a replay queues only barriers, which use no block.
                let provider = unsafe { provider.with_virtual_memory(scene.virtual_memory) };
                (Arc::new(provider), Some(Driver::LevelZero(context, device)))
            }
            ProviderChoice::Cuda => {
                let context = cuda::Context::primary(0)?;
                (Arc::new(context.provider(MemoryType::Device)), Some(Driver::Cuda(context)))
            }
        };
        ensure!(
            scene.page_size.or(scene.granularity).or(scene.device_size).is_none(),
            "--page-size, --granularity and --device-size are for the simulated provider"
        );
        ensure!(
            !scene.virtual_memory || provider.capabilities().virtual_memory().is_some(),
            "--virtual: the device has no virtual memory"
        );
        ensure!(
            !scene.uses_streams() || provider.supports_streams(),
            "--streams: the device does not support stream-ordered memory"
        );
        Ok(Self { scene, provider: Some(provider), driver })
    }

    pub fn is_simulated(&self) -> bool {
        self.provider.is_none()
    }

    /// The provider for a key. A simulated one charges `clock` for its calls.
    pub fn provider(&self, recorded: &KeyFacts, clock: &Arc<Clock>) -> Arc<dyn Provider> {
        self.provider.clone().unwrap_or_else(|| {
            let (device, clock) = (self.simulate(recorded), clock.clone());
            device.intercept(move |call| {
                clock.charge(call.cost);
                Ok(())
            });
            Arc::new(device)
        })
    }

    fn simulate(&self, recorded: &KeyFacts) -> Simulated {
        let (scene, mut device) = (self.scene, Simulated::new());
        if let Some(bytes) = scene.granularity.or(recorded.granularity) {
            device = device.with_granularity(bytes);
        }
        if let Some(bytes) = recorded.max_align.filter(|_| scene.granularity.is_none()) {
            device = device.with_max_align(bytes);
        }
        device = device.with_capacity(scene.device_size.or(recorded.free).unwrap_or(usize::MAX));
        device = device.with_most_pages(recorded.pages_per_handle.unwrap_or(usize::MAX));
        let page_size =
            scene.page_size.or(recorded.page_size).or(scene.virtual_memory.then_some(2 << 20));
        let paging = match (scene.pages, recorded.page_size.map(|_| recorded.addresses_per_page)) {
            (Some(PagingChoice::Fixed), _) | (None, Some(None)) => Paging::Plain,
            (Some(PagingChoice::MapOnce), _) | (None, Some(Some(1))) => Paging::MapsOnce,
            _ => Paging::MapsTwice,
        };
        page_size.into_iter().fold(device, Simulated::with_virtual_memory).with_paging(paging)
    }

    pub fn has_driver(&self) -> bool {
        self.driver.is_some()
    }

    /// A queue of the driver's, if there is a driver.
    pub fn queue(&self) -> Result<Option<Box<dyn Stream>>, Error> {
        Ok(match &self.driver {
            Some(Driver::LevelZero(context, device)) => {
                Some(Box::new(LevelZeroStream::new(context, *device)?))
            }
            Some(Driver::Cuda(context)) => Some(Box::new(CudaStream::new(context)?)),
            None => None,
        })
    }
}
