//! The transport under [`Client`](super::Client): the front's end of a session, as rmcp sees it.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use futures::{StreamExt, stream::BoxStream};
use parking_lot::Mutex;
use rmcp::{
    RoleClient,
    model::{
        ClientJsonRpcMessage, ErrorData, GetExtensions, RequestId, ServerJsonRpcMessage,
        ServerResult,
    },
    transport::Transport,
};
use serde_json::json;
use tokio::time::{Instant, timeout_at};

use super::{Members, WireError, encode};
use crate::{
    message::{
        Id, Kind, Message,
        mcp::{self, code, meta},
    },
    session::{Era, Output, Session, queue},
};

/// Where a call's progress goes, and under which token.
#[derive(Clone)]
pub struct Progress {
    pub to: queue::Sender,
    /// JSON.
    pub token: Bytes,
}

/// Rides in a request's extensions, and carries what must keep its bytes past rmcp.
#[derive(Clone, Default)]
pub struct Tap {
    /// Set in the request's parameters.
    pub members: Members,
    pub traceparent: Option<Arc<str>>,
    pub progress: Option<Progress>,
    pub reply: Arc<OnceLock<Message>>,
}

struct Waiting {
    id: RequestId,
    token: Option<Id>,
    progress: Option<Progress>,
    reply: Arc<OnceLock<Message>>,
}

type Requests = Arc<Mutex<HashMap<Id, Waiting>>>;

pub struct ClientWire {
    input: queue::Sender,
    requests: Requests,
    greeting: Arc<OnceLock<Message>>,
    /// A stream keeps its place when rmcp drops a `receive` halfway.
    replies: BoxStream<'static, ServerJsonRpcMessage>,
}

impl ClientWire {
    /// The server's answer to the handshake is put in `greeting`.
    pub fn new(session: Session, era: Era, greeting: Arc<OnceLock<Message>>) -> Self {
        let requests = Requests::default();
        let reader = Reader {
            output: session.output,
            input: session.input.clone(),
            requests: requests.clone(),
            era,
            greeted: false,
        };
        let replies = futures::stream::unfold(reader, |mut reader| async {
            reader.next().await.map(|reply| (reply, reader))
        });
        Self { input: session.input, requests, greeting, replies: replies.fuse().boxed() }
    }

    fn prepare(&self, mut typed: ClientJsonRpcMessage) -> Result<Message, WireError> {
        let ClientJsonRpcMessage::Request(request) = &mut typed else {
            let message = encode(&typed, &Members::new())?;
            if let Some(id) = message.cancels().and_then(Id::read) {
                self.requests.lock().remove(&id);
            }
            return Ok(message);
        };
        let id = request.id.clone();
        // The handshake is the only request that rmcp makes by itself.
        let handshake = || Tap { reply: self.greeting.clone(), ..Tap::default() };
        let tap = request.request.extensions_mut().remove::<Tap>().unwrap_or_else(handshake);
        let mut message = encode(&typed, &tap.members)?;
        message.set_traceparent(tap.traceparent);
        let token = message.progress_token().and_then(Id::read);
        let waiting = Waiting { id, token, progress: tap.progress, reply: tap.reply };
        self.requests.lock().extend(message.id().map(|id| (id, waiting)));
        Ok(message)
    }
}

impl Transport<RoleClient> for ClientWire {
    type Error = WireError;

    fn send(
        &mut self,
        typed: ClientJsonRpcMessage,
    ) -> impl Future<Output = Result<(), WireError>> + Send + 'static {
        let (message, input) = (self.prepare(typed), self.input.clone());
        async move {
            // If the session has ended, its output says why once it has been read to the end.
            let _ = input.send(message?).await;
            Ok(())
        }
    }

    async fn receive(&mut self) -> Option<ServerJsonRpcMessage> {
        self.replies.next().await
    }

    async fn close(&mut self) -> Result<(), WireError> {
        Ok(())
    }
}

/// How long `server/discover` may go unanswered before a ping follows it, and after that ping's
/// answer.
const PATIENCE: Duration = Duration::from_secs(1);

struct Reader {
    output: Output,
    input: queue::Sender,
    requests: Requests,
    era: Era,
    greeted: bool,
}

