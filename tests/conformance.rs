//! The conformance suite, over every strategy and every provider that needs no GPU.

use std::time::Duration;

use subpool::providers::{Buffer, Host};
use subpool::strategies::*;
use subpool::testing::{Conformance, Paging, Simulated};
use subpool::{Provider, Strategy};

/// More seeds than the default two: `SUBPOOL_SEEDS=100 cargo test --test conformance`.
fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("SUBPOOL_SEEDS").map_or(2, |count| count.parse().expect("a number of seeds"))
}

fn run<S: Strategy<Config: Clone>, P: Provider>(config: S::Config, provider: impl Fn() -> P) {
    for seed in seeds() {
        Conformance::<S>::new(provider()).config(config.clone()).seed(seed).run();
    }
}

macro_rules! over_every_provider {
    ($($name:ident: $strategy:ty = $config:expr;)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn simulated() {
                run::<$strategy, _>($config, Simulated::new);
            }

            #[test]
            fn simulated_with_virtual_memory() {
                run::<$strategy, _>($config, || Simulated::new().with_virtual_memory(2 << 20));
            }

            #[test]
            fn simulated_with_pages_that_map_once() {
                run::<$strategy, _>($config, || Simulated::new().with_virtual_memory(256 << 10).with_paging(Paging::MapsOnce));
            }

            #[test]
            fn simulated_with_no_page_handles() {
                run::<$strategy, _>($config, || Simulated::new().with_virtual_memory(2 << 20).with_paging(Paging::Plain));
            }

            #[test]
            fn simulated_with_small_pages_across_a_zone() {
                run::<$strategy, _>($config, || Simulated::new().with_granularity(4096).with_base(0xff00_ffff_fffe_1000));
            }

            #[test]
            fn host() {
                run::<$strategy, _>($config, Host::new);
            }

            #[test]
            #[cfg(target_os = "linux")]
            fn host_with_shared_pages() {
                run::<$strategy, _>($config, || Host::new().with_shared_pages(true));
            }

            #[test]
            fn host_with_huge_pages() {
                Conformance::<$strategy>::new(Host::new().with_huge_pages(true)).config($config).steps(300).run();
            }

            #[test]
            fn buffer() {
                run::<$strategy, _>($config, || Buffer::new(Box::new_uninit_slice(1 << 30)));
            }
        }
    )*};
}

over_every_provider! {
    bucket: Bucket = BucketConfig::default();
    bucket_with_large_slabs: Bucket = BucketConfig::default().smallest_class(512).slab_size(2 << 20).capacity(0);
    buddy: Buddy = BuddyConfig::default();
    arena: Arena = ArenaConfig::default();
    arena_that_decays_at_once: Arena = ArenaConfig::default().decay(Duration::ZERO).classes_per_doubling(16).arenas(1);
    direct: Direct = DirectConfig::default();
    any: AnyStrategy = BuddyConfig::default().smallest_class(8192).idle_regions(0).into();
}

/// The blocks are hardly touched, so this takes little memory.
#[test]
#[cfg(target_os = "linux")]
fn shared_host_pages_in_large_handles() {
    Conformance::<Arena>::new(Host::new().with_shared_pages(true)).budget(8 << 30).steps(100).run();
}
