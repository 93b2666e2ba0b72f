//! Which of each tool's parameters are mirrored in headers, as one caller's server says.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use super::checks;
use crate::{
    ingress::{mux::Mux, reply::Rejection, request::Call},
    message::{
        Message,
        json::Raw,
        mcp::{self, meta},
        mirror::Param,
    },
    service::Offer,
};

const MAX_TOOLS: usize = 10_000;
const MAX_PAGES: usize = 1000;
const REFRESH_TIMEOUT: Duration = Duration::from_secs(10);
/// Calls to tools that are not listed cause at most one listing in this time.
const UNKNOWN_INTERVAL: Duration = Duration::from_secs(10);

pub struct Schemas {
    /// What the probe saw, which serves until this caller's own server says otherwise.
    probed: Arc<Offer>,
    known: Mutex<HashMap<String, Arc<[Param]>>>,
    refreshed: Mutex<Option<Instant>>,
}

impl Schemas {
    pub fn new(probed: Arc<Offer>) -> Self {
        Self { probed, known: Mutex::default(), refreshed: Mutex::default() }
    }

    /// Checks a call's headers. It is never refused on account of a schema that may be stale.
    pub async fn check(
        &self,
        mux: &Arc<Mux>,
        call: &Call,
        request: &Message,
    ) -> Result<(), Rejection> {
        let Some(tool) = request.name() else { return Ok(()) };
        let settled = match self.params(&tool) {
            Some(params) => checks::params(call, request, &params).is_ok(),
            None => self.refreshed.lock().is_some_and(|at| at.elapsed() < UNKNOWN_INTERVAL),
        };
        if settled {
            return Ok(());
        }
        // If the server does not answer, what is known has to do.
        let _ = timeout(REFRESH_TIMEOUT, Box::pin(self.refresh(mux, request))).await;
        *self.refreshed.lock() = Some(Instant::now());
        self.params(&tool).map_or(Ok(()), |params| checks::params(call, request, &params))
    }

    /// Takes in a page of `tools/list`.
    pub fn learn(&self, page: &Message) {
        let tools = page.result().and_then(|result| result.get("tools")?.elements().ok());
        let mut known = self.known.lock();
        for tool in tools.into_iter().flatten() {
            let Some(name) = tool.get("name").and_then(Raw::as_str) else { continue };
            if known.len() < MAX_TOOLS || known.contains_key(&*name) {
                known.insert(name.into_owned(), Param::of_tool(tool).into());
            }
        }
    }

    fn params(&self, tool: &str) -> Option<Arc<[Param]>> {
        let mut known = self.known.lock();
        known.get(tool).cloned().or_else(|| {
            let params: Arc<[_]> = Param::of_tool(Raw::new(&self.probed.tool(tool)?.json)).into();
            known.insert(tool.to_owned(), params.clone());
            Some(params)
        })
    }

    /// Lists the tools as the client that made `request`, whose capabilities may affect the list.
    async fn refresh(&self, mux: &Arc<Mux>, request: &Message) -> Option<()> {
        let copy = |key: &'static str| {
            Some((key, serde_json::from_slice::<Value>(request.meta(key)?.bytes()).ok()?))
        };
        let keys = [meta::VERSION, meta::CAPABILITIES, meta::CLIENT_INFO];
        let mut params = json!({ "_meta": Value::from_iter(keys.into_iter().filter_map(copy)) });
        for _ in 0..MAX_PAGES {
            let page = mux.ask(mcp::LIST_TOOLS, &params).await?;
            self.learn(&page);
            params["cursor"] = page.result()?.get("nextCursor")?.as_str()?.into();
        }
        None
    }
}
