//! Which session gives way when a pool or a quota is full.

use std::{collections::HashMap, sync::Arc};

use tokio::time::Instant;

use super::{Entry, Live, Sessions};
use crate::{access::Caller, name::Target, session::EndReason};

impl Sessions {
    /// Ends the caller's own longest-quiet session on `target`, since many clients never say that
    /// they have left. Returns whether that made room.
    pub async fn evict(&self, caller: &Caller, target: &Target) -> bool {
        let cause = "the session was quiet, and its client needed the slot for a new one";
        make_room(self.on(target), |live| self.quiet_since(live, caller), cause).await
    }

    /// Since when `live` has been quiet, if it is the caller's and may be evicted.
    fn quiet_since(&self, live: &Live, caller: &Caller) -> Option<Instant> {
        let since = live.control.unattended_since()?;
        let left = live.control.has_hung_up() || since.elapsed() >= self.limits.evict_after.get();
        (left && live.permit.caller() == caller && !live.calls.lock().is_busy()).then_some(since)
    }

    /// Ends the longest-idle session of a caller that holds more than its share of `slots`, for a
    /// newcomer that does not. Returns whether that made room.
    pub async fn reclaim_for(&self, entry: &Entry, slots: usize) -> bool {
        let newcomer = &entry.seat.live.permit;
        let sessions = self.on(newcomer.target());
        // Its own quiet sessions go first, which is the router's next step.
        if sessions.iter().any(|live| self.quiet_since(live, newcomer.caller()).is_some()) {
            return false;
        }
        let mut held = HashMap::<Caller, usize>::new();
        for live in &sessions {
            *held.entry(live.permit.caller().clone()).or_default() += 1;
        }
        // The newcomer's entry is counted. It is always owed its first session.
        let count = |caller: &Caller| held.get(caller).copied().unwrap_or(0);
        let over_share = |caller: &Caller| count(caller) * held.len() > slots;
        if count(newcomer.caller()) > 1 && over_share(newcomer.caller()) {
            return false;
        }
        let idle_since = |live: &Live| {
            let (caller, since) = (live.permit.caller(), live.calls.lock().last_activity);
            let long_idle = since.elapsed() >= self.limits.reclaim_after.get();
            (long_idle && caller != newcomer.caller() && over_share(caller)).then_some(since)
        };
        let cause = "the session was idle, and its caller held more than a fair share of the slots";
        make_room(sessions, idle_since, cause).await
    }

    fn on(&self, target: &Target) -> Vec<Arc<Live>> {
        let table = self.live.lock();
        table.get(target).into_iter().flatten().filter(|l| l.is_open_session()).cloned().collect()
    }
}

/// Ends the idle session with the earliest `since`, and waits until its slot can be had.
async fn make_room(
    sessions: Vec<Arc<Live>>,
    since: impl Fn(&Live) -> Option<Instant>,
    cause: &str,
) -> bool {
    let mut candidates: Vec<_> =
        sessions.into_iter().filter_map(|live| Some((since(&live)?, live))).collect();
    candidates.sort_by_key(|(since, _)| *since);
    let end = EndReason::Evicted.because(cause);
    let Some((_, ended)) = candidates.iter().find(|(_, live)| live.end_if_idle(end.clone())) else {
        return false;
    };
    ended.control.released().await;
    true
}
