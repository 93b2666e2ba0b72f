//! The services by name: registering, removing and reloading them, and opening sessions to them.

use std::{
    collections::{BTreeMap, HashMap},
    future,
    sync::{Arc, Weak},
};

use parking_lot::{Mutex, RwLock};
use tokio::{sync::watch, time::timeout};
use tracing::info;

use super::{
    Role, ServiceView, Sessions,
    offering::{Offering, Shared},
    pool::Budget,
    probe::ProbeError,
    slots::Slots,
};
use crate::{
    access::{Access, BridgePermit, Caller, Permit},
    config::{Config, NodeConfig, Origin, ServiceSpec},
    name::{Name, Target},
    process::Processes,
    session::{End, EndReason, Era, Refusal, RefusalKind, Session, SessionId},
    store::{self, ChangeError, Store, Table},
    telemetry::Telemetry,
};

#[derive(Debug, thiserror::Error)]
pub enum AddError {
    #[error(transparent)]
    Change(#[from] ChangeError),
    #[error("{}", .0.detailed())]
    Probe(End),
}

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

    /// Brings up the stored services and the config file's. Nothing starts unless all can.
    pub async fn start(&self, config: Arc<Config>) -> Result<(), ChangeError> {
        let mut stored = Vec::new();
        for (name, spec) in self.store.load(Table::Services)? {
            if config.services.contains_key(&name) {
                return Err(ChangeError::stored_already("service", &name));
            }
            stored.push(self.prepare(name, Origin::Api, spec)?);
        }
        // A service that left the file while the node was down takes its grants with it.
        let mut gone = self.access().state().granted_services();
        gone.retain(|name| {
            !config.services.contains_key(name) && stored.iter().all(|s| s.name != *name)
        });
        self.apply_without(config, gone).await?;
        stored.into_iter().for_each(|service| self.install(service));
        Ok(())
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
        Ok((entry.id(), entry.conduct(backend, service.terms(role, era))))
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

    /// Validates, probes and stores a service. If any of that fails, nothing is registered.
    pub async fn add(
        self: &Arc<Self>,
        name: Name,
        spec: ServiceSpec,
    ) -> Result<ServiceView, AddError> {
        spec.validate().map_err(|invalid| ChangeError::Invalid(invalid.to_string()))?;
        self.check_free(&name)?;
        let service = self.prepare(name, Origin::Api, spec)?;
        let examined = service.examine().await;
        if examined.is_err() && self.find(&service.name).is_none() {
            self.forget(&service.name);
        }
        let offer = examined.map_err(|error| match error {
            ProbeError::Failed(end) => AddError::Probe(end),
            ProbeError::Busy => {
                let cause = "the node is draining, or has no process free for a probe";
                ChangeError::Precondition(cause.into()).into()
            }
        })?;
        service.record(Ok(offer));
        let _ = service.started.set(());
        let this = self.clone();
        let register = async move {
            this.check_free(&service.name)?;
            let (store, new) = (this.store.clone(), service.clone());
            store::blocking(move || {
                store.commit(|db| db.put(Table::Services, &new.name, &new.spec))
            })
            .await?;
            this.install(service.clone());
            Ok(service.view())
        };
        Ok(self.change(register).await?)
    }

    /// Unregisters a service, drops its grants and ends its sessions.
    pub async fn remove(self: &Arc<Self>, name: Name) -> Result<(), ChangeError> {
        let this = self.clone();
        self.change(async move {
            match this.find(&name).map(|service| service.origin) {
                Some(Origin::Api) => this.access().forget_service(name.clone()).await?,
                Some(Origin::Config) => return Err(ChangeError::owned_by_config("service", &name)),
                None => return Err(ChangeError::NotFound(format!("there is no service `{name}`"))),
            }
            this.uninstall(&name);
            Ok(())
        })
        .await
    }

    /// Takes the config file's services, partners and clients in place of its earlier ones, or, on
    /// any error, changes nothing. A service whose settings are the same is left alone.
    pub async fn apply(self: &Arc<Self>, config: Arc<Config>) -> Result<(), ChangeError> {
        let this = self.clone();
        self.change(async move {
            let from_file = this.list().into_iter().filter(|s| s.origin == Origin::Config);
            let gone = from_file.map(|s| s.name).filter(|name| !config.services.contains_key(name));
            this.apply_without(config.clone(), gone.collect()).await
        })
        .await
    }

    async fn apply_without(&self, config: Arc<Config>, gone: Vec<Name>) -> Result<(), ChangeError> {
        let mut fresh = Vec::new();
        for (name, spec) in &config.services {
            match self.find(name) {
                Some(old) if old.origin == Origin::Api => {
                    return Err(ChangeError::stored_already("service", name));
                }
                Some(old) if *old.spec == *spec => {}
                _ => fresh.push(self.prepare(name.clone(), Origin::Config, spec.clone())?),
            }
        }
        self.access().apply(config, gone.clone()).await?;
        gone.iter().for_each(|name| self.uninstall(name));
        fresh.into_iter().for_each(|service| self.install(service));
        Ok(())
    }

    /// Runs one change at a time, and to its end even if the caller goes away.
    async fn change<T: Send + 'static>(
        &self,
        change: impl Future<Output = Result<T, ChangeError>> + Send + 'static,
    ) -> Result<T, ChangeError> {
        let changing = self.changing.clone().lock_owned().await;
        let task = tokio::spawn(async move {
            let _changing = changing;
            change.await
        });
        task.await.unwrap_or_else(|error| Err(ChangeError::Precondition(error.to_string())))
    }

