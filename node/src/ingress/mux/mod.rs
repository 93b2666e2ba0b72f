//! Lets independent requests share one session, by giving each an id of the node's own.
//!
//! This is safe only where the server has no requests of its own to make: the sessionless revision,
//! and the bridge, which refuses them.

mod ids;

use std::{
    collections::HashMap,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI64, Ordering},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use futures::{Stream, StreamExt};
use http::StatusCode;
use parking_lot::Mutex;
use serde_json::json;
use tokio::{
    sync::{Semaphore, oneshot},
    time::timeout,
};

use self::ids::Original;
use super::{
    rejection::Rejection,
    reply::{self, Response, Undelivered},
};
use crate::{
    access::Caller,
    message::{
        Id, Kind, Message,
        json::Raw,
        mcp::{self, code},
    },
    session::{Control, Hold, Output, Session, queue},
};

/// How long one request's reader may hold up the others before its request is cancelled.
const STALL: Duration = Duration::from_secs(2);
/// Cancellations and answers that may wait for room in the input.
const MAX_DEFERRED: usize = 2048;

/// What happens to the notifications that no request can take.
pub enum Strays {
    /// They go to nobody, and a request's own are never dropped.
    Discard,
    /// They go to a feed, and a request that is slow to read its own loses them.
    Publish(Box<dyn Fn(Message) + Send + Sync>),
}

pub struct Mux {
    input: queue::Sender,
    pub control: Control,
    waiting: Mutex<HashMap<i64, Waiting>>,
    next_key: AtomicI64,
    deferred: Arc<Semaphore>,
    /// The session still finishes its calls, but takes no more.
    draining: AtomicBool,
}

struct Waiting {
    caller: Caller,
    original: Original,
    is_subscription: bool,
    wants_logs: bool,
    notes: queue::Sender,
    /// Apart from the notes, so that a reply never waits for room.
    reply: oneshot::Sender<Message>,
}

impl Mux {
    pub fn start(Session { input, output, control }: Session, strays: Strays) -> Arc<Self> {
        let (waiting, draining) = Default::default();
        let (next_key, deferred) = (AtomicI64::new(1), Arc::new(Semaphore::new(MAX_DEFERRED)));
        let mux = Arc::new(Self { input, control, waiting, next_key, deferred, draining });
        tokio::spawn(mux.clone().distribute(output, strays));
        mux
    }

    pub fn is_spent(&self) -> bool {
        self.control.reason().is_some() || self.draining.load(Ordering::Relaxed)
    }

    /// Sends a request. Dropping the result before its reply cancels the request.
    pub async fn call(
        self: &Arc<Self>,
        caller: &Caller,
        request: &Message,
    ) -> Result<Exchange, Rejection> {
        if request.is_ambiguous() {
            let cause = "the request repeats or disguises a key, so its id cannot be mapped";
            return Err(Rejection::bad_request(code::INVALID_REQUEST, cause));
        }
        let key = self.next_key.fetch_add(1, Ordering::Relaxed);
        let (disguised, original) = ids::disguise(request, key)?;
        let ((notes, noted), (reply, replied)) = (queue::bounded(), oneshot::channel());
        let waiting = Waiting {
            caller: caller.clone(),
            original,
            is_subscription: request.method() == mcp::LISTEN,
            wants_logs: request.meta(mcp::meta::LOG_LEVEL).is_some(),
            notes,
            reply,
        };
        self.waiting.lock().insert(key, waiting);
        let exchange = Exchange {
            mux: self.clone(),
            key,
            noted,
            replied: Some(replied),
            _hold: self.control.hold(),
        };
        if self.input.send(disguised).await.is_err() {
            self.finish(key, &self.control.ended().await.reply(Some(&Id::Integer(key))));
        }
        Ok(exchange)
    }

    /// Sends a request of the node's own, and waits for the reply.
    pub async fn ask(
        self: &Arc<Self>,
        method: &str,
        params: &serde_json::Value,
    ) -> Option<Message> {
        let request = Message::request(&Id::Integer(0), method, params);
        let mut exchange = self.call(&Caller::Node, &request).await.ok()?;
        loop {
            let message = exchange.next().await?;
            if message.kind() == Kind::Response {
                return Some(message);
            }
        }
    }

    /// Passes on a client's notification. A cancellation counts only if it names exactly one of
    /// that caller's requests.
    pub async fn notify(&self, caller: &Caller, notification: Message) {
        let Some(id) = notification.cancels().map(Id::read) else {
            let names_no_request = notification.method() != mcp::CANCELLED;
            if names_no_request && !notification.is_ambiguous() {
                drop(self.input.send(notification).await);
            }
            return;
        };
        let is_named = |waiting: &Waiting| {
            waiting.caller == *caller && Id::read(Raw::new(&waiting.original.id)) == id
        };
        let named =
            only(self.waiting.lock().iter().filter(|(_, w)| is_named(w)).map(|(key, _)| *key));
        if let Some(key) = named {
            self.cancel(key, "the client cancelled the request");
        }
    }

