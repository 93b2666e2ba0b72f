//! Bounds the memory of large messages that wait outside any session's queue.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{access::Caller, config::Size};

/// Smaller messages are not counted: the number of connections bounds them.
pub const SMALL: usize = 64 << 10;
/// How many messages of the largest size an allowance holds.
const LARGEST_AT_ONCE: usize = 4;

/// Counts in KiB.
#[derive(Clone)]
pub struct Allowance(Arc<Semaphore>);

/// Part of an allowance, until it is dropped.
pub struct Share(OwnedSemaphorePermit);

impl Allowance {
    pub fn new(largest: Size) -> Self {
        // A low limit on size is no reason to run few requests at once.
        let largest = largest.bytes().max(16 << 20).div_ceil(1024);
        Self(Arc::new(Semaphore::new(LARGEST_AT_ONCE * largest)))
    }

    /// Waits for room for one message.
    pub async fn take(&self, bytes: usize) -> Option<Share> {
        self.0.clone().acquire_many_owned(bytes.div_ceil(1024) as u32).await.ok().map(Share)
    }
}

impl Share {
    pub fn shrink_to(&mut self, bytes: usize) {
        drop(self.0.split(self.0.num_permits().saturating_sub(bytes.div_ceil(1024))));
    }
}

/// One for each caller, so that no caller waits for another.
pub struct Allowances {
    pub largest: Size,
    in_use: Mutex<HashMap<Caller, Weak<Semaphore>>>,
}

impl Allowances {
    pub fn new(largest: Size) -> Self {
        Self { largest, in_use: Mutex::default() }
    }

    pub fn of(&self, caller: &Caller) -> Allowance {
        let mut in_use = self.in_use.lock();
        in_use.retain(|_, allowance| allowance.strong_count() > 0);
        let known = in_use.get(caller).and_then(Weak::upgrade).map(Allowance);
        let allowance = known.unwrap_or_else(|| Allowance::new(self.largest));
        in_use.insert(caller.clone(), Arc::downgrade(&allowance.0));
        allowance
    }
}
