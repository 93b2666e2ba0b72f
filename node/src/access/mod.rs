//! Who may reach what. [`Access::authorize`] is the one check that every way in passes.

mod clients;
mod farewells;
mod invites;
mod ledger;
mod partners;
mod permit;
mod rate;
mod state;

use std::{collections::HashMap, fmt, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::watch;

pub use self::{
    clients::ClientChange,
    invites::{Invite, RedeemError},
    partners::GrantChange,
    permit::{BridgePermit, Permit},
    state::State,
};
use crate::{
    config::Config,
    name::{Name, Target},
    session::{Refusal, RefusalKind},
    store::{self, ChangeError, Store, StoreError, Writer},
    telemetry::Telemetry,
    wait,
};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Caller {
    /// The holder of a bearer token.
    Client(Name),
    /// A local request with no token, under `--no-auth`.
    Anonymous,
    /// Whoever can use the admin API.
    Operator,
    /// A paired node. All of a partner's nodes are one caller.
    Partner(Name),
    /// The node itself, for a probe or a bridge.
    Node,
}

impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Client(name) => write!(f, "client:{name}"),
            Self::Anonymous => f.write_str("anonymous"),
            Self::Operator => f.write_str("operator"),
            Self::Partner(name) => write!(f, "partner:{name}"),
            Self::Node => f.write_str("node"),
        }
    }
}

pub struct Access {
    /// Replaced whole on each change, so that a reader never waits for the disk.
    state: watch::Sender<Arc<State>>,
    /// Held from reading the state to publishing its successor.
    changing: Mutex<()>,
    rates: Mutex<HashMap<Name, Arc<rate::Rates>>>,
    store: Arc<Store>,
    telemetry: Arc<Telemetry>,
}

impl Access {
    pub fn load(store: Arc<Store>, telemetry: Arc<Telemetry>) -> Result<Arc<Self>, StoreError> {
        let state = watch::Sender::new(Arc::new(State::load(&store)?));
        let (changing, rates) = Default::default();
        Ok(Arc::new(Self { state, changing, rates, store, telemetry }))
    }

    pub fn state(&self) -> Arc<State> {
        self.state.borrow().clone()
    }

    /// Wakes on each change. A grant's expiry is not one: see [`State::next_expiry`].
    pub fn watch(&self) -> watch::Receiver<Arc<State>> {
        self.state.subscribe()
    }

    /// Decides whether `caller` may open a session to `target`, and records a refusal.
    pub fn authorize(&self, caller: Caller, target: Target) -> Result<Permit, Refusal> {
        let rates = match &caller {
            Caller::Partner(name) => {
                Some(self.rates.lock().entry(name.clone()).or_default().clone())
            }
            _ => None,
        };
        Permit::issue(caller.clone(), target.clone(), self.watch(), rates)
            .inspect_err(|refusal| self.telemetry.refused(&caller, Some(&target), refusal))
    }

    /// The same for a service's bridge, which only local callers can have.
    pub fn authorize_bridge(&self, caller: Caller, service: Name) -> Result<BridgePermit, Refusal> {
        let target = Target::local(service);
        BridgePermit::issue(caller.clone(), target.clone(), self.watch())
            .inspect_err(|refusal| self.telemetry.refused(&caller, Some(&target), refusal))
    }

    /// Finds the client that holds a bearer token.
    pub fn authenticate(&self, token: &str) -> Result<Caller, Refusal> {
        self.state.borrow().client_with(token).cloned().map(Caller::Client).ok_or_else(|| {
            RefusalKind::Unauthenticated
                .because("the bearer token is not valid: `slotmesh token` prints one")
        })
    }

    /// Takes the config file's partners and clients in place of its earlier ones. Stored grants on
    /// the `removed` services go with them.
    pub async fn apply(
        self: &Arc<Self>,
        config: Arc<Config>,
        removed: Vec<Name>,
    ) -> Result<(), ChangeError> {
        self.change(move |state| {
            removed.iter().for_each(|service| state.drop_grants(service));
            state.adopt(&config)
        })
        .await
    }

    /// Deletes a stored service and its grants together, so that a later one starts closed.
    pub async fn forget_service(self: &Arc<Self>, service: Name) -> Result<(), ChangeError> {
        let name = service.clone();
        let edit = move |state: &mut State| {
            state.drop_grants(&service);
            Ok(())
        };
        self.change_with(edit, move |db| db.delete(store::Table::Services, &name)).await
    }

    async fn change<T: Send + 'static, E: From<StoreError> + Send + 'static>(
        self: &Arc<Self>,
        edit: impl FnOnce(&mut State) -> Result<T, E> + Send + 'static,
    ) -> Result<T, E> {
        self.change_with(edit, |_| Ok(())).await
    }

    /// Edits a copy of the state, stores what differs, and only then makes the copy current.
    async fn change_with<T: Send + 'static, E: From<StoreError> + Send + 'static>(
        self: &Arc<Self>,
        edit: impl FnOnce(&mut State) -> Result<T, E> + Send + 'static,
        also: impl FnOnce(&Writer) -> Result<(), StoreError> + Send + 'static,
    ) -> Result<T, E> {
        let this = self.clone();
        wait::blocking(move || {
            let _changing = this.changing.lock();
            let old = this.state();
            let mut new = State::clone(&old);
            let outcome = edit(&mut new)?;
            new.retract_farewells();
            this.store.commit(|db| also(db).and_then(|()| new.save(&old, db)))?;
            if new != *old {
                new.index();
                new.audit(&old, &this.telemetry);
                this.rates.lock().retain(|name, _| new.partners.contains_key(name));
                this.state.send_replace(Arc::new(new));
            }
            Ok(outcome)
        })
        .await
    }
}
