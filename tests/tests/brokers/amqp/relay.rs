//! A relay on loopback that can fall silent, and counts its connections.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use lapin::uri::AMQPUri;
use parking_lot::Mutex;
use steadfast_amqp::Amqp;
use steadfast_tests::eventually;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, OwnedMutexGuard};
use tokio::task::JoinSet;

use super::Scene;

/// How a `basic.ack` starts: its frame's length, its class and its method. The delivery tag follows.
const ACK: &[u8] = b"\0\0\0\x0d\0\x3c\0\x50";

pub struct Relay {
    pub uri: AMQPUri,
    queue: String,
    state: Arc<Mutex<State>>,
    _task: JoinSet<()>,
}

#[derive(Default)]
struct State {
    lines: Vec<Arc<Line>>,
    silent: bool,
    refusing: bool,
    spoil_ack: bool,
    upstream: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Default)]
struct Line {
    silent: AtomicBool,
    for_copies: AtomicBool,
    closed: AtomicBool,
    cut: Notify,
}

impl Relay {
    pub async fn to(scene: &Scene) -> Self {
        let (listener, mut uri) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), scene.broker.uri());
        let broker = (uri.authority.host, uri.authority.port);
        (uri.authority.host, uri.authority.port) = ("127.0.0.1".into(), listener.local_addr().unwrap().port());
        let (state, mut task) = (Arc::<Mutex<State>>::default(), JoinSet::new());
        let shared = Arc::clone(&state);
        task.spawn(async move {
            let mut lines = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                let (state, broker) = (Arc::clone(&shared), broker.clone());
                if state.lock().refusing {
                    continue;
                }
                let line = Arc::new(Line { silent: state.lock().silent.into(), ..Line::default() });
                state.lock().lines.push(Arc::clone(&line));
                lines.spawn(async move {
                    if let Ok(server) = TcpStream::connect(broker).await {
                        carry(client, server, &line, &state).await;
                    }
                    line.closed.store(true, SeqCst);
                });
            }
        });
        Self { uri, queue: scene.broker.queue.clone(), state, _task: task }
    }

    /// Notices silence within seconds.
    pub fn impatient(mut self) -> Self {
        (self.uri.query.heartbeat, self.uri.query.connection_timeout) = (Some(2), Some(2000));
        self
    }

    pub fn source(&self) -> Amqp {
        Amqp::new(self.uri.to_string()).queue(&self.queue)
    }

    /// Drops every connection, and then accepts new ones or does not.
    pub fn cut(&self, then_accept: bool) {
        let mut state = self.state.lock();
        state.refusing = !then_accept;
        state.lines.iter().for_each(|line| line.cut.notify_one());
    }

    /// Open connections carry nothing ever again, and nor do new ones until it is mended.
    pub fn silence(&self) {
        let mut state = self.state.lock();
        state.silent = true;
        state.lines.iter().for_each(|line| line.silent.store(true, SeqCst));
    }

    /// Silences the publishing connections that are open, and no others.
    pub fn silence_copies(&self) {
        let state = self.state.lock();
        state.lines.iter().filter(|line| line.for_copies.load(SeqCst)).for_each(|line| line.silent.store(true, SeqCst));
    }

    /// What clients send waits until the guard is dropped, and then reaches the broker all at once.
    pub async fn hold(&self) -> OwnedMutexGuard<()> {
        let upstream = Arc::clone(&self.state.lock().upstream);
        upstream.lock_owned().await
    }

    pub fn mend(&self) {
        let mut state = self.state.lock();
        (state.silent, state.refusing) = (false, false);
    }

    /// Gives the next ack an unknown tag, at which the broker closes the channel.
    pub fn spoil_an_ack(&self) {
        self.state.lock().spoil_ack = true;
    }

    pub fn accepted(&self) -> usize {
        self.state.lock().lines.len()
    }

    pub async fn until_open(&self, count: usize) {
        let open = || self.state.lock().lines.iter().filter(|line| !line.closed.load(SeqCst)).count();
        eventually(&format!("{count} connections are open"), async || open() == count).await;
    }
}

async fn carry(mut client: TcpStream, mut server: TcpStream, line: &Line, state: &Mutex<State>) {
    client.set_nodelay(true).and(server.set_nodelay(true)).unwrap();
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) = (client.split(), server.split());
    let find = |bytes: &[u8], wanted: &[u8]| bytes.windows(wanted.len()).position(|window| window == wanted);
    let upstream = Arc::clone(&state.lock().upstream);
    let up = async {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from_client.read(&mut buffer).await {
            line.for_copies.fetch_or(find(&buffer[..length], b"(copies)").is_some(), SeqCst);
            if let Some(at) = find(&buffer[..length], ACK)
                && std::mem::take(&mut state.lock().spoil_ack)
            {
                buffer[at + ACK.len()] = 1;
            }
            drop(upstream.lock().await);
            if !line.silent.load(SeqCst) {
                let _ = to_server.write_all(&buffer[..length]).await;
            }
        }
    };
    let down = async {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from_server.read(&mut buffer).await {
            if !line.silent.load(SeqCst) {
                let _ = to_client.write_all(&buffer[..length]).await;
            }
        }
        // A silent network does not pass on the broker's hanging up either.
        if line.silent.load(SeqCst) {
            std::future::pending::<()>().await;
        }
    };
    tokio::select! {
        () = up => {}
        () = down => {}
        () = line.cut.notified() => {}
    }
}
