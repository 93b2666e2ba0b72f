//! The least that a gateway could do: one connection at a time, one server, and no check.
//!
//! It shows how much of a call is the kernel's, which no gateway can save.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    process::{Command, Stdio},
};

use crate::{Result, server::scalar};

pub fn relay(address: &str, command: &str, arguments: &[&str]) -> Result<()> {
    let mut server = Command::new(command);
    let mut server = server.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let (mut input, output) = server.stdin.take().zip(server.stdout.take()).ok_or("no pipes")?;
    let (mut output, mut body, mut response) = (BufReader::new(output), Vec::new(), Vec::new());
    for connection in TcpListener::bind(address)?.incoming() {
        let mut client = BufReader::new(connection?);
        client.get_ref().set_nodelay(true)?;
        while read_request(&mut client, &mut body)? {
            let is_request = scalar(&body, r#""id":"#).is_some();
            body.push(b'\n');
            input.write_all(&body)?;
            body.clear();
            if is_request {
                output.read_until(b'\n', &mut body)?;
            }
            response.clear();
            write!(response, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", body.len())?;
            response.extend_from_slice(&body);
            client.get_mut().write_all(&response)?;
        }
    }
    Ok(())
}

/// Leaves the body in `buffer`. Returns whether there was a request.
fn read_request(client: &mut BufReader<TcpStream>, buffer: &mut Vec<u8>) -> Result<bool> {
    let mut length = 0;
    loop {
        buffer.clear();
        match client.read_until(b'\n', buffer)? {
            0 => return Ok(false),
            2 => break,
            _ => {}
        }
        if let Some(value) = buffer.strip_prefix(b"Content-Length:") {
            length = str::from_utf8(value)?.trim().parse()?;
        }
    }
    buffer.resize(length, 0);
    client.read_exact(buffer)?;
    Ok(true)
}
