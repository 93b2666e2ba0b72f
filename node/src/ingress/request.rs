//! What a route needs to know of a request, and reading its body within the limits.

use std::{borrow::Cow, pin::pin, sync::Arc, time::Duration};

use bytes::{Bytes, BytesMut};
use http::{StatusCode, header, request::Parts};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use tokio::time::timeout;

use super::{
    allowance::{Allowances, SMALL, Share},
    rejection::Rejection,
};
use crate::{access::Caller, message::Packet, name::Target, wait::within};

/// An authenticated request to a target.
pub struct Call {
    pub head: Parts,
    pub caller: Caller,
    pub target: Target,
    pub accepts_json: bool,
    pub accepts_events: bool,
    pub keep_alive: Duration,
    /// Counts a large body for as long as the request holds it.
    pub share: Option<Share>,
}

impl Call {
    pub fn new(head: Parts, caller: Caller, target: Target, keep_alive: Duration) -> Self {
        let (mut json, mut events) = (false, false);
        let accepted = head.headers.get_all(header::ACCEPT).iter().filter_map(|v| v.to_str().ok());
        for range in accepted.flat_map(|ranges| ranges.split(',')) {
            let range = range.split(';').next().unwrap_or_default().trim();
            let is_any_of = |types: [&str; 3]| types.iter().any(|t| range.eq_ignore_ascii_case(t));
            json |= is_any_of(["application/json", "application/*", "*/*"]);
            events |= is_any_of(["text/event-stream", "text/*", "*/*"]);
        }
        // A client that names neither is served as if it had named both.
        let (accepts_json, accepts_events) = (json || !events, events || !json);
        Self { head, caller, target, accepts_json, accepts_events, keep_alive, share: None }
    }

    pub fn header(&self, name: impl header::AsHeaderName) -> Option<&str> {
        self.head.headers.get(name).map(|value| value.to_str().unwrap_or("?"))
    }

    pub fn query(&self, name: &str) -> Option<Cow<'_, str>> {
        let mut pairs = url::form_urlencoded::parse(self.head.uri.query()?.as_bytes());
        pairs.find(|(key, _)| key == name).map(|(_, value)| value)
    }

    /// Sends the request's trace context along with its messages.
    pub fn traced(&self, mut packet: Packet) -> Packet {
        const LONGEST: usize = 128;
        if let Some(traceparent) = self.header("traceparent").filter(|t| t.len() <= LONGEST) {
            let traceparent = Some(Arc::from(traceparent));
            packet.messages.iter_mut().for_each(|m| m.set_traceparent(traceparent.clone()));
        }
        packet
    }
}

/// Reads the messages in a body.
pub async fn read(
    call: &mut Call,
    mut body: Incoming,
    allowances: &Allowances,
    patience: Duration,
) -> Result<Packet, Rejection> {
    let limit = allowances.largest;
    let declared = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
    let mut whole = BytesMut::new();
    let rejection = loop {
        let size = declared.max(whole.len());
        if size > limit.bytes() {
            let cause = format!("the body is larger than the limit of {limit} (max_message_size)");
            break Rejection::new(StatusCode::PAYLOAD_TOO_LARGE, cause);
        }
        if size > SMALL && call.share.is_none() {
            let allowance = allowances.of(&call.caller);
            let room = allowance.take(if declared > 0 { declared } else { limit.bytes() });
            let Ok(share) = Box::pin(timeout(patience, room)).await else {
                let cause = "this client's other large requests fill its room: send fewer at once";
                break Rejection::new(StatusCode::SERVICE_UNAVAILABLE, cause);
            };
            call.share = share;
        }
        let Some(chunk) = next_chunk(&mut body, patience).await? else {
            call.share.iter_mut().for_each(|share| share.shrink_to(whole.len()));
            return Ok(Packet::parse_input(whole.freeze())?);
        };
        if whole.is_empty() && body.is_end_stream() && chunk.len() <= limit.bytes() {
            return Ok(Packet::parse_input(chunk)?);
        }
        whole.reserve(declared.saturating_sub(whole.len()));
        whole.extend_from_slice(&chunk);
    };
    // A client that is still sending would see a reset in place of the reason.
    let is_sending = !whole.is_empty() || !call.head.headers.contains_key(header::EXPECT);
    drop((whole, call.share.take()));
    let mut to_discard = if is_sending { limit.bytes().max(16 << 20) * 4 } else { 0 };
    while to_discard > 0
        && let Ok(Some(chunk)) = next_chunk(&mut body, patience).await
    {
        to_discard = to_discard.saturating_sub(chunk.len());
    }
    Err(rejection)
}

async fn next_chunk(body: &mut Incoming, patience: Duration) -> Result<Option<Bytes>, Rejection> {
    match within(patience, pin!(body.frame())).await {
        Ok(None) => Ok(None),
        Ok(Some(Ok(frame))) => Ok(Some(frame.into_data().unwrap_or_default())),
        Ok(Some(Err(error))) => Err(Rejection::new(
            StatusCode::BAD_REQUEST,
            format!("the body cannot be read: {error}"),
        )),
        Err(_) => Err(Rejection::new(StatusCode::REQUEST_TIMEOUT, "the body stopped arriving")),
    }
}
