//! The requests of one session that are still owed a reply.

use std::collections::{HashMap, VecDeque};

use tokio::time::Instant;

use crate::{
    message::{Id, Message, mcp, take_answered},
    telemetry,
};

pub const MAX_IN_FLIGHT: usize = 1024;
/// How many withdrawn requests are remembered, in case their server answers after all.
const MAX_WITHDRAWN: usize = 256;

pub struct Calls {
    in_flight: HashMap<Id, Call>,
    withdrawn: VecDeque<Id>,
    /// How many of those in flight are subscriptions, which wait rather than work.
    subscriptions: usize,
    pub last_activity: Instant,
    pub bytes_in: u64,
    pub bytes_out: u64,
    /// The server has replied to something.
    pub has_replied: bool,
    /// The client has completed the handshake of a revision with sessions.
    pub initialized: bool,
}

pub struct Call {
    pub subject: Subject,
    pub began: Instant,
    pub record: Option<telemetry::Call>,
}

/// As much of a request as is needed to judge it again when grants change.
#[derive(PartialEq)]
pub enum Subject {
    Tool(Box<str>),
    Subscription,
    Ping,
    Method(Box<str>),
}

impl Subject {
    pub fn of(request: &Message) -> Self {
        match &*request.method() {
            mcp::CALL_TOOL => Self::Tool(request.name().unwrap_or_default().into()),
            mcp::LISTEN => Self::Subscription,
            mcp::PING => Self::Ping,
            method => Self::Method(method.into()),
        }
    }
}

impl Calls {
    pub fn new() -> Self {
        Self {
            in_flight: HashMap::new(),
            withdrawn: VecDeque::new(),
            subscriptions: 0,
            last_activity: Instant::now(),
            bytes_in: 0,
            bytes_out: 0,
            has_replied: false,
            initialized: false,
        }
    }

    pub fn len(&self) -> usize {
        self.in_flight.len()
    }

    pub fn is_busy(&self) -> bool {
        self.in_flight.len() > self.subscriptions
    }

    pub fn contains(&self, id: &Id) -> bool {
        self.in_flight.contains_key(id)
    }

    pub fn begin(&mut self, id: Id, call: Call) {
        self.subscriptions += usize::from(call.subject == Subject::Subscription);
        // Pings keep a connection open. They do not make a session worth its slot.
        if call.subject != Subject::Ping {
            self.last_activity = call.began;
        }
        self.in_flight.insert(id, call);
    }

    /// Takes the call that a server's reply answers.
    pub fn answer(&mut self, id: &Id) -> Option<Call> {
        take_answered(&mut self.in_flight, id).inspect(|call| self.count_off(call))
    }

    pub fn cancel(&mut self, id: &Id) -> Option<Call> {
        self.in_flight.remove(id).inspect(|call| self.count_off(call))
    }

    fn count_off(&mut self, call: &Call) {
        self.subscriptions -= usize::from(call.subject == Subject::Subscription);
        if call.subject != Subject::Ping {
            self.last_activity = Instant::now();
        }
    }

    /// Finishes a call that the node answers in the server's place.
    pub fn withdraw(&mut self, id: &Id) -> Option<Call> {
        let call = self.cancel(id)?;
        if self.withdrawn.len() == MAX_WITHDRAWN {
            self.withdrawn.pop_front();
        }
        self.withdrawn.push_back(id.clone());
        Some(call)
    }

    pub fn was_withdrawn(&self, id: &Id) -> bool {
        self.withdrawn.contains(id)
    }

    pub fn select(&self, wanted: impl Fn(&Call) -> bool) -> Vec<Id> {
        self.in_flight.iter().filter(|(_, call)| wanted(call)).map(|(id, _)| id.clone()).collect()
    }

    /// When the oldest call began, subscriptions aside.
    pub fn oldest(&self) -> Option<Instant> {
        let working = self.in_flight.values().filter(|call| call.subject != Subject::Subscription);
        working.map(|call| call.began).min()
    }

    /// Takes every call, oldest first.
    pub fn abandon(&mut self) -> Vec<(Id, Call)> {
        self.subscriptions = 0;
        let mut calls: Vec<_> = self.in_flight.drain().collect();
        calls.sort_by_key(|(_, call)| call.began);
        calls
    }
}
