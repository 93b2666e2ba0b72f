//! One service under one set of settings: its backend, its health and its end.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, SetOnce, watch},
    time::Instant,
};
use tokio_util::sync::CancellationToken;

use super::{
    Health, Offer, Role, ServiceView, Sessions, Terms,
    command::Command,
    conductor::Retirement,
    first_starts::FirstStarts,
    pool::{Budget, Pool},
    sessions::Entry,
    slots::Slots,
    url::Upstream,
};
use crate::{
    access::Caller,
    config::{NodeConfig, Origin, ServiceSpec},
    name::Name,
    process::Processes,
    session::{self, End, Era, Refusal, RefusalKind, Session},
};

/// An unhealthy service may still work, so callers may try it, but only this often.
const TRIAL_INTERVAL: Duration = Duration::from_secs(1);

/// What all of a node's services share.
pub struct Shared {
    pub limits: NodeConfig,
    pub sessions: Arc<Sessions>,
    pub processes: Arc<Processes>,
    pub budget: Arc<Budget>,
    pub first_starts: FirstStarts,
    pub changed: watch::Sender<()>,
}

enum Source {
    Command(Arc<Pool>),
    Url(Arc<Upstream>),
}

pub struct Offering {
    pub name: Name,
    pub origin: Origin,
    pub spec: Arc<ServiceSpec>,
    pub shared: Arc<Shared>,
    /// Shared with this service's earlier settings, whose sessions may still be draining.
    slots: Arc<Slots>,
    source: Source,
    status: Mutex<Status>,
    /// Set when the first probe has finished.
    pub started: SetOnce<()>,
    /// Asks for a probe, because a session ended without any reply.
    pub suspect: Arc<Notify>,
    pub retirement: Retirement,
}

struct Status {
    health: Health,
    offer: Arc<Offer>,
    next_trial: Instant,
}

impl Offering {
    pub fn new(
        name: Name,
        origin: Origin,
        spec: ServiceSpec,
        slots: Arc<Slots>,
        shared: Arc<Shared>,
    ) -> Result<Arc<Self>, String> {
        let (spec, limits) = (Arc::new(spec), shared.limits);
        let source = if spec.url.is_some() {
            Source::Url(Arc::new(Upstream::new(&spec, &limits)?))
        } else {
            let processes = shared.processes.clone();
            let command = Command { name: name.clone(), spec: spec.clone(), limits, processes };
            Source::Command(Pool::new(command, slots.clone(), shared.budget.clone()))
        };
        let status =
            Status { health: Health::Starting, offer: Arc::default(), next_trial: Instant::now() };
        Ok(Arc::new(Self {
            name,
            origin,
            spec,
            shared,
            slots,
            source,
            status: Mutex::new(status),
            started: SetOnce::new(),
            suspect: Arc::default(),
            retirement: Retirement { begun: CancellationToken::new(), over: Arc::default() },
        }))
    }

    /// Begins probing and keeping spares, until the service retires or the node drains.
    pub fn launch(self: &Arc<Self>) {
        self.slots.set_limit(self.spec.slots());
        let this = self.clone();
        tokio::spawn(async move {
            let spares = async {
                if let Source::Command(pool) = &this.source {
                    this.started.wait().await;
                    pool.set_warm(matches!(this.health(), Health::Healthy));
                    pool.keep_warm().await;
                }
            };
            tokio::select! {
                biased;
                () = this.retirement.begun.cancelled() => {}
                () = this.shared.sessions.draining().cancelled() => {}
                _ = async { tokio::join!(this.monitor(), spares) } => {}
            }
            this.set_warm(false);
            // Whoever waits for the first probe goes on to find out what happened.
            let _ = this.started.set(());
        });
    }

    /// Takes no new sessions, and ends the remaining ones when `end` comes.
    pub fn retire(&self, end: impl Future<Output = End> + Send + 'static) {
        self.retirement.begun.cancel();
        self.set_warm(false);
        let over = self.retirement.over.clone();
        tokio::spawn(async move { over.set(end.await) });
    }

