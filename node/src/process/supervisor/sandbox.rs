//! The `sandbox` setting: Landlock for paths and signals, and seccomp for the sockets it misses.

use std::{
    env, io,
    path::{Path, PathBuf},
};

use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, RulesetError, RulesetStatus, Scope, path_beneath_rules,
};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule,
};

use crate::config::Sandbox;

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
    sockets: Option<BpfProgram>,
}

impl Confinement {
    pub fn prepare(sandbox: &Sandbox, executable: &Path, home: &Path) -> Result<Self, String> {
        if !landlock_has(OLDEST) {
            return Err("the sandbox needs Landlock as of Linux 6.2, and this kernel lacks it or \
                        has it turned off: enable it, or remove `sandbox` and use `user`"
                .into());
        }
        let paths = |system: &[&str], given: &[PathBuf]| -> Vec<PathBuf> {
            system.iter().map(PathBuf::from).chain(given.iter().cloned()).collect()
        };
        let (mut read, write) =
            (paths(SYSTEM_READ, &sandbox.read), paths(SYSTEM_WRITE, &sandbox.write));
        // Landlock only allows: it cannot take the home back out of a path that holds it.
        let home = home.canonicalize().unwrap_or_else(|_| home.into());
        let overlaps = |path: PathBuf| home.starts_with(&path) || path.starts_with(&home);
        if let Some(path) = read.iter().chain(&write).find(|p| p.canonicalize().is_ok_and(overlaps))
        {
            return Err(format!(
                "the sandbox path `{}` would open the node's home, `{}`: allow narrower paths, or \
                 move the home",
                path.display(),
                home.display()
            ));
        }
        read.push(executable.into());
        let failed =
            |error: &dyn std::error::Error| format!("the sandbox cannot be built: {error}");
        Ok(Self {
            ruleset: ruleset(&read, &write).map_err(|error| failed(&error))?,
            sockets: socket_filter(sandbox.tcp, landlock_has(NEWEST)).map_err(|e| failed(&e))?,
        })
    }

    /// Confines the calling thread and everything that it starts.
    pub fn enter(self) -> io::Result<()> {
        let status = self.ruleset.restrict_self().map_err(io::Error::other)?;
        if status.ruleset == RulesetStatus::NotEnforced {
            return Err(io::ErrorKind::Unsupported.into());
        }
        self.sockets
            .map_or(Ok(()), |filter| seccompiler::apply_filter(&filter).map_err(io::Error::other))
    }
}

fn landlock_has(abi: ABI) -> bool {
    let strict = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    strict.handle_access(AccessFs::from_all(abi)).is_ok()
}

/// A path that does not exist is left out, and so is a right that the kernel does not know.
fn ruleset(read: &[PathBuf], write: &[PathBuf]) -> Result<RulesetCreated, RulesetError> {
    Ruleset::default()
        .handle_access(AccessFs::from_all(NEWEST))?
        .scope(Scope::from_all(NEWEST))?
        .create()?
        .add_rules(path_beneath_rules(read, AccessFs::from_read(NEWEST)))?
        .add_rules(path_beneath_rules(write, AccessFs::from_all(NEWEST)))
}

/// Denies the making of TCP sockets, Unix sockets or both. Landlock's own TCP rules miss MPTCP and
/// a `listen` with no `bind`, and before Linux 7.1 it would let a server reach the admin socket.
fn socket_filter(tcp: bool, unix: bool) -> Result<Option<BpfProgram>, BackendError> {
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
    if !unix {
        denied.push(SeccompRule::new(vec![family(libc::AF_UNIX)?])?);
    }
    if denied.is_empty() {
        return Ok(None);
    }
    // io_uring makes sockets without the system call, and x32 has other numbers for both.
    let numberings: &[i64] = if cfg!(target_arch = "x86_64") { &[0, 0x4000_0000] } else { &[0] };
    let rules = numberings.iter().flat_map(|base| {
        [(base | libc::SYS_socket, denied.clone()), (base | libc::SYS_io_uring_setup, Vec::new())]
    });
    let refuse = SeccompAction::Errno(libc::EACCES.cast_unsigned());
    let architecture = env::consts::ARCH.try_into()?;
    SeccompFilter::new(rules.collect(), SeccompAction::Allow, refuse, architecture)?
        .try_into()
        .map(Some)
}

#[cfg(test)]
mod tests {
    use rustix::{
        io::Errno,
        net::{self, AddressFamily, SocketFlags, SocketType, ipproto},
    };

    use super::socket_filter;

    #[test]
    fn where_landlock_cannot_guard_sockets_they_cannot_be_made() {
        let confined = std::thread::spawn(|| {
            seccompiler::apply_filter(&socket_filter(false, false).unwrap().unwrap()).unwrap();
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
            // Runtimes talk to their own children over these.
            net::socketpair(AddressFamily::UNIX, stream, flags, None).unwrap();
        });
        confined.join().unwrap();
    }
}
