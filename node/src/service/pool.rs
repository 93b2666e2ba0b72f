//! A command service's pool: it starts processes within the limits, and keeps spares warm.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until},
};

use super::{
    Role,
    command::{Claim, Command},
    slots::{Slot, Slots},
};
use crate::session::{self, EndReason, Refusal, RefusalKind, Session, SessionId};

/// Opens this close together are a burst, and each earns one more spare.
const BURST: Duration = Duration::from_secs(1);
/// How long the spares that a burst earned are kept.
const BURST_MEMORY: Duration = Duration::from_secs(60);
const GROWTH: Duration = Duration::from_secs(1);
const BUDGET_RETRY: Duration = Duration::from_secs(2);
/// After this many spares in a row have died waiting, the service gets no more, but for one
/// more try after each new session.
const MAX_DEATHS: u32 = 3;

/// The node-wide limit on process trees.
pub struct Budget {
    slots: Arc<Slots>,
    pools: Mutex<Vec<Weak<Pool>>>,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { slots: Slots::new(limit), pools: Mutex::default() })
    }

    /// A session goes before any service's spare.
    async fn take(&self) -> Result<Slot, Refusal> {
        if let Some(slot) = self.slots.try_take() {
            return Ok(slot);
        }
        let pools: Vec<_> = self.pools.lock().iter().filter_map(Weak::upgrade).collect();
        if let Some(spare) = pools.iter().find_map(|pool| pool.state.lock().pop_spare()) {
            spare.retire();
        }
        self.slots.take().await.ok_or_else(|| {
            let limit = self.slots.limit();
            RefusalKind::Full.because(format!(
                "the node is full: all {limit} of its processes are in use (max_processes)"
            ))
        })
    }
}

pub struct Pool {
    command: Arc<Command>,
    slots: Arc<Slots>,
    budget: Arc<Budget>,
    state: Mutex<State>,
    changed: Notify,
}

struct State {
    spares: VecDeque<Started>,
    /// Whether spares are wanted at all: the service is healthy and current.
    warm: bool,
    deaths: u32,
    last_demand: Option<Instant>,
    warm_since: Instant,
    /// The spares that bursts have earned, and how many of those are kept so far.
    earned: usize,
    extra: usize,
    next_growth: Instant,
    last_burst: Instant,
}

/// A process that nobody has used. A spare is one of these, waiting.
struct Started {
    session: Session,
    claim: Weak<Claim>,
}

impl Started {
    fn is_alive(&self) -> bool {
        self.session.control.reason().is_none()
    }

    fn mark_brief(&self) {
        self.claim.upgrade().inspect(|claim| claim.mark_brief());
    }

    fn retire(self) {
        self.mark_brief();
        self.session.control.end(EndReason::Idle.because("the spare was not needed"));
    }
}

impl State {
    fn bury_dead(&mut self) {
        let before = self.spares.len();
        self.spares.retain(Started::is_alive);
        self.deaths += (before - self.spares.len()) as u32;
    }

    fn pop_spare(&mut self) -> Option<Started> {
        self.bury_dead();
        loop {
            let spare = self.spares.pop_front()?;
            if !spare.claim.upgrade().is_some_and(|claim| claim.has_exited()) {
                return Some(spare);
            }
            spare.mark_brief();
            spare.session.control.end(EndReason::Exited.because("the spare died waiting"));
            self.deaths += 1;
        }
    }

    fn note_demand(&mut self) {
        self.deaths = self.deaths.min(MAX_DEATHS - 1);
        let now = Instant::now();
        if self.last_demand.replace(now).is_some_and(|last| now < last + BURST) {
            if self.earned == 0 {
                self.next_growth = now + GROWTH;
            }
            (self.earned, self.last_burst) = (self.earned + 1, now);
        }
    }
}

impl Pool {
    pub fn new(command: Command, slots: Arc<Slots>, budget: Arc<Budget>) -> Arc<Self> {
        let now = Instant::now();
        let state = Mutex::new(State {
            spares: VecDeque::new(),
            warm: false,
            deaths: 0,
            last_demand: None,
            warm_since: now,
            earned: 0,
            extra: 0,
            next_growth: now,
            last_burst: now,
        });
        let (command, changed) = (Arc::new(command), Notify::new());
        let pool = Arc::new(Self { command, slots, budget, state, changed });
        let mut pools = pool.budget.pools.lock();
        pools.retain(|pool| pool.strong_count() > 0);
        pools.push(Arc::downgrade(&pool));
        drop(pools);
        pool
    }

