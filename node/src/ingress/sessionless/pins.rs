//! Keeps a caller's process from counting as quiet while it holds unfinished work: a request that
//! waits for the client's input, or a task.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    message::{Message, json::Raw},
    secret::sha256,
    session::Control,
};

/// How long a person may take to answer.
const INPUT_DEADLINE: Duration = Duration::from_secs(600);
/// How long a task may go without its client asking after it.
const TASK_DEADLINE: Duration = Duration::from_secs(3600);
const MAX_PINS: usize = 64;

/// A hash, since what it stands for is the client's or server's text and may be large.
type Key = [u8; 32];

pub struct Pins {
    control: Control,
    pins: Mutex<HashMap<Key, AbortOnDropHandle<()>>>,
}

/// What a request is about, for judging its reply.
pub struct Topic {
    task: Option<Key>,
}

impl Pins {
    pub fn new(control: Control) -> Self {
        Self { control, pins: Mutex::default() }
    }

    /// A request that brings the awaited input takes over from its pin.
    pub fn begin(&self, request: &Message) -> Topic {
        let mut pins = self.pins.lock();
        let Some(params) = request.params().filter(|_| !pins.is_empty()) else {
            return Topic { task: None };
        };
        if params.get("inputResponses").or_else(|| params.get("requestState")).is_some() {
            pins.remove(&input_key(params));
        }
        Topic { task: task_key(params).filter(|_| request.method() == "tasks/cancel") }
    }

    pub fn observe(&self, topic: &Topic, message: &Message) {
        let Some(body) = message.result().or_else(|| message.params()) else { return };
        match message.result_type().as_deref() {
            Some("input_required") => self.pin(input_key(body), INPUT_DEADLINE),
            Some("task") => self.follow_task(body),
            _ if self.pins.lock().is_empty() => {}
            _ => match topic.task {
                Some(cancelled) => drop(self.pins.lock().remove(&cancelled)),
                None => self.follow_task(body),
            },
        }
    }

    fn follow_task(&self, body: Raw) {
        let task = body.get("task").unwrap_or(body);
        let Some(key) = task_key(task) else { return };
        match task.get("status").and_then(Raw::as_str).as_deref() {
            Some("completed" | "failed" | "cancelled") => drop(self.pins.lock().remove(&key)),
            _ => self.pin(key, TASK_DEADLINE),
        }
    }

    fn pin(&self, key: Key, deadline: Duration) {
        let mut pins = self.pins.lock();
        pins.retain(|_, pin| !pin.is_finished());
        if pins.len() < MAX_PINS || pins.contains_key(&key) {
            let (control, hold) = (self.control.clone(), self.control.hold());
            let pin = tokio::spawn(async move {
                let _ended_or_overdue = timeout(deadline, control.ended()).await;
                drop(hold);
            });
            pins.insert(key, AbortOnDropHandle::new(pin));
        }
    }
}

fn input_key(body: Raw) -> Key {
    let state = body.get("requestState").and_then(Raw::as_str).unwrap_or_default();
    sha256(format!("input {state}").as_bytes())
}

fn task_key(body: Raw) -> Option<Key> {
    Some(sha256(format!("task {}", body.get("taskId")?.as_str()?).as_bytes()))
}
