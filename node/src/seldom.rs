//! Keeps futures that wait for rare events off the path of each message.

use futures::{StreamExt, stream::FuturesUnordered};

/// Polls `future` only when it was woken itself. `select!` alone polls every branch whenever any
/// wakes, which for a session's deadlines and stop signals means locks and timers on each message.
pub async fn seldom<F: Future>(future: F) -> F::Output {
    FuturesUnordered::from_iter([future]).select_next_some().await
}
