//! A server of one page, which is ready before any client asks for it.
//!
//! It listens on the node's own network, so no client may cost it memory or time. General HTTP
//! servers give each connection a thread and no deadline. This one has a single thread and a fixed
//! number of connections, and rests between turns.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

pub const PATH: &str = "/metrics";

/// One more connection closes the oldest, so clients that stall cannot keep others out.
const CONNECTIONS_MAX: usize = 32;
const REQUEST_MAX: usize = 8 << 10;
const HEADERS_MAX: usize = 64;
/// Each turn accepts one connection, so this limits the requests to 50 a second.
const REST: Duration = Duration::from_millis(20);

/// A whole HTTP response.
#[derive(Clone)]
pub struct Response(Arc<str>);

impl Response {
    pub fn page(text: &str) -> Self {
        Self::new("200 OK", text)
    }

    pub fn unavailable(reason: &str) -> Self {
        Self::new("503 Service Unavailable", &format!("{reason}\n"))
    }

    fn new(status: &str, body: &str) -> Self {
        let text = format!(
            "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
             Content-Length: {}\r\nAllow: GET\r\nConnection: close\r\n\r\n{body}",
            body.len()
        );
        Self(text.into())
    }
}

/// Starts a thread that answers each GET of [`PATH`] with what `latest` gives.
pub fn start(
    listener: TcpListener,
    latest: impl Fn() -> Response + Send + 'static,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let serve = move || {
        let mut connections = VecDeque::new();
        loop {
            wait(&listener, &connections);
            if let Ok((stream, _)) = listener.accept()
                && stream.set_nonblocking(true).is_ok()
            {
                if connections.len() == CONNECTIONS_MAX {
                    connections.pop_front();
                }
                connections.push_back(Connection { stream, stage: Stage::Reading(Vec::new()) });
            }
            connections.retain_mut(|connection| {
                connection.advance(&latest).is_err_and(|it| it.kind() == ErrorKind::WouldBlock)
            });
            thread::sleep(REST);
        }
    };
    thread::Builder::new().spawn(serve).map(drop)
}

/// Blocks until there is something to accept, to read or to write.
fn wait(listener: &TcpListener, connections: &VecDeque<Connection>) {
    let mut fds = vec![PollFd::new(listener.as_fd(), PollFlags::POLLIN)];
    fds.extend(connections.iter().map(|connection| {
        let wanted = match connection.stage {
            Stage::Reading(_) => PollFlags::POLLIN,
            Stage::Writing { .. } => PollFlags::POLLOUT,
        };
        PollFd::new(connection.stream.as_fd(), wanted)
    }));
    // If this fails, the turn finds nothing to do.
    let _ = poll(&mut fds, PollTimeout::NONE);
}

struct Connection {
    stream: TcpStream,
    stage: Stage,
}

enum Stage {
    Reading(Vec<u8>),
    Writing { response: Response, sent: usize },
}

impl Connection {
    /// Reads the request and writes the response. Fails with `WouldBlock` if more is to come.
    fn advance(&mut self, latest: &impl Fn() -> Response) -> io::Result<()> {
        loop {
            match &mut self.stage {
                Stage::Reading(request) => {
                    let mut piece = [0; REQUEST_MAX];
                    match self.stream.read(&mut piece)? {
                        0 => return Ok(()),
                        length => request.extend(&piece[..length]),
                    }
                    let response = answer(request, latest).ok_or(ErrorKind::WouldBlock)?;
                    self.stage = Stage::Writing { response, sent: 0 };
                }
                Stage::Writing { response, sent } => match &response.0.as_bytes()[*sent..] {
                    [] => return Ok(()),
                    rest => *sent += self.stream.write(rest)?,
                },
            }
        }
    }
}

/// The response to `bytes`, or `None` while they are only the start of a request.
fn answer(bytes: &[u8], latest: &impl Fn() -> Response) -> Option<Response> {
    let mut headers = [httparse::EMPTY_HEADER; HEADERS_MAX];
    let mut request = httparse::Request::new(&mut headers);
    let status = match request.parse(bytes) {
        Ok(httparse::Status::Partial) if bytes.len() < REQUEST_MAX => return None,
        Ok(httparse::Status::Partial) | Err(_) => "400 Bad Request",
        _ if request.path.and_then(|path| path.split('?').next()) != Some(PATH) => "404 Not Found",
        _ if request.method != Some("GET") => "405 Method Not Allowed",
        _ => return Some(latest()),
    };
    Some(Response::new(status, &format!("This server answers only GET {PATH}\n")))
}
