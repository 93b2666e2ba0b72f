//! Streamable HTTP in the revision that has no sessions, where headers mirror the body.

use std::collections::HashMap;

use http::HeaderMap;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{
    body::{Body, Rejection},
    fault::Fault,
    link::{Call, Link},
    remote::Turn,
};
use crate::message::{
    Id, Kind, Message,
    json::Raw,
    mcp::{self, code, meta},
    mirror::{self, Param},
};

const MAX_PAGES: usize = 1000;
const MAX_TOOLS: usize = 10_000;
/// More than a server would accept in one request.
const MAX_PARAMS: usize = 100;

/// The tools that want arguments in headers, learnt from the lists that pass by.
#[derive(Default)]
pub struct Schemas(Mutex<HashMap<String, Vec<Param>>>);

impl Schemas {
    fn learn(&self, reply: &Message) {
        let tools = reply.result().and_then(|result| result.get("tools")?.elements().ok());
        for tool in tools.unwrap_or_default() {
            let Some(name) = tool.get("name").and_then(Raw::as_str) else { continue };
            let mut params = Param::of_tool(tool);
            params.truncate(MAX_PARAMS);
            let mut known = self.0.lock();
            if known.len() >= MAX_TOOLS {
                known.clear();
            }
            match params.is_empty() {
                true => known.remove(&*name),
                false => known.insert(name.into_owned(), params),
            };
        }
    }

    /// The headers that `message` needs.
    fn headers(&self, message: &Message) -> HeaderMap {
        let revision = message.meta(meta::VERSION).and_then(Raw::as_str);
        let revision = revision.as_deref().unwrap_or(mcp::SESSIONLESS_REVISION);
        let mut headers = HeaderMap::new();
        headers.insert(mirror::VERSION, mirror::encode(revision));
        headers.insert(mirror::METHOD, mirror::encode(&message.method()));
        let Some(name) = mirror::name(message) else { return headers };
        headers.insert(mirror::NAME, mirror::encode(&name));
        if message.method() == mcp::CALL_TOOL {
            for param in self.0.lock().get(&*name).into_iter().flatten() {
                if let Some(argument) = param.argument(message) {
                    headers.insert(&param.header, mirror::encode(&mirror::text(argument)));
                }
            }
        }
        headers
    }
}

impl Link {
    /// Sends a request and passes on its response. Dropping the future disconnects, which cancels.
    pub async fn ask_alone(&self, call: &Call, request: &Message, turn: Turn) -> Result<(), Fault> {
        let schemas = &self.shared.schemas;
        let headers = schemas.headers(request);
        let (mut first, mut body) = self.begin(call, headers.clone(), request, Some(turn)).await?;
        if first.error_code() == Some(code::HEADER_MISMATCH) && request.method() == mcp::CALL_TOOL {
            // The call has not run, and the tool's schema may have changed.
            self.relearn(request).await;
            let fresh = schemas.headers(request);
            if fresh != headers {
                (first, body) = self.begin(call, fresh, request, None).await?;
            }
        }
        let mut next = Some(first);
        while let Some(message) = next {
            if request.method() == mcp::LIST_TOOLS {
                schemas.learn(&message);
            }
            self.deliver(message).await;
            let Some(body) = &mut body else { return Ok(()) };
            next = call.next(body).await?;
        }
        Err(Fault::Protocol("closed the stream before its reply"))
    }

    /// The revision defines no notification over HTTP, so an upstream may refuse any.
    pub async fn tell_alone(&self, message: &Message, turn: Turn) -> Result<(), Fault> {
        self.post(self.shared.schemas.headers(message), message, Some(turn)).await.map(drop)
    }

    /// The first message of the response, and the rest of it.
    async fn begin(
        &self,
        call: &Call,
        headers: HeaderMap,
        request: &Message,
        turn: Option<Turn>,
    ) -> Result<(Message, Option<Body>), Fault> {
        let response = self.post(headers, request, turn).await?;
        if response.status().is_success() {
            let mut body = self.body(response);
            let first = call.next(&mut body).await?;
            return Ok((
                first.ok_or(Fault::Protocol("answered with no JSON-RPC reply"))?,
                Some(body),
            ));
        }
        let rejection = Rejection::read(response).await;
        if request.method() == mcp::DISCOVER && rejection.suggests_older_server() {
            let cause = "the upstream has only the revisions that begin with `initialize`";
            return Ok((Message::failure(Some(&call.id), code::METHOD_NOT_FOUND, cause), None));
        }
        Ok((rejection.into_reply(&call.id)?, None))
    }

    /// Lists the tools, as the client that sent `request`. On a failure the old schemas stand.
    async fn relearn(&self, request: &Message) -> Option<()> {
        let theirs =
            [meta::VERSION, meta::CAPABILITIES, meta::CLIENT_INFO].into_iter().filter_map(|key| {
                Some((key, serde_json::from_slice::<Value>(request.meta(key)?.bytes()).ok()?))
            });
        let mut params = json!({ "_meta": Value::from_iter(theirs) });
        let call = Call::new(Id::Text("slotmesh-tools".into()));
        for _ in 0..MAX_PAGES {
            let list = Message::request(&call.id, mcp::LIST_TOOLS, &params);
            let headers = self.shared.schemas.headers(&list);
            let (mut page, mut body) = self.begin(&call, headers, &list, None).await.ok()?;
            while page.kind() != Kind::Response {
                page = body.as_mut()?.next().await.ok()??;
            }
            self.shared.schemas.learn(&page);
            params["cursor"] = page.result()?.get("nextCursor")?.as_str()?.into();
        }
        None
    }
}
