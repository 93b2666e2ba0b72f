//! A JSON-RPC message: its bytes, on one line, with a parsed envelope beside them.

mod batches;
mod envelope;
mod id;
pub mod json;
mod lines;
pub mod mcp;
pub mod mirror;
mod schemas;
#[cfg(test)]
mod tests;

use std::{borrow::Cow, fmt, sync::Arc};

use bytes::{Bytes, BytesMut};
use serde_json::Value;

pub use self::{
    batches::Batches,
    id::{Id, take_answered},
    lines::{LineError, Lines},
    schemas::KnownSchemas,
};
use self::{
    envelope::{Envelope, MAX_DEPTH},
    json::{Raw, Span},
    mcp::code,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Request,
    Notification,
    Response,
}

/// Always valid JSON-RPC, with no line break in it.
#[derive(Clone)]
pub struct Message {
    bytes: Bytes,
    envelope: Envelope,
    kind: Kind,
    /// Travels beside the message, because the message itself is never edited for tracing.
    traceparent: Option<Arc<str>>,
    /// Beside the message too, because a server can write any error code.
    undelivered: bool,
}

/// What one body, line or event held.
pub struct Packet {
    pub messages: Vec<Message>,
    /// The messages came in an array, so their replies belong in one.
    pub batch: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct ParseError {
    pub code: i32,
    cause: String,
    /// The id, if it was read before the fault.
    pub id: Option<Id>,
    is_reply: bool,
}

const MAX_BATCH: usize = 1000;

impl Packet {
    /// Reads a message or a batch from a server, whose output is passed on whenever it can be.
    pub fn parse(bytes: Bytes) -> Result<Self, ParseError> {
        let json = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes).trim_ascii();
        if !json.starts_with(b"[") {
            let message = Message::parse(bytes.slice_ref(json))?;
            return Ok(Self { messages: vec![message], batch: false });
        }
        // Counted first, since a list of the elements of a huge batch is far larger than the batch.
        let mut scanner = json::Scanner::new(json);
        if !(1..=MAX_BATCH).contains(&scanner.array(|s| s.value().map(drop))?) {
            return Err(ParseError::invalid(&format!("a batch holds 1 to {MAX_BATCH} messages")));
        }
        let parse = |element: Raw| Message::parse(bytes.slice_ref(element.bytes()));
        let messages = Raw::new(json).elements()?.into_iter().map(parse);
        Ok(Self { messages: messages.collect::<Result<_, _>>()?, batch: true })
    }

    /// Reads a message or a batch from a client, refusing what could break a server's parser.
    pub fn parse_input(bytes: Bytes) -> Result<Self, ParseError> {
        let packet = Self::parse(bytes)?;
        packet.messages.iter().try_for_each(Message::check_input)?;
        Ok(packet)
    }
}

impl Message {
    /// Reads exactly one message. Line breaks between its tokens become spaces.
    pub fn parse(mut bytes: Bytes) -> Result<Self, ParseError> {
        let (envelope, kind) = Envelope::read(&bytes)?;
        if envelope.multiline {
            let mut line = BytesMut::from(bytes);
            line.iter_mut().filter(|b| matches!(b, b'\n' | b'\r')).for_each(|b| *b = b' ');
            bytes = line.freeze();
        }
        Ok(Self { bytes, envelope, kind, traceparent: None, undelivered: false })
    }

    /// The checks that a client's message must pass and a server's need not.
    pub fn check_input(&self) -> Result<(), ParseError> {
        let cause = match str::from_utf8(&self.bytes) {
            Err(_) => "it is not UTF-8".to_owned(),
            Ok(_) if self.envelope.too_deep => format!("it nests deeper than {MAX_DEPTH} levels"),
            Ok(_) => return Ok(()),
        };
        Err(ParseError { id: self.id(), ..ParseError::invalid(&cause) })
    }

