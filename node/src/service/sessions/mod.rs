//! The table of live sessions, with their quotas and listings.

mod eviction;

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{Role, SessionView, calls::Calls};
use crate::{
    access::{Access, Permit},
    config::NodeConfig,
    name::Target,
    session::{self, Backend, Control, End, EndReason, Refusal, RefusalKind, Session, SessionId},
    telemetry::Telemetry,
};

pub struct Sessions {
    live: Mutex<HashMap<Target, Vec<Arc<Live>>>>,
    count: watch::Sender<usize>,
    draining: CancellationToken,
    tasks: TaskTracker,
    limits: NodeConfig,
    access: Arc<Access>,
    telemetry: Arc<Telemetry>,
}

pub(super) struct Live {
    pub id: SessionId,
    pub role: Role,
    pub permit: Permit,
    pub opened: Instant,
    pub control: Control,
    pub calls: Mutex<Calls>,
}

impl Live {
    /// Ends the session unless it has a call running. No call can begin in between.
    pub fn end_if_idle(&self, end: End) -> bool {
        let calls = self.calls.lock();
        let idle = !calls.is_busy() && self.control.reason().is_none();
        if idle {
            self.control.end(end);
        }
        idle
    }

    fn is_open_session(&self) -> bool {
        self.role == Role::Session && self.control.reason().is_none()
    }
}

/// A place in the table, and so in the caller's quota, for a session that has no backend yet.
pub struct Entry {
    pub(super) seat: Seat,
    pub(super) front: Session,
    pub(super) back: Backend,
}

/// Leaves the table when dropped.
pub(super) struct Seat {
    pub sessions: Arc<Sessions>,
    pub live: Arc<Live>,
}

impl Entry {
    pub fn id(&self) -> SessionId {
        self.seat.live.id
    }

    pub fn role(&self) -> Role {
        self.seat.live.role
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.sessions.count.send_modify(|count| *count -= 1);
        let (mut table, target) = (self.sessions.live.lock(), self.live.permit.target());
        if let Some(sessions) = table.get_mut(target) {
            sessions.retain(|live| live.id != self.live.id);
            if sessions.is_empty() {
                table.remove(target);
            }
        }
    }
}

impl Sessions {
    pub(super) fn new(
        limits: NodeConfig,
        access: Arc<Access>,
        telemetry: Arc<Telemetry>,
    ) -> Arc<Self> {
        let (live, count, draining, tasks) = Default::default();
        Arc::new(Self { live, count, draining, tasks, limits, access, telemetry })
    }

    /// Takes a place for a new session, if its caller has fewer than `quota` on that target.
    pub fn enter(
        self: &Arc<Self>,
        permit: Permit,
        role: Role,
        quota: Option<usize>,
    ) -> Result<Entry, Refusal> {
        if self.draining.is_cancelled() {
            return Err(RefusalKind::Draining.because("the node is stopping"));
        }
        let (mut table, target) = (self.live.lock(), permit.target().clone());
        if let Some(quota) = quota {
            let own = |live: &&Arc<Live>| {
                live.permit.caller() == permit.caller() && live.is_open_session()
            };
            if table.get(&target).into_iter().flatten().filter(own).count() >= quota {
                return Err(RefusalKind::OverQuota.because(format!(
                    "over the limit of {quota} sessions at once on `{target}`: end one first"
                )));
            }
        }
        let (front, back) = session::pipe();
        let (id, opened, control) = (SessionId::next(), Instant::now(), front.control.clone());
        let calls = Mutex::new(Calls::new());
        let live = Arc::new(Live { id, role, permit, opened, control, calls });
        table.entry(target).or_default().push(live.clone());
        self.count.send_modify(|count| *count += 1);
        Ok(Entry { seat: Seat { sessions: self.clone(), live }, front, back })
    }

    pub fn count(&self) -> watch::Receiver<usize> {
        self.count.subscribe()
    }

    pub fn list(&self) -> Vec<SessionView> {
        let view = |live: &Arc<Live>| {
            let calls = live.calls.lock();
            SessionView {
                id: live.id,
                role: live.role,
                caller: live.permit.caller().clone(),
                target: live.permit.target().clone(),
                age: live.opened.elapsed(),
                idle: calls.last_activity.elapsed(),
                in_flight: calls.len(),
            }
        };
        let mut views: Vec<_> = self.live.lock().values().flatten().map(view).collect();
        views.sort_by_key(|view| view.id);
        views
    }

    /// Ends one session for the operator. Returns whether there was one.
    pub fn end(&self, id: SessionId) -> bool {
        let found = self.live.lock().values().flatten().find(|live| live.id == id).cloned();
        let end = EndReason::Stopped.because("the operator ended the session");
        found.map(|live| live.control.end(end)).is_some()
    }

    pub fn end_all(&self) {
        let end = EndReason::Stopped.because("the node is stopping");
        self.live.lock().values().flatten().for_each(|live| drop(live.control.end(end.clone())));
    }

    pub fn refused(&self, permit: &Permit, refusal: &Refusal) {
        // Trying the newer revision first is how a client finds out, and is no fault.
        if refusal.kind != RefusalKind::OlderRevision {
            self.telemetry.refused(permit.caller(), Some(permit.target()), refusal);
        }
    }

    /// Runs a task that the node waits for before it stops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(task);
    }

    pub fn draining(&self) -> &CancellationToken {
        &self.draining
    }

    pub(super) async fn drained(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }

    pub fn limits(&self) -> &NodeConfig {
        &self.limits
    }

    pub(super) fn access(&self) -> &Arc<Access> {
        &self.access
    }

    pub(super) fn telemetry(&self) -> &Arc<Telemetry> {
        &self.telemetry
    }
}
