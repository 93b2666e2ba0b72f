//! The `sandbox` setting: Landlock for paths and signals, and seccomp for what it misses.

use std::{
    env, io,
    os::fd::{AsRawFd, OwnedFd},
    path::{Path, PathBuf},
};

use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, RulesetError, RulesetStatus, Scope, path_beneath_rules,
};
use rustix::fs::{Mode, OFlags};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule,
};

use crate::{config::Sandbox, process::Private};

/// Before this one (Linux 6.2), Landlock lets any file be truncated.
const OLDEST: ABI = ABI::V3;
/// The newest whose rights were reviewed. It adds Unix sockets by path (Linux 7.1).
const NEWEST: ABI = ABI::V9;

/// What nearly every program needs in order to start, resolve a name and check a certificate.
const SYSTEM_READ: &[&str] = &[
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib64",
    "/etc/ld.so.cache",
    "/etc/localtime",
    "/etc/passwd",
    "/etc/group",
    "/etc/nsswitch.conf",
    "/etc/hosts",
    "/etc/resolv.conf",
    "/etc/ssl/certs",
    "/etc/ssl/openssl.cnf",
    "/etc/pki/ca-trust",
    "/dev/random",
    "/dev/urandom",
    "/dev/zero",
];
const SYSTEM_WRITE: &[&str] = &["/dev/null"];

/// A sandbox that is ready to be entered.
pub struct Confinement {
    ruleset: RulesetCreated,
    filter: BpfProgram,
}

impl Confinement {
    pub fn prepare(
        sandbox: &Sandbox,
        executable: &Path,
        private: &Private,
    ) -> Result<Self, String> {
        if !landlock_has(OLDEST) {
            return Err("the sandbox needs Landlock as of Linux 6.2, and this kernel lacks it or \
                        has it turned off: enable it, or remove `sandbox` and use `user`"
                .into());
        }
        let mut read = open_all(SYSTEM_READ, &sandbox.read, private)?;
        let write = open_all(SYSTEM_WRITE, &sandbox.write, private)?;
        // A server that may write there could have just swapped it for a link to a folder.
        let is_file = |file: &OwnedFd| pinned(file).is_file();
        read.extend(open(executable, private)?.filter(is_file));
        let failed =
            |error: &dyn std::error::Error| format!("the sandbox cannot be built: {error}");
        Ok(Self {
            ruleset: ruleset(&read, &write).map_err(|error| failed(&error))?,
            filter: filter(sandbox.tcp, landlock_has(NEWEST)).map_err(|error| failed(&error))?,
        })
    }

    /// Confines the calling thread and everything that it starts.
    pub fn enter(self) -> io::Result<()> {
        let status = self.ruleset.restrict_self().map_err(io::Error::other)?;
        if status.ruleset == RulesetStatus::NotEnforced {
            return Err(io::ErrorKind::Unsupported.into());
        }
        seccompiler::apply_filter(&self.filter).map_err(io::Error::other)
    }
}

fn open_all(system: &[&str], given: &[PathBuf], private: &Private) -> Result<Vec<OwnedFd>, String> {
    let paths = system.iter().map(Path::new).chain(given.iter().map(PathBuf::as_path));
    paths.filter_map(|path| open(path, private).transpose()).collect()
}

/// Opens a path once, so that what is checked is what is allowed. `None` if it is not there.
fn open(path: &Path, private: &Private) -> Result<Option<OwnedFd>, String> {
    let opened = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    let Ok(file) = opened else { return Ok(None) };
    let refused = |cause| format!("the sandbox path `{}` {cause}", path.display());
    let at = pinned(&file).read_link();
    let at = at.map_err(|error| refused(format!("cannot be checked: {error}")))?;
    // Landlock only allows: it cannot take a file back out of a path that holds it.
    match private.opened_by(&at) {
        Some(what) => Err(refused(format!("would open {what}: allow narrower paths, or move it"))),
        None => Ok(Some(file)),
    }
}

