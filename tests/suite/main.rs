//! Tests that drive the real binary, one module a topic. They are one program, so they link once.

mod bridge;
mod connections;
mod eviction;
mod guards;
mod isolation;
mod legacy_sse;
mod limits;
mod pipes;
mod requests;
mod secrets;
mod shutdown;
mod slots;
mod soak;
mod starting;
mod streams;
mod trees;
mod audit;
mod logging;
mod metrics;
mod page;
mod traces;
