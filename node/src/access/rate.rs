//! A partner's rates, shared by all of its sessions.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::session::{Refusal, RefusalKind};

#[derive(Default)]
pub struct Rates {
    pub requests: Bucket,
    pub starts: Bucket,
}

/// Allows a burst of one second's worth. It holds the time at which it would be full again.
#[derive(Default)]
pub struct Bucket(Mutex<Option<Instant>>);

impl Bucket {
    pub fn take(&self, per_second: u32, what: &str) -> Result<(), Refusal> {
        const BURST: Duration = Duration::from_secs(1);
        let Some(cost) = BURST.checked_div(per_second) else { return Ok(()) };
        let (mut full_at, now) = (self.0.lock(), Instant::now());
        let next = full_at.map_or(now, |at| at.max(now)) + cost;
        if next > now + BURST {
            return Err(RefusalKind::OverRate
                .because(format!("over the limit of {per_second} {what} a second: slow down")));
        }
        *full_at = Some(next);
        Ok(())
    }
}