    fn cancel(&self, key: i64, reason: &str) -> Option<Waiting> {
        let waiting = self.waiting.lock().remove(&key)?;
        self.send_soon(Message::cancellation(&Id::Integer(key), reason));
        Some(waiting)
    }

    /// Sends without waiting. So many left over means that the server has stopped reading.
    fn send_soon(&self, message: Message) {
        if let Err(message) = self.input.try_send(message)
            && let Ok(turn) = self.deferred.clone().try_acquire_owned()
        {
            let input = self.input.clone();
            tokio::spawn(async move { drop((input.send(message).await, turn)) });
        }
    }

    fn finish(&self, key: i64, reply: &Message) {
        let Some(waiting) = self.waiting.lock().remove(&key) else { return };
        if reply.is_undelivered() {
            self.draining.store(true, Ordering::Relaxed);
        }
        waiting.finish(reply);
    }

    async fn distribute(self: Arc<Self>, mut output: Output, strays: Strays) {
        let end = loop {
            let message = match output.recv().await {
                Ok(message) => message,
                Err(end) => break end,
            };
            match (message.kind(), ids::owner(&message), &strays) {
                (Kind::Request, ..) => self.refuse(&message),
                (Kind::Response, Some(Some(key)), _) => self.finish(key, &message),
                (Kind::Notification, Some(Some(key)), _) => self.note(key, message, &strays).await,
                (Kind::Notification, None, Strays::Publish(publish)) => publish(message),
                (Kind::Notification, None, Strays::Discard) => {
                    if let Some(key) = self.log_owner().filter(|_| message.method() == mcp::LOG) {
                        self.note(key, message, &strays).await;
                    }
                }
                _ => {}
            }
        };
        for (key, waiting) in std::mem::take(&mut *self.waiting.lock()) {
            waiting.finish(&end.reply(Some(&Id::Integer(key))));
        }
    }

    /// A log line names no request, so it can be tied to one only when that one is alone.
    fn log_owner(&self) -> Option<i64> {
        let waiting = self.waiting.lock();
        let (key, alone) = only(waiting.iter().filter(|(_, waiting)| !waiting.is_subscription))?;
        alone.wants_logs.then_some(*key)
    }

    async fn note(&self, key: i64, message: Message, strays: &Strays) {
        let Some((notes, note)) = self.waiting.lock().get(&key).and_then(|waiting| {
            // Any other cancellation by a server names a request of its own, not this one.
            let applies = waiting.is_subscription || message.cancels().is_none();
            let note = ids::restore(&message, &waiting.original).filter(|_| applies)?;
            Some((waiting.notes.clone(), note))
        }) else {
            return;
        };
        if let Strays::Publish(_) = strays {
            drop(notes.try_send(note));
        } else if timeout(STALL, notes.send(note)).await.is_err() {
            let cause = "the client stopped reading this request's stream";
            let reply = Message::failure(Some(&Id::Integer(key)), code::for_status(408), cause);
            self.cancel(key, cause).into_iter().for_each(|waiting| waiting.finish(&reply));
        }
        if message.cancels().is_some() {
            self.waiting.lock().remove(&key);
        }
    }

    fn refuse(&self, request: &Message) {
        let Some(id) = request.id() else { return };
        let cause = "this connection is shared, so there is no one client to ask";
        let reply = match &*request.method() {
            mcp::PING => Message::success(&id, &json!({})),
            _ => Message::failure(Some(&id), code::METHOD_NOT_FOUND, cause),
        };
        self.send_soon(reply);
    }
}

impl Waiting {
    fn finish(self, reply: &Message) {
        if let Some(reply) = ids::restore(reply, &self.original) {
            drop(self.reply.send(reply));
        }
    }
}

fn only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}

/// One request's notifications, and then its reply.
pub struct Exchange {
    mux: Arc<Mux>,
    key: i64,
    noted: queue::Receiver,
    replied: Option<oneshot::Receiver<Message>>,
    _hold: Hold,
}

impl Stream for Exchange {
    type Item = Message;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Message>> {
        if let Some(note) = ready!(self.noted.poll_recv(cx)) {
            return Poll::Ready(Some(note));
        }
        let Some(replied) = &mut self.replied else { return Poll::Ready(None) };
        let reply = ready!(Pin::new(replied).poll(cx));
        self.replied = None;
        Poll::Ready(reply.ok())
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.mux.cancel(self.key, "the client disconnected");
    }
}

/// The client of a shared session has no session of its own to lose, so it is told to try again.
pub fn status_of(error: i32) -> StatusCode {
    match error {
        code::SESSION_ENDED => StatusCode::SERVICE_UNAVAILABLE,
        error => reply::status_of(error),
    }
}

/// Makes a second attempt if the session ended, or began to drain, just as the request came. The
/// request has then not reached the server, so it cannot run twice.
pub async fn with_retry<F>(attempt: impl Fn() -> F) -> Result<Response, Rejection>
where
    F: Future<Output = Result<Response, Rejection>>,
{
    match attempt().await? {
        response if response.extensions().get::<Undelivered>().is_some() => attempt().await,
        response => Ok(response),
    }
}
