//! Everything but a message that can end a session or a call: time, a changed grant, a drain.

use std::future::pending;

use serde_json::json;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Conductor;
use crate::{
    message::{
        Id, Message,
        mcp::{self, code},
    },
    service::{calls::Subject, gate},
    session::{End, EndReason},
    telemetry::Outcome,
};

impl Conductor {
    /// Each branch waits on its own, so a client that does not read cannot delay a revocation.
    pub(super) async fn guard(&self) -> End {
        let retired = async {
            let Some(retirement) = &self.terms.retirement else { return pending().await };
            retirement.over.wait().await.clone()
        };
        tokio::select! {
            biased;
            end = self.live.control.ended() => end,
            end = retired => end,
            end = self.follow_permit() => end,
            Err(end) = self.apply_new_scopes() => end,
            Err(end) = self.time_calls() => end,
            end = self.expire() => end,
            end = self.outlive() => end,
            end = self.drain() => end,
        }
    }

    async fn follow_permit(&self) -> End {
        let mut permit = self.live.permit.clone();
        loop {
            match permit.scope() {
                Ok(scope) if scope == *self.scope.lock() => {}
                Ok(scope) => {
                    *self.scope.lock() = scope;
                    self.rescoped.notify_one();
                }
                Err(refusal) => {
                    return EndReason::Revoked.because(format!("access was revoked: {refusal}"));
                }
            }
            permit.changed().await;
        }
    }

    /// Stops the calls that are no longer granted, and has the client list its tools again.
    async fn apply_new_scopes(&self) -> Result<(), End> {
        loop {
            self.rescoped.notified().await;
            let scope = self.scope.lock().clone();
            let (denied, initialized) = {
                let calls = self.live.calls.lock();
                (calls.select(|call| !gate::allows(&scope, &call.subject)), calls.initialized)
            };
            for id in denied {
                let cause = "the grant for this call was revoked";
                let reply = Message::failure(Some(&id), code::for_status(403), cause);
                self.withdraw(&id, reply, Outcome::Denied).await?;
            }
            if initialized {
                let changed = Message::notification("notifications/tools/list_changed", &json!({}));
                self.tell_client(changed).await?;
            }
        }
    }

    async fn time_calls(&self) -> Result<(), End> {
        let Some(limit) = self.terms.call_timeout else { return Ok(()) };
        loop {
            // A call that begins during this sleep is due after it, so nothing needs to wake it.
            let oldest = self.live.calls.lock().oldest().unwrap_or_else(Instant::now);
            sleep_until(oldest + limit.get()).await;
            let overdue = self.live.calls.lock().select(|call| {
                call.subject != Subject::Subscription && call.began.elapsed() >= limit.get()
            });
            for id in overdue {
                let cause = format!("the call took longer than {limit} (call_timeout)");
                let reply = Message::failure(Some(&id), code::TIMED_OUT, &cause);
                self.withdraw(&id, reply, Outcome::TimedOut).await?;
            }
        }
    }

    async fn expire(&self) -> End {
        let (control, limit) = (&self.live.control, self.terms.idle_timeout);
        loop {
            match control.unattended_since() {
                Some(since) if since.elapsed() >= limit => break,
                since => sleep_until(since.unwrap_or_else(Instant::now) + limit).await,
            }
        }
        let limit = humantime::format_duration(limit);
        let cause = format!("the session had no client for {limit} (idle_timeout)");
        self.live.end_if_idle(EndReason::Idle.because(&*cause));
        // Otherwise its calls were abandoned, and must not hold the slot for ever.
        EndReason::Closed.because(cause)
    }

    async fn outlive(&self) -> End {
        let Some(limit) = self.terms.max_lifetime else { return pending().await };
        sleep(limit.get()).await;
        EndReason::Limit.because(format!("the session lasted longer than {limit} (max_lifetime)"))
    }

    pub(super) fn is_draining(&self) -> bool {
        let retirement = self.terms.retirement.as_ref().filter(|_| self.terms.replaceable);
        self.sessions.draining().is_cancelled()
            || retirement.is_some_and(|r| r.begun.is_cancelled())
    }

    async fn drain(&self) -> End {
        let replaced = async {
            match &self.terms.retirement {
                Some(retirement) if self.terms.replaceable => retirement.begun.cancelled().await,
                _ => pending().await,
            }
        };
        let cause = tokio::select! {
            () = self.sessions.draining().cancelled() => "the node is stopping",
            () = replaced => "the service was changed or removed",
        };
        let limit = self.sessions.limits().drain_timeout;
        match timeout(limit.get(), self.settle()).await {
            Ok(Ok(())) => EndReason::Drained.because(cause),
            Ok(Err(end)) => end,
            Err(_) => EndReason::Stopped
                .because(format!("{cause}, and the call outlasted {limit} (drain_timeout)")),
        }
    }

    /// Closes the subscriptions, and waits until no call is in flight.
    pub(super) async fn settle(&self) -> Result<(), End> {
        let subscriptions = self.live.calls.lock().select(|c| c.subject == Subject::Subscription);
        for id in subscriptions {
            if let Some(closed) = subscription_closed(&id) {
                self.withdraw(&id, closed, Outcome::Ok).await?;
            }
        }
        loop {
            let settled = self.settled.notified();
            if !self.live.calls.lock().is_busy() {
                return Ok(());
            }
            settled.await;
        }
    }
}

/// The result that tells a client that its subscription ended on purpose.
fn subscription_closed(id: &Id) -> Option<Message> {
    let result =
        format!(r#"{{"resultType":"complete","_meta":{{"{}":{id}}}}}"#, mcp::meta::SUBSCRIPTION);
    Message::success_raw(id, result.as_bytes()).ok()
}