/// A path that leads to this very file.
fn pinned(file: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn landlock_has(abi: ABI) -> bool {
    let strict = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    strict.handle_access(AccessFs::from_all(abi)).is_ok()
}

/// A right that the kernel does not know is left out.
fn ruleset(read: &[OwnedFd], write: &[OwnedFd]) -> Result<RulesetCreated, RulesetError> {
    Ruleset::default()
        .handle_access(AccessFs::from_all(NEWEST))?
        .scope(Scope::from_all(NEWEST))?
        .create()?
        .add_rules(path_beneath_rules(read.iter().map(pinned), AccessFs::from_read(NEWEST)))?
        .add_rules(path_beneath_rules(write.iter().map(pinned), AccessFs::from_all(NEWEST)))
}

/// Denies changing another process's limits, which can kill it, and the making of TCP or Unix
/// sockets unless they are allowed. Landlock's own TCP rules miss MPTCP and a `listen` with no
/// `bind`, and before Linux 7.1 it would let a server reach the admin socket.
fn filter(tcp: bool, unix: bool) -> Result<BpfProgram, BackendError> {
    const SOCKET_TYPE: u64 = 0xf;
    const AF_SMC: libc::c_int = 43;
    let argument = |index, test, value: libc::c_int| {
        SeccompCondition::new(index, SeccompCmpArgLen::Dword, test, value as u64)
    };
    let family = |family| argument(0, SeccompCmpOp::Eq, family);
    let mut denied = Vec::new();
    if !tcp {
        // SMC falls back to TCP.
        for over_tcp in [libc::AF_INET, libc::AF_INET6, AF_SMC] {
            let stream = argument(1, SeccompCmpOp::MaskedEq(SOCKET_TYPE), libc::SOCK_STREAM)?;
            denied.push(SeccompRule::new(vec![family(over_tcp)?, stream])?);
        }
    }
    let other_process = SeccompRule::new(vec![argument(0, SeccompCmpOp::Ne, 0)?])?;
    let mut calls = vec![(libc::SYS_prlimit64, vec![other_process])];
    if !unix {
        denied.push(SeccompRule::new(vec![family(libc::AF_UNIX)?])?);
        // One of a datagram pair can still send to any path. SOCK_RAW is another name for it.
        let datagram = [libc::SOCK_DGRAM, libc::SOCK_RAW].map(|kind| {
            SeccompRule::new(vec![argument(1, SeccompCmpOp::MaskedEq(SOCKET_TYPE), kind)?])
        });
        calls.push((libc::SYS_socketpair, datagram.into_iter().collect::<Result<_, _>>()?));
    }
    if !denied.is_empty() {
        // io_uring makes sockets without the system call.
        calls.extend([(libc::SYS_socket, denied), (libc::SYS_io_uring_setup, Vec::new())]);
    }
    // x32 has numbers of its own for the same calls.
    let numberings: &[i64] = if cfg!(target_arch = "x86_64") { &[0, 0x4000_0000] } else { &[0] };
    let rules = numberings
        .iter()
        .flat_map(|base| calls.iter().map(move |(call, rules)| (base | call, rules.clone())));
    let refuse = SeccompAction::Errno(libc::EACCES.cast_unsigned());
    let architecture = env::consts::ARCH.try_into()?;
    SeccompFilter::new(rules.collect(), SeccompAction::Allow, refuse, architecture)?.try_into()
}

#[cfg(test)]
mod tests {
    use rustix::{
        io::Errno,
        net::{self, AddressFamily, SocketFlags, SocketType, ipproto},
    };

    use super::filter;

    #[test]
    fn where_landlock_cannot_guard_sockets_they_cannot_be_made() {
        let confined = std::thread::spawn(|| {
            seccompiler::apply_filter(&filter(false, false).unwrap()).unwrap();
            let (stream, flags) = (SocketType::STREAM, SocketFlags::CLOEXEC);
            let error =
                |family, kind, protocol| net::socket_with(family, kind, flags, protocol).err();
            assert_eq!(error(AddressFamily::UNIX, stream, None), Some(Errno::ACCESS));
            assert_eq!(error(AddressFamily::INET6, stream, None), Some(Errno::ACCESS));
            assert_eq!(
                error(AddressFamily::INET, stream, Some(ipproto::MPTCP)),
                Some(Errno::ACCESS)
            );
            assert_eq!(error(AddressFamily::INET, SocketType::DGRAM, None), None);
            assert!(net::socketpair(AddressFamily::UNIX, SocketType::DGRAM, flags, None).is_err());
            // Runtimes talk to their own children over these.
            net::socketpair(AddressFamily::UNIX, stream, flags, None).unwrap();
        });
        confined.join().unwrap();
    }
}