    pub fn spares(&self) -> usize {
        self.state.lock().spares.iter().filter(|spare| spare.is_alive()).count()
    }

    /// A process for a new session: a spare if there is one. `None` if every slot is in use.
    pub async fn open(&self, id: SessionId, role: Role) -> Result<Option<Session>, Refusal> {
        let spare = {
            let mut state = self.state.lock();
            if role != Role::Probe {
                state.note_demand();
            }
            state.pop_spare().inspect(|_| state.deaths = 0)
        };
        let started = match spare {
            Some(spare) => spare,
            None => match self.slots.take().await {
                Some(service) => self.start(Claim::new(service, self.budget.take().await?)),
                // A new spare may have taken the last slot just now.
                None => match self.state.lock().pop_spare() {
                    Some(spare) => spare,
                    None => return Ok(None),
                },
            },
        };
        self.changed.notify_one();
        if role == Role::Probe {
            started.mark_brief();
        }
        // If the process is gone already, the session says why.
        started.claim.upgrade().inspect(|claim| claim.adopt(id));
        Ok(Some(started.session))
    }

    fn start(&self, claim: Claim) -> Started {
        let (session, backend) = session::pipe();
        let claim = Arc::new(claim);
        let started = Started { session, claim: Arc::downgrade(&claim) };
        tokio::spawn(self.command.clone().serve(backend, claim));
        started
    }

    pub fn set_warm(&self, warm: bool) {
        let mut state = self.state.lock();
        if warm && !state.warm {
            (state.deaths, state.warm_since) = (0, Instant::now());
        }
        state.warm = warm;
        self.adjust(&mut state);
        self.changed.notify_one();
    }

    /// Keeps the spares at their number, until it is dropped.
    pub async fn keep_warm(&self) {
        let mut freed = self.slots.freed();
        loop {
            let review = self.adjust(&mut self.state.lock());
            tokio::select! {
                () = self.changed.notified() => {}
                _ = freed.changed() => {}
                () = sleep_until(review.unwrap_or_else(Instant::now)), if review.is_some() => {}
            }
        }
    }

    /// Starts or retires spares. Returns when their number would next change by itself.
    fn adjust(&self, state: &mut State) -> Option<Instant> {
        let (spec, now) = (&self.command.spec, Instant::now());
        let demand = state.last_demand.map_or(state.warm_since, |at| at.max(state.warm_since));
        let (cools, forgets) = (demand + spec.idle_timeout.get(), state.last_burst + BURST_MEMORY);
        if now >= forgets {
            (state.earned, state.extra) = (0, 0);
        }
        // One at a time, or they would compete with the burst's own servers as those start.
        let growing = state.extra < state.earned.min(spec.max_warm);
        if growing && now >= state.next_growth {
            (state.extra, state.next_growth) = (state.extra + 1, now + GROWTH);
        }
        state.bury_dead();
        let wanted = match spec.warm {
            _ if !state.warm => 0,
            Some(always) => always,
            None if now >= cools => 0,
            None => (1 + state.extra).min(spec.max_warm),
        };
        state.spares.drain(wanted.min(state.spares.len())..).for_each(Started::retire);
        while state.spares.len() < wanted
            && state.deaths < MAX_DEATHS
            // The node's slot comes first: giving back one of the service's would wake this again.
            && let Some(node) = self.budget.slots.try_take()
            && let Some(service) = self.slots.try_take()
        {
            state.spares.push_back(self.start(Claim::new(service, node)));
        }
        // Nothing announces room in the node's budget.
        let starved = state.spares.len() < wanted && self.budget.slots.is_full();
        let retry = starved.then(|| now + BUDGET_RETRY);
        let grows = growing.then_some(state.next_growth);
        [cools, forgets].into_iter().chain(retry).chain(grows).filter(|&at| at > now).min()
    }
}
