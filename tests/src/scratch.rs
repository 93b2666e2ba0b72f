//! Files through which a test steers the fixture and sees what it received.

use std::fs;

use serde_json::Value;
use tempfile::TempDir;

use crate::eventually;

/// A temporary folder.
pub struct Scratch(TempDir);

impl Default for Scratch {
    fn default() -> Self {
        Self(tempfile::Builder::new().prefix("slotmesh-").tempdir().unwrap())
    }
}

impl Scratch {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    /// Writes a file and returns its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        fs::write(self.path(name), contents).unwrap();
        self.path(name)
    }

    /// A gate that starts closed.
    pub fn gate(&self, name: &str) -> Gate {
        Gate { path: self.path(name) }
    }

    pub fn record(&self) -> Record {
        Record { path: self.path("record") }
    }
}

/// A file whose existence the fixture waits for, so that a test decides when things happen.
pub struct Gate {
    pub path: String,
}

impl Gate {
    pub fn open(&self) {
        fs::write(&self.path, "").unwrap();
    }

    /// Closes it, and forgets who reached it.
    pub fn close(&self) {
        let _ = fs::remove_file(format!("{}.reached", self.path));
        fs::remove_file(&self.path).unwrap();
    }

    /// Waits until a process has reached the gate, and returns its pid.
    pub async fn reached(&self) -> u32 {
        let pid = async || fs::read_to_string(format!("{}.reached", self.path)).ok()?.parse().ok();
        eventually("the server to reach the gate", pid).await
    }
}

/// What the fixture's `--record` wrote: each start, and each line received.
pub struct Record {
    pub path: String,
}

impl Record {
    /// The pid of every process that started, in order.
    pub fn starts(&self) -> Vec<u32> {
        self.entries().into_iter().filter(|(_, line)| line.is_none()).map(|(pid, _)| pid).collect()
    }

    /// The lines that any process received.
    pub fn lines(&self) -> Vec<String> {
        self.entries().into_iter().filter_map(|(_, line)| line).collect()
    }

    pub fn lines_of(&self, pid: u32) -> Vec<String> {
        self.entries().into_iter().filter(|(by, _)| *by == pid).filter_map(|(_, l)| l).collect()
    }

    /// Waits until a process has received a message with this method, and returns the first.
    pub async fn received(&self, method: &str) -> Value {
        eventually(&format!("the server to receive {method}"), async || {
            let lines = self.lines();
            let mut messages = lines.iter().filter_map(|line| serde_json::from_str(line).ok());
            messages.find(|message: &Value| message["method"] == method)
        })
        .await
    }

    fn entries(&self) -> Vec<(u32, Option<String>)> {
        let bytes = fs::read(&self.path).unwrap_or_default();
        let entry = |entry: &str| match entry.split_once(' ') {
            Some((pid, line)) => (pid.parse().unwrap(), Some(line.to_owned())),
            None => (entry.parse().unwrap(), None),
        };
        let text = String::from_utf8_lossy(&bytes);
        text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')).map(entry).collect()
    }
}
