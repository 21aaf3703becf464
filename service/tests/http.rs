//! The HTTP handler against a server on loopback that answers with exact bytes.

#![cfg(test)]

use std::sync::Arc;

use parking_lot::Mutex;
use steadfast::testing::{MemoryBroker, TestMessage};
use steadfast::{Consumer, Failure, Message};
use steadfast_service::HttpHandler;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

/// Gives every request one answer. An empty answer closes the connection.
struct Server {
    address: String,
    /// Each request's connection number and text.
    requests: Arc<Mutex<Vec<(usize, String)>>>,
}

impl Server {
    async fn answering(answer: impl Into<String>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = Self { address: listener.local_addr().unwrap().to_string(), requests: Arc::default() };
        let (answer, requests) = (answer.into(), server.requests.clone());
        tokio::spawn(async move {
            for connection in 0.. {
                let mut stream = BufReader::new(listener.accept().await.unwrap().0);
                let (answer, requests) = (answer.clone(), requests.clone());
                tokio::spawn(async move {
                    while let Some(request) = read_request(&mut stream).await {
                        requests.lock().push((connection, request));
                        if answer.is_empty() || stream.write_all(answer.as_bytes()).await.is_err() {
                            break;
                        }
                    }
                });
            }
        });
        server
    }

    fn handler(&self) -> HttpHandler {
        HttpHandler::new(&format!("http://{}/orders", self.address)).unwrap()
    }

    fn last_request(&self) -> String {
        self.requests.lock().last().unwrap().1.clone()
    }
}

async fn read_request(stream: &mut BufReader<TcpStream>) -> Option<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        stream.read_line(&mut head).await.ok().filter(|&read| read > 0)?;
    }
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: "))?.parse().ok()?;
    let mut body = vec![0; length];
    stream.read_exact(&mut body).await.ok()?;
    Some(head + &String::from_utf8_lossy(&body))
}

fn answer(status: u16, body: &str) -> String {
    format!("HTTP/1.1 {status} X\r\nlocation: /moved\r\nretry-after: 7\r\ncontent-length: {}\r\n\r\n{body}", body.len())
}

/// Only the engine makes a `Message`.
async fn delivered(message: TestMessage) -> Message {
    let broker = MemoryBroker::log();
    broker.publish(message);
    let (sender, mut receiver) = tokio::sync::mpsc::channel(1);
    let runner = Consumer::new("test", broker.clone()).raw(|message| async move { Ok(sender.send(message).await?) });
    runner.run_until(broker.drained()).await.unwrap();
    receiver.recv().await.unwrap()
}

async fn post(handler: HttpHandler) -> Result<(), Failure> {
    handler.post(delivered(TestMessage::new("{}")).await).await
}

#[track_caller]
fn assert_kind(result: &Result<(), Failure>, expected: &Result<(), Failure>) {
    let kind = |result| format!("{result:?}").split('"').next().unwrap().to_owned();
    assert_eq!(kind(result), kind(expected), "{result:?}");
}

#[tokio::test]
async fn each_status_has_its_result() {
    let message = delivered(TestMessage::new("{}")).await;
    for (statuses, expected) in [
        (&[200, 201, 202, 204, 299][..], Ok(())),
        (&[400, 409, 410, 413, 415, 422], Err(Failure::reject(""))),
        (&[429], Err(Failure::slow_down(std::time::Duration::from_secs(7)))),
        (&[301, 302, 304, 307, 308, 401, 403, 404, 405, 502, 503, 504], Err(Failure::unavailable(""))),
        (&[402, 406, 408, 412, 418, 423, 431, 500, 501, 505, 599, 999], Err(Failure::retry(""))),
    ] {
        for &status in statuses {
            let server = Server::answering(answer(status, "")).await;
            assert_kind(&server.handler().post(message.clone()).await, &expected);
            assert_eq!(server.requests.lock().len(), 1, "{status}");
        }
    }
}

