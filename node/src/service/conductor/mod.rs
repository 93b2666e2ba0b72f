//! Stands between a session's front and its backend, so that neither has to enforce anything.
//!
//! It checks each request against the caller's permit, keeps the session's deadlines, and makes
//! sure that every request gets a reply or an error.

mod deadlines;
mod relay;

use std::{pin::pin, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, SetOnce},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use super::{
    Role,
    calls::Call,
    sessions::{Entry, Live, Seat, Sessions},
};
use crate::{
    access::Caller,
    config::{Period, Scope},
    message::{Id, Message},
    session::{Backend, End, EndReason, Refusal, Session, queue},
    telemetry::{Outcome, Recorder},
    wait::{seldom, within},
};

/// What a session is held to, beside its permit and the node's limits.
pub struct Terms {
    pub(super) idle_timeout: Duration,
    pub(super) max_lifetime: Option<Period>,
    pub(super) call_timeout: Option<Period>,
    /// The answer to `server/discover`, for a server that is known not to have it.
    pub(super) older: Option<Refusal>,
    pub(super) retirement: Option<Retirement>,
    /// The front opens another session by itself, so this one can go as soon as it retires.
    pub(super) replaceable: bool,
    /// Told when the backend fails before its first reply.
    pub(super) suspect: Option<Arc<Notify>>,
}

/// The end of a service's settings.
#[derive(Clone)]
pub(super) struct Retirement {
    pub begun: CancellationToken,
    pub over: Arc<SetOnce<End>>,
}

impl Terms {
    /// For a backend that has its own terms: a partner's service, or the hub.
    pub fn idle_after(idle_timeout: Duration) -> Self {
        Self {
            idle_timeout,
            max_lifetime: None,
            call_timeout: None,
            older: None,
            retirement: None,
            replaceable: false,
            suspect: None,
        }
    }
}

struct Conductor {
    sessions: Arc<Sessions>,
    live: Arc<Live>,
    terms: Terms,
    scope: Mutex<Scope>,
    recorder: Option<Recorder>,
    to_client: queue::Sender,
    /// Taken when the client's input is finished, to pass that on.
    to_server: Mutex<Option<queue::Sender>>,
    /// Signalled when the last call in flight finishes, once somebody is waiting for that.
    settled: Notify,
    rescoped: Notify,
}

/// Joins a session to its backend, with a conductor in between.
pub fn conduct(Entry { seat, front, back }: Entry, backend: Session, terms: Terms) -> Session {
    // The wait for a slot does not count as time without a client.
    drop(front.control.hold());
    seat.sessions.clone().spawn(run(seat, terms, back, backend));
    front
}

async fn run(seat: Seat, terms: Terms, front: Backend, back: Session) {
    let Backend { mut input, output: to_client, control, lease } = front;
    let Session { input: to_server, mut output, control: backend } = back;
    let (sessions, live) = (seat.sessions.clone(), seat.live.clone());
    let (caller, target) = (live.permit.caller(), live.permit.target());
    let conductor = Conductor {
        // A probe is not worth a record, and a bridge records each call under its real caller.
        recorder: (live.role == Role::Session)
            .then(|| sessions.telemetry().recorder(live.id, caller, target).opened()),
        // Closed until `guard` has read the permit, which it does before any message moves.
        scope: Mutex::new(Scope::Only(Vec::new())),
        to_server: Mutex::new(Some(to_server)),
        settled: Notify::new(),
        rescoped: Notify::new(),
        live: live.clone(),
        sessions,
        terms,
        to_client,
    };

    let relay = async {
        tokio::select! {
            end = conductor.inbound(&mut input) => end,
            end = conductor.outbound(&mut output) => end,
        }
    };
    let end = tokio::select! {
        biased;
        end = seldom(conductor.guard()) => end,
        end = relay => end,
    };
    let end = control.end(end);
    backend.end(end.clone());
    drop(output);

    let release = async {
        backend.released().await;
        drop((seat, lease));
    };
    tokio::join!(release, conductor.close(&end, input));
}

impl Conductor {
    /// Answers every request that the end left without a reply.
    async fn close(self, end: &End, mut input: queue::Receiver) {
        input.close();
        self.to_server.lock().take();
        let mut unanswered = Vec::new();
        {
            let mut calls = self.live.calls.lock();
            for (id, call) in calls.abandon() {
                self.record(call, Outcome::Lost, 0);
                unanswered.push(id);
            }
            if let Some(recorder) = &self.recorder {
                recorder.close(end, calls.bytes_in, calls.bytes_out);
            }
            let failed = matches!(end.reason, EndReason::Exited | EndReason::Failed);
            if let Some(suspect) =
                self.terms.suspect.as_ref().filter(|_| failed && !calls.has_replied)
            {
                suspect.notify_one();
            }
        }
        // A partner's own node does this from the end frame, which carries no stderr.
        if self.serves_partner() {
            return;
        }
        unanswered.extend(std::iter::from_fn(|| input.try_recv()).filter_map(|m| m.request_id()));
        let send_all = async {
            for id in &unanswered {
                self.to_client.send(end.reply(Some(id))).await.ok()?;
            }
            Some(())
        };
        let _gone_or_stalled = timeout(self.stall_timeout().get(), send_all).await;
    }

    /// Waits for room in the client's queue, but not for a client that has stopped reading.
    async fn room_for(&self, message: &Message) -> Result<queue::Room<'_>, End> {
        let stall = self.stall_timeout();
        match within(stall.get(), pin!(self.to_client.reserve(message))).await {
            Ok(room) => room.ok_or_else(End::closed),
            Err(_) => Err(EndReason::Stalled
                .because(format!("the client read nothing for {stall} (stall_timeout)"))),
        }
    }

    async fn tell_client(&self, message: Message) -> Result<(), End> {
        self.room_for(&message).await?.send(message).map_err(|_| End::closed())
    }

    /// Answers a call in the server's place, and asks the server to stop working on it.
    async fn withdraw(&self, id: &Id, reply: Message, outcome: Outcome) -> Result<(), End> {
        let room = self.room_for(&reply).await?;
        let Some(call) = self.live.calls.lock().withdraw(id) else { return Ok(()) };
        self.record(call, outcome, reply.len());
        if let Some(server) = &*self.to_server.lock() {
            // A server whose queue is full would not read this in time anyway.
            drop(server.try_send(Message::cancellation(id, "ended by slotmesh")));
        }
        self.settled.notify_waiters();
        room.send(reply).map_err(|_| End::closed())
    }

    fn record(&self, call: Call, outcome: Outcome, reply_bytes: usize) {
        if let (Some(recorder), Some(record)) = (&self.recorder, call.record) {
            recorder.finish(record, outcome, reply_bytes);
        }
    }

    /// Only partners have grants. A local caller may use all of a target or none of it.
    fn serves_partner(&self) -> bool {
        matches!(self.live.permit.caller(), Caller::Partner(_))
    }

    fn stall_timeout(&self) -> Period {
        self.sessions.limits().stall_timeout
    }
}
