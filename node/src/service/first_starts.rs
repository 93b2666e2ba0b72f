//! Keeps two first starts of one package apart.

use std::{
    collections::HashMap,
    path::Path,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::sync::{Mutex as Turn, OwnedMutexGuard};

use crate::config::ServiceSpec;

/// Package runners spoil their cache when they install one package twice at once, so services that
/// run the same package take turns at their first start.
#[derive(Default)]
pub struct FirstStarts(Mutex<HashMap<String, Weak<Turn<()>>>>);

impl FirstStarts {
    pub async fn wait_turn(&self, spec: &ServiceSpec) -> Option<OwnedMutexGuard<()>> {
        let package = package(&spec.command)?;
        let turn = {
            let mut turns = self.0.lock();
            turns.retain(|_, turn| turn.strong_count() > 0);
            let turn = turns.get(package).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(package.to_owned(), Arc::downgrade(&turn));
            turn
        };
        Some(turn.lock_owned().await)
    }
}

fn package(command: &[String]) -> Option<&str> {
    const RUNNERS: [&str; 9] = ["npx", "npm", "pnpm", "pnpx", "yarn", "bunx", "uvx", "uv", "pipx"];
    let (program, arguments) = command.split_first()?;
    let runner = Path::new(program).file_name()?.to_str()?;
    let is_verb = |word: &str| ["exec", "dlx", "tool", "run"].contains(&word);
    let package = arguments.iter().find(|word| !word.starts_with('-') && !is_verb(word));
    RUNNERS.contains(&runner).then(|| package.map_or(runner, String::as_str))
}
