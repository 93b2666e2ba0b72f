//! The path of each message through the conductor.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::Conductor;
use crate::{
    message::{
        Id, Message,
        mcp::{self, code},
    },
    service::{
        calls::{Call, Calls, MAX_IN_FLIGHT, Subject},
        gate,
    },
    session::{End, Output, RefusalKind, queue},
    telemetry::Outcome,
};

/// Ids and names are kept while their request is in flight, so they have a limit of their own.
const MAX_LABEL: usize = 4096;
/// How long a backend gets to end by itself once it knows that the input is finished.
const FAREWELL: Duration = Duration::from_secs(5);

impl Conductor {
    /// From the client to the server.
    pub(super) async fn inbound(&self, input: &mut queue::Receiver) -> End {
        let to_server = self.to_server.lock().clone();
        while let (Some(mut message), Some(server)) = (input.recv().await, &to_server) {
            let verdict = match message.request_id() {
                Some(id) => self.begin(id, &mut message).map_err(Some),
                None => self.note(&message).then_some(()).ok_or(None),
            };
            match verdict {
                // If the backend is gone, `outbound` is about to learn why.
                Ok(()) => drop(server.send(message).await),
                Err(None) => {}
                Err(Some(reply)) => {
                    if let Err(end) = self.tell_client(reply).await {
                        return end;
                    }
                }
            }
        }
        // Many servers exit at the end of their input, so it stays open while replies are due.
        let _overdue = timeout(self.sessions.limits().drain_timeout.get(), self.settle()).await;
        drop((to_server, self.to_server.lock().take()));
        sleep(FAREWELL).await;
        End::closed()
    }

    /// Puts a request in flight, or returns the reply that it gets instead.
    fn begin(&self, id: Id, request: &mut Message) -> Result<(), Message> {
        let record = self.recorder.as_ref().map(|recorder| recorder.begin(request));
        let call = Call { subject: Subject::of(request), began: Instant::now(), record };
        let mut calls = self.live.calls.lock();
        calls.bytes_in += request.len() as u64;
        match self.judge(&id, request, &call.subject, &calls) {
            Ok(()) => {
                calls.begin(id, call);
                Ok(())
            }
            Err((reply, outcome)) => {
                self.record(call, outcome, reply.len());
                Err(reply)
            }
        }
    }

    fn judge(
        &self,
        id: &Id,
        request: &Message,
        subject: &Subject,
        calls: &Calls,
    ) -> Result<(), (Message, Outcome)> {
        let refuse =
            |code, cause: &str, outcome| Err((Message::failure(Some(id), code, cause), outcome));
        if let Some(end) = self.live.control.reason() {
            return Err((end.reply(Some(id)), Outcome::Lost));
        }
        if self.is_draining() {
            let refusal = RefusalKind::Draining.because("the session is ending: open a new one");
            return Err((refusal.reply(Some(id)).undelivered(true), Outcome::Error));
        }
        if let Err(refusal) = self.live.permit.count_request() {
            return Err((refusal.reply(Some(id)), Outcome::OverQuota));
        }
        let label = match subject {
            Subject::Tool(label) | Subject::Method(label) => label.len(),
            Subject::Subscription | Subject::Ping => 0,
        };
        if label.max(request.raw_id().map_or(0, |id| id.bytes().len())) > MAX_LABEL {
            let cause = format!("an id, method or tool name is longer than {MAX_LABEL} bytes");
            return refuse(code::INVALID_REQUEST, &cause, Outcome::Error);
        }
        if self.serves_partner() {
            gate::admit_request(&self.scope.lock(), request, id, subject)
                .map_err(|reply| (reply, Outcome::Denied))?;
        }
        if let Some(older) = self.terms.older.as_ref().filter(|_| request.method() == mcp::DISCOVER)
        {
            // Some older servers exit on this, and the client is about to fall back on this pipe.
            return Err((older.reply(Some(id)), Outcome::Error));
        }
        if calls.contains(id) {
            let cause = "a request with this id is still in flight in this session";
            return refuse(code::INVALID_REQUEST, cause, Outcome::Error);
        }
        if calls.len() >= MAX_IN_FLIGHT {
            let cause =
                format!("over the limit of {MAX_IN_FLIGHT} requests in flight in a session");
            return refuse(code::OVER_QUOTA, &cause, Outcome::OverQuota);
        }
        Ok(())
    }

    /// Takes note of a client's notification or response. Returns whether it may pass.
    fn note(&self, message: &Message) -> bool {
        if self.serves_partner() && !gate::admits_other(&self.scope.lock(), message) {
            let refusal = RefusalKind::Forbidden.because("a message outside the grant was dropped");
            self.sessions.refused(&self.live.permit, &refusal);
            return false;
        }
        let mut calls = self.live.calls.lock();
        calls.bytes_in += message.len() as u64;
        calls.initialized |= message.method() == mcp::INITIALIZED;
        self.note_cancellation(message, &mut calls);
        true
    }

    fn note_cancellation(&self, message: &Message, calls: &mut Calls) {
        if let Some(call) = message.cancels().and_then(Id::read).and_then(|id| calls.cancel(&id)) {
            self.record(call, Outcome::Cancelled, 0);
            self.settled.notify_waiters();
        }
    }

    /// From the server to the client.
    pub(super) async fn outbound(&self, output: &mut Output) -> End {
        loop {
            let passed = match output.recv().await {
                Ok(message) => self.pass_out(message).await,
                Err(end) => Err(end),
            };
            if let Err(end) = passed {
                return end;
            }
        }
    }

    async fn pass_out(&self, message: Message) -> Result<(), End> {
        let Some(message) = gate::conceal(&self.scope.lock(), message) else { return Ok(()) };
        // Room comes first: if the session ends during the wait, the call is still owed its error.
        let room = self.room_for(&message).await?;
        let mut calls = self.live.calls.lock();
        calls.bytes_out += message.len() as u64;
        if let Some(id) = message.reply_id() {
            calls.has_replied = true;
            match calls.answer(&id) {
                Some(call) => self.record(call, Outcome::of(&message), message.len()),
                None if calls.was_withdrawn(&id) => return Ok(()),
                None => {}
            }
            if !calls.is_busy() {
                self.settled.notify_waiters();
            }
        } else if !calls.initialized {
            // With no handshake a server has no requests of its own, so this ends a subscription.
            self.note_cancellation(&message, &mut calls);
        }
        room.send(message).map_err(|_| End::closed())
    }
}
