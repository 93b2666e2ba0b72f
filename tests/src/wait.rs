//! Waiting for events.

use std::time::Duration;

use tokio::time::{sleep, timeout};

/// How long any one event may take. Only a failing test waits this long, so it is generous.
pub const DEADLINE: Duration = Duration::from_secs(60);

/// Awaits `future`, and panics with `what` at the deadline.
pub async fn within<T>(what: &str, future: impl Future<Output = T>) -> T {
    timeout(DEADLINE, future).await.unwrap_or_else(|_| panic!("timed out waiting for {what}"))
}

/// The result of one look: `bool` or `Option`.
pub trait Outcome {
    type Found;

    fn found(self) -> Option<Self::Found>;
}

impl Outcome for bool {
    type Found = ();

    fn found(self) -> Option<()> {
        self.then_some(())
    }
}

impl<T> Outcome for Option<T> {
    type Found = T;

    fn found(self) -> Self {
        self
    }
}

/// Repeats `look` until it gives `true` or `Some`: `eventually("a spare", async || ...).await`.
pub async fn eventually<O: Outcome>(what: &str, mut look: impl AsyncFnMut() -> O) -> O::Found {
    within(what, async {
        let mut pause = Duration::from_millis(5);
        loop {
            if let Some(found) = look().await.found() {
                return found;
            }
            sleep(pause).await;
            pause = (pause * 3 / 2).min(Duration::from_millis(200));
        }
    })
    .await
}
