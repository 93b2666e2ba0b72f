//! slotmesh: a per-session MCP mesh node. `docs/architecture.md` is the map.

mod access;
mod config;
mod message;
mod name;
mod process;
mod report;
mod secret;
mod session;
mod store;
mod telemetry;
mod text;

fn main() {}
