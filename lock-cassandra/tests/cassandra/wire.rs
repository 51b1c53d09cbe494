//! A relay that reads CQL frames, to see the statements that a client runs and to fail them.

use std::{collections::VecDeque, io, sync::Arc};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use url::Url;

pub const QUORUM: u16 = 4;
pub const LOCAL_QUORUM: u16 = 6;
pub const SERIAL: u16 = 8;
pub const LOCAL_SERIAL: u16 = 9;

const HEADER: usize = 9;
const ERROR: u8 = 0;
const OPTIONS: u8 = 5;
const EXECUTE: u8 = 10;
/// How many values the lock table's read and its conditional write have.
const READ_VALUES: u16 = 1;
const WRITE_VALUES: u16 = 5;

#[derive(Default)]
pub struct Log {
    /// The consistency of each read.
    pub reads: Vec<u16>,
    /// The consistency and serial consistency of each write.
    pub writes: Vec<(u16, u16)>,
    /// For each of the next writes, whether the server gets it. The client is told of a timeout.
    pub timeouts: VecDeque<bool>,
}

/// Starts a relay on the current runtime, and gives the URL that leads through it.
pub async fn before(mut url: Url) -> (Arc<Mutex<Log>>, Url) {
    let server = url.socket_addrs(|| Some(9042)).expect("an address")[0];
    let listener = TcpListener::bind("127.0.0.1:0").await.expect("a port");
    let address = listener.local_addr().expect("an address");
    url.set_ip_host(address.ip()).and(url.set_port(Some(address.port()))).expect("a host");
    let log = Arc::<Mutex<Log>>::default();
    let shared = log.clone();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let server = TcpStream::connect(server).await.expect("the server listens");
            tokio::spawn(relay(client, server, shared.clone()));
        }
    });
    (log, url)
}

async fn relay(
    mut client: TcpStream,
    mut server: TcpStream,
    log: Arc<Mutex<Log>>,
) -> io::Result<()> {
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let ((mut requests, mut to_client), (mut replies, mut to_server)) =
        (client.split(), server.split());
    let doomed = Mutex::new(Vec::new());
    let up = async {
        loop {
            let mut frame = read_frame(&mut requests).await?;
            if let Some(delivered) = note(&frame, &mut log.lock()) {
                doomed.lock().push(short(&frame, 2));
                if !delivered {
                    frame = replace(&frame, OPTIONS, &[]);
                }
            }
            to_server.write_all(&frame).await?;
        }
    };
    let down = async {
        loop {
            let mut frame = read_frame(&mut replies).await?;
            if doomed.lock().extract_if(.., |stream| *stream == short(&frame, 2)).count() > 0 {
                // A write timeout of the type CAS, with 0 of 1 replies at SERIAL.
                let body = b"\0\0\x11\0\0\x07timeout\0\x08\0\0\0\0\0\0\0\x01\0\x03CAS";
                frame = replace(&frame, ERROR, body);
            }
            to_client.write_all(&frame).await?;
        }
    };
    tokio::select! { ended = up => ended, ended = down => ended }
}

/// Logs a request. If it is to time out, says whether the server gets it.
fn note(frame: &[u8], log: &mut Log) -> Option<bool> {
    if frame[4] != EXECUTE {
        return None;
    }
    // The statement's id, the consistency, the flags, the values and last the serial consistency.
    let at = HEADER + 2 + usize::from(short(frame, HEADER));
    let has_values = frame[at + 2] & 1 == 1;
    match has_values.then(|| short(frame, at + 3))? {
        READ_VALUES => log.reads.push(short(frame, at)),
        WRITE_VALUES => {
            log.writes.push((short(frame, at), short(frame, frame.len() - 2)));
            return log.timeouts.pop_front();
        }
        _ => {}
    }
    None
}

async fn read_frame(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; HEADER];
    from.read_exact(&mut frame).await?;
    let length = usize::from(short(&frame, 5)) << 16 | usize::from(short(&frame, 7));
    frame.resize(HEADER + length, 0);
    from.read_exact(&mut frame[HEADER..]).await?;
    Ok(frame)
}

/// Another message in the same direction and on the same stream.
fn replace(frame: &[u8], opcode: u8, body: &[u8]) -> Vec<u8> {
    let length = (body.len() as u32).to_be_bytes();
    [&[frame[0], 0, frame[2], frame[3], opcode][..], &length, body].concat()
}

fn short(frame: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([frame[at], frame[at + 1]])
}
