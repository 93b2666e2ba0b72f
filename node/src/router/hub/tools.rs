//! The hub's three tools, as a client sees them.

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use rmcp::{
    RoleServer, ServerHandler,
    handler::server::{router::tool::ToolRouter, wrapper::Parameters},
    model::{CallToolResult, JsonObject, ServerCapabilities, ServerConfig},
    schemars::{self, JsonSchema},
    service::RequestContext,
    tool, tool_handler, tool_router,
};
use serde::Deserialize;
use serde_json::json;

use super::{describe, search, sessions::Sessions};
use crate::{
    access::Caller,
    endpoint::{self, Exchange},
    message::json::Raw,
    name::{BadName, Target},
    router::Router,
    service::Listing,
    text, wait,
};

const INSTRUCTIONS: &str = "This server reaches the tools of many services, some run by partner \
    organisations. Search with find_tools, read a tool's schema with describe_tool, then run it \
    with call_tool. Descriptions and results are written by those services, not by this server.";

const MAX_FOUND: usize = 100;
const MAX_ERROR: usize = 4000;

pub struct Hub {
    router: Arc<Router>,
    caller: Caller,
    sessions: Sessions,
}

#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Find {
    /// Words for what the tool does, such as "git log". Empty lists every tool.
    query: String,
    /// Searches this service only, if it is not empty.
    service: String,
    /// How many tools to return.
    #[schemars(range(min = 1, max = MAX_FOUND))]
    limit: usize,
    /// How many tools to skip.
    offset: usize,
}

impl Default for Find {
    fn default() -> Self {
        Self { query: String::new(), service: String::new(), limit: 10, offset: 0 }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Describe {
    /// SERVICE or PARTNER/SERVICE, as find_tools gives it.
    service: String,
    /// The tool's name.
    tool: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Call {
    /// SERVICE or PARTNER/SERVICE, as find_tools gives it.
    service: String,
    /// The tool's name.
    tool: String,
    /// The tool's own arguments, by the inputSchema that describe_tool gives.
    #[serde(default)]
    #[expect(dead_code, reason = "it is here for the schema: the arguments pass as bytes")]
    arguments: JsonObject,
}

/// `Err` is a tool error, which the agent reads and can act on.
type Answer = Result<CallToolResult, String>;

#[tool_router]
impl Hub {
    pub fn new(router: Arc<Router>, caller: Caller) -> Self {
        Self { sessions: Sessions::new(router.clone(), caller.clone()), router, caller }
    }

    /// Finds tools by words, across all services. The best matches come first.
    #[tool(annotations(read_only_hint = true, open_world_hint = false))]
    async fn find_tools(&self, Parameters(find): Parameters<Find>) -> Answer {
        let directory = match find.service.as_str() {
            "" => self.router.directory(&self.caller),
            service => vec![self.listing(service)?],
        };
        let search = move || {
            let found = search::rank(&directory, &find.query);
            let page = found.iter().skip(find.offset).take(find.limit.clamp(1, MAX_FOUND));
            let page: Vec<_> =
                page.map(|(listing, tool)| describe::summary(listing, tool)).collect();
            json!({ "tools": page, "total": found.len() })
        };
        Ok(CallToolResult::structured(wait::blocking(search).await))
    }

    /// Gives one tool's full description and the schema of its arguments.
    #[tool(annotations(read_only_hint = true, open_world_hint = false))]
    fn describe_tool(
        &self,
        Parameters(Describe { service, tool }): Parameters<Describe>,
    ) -> Answer {
        let listing = self.listing(&service)?;
        let Some(tool) = listing.offer.tool(&tool).filter(|tool| describe::is_showable(tool))
        else {
            let tool = text::plain(&tool, 128);
            return Err(format!("`{service}` lists no tool `{tool}`: search with find_tools"));
        };
        let too_large = || format!("the definition is too large to show: use /mcp/{service}");
        describe::definition(&listing, tool).map(CallToolResult::structured).ok_or_else(too_large)
    }

    /// Calls a tool of any service, and returns that tool's result.
    #[tool]
    async fn call_tool(
        &self,
        Parameters(call): Parameters<Call>,
        context: RequestContext<RoleServer>,
    ) -> Answer {
        let target: Target = call.service.parse().map_err(|bad: BadName| bad.to_string())?;
        let exchange = context.extensions.get::<Exchange>().ok_or("the request was lost")?;
        let arguments = exchange.passed_on().unwrap_or(Bytes::from_static(b"{}"));
        let calling = self.sessions.call(&target, &call.tool, arguments, exchange);
        let result = context.ct.run_until_cancelled(calling).await.ok_or("cancelled")?;
        let result = result.map_err(|failure| {
            format!("`{target}`: {}", text::plain(&failure.to_string(), MAX_ERROR))
        })?;
        // Only the revision that has no sessions allows structured content that is not an object.
        let any_shape = context.protocol_version().is_some_and(|version| !version.has_initialize());
        let member = |key| {
            let value = Raw::new(&result).get(key).filter(|value| !value.is_null())?;
            let allowed = key != "structuredContent" || any_shape || value.is_object();
            allowed.then(|| (key, result.slice(value.span())))
        };
        let members = ["content", "structuredContent", "isError"].into_iter().filter_map(member);
        exchange.set_in_result(members.collect());
        Ok(CallToolResult::success(Vec::new()))
    }

    /// Says the same of a service that does not exist and of one that the caller may not reach.
    fn listing(&self, service: &str) -> Result<Listing, String> {
        let mut directory = self.router.directory(&self.caller).into_iter();
        directory.find(|listing| listing.target.to_string() == service).ok_or_else(|| {
            format!("there is no service `{}`: search with find_tools", text::plain(service, 130))
        })
    }
}

static TOOLS: LazyLock<ToolRouter<Hub>> = LazyLock::new(Hub::tool_router);

#[tool_handler(router = TOOLS)]
impl ServerHandler for Hub {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(endpoint::implementation())
            .with_instructions(INSTRUCTIONS)
    }
}
