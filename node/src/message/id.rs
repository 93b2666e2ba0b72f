//! Request ids, and matching a reply to the request that it answers.

use std::{collections::HashMap, fmt};

use super::json::Raw;

/// A request id or progress token, compared by value. `1` and `"1"` differ.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Id {
    Integer(i64),
    /// Any other number, as it was written.
    Number(Box<str>),
    Text(Box<str>),
}

impl Id {
    pub fn read(raw: Raw) -> Option<Self> {
        match raw.bytes().first()? {
            b'"' => raw.as_str().map(|text| Self::Text(text.into())),
            b'-' | b'0'..=b'9' => Some(match raw.as_i64() {
                Some(integer) => Self::Integer(integer),
                None => Self::Number(str::from_utf8(raw.bytes()).ok()?.into()),
            }),
            _ => None,
        }
    }

    fn as_f64(&self) -> Option<f64> {
        match self {
            Self::Integer(integer) => Some(*integer as f64),
            Self::Number(number) => number.parse().ok(),
            Self::Text(_) => None,
        }
    }

    /// Whether a server that keeps numbers as doubles would write this id back differently.
    fn is_fragile(&self) -> bool {
        match self {
            Self::Integer(integer) => integer.unsigned_abs() > 1 << 53,
            Self::Number(_) => true,
            Self::Text(_) => false,
        }
    }
}

/// Writes the id as JSON.
impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(integer) => write!(f, "{integer}"),
            Self::Number(number) => f.write_str(number),
            Self::Text(text) => write!(f, "{}", serde_json::Value::from(&**text)),
        }
    }
}

/// Takes the request that a reply with `id` answers, even if the server rounded that id.
pub fn take_answered<T>(waiting: &mut HashMap<Id, T>, id: &Id) -> Option<T> {
    waiting.remove(id).or_else(|| {
        // An integer that no double prints as was echoed exactly, and its request is gone.
        let value = id.as_f64().filter(|value| {
            let written = id.to_string();
            written.contains(['.', 'e', 'E']) || written == value.to_string()
        })?;
        let rounded = waiting.keys().find(|id| id.is_fragile() && id.as_f64() == Some(value))?;
        waiting.remove(&rounded.clone())
    })
}
