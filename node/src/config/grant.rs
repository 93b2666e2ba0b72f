//! What a partner may use: `SERVICE[:ITEM,...][@EXPIRY]`.

use std::{fmt, str::FromStr, time::SystemTime};

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::{name::Name, text};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Grant {
    pub service: Name,
    pub scope: Scope,
    pub expires: Option<SystemTime>,
}

/// How much of a service is covered.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Scope {
    All,
    /// Globs. One with a `/` names methods (`resources/*`); any other names tools.
    Only(Vec<String>),
}

impl Grant {
    pub fn is_live(&self, now: SystemTime) -> bool {
        self.expires.is_none_or(|expires| now < expires)
    }
}

impl Scope {
    pub fn allows_tool(&self, tool: &str) -> bool {
        self.matches(tool, false)
    }

    /// Whether the grant names `method`. Tool calls are judged by their tool instead.
    pub fn allows_method(&self, method: &str) -> bool {
        self.matches(method, true)
    }

    /// Whether an item of another grant, a tool or a method, lies within this scope.
    pub fn covers(&self, item: &str) -> bool {
        self.matches(item, item.contains('/'))
    }

    fn matches(&self, name: &str, method: bool) -> bool {
        let Self::Only(globs) = self else { return true };
        globs.iter().any(|glob| glob.contains('/') == method && WildMatch::new(glob).matches(name))
    }

    pub fn union(self, other: Self) -> Self {
        match (self, other) {
            (Self::Only(mut globs), Self::Only(more)) => {
                for glob in more {
                    if !globs.contains(&glob) {
                        globs.push(glob);
                    }
                }
                Self::Only(globs)
            }
            _ => Self::All,
        }
    }
}

impl FromStr for Grant {
    type Err = String;

    fn from_str(grant: &str) -> Result<Self, String> {
        let bad = |cause: &str| format!("`{}` is not a grant: {cause}", text::plain(grant, 200));
        let (rest, expires) = match grant.rsplit_once('@') {
            Some((rest, time)) => match humantime::parse_rfc3339_weak(time) {
                Ok(time) => (rest, Some(time)),
                Err(_) => return Err(bad("after `@` comes a UTC time, as 2030-01-31T12:00:00Z")),
            },
            None => (grant, None),
        };
        let (service, scope) = match rest.split_once(':') {
            Some((service, globs)) => {
                let globs: Vec<String> = globs.split(',').map(|glob| glob.trim().into()).collect();
                if globs.iter().any(|glob| glob.is_empty() || glob.contains(char::is_control)) {
                    return Err(bad("after `:` come tool names, separated by commas"));
                }
                (service, Scope::Only(globs))
            }
            None => (rest, Scope::All),
        };
        let service = service.parse::<Name>().map_err(|e| bad(&e.to_string()))?;
        Ok(Self { service, scope, expires })
    }
}

impl TryFrom<String> for Grant {
    type Error = String;

    fn try_from(grant: String) -> Result<Self, String> {
        grant.parse()
    }
}

impl From<Grant> for String {
    fn from(grant: Grant) -> Self {
        grant.to_string()
    }
}

impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.service)?;
        if let Scope::Only(globs) = &self.scope {
            write!(f, ":{}", globs.join(","))?;
        }
        self.expires.map_or(Ok(()), |at| write!(f, "@{}", humantime::format_rfc3339(at)))
    }
}