impl Reader {
    /// Puts the next reply in its tap, and returns what rmcp needs to know of it.
    async fn next(&mut self) -> Option<ServerJsonRpcMessage> {
        if !std::mem::replace(&mut self.greeted, true) {
            let reply = self.greeting().await?;
            // A server that could not read the request answers with no id.
            let (_, waiting) = self.requests.lock().drain().next()?;
            let outline = outline(&reply, self.era);
            let _ = waiting.reply.set(reply);
            return Some(match outline {
                Ok(result) => ServerJsonRpcMessage::response(result, waiting.id),
                Err(error) => ServerJsonRpcMessage::error(error, Some(waiting.id)),
            });
        }
        loop {
            let reply = self.reply().await?;
            if let Some(waiting) = reply.id().and_then(|id| self.requests.lock().remove(&id)) {
                let _ = waiting.reply.set(reply);
                return Some(ServerJsonRpcMessage::response(ServerResult::empty(()), waiting.id));
            }
        }
    }

    /// Some older servers ignore `server/discover`. Only they answer `ping` with a result, which
    /// tells them from a newer one that is slow to start.
    async fn greeting(&mut self) -> Option<Message> {
        if self.era == Era::Any {
            return self.reply().await;
        }
        if let Ok(reply) = timeout_at(Instant::now() + PATIENCE, self.reply()).await {
            return reply;
        }
        let ping = Id::Text("slotmesh-ping".into());
        let meta = json!({ meta::VERSION: mcp::SESSIONLESS_REVISION, meta::CAPABILITIES: {} });
        let _ =
            self.input.send(Message::request(&ping, mcp::PING, &json!({ "_meta": meta }))).await;
        match self.reply().await? {
            reply if reply.id() != Some(ping) => Some(reply),
            pong if pong.error().is_some() => self.reply().await,
            _ => timeout_at(Instant::now() + PATIENCE, self.reply()).await.ok()?,
        }
    }

    /// The next response. The rest is dealt with here, one message at a time: rmcp would start a
    /// task for each, with no limit and in no order.
    async fn reply(&mut self) -> Option<Message> {
        loop {
            let message = self.output.recv().await.ok()?;
            match message.kind() {
                Kind::Response => return Some(message),
                Kind::Notification => self.pass_on_progress(message).await,
                Kind::Request => drop(self.input.send(answer(&message)).await),
            }
        }
    }

    async fn pass_on_progress(&mut self, notification: Message) {
        let Some(token) = notification.progress_token() else { return };
        let id = Id::read(token);
        let progress = {
            let requests = self.requests.lock();
            requests.values().find(|waiting| waiting.token == id).and_then(|w| w.progress.clone())
        };
        if let Some(Progress { to, token: theirs }) = progress
            && let Ok(notification) = notification.edited(&mut [(token.span(), theirs)])
        {
            let _ = to.send(notification).await;
        }
    }
}

/// What a client with no capabilities says to a server's request.
fn answer(request: &Message) -> Message {
    match request.id() {
        Some(id) if request.method() == mcp::PING => Message::success(&id, &json!({})),
        id => Message::failure(id.as_ref(), code::METHOD_NOT_FOUND, "this client only calls tools"),
    }
}

const MAX_REVISIONS_SIZE: usize = 4096;

/// The part of a greeting that negotiation needs. The node relays any server, so it must not judge
/// one by fields that it has no use for.
fn outline(greeting: &Message, era: Era) -> Result<ServerResult, ErrorData> {
    let member = |name| greeting.result()?.get(name)?.to_value(MAX_REVISIONS_SIZE);
    let outline = match era {
        Era::Any => serde_json::from_value(json!({
            "protocolVersion": member("protocolVersion"),
            "capabilities": {},
            "serverInfo": { "name": "", "version": "" },
        }))
        .map(ServerResult::InitializeResult),
        Era::Sessionless => serde_json::from_value(json!({
            "resultType": "complete",
            "supportedVersions": member("supportedVersions"),
            "capabilities": {},
            "ttlMs": 0,
            "cacheScope": "private",
        }))
        .map(ServerResult::DiscoverResult),
    };
    outline.map_err(|_| ErrorData::invalid_request("it names no protocol revision", None))
}
