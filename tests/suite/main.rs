//! Tests that drive the real binary, one module a topic. They are one program, so they link once.

mod audit;
mod bridge;
mod connections;
mod eviction;
mod guards;
mod isolation;
mod legacy_sse;
mod limits;
mod logging;
mod metrics;
mod page;
mod pipes;
mod requests;
mod secrets;
mod shutdown;
mod slots;
mod soak;
mod starting;
mod streams;
mod traces;
mod trees;
