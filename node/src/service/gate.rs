//! What a partner's grant lets through, in each direction.

use super::calls::Subject;
use crate::{
    config::Scope,
    message::{
        Id, Kind, Message,
        json::{Enclosure, Raw},
        mcp::{self, code},
    },
    text,
};

/// What it takes to list tools, call them and follow those calls.
const BASIC_METHODS: [&str; 8] = [
    mcp::INITIALIZE,
    mcp::DISCOVER,
    mcp::LIST_TOOLS,
    "logging/setLevel",
    "tasks/get",
    "tasks/result",
    "tasks/update",
    "tasks/cancel",
];

const BASIC_NOTIFICATIONS: [&str; 5] = [
    mcp::INITIALIZED,
    mcp::CANCELLED,
    mcp::PROGRESS,
    "notifications/roots/list_changed",
    "notifications/tasks/status",
];

/// A result has one list of tools and one of capabilities, unless it repeats a key.
const MAX_EDITS: usize = 16;

/// Judges a partner's request. `Err` is its reply.
///
/// Whatever the scope, a partner's message must mean one thing, or the audit log could name one
/// tool while the server ran another.
pub fn admit_request(
    scope: &Scope,
    request: &Message,
    id: &Id,
    subject: &Subject,
) -> Result<(), Message> {
    if request.is_ambiguous() {
        let cause = "the request repeats or disguises a key, so its grant cannot be checked";
        return Err(Message::failure(Some(id), code::INVALID_REQUEST, cause));
    }
    if allows(scope, subject) { Ok(()) } else { Err(denial(id, subject)) }
}

/// Judges what else a partner sends, which cannot be answered. A tool call with no id is refused.
pub fn admits_other(scope: &Scope, message: &Message) -> bool {
    let method = message.method();
    let allowed = message.kind() == Kind::Response
        || BASIC_NOTIFICATIONS.contains(&&*method)
        || method != mcp::CALL_TOOL && scope.allows_method(&method);
    allowed && !message.is_ambiguous()
}

pub fn allows(scope: &Scope, subject: &Subject) -> bool {
    // A server might cut a name at a control character, after a glob has matched all of it.
    let plain = |name: &str| !name.is_empty() && !name.contains(char::is_control);
    match subject {
        _ if *scope == Scope::All => true,
        Subject::Tool(tool) => plain(tool) && scope.allows_tool(tool),
        Subject::Method(method) => {
            BASIC_METHODS.contains(&&**method) || plain(method) && scope.allows_method(method)
        }
        Subject::Subscription | Subject::Ping => true,
    }
}

/// Says the same whether or not the server has the tool or method.
fn denial(id: &Id, subject: &Subject) -> Message {
    let (code, what) = match subject {
        Subject::Tool(tool) => (code::INVALID_PARAMS, format!("tool `{}`", text::plain(tool, 128))),
        Subject::Method(name) => {
            (code::METHOD_NOT_FOUND, format!("method `{}`", text::plain(name, 128)))
        }
        Subject::Subscription | Subject::Ping => (code::METHOD_NOT_FOUND, "method".into()),
    };
    Message::failure(Some(id), code, &format!("the {what} is not granted to you"))
}

/// A server's message without what the grant does not cover; `None` if that is all of it.
///
/// A result is filtered for what it holds, not for the request that it answers, so that no trick
/// with ids or cancellation can get a whole list through.
pub fn conceal(scope: &Scope, message: Message) -> Option<Message> {
    if *scope == Scope::All {
        return Some(message);
    }
    let Some(result) = message.result().filter(|_| message.advertises()) else {
        let method = message.method();
        let about = method.strip_prefix("notifications/").and_then(|rest| rest.split('/').next());
        let hidden = about.is_some_and(|feature| {
            matches!(feature, "resources" | "prompts") && !advertises(scope, feature)
        });
        return (!hidden).then_some(message);
    };
    let mut edits = Vec::new();
    result.for_each_member(|key, value| match key.as_str().as_deref() {
        _ if edits.len() > MAX_EDITS => {}
        Some("tools") => edits.push((value.span(), granted_tools(scope, value))),
        Some("capabilities") => edits.push((value.span(), granted_capabilities(scope, value))),
        _ => {}
    });
    if edits.len() > MAX_EDITS {
        let cause = "the server's reply repeats its list of tools or capabilities";
        return Some(Message::failure(message.id().as_ref(), code::BACKEND_FAILED, cause));
    }
    message.edited(&mut edits).ok()
}

fn granted_tools(scope: &Scope, tools: Raw) -> Vec<u8> {
    let mut kept = Enclosure::new(b"[]");
    tools.for_each_element(|tool| {
        if tool.get("name").and_then(Raw::as_str).is_some_and(|name| scope.allows_tool(&name)) {
            kept.push(&[tool.bytes()]);
        }
    });
    kept.finish()
}

fn granted_capabilities(scope: &Scope, capabilities: Raw) -> Vec<u8> {
    let mut kept = Enclosure::new(b"{}");
    capabilities.for_each_member(|key, value| {
        if key.as_str().is_some_and(|capability| advertises(scope, &capability)) {
            kept.push(&[key.bytes(), b":", value.bytes()]);
        }
    });
    kept.finish()
}

fn advertises(scope: &Scope, capability: &str) -> bool {
    let methods: &[&str] = match capability {
        "tools" | "logging" | "tasks" | "extensions" => return true,
        "resources" => &["resources/list", "resources/read", "resources/subscribe"],
        "prompts" => &["prompts/list", "prompts/get"],
        "completions" => &["completion/complete"],
        _ => &[],
    };
    methods.iter().any(|method| scope.allows_method(method))
}
