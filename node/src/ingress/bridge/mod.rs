//! The bridge: one process that a service's local callers share, with a feed that may drop events.
//!
//! It needs a `BridgePermit`, which no partner can have, and nothing in the mesh refers to it.

mod feed;

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::StatusCode;
use serde_json::json;
use tokio::time::timeout;

use self::feed::Feed;
use super::{
    mux::{self, Mux, Strays},
    once::{Expires, OpenOnce},
    rejection::Rejection,
    reply::{self, Expect, Response},
    request::Call,
};
use crate::{
    access::{BridgePermit, Caller},
    message::{
        Id, Kind, Message, Packet,
        json::Raw,
        mcp::{self, code},
    },
    name::Name,
    router::Router,
    session::{EndReason, Era, Refusal, RefusalKind, SessionId},
    telemetry::Outcome,
};

pub struct Bridges {
    router: Arc<Router>,
    bridges: OpenOnce<Name, Bridge>,
}

struct Bridge {
    mux: Arc<Mux>,
    /// Owned by the task that reads the process, so that the listeners' streams end with it.
    feed: Weak<Feed>,
    /// The result of the one handshake. A server of the sessionless revision alone has none.
    greeting: Option<Bytes>,
    id: SessionId,
}

impl Expires for Bridge {
    fn is_spent(&self) -> bool {
        self.mux.is_spent()
    }
}

impl Bridges {
    pub fn new(router: Arc<Router>) -> Self {
        Self { router, bridges: OpenOnce::new() }
    }

    pub async fn listen(&self, call: Call) -> Result<Response, Rejection> {
        let mut permit = self.authorize(&call)?;
        let bridge = self.bridge(&permit).await?;
        let hold = bridge.mux.control.hold();
        let lapsed = async move {
            permit.lapsed().await;
            drop(hold);
        };
        let events = stream::iter(bridge.feed.upgrade().map(|feed| feed.listen())).flatten();
        Ok(reply::events(events.take_until(lapsed), call.keep_alive))
    }

    pub async fn post(&self, call: Call, mut packet: Packet) -> Result<Response, Rejection> {
        let permit = self.authorize(&call)?;
        let message = packet.messages.pop().filter(|_| !packet.batch).ok_or_else(|| {
            Rejection::bad_request(code::INVALID_REQUEST, "the bridge takes one message at a time")
        })?;
        if let Some(id) = message.request_id() {
            return mux::with_retry(|| self.request(&call, permit.clone(), &id, message.clone()))
                .await;
        }
        // The handshake is done already, and the server's requests never reach a caller.
        if message.kind() == Kind::Notification && message.method() != mcp::INITIALIZED {
            self.bridge(&permit).await?.mux.notify(&call.caller, message).await;
        }
        Ok(reply::empty(StatusCode::ACCEPTED))
    }

    async fn request(
        &self,
        call: &Call,
        mut permit: BridgePermit,
        id: &Id,
        mut request: Message,
    ) -> Result<Response, Rejection> {
        let bridge = self.bridge(&permit).await?;
        let expect = Expect::One(mux::status_of);
        match (&*request.method(), &bridge.greeting) {
            (mcp::INITIALIZE, Some(greeting)) => {
                let greeting = stream::iter([Message::success_raw(id, greeting)?]);
                return Ok(reply::with_messages(call, expect, greeting).await);
            }
            (mcp::DISCOVER, Some(_)) => {
                let cause = "the bridge speaks the revisions that have `initialize`";
                return Err(RefusalKind::OlderRevision.because(cause).into());
            }
            _ => {}
        }
        let recorder = self.router.telemetry.recorder(bridge.id, &call.caller, &call.target);
        let mut record = Record { call: Some(recorder.begin(&mut request)), recorder };
        let exchange = bridge.mux.call(&call.caller, &request).await?;
        let messages = exchange.inspect(move |message| record.observe(message));
        let id = id.clone();
        let lapsed = Box::pin(async move { permit.lapsed().await.reply(Some(&id)) });
        let mut messages = messages.take_until(lapsed);
        let messages = stream::poll_fn(move |cx| {
            messages.poll_next_unpin(cx).map(|next| next.or_else(|| messages.take_result()))
        });
        Ok(reply::with_messages(call, expect, messages).await)
    }

    fn authorize(&self, call: &Call) -> Result<BridgePermit, Refusal> {
        if call.target.partner.is_some() || call.target.is_hub() {
            return Err(RefusalKind::Unknown.because("only local services have a bridge"));
        }
        self.router.access.authorize_bridge(call.caller.clone(), call.target.service.clone())
    }

    async fn bridge(&self, permit: &BridgePermit) -> Result<Arc<Bridge>, Refusal> {
        let open = || Bridge::start(self.router.clone(), permit.clone());
        let bridge = self.bridges.get_or_open(&permit.target().service, open).await;
        bridge.inspect_err(|why| {
            self.router.telemetry.refused(permit.caller(), Some(permit.target()), why)
        })
    }
}

impl Bridge {
    async fn start(router: Arc<Router>, permit: BridgePermit) -> Result<Arc<Self>, Refusal> {
        let (id, session) = router.registry.open_bridge(&permit).await?;
        let (name, feed) = (permit.target().service.clone(), Arc::new(Feed::default()));
        let service = router.registry.get(&name);
        let weak = Arc::downgrade(&feed);
        let publish = move |message: Message| match feed.publish(&message) {
            0 => {}
            lost => router.telemetry.bridge_dropped(&name, lost),
        };
        let mux = Mux::start(session, Strays::Publish(Box::new(publish)));
        let greeting = match service.filter(|service| service.offer.era() == Era::Any) {
            Some(service) => Some(greet(&mux, service.spec.start_timeout.get()).await?),
            None => None,
        };
        Ok(Arc::new(Self { mux, feed: weak, greeting, id }))
    }
}

/// Does the handshake, and returns the server's result.
async fn greet(mux: &Arc<Mux>, patience: Duration) -> Result<Bytes, Refusal> {
    let params = json!({
        "protocolVersion": mcp::SESSION_REVISIONS.last(),
        "capabilities": {},
        "clientInfo": { "name": "slotmesh-bridge", "version": env!("CARGO_PKG_VERSION") },
    });
    let reply = timeout(patience, mux.ask(mcp::INITIALIZE, &params)).await.ok().flatten();
    let Some(result) = reply.as_ref().and_then(Message::result) else {
        let error =
            reply.as_ref().and_then(|reply| reply.error()?.get("message")).and_then(Raw::as_str);
        let cause =
            format!("the bridge's handshake failed: {}", error.as_deref().unwrap_or("no reply"));
        mux.control.end(EndReason::Failed.because(&*cause));
        return Err(RefusalKind::Failed.because(cause));
    };
    mux.notify(&Caller::Node, Message::notification(mcp::INITIALIZED, &json!({}))).await;
    Ok(Bytes::copy_from_slice(result.bytes()))
}

/// Records a call under its real caller, whom the shared session does not know.
struct Record {
    recorder: crate::telemetry::Recorder,
    call: Option<crate::telemetry::Call>,
}

impl Record {
    fn observe(&mut self, message: &Message) {
        if let Some(call) = self.call.take_if(|_| message.kind() == Kind::Response) {
            self.recorder.finish(call, Outcome::of(message), message.len());
        }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        if let Some(call) = self.call.take() {
            self.recorder.finish(call, Outcome::Cancelled, 0);
        }
    }
}
