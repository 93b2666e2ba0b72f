//! Takes a local caller to any target: a local service, a partner's, or the hub.

mod hub;

use std::{sync::Arc, time::Duration};

use crate::{
    access::{Access, Caller, Permit},
    mesh::Mesh,
    name::Target,
    process::Processes,
    service::{Listing, Registry, Role, ServiceView, Terms, conduct},
    session::{self, Era, Refusal, RefusalKind, Session},
    telemetry::Telemetry,
};

/// Another open may take the slot that an eviction freed, so one try is not always enough.
const MAX_EVICTIONS: usize = 3;
/// A hub session has no process, and so no slots to bound it.
const HUB_SESSIONS: usize = 256;
const HUB_IDLE_TIMEOUT: Duration = Duration::from_secs(600);

/// The parts of a running node, as its fronts see them.
pub struct Router {
    pub access: Arc<Access>,
    pub registry: Arc<Registry>,
    pub mesh: Mesh,
    pub processes: Arc<Processes>,
    pub telemetry: Arc<Telemetry>,
}

impl Router {
    /// Opens a session. If there is no room, the caller's own quiet sessions give way.
    pub async fn open(
        self: &Arc<Self>,
        caller: Caller,
        target: Target,
        era: Era,
    ) -> Result<Session, Refusal> {
        let permit = self.access.authorize(caller, target)?;
        let sessions = self.registry.sessions();
        let mut evictions = 0..MAX_EVICTIONS;
        loop {
            let refusal = match self.try_open(permit.clone(), era).await {
                Ok(session) => return Ok(session),
                Err(refusal) => refusal,
            };
            let made_room = matches!(refusal.kind, RefusalKind::Full | RefusalKind::OverQuota)
                && evictions.next().is_some()
                && sessions.evict(permit.caller(), permit.target()).await;
            if !made_room {
                sessions.refused(&permit, &refusal);
                return Err(refusal);
            }
        }
    }

    async fn try_open(self: &Arc<Self>, permit: Permit, era: Era) -> Result<Session, Refusal> {
        let sessions = self.registry.sessions();
        if permit.target().is_hub() {
            let entry = sessions.enter(permit.clone(), Role::Session, Some(HUB_SESSIONS))?;
            let (session, backend) = session::pipe();
            sessions.spawn(hub::serve(self.clone(), permit.caller().clone(), backend));
            Ok(conduct(entry, session, Terms::idle_after(HUB_IDLE_TIMEOUT)))
        } else if permit.target().partner.is_some() {
            let entry = sessions.enter(permit.clone(), Role::Session, None)?;
            let (session, idle_timeout) = self.mesh.open(&permit, era).await?;
            Ok(conduct(entry, session, Terms::idle_after(idle_timeout)))
        } else {
            self.registry.try_open(permit, era).await
        }
    }

    /// Every service that a local caller may reach, here and on partners.
    pub fn directory(&self, caller: &Caller) -> Vec<Listing> {
        let state = self.access.state();
        let all = self.registry.list().into_iter().map(listing).chain(self.mesh.catalogue());
        all.filter(|listing| state.scope(caller, &listing.target).is_ok()).collect()
    }

    pub fn listing(&self, target: &Target) -> Option<Listing> {
        match target.partner {
            Some(_) => self.mesh.listing(target),
            None => self.registry.get(&target.service).map(listing),
        }
    }
}

fn listing(ServiceView { name, health, offer, .. }: ServiceView) -> Listing {
    Listing { target: Target::local(name), health, offer }
}
