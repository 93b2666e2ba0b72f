//! A body of server-sent events, with keep-alive comments while it is silent.

use std::{
    collections::VecDeque,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures::{Stream, StreamExt, stream::BoxStream};
use tokio::time::{Instant, Sleep, sleep};

use crate::message::Message;

/// Larger data is written from where it lies, not copied beside its event's name.
const COPY_LIMIT: usize = 16 * 1024;

pub struct Event {
    pub name: &'static str,
    /// One line.
    pub data: Bytes,
}

impl Event {
    pub fn message(data: Bytes) -> Self {
        Self { name: "message", data }
    }
}

impl From<Message> for Event {
    fn from(message: Message) -> Self {
        Self::message(message.into_bytes())
    }
}

pub struct Events {
    source: BoxStream<'static, Event>,
    unwritten: VecDeque<Bytes>,
    silence: Pin<Box<Sleep>>,
    keep_alive: Duration,
}

impl Events {
    pub fn new(source: impl Stream<Item = Event> + Send + 'static, keep_alive: Duration) -> Self {
        // The first comment comes at once, because some proxies hold the head until the body starts.
        let silence = Box::pin(sleep(Duration::ZERO));
        Self { source: source.fuse().boxed(), unwritten: VecDeque::new(), silence, keep_alive }
    }

    pub fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Option<Bytes>> {
        if let Some(chunk) = self.unwritten.pop_front() {
            return Poll::Ready(Some(chunk));
        }
        let chunk = match self.source.poll_next_unpin(cx) {
            Poll::Ready(None) => return Poll::Ready(None),
            Poll::Ready(Some(event)) => self.encode(event),
            Poll::Pending => {
                ready!(self.silence.as_mut().poll(cx));
                Bytes::from_static(b": keep-alive\n\n")
            }
        };
        self.silence.as_mut().reset(Instant::now() + self.keep_alive);
        Poll::Ready(Some(chunk))
    }

    fn encode(&mut self, Event { name, data }: Event) -> Bytes {
        let parts = [b"event: ", name.as_bytes(), b"\ndata: ", &data, b"\n\n"];
        if data.len() <= COPY_LIMIT {
            return parts.concat().into();
        }
        let start = parts[..3].concat();
        self.unwritten.extend([data, Bytes::from_static(b"\n\n")]);
        start.into()
    }
}
