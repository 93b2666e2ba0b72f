//! Builds responses, and writes a POST's replies as JSON or as a stream.

use std::{
    convert::Infallible,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use http::{HeaderValue, StatusCode, header};
use hyper::body::{Frame, SizeHint};
use tokio::time::{Instant, timeout_at};

use super::{
    allowance,
    events::{Event, Events},
    rejection::Rejection,
    request::Call,
};
use crate::message::{Message, json::enclose, mcp::code};

pub type Response = http::Response<Body>;

const JSON: &str = "application/json";
/// A batch's replies are gathered into one body up to this size, and streamed beyond it. One that
/// counts against an allowance must not wait for others, which may be waiting for its room.
const MAX_GATHERED: usize = allowance::SMALL;

pub enum Body {
    Full(Bytes),
    Chunks(BoxStream<'static, Bytes>),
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
            Self::Chunks(chunks) => chunks.poll_next_unpin(cx),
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
            Self::Chunks(_) | Self::Events(_) => SizeHint::new(),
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

/// Marks the response to a request that no server saw.
#[derive(Clone)]
pub struct Undelivered;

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
                let undelivered = message.is_undelivered();
                let mut response = full(status, JSON, message.into_bytes());
                if undelivered {
                    response.extensions_mut().insert(Undelivered);
                }
                return response;
            }
        }
        size += message.len();
        if is_reply || call.accepts_events {
            early.push(message);
        }
        if call.accepts_events && (!is_reply || size > MAX_GATHERED) {
            break;
        } else if size > MAX_GATHERED && !early.is_empty() {
            return array(stream::iter(early).chain(messages));
        }
    }
    events(stream::iter(early).chain(messages).map(Event::from), call.keep_alive)
}

/// The replies among `messages`, which begin with one, as an array that is written as they come.
fn array(messages: impl Stream<Item = Message> + Send + 'static) -> Response {
    let replies = messages.filter(|message| std::future::ready(message.reply_id().is_some()));
    let chunks = replies.enumerate().flat_map(|(index, reply)| {
        stream::iter([Bytes::from_static(if index == 0 { b"[" } else { b"," }), reply.into_bytes()])
    });
    let chunks = chunks.chain(stream::iter([Bytes::from_static(b"]")]));
    full(StatusCode::OK, JSON, Bytes::new()).map(|_| Body::Chunks(chunks.boxed()))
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

impl From<Rejection> for Response {
    fn from(rejection: Rejection) -> Self {
        let (status, allow) = (rejection.status, rejection.allow);
        let mut response = full(status, JSON, rejection.into_message().into_bytes());
        response.headers_mut().extend(allow.map(|m| (header::ALLOW, HeaderValue::from_static(m))));
        response
    }
}
