//! The node's own files, which no sandbox may open.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::config::Config;

/// Paths are `OsString`s, since a `PathBuf` that is not UTF-8 cannot be serialized.
#[derive(Clone, Serialize, Deserialize)]
pub struct Private {
    home: OsString,
    keys: Vec<OsString>,
}

impl Private {
    pub fn of(home: &Path, config: &Config) -> Self {
        Self { home: resolved(home).into(), keys: config.key_files().map(Into::into).collect() }
    }

    /// Names what allowing `path`, which has no links in it, would open.
    pub fn opened_by(&self, path: &Path) -> Option<String> {
        let home = Path::new(&self.home);
        if home.starts_with(path) || path.starts_with(home) {
            return Some(format!("the node's home, `{}`", home.display()));
        }
        // A key's folder counts too: the key may be a link, or not be made yet.
        let is_opened =
            |key: &&Path| key.ancestors().take(2).any(|place| resolved(place).starts_with(path));
        let key = self.keys.iter().map(Path::new).find(is_opened)?;
        Some(format!("the node's private key, `{}`", key.display()))
    }
}

fn resolved(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.into())
}
