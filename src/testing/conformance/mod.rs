//! The conformance suite.

mod abilities;
mod examples;
mod properties;
mod run;
mod subject;
mod suite;
mod watched;

pub use suite::Conformance;
