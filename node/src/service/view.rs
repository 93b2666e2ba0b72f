//! What the rest of the node, and partners, are told about services and sessions.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;

use crate::{
    access::Caller,
    config::{Origin, ServiceSpec},
    message::{json::Raw, mcp},
    name::{Name, Target},
    session::{End, Era, SessionId},
};

#[derive(Clone, Debug)]
pub enum Health {
    /// The first probe has not finished.
    Starting,
    Healthy,
    /// How the last probe's session ended. Partners get its message without its stderr.
    Unhealthy(End),
}

impl Health {
    pub fn label(&self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Healthy => "healthy",
            Self::Unhealthy(_) => "unhealthy",
        }
    }
}

/// What the last successful probe found.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Offer {
    /// The server's own name and version, as plain text.
    pub server: String,
    /// The revisions that the server agreed to or listed.
    pub revisions: Vec<String>,
    pub tools: Vec<Tool>,
    /// The server refused to list some or all of its tools.
    pub unlisted: bool,
}

impl Offer {
    /// Whether the server is known not to have the sessionless revision.
    pub fn is_older(&self) -> bool {
        !self.revisions.is_empty() && !self.revisions.iter().any(|r| mcp::is_sessionless(r))
    }

    /// How to begin a session with the server.
    pub fn era(&self) -> Era {
        Era::for_revisions(&self.revisions)
    }

    pub fn tool(&self, name: &str) -> Option<&Tool> {
        self.tools.iter().find(|tool| tool.name == name)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tool {
    pub name: String,
    /// The definition as the server wrote it.
    pub json: Bytes,
}

impl Tool {
    /// `None` unless `json` is an object with a name.
    pub fn read(json: Bytes) -> Option<Self> {
        let name = Raw::new(&json).get("name")?.as_str()?.into_owned();
        Some(Self { name, json })
    }
}

/// A service that a local caller can reach, here or on a partner.
#[derive(Clone, Debug)]
pub struct Listing {
    pub target: Target,
    pub health: Health,
    pub offer: Arc<Offer>,
}

/// A local service.
#[derive(Clone, Debug)]
pub struct ServiceView {
    pub name: Name,
    pub origin: Origin,
    pub spec: Arc<ServiceSpec>,
    pub health: Health,
    pub offer: Arc<Offer>,
    /// Held by sessions, probes, spares, the bridge, and trees that are still ending.
    pub slots_used: usize,
    pub spares: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Session,
    Probe,
    Bridge,
}

impl Role {
    pub fn label(self) -> &'static str {
        match self {
            Self::Session => "session",
            Self::Probe => "probe",
            Self::Bridge => "bridge",
        }
    }
}

#[derive(Clone, Debug)]
pub struct SessionView {
    pub id: SessionId,
    pub role: Role,
    pub caller: Caller,
    pub target: Target,
    pub age: Duration,
    /// Since the last message in either direction.
    pub idle: Duration,
    pub in_flight: usize,
}
