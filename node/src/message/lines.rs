//! Splits a byte stream into lines of bounded length.

use std::io;

use bytes::{Bytes, BytesMut};
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    task::coop::consume_budget,
};

#[derive(Debug, thiserror::Error)]
pub enum LineError {
    #[error("a line is longer than the limit of {0} bytes")]
    TooLong(usize),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub struct Lines<R> {
    reader: R,
    buffer: BytesMut,
    /// How much of `buffer` is known to hold no line feed.
    searched: usize,
    limit: usize,
}

/// What an idle stream keeps allocated.
const SMALL: usize = 8 * 1024;

impl<R: AsyncRead + Unpin> Lines<R> {
    pub fn new(reader: R, limit: usize) -> Self {
        Self { reader, buffer: BytesMut::new(), searched: 0, limit }
    }

    /// The next line, without its line feed. The last line needs none. Cancel-safe.
    pub async fn next(&mut self) -> Result<Option<Bytes>, LineError> {
        // One read can hold thousands of lines, and a flood must not keep the thread.
        consume_budget().await;
        loop {
            let found = memchr::memchr(b'\n', &self.buffer[self.searched..]);
            self.searched = found.map_or(self.buffer.len(), |at| self.searched + at);
            if self.searched > self.limit {
                return Err(LineError::TooLong(self.limit));
            }
            if found.is_some() {
                return Ok(Some(self.take(1)));
            }
            if self.buffer.capacity() - self.buffer.len() < SMALL / 8 {
                // Quadrupling keeps the copies of a long line to a third of its length.
                let room = self.limit + SMALL - self.buffer.len();
                self.buffer.reserve((self.buffer.len() * 3).clamp(SMALL, room));
            }
            if self.reader.read_buf(&mut self.buffer).await? == 0 {
                return Ok((!self.buffer.is_empty()).then(|| self.take(0)));
            }
        }
    }

    /// Goes on from the same place with another source, made from the old one.
    pub fn finish_with<S>(self, replace: impl FnOnce(R) -> S) -> Lines<S> {
        let Self { reader, buffer, searched, limit } = self;
        Lines { reader: replace(reader), buffer, searched, limit }
    }

    fn take(&mut self, terminator: usize) -> Bytes {
        let length = std::mem::take(&mut self.searched);
        let mut line = self.buffer.split_to(length + terminator);
        line.truncate(length);
        if length > SMALL && self.buffer.len() < length {
            // The rest moves out, so that the large allocation is freed with the line.
            self.buffer = BytesMut::from(&self.buffer[..]);
        }
        line.freeze()
    }
}
