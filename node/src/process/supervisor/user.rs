//! The `user` setting: who a server runs as.

use std::{io, process::Command};

use rustix::{
    process::{self, Gid, Uid},
    thread::{self, CapabilitySet},
};

use crate::{process::sys::Account, text};

pub struct User {
    uid: Uid,
    gid: Gid,
    account: Option<Account>,
}

impl User {
    /// From a name, a uid in the user database, or `UID:GID`.
    pub fn find(setting: &str) -> Result<Self, String> {
        let shown = text::plain(setting, 80);
        let user = Self::parse(setting).ok_or_else(|| {
            format!("the user `{shown}` does not exist: create it, or write `UID:GID` in numbers")
        })?;
        // Without CAP_KILL, the tree could be started but never ended.
        let needed = CapabilitySet::SETUID | CapabilitySet::SETGID | CapabilitySet::KILL;
        let held = thread::capabilities(None).is_ok_and(|sets| sets.effective.contains(needed));
        if held || user.is_current() {
            return Ok(user);
        }
        Err(format!(
            "the node may not switch to the user `{shown}`: run it as root, or with CAP_SETUID, \
             CAP_SETGID and CAP_KILL"
        ))
    }

    fn parse(setting: &str) -> Option<Self> {
        let (uid, gid, account) = match setting.split_once(':') {
            Some((uid, gid)) => (uid.parse().ok()?, gid.parse().ok()?, None),
            None => Account::find(setting).map(|found| (found.uid, found.gid, Some(found)))?,
        };
        // To the kernel, -1 means "stay as you are".
        (uid != u32::MAX && gid != u32::MAX).then(|| Self {
            uid: Uid::from_raw(uid),
            gid: Gid::from_raw(gid),
            account,
        })
    }

    fn is_current(&self) -> bool {
        (self.uid, self.gid) == (process::geteuid(), process::getegid())
    }

    /// Replaces the variables that describe the node's user.
    pub fn set_variables(&self, command: &mut Command) {
        for key in ["HOME", "USER", "LOGNAME"] {
            command.env_remove(key);
        }
        for kind in ["CACHE", "CONFIG", "DATA", "STATE"] {
            command.env_remove(format!("XDG_{kind}_HOME"));
        }
        if let Some(Account { name, home, .. }) = &self.account {
            command.env("HOME", home).env("USER", name).env("LOGNAME", name);
        }
    }

    /// Changes the calling thread, so it must be the only one.
    pub fn assume(&self) -> io::Result<()> {
        if !self.is_current() {
            let groups = self.account.iter().flat_map(|account| &account.groups);
            thread::set_thread_groups(&groups.map(|&gid| Gid::from_raw(gid)).collect::<Vec<_>>())?;
            thread::set_thread_res_gid(self.gid, self.gid, self.gid)?;
            thread::set_thread_res_uid(self.uid, self.uid, self.uid)?;
        }
        Ok(())
    }
}