    pub fn request(id: &Id, method: &str, params: &Value) -> Self {
        Self::own(format_args!(r#""id":{id},"method":{},"params":{params}"#, Value::from(method)))
    }

    pub fn notification(method: &str, params: &Value) -> Self {
        Self::own(format_args!(r#""method":{},"params":{params}"#, Value::from(method)))
    }

    pub fn success(id: &Id, result: &Value) -> Self {
        Self::own(format_args!(r#""id":{id},"result":{result}"#))
    }

    /// A reply whose result keeps the bytes that a server wrote.
    pub fn success_raw(id: &Id, result: &[u8]) -> Result<Self, ParseError> {
        Self::reply_raw(id, "result", result)
    }

    /// The same for an error.
    pub fn failure_raw(id: &Id, error: &[u8]) -> Result<Self, ParseError> {
        Self::reply_raw(id, "error", error)
    }

    fn reply_raw(id: &Id, member: &str, value: &[u8]) -> Result<Self, ParseError> {
        let start = format!(r#"{{"jsonrpc":"2.0","id":{id},"{member}":"#);
        Self::parse([start.as_bytes(), value, b"}"].concat().into())
    }

    pub fn failure(id: Option<&Id>, code: i32, message: &str) -> Self {
        Self::failure_with(id, &serde_json::json!({ "code": code, "message": message }))
    }

    /// An error reply with a whole `error` object.
    pub fn failure_with(id: Option<&Id>, error: &Value) -> Self {
        let id = id.map_or("null".into(), Id::to_string);
        Self::own(format_args!(r#""id":{id},"error":{error}"#))
    }

    /// Tells a server to stop work on a request.
    pub fn cancellation(id: &Id, reason: &str) -> Self {
        let (method, reason) = (mcp::CANCELLED, Value::from(reason));
        Self::own(format_args!(
            r#""method":"{method}","params":{{"requestId":{id},"reason":{reason}}}"#
        ))
    }

    fn own(members: fmt::Arguments) -> Self {
        Self::parse(format!(r#"{{"jsonrpc":"2.0",{members}}}"#).into())
            .expect("a message built from JSON values is valid")
    }

    /// A copy in which each span holds another JSON value. Every other byte is kept.
    pub fn edited<V: AsRef<[u8]>>(&self, edits: &mut [(Span, V)]) -> Result<Self, ParseError> {
        edits.sort_by_key(|(span, _)| span.start);
        let growth: usize = edits.iter().map(|(_, value)| value.as_ref().len()).sum();
        let mut bytes = Vec::with_capacity(self.len() + growth);
        let mut kept = 0;
        for (span, value) in edits {
            bytes.extend_from_slice(&self.bytes[kept..span.start]);
            bytes.extend_from_slice(value.as_ref());
            kept = span.end;
        }
        bytes.extend_from_slice(&self.bytes[kept..]);
        let (traceparent, undelivered) = (self.traceparent.clone(), self.undelivered);
        Ok(Self { traceparent, undelivered, ..Self::parse(bytes.into())? })
    }

    /// The same message, which keeps `guard` until the last copy of its bytes is dropped.
    pub fn holding(self, guard: impl Send + 'static) -> Self {
        struct Guarded<G> {
            bytes: Bytes,
            _guard: G,
        }
        impl<G> AsRef<[u8]> for Guarded<G> {
            fn as_ref(&self) -> &[u8] {
                &self.bytes
            }
        }
        Self { bytes: Bytes::from_owner(Guarded { bytes: self.bytes, _guard: guard }), ..self }
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    pub fn into_bytes(self) -> Bytes {
        self.bytes
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    pub fn id(&self) -> Option<Id> {
        self.raw_id().and_then(Id::read)
    }

    /// The id, if this is a request and so is owed a reply.
    pub fn request_id(&self) -> Option<Id> {
        if self.kind == Kind::Request { self.id() } else { None }
    }

    /// The id, if this is a response that has one. An error with a null id answers no request.
    pub fn reply_id(&self) -> Option<Id> {
        if self.kind == Kind::Response { self.id() } else { None }
    }

    pub fn raw_id(&self) -> Option<Raw<'_>> {
        self.envelope.id.within(&self.bytes)
    }

    /// The method; empty for a response.
    pub fn method(&self) -> Cow<'_, str> {
        self.envelope.method.within(&self.bytes).and_then(Raw::as_str).unwrap_or_default()
    }

    pub fn params(&self) -> Option<Raw<'_>> {
        self.envelope.params.within(&self.bytes)
    }

    pub fn result(&self) -> Option<Raw<'_>> {
        self.envelope.result.within(&self.bytes)
    }

    pub fn error(&self) -> Option<Raw<'_>> {
        self.envelope.error.within(&self.bytes).filter(|error| !error.is_null())
    }

    pub fn error_code(&self) -> Option<i32> {
        self.error()?.get("code")?.as_i64()?.try_into().ok()
    }

    /// `name` in the parameters: the tool of a call, or the prompt.
    pub fn name(&self) -> Option<Cow<'_, str>> {
        self.envelope.name.within(&self.bytes)?.as_str()
    }

    /// A member of `_meta` in the parameters or the result.
    pub fn meta(&self, key: &str) -> Option<Raw<'_>> {
        self.envelope.meta.within(&self.bytes)?.get(key)
    }

    pub fn result_type(&self) -> Option<Cow<'_, str>> {
        self.envelope.result_type.within(&self.bytes)?.as_str()
    }

    /// Whether this is a tool's result that reports a failure.
    pub fn is_tool_error(&self) -> bool {
        self.envelope.tool_error
    }

    /// The id that a cancellation names.
    pub fn cancels(&self) -> Option<Raw<'_>> {
        let cancels = self.kind == Kind::Notification && self.method() == mcp::CANCELLED;
        self.params().filter(|_| cancels)?.get("requestId")
    }

    /// The token that a request asks for progress with, or that a progress notification carries.
    pub fn progress_token(&self) -> Option<Raw<'_>> {
        match self.kind {
            Kind::Request => self.meta("progressToken"),
            Kind::Notification if self.method() == mcp::PROGRESS => {
                self.params()?.get("progressToken")
            }
            _ => None,
        }
    }

    /// Whether this is a result that lists tools or capabilities.
    pub fn advertises(&self) -> bool {
        self.envelope.advertises
    }

    /// Whether parsers could disagree on the id, method or tool: `Name` beside `name`, say.
    pub fn is_ambiguous(&self) -> bool {
        self.envelope.ambiguous
    }

    /// Whether this is a node's error for a request that no server saw, and so may be sent again.
    pub fn is_undelivered(&self) -> bool {
        self.undelivered
    }

    pub fn undelivered(self, undelivered: bool) -> Self {
        Self { undelivered, ..self }
    }

    /// The W3C trace context that travels beside the message.
    pub fn traceparent(&self) -> Option<&Arc<str>> {
        self.traceparent.as_ref()
    }

    pub fn set_traceparent(&mut self, traceparent: Option<Arc<str>>) {
        self.traceparent = traceparent;
    }
}

/// Leaves out the payload, which must never reach a log.
impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {} ({} bytes)", self.kind, self.method(), self.len())
    }
}

impl ParseError {
    fn invalid(cause: &str) -> Self {
        let cause = format!("not a JSON-RPC message: {cause}");
        Self { code: code::INVALID_REQUEST, cause, id: None, is_reply: false }
    }

    /// The error for the client that sent the bytes.
    pub fn reply(&self) -> Message {
        Message::failure(self.id.as_ref(), self.code, &self.cause)
    }

    /// If the bytes were a server's broken reply, the error that its request gets instead.
    pub fn in_place_of_reply(&self) -> Option<Message> {
        let id = self.id.as_ref().filter(|_| self.is_reply)?;
        let cause = format!("the server's reply cannot be read: {self}");
        Some(Message::failure(Some(id), code::BACKEND_FAILED, &cause))
    }
}

impl From<json::Invalid> for ParseError {
    fn from(invalid: json::Invalid) -> Self {
        Self { code: code::PARSE_ERROR, cause: invalid.to_string(), id: None, is_reply: false }
    }
}
