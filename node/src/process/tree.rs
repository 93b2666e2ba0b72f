//! One process tree as the node sees it: the handle, and the task that listens to its supervisor.

use std::{
    env, fmt, io,
    os::{
        fd::OwnedFd,
        unix::{net, process::CommandExt},
    },
    process::{Command, Stdio},
    sync::{Arc, OnceLock},
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;
use rustix::process::Signal;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Interest},
    net::{UnixStream, unix::pipe},
    sync::{SetOnce, oneshot},
    time::{sleep, timeout},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    Exit, GRACE, Processes, TreeView, Usage,
    link::{self, Event},
    logs::{self, Log, Recent},
    mark,
    mask::Mask,
    plan,
    procfs::{Family, Process},
};
use crate::{
    config::{ServiceSpec, Size},
    name::Name,
    session::{End, EndReason, SessionId},
    store::blocking,
};

/// How long a supervisor may take to start its server, which it does not wait for.
const START_DEADLINE: Duration = Duration::from_secs(60);
/// How long a supervisor may take to end its tree, before the node does it.
const STOP_DEADLINE: Duration = GRACE.saturating_mul(5);
const NOTES_A_SECOND: usize = 50;

/// A server and all of its descendants. Dropping it ends them.
pub struct Tree {
    shared: Arc<Shared>,
    _stop: DropGuard,
}

pub struct Pipes {
    pub stdin: pipe::Sender,
    pub stdout: pipe::Receiver,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct StartError(String);

impl StartError {
    pub(super) fn new(cause: impl fmt::Display) -> Self {
        Self(cause.to_string())
    }
}

impl From<io::Error> for StartError {
    fn from(error: io::Error) -> Self {
        Self(format!("the server's supervisor did not start: {error}"))
    }
}

impl Tree {
    /// A session took this spare.
    pub fn adopt(&self, session: SessionId) {
        let _ = self.shared.session.set(session);
        let (service, pid) = (&self.shared.service, self.shared.pid());
        tracing::info!(%service, session = session.0, pid, "spare taken");
    }

    /// Waits until the server's own process exits or the tree passes its memory limit. Helpers may
    /// live on until [`Self::stop`].
    pub async fn exited(&self) -> End {
        self.shared.end.wait().await.clone()
    }

    /// The pid of the server's own process.
    pub fn pid(&self) -> u32 {
        self.shared.pid()
    }

    pub fn stderr_tail(&self) -> Option<Arc<str>> {
        self.shared.stderr_tail()
    }

    /// Logs a line of stdout that was not a message. Pass it whole: a cut could split a secret.
    pub fn note(&self, line: impl AsRef<[u8]>) {
        let shared = &self.shared;
        let (since, count) = &mut *shared.notes.lock();
        if since.elapsed() >= Duration::from_secs(1) {
            shared.log_dropped_notes(*count);
            (*since, *count) = (Instant::now(), 0);
        }
        *count += 1;
        if *count <= NOTES_A_SECOND {
            shared.log(vec![format!("[skipped on stdout] {}", shared.mask.show(line.as_ref()))]);
        }
    }

    /// Ends the tree, and returns when all of it is reaped. Close its stdin first.
    pub async fn stop(self, reason: EndReason) {
        let _ = self.shared.reason.set(reason);
        self.shared.stop.cancel();
        self.shared.done.cancelled().await;
    }
}

/// What the handle, the task and listings all see.
pub(super) struct Shared {
    pub serial: u32,
    /// How many trees there were when it was asked for, itself included.
    pub rank: usize,
    pub service: Name,
    session: OnceLock<SessionId>,
    born: Instant,
    pub supervisor: OnceLock<u32>,
    pub server: OnceLock<u32>,
    pub mask: Mask,
    log: Arc<Log>,
    tail: Mutex<Recent<String, 50, { 8 << 10 }>>,
    /// When the current second began, and the notes in it.
    notes: Mutex<(Instant, usize)>,
    end: SetOnce<End>,
    reason: OnceLock<EndReason>,
    stop: CancellationToken,
    done: CancellationToken,
}

impl Shared {
    pub fn new(
        serial: u32,
        rank: usize,
        service: Name,
        spec: &ServiceSpec,
        session: Option<SessionId>,
        log: Arc<Log>,
    ) -> Self {
        Self {
            serial,
            rank,
            service,
            session: session.map_or_else(OnceLock::new, OnceLock::from),
            born: Instant::now(),
            supervisor: OnceLock::new(),
            server: OnceLock::new(),
            mask: plan::mask(spec),
            log,
            tail: Mutex::default(),
            notes: Mutex::new((Instant::now(), 0)),
            end: SetOnce::new(),
            reason: OnceLock::new(),
            stop: CancellationToken::new(),
            done: CancellationToken::new(),
        }
    }

