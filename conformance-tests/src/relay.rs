//! A TCP relay on loopback that can spoil the link. It runs on threads of its own, which a test
//! cannot block and which keep time more finely than tokio's timers.

use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs},
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};
use url::Url;

/// A relay before one server. Clones control the same relay, which ends with the last of them.
#[derive(Clone)]
pub struct Relay(Arc<Owner>);

struct Owner {
    link: Arc<Link>,
    address: SocketAddr,
}

#[derive(Default)]
struct Link {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    mode: Mode,
    delay: Duration,
    replies_to_lose: usize,
    marker: Option<&'static str>,
    connections: Vec<Connection>,
    sent: u64,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Mode {
    #[default]
    Open,
    Cut,
    Stalled,
    Ended,
}

struct Connection {
    ends: Arc<[TcpStream; 2]>,
    marked: bool,
    swallows: bool,
}

impl Relay {
    /// Starts a relay to `server`.
    pub fn start(server: impl ToSocketAddrs) -> io::Result<Self> {
        let server: Vec<SocketAddr> = server.to_socket_addrs()?.collect();
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let owner = Owner { link: Arc::default(), address: listener.local_addr()? };
        let link = owner.link.clone();
        thread::spawn(move || {
            let clients = listener.incoming().take_while(|_| link.state.lock().mode != Mode::Ended);
            for client in clients.flatten() {
                // A failure closes the client's end, which is how it learns that the server is down.
                link.connect(client, &server).ok();
            }
        });
        Ok(Self(Arc::new(owner)))
    }

    /// Starts a relay to the host and port of `url`, and gives the URL that leads through it.
    pub fn before(url: &Url) -> io::Result<(Self, Url)> {
        let relay = Self::start(url.socket_addrs(|| None)?.as_slice())?;
        let (mut url, address) = (url.clone(), relay.address());
        let moved = url.set_ip_host(address.ip()).and_then(|()| url.set_port(Some(address.port())));
        moved.map_err(|()| io::Error::other("the URL cannot have a host"))?;
        Ok((relay, url))
    }

    /// Where clients connect.
    pub fn address(&self) -> SocketAddr {
        self.0.address
    }

    /// Closes every connection, and each new one, until [`restore`](Self::restore).
    pub fn cut(&self) {
        self.0.link.change(|state| {
            state.mode = Mode::Cut;
            state.close(|_| true);
        });
    }

    /// Holds all traffic back with the sockets open. [`restore`](Self::restore) delivers it late.
    pub fn stall(&self) {
        self.0.link.change(|state| state.mode = Mode::Stalled);
    }

    /// Ends a cut, a stall, a delay and the loss of replies.
    pub fn restore(&self) {
        self.0.link.change(|state| {
            (state.mode, state.delay, state.replies_to_lose) = (Mode::Open, Duration::ZERO, 0);
        });
    }

    /// Delays the traffic in each direction.
    pub fn delay(&self, one_way: Duration) {
        self.0.link.change(|state| state.delay = one_way);
    }

    /// Swallows all traffic on the present connections for good, and keeps their sockets open.
    pub fn swallow(&self) {
        self.0.link.change(|state| state.connections.iter_mut().for_each(|c| c.swallows = true));
    }

    /// Lets requests through, and closes the connection in place of each of the next replies.
    pub fn lose_replies(&self, count: usize) {
        self.0.link.change(|state| state.replies_to_lose = count);
    }

    /// Marks each connection on which the client sends `marker`.
    pub fn mark(&self, marker: Option<&'static str>) {
        self.0.link.change(|state| state.marker = marker);
    }

    /// Closes only the marked connections.
    pub fn cut_marked(&self) {
        self.0.link.change(|state| state.close(|connection| connection.marked));
    }

    /// Like [`swallow`](Self::swallow), for the marked connections only.
    pub fn swallow_marked(&self) {
        self.0
            .link
            .change(|state| state.connections.iter_mut().for_each(|c| c.swallows |= c.marked));
    }

    /// How many connections are open, and how many of those are marked and not swallowed.
    pub fn connections(&self) -> (usize, usize) {
        let all = &self.0.link.state.lock().connections;
        (all.len(), all.iter().filter(|c| c.marked && !c.swallows).count())
    }

    /// How many bytes the client has sent on connections that are not marked.
    pub fn bytes_sent(&self) -> u64 {
        self.0.link.state.lock().sent
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.link.change(|state| {
            state.mode = Mode::Ended;
            state.close(|_| true);
        });
        // Wakes the accepting thread, so that it sees the end.
        TcpStream::connect(self.address).ok();
    }
}

impl State {
    fn close(&mut self, chosen: impl Fn(&Connection) -> bool) {
        for connection in self.connections.extract_if(.., |connection| chosen(connection)) {
            connection.ends.iter().for_each(|end| drop(end.shutdown(Shutdown::Both)));
        }
    }

    fn find(&mut self, ends: &Arc<[TcpStream; 2]>) -> Option<&mut Connection> {
        self.connections.iter_mut().find(|connection| Arc::ptr_eq(&connection.ends, ends))
    }
}

const CLIENT: usize = 0;

impl Link {
    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.changed.notify_all();
    }

    fn connect(self: &Arc<Self>, client: TcpStream, server: &[SocketAddr]) -> io::Result<()> {
        let ends = Arc::new([client, TcpStream::connect(server)?]);
        ends.iter().try_for_each(|end| end.set_nodelay(true))?;
        let mut state = self.state.lock();
        if matches!(state.mode, Mode::Cut | Mode::Ended) {
            return Ok(());
        }
        state.connections.push(Connection { ends: ends.clone(), marked: false, swallows: false });
        for from in 0..2 {
            let (queue, queued) = mpsc::channel();
            let (link, both) = (self.clone(), ends.clone());
            thread::spawn(move || link.receive(&both[from], &queue));
            let (link, both) = (self.clone(), ends.clone());
            thread::spawn(move || {
                queued.iter().try_for_each(|(due, bytes)| link.forward(&both, from, due, bytes));
                link.change(|state| state.close(|connection| Arc::ptr_eq(&connection.ends, &both)));
            });
        }
        Ok(())
    }

    fn receive(&self, mut from: &TcpStream, queue: &mpsc::Sender<(Instant, Vec<u8>)>) {
        let mut buffer = vec![0; 64 * 1024];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let due = Instant::now() + self.state.lock().delay;
            if queue.send((due, buffer[..length].to_vec())).is_err() {
                return;
            }
        }
    }

    /// Gives `None` once the connection is to close.
    fn forward(
        &self,
        ends: &Arc<[TcpStream; 2]>,
        from: usize,
        due: Instant,
        bytes: Vec<u8>,
    ) -> Option<()> {
        thread::sleep(due.saturating_duration_since(Instant::now()));
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| state.mode == Mode::Stalled);
        let marker = state.marker.filter(|_| from == CLIENT).map(str::as_bytes);
        let connection = state.find(ends)?;
        connection.marked |=
            marker.is_some_and(|marker| bytes.windows(marker.len()).any(|w| w == marker));
        let (marked, swallows) = (connection.marked, connection.swallows);
        if from == CLIENT && !marked {
            state.sent += bytes.len() as u64;
        } else if !marked && state.replies_to_lose > 0 {
            state.replies_to_lose -= 1;
            return None;
        }
        drop(state);
        if swallows { Some(()) } else { (&ends[1 - from]).write_all(&bytes).ok() }
    }
}
