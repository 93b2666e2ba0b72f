//! stdin and stdout for `connect`, on the runtime's own thread wherever that is safe.
//!
//! tokio's stdio passes each read and write to another thread, which doubles the time of a call.
//! Setting `O_NONBLOCK` instead would also set it for every process that shares the descriptor.

use std::{
    fs,
    io::{self, Read, Write},
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::fs::FileTypeExt,
    },
};

use bytes::Bytes;
use rustix::{
    fs::{Mode, OFlags},
    io::Errno,
    net::{RecvFlags, SendFlags},
};
use tokio::io::{Interest, unix::AsyncFd};

use crate::store;

const READ_SIZE: usize = 64 * 1024;

enum Stream {
    /// Opened a second time, so that it has flags of its own.
    Pipe(AsyncFd<OwnedFd>),
    /// Used with `MSG_DONTWAIT`, which needs no flag. Node.js gives its children sockets.
    Socket(AsyncFd<OwnedFd>),
    /// A terminal or a file, used from another thread.
    Blocking,
}

impl Stream {
    fn new(fd: impl AsFd, access: OFlags, interest: Interest) -> io::Result<Self> {
        let file = fs::File::from(fd.as_fd().try_clone_to_owned()?);
        let kind = file.metadata()?.file_type();
        Ok(if kind.is_fifo() {
            let path = format!("/proc/self/fd/{}", file.as_raw_fd());
            let flags = access | OFlags::NONBLOCK | OFlags::CLOEXEC;
            let pipe = rustix::fs::open(path, flags, Mode::empty())?;
            Self::Pipe(AsyncFd::with_interest(pipe, interest)?)
        } else if kind.is_socket() {
            Self::Socket(AsyncFd::with_interest(file.into(), interest)?)
        } else {
            Self::Blocking
        })
    }
}

/// Tries before it waits: a FIFO that is opened after its writer left never becomes ready.
async fn when_ready(
    fd: &AsyncFd<OwnedFd>,
    interest: Interest,
    mut attempt: impl FnMut() -> Result<usize, Errno>,
) -> io::Result<usize> {
    loop {
        match attempt() {
            Err(Errno::AGAIN) => fd.ready(interest).await?.clear_ready(),
            outcome => return Ok(outcome?),
        }
    }
}

pub struct Stdin {
    stream: Stream,
    buffer: Vec<u8>,
}

impl Stdin {
    pub fn open() -> Self {
        let stream = Stream::new(io::stdin(), OFlags::RDONLY, Interest::READABLE);
        Self { stream: stream.unwrap_or(Stream::Blocking), buffer: vec![0; READ_SIZE] }
    }

    /// Whatever has arrived; nothing at the end of the input.
    pub async fn read(&mut self) -> io::Result<Bytes> {
        let buffer = &mut self.buffer[..];
        let length = match &self.stream {
            Stream::Pipe(fd) => {
                when_ready(fd, Interest::READABLE, || rustix::io::read(fd, &mut *buffer)).await?
            }
            Stream::Socket(fd) => {
                let receive = || Ok(rustix::net::recv(fd, &mut *buffer, RecvFlags::DONTWAIT)?.0);
                when_ready(fd, Interest::READABLE, receive).await?
            }
            Stream::Blocking => {
                return store::blocking(|| {
                    let mut buffer = vec![0; READ_SIZE];
                    let length = io::stdin().read(&mut buffer)?;
                    Ok(Bytes::from(buffer).slice(..length))
                })
                .await;
            }
        };
        Ok(Bytes::copy_from_slice(&buffer[..length]))
    }
}

pub struct Stdout(Stream);

impl Stdout {
    pub fn open() -> Self {
        let stream = Stream::new(io::stdout(), OFlags::WRONLY, Interest::WRITABLE);
        Self(stream.unwrap_or(Stream::Blocking))
    }

    pub async fn write_all(&self, mut data: Bytes) -> io::Result<()> {
        while !data.is_empty() {
            let length = match &self.0 {
                Stream::Pipe(fd) => {
                    when_ready(fd, Interest::WRITABLE, || rustix::io::write(fd, &data)).await?
                }
                Stream::Socket(fd) => {
                    let send = || rustix::net::send(fd, &data, SendFlags::DONTWAIT);
                    when_ready(fd, Interest::WRITABLE, send).await?
                }
                Stream::Blocking => {
                    let write = move || io::stdout().write_all(&data).and(io::stdout().flush());
                    return store::blocking(write).await;
                }
            };
            data = data.slice(length..);
        }
        Ok(())
    }
}