    pub fn view(&self, family: &Family) -> Option<TreeView> {
        Some(TreeView {
            service: self.service.clone(),
            session: self.session(),
            ending: self.stop.is_cancelled() || self.end.initialized(),
            pid: *self.server.get()?,
            age: self.born.elapsed(),
            usage: Usage::of(&family.descendants(*self.supervisor.get()?)),
        })
    }

    pub fn session(&self) -> Option<SessionId> {
        self.session.get().copied()
    }

    fn pid(&self) -> u32 {
        self.server.get().copied().unwrap_or(0)
    }

    fn log(&self, lines: Vec<String>) {
        self.log.append(self.session(), self.pid(), lines);
    }

    fn log_dropped_notes(&self, notes: usize) {
        if notes > NOTES_A_SECOND {
            self.log(vec![logs::gap(notes - NOTES_A_SECOND)]);
        }
    }

    fn stderr_tail(&self) -> Option<Arc<str>> {
        let tail = self.tail.lock();
        let lines: Vec<_> = tail.iter().map(String::as_str).collect();
        (!lines.is_empty()).then(|| lines.join("\n").into())
    }

    fn kill_supervisor(&self) {
        if let Some(supervisor) = self.supervisor.get().and_then(|&pid| Process::find(pid))
            && supervisor.parent == std::process::id()
        {
            supervisor.signal(Signal::KILL);
        }
    }

    /// Ends what has lost its supervisor, and returns how many processes that was.
    async fn end_orphans(&self, processes: &Arc<Processes>) -> usize {
        let (node, serial) = (processes.clone(), self.serial);
        blocking(move || mark::end_all(|| node.scans.tree(node.marks, serial))).await
    }

    /// A supervisor's socket closes a moment before its process is gone, and a slot covers both.
    async fn forget(&self, processes: &Processes) {
        if let Some(&supervisor) = self.supervisor.get() {
            let _stuck_in_the_kernel = timeout(GRACE, processes.until_reaped(supervisor)).await;
        }
        processes.state.lock().trees.remove(&self.serial);
    }

    /// The first cause stands.
    fn ended(&self, reason: EndReason, message: String) {
        let _ = self.end.set(End { stderr: self.stderr_tail(), ..reason.because(message) });
    }

