//! The node as an MCP client: of a service that it probes, or whose tool it calls.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use rmcp::{
    RoleClient,
    model::{ClientCapabilities, ClientConfig, ClientRequest, CustomRequest, ProtocolVersion},
    service::{ClientLifecycleMode, RequestHandle, RunningService, serve_client_with_lifecycle},
};
use serde_json::{Value, json};
use tokio::runtime::Handle;

use super::client_wire::{ClientWire, Progress, Tap};
use crate::{
    message::{Message, json::Raw, mcp},
    session::{Control, End, EndReason, Era, Session},
    text,
};

/// How much of a server's own words an error repeats.
const MAX_CAUSE: usize = 2000;
/// A caller does not know a partner's `start_timeout`, so it gives any service that setting's default.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("{}", .0.detailed())]
    Ended(End),
    #[error("{message} (error {code})")]
    Rejected { code: i32, message: String, undelivered: bool },
    #[error("the server's answer cannot be used: {0}")]
    Unusable(String),
    #[error("the tool asks its caller for more input, which needs a full MCP client")]
    NeedsInput,
    #[error("the server did not start within {} s", HANDSHAKE_TIMEOUT.as_secs())]
    Silent,
}

/// A session after its handshake. It offers the server no capabilities. Dropping it ends the session.
pub struct Client {
    service: RunningService<RoleClient, ClientConfig>,
    control: Control,
    greeting: Bytes,
}

impl Client {
    /// [`Self::connect`], for a caller with no time limit of its own.
    pub async fn connect_in_time(session: Session, era: Era) -> Result<Self, CallError> {
        let connecting = tokio::time::timeout(HANDSHAKE_TIMEOUT, Self::connect(session, era));
        connecting.await.unwrap_or(Err(CallError::Silent))
    }

    /// Begins with `initialize`, or with `server/discover` for [`Era::Sessionless`].
    pub async fn connect(session: Session, era: Era) -> Result<Self, CallError> {
        let control = session.control.clone();
        let (version, lifecycle) = match era {
            Era::Any => (ProtocolVersion::LATEST_WITH_INITIALIZE, ClientLifecycleMode::Initialize),
            Era::Sessionless => {
                let version = ProtocolVersion::V_2026_07_28;
                (
                    version.clone(),
                    ClientLifecycleMode::Discover { preferred_versions: vec![version] },
                )
            }
        };
        let config = ClientConfig::new(ClientCapabilities::default(), super::implementation())
            .with_protocol_version(version);
        let greeting = Arc::new(OnceLock::new());
        let wire = ClientWire::new(session, era, greeting.clone());
        let started = serve_client_with_lifecycle(config, wire, lifecycle).await;
        let greeting = result(greeting.get().cloned(), &control)?;
        let unusable = |error| CallError::Unusable(text::plain(&format!("{error}"), MAX_CAUSE));
        Ok(Self { service: started.map_err(unusable)?, control, greeting })
    }

    /// The result of `initialize` or `server/discover`.
    pub fn greeting(&self) -> Raw<'_> {
        Raw::new(&self.greeting)
    }

    pub fn control(&self) -> &Control {
        &self.control
    }

    /// One page of the server's tools.
    pub async fn list_tools(&self, cursor: Option<&str>) -> Result<Bytes, CallError> {
        let params = cursor.map_or_else(|| json!({}), |cursor| json!({ "cursor": cursor }));
        self.request(mcp::LIST_TOOLS, params, Tap::default()).await
    }

    /// Calls a tool with `arguments`, a JSON object. Dropping the future cancels the call.
    pub async fn call(
        &self,
        tool: &str,
        arguments: Bytes,
        progress: Option<Progress>,
        traceparent: Option<Arc<str>>,
    ) -> Result<Bytes, CallError> {
        let members = vec![("arguments", arguments)];
        let tap = Tap { members, progress, traceparent, ..Tap::default() };
        let result = self.request(mcp::CALL_TOOL, json!({ "name": tool }), tap).await?;
        match Raw::new(&result).get("resultType").and_then(Raw::as_str).as_deref() {
            None | Some("complete") => Ok(result),
            Some("input_required") => Err(CallError::NeedsInput),
            Some(other) => {
                Err(CallError::Unusable(format!("its type is `{}`", text::plain(other, 80))))
            }
        }
    }

    async fn request(&self, method: &str, params: Value, tap: Tap) -> Result<Bytes, CallError> {
        let reply = tap.reply.clone();
        let mut request = CustomRequest::new(method, Some(params));
        request.extensions.insert(tap);
        let (request, options) = (ClientRequest::CustomRequest(request), Default::default());
        let mut pending =
            Pending(self.service.send_cancellable_request(request, options).await.ok());
        if let Some(handle) = &mut pending.0 {
            // This only says that the wait is over: the reply itself is in the tap.
            let _ = (&mut handle.rx).await;
        }
        pending.0 = None;
        result(reply.get().cloned(), &self.control)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.control.end(End::closed());
    }
}

/// Cancels its request when it is dropped.
struct Pending(Option<RequestHandle<RoleClient>>);

impl Drop for Pending {
    fn drop(&mut self) {
        if let (Some(request), Ok(runtime)) = (self.0.take(), Handle::try_current()) {
            runtime.spawn(request.cancel(Some("the caller gave up".into())));
        }
    }
}

/// The result in a reply, or why there is none.
fn result(reply: Option<Message>, control: &Control) -> Result<Bytes, CallError> {
    let end = control.reason().filter(|end| end.reason != EndReason::Closed).cloned();
    let Some(reply) = reply else {
        let silent = || CallError::Unusable("the request got no reply".into());
        return Err(end.map_or_else(silent, CallError::Ended));
    };
    if let Some(error) = reply.error() {
        let code = reply.error_code().unwrap_or_default();
        let message = error.get("message").and_then(Raw::as_str).unwrap_or_default();
        return Err(match end {
            Some(end) if code == mcp::code::BACKEND_FAILED => CallError::Ended(end),
            _ => CallError::Rejected {
                code,
                message: text::plain(&message, MAX_CAUSE),
                undelivered: reply.is_undelivered(),
            },
        });
    }
    let result = reply.result().filter(|result| result.is_object());
    let result = result.ok_or_else(|| CallError::Unusable("its result is not an object".into()))?;
    Ok(reply.bytes().slice(result.span()))
}
