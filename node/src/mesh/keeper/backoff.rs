//! How long to wait before the next try.

use tokio::time::{Duration, sleep};

use crate::secret;

/// Pauses that double, each cut by a random part so that two nodes fall out of step.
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
        let [jitter] = secret::random();
        let pause = self.next - self.next * jitter.into() / 512;
        self.next = self.longest.min(self.next * 2);
        sleep(pause).await;
    }
}
