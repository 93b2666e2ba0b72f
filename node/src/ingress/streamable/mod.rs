//! Streamable HTTP for the revisions that have sessions.

mod streams;

use std::sync::Arc;

use futures::StreamExt;
use http::StatusCode;

use self::streams::Streams;
use super::{
    events::Event,
    rejection::Rejection,
    reply::{self, Expect, Response},
    request::Call,
    table::Table,
};
use crate::{
    message::{
        Packet,
        mcp::{self, SESSION_ID, code},
    },
    router::Router,
    session::{End, Era, Session},
};

pub struct Streamable {
    router: Arc<Router>,
    sessions: Table<Streams>,
}

impl Streamable {
    pub fn new(router: Arc<Router>) -> Arc<Self> {
        Arc::new(Self { router, sessions: Table::new() })
    }

    pub async fn post(self: &Arc<Self>, call: Call, packet: Packet) -> Result<Response, Rejection> {
        match call.header(SESSION_ID) {
            Some(id) => exchange(&self.sessions.get(&call, id)?, call, packet, false).await,
            None => Box::pin(self.initialize(call, packet)).await,
        }
    }

    async fn initialize(
        self: &Arc<Self>,
        call: Call,
        packet: Packet,
    ) -> Result<Response, Rejection> {
        let begins = matches!(&packet.messages[..], [only]
            if only.method() == mcp::INITIALIZE && only.request_id().is_some());
        if !begins {
            let cause = "send `initialize` first, and then its Mcp-Session-Id with each request";
            return Err(Rejection::bad_request(code::INVALID_REQUEST, cause));
        }
        let Session { input, output, control } =
            self.router.open(call.caller.clone(), call.target.clone(), Era::Any).await?;
        let streams =
            Streams::new(input, control.clone(), self.router.registry.sessions().limits());
        let id = self.sessions.insert(&call, control.clone(), streams.clone());
        let header = id.as_ref().try_into().expect("a session id is URL-safe Base64");
        let (this, routing) = (self.clone(), streams.clone());
        tokio::spawn(async move {
            routing.route(output).await;
            this.sessions.retire(id);
        });
        let mut response = exchange(&streams, call, packet, true).await?;
        // A drain can end the session right after its handshake. With the id the client then gets
        // 404 and starts again; without it, 400.
        if control.reason().is_none() || response.status().is_success() {
            response.headers_mut().insert(SESSION_ID, header);
        }
        Ok(response)
    }

    /// The standing stream, for what the server says between calls.
    pub fn listen(&self, call: &Call) -> Result<Response, Rejection> {
        let stream = self.find(call)?.listen();
        Ok(reply::events(stream.map(Event::from), call.keep_alive))
    }

    pub async fn delete(&self, call: &Call) -> Result<Response, Rejection> {
        let streams = self.find(call)?;
        streams.control.end(End::closed());
        // So that the client's next session can have this one's slot.
        streams.control.released().await;
        Ok(reply::empty(StatusCode::OK))
    }

    fn find(&self, call: &Call) -> Result<Arc<Streams>, Rejection> {
        let missing = || {
            Rejection::method_not_allowed("POST, OPTIONS", "GET and DELETE need an Mcp-Session-Id")
        };
        self.sessions.get(call, call.header(SESSION_ID).ok_or_else(missing)?)
    }
}

/// Sends a POST's messages, and answers it with whatever belongs to its requests.
async fn exchange(
    streams: &Arc<Streams>,
    mut call: Call,
    packet: Packet,
    is_handshake: bool,
) -> Result<Response, Rejection> {
    let expect = if packet.batch { Expect::Batch } else { Expect::One(reply::status_of) };
    match streams
        .post(packet.messages, call.share.take(), call.accepts_events, is_handshake)
        .await?
    {
        Some(stream) => Ok(reply::with_messages(&call, expect, stream).await),
        None => Ok(reply::empty(StatusCode::ACCEPTED)),
    }
}
