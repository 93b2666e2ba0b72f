//! Which parameters of each tool are mirrored in headers, learnt from the tool lists that pass by.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{Message, json::Raw, mcp::meta, mirror::Param};

const MAX_TOOLS: usize = 10_000;
const MAX_PAGES: usize = 1000;
/// More headers than a server would accept in one request.
const MAX_PARAMS: usize = 100;

#[derive(Default)]
pub struct KnownSchemas(Mutex<HashMap<String, Arc<[Param]>>>);

impl KnownSchemas {
    /// `None` if the tool has not been listed.
    pub fn get(&self, tool: &str) -> Option<Arc<[Param]>> {
        self.0.lock().get(tool).cloned()
    }

    /// Takes in one tool's definition.
    pub fn insert(&self, tool: Raw) -> Option<Arc<[Param]>> {
        let name = tool.get("name")?.as_str()?;
        let params: Arc<[_]> = Param::of_tool(tool).into_iter().take(MAX_PARAMS).collect();
        let mut known = self.0.lock();
        if known.len() < MAX_TOOLS || known.contains_key(&*name) {
            known.insert(name.into_owned(), params.clone());
        }
        Some(params)
    }

    /// Takes in a page of `tools/list`.
    pub fn learn(&self, page: &Message) {
        let tools = page.result().and_then(|result| result.get("tools")?.elements().ok());
        for tool in tools.into_iter().flatten() {
            self.insert(tool);
        }
    }

    /// Lists the tools as the client that made `request`, whose capabilities may affect the list.
    /// `list` sends `tools/list` with the given parameters. If it fails, what is known stands.
    pub async fn refresh<F>(&self, request: &Message, list: impl Fn(Value) -> F)
    where
        F: Future<Output = Option<Message>>,
    {
        let copy = |key: &'static str| {
            Some((key, serde_json::from_slice::<Value>(request.meta(key)?.bytes()).ok()?))
        };
        let keys = [meta::VERSION, meta::CAPABILITIES, meta::CLIENT_INFO];
        let mut params = json!({ "_meta": Value::from_iter(keys.into_iter().filter_map(copy)) });
        for _ in 0..MAX_PAGES {
            let Some(page) = list(params.clone()).await else { return };
            self.learn(&page);
            match page.result().and_then(|result| result.get("nextCursor")?.as_str()) {
                Some(next) if params["cursor"] != *next => params["cursor"] = next.into(),
                _ => return,
            }
        }
    }
}
