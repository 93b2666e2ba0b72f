//! A session on the stdin and stdout of a command.

use std::{
    io::{BufRead, BufReader, Write},
    process::{self, Child, ChildStdin, ChildStdout, Command},
    time::Instant,
};

use crate::{Result, server::scalar, session::Transport};

pub struct Stdio {
    child: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
    line: Vec<u8>,
}

impl Stdio {
    pub fn spawn(command: &str, arguments: &[&str]) -> Result<Self> {
        let pipe = process::Stdio::piped;
        let mut child =
            Command::new(command).args(arguments).stdin(pipe()).stdout(pipe()).spawn()?;
        let input = child.stdin.take().ok_or("no stdin")?;
        let output = BufReader::with_capacity(1 << 16, child.stdout.take().ok_or("no stdout")?);
        Ok(Self { child, input, output, line: Vec::new() })
    }
}

impl Transport for Stdio {
    fn request(&mut self, message: &[u8]) -> Result<(Instant, &[u8])> {
        self.notify(message)?;
        loop {
            self.line.clear();
            if self.output.read_until(b'\n', &mut self.line)? == 0 {
                return Err("the command closed its output".into());
            }
            let answered = Instant::now();
            // A line without an id is a notification.
            if scalar(&self.line, r#""id":"#).is_some() {
                return Ok((answered, &self.line));
            }
        }
    }

    fn notify(&mut self, message: &[u8]) -> Result<()> {
        self.line.clear();
        self.line.extend_from_slice(message);
        self.line.push(b'\n');
        Ok(self.input.write_all(&self.line)?)
    }

    fn wake(&mut self) -> Result<()> {
        Ok(())
    }

    fn rest(&mut self) {}

    fn listen(&mut self) -> Result<()> {
        Err("only HTTP has a stream to listen to".into())
    }

    fn close(mut self) -> Result<()> {
        drop(self.input);
        self.child.wait()?;
        Ok(())
    }
}