    /// A tree that was dropped ended for its own reason, if it had one.
    fn reason(&self) -> EndReason {
        *self.reason.get_or_init(|| self.end.get().map_or(EndReason::Closed, |end| end.reason))
    }
}

/// The whole life of a tree. It is a task of its own so that no caller can abandon it halfway.
pub(super) async fn run(
    processes: Arc<Processes>,
    tree: Arc<Shared>,
    spec: Box<ServiceSpec>,
    started: oneshot::Sender<Result<(Tree, Pipes), StartError>>,
) {
    let _done = tree.done.clone().drop_guard();
    let starting = Box::pin(timeout(START_DEADLINE, start(&processes, &tree, spec)));
    let outcome = match starting.await {
        Ok(outcome) => outcome,
        Err(elapsed) => {
            // It may be stuck on a dead mount, and would start its server when that came back.
            tree.kill_supervisor();
            tree.end_orphans(&processes).await;
            Err(io::Error::from(elapsed).into())
        }
    };
    let (supervisor, pipes) = match outcome {
        Ok(started) => started,
        Err(error) => {
            tree.forget(&processes).await;
            let _ = started.send(Err(error));
            return;
        }
    };
    let (service, pid) = (&tree.service, tree.pid());
    tracing::info!(%service, session = tree.session().map(|id| id.0), pid, "process spawned");
    processes.telemetry.spawned(service);
    let handle = Tree { shared: tree.clone(), _stop: tree.stop.clone().drop_guard() };
    // If the caller has left, this drops the handle.
    let _ = started.send(Ok((handle, pipes)));

    let status = supervisor.follow(&processes, &tree).await;
    tree.forget(&processes).await;
    // The reason is the owner's to give.
    tree.stop.cancelled().await;
    tree.log_dropped_notes(tree.notes.lock().1);
    let (service, session, reason) = (service.clone(), tree.session(), tree.reason());
    processes.record(Exit { at: SystemTime::now(), service, session, pid, reason, status });
}

async fn start(
    processes: &Arc<Processes>,
    tree: &Arc<Shared>,
    spec: Box<ServiceSpec>,
) -> Result<(Supervisor, Pipes), StartError> {
    let (node, shared) = (processes.clone(), tree.clone());
    let turn = processes.spawns.acquire().await;
    let (plan, socket) = blocking(move || {
        let plan = plan::plan(&node, &shared, &spec)?;
        Ok::<_, StartError>((link::line(&plan)?, spawn_supervisor(&shared)?))
    })
    .await?;
    drop(turn);
    let mut socket = UnixStream::from_std(socket)?;
    socket.write_all(&plan).await?;
    let pipes = socket.async_io(Interest::READABLE, || link::receive_pipes(&socket)).await?;
    let mut supervisor =
        Supervisor { socket: BufReader::with_capacity(1024, socket), line: vec![] };
    let cause = match (supervisor.next().await, pipes.map(register)) {
        (Some(Event::Started { pid }), Some(Ok(pipes))) => {
            let _ = tree.server.set(pid);
            return Ok((supervisor, pipes));
        }
        (Some(Event::Failed { cause }), _) => return Err(StartError(cause)),
        (Some(_), _) => "the node has no file descriptor left for the server's pipes",
        (None, _) => "the server's supervisor was killed",
    };
    let _ = tree.reason.set(EndReason::Failed);
    tree.stop.cancel();
    supervisor.follow(processes, tree).await;
    Err(StartError::new(cause))
}

/// Without a `pre_exec` hook this is `posix_spawn`, whose cost does not grow with the node's memory.
fn spawn_supervisor(tree: &Shared) -> io::Result<net::UnixStream> {
    let (ours, theirs) = net::UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    // This very binary, even after an upgrade has replaced the file.
    let supervisor = Command::new("/proc/self/exe")
        .arg0(link::SUPERVISOR)
        .arg(tree.service.as_str())
        .env_clear()
        .envs(env::var_os("LD_LIBRARY_PATH").map(|path| ("LD_LIBRARY_PATH", path)))
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()?;
    let _ = tree.supervisor.set(supervisor.id());
    Ok(ours)
}

fn register([stdin, stdout]: [OwnedFd; 2]) -> io::Result<Pipes> {
    Ok(Pipes {
        stdin: pipe::Sender::from_owned_fd(stdin)?,
        stdout: pipe::Receiver::from_owned_fd(stdout)?,
    })
}

struct Supervisor {
    socket: BufReader<UnixStream>,
    line: Vec<u8>,
}

impl Supervisor {
    /// `None` once the supervisor is gone. Cancel-safe.
    async fn next(&mut self) -> Option<Event> {
        self.socket.read_until(b'\n', &mut self.line).await.ok()?;
        serde_json::from_slice(&std::mem::take(&mut self.line)).ok()
    }

    /// Returns the server's exit status, once no process of the tree is left.
    async fn follow(mut self, processes: &Arc<Processes>, tree: &Shared) -> String {
        let (mut status, mut stopping, mut ended) = (None, false, false);
        let mut overdue = std::pin::pin!(async {
            tree.stop.cancelled().await;
            sleep(STOP_DEADLINE).await;
        });
        loop {
            let event = tokio::select! {
                biased;
                () = tree.stop.cancelled(), if !stopping => {
                    stopping = true;
                    // A supervisor that cannot be told has gone, and the next read says so.
                    let _ = self.order_stop(tree.reason()).await;
                    continue;
                }
                event = self.next() => event,
                () = &mut overdue => {
                    tree.kill_supervisor();
                    None
                }
            };
            match event {
                Some(Event::Stderr(lines)) => {
                    let mut tail = tree.tail.lock();
                    lines.iter().for_each(|line| tail.push(line.clone()));
                    tree.log(lines);
                }
                Some(Event::OverMemory { used, limit }) => {
                    let (used, limit) = (Size(used), Size(limit));
                    let why = format!("the server used {used}, over its `max_memory` of {limit}");
                    tree.ended(EndReason::Limit, why);
                }
                Some(Event::Exited { status: how }) => {
                    tree.ended(EndReason::Exited, format!("the server exited with {how}"));
                    status = Some(how);
                }
                Some(Event::Ended) => ended = true,
                Some(Event::Started { .. } | Event::Failed { .. }) | None => break,
            }
        }
        if !ended {
            tree.ended(EndReason::Failed, "the server's supervisor was killed".into());
            let left = tree.end_orphans(processes).await;
            let (service, pid) = (&tree.service, tree.pid());
            tracing::warn!(%service, pid, processes = left, "ended a tree that lost its supervisor");
        }
        status.unwrap_or_else(|| "unknown".into())
    }

    async fn order_stop(&mut self, reason: EndReason) -> io::Result<()> {
        if matches!(reason, EndReason::Revoked | EndReason::Limit) {
            self.socket.write_all(link::HURRY).await?;
        }
        self.socket.shutdown().await
    }
}