    fn prepare(
        &self,
        name: Name,
        origin: Origin,
        spec: ServiceSpec,
    ) -> Result<Arc<Offering>, ChangeError> {
        let slots = {
            let mut all = self.slots.lock();
            all.retain(|_, slots| slots.strong_count() > 0);
            let slots = all.get(&name).and_then(Weak::upgrade);
            let slots = slots.unwrap_or_else(|| Slots::new(spec.slots()));
            all.insert(name.clone(), Arc::downgrade(&slots));
            slots
        };
        Offering::new(name.clone(), origin, spec, slots, self.shared.clone())
            .map_err(|cause| ChangeError::Invalid(format!("the service `{name}`: {cause}")))
    }

    fn install(&self, service: Arc<Offering>) {
        let name = &service.name;
        if let Some(old) = self.services.write().insert(name.clone(), service.clone()) {
            let end = EndReason::Stopped.because(format!("the settings of `{name}` changed"));
            let (grace, removed) =
                (self.shared.limits.drain_timeout, service.retirement.over.clone());
            old.retire(async move {
                timeout(grace.get(), removed.wait()).await.cloned().unwrap_or(end)
            });
        }
        service.launch();
        info!(service = %name, "service registered");
        self.shared.changed.send_replace(());
    }

    fn uninstall(&self, name: &Name) {
        let Some(old) = self.services.write().remove(name) else { return };
        old.retire(future::ready(EndReason::Stopped.because(format!("`{name}` was removed"))));
        self.forget(name);
        info!(service = %name, "service removed");
        self.shared.changed.send_replace(());
    }

    fn forget(&self, name: &Name) {
        self.shared.processes.forget(name);
        self.sessions().telemetry().forget(&Target::local(name.clone()));
    }

    fn check_free(&self, name: &Name) -> Result<(), ChangeError> {
        match self.find(name).map(|service| service.origin) {
            None => Ok(()),
            Some(Origin::Config) => Err(ChangeError::owned_by_config("service", name)),
            Some(Origin::Api) => Err(ChangeError::Exists(format!(
                "there is already a service `{name}`: `slotmesh remove {name}` frees the name"
            ))),
        }
    }

    fn find(&self, name: &Name) -> Option<Arc<Offering>> {
        self.services.read().get(name).cloned()
    }

    fn access(&self) -> &Arc<Access> {
        self.sessions().access()
    }
}
