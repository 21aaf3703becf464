//! A proxy that knows Kafka's framing, and names itself as the broker so that clients stay with it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use parking_lot::Mutex;
use steadfast_kafka::Kafka;
use steadfast_tests::KafkaFixture;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::proxy::Proxy;

pub const PRODUCE: i16 = 0;
pub const OFFSET_COMMIT: i16 = 8;
pub const JOIN_GROUP: i16 = 11;

/// What becomes of a request.
pub enum Verdict {
    Pass,
    Swallow,
    /// The broker carries it out, and the connection breaks instead of answering.
    LoseAnswer,
}

/// The fixture's source through a proxy. `judge` gets each request's API key, and may change its bytes.
pub async fn tap(
    broker: &KafkaFixture,
    judge: impl Fn(i16, &mut [u8]) -> Verdict + Send + Sync + 'static,
) -> (Proxy, Kafka) {
    intercept(broker, judge, Arc::default()).await
}

/// The fixture's source through a proxy, and a count of the bytes that the broker has sent through it.
pub async fn metered(broker: &KafkaFixture) -> (Proxy, Kafka, Arc<AtomicUsize>) {
    let received = Arc::default();
    let (proxy, source) = intercept(broker, |_, _| Verdict::Pass, Arc::clone(&received)).await;
    (proxy, source, received)
}

async fn intercept(
    broker: &KafkaFixture,
    judge: impl Fn(i16, &mut [u8]) -> Verdict + Send + Sync + 'static,
    received: Arc<AtomicUsize>,
) -> (Proxy, Kafka) {
    let judge = Arc::new(judge);
    let proxy = Proxy::relaying(broker.brokers.clone(), move |client, server| {
        let (judge, received) = (Arc::clone(&judge), Arc::clone(&received));
        async move { drop(relay(client, server, &*judge, &received).await) }
    })
    .await;
    let source = Kafka::new(format!("127.0.0.1:{}", proxy.port)).topic(&broker.topic).group(&broker.group);
    (proxy, source)
}

/// With its length in front.
async fn read_frame(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let length = from.read_u32().await?;
    let mut frame = length.to_be_bytes().to_vec();
    frame.resize(4 + length as usize, 0);
    from.read_exact(&mut frame[4..]).await?;
    Ok(frame)
}

async fn relay(
    mut client: TcpStream,
    mut server: TcpStream,
    judge: impl Fn(i16, &mut [u8]) -> Verdict,
    received: &AtomicUsize,
) -> io::Result<()> {
    let advertised = |port: u16| [&b"127.0.0.1"[..], &u32::from(port).to_be_bytes()].concat();
    let (broker, proxy) = (advertised(server.peer_addr()?.port()), advertised(client.local_addr()?.port()));
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) = (client.split(), server.split());
    let unanswered = Mutex::new(None);
    let requests = async {
        loop {
            let mut frame = read_frame(&mut from_client).await?;
            match judge(i16::from_be_bytes([frame[4], frame[5]]), &mut frame) {
                Verdict::Pass => {}
                Verdict::Swallow => continue,
                Verdict::LoseAnswer => *unanswered.lock() = Some(frame[8..12].to_vec()),
            }
            to_server.write_all(&frame).await?;
        }
    };
    let answers = async {
        loop {
            let mut frame = read_frame(&mut from_server).await?;
            if unanswered.lock().as_deref() == Some(&frame[4..8]) {
                return Ok(());
            }
            received.fetch_add(frame.len(), SeqCst);
            // Large answers hold records, and are slow to search.
            while let Some(at) = frame.windows(broker.len()).take(1 << 14).position(|bytes| bytes == broker) {
                frame[at..at + proxy.len()].copy_from_slice(&proxy);
            }
            to_client.write_all(&frame).await?;
        }
    };
    tokio::select! {
        ended = requests => ended,
        ended = answers => ended,
    }
}
