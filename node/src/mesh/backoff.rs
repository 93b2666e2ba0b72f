//! How long to wait before the next try.

use tokio::time::{Duration, sleep};

use crate::secret;

/// Between half of the pause and all of it, so that nodes fall out of step.
pub fn jittered(pause: Duration) -> Duration {
    let [jitter] = secret::random();
    pause - pause * jitter.into() / 512
}

/// Pauses that double, each [`jittered`].
pub struct Backoff {
    first: Duration,
    next: Duration,
    longest: Duration,
}

impl Backoff {
    pub fn new(first: Duration, longest: Duration) -> Self {
        Self { first, next: first, longest }
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }

    pub async fn wait(&mut self) {
        let pause = jittered(self.next);
        self.next = self.longest.min(self.next * 2);
        sleep(pause).await;
    }
}
