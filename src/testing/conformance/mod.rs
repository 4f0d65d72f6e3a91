//! The conformance suite.

mod abilities;
mod examples;
mod properties;
mod run;
mod streams;
mod subject;
mod suite;
mod watched;
mod zeroing;

pub use streams::StreamConformance;
pub use suite::Conformance;
