//! Programs written against earlier releases. Never edit one: if it fails, the library has broken
//! its promise. `scripts/api-guard` checks the rest of the API.

mod v0_1;
