//! Keeps timers, and futures that wait for rare events, off the path of each message.

use std::{pin::Pin, task::Poll, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::time::{error::Elapsed, timeout};

/// Polls `future` only when it was woken itself. `select!` alone polls every branch whenever any
/// wakes, which for a session's deadlines and stop signals means locks and timers on each message.
pub async fn seldom<F: Future>(future: F) -> F::Output {
    FuturesUnordered::from_iter([future]).select_next_some().await
}

/// A `timeout` for work that is nearly always done at once. Only work that waits gets a timer.
pub async fn within<F: Future>(
    limit: Duration,
    mut work: Pin<&mut F>,
) -> Result<F::Output, Elapsed> {
    match futures::poll!(work.as_mut()) {
        Poll::Ready(done) => Ok(done),
        Poll::Pending => Box::pin(timeout(limit, work)).await,
    }
}
