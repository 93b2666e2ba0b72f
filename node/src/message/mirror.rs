//! The parts of a sessionless request that HTTP mirrors in headers.

use std::borrow::Cow;

use base64::{Engine, engine::general_purpose::STANDARD};
use http::{HeaderName, HeaderValue};

use super::{Message, json::Raw, mcp};

pub const VERSION: HeaderName = HeaderName::from_static("mcp-protocol-version");
pub const METHOD: HeaderName = HeaderName::from_static("mcp-method");
pub const NAME: HeaderName = HeaderName::from_static("mcp-name");

/// What `Mcp-Name` holds, for the methods that have it.
pub fn name(request: &Message) -> Option<Cow<'_, str>> {
    match &*request.method() {
        mcp::CALL_TOOL | "prompts/get" => request.name(),
        "resources/read" => request.params()?.get("uri")?.as_str(),
        "tasks/get" | "tasks/update" | "tasks/cancel" => request.params()?.get("taskId")?.as_str(),
        _ => None,
    }
}

/// A tool's parameter that is mirrored in an `Mcp-Param-*` header.
#[derive(Clone, Debug, PartialEq)]
pub struct Param {
    pub header: HeaderName,
    path: Vec<String>,
}

/// Each level reads the levels below it again, so the depth bounds the work.
const MAX_DEPTH: usize = 16;

impl Param {
    /// The parameters that a tool's definition marks with `x-mcp-header`.
    pub fn of_tool(tool: Raw) -> Vec<Self> {
        let mut params = Vec::new();
        if let Some(schema) = tool.get("inputSchema") {
            Self::collect(schema, &mut Vec::new(), &mut params);
        }
        params
    }

    fn collect(schema: Raw, path: &mut Vec<String>, params: &mut Vec<Self>) {
        let Some(properties) = schema.get("properties") else { return };
        properties.for_each_member(|key, property| {
            let Some(key) = key.as_str() else { return };
            path.push(key.into_owned());
            let name = property.get("x-mcp-header").and_then(Raw::as_str).filter(|n| !n.is_empty());
            if let Some(Ok(header)) = name.map(|name| format!("mcp-param-{name}").parse()) {
                params.push(Self { header, path: path.clone() });
            }
            if path.len() < MAX_DEPTH {
                Self::collect(property, path, params);
            }
            path.pop();
        });
    }

    /// The argument in `call`, unless it is absent, null or not a plain value.
    pub fn argument<'a>(&self, call: &'a Message) -> Option<Raw<'a>> {
        let arguments = call.params()?.get("arguments")?;
        let value = self.path.iter().try_fold(arguments, |object, key| object.get(key))?;
        (!matches!(value.bytes().first(), Some(b'n' | b'{' | b'['))).then_some(value)
    }
}

/// An argument as a header spells it.
pub fn text(argument: Raw<'_>) -> Cow<'_, str> {
    argument.as_str().unwrap_or_else(|| String::from_utf8_lossy(argument.bytes()))
}

fn encoded(value: &str) -> Option<&str> {
    value.strip_prefix("=?base64?")?.strip_suffix("?=")
}

/// `text` as it is, or in the Base64 form if a header could not carry it.
pub fn encode(text: &str) -> HeaderValue {
    let safe = text.is_ascii() && text.trim() == text && encoded(text).is_none();
    HeaderValue::from_str(text).ok().filter(|_| safe).unwrap_or_else(|| {
        let encoded = format!("=?base64?{}?=", STANDARD.encode(text));
        encoded.try_into().expect("Base64 is valid in a header")
    })
}

/// `None` if the value has invalid characters or broken Base64.
pub fn decode(value: &HeaderValue) -> Option<Cow<'_, str>> {
    let value = value.to_str().ok()?.trim();
    match encoded(value) {
        Some(base64) => String::from_utf8(STANDARD.decode(base64).ok()?).ok().map(Cow::Owned),
        None => Some(value.into()),
    }
}
