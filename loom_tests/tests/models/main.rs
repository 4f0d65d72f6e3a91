//! Races in the code that ships, each run under loom in every order that a few preemptions allow.
//!
//! Besides its own assertions, every model checks what the [`rig`] does. Each has a mutant in
//! `mutants.toml` that it must fail on.

#![cfg(loom)]

mod abilities;
mod caches;
mod keys;
mod lifetime;
mod limits;
mod lookup;
mod pages;
mod rig;
mod streams;
