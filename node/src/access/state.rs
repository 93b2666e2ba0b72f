//! One consistent snapshot of partners, invites and clients, and what it allows.

use std::{
    collections::{BTreeMap, HashMap},
    time::SystemTime,
};

use libp2p::PeerId;
use wildmatch::WildMatch;

use super::{Caller, Invite, farewells::Farewell};
use crate::{
    config::{Client, Config, Origin, Partner, Scope},
    name::{Name, Target},
    secret::sha256,
    session::{Refusal, RefusalKind},
    store::ChangeError,
};

#[derive(Clone, Default, PartialEq)]
pub struct State {
    pub partners: BTreeMap<Name, Partner>,
    /// By the name of the partner that each would pair.
    pub invites: BTreeMap<Name, Invite>,
    pub clients: BTreeMap<Name, Client>,
    /// By peer id.
    pub(super) farewells: BTreeMap<Name, Farewell>,
    by_peer: HashMap<PeerId, Name>,
    /// By hash, so that the time a look-up takes says nothing about any token.
    by_token: HashMap<[u8; 32], Name>,
}

impl State {
    pub fn partner_of(&self, peer: &PeerId) -> Option<&Name> {
        self.by_peer.get(peer)
    }

    pub fn partner_with(&self, peer: &PeerId) -> Option<&Partner> {
        self.partners.get(self.partner_of(peer)?)
    }

    pub(super) fn client_with(&self, token: &str) -> Option<&Name> {
        self.by_token.get(&sha256(token.as_bytes()))
    }

    /// How much of `target` the caller may use now.
    pub fn scope(&self, caller: &Caller, target: &Target) -> Result<Scope, Refusal> {
        match caller {
            Caller::Anonymous | Caller::Operator | Caller::Node => Ok(Scope::All),
            Caller::Client(name) => {
                let client = self.clients.get(name).ok_or_else(|| {
                    RefusalKind::Unauthenticated.because(format!("the token `{name}` was revoked"))
                })?;
                let covers = |glob: &String| WildMatch::new(glob).matches(&target.to_string());
                if target.is_hub() || client.targets.as_ref().is_none_or(|t| t.iter().any(covers)) {
                    return Ok(Scope::All);
                }
                Err(RefusalKind::Forbidden
                    .because(format!("the token `{name}` does not cover `{target}`")))
            }
            Caller::Partner(name) => {
                let partner = self.partners.get(name).ok_or_else(|| {
                    RefusalKind::Unauthenticated.because("this node is not paired with yours")
                })?;
                let now = SystemTime::now();
                // A grant names a local service, so nothing is ever passed on to a third node.
                let grants = partner.grants.iter().filter(|grant| {
                    target.partner.is_none()
                        && grant.service == target.service
                        && grant.is_live(now)
                });
                grants.map(|grant| grant.scope.clone()).reduce(Scope::union).ok_or_else(|| {
                    RefusalKind::Unknown
                        .because(format!("no service `{target}` is shared with you"))
                })
            }
        }
    }

    /// When the next of a partner's grants runs out.
    pub fn next_expiry(&self, partner: &Name) -> Option<SystemTime> {
        let now = SystemTime::now();
        let grants = &self.partners.get(partner)?.grants;
        grants.iter().filter_map(|grant| grant.expires).filter(|&at| at > now).min()
    }

    /// Every service that a partner or an invite has a grant on.
    pub fn granted_services(&self) -> Vec<Name> {
        let partners = self.partners.values().chain(self.invites.values().map(|i| &i.terms));
        partners.flat_map(|partner| &partner.grants).map(|grant| grant.service.clone()).collect()
    }

    pub(super) fn index(&mut self) {
        let peers = self.partners.iter().flat_map(|(name, partner)| {
            partner.peers.iter().map(move |peer| (peer.id, name.clone()))
        });
        self.by_peer = peers.collect();
        let hashed = |client: &Client| sha256(client.token.expose().as_bytes());
        self.by_token = self.clients.iter().map(|(name, c)| (hashed(c), name.clone())).collect();
    }

    /// Replaces whatever came from the config file.
    pub(super) fn adopt(&mut self, config: &Config) -> Result<(), ChangeError> {
        self.partners.retain(|_, partner| partner.origin == Origin::Api);
        self.clients.retain(|_, client| client.origin == Origin::Api);
        self.index();
        for (name, partner) in &config.partners {
            if let Some(other) = partner.peers.iter().find_map(|peer| self.partner_of(&peer.id)) {
                return Err(ChangeError::Precondition(format!(
                    "a peer of `{name}` in the config file is already paired as `{other}`: \
                     run `slotmesh revoke {other}` first"
                )));
            }
            if self.partners.insert(name.clone(), partner.clone()).is_some() {
                return Err(ChangeError::stored_already("partner", name));
            }
        }
        let admin_token = config.admin.token.as_ref();
        if let Some(name) = admin_token.and_then(|token| self.client_with(token.expose())) {
            return Err(ChangeError::Precondition(format!(
                "`admin.token` is the token of the client `{name}`: give it one of its own"
            )));
        }
        for (name, client) in &config.clients {
            let reused = self.client_with(client.token.expose()).is_some();
            if self.clients.insert(name.clone(), client.clone()).is_some() || reused {
                return Err(ChangeError::stored_already("client", name));
            }
        }
        Ok(())
    }

    pub(super) fn drop_grants(&mut self, service: &Name) {
        let invited = self.invites.values_mut().map(|invite| &mut invite.terms);
        for partner in self.partners.values_mut().chain(invited) {
            if partner.origin == Origin::Api {
                partner.grants.retain(|grant| grant.service != *service);
            }
        }
    }
}
