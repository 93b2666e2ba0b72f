//! The bridge's feed: every listener gets the notifications, and a slow one loses some and is told.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    task::Poll,
};

use futures::{Stream, stream};
use parking_lot::Mutex;

use crate::{ingress::events::Event, message::Message, session::queue};

#[derive(Default)]
pub struct Feed(Mutex<Vec<Listener>>);

struct Listener {
    queue: queue::Sender,
    /// Lost since the listener was last told.
    lost: Arc<AtomicU64>,
}

impl Feed {
    /// Never waits. Returns how many listeners lost the message.
    pub fn publish(&self, message: &Message) -> u64 {
        let mut listeners = self.0.lock();
        listeners.retain(|listener| !listener.queue.is_closed());
        // Nothing is queued after a loss until it is reported, so the report stands at the gap.
        let loses = |listener: &&Listener| {
            listener.lost.load(Ordering::Relaxed) > 0
                || listener.queue.try_send(message.clone()).is_err()
        };
        let losers = listeners.iter().filter(loses);
        losers.fold(0, |count, listener| {
            listener.lost.fetch_add(1, Ordering::Relaxed);
            count + 1
        })
    }

    /// The stream ends when the feed is dropped.
    pub fn listen(&self) -> impl Stream<Item = Event> + use<> {
        let ((queue, mut queued), lost) = (queue::bounded(), Arc::new(AtomicU64::new(0)));
        let mut listeners = self.0.lock();
        listeners.retain(|listener| !listener.queue.is_closed());
        listeners.push(Listener { queue, lost: lost.clone() });
        stream::poll_fn(move |cx| {
            if let Some(message) = queued.try_recv() {
                return Poll::Ready(Some(message.into()));
            }
            match lost.swap(0, Ordering::Relaxed) {
                0 => queued.poll_recv(cx).map(|message| message.map(Event::from)),
                lost => {
                    let data = format!(r#"{{"dropped":{lost}}}"#).into();
                    Poll::Ready(Some(Event { name: "lagged", data }))
                }
            }
        })
    }
}