#[tokio::test]
async fn a_refused_connection_is_unavailable_and_shows_no_secret() {
    let not_listening = TcpSocket::new_v4().unwrap();
    not_listening.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = not_listening.local_addr().unwrap();
    let result = post(HttpHandler::new(&format!("http://me:hunter2@{address}/?token=hunter2")).unwrap()).await;
    assert_kind(&result, &Err(Failure::unavailable("")));
    let error = result.unwrap_err().to_string();
    assert!(error.contains(&address.to_string()) && !error.contains("hunter2"), "{error}");
}

#[tokio::test]
async fn a_connection_that_breaks_after_the_request_is_a_plain_retry() {
    for answer in ["", "this is not HTTP\r\n\r\n"] {
        let server = Server::answering(answer).await;
        assert_kind(&post(server.handler()).await, &Err(Failure::retry("")));
        assert_eq!(server.requests.lock().len(), 1);
    }
}

#[tokio::test]
async fn an_error_keeps_the_start_of_the_body_as_one_line() {
    let server = Server::answering(answer(422, &format!("no\r\n\x1bsuch sku {}", "é".repeat(500_000)))).await;
    let error = post(server.handler()).await.unwrap_err().to_string();
    assert!(error.starts_with("HTTP 422 Unprocessable ") && error.contains(": no such sku é"), "{error}");
    assert!(error.len() < 600);
}

#[tokio::test]
async fn a_success_whose_body_never_ends_is_a_success() {
    let server = Server::answering("HTTP/1.1 200 OK\r\ncontent-length: 100\r\n\r\nonly this").await;
    post(server.handler()).await.unwrap();
}

#[tokio::test]
async fn a_batchs_answer_that_breaks_off_is_no_success() {
    let message = delivered(TestMessage::new("{}")).await;
    let server = Server::answering("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\nnot a chunk\r\n").await;
    assert_kind(&server.handler().post_batch(vec![message]).await.map(drop), &Err(Failure::retry("")));
}

#[tokio::test]
async fn connections_are_reused_after_a_body() {
    let server = Server::answering(answer(200, &"x".repeat(40_000))).await;
    let handler = server.handler();
    for _ in 0..20 {
        post(handler.clone()).await.unwrap();
    }
    // A connection returns to the pool just after its call ends, so the next call may open one more.
    assert!(server.requests.lock().iter().all(|(connection, _)| *connection < 5));
}

#[tokio::test]
async fn the_request_carries_the_payload_credentials_and_encoded_metadata() {
    let server = Server::answering(answer(204, "")).await;
    let handler = HttpHandler::new(&format!("http://me:p%40ss@{}/orders?v=2", server.address)).unwrap();
    handler.clone().post(delivered(TestMessage::new("payload").key(*b"a b\r\nx: 1%\xff")).await).await.unwrap();
    let request = server.last_request();
    for line in [
        "POST /orders?v=2 HTTP/1.1",
        &format!("host: {}", server.address),
        "authorization: Basic bWU6cEBzcw==",
        "steadfast-key: a%20b%0D%0Ax:%201%25%FF",
        "steadfast-attempt: 1",
        "steadfast-origin: memory",
        "steadfast-origin-partition: 0",
        "steadfast-origin-offset: 0",
        "payload",
    ] {
        assert!(request.lines().any(|sent| sent == line), "no `{line}` in:\n{request}");
    }

    handler.post(delivered(TestMessage::new("").key("k".repeat(100_000))).await).await.unwrap();
    assert!(!server.last_request().contains("steadfast-key"));
}

#[tokio::test]
async fn the_content_type_is_the_messages_own_if_that_is_valid() {
    let server = Server::answering(answer(204, "")).await;
    for (payload, declared, sent) in [
        ("{}", Some("text/plain; charset=utf-8"), "text/plain; charset=utf-8"),
        (" [1]\n", None, "application/json"),
        ("{}", Some("json"), "application/json"),
        ("abc", Some("text/plain;\r\nx: 1"), "application/octet-stream"),
        ("", None, "application/octet-stream"),
    ] {
        let message = declared.into_iter().fold(TestMessage::new(payload), |m, value| m.header("Content-Type", value));
        server.handler().post(delivered(message).await).await.unwrap();
        assert!(server.last_request().contains(&format!("content-type: {sent}\r\n")), "{}", server.last_request());
    }
}
