//! The bridge's feed: every listener gets the notifications, and a slow one loses some and is told.

use std::{sync::Arc, task::Poll};

use futures::{Stream, stream};
use parking_lot::Mutex;

use crate::{ingress::events::Event, message::Message, session::queue};

#[derive(Default)]
pub struct Feed(Mutex<Vec<Listener>>);

struct Listener {
    queue: queue::Sender,
    /// Lost since the listener was last told. Locked around each use of the queue, so that a
    /// listener never goes to sleep with a loss to report.
    lost: Arc<Mutex<u64>>,
}

impl Listener {
    fn offer(&self, message: &Message) -> bool {
        let mut lost = self.lost.lock();
        // Nothing is queued after a loss until it is reported, so the report stands at the gap.
        let taken = *lost == 0 && self.queue.try_send(message.clone()).is_ok();
        *lost += u64::from(!taken);
        taken
    }
}

impl Feed {
    /// Never waits. Returns how many listeners lost the message.
    pub fn publish(&self, message: &Message) -> u64 {
        let mut listeners = self.0.lock();
        listeners.retain(|listener| !listener.queue.is_closed());
        listeners.iter().filter(|listener| !listener.offer(message)).count() as u64
    }

    /// The stream ends when the feed is dropped.
    pub fn listen(&self) -> impl Stream<Item = Event> + use<> {
        let ((queue, mut queued), lost) = (queue::bounded(), Arc::new(Mutex::new(0)));
        let mut listeners = self.0.lock();
        listeners.retain(|listener| !listener.queue.is_closed());
        listeners.push(Listener { queue, lost: lost.clone() });
        stream::poll_fn(move |cx| {
            let mut lost = lost.lock();
            if let Some(message) = queued.try_recv() {
                return Poll::Ready(Some(message.into()));
            }
            match std::mem::take(&mut *lost) {
                0 => queued.poll_recv(cx).map(|message| message.map(Event::from)),
                lost => {
                    let data = format!(r#"{{"dropped":{lost}}}"#).into();
                    Poll::Ready(Some(Event { name: "lagged", data }))
                }
            }
        })
    }
}
