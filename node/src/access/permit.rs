//! Proof that a caller may use a target, which stays current as grants change.

use std::{sync::Arc, time::SystemTime};

use tokio::sync::watch;

use super::{Caller, State, rate::Rates};
use crate::{
    config::{PartnerLimits, Scope},
    name::Target,
    secret::Secret,
    session::{Refusal, RefusalKind},
};

/// Only `Access::authorize` makes one, and it names its own target, so no route can skip the check
/// or swap the service after it.
#[derive(Clone)]
pub struct Permit {
    caller: Caller,
    target: Target,
    state: watch::Receiver<Arc<State>>,
    rates: Option<Arc<Rates>>,
    /// The client's token at the time, since a revoked name can be given a new one.
    token: Option<Secret>,
}

impl Permit {
    pub(super) fn issue(
        caller: Caller,
        target: Target,
        state: watch::Receiver<Arc<State>>,
        rates: Option<Arc<Rates>>,
    ) -> Result<Self, Refusal> {
        let token = token_of(&state.borrow(), &caller).cloned();
        let permit = Self { caller, target, state, rates, token };
        permit.scope()?;
        if let (Some(rates), Some(limits)) = (&permit.rates, permit.limits()) {
            rates.starts.take(limits.starts_per_second, "new sessions")?;
        }
        Ok(permit)
    }

    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    pub fn target(&self) -> &Target {
        &self.target
    }

    /// What the caller may use at this moment.
    pub fn scope(&self) -> Result<Scope, Refusal> {
        let state = self.state.borrow();
        if token_of(&state, &self.caller) != self.token.as_ref() {
            return Err(RefusalKind::Unauthenticated.because("the token was revoked"));
        }
        state.scope(&self.caller, &self.target)
    }

    /// Only partners have limits.
    pub fn limits(&self) -> Option<PartnerLimits> {
        let Caller::Partner(name) = &self.caller else { return None };
        Some(self.state.borrow().partners.get(name)?.limits())
    }

    /// Counts one request against the caller's rate.
    pub fn count_request(&self) -> Result<(), Refusal> {
        match (&self.rates, self.limits()) {
            (Some(rates), Some(limits)) => {
                rates.requests.take(limits.requests_per_second, "requests")
            }
            _ => Ok(()),
        }
    }

    /// Waits until the scope may be different: after a change, or when a grant runs out.
    pub async fn changed(&mut self) {
        let expiry = match &self.caller {
            Caller::Partner(name) => self.state.borrow().next_expiry(name),
            _ => None,
        };
        let expired = async {
            let wait = expiry?.duration_since(SystemTime::now()).unwrap_or_default();
            tokio::time::sleep(wait).await;
            Some(())
        };
        tokio::select! {
            Ok(()) = self.state.changed() => {}
            Some(()) = expired => {}
            else => std::future::pending().await,
        }
    }
}

fn token_of<'a>(state: &'a State, caller: &Caller) -> Option<&'a Secret> {
    let Caller::Client(name) = caller else { return None };
    Some(&state.clients.get(name)?.token)
}

/// Proof that a local caller may use a bridge. No partner can get one.
#[derive(Clone)]
pub struct BridgePermit(Permit);

impl BridgePermit {
    pub(super) fn issue(
        caller: Caller,
        target: Target,
        state: watch::Receiver<Arc<State>>,
    ) -> Result<Self, Refusal> {
        let permit = Self(Permit::issue(caller, target, state, None)?);
        permit.check().map(|()| permit)
    }

    pub fn caller(&self) -> &Caller {
        self.0.caller()
    }

    pub fn target(&self) -> &Target {
        self.0.target()
    }

    /// Waits until the permit no longer holds.
    pub async fn lapsed(&mut self) -> Refusal {
        loop {
            match self.check() {
                Ok(()) => self.0.changed().await,
                Err(refusal) => return refusal,
            }
        }
    }

    fn check(&self) -> Result<(), Refusal> {
        self.0.scope()?;
        let allowed = match self.caller() {
            Caller::Client(name) => {
                self.0.state.borrow().clients.get(name).is_some_and(|client| client.may_bridge())
            }
            Caller::Partner(_) => false,
            Caller::Anonymous | Caller::Operator | Caller::Node => true,
        };
        let refusal = || RefusalKind::Forbidden.because("this token may not use bridges");
        allowed.then_some(()).ok_or_else(refusal)
    }
}