    pub fn view(&self) -> ServiceView {
        let spares = if let Source::Command(pool) = &self.source { pool.spares() } else { 0 };
        let status = self.status.lock();
        ServiceView {
            name: self.name.clone(),
            origin: self.origin,
            spec: self.spec.clone(),
            health: status.health.clone(),
            offer: status.offer.clone(),
            slots_used: self.slots.used(),
            spares,
        }
    }

    pub fn health(&self) -> Health {
        self.status.lock().health.clone()
    }

    /// Keeps a probe's finding. A failure leaves the last known offer in place.
    pub fn record(&self, finding: Result<Offer, End>) {
        let healthy = finding.is_ok();
        let mut status = self.status.lock();
        match finding {
            Ok(offer) => (status.health, status.offer) = (Health::Healthy, Arc::new(offer)),
            Err(end) => status.health = Health::Unhealthy(end),
        }
        drop(status);
        if self.started.initialized() {
            self.set_warm(healthy);
        }
        self.shared.changed.send_replace(());
    }

    fn set_warm(&self, warm: bool) {
        let current = !self.retirement.begun.is_cancelled()
            && !self.shared.sessions.draining().is_cancelled();
        if let Source::Command(pool) = &self.source {
            pool.set_warm(warm && current);
        }
    }

    /// Refuses, before anything starts, a session that is known to be pointless.
    pub fn admit(&self, caller: &Caller, era: Era) -> Result<(), Refusal> {
        let (name, mut status, now) = (&self.name, self.status.lock(), Instant::now());
        if era == Era::Sessionless && status.offer.is_older() {
            return Err(older_revision(name));
        }
        let Health::Unhealthy(end) = &status.health else { return Ok(()) };
        if now < status.next_trial {
            let cause = match caller {
                Caller::Partner(_) => end.to_string(),
                _ => end.detailed(),
            };
            return Err(RefusalKind::Failed.because(format!("`{name}` is unhealthy: {cause}")));
        }
        status.next_trial = now + TRIAL_INTERVAL;
        Ok(())
    }

    /// Gives a session a backend connection that nobody has used.
    pub async fn connect(&self, entry: &Entry) -> Result<Session, Refusal> {
        let backend = match &self.source {
            Source::Command(pool) => pool.open(entry.id(), entry.role()).await?,
            Source::Url(upstream) => self.slots.take().await.map(|slot| {
                let (session, backend) = session::pipe();
                if entry.role() == Role::Probe {
                    slot.mark_brief();
                }
                let (upstream, control) = (upstream.clone(), backend.control.clone());
                self.shared.sessions.spawn(async move {
                    let ending = async {
                        control.ended().await;
                        slot.mark_brief();
                    };
                    tokio::join!(biased; ending, upstream.serve(backend));
                });
                session
            }),
        };
        backend.ok_or_else(|| {
            let (name, slots) = (&self.name, self.slots.limit());
            RefusalKind::Full.because(format!(
                "`{name}` is full: all {slots} of its slots are in use; end a session or try again"
            ))
        })
    }

    pub fn terms(&self, role: Role, era: Era) -> Terms {
        let is_probe = role == Role::Probe;
        let older = self.status.lock().offer.is_older() && !is_probe;
        Terms {
            idle_timeout: if is_probe { self.spec.start_timeout } else { self.spec.idle_timeout }
                .get(),
            max_lifetime: self.spec.max_lifetime.filter(|_| !is_probe),
            call_timeout: self.spec.call_timeout.filter(|_| !is_probe),
            older: older.then(|| older_revision(&self.name)),
            retirement: Some(self.retirement.clone()),
            replaceable: role == Role::Bridge || era == Era::Sessionless,
            suspect: (!is_probe).then(|| self.suspect.clone()),
        }
    }
}

fn older_revision(service: &Name) -> Refusal {
    RefusalKind::OlderRevision.because(format!(
        "`{service}` speaks only the MCP revisions that have sessions: begin with `initialize`"
    ))
}
