//! The services by name, and opening sessions to them.

mod changes;

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Weak},
};

use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

pub use self::changes::AddError;
use super::{
    Role, ServiceView, Sessions, conduct,
    offering::{Offering, Shared},
    pool::Budget,
    slots::Slots,
};
use crate::{
    access::{Access, BridgePermit, Caller, Permit},
    config::NodeConfig,
    name::{Name, Target},
    process::Processes,
    session::{Era, Refusal, RefusalKind, Session, SessionId},
    store::Store,
    telemetry::Telemetry,
};

pub struct Registry {
    services: RwLock<BTreeMap<Name, Arc<Offering>>>,
    /// By name, so that one limit covers a service's old and new settings, and a namesake's trees.
    slots: Mutex<HashMap<Name, Weak<Slots>>>,
    /// Held from checking a change to making it.
    changing: Arc<tokio::sync::Mutex<()>>,
    shared: Arc<Shared>,
    store: Arc<Store>,
}

impl Registry {
    pub fn new(
        limits: NodeConfig,
        access: Arc<Access>,
        store: Arc<Store>,
        processes: Arc<Processes>,
        telemetry: Arc<Telemetry>,
    ) -> Arc<Self> {
        let shared = Arc::new(Shared {
            limits,
            sessions: Sessions::new(limits, access, telemetry),
            processes,
            budget: Budget::new(limits.max_processes),
            first_starts: Default::default(),
            changed: watch::Sender::new(()),
        });
        let (services, slots, changing) = Default::default();
        Arc::new(Self { services, slots, changing, shared, store })
    }

    pub fn sessions(&self) -> &Arc<Sessions> {
        &self.shared.sessions
    }

    pub fn is_draining(&self) -> bool {
        self.sessions().draining().is_cancelled()
    }

    /// Refuses new sessions, and returns when the others have finished their calls or run out of time.
    pub async fn drain(&self) {
        self.sessions().draining().cancel();
        self.shared.changed.send_replace(());
        self.sessions().drained().await;
    }

    pub fn list(&self) -> Vec<ServiceView> {
        self.services.read().values().map(|service| service.view()).collect()
    }

    pub fn get(&self, name: &Name) -> Option<ServiceView> {
        self.find(name).map(|service| service.view())
    }

    /// Wakes when a service, its health or its offer changes, and when draining begins.
    pub fn watch(&self) -> watch::Receiver<()> {
        self.shared.changed.subscribe()
    }

    /// Probes a service now.
    pub async fn probe(&self, name: &Name) -> Option<ServiceView> {
        let service = self.find(name)?;
        if service.started.initialized() {
            service.probe().await;
        }
        service.started.wait().await;
        Some(service.view())
    }

    /// Opens a session to the local service that `permit` names, and records a refusal.
    pub async fn open(&self, permit: Permit, era: Era) -> Result<Session, Refusal> {
        let opened = self.try_open(permit.clone(), era).await;
        opened.inspect_err(|refusal| self.sessions().refused(&permit, refusal))
    }

    /// The same, for a caller that may try again and so records the last refusal itself.
    pub async fn try_open(&self, permit: Permit, era: Era) -> Result<Session, Refusal> {
        Ok(self.open_as(permit, Role::Session, era).await?.1)
    }

    /// Opens the one session that a service's bridge shares. It is the node's, not the caller's.
    pub async fn open_bridge(
        &self,
        permit: &BridgePermit,
    ) -> Result<(SessionId, Session), Refusal> {
        let name = &permit.target().service;
        if self.find(name).is_some_and(|s| !s.spec.bridge || s.spec.url.is_some()) {
            let cause = format!("`{name}` has no bridge: use /mcp/{name}");
            return Err(RefusalKind::Unknown.because(cause));
        }
        let permit = self.access().authorize(Caller::Node, permit.target().clone())?;
        self.open_as(permit, Role::Bridge, Era::Any).await
    }

    async fn open_as(
        &self,
        permit: Permit,
        role: Role,
        era: Era,
    ) -> Result<(SessionId, Session), Refusal> {
        let service = self.started(permit.target()).await?;
        service.admit(permit.caller(), era)?;
        let quota = permit.limits().map(|limits| limits.sessions(service.spec.slots()));
        let entry = self.sessions().enter(permit, role, quota)?;
        let backend = match service.connect(&entry).await {
            Err(full) if full.kind == RefusalKind::Full => {
                if !self.sessions().reclaim_for(&entry, service.spec.slots()).await {
                    return Err(full);
                }
                service.connect(&entry).await?
            }
            backend => backend?,
        };
        Ok((entry.id(), conduct(entry, backend, service.terms(role, era))))
    }

    /// The service, once its first start, which runs alone, is over.
    async fn started(&self, target: &Target) -> Result<Arc<Offering>, Refusal> {
        loop {
            let service = self.find(&target.service).filter(|_| target.partner.is_none());
            let service = service.ok_or_else(|| {
                let cause = format!("there is no service `{target}`: `slotmesh list` shows them");
                RefusalKind::Unknown.because(cause)
            })?;
            service.started.wait().await;
            if !service.retirement.begun.is_cancelled() {
                return Ok(service);
            }
        }
    }

    fn find(&self, name: &Name) -> Option<Arc<Offering>> {
        self.services.read().get(name).cloned()
    }

    fn access(&self) -> &Arc<Access> {
        self.sessions().access()
    }
}
