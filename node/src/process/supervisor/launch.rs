//! Starts the server, with its pipes, its limits, its user and its sandbox.

use std::{
    io::{self, ErrorKind},
    os::{fd::OwnedFd, unix::process::CommandExt},
    process::Command,
};

use rustix::{
    fs::{self, OFlags},
    pipe::{self, PipeFlags},
    process::{self, Resource, Rlimit},
    thread::{self, CapabilitySet, CapabilitySets},
};

use super::{sandbox::Confinement, user::User};
use crate::{
    config::ServiceSpec,
    process::{Private, link::Plan, mark, sys::Fresh},
    text,
};

/// A running server, and our ends of its pipes.
pub struct Server {
    pub pid: u32,
    pub stdin: OwnedFd,
    pub stdout: OwnedFd,
    pub stderr: OwnedFd,
}

/// Says why this process could not give the service its `user` or its `sandbox`.
pub fn check_containment(spec: &ServiceSpec, private: &Private) -> Result<(), String> {
    spec.user.as_deref().map(User::find).transpose()?;
    if let (Some(sandbox), Ok(executable)) = (&spec.sandbox, spec.executable()) {
        Confinement::prepare(sandbox, &executable, private)?;
    }
    Ok(())
}

pub fn launch(fresh: &Fresh, plan: &Plan) -> Result<Server, String> {
    let user = plan.user.as_deref().map(User::find).transpose()?;
    let prepare = |sandbox| Confinement::prepare(sandbox, plan.executable.as_ref(), &plan.private);
    let confinement = plan.sandbox.as_ref().map(prepare).transpose()?;
    spawn(fresh, plan, user, confinement).map_err(|error| {
        let program = text::plain(plan.command.first().map_or("", String::as_str), 200);
        let hint = match error.kind() {
            ErrorKind::NotFound => "; check its `cwd`, and the interpreter on its first line",
            ErrorKind::PermissionDenied if plan.sandbox.is_some() => {
                "; `sandbox.read` must cover its interpreter"
            }
            ErrorKind::PermissionDenied if plan.user.is_some() => "; its `user` may not run it",
            _ => "",
        };
        format!("`{program}` cannot be started: {error}{hint}")
    })
}

fn spawn(
    fresh: &Fresh,
    plan: &Plan,
    user: Option<User>,
    mut confinement: Option<Confinement>,
) -> io::Result<Server> {
    let [stdin, stdout, stderr] = plan.pipe_sizes.map(|size| new_pipe(size, user.is_some()));
    let ((its_stdin, stdin), (stdout, its_stdout), (stderr, its_stderr)) =
        (stdin?, stdout?, stderr?);
    fs::fcntl_setfl(&stderr, OFlags::NONBLOCK)?;

    let mut command = Command::new(&plan.executable);
    if let Some((name, arguments)) = plan.command.split_first() {
        command.arg0(name).args(arguments);
    }
    command.env_clear().envs(plan.inherited.iter().cloned());
    if let Some(user) = &user {
        user.set_variables(&mut command);
    }
    command.envs(plan.env.iter().cloned());
    if let Some(cwd) = &plan.cwd {
        command.current_dir(cwd);
    }
    // In a group of its own, so that a script's `kill 0` misses the supervisor.
    command.process_group(0).stdin(its_stdin).stdout(its_stdout).stderr(its_stderr);

    let (mark, current) = (plan.mark, plan.descriptor_limit);
    fresh.before_exec(&mut command, move || {
        mark::apply(mark);
        let maximum = process::getrlimit(Resource::Nofile).maximum;
        // This fails only if the hard limit has since been lowered below it.
        let _ = process::setrlimit(Resource::Nofile, Rlimit { current, maximum });
        // What the node was granted so that it can switch users is not for its servers.
        // Clearing the inheritable set clears the ambient one too.
        let held = thread::capabilities(None)?;
        if !held.inheritable.is_empty() {
            let inheritable = CapabilitySet::empty();
            thread::set_capabilities(None, CapabilitySets { inheritable, ..held })?;
        }
        if let Some(user) = &user {
            user.assume()?;
        }
        if user.is_some() || confinement.is_some() {
            renounce_privileges()?;
        }
        confinement.take().map_or(Ok(()), Confinement::enter)
    });
    Ok(Server { pid: command.spawn()?.id(), stdin, stdout, stderr })
}

/// The end to read and the end to write.
fn new_pipe(size: usize, for_another_user: bool) -> io::Result<(OwnedFd, OwnedFd)> {
    let (read, write) = pipe::pipe_with(PipeFlags::CLOEXEC)?;
    // Past the user's allowance the kernel refuses, and the pipe works at the size it has.
    let _ = pipe::fcntl_setpipe_size(&read, size);
    if for_another_user {
        // Scripts reopen it as /dev/stderr. It has no path, so this opens it to nobody else.
        fs::fchmod(&read, 0o666.into())?;
    }
    Ok((read, write))
}

/// For good: neither root's uid nor a setuid program brings any back.
fn renounce_privileges() -> io::Result<()> {
    let none = CapabilitySet::empty();
    thread::set_no_new_privs(true)?;
    let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
    Ok(thread::set_capabilities(None, sets)?)
}
