//! The transport under the node's own MCP server: the backend's end of a session, as rmcp sees it.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
};

use bytes::Bytes;
use futures::future::BoxFuture;
use rmcp::{
    RoleServer,
    model::{ClientJsonRpcMessage, GetExtensions, ServerJsonRpcMessage},
    transport::Transport,
};

use super::{Members, Progress, WireError, encode};
use crate::{
    message::{Id, Message, json::Raw, mcp::code},
    session::queue,
};

/// rmcp's values can take 150 times the bytes that they were read from.
const MAX_TYPED: usize = 32 << 10;
const UNREADABLE: &str = "this server cannot read the request's id or parameters";

/// Rides in each request's extensions, and gives its handler the bytes on both sides of rmcp.
#[derive(Clone)]
pub struct Exchange {
    pub request: Message,
    output: queue::Sender,
    result: Arc<OnceLock<Members>>,
}

impl Exchange {
    /// The `arguments` among the tool's arguments, which rmcp is not shown, as they were written.
    pub fn passed_on(&self) -> Option<Bytes> {
        passed_on(&self.request).map(|inner| self.request.bytes().slice(inner.span()))
    }

    /// Where to send progress, if the client asked for it.
    pub fn progress(&self) -> Option<Progress> {
        let token = Bytes::copy_from_slice(self.request.progress_token()?.bytes());
        Some(Progress { to: self.output.clone(), token })
    }

    /// Sets members of the result that the handler goes on to return.
    pub fn set_in_result(&self, members: Members) {
        let _ = self.result.set(members);
    }
}

pub struct ServerWire {
    input: queue::Receiver,
    output: queue::Sender,
    unanswered: HashMap<Id, Arc<OnceLock<Members>>>,
    /// An error on its way out. It is kept here because rmcp may drop a `receive` halfway.
    refusing: Option<BoxFuture<'static, ()>>,
}

impl ServerWire {
    pub fn new(input: queue::Receiver, output: queue::Sender) -> Self {
        Self { input, output, unanswered: HashMap::new(), refusing: None }
    }

    fn admit(&mut self, message: Message) -> Option<ClientJsonRpcMessage> {
        let typed = typed(&message);
        let Some(id) = message.request_id() else {
            if let Some(id) = message.cancels().and_then(Id::read) {
                self.unanswered.remove(&id);
            }
            // The server asks nothing, and a stray response would end rmcp's handshake.
            return typed.ok().filter(|m| matches!(m, ClientJsonRpcMessage::Notification(_)));
        };
        let output = self.output.clone();
        let Ok(ClientJsonRpcMessage::Request(mut typed)) = typed else {
            let cause = typed.err().unwrap_or(UNREADABLE);
            let refusal = Message::failure(Some(&id), code::INVALID_REQUEST, cause);
            self.refusing = Some(Box::pin(async move { drop(output.send(refusal).await) }));
            return None;
        };
        let result = self.unanswered.entry(id).or_default().clone();
        typed.request.extensions_mut().insert(Exchange { request: message, output, result });
        Some(ClientJsonRpcMessage::Request(typed))
    }

    fn prepare(&mut self, typed: &ServerJsonRpcMessage) -> Result<Message, WireError> {
        let message = encode(typed, &Members::new())?;
        let result = message.id().and_then(|id| self.unanswered.remove(&id));
        result.as_deref().and_then(OnceLock::get).map_or(Ok(message), |set| encode(typed, set))
    }
}

/// The message for rmcp, without the arguments that `call_tool` passes on.
fn typed(message: &Message) -> Result<ClientJsonRpcMessage, &'static str> {
    let json = message.bytes();
    let parts: [&[u8]; 3] = match passed_on(message).map(Raw::span) {
        Some(span) => [&json[..span.start], b"{}", &json[span.end..]],
        None => [json, b"", b""],
    };
    if parts.iter().map(|part| part.len()).sum::<usize>() > MAX_TYPED {
        return Err(
            "the request is larger than 32 KiB, apart from the arguments that it passes on",
        );
    }
    serde_json::from_slice(&parts.concat()).map_err(|_| UNREADABLE)
}

fn passed_on(request: &Message) -> Option<Raw<'_>> {
    request.params()?.get("arguments")?.get("arguments").filter(|inner| inner.is_object())
}

impl Transport<RoleServer> for ServerWire {
    type Error = WireError;

    fn send(
        &mut self,
        typed: ServerJsonRpcMessage,
    ) -> impl Future<Output = Result<(), WireError>> + Send + 'static {
        let (message, output) = (self.prepare(&typed), self.output.clone());
        async move { output.send(message?).await.map_err(|_| WireError::Ended) }
    }

    async fn receive(&mut self) -> Option<ClientJsonRpcMessage> {
        loop {
            if let Some(refusing) = &mut self.refusing {
                refusing.await;
                self.refusing = None;
            }
            let Some(message) = self.input.recv().await else { break };
            if let Some(typed) = self.admit(message) {
                return Some(typed);
            }
        }
        // rmcp gives pending replies only seconds once it sees the end. It asks again after each.
        if !self.unanswered.is_empty() {
            std::future::pending::<()>().await;
        }
        None
    }

    async fn close(&mut self) -> Result<(), WireError> {
        Ok(())
    }
}
