//! The sessions that one hub session holds to the services whose tools it has called.

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use parking_lot::Mutex;

use crate::{
    access::Caller,
    endpoint::{CallError, Client, Exchange},
    name::Target,
    router::Router,
    session::{Era, Hold, Refusal},
};

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Call(#[from] CallError),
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
        let mut spent = None;
        loop {
            let (client, _attending) = self.attend(target, spent.as_ref()).await?;
            let traceparent = exchange.request.traceparent().cloned();
            match client.call(tool, arguments.clone(), exchange.progress(), traceparent).await {
                // The session was ending as the call set out, and the server never saw the call.
                Err(CallError::Rejected { undelivered: true, .. }) if spent.is_none() => {
                    spent = Some(client);
                }
                result => return Ok(result?),
            }
        }
    }

    /// A live session to `target`, other than `spent`, which may still be finishing other calls.
    /// Once the hold is dropped the session may expire or be evicted.
    async fn attend(
        &self,
        target: &Target,
        spent: Option<&Arc<Client>>,
    ) -> Result<(Arc<Client>, Hold), Failure> {
        let place = {
            let mut places = self.places.lock();
            places.retain(|_, place| {
                Arc::strong_count(place) > 1 || place.try_lock().is_ok_and(|open| is_live(&open))
            });
            places.entry(target.clone()).or_default().clone()
        };
        let mut open = place.lock().await;
        open.take_if(|client| spent.is_some_and(|spent| Arc::ptr_eq(client, spent)));
        if let Some(client) = open.clone().filter(|_| is_live(&open)) {
            let hold = client.control().hold();
            return Ok((client, hold));
        }
        let era = self.router.listing(target).map_or(Era::Any, |listing| listing.offer.era());
        let session = self.router.open(self.caller.clone(), target.clone(), era).await?;
        let hold = session.control.hold();
        let client = Arc::new(Client::connect_in_time(session, era).await?);
        Ok((open.insert(client).clone(), hold))
    }
}

fn is_live(open: &Option<Arc<Client>>) -> bool {
    open.as_ref().is_some_and(|client| client.control().reason().is_none())
}
