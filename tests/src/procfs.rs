//! What the kernel says about processes.

use std::{fs, path::Path};

use rustix::process::{Pid, Signal, kill_process};

use crate::eventually;

/// One process, as it was when it was read.
#[derive(Clone, Debug)]
pub struct Process {
    pub pid: u32,
    pub parent: u32,
    pub name: String,
    pub zombie: bool,
    started: u64,
}

impl Process {
    pub fn read(pid: u32) -> Option<Self> {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let (name, fields) = stat.split_once('(')?.1.rsplit_once(") ")?;
        let fields: Vec<_> = fields.split(' ').collect();
        Some(Self {
            pid,
            parent: fields[1].parse().ok()?,
            name: name.to_owned(),
            zombie: fields[0] == "Z",
            started: fields[19].parse().ok()?,
        })
    }

    /// Whether this very process still runs, and not another that has its pid.
    pub fn is_running(&self) -> bool {
        Self::read(self.pid).is_some_and(|now| now.started == self.started && !now.zombie)
    }

    pub fn kill(&self) {
        if self.is_running() {
            signal(self.pid, Signal::KILL);
        }
    }
}

/// Whether the process exists and is no zombie.
pub fn is_running(pid: u32) -> bool {
    Process::read(pid).is_some_and(|process| !process.zombie)
}

/// Waits until the process no longer runs.
pub async fn ended(pid: u32) {
    eventually(&format!("process {pid} to end"), async || !is_running(pid)).await;
}

/// Signals a process that the test started. One that has gone is no error.
pub fn signal(pid: u32, signal: Signal) {
    let _ = kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), signal);
}

/// Everything below a process, zombies included, parents first.
pub fn descendants(root: u32) -> Vec<Process> {
    let pids = fs::read_dir("/proc").unwrap().flatten();
    // Listed before any is read, so that a process and its successor are never both counted.
    let pids: Vec<_> = pids.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    let all: Vec<_> = pids.into_iter().filter_map(Process::read).collect();
    let children = |pid| all.iter().filter(move |process| process.parent == pid).cloned();
    let mut found: Vec<_> = children(root).collect();
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        found.extend(children(parent.pid));
        next += 1;
    }
    found
}

/// Resident bytes, without the program's own pages.
pub fn memory(pid: u32) -> u64 {
    status_bytes(pid, "RssAnon:")
}

/// The most resident bytes that the process ever had.
pub fn peak_memory(pid: u32) -> u64 {
    status_bytes(pid, "VmHWM:")
}

pub fn descriptors(pid: u32) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

/// The arguments of a process; none if it has gone.
pub fn command_line(pid: u32) -> Vec<String> {
    let line = fs::read_to_string(Path::new("/proc").join(pid.to_string()).join("cmdline"));
    line.unwrap_or_default().split_terminator('\0').map(Into::into).collect()
}

fn status_bytes(pid: u32, key: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(key)).expect("a live process");
    line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() * 1024
}
