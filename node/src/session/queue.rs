//! A queue of messages that is bounded in bytes as well as in number.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use tokio::sync::{Semaphore, SemaphorePermit, mpsc};

use crate::message::Message;

/// A larger message passes, but alone.
const BYTES: usize = 256 * 1024;
const MESSAGES: usize = 256;

pub fn bounded() -> (Sender, Receiver) {
    let (messages, receiver) = mpsc::channel(MESSAGES);
    let room = Arc::new(Semaphore::new(BYTES));
    (Sender { messages, room: room.clone() }, Receiver { messages: receiver, room })
}

fn cost(message: &Message) -> u32 {
    message.len().clamp(BYTES / MESSAGES, BYTES) as u32
}

#[derive(Clone)]
pub struct Sender {
    messages: mpsc::Sender<Message>,
    room: Arc<Semaphore>,
}

/// The receiver is gone. Holds the message that was not sent.
#[derive(Debug)]
pub struct Closed(pub Message);

impl Sender {
    /// Waits for room. Senders are served in order, and a cancelled send sends nothing.
    pub async fn send(&self, message: Message) -> Result<(), Closed> {
        match self.reserve(&message).await {
            Some(room) => room.send(message),
            None => Err(Closed(message)),
        }
    }

    /// Waits for room for `message`, so that sending it cannot be interrupted. `None` if closed.
    pub async fn reserve(&self, message: &Message) -> Option<Room<'_>> {
        let permit = self.room.acquire_many(cost(message)).await.ok()?;
        Some(Room { messages: &self.messages, permit })
    }

    /// Gives the message back if the queue is full or closed.
    pub fn try_send(&self, message: Message) -> Result<(), Message> {
        let Ok(permit) = self.room.try_acquire_many(cost(&message)) else { return Err(message) };
        Room { messages: &self.messages, permit }.send(message).map_err(|Closed(message)| message)
    }

    pub fn is_closed(&self) -> bool {
        self.messages.is_closed()
    }
}

pub struct Room<'a> {
    messages: &'a mpsc::Sender<Message>,
    permit: SemaphorePermit<'a>,
}

impl Room<'_> {
    /// Takes the message that the room was reserved for.
    pub fn send(self, message: Message) -> Result<(), Closed> {
        self.permit.forget();
        // The least cost of a message means that room in bytes is also room in the channel.
        self.messages.try_send(message).map_err(|refused| Closed(refused.into_inner()))
    }
}

pub struct Receiver {
    messages: mpsc::Receiver<Message>,
    room: Arc<Semaphore>,
}

impl Receiver {
    /// `None` once every sender is gone and the queue is empty. Cancel-safe.
    pub async fn recv(&mut self) -> Option<Message> {
        std::future::poll_fn(|cx| self.poll_recv(cx)).await
    }

    pub fn poll_recv(&mut self, cx: &mut Context<'_>) -> Poll<Option<Message>> {
        self.messages.poll_recv(cx).map(|message| message.inspect(|m| self.make_room(m)))
    }

    pub fn try_recv(&mut self) -> Option<Message> {
        self.messages.try_recv().ok().inspect(|message| self.make_room(message))
    }

    /// Refuses further messages. Those already queued can still be received.
    pub fn close(&mut self) {
        self.room.close();
        self.messages.close();
    }

    fn make_room(&self, message: &Message) {
        self.room.add_permits(cost(message) as usize);
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.room.close();
    }
}
