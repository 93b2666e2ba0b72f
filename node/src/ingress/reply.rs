//! Builds responses: rejections, and a POST's replies as JSON or as a stream.

use std::{
    convert::Infallible,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use http::{HeaderValue, StatusCode, header};
use hyper::body::{Frame, SizeHint};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use super::{
    events::{Event, Events},
    request::Call,
};
use crate::{
    message::{Id, Message, ParseError, json::enclose, mcp::code},
    session::{End, Refusal},
};

pub type Response = http::Response<Body>;

pub const METHODS: HeaderValue = HeaderValue::from_static("GET, POST, DELETE, OPTIONS");
const JSON: &str = "application/json";
/// A batch's replies are gathered into one body up to this size, and streamed beyond it.
const MAX_GATHERED: usize = 8 << 20;

pub enum Body {
    Full(Bytes),
    Events(Box<Events>),
}

impl From<Bytes> for Body {
    fn from(bytes: Bytes) -> Self {
        Self::Full(bytes)
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let chunk = match self.get_mut() {
            Self::Full(bytes) => Poll::Ready(Some(std::mem::take(bytes)).filter(|b| !b.is_empty())),
            Self::Events(events) => events.poll_chunk(cx),
        };
        chunk.map(|chunk| chunk.map(|chunk| Ok(Frame::data(chunk))))
    }

    fn is_end_stream(&self) -> bool {
        matches!(self, Self::Full(bytes) if bytes.is_empty())
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Full(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Self::Events(_) => SizeHint::new(),
        }
    }
}

pub fn empty(status: StatusCode) -> Response {
    let mut response = Response::new(Bytes::new().into());
    *response.status_mut() = status;
    response
}

pub fn full(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = empty(status).map(|_| Body::Full(body.into()));
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    match status {
        StatusCode::UNAUTHORIZED => {
            headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))
        }
        StatusCode::METHOD_NOT_ALLOWED => headers.insert(header::ALLOW, METHODS),
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
            headers.insert(header::RETRY_AFTER, 1.into())
        }
        _ => None,
    };
    response
}

pub fn events(
    source: impl Stream<Item = Event> + Send + 'static,
    keep_alive: Duration,
) -> Response {
    let mut response = Response::new(Body::Events(Box::new(Events::new(source, keep_alive))));
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache, no-transform"));
    headers.insert("x-accel-buffering", HeaderValue::from_static("no"));
    response
}

/// What the status of a reply's response depends on.
pub enum Expect {
    /// One reply, whose error code may call for a status of its own.
    One(fn(i32) -> StatusCode),
    Batch,
}

/// Answers a POST with `messages`, which end after its last reply.
///
/// The head waits for the first message or the first keep-alive. If only replies come by then, the
/// response is plain JSON, with the status that the reply calls for.
pub async fn with_messages(
    call: &Call,
    expect: Expect,
    mut messages: impl Stream<Item = Message> + Send + Unpin + 'static,
) -> Response {
    let patience = Instant::now() + call.keep_alive;
    let (mut early, mut size) = (Vec::new(), 0);
    loop {
        let next = match call.accepts_events {
            true => timeout_at(patience, messages.next()).await,
            false => Ok(messages.next().await),
        };
        let message = match next {
            Ok(Some(message)) => message,
            Ok(None) if call.accepts_json && !early.is_empty() => {
                return full(
                    StatusCode::OK,
                    JSON,
                    enclose(b"[]", early.iter().map(Message::bytes)),
                );
            }
            // Cancelled, so there is no reply.
            Ok(None) if !call.accepts_events => return empty(StatusCode::ACCEPTED),
            Ok(None) => return events(stream::iter(early).map(Event::from), call.keep_alive),
            Err(_) => break,
        };
        let is_reply = message.reply_id().is_some();
        if let (true, Expect::One(status_of)) = (is_reply, &expect) {
            let status = message.error_code().map_or(StatusCode::OK, status_of);
            if call.accepts_json || status != StatusCode::OK {
                return full(status, JSON, message.into_bytes());
            }
        }
        size += message.len();
        if is_reply || call.accepts_events {
            early.push(message);
        }
        if call.accepts_events && (!is_reply || size > MAX_GATHERED) {
            break;
        }
    }
    events(stream::iter(early).chain(messages).map(Event::from), call.keep_alive)
}

/// The status for one of the node's own errors. A server's error is a 200.
pub fn status_of(error: i32) -> StatusCode {
    match error {
        code::SESSION_ENDED => StatusCode::NOT_FOUND,
        code::OVER_QUOTA => StatusCode::TOO_MANY_REQUESTS,
        code::BACKEND_FAILED => StatusCode::BAD_GATEWAY,
        code::DRAINING => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::OK,
    }
}

/// An HTTP error with a JSON-RPC error that names the cause.
#[derive(Debug)]
pub struct Rejection {
    status: StatusCode,
    code: i32,
    message: String,
    data: Option<Box<Value>>,
    id: Option<Id>,
}

impl Rejection {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let code = code::for_status(status.as_u16());
        Self { status, code, message: message.into(), data: None, id: None }
    }

    pub fn bad_request(code: i32, message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message).with_code(code)
    }

    pub fn method_not_allowed(message: &str) -> Self {
        Self::new(StatusCode::METHOD_NOT_ALLOWED, message)
    }

    pub fn session_ended(end: &End) -> Self {
        Self::new(StatusCode::NOT_FOUND, format!("the session has ended: {}", end.detailed()))
    }

    pub fn with_code(self, code: i32) -> Self {
        Self { code, ..self }
    }

    pub fn with_data(self, data: Value) -> Self {
        Self { data: Some(Box::new(data)), ..self }
    }

    pub fn answering(self, id: Option<Id>) -> Self {
        Self { id, ..self }
    }
}

impl From<Refusal> for Rejection {
    fn from(refusal: Refusal) -> Self {
        let status = StatusCode::from_u16(refusal.kind.status()).unwrap_or(StatusCode::BAD_GATEWAY);
        Self::new(status, refusal.message).with_code(refusal.kind.code())
    }
}

impl From<ParseError> for Rejection {
    fn from(error: ParseError) -> Self {
        Self::bad_request(error.code, error.to_string()).answering(error.id)
    }
}

impl From<Rejection> for Response {
    fn from(Rejection { status, code, message, data, id }: Rejection) -> Self {
        let mut error = json!({ "code": code, "message": message });
        if let Some(data) = data {
            error["data"] = *data;
        }
        full(status, JSON, Message::failure_with(id.as_ref(), &error).into_bytes())
    }
}
