//! rmcp over a session, for the places where the node is an MCP client or server itself.
//!
//! rmcp runs the lifecycle. Its typed messages drop unknown fields and round numbers, so tool
//! definitions, arguments and results travel beside it as the bytes they were.

mod client;
mod client_wire;
mod server_wire;

use bytes::Bytes;
use rmcp::model::Implementation;
use serde::Serialize;

pub use self::{
    client::{CallError, Client},
    client_wire::Progress,
    server_wire::{Exchange, ServerWire},
};
use crate::{
    message::{
        Message, ParseError,
        json::{self, Raw},
    },
    session::{Era, Session},
};

/// Calls one tool on a fresh session, and returns the result as the server wrote it.
pub async fn call(
    session: Session,
    era: Era,
    tool: &str,
    arguments: Bytes,
) -> Result<Bytes, CallError> {
    Client::connect_in_time(session, era).await?.call(tool, arguments, None, None).await
}

/// How the node introduces itself.
pub fn implementation() -> Implementation {
    Implementation::new("slotmesh", env!("CARGO_PKG_VERSION"))
}

/// Members of an object, each with its value as JSON.
pub type Members = Vec<(&'static str, Bytes)>;

#[derive(Debug, thiserror::Error)]
pub enum WireError {
    #[error("the session has ended")]
    Ended,
    #[error(transparent)]
    Unwritable(#[from] serde_json::Error),
    #[error(transparent)]
    Invalid(#[from] ParseError),
}

/// One of rmcp's messages, with `members` set in its parameters or result.
fn encode(typed: &impl Serialize, members: &Members) -> Result<Message, WireError> {
    let message = Message::parse(serde_json::to_vec(typed)?.into())?;
    let Some(object) = message.params().or(message.result()).filter(|_| !members.is_empty()) else {
        return Ok(message);
    };
    let mut merged = Vec::new();
    object.for_each_member(|key, value: Raw| {
        if !members.iter().any(|(name, _)| key.as_str().as_deref() == Some(name)) {
            merged.push([key.bytes(), b":", value.bytes()].concat());
        }
    });
    merged
        .extend(members.iter().map(|(name, json)| [b"\"", name.as_bytes(), b"\":", json].concat()));
    Ok(message.edited(&mut [(object.span(), json::enclose(b"{}", merged))])?)
}
