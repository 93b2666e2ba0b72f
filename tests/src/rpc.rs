//! JSON-RPC messages, built and read.

use serde_json::{Value, json};

/// The newest revision that has sessions.
pub const SESSION_REVISION: &str = "2025-11-25";
pub const SESSIONLESS_REVISION: &str = "2026-07-28";

pub fn request(id: impl Into<Value>, method: &str, params: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": id.into(), "method": method, "params": params})
}

pub fn notification(method: &str, params: Value) -> Value {
    json!({"jsonrpc": "2.0", "method": method, "params": params})
}

pub fn response(id: &Value, result: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": id, "result": result})
}

pub fn call(id: impl Into<Value>, tool: &str, arguments: Value) -> Value {
    request(id, "tools/call", json!({"name": tool, "arguments": arguments}))
}

pub fn initialize(id: impl Into<Value>) -> Value {
    let params = json!({
        "protocolVersion": SESSION_REVISION,
        "capabilities": {"sampling": {}, "elicitation": {}},
        "clientInfo": {"name": "suite", "version": "1"},
    });
    request(id, "initialize", params)
}

pub fn initialized() -> Value {
    json!({"jsonrpc": "2.0", "method": "notifications/initialized"})
}

pub fn cancelled(id: impl Into<Value>) -> Value {
    notification("notifications/cancelled", json!({"requestId": id.into()}))
}

/// Adds what every request of the sessionless revision carries, unless it is already there.
pub fn sessionless(mut request: Value) -> Value {
    for (key, value) in [
        ("protocolVersion", json!(SESSIONLESS_REVISION)),
        ("clientCapabilities", json!({"elicitation": {}})),
        ("clientInfo", json!({"name": "suite", "version": "1"})),
    ] {
        let entry = &mut request["params"]["_meta"][format!("io.modelcontextprotocol/{key}")];
        if entry.is_null() {
            *entry = value;
        }
    }
    request
}

pub fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|e| panic!("{e} in {text:.2000}"))
}

pub fn is_response(message: &Value) -> bool {
    message.get("result").or(message.get("error")).is_some()
}

/// The text of a tool's result.
#[track_caller]
pub fn text(response: &Value) -> &str {
    let text = response["result"]["content"][0]["text"].as_str();
    text.unwrap_or_else(|| panic!("expected a tool's result, got {response}"))
}

/// The message of an error response.
#[track_caller]
pub fn error(response: &Value) -> &str {
    let message = response["error"]["message"].as_str();
    message.unwrap_or_else(|| panic!("expected an error, got {response}"))
}

/// The fixture process that gave a result.
#[track_caller]
pub fn pid(response: &Value) -> u32 {
    let pid = response["result"]["_meta"]["pid"].as_u64().and_then(|pid| pid.try_into().ok());
    pid.unwrap_or_else(|| panic!("expected a result from the fixture, got {response}"))
}
