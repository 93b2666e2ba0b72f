//! Streamable HTTP for the revision that has no sessions.
//!
//! Servers keep state in their process all the same, so each caller has one session to a service,
//! which all of its requests share.

mod checks;
mod pins;
mod schemas;

use std::sync::Arc;

use futures::StreamExt;
use http::StatusCode;

pub use self::checks::claims;
use self::{pins::Pins, schemas::Schemas};
use super::{
    mux::{self, Mux, Strays},
    once::{Expires, OpenOnce},
    rejection::Rejection,
    reply::{self, Expect, Response},
    request::Call,
};
use crate::{
    access::Caller,
    message::{
        Kind, Message, Packet,
        mcp::{self, code},
    },
    name::Target,
    router::Router,
    session::Era,
};

const MAX_CLIENT_KEY: usize = 128;

pub struct Sessionless {
    router: Arc<Router>,
    lines: OpenOnce<Key, Line>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    caller: Caller,
    target: Target,
    /// Chosen by clients that share a token and should not share a process.
    client: Option<Box<str>>,
}

/// One caller's line to one service.
struct Line {
    mux: Arc<Mux>,
    schemas: Schemas,
    pins: Pins,
}

impl Expires for Line {
    fn is_spent(&self) -> bool {
        self.mux.is_spent()
    }
}

impl Sessionless {
    pub fn new(router: Arc<Router>) -> Self {
        Self { router, lines: OpenOnce::new() }
    }

    pub async fn post(&self, call: Call, packet: Packet) -> Result<Response, Rejection> {
        let key = Key::of(&call)?;
        let request = checks::sole_message(packet)?;
        if request.kind() == Kind::Notification {
            if let Some(line) = self.lines.get(&key) {
                line.mux.notify(&call.caller, request).await;
            }
            return Ok(reply::empty(StatusCode::ACCEPTED));
        }
        checks::request(&call, &request)?;
        mux::with_retry(|| self.attempt(&call, &key, &request)).await
    }

    async fn attempt(
        &self,
        call: &Call,
        key: &Key,
        request: &Message,
    ) -> Result<Response, Rejection> {
        let open = || {
            let (router, Key { caller, target, .. }) = (self.router.clone(), key.clone());
            async move {
                let session = router.open(caller, target.clone(), Era::Sessionless).await?;
                let schemas =
                    Schemas::new(router.listing(&target).map(|l| l.offer).unwrap_or_default());
                let pins = Pins::new(session.control.clone());
                Ok(Arc::new(Line { mux: Mux::start(session, Strays::Discard), schemas, pins }))
            }
        };
        let line = self.lines.get_or_open(key, open).await?;
        if request.method() == mcp::CALL_TOOL {
            line.schemas.check(&line.mux, call, request).await?;
        }
        let exchange = line.mux.call(&call.caller, request).await?;
        let (topic, lists_tools) = (line.pins.begin(request), request.method() == mcp::LIST_TOOLS);
        let messages = exchange.inspect(move |message| {
            line.pins.observe(&topic, message);
            if lists_tools {
                line.schemas.learn(message);
            }
        });
        Ok(reply::with_messages(call, Expect::One(status_of), messages).await)
    }
}

impl Key {
    fn of(call: &Call) -> Result<Self, Rejection> {
        let client =
            call.query("client").or_else(|| call.header("slotmesh-client").map(Into::into));
        if client.as_ref().is_some_and(|client| client.len() > MAX_CLIENT_KEY) {
            let cause = format!("the client key is longer than {MAX_CLIENT_KEY} bytes");
            return Err(Rejection::bad_request(code::INVALID_REQUEST, cause));
        }
        let (caller, target) = (call.caller.clone(), call.target.clone());
        Ok(Self { caller, target, client: client.map(Into::into) })
    }
}

fn status_of(error: i32) -> StatusCode {
    match error {
        code::METHOD_NOT_FOUND => StatusCode::NOT_FOUND,
        code::HEADER_MISMATCH | code::MISSING_CAPABILITY | code::UNSUPPORTED_VERSION => {
            StatusCode::BAD_REQUEST
        }
        error => mux::status_of(error),
    }
}
