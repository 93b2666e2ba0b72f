//! The sessions that one hub session holds to the services whose tools it has called.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::{
    access::Caller,
    endpoint::{CallError, Client, Exchange},
    message::mcp::{self, code},
    name::Target,
    router::Router,
    session::{End, Era, Hold, Refusal},
};

/// A partner's `start_timeout` is not known here, so every service gets that setting's default.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Call(#[from] CallError),
    #[error("the server did not start within {} s", HANDSHAKE_TIMEOUT.as_secs())]
    Silent,
}

/// Locked while its session opens, so that calls that come together share one.
type Place = Arc<tokio::sync::Mutex<Option<Arc<Client>>>>;

pub struct Sessions {
    router: Arc<Router>,
    caller: Caller,
    places: Mutex<HashMap<Target, Place>>,
}

impl Sessions {
    pub fn new(router: Arc<Router>, caller: Caller) -> Self {
        Self { router, caller, places: Mutex::default() }
    }

    /// Calls a tool, and returns the result as the server wrote it.
    pub async fn call(
        &self,
        target: &Target,
        tool: &str,
        arguments: Bytes,
        exchange: &Exchange,
    ) -> Result<Bytes, Failure> {
        let mut first_try = true;
        loop {
            let (client, _attending) = self.attend(target).await?;
            let traceparent = exchange.request.traceparent().cloned();
            match client.call(tool, arguments.clone(), exchange.progress(), traceparent).await {
                // The session ended as the call set out, and the server never saw the call.
                Err(CallError::Rejected { code: code::SESSION_ENDED, .. }) if first_try => {
                    client.control().end(End::closed());
                    first_try = false;
                }
                result => return Ok(result?),
            }
        }
    }

    /// A live session to `target`. Once the hold is dropped it may expire or be evicted.
    async fn attend(&self, target: &Target) -> Result<(Arc<Client>, Hold), Failure> {
        let place = {
            let mut places = self.places.lock();
            places.retain(|_, place| {
                Arc::strong_count(place) > 1 || place.try_lock().is_ok_and(|open| is_live(&open))
            });
            places.entry(target.clone()).or_default().clone()
        };
        let mut open = place.lock().await;
        if let Some(client) = open.clone().filter(|_| is_live(&open)) {
            let hold = client.control().hold();
            return Ok((client, hold));
        }
        let era = self.era(target);
        let session = self.router.open(self.caller.clone(), target.clone(), era).await?;
        let hold = session.control.hold();
        let client = timeout(HANDSHAKE_TIMEOUT, Client::connect(session, era)).await;
        let client = Arc::new(client.map_err(|_| Failure::Silent)??);
        Ok((open.insert(client).clone(), hold))
    }

    fn era(&self, target: &Target) -> Era {
        let listing = self.router.listing(target);
        let oldest = listing.as_ref().and_then(|listing| listing.offer.revisions.iter().min());
        match oldest {
            Some(oldest) if oldest.as_str() >= mcp::SESSIONLESS_REVISION => Era::Sessionless,
            _ => Era::Any,
        }
    }
}

fn is_live(open: &Option<Arc<Client>>) -> bool {
    open.as_ref().is_some_and(|client| client.control().reason().is_none())
}
