//! When a service is probed: at its start, with back-off after a failure, and rarely otherwise.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures::StreamExt;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::{
    Health, Offer, Role, conduct,
    offering::Offering,
    probe::{self, ProbeError},
};
use crate::{
    access::Caller,
    name::Target,
    session::{End, Era, SessionId},
    text,
};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(60);
/// Keeps the tool list and the health of an unused service from going stale for good.
const ROUTINE: Duration = Duration::from_secs(3600);
/// The least time between probes that failing sessions can cause.
const REST: Duration = Duration::from_secs(3);
const STDERR_LINES: usize = 20;
const STDERR_WIDTH: usize = 500;

impl Offering {
    /// Probes for as long as it is polled.
    pub async fn monitor(&self) {
        let (mut retry, mut relist) = (FIRST_RETRY, FIRST_RETRY);
        let mut healthy = self.started.initialized();
        loop {
            if !healthy {
                healthy = self.probe().await;
            }
            let _ = self.started.set(());
            if healthy {
                sleep(REST).await;
                // A server that is still starting, or waits for a login, may list its tools later.
                let (pause, next) = match self.view().offer.unlisted {
                    true => (relist, (relist * 4).min(ROUTINE)),
                    false => (ROUTINE, FIRST_RETRY),
                };
                relist = next;
                let _routine = timeout(pause, self.suspect.notified()).await;
                (healthy, retry) = (false, FIRST_RETRY);
            } else {
                sleep(retry).await;
                retry = (retry * 2).min(LAST_RETRY);
            }
        }
    }

    /// Probes once, and records what that showed. Returns whether it succeeded.
    pub async fn probe(&self) -> bool {
        let service = &self.name;
        let finding = match self.examine().await {
            Ok(offer) => Ok(offer),
            Err(ProbeError::Failed(end)) => Err(end),
            Err(ProbeError::Busy) => return false,
        };
        match (&finding, self.health()) {
            (Ok(_), Health::Healthy) => {}
            (Ok(offer), _) => info!(%service, tools = offer.tools.len(), "service is healthy"),
            (Err(end), _) => warn!(%service, reason = ?end.detailed(), "probe failed"),
        }
        let healthy = finding.is_ok();
        self.record(finding);
        healthy
    }

    pub async fn examine(&self) -> Result<Offer, ProbeError> {
        let _alone = match self.health() {
            Health::Healthy => None,
            _ => self.shared.first_starts.wait_turn(&self.spec).await,
        };
        let first = &OnceLock::new();
        let open = |era: Era| async move {
            let sessions = &self.shared.sessions;
            let permit =
                sessions.access().authorize(Caller::Node, Target::local(self.name.clone()));
            let entry = sessions.enter(permit?, Role::Probe, None)?;
            first.get_or_init(|| entry.id());
            let backend = self.connect(&entry).await?;
            Ok(conduct(entry, backend, self.terms(Role::Probe, era)))
        };
        match probe::examine(open, self.spec.start_timeout.get()).await {
            // The probe gave up on a server that still ran, and may have said what it waits for.
            Err(ProbeError::Failed(end)) if end.stderr.is_none() => {
                Err(ProbeError::Failed(End { stderr: self.stderr_of(first.get()).await, ..end }))
            }
            finding => finding,
        }
    }

    async fn stderr_of(&self, session: Option<&SessionId>) -> Option<Arc<str>> {
        let mut lines: Vec<_> = self.shared.processes.logs(&self.name, false).collect().await;
        lines.retain(|line| session.is_some() && line.session.as_ref() == session);
        let tail = lines.iter().skip(lines.len().saturating_sub(STDERR_LINES));
        let tail: Vec<_> = tail.map(|line| text::plain(&line.text, STDERR_WIDTH)).collect();
        (!tail.is_empty()).then(|| tail.join("\n").into())
    }
}
