//! The library's behaviour through its public API, on simulated devices and the host.

mod ability_cases;
mod adapters;
mod allocator;
mod cases;
mod common;
mod explaining;
mod faults;
#[cfg(all(target_os = "linux", not(miri)))]
mod forks;
mod front_door;
mod growable;
mod handles;
mod headroom;
mod hostile;
#[cfg(not(miri))]
mod idle;
mod keys;
mod layers;
mod lifetime;
mod limits;
mod moving;
mod neighbours;
#[cfg(all(target_os = "linux", not(miri)))]
mod numa;
mod observing;
mod oracle;
mod parking;
mod private;
mod room_cases;
#[cfg(target_os = "linux")]
mod sharing;
mod shortage;
mod sleep;
mod strategies;
mod stream_cases;
mod streams;
mod usm;
mod wrong_adapters;
