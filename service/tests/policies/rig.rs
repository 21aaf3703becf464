use std::future::pending;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Bytes;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use serde_json::Value;
use steadfast::testing::{MemoryBroker, TestMessage};
use steadfast_service::Config;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

pub const LOCAL: &str = "host: localhost:9464\r\ncontent-type: application/json";

/// A request that the mock service got.
#[derive(Clone, Debug)]
pub struct Call {
    /// As in `POST /orders`.
    pub line: String,
    pub headers: HeaderMap,
    pub body: String,
}

impl Call {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }
}

pub struct Rig {
    pub broker: MemoryBroker,
    calls: Arc<Mutex<Vec<Call>>>,
    admin: SocketAddr,
}

impl Rig {
    /// `config` begins inside the table of the consumer `billing`, and `MOCK` in it stands for the mock service.
    pub async fn start(
        config: &str,
        messages: impl IntoIterator<Item = TestMessage>,
        answer: impl Fn(&Call) -> (u16, String) + Clone + Send + Sync + 'static,
    ) -> Self {
        let (calls, mock) = (Arc::<Mutex<Vec<Call>>>::default(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let source = r#"kafka = { brokers = "127.0.0.1:1", topics = ["memory", "other"] }"#;
        let config = config.replace("MOCK", &format!("http://{}", mock.local_addr().unwrap()));
        let seen = calls.clone();
        let serve = async move |Parts { method, uri, headers, .. }: Parts, body: Bytes| {
            let (line, body) = (format!("{method} {uri}"), String::from_utf8_lossy(&body).into_owned());
            let call = Call { line, headers, body };
            let (status, body) = answer(&call);
            seen.lock().push(call);
            (StatusCode::from_u16(status).unwrap(), body)
        };
        tokio::spawn(axum::serve(mock, Router::new().fallback(serve)).into_future());

        let (broker, listener) = (MemoryBroker::log(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
        messages.into_iter().for_each(|message| broker.publish(message));
        let config =
            Config::parse_with_sources(&format!("[consumers.billing]\n{source}\n{config}"), |_| broker.clone());
        let rig = Self { broker, calls, admin: listener.local_addr().unwrap() };
        tokio::spawn(config.unwrap().into_service().admin_on(listener).run_until(pending::<()>()));
        rig.status_becomes("/consumers/billing/phase", "running").await;
        rig
    }

    pub async fn drained(&self) {
        tokio::time::timeout(Duration::from_secs(30), self.broker.drained()).await.expect("messages are left");
    }

    pub fn calls(&self, line: &str) -> Vec<Call> {
        self.calls.lock().iter().filter(|call| call.line == line).cloned().collect()
    }

    pub fn bodies(&self, line: &str) -> Vec<String> {
        self.calls(line).into_iter().map(|call| call.body).collect()
    }

    /// Each as `payload reason attempts`, sorted.
    pub fn dead_letters(&self) -> Vec<String> {
        let letters = self.broker.dead_letters().into_iter();
        sorted(letters.map(|it| format!("{} {} {}", it.message.payload.escape_ascii(), it.reason, it.attempts)))
    }

    pub async fn ask_with(&self, line: &str, headers: &str, body: &str) -> (u16, String) {
        let (mut reader, mut writer) = TcpStream::connect(self.admin).await.unwrap().into_split();
        let request = format!("{line} HTTP/1.0\r\n{headers}\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        // A refusal may come, and the connection be reset, before all has been sent.
        let mut answer = Vec::new();
        let _ = tokio::join!(writer.write_all(request.as_bytes()), reader.read_to_end(&mut answer));
        let answer = String::from_utf8(answer).unwrap();
        let (head, body) = answer.split_once("\r\n\r\n").unwrap();
        assert!(!head.contains("access-control"), "{head}");
        (head.split(' ').nth(1).unwrap().parse().unwrap(), body.to_owned())
    }

    pub async fn ask(&self, line: &str, body: &str) -> (u16, String) {
        self.ask_with(line, LOCAL, body).await
    }

    /// The answer to a request that must succeed.
    pub async fn json(&self, line: &str, body: &str) -> Value {
        let (status, answer) = self.ask(line, body).await;
        assert_eq!(status, 200, "{answer}");
        serde_json::from_str(&answer).unwrap()
    }

    pub async fn status(&self, pointer: &str) -> Value {
        self.json("GET /status", "").await.pointer(pointer).unwrap().clone()
    }

    pub async fn status_becomes(&self, pointer: &str, expected: impl Into<Value>) {
        let expected = expected.into();
        eventually(&format!("{pointer} is {expected}"), async || self.status(pointer).await == expected).await;
    }

    pub async fn readiness_becomes(&self, status: u16, text: &str) {
        eventually(text, async || self.ask("GET /readyz", "").await == (status, text.to_owned())).await;
    }
}

pub fn status(status: u16) -> (u16, String) {
    (status, String::new())
}

pub fn sorted(texts: impl IntoIterator<Item = String>) -> Vec<String> {
    let mut texts: Vec<_> = texts.into_iter().collect();
    texts.sort();
    texts
}

pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    assert!(tokio::time::timeout(Duration::from_secs(30), wait).await.is_ok(), "gave up waiting until {what}");
}
