//! What a browser would send to the admin server for a page that is not ours.

use crate::rig::{Rig, status};

const CHANGES: [(&str, &str); 3] = [
    ("PATCH /downstreams/billing", r#"{"concurrency": 1}"#),
    ("PUT /consumers/billing/tenants", r#"{"concurrency": 1, "rate": null}"#),
    ("POST /consumers/billing/held-keys/release", r#"{"key": "k", "action": "skip"}"#),
];
const READS: [(&str, &str); 2] = [("GET /status", ""), ("GET /consumers/billing/held-keys", "")];

async fn start() -> Rig {
    Rig::start(r#"http.url = "MOCK/""#, [], |_| status(204)).await
}

#[tokio::test]
async fn another_origin_or_a_rebound_name_can_neither_drive_nor_read() {
    let rig = start().await;
    for headers in [
        "host: shop.test:9464",
        "host: shop.test:9464\r\norigin: http://shop.test:9464\r\nsec-fetch-site: same-origin",
        "host: localhost.shop.test",
        "host: 127.0.0.1.shop.test",
        "host: 0.0.0.0:9464",
        "x-forwarded-host: localhost",
        "host: localhost:9464\r\norigin: http://shop.test",
        "host: localhost:9464\r\norigin: http://localhost:3000",
        "host: localhost:9464\r\norigin: null",
        "host: localhost:9464\r\nsec-fetch-site: cross-site",
        "host: localhost:9464\r\nsec-fetch-site: same-site",
    ] {
        for (line, body) in CHANGES.into_iter().chain(READS) {
            let (status, answer) =
                rig.ask_with(line, &format!("{headers}\r\ncontent-type: application/json"), body).await;
            assert_eq!(status, 403, "{line} with {headers:?}: {answer}");
        }
    }
    assert_eq!(rig.status("/downstreams/billing/concurrency").await, 64);
}

#[tokio::test]
async fn this_machine_is_served_under_any_of_its_loopback_names() {
    let (rig, (line, body)) = (start().await, CHANGES[0]);
    for headers in [
        "host: LOCALHOST",
        "host: 127.0.0.1:1234",
        "host: [::1]:9464",
        "host: localhost:9464\r\norigin: http://localhost:9464\r\nsec-fetch-site: same-origin",
    ] {
        let headers = format!("{headers}\r\ncontent-type: Application/JSON; charset=utf-8");
        assert_eq!(rig.ask_with(line, &headers, body).await.0, 200, "{headers:?}");
    }
}

#[tokio::test]
async fn a_body_must_be_declared_as_json_and_is_bounded() {
    let rig = start().await;
    for (line, body) in CHANGES {
        for header in ["accept: */*", "content-type: text/plain", "content-type: text/plain; application/json"] {
            assert_eq!(rig.ask_with(line, &format!("host: localhost\r\n{header}"), body).await.0, 415, "{header}");
        }
        // One byte over, so that the server has read it all and does not reset the connection.
        assert_eq!(rig.ask(line, &(" ".repeat((2 << 20) + 1 - body.len()) + body)).await.0, 413);
    }
    assert_eq!(rig.status("/downstreams/billing/concurrency").await, 64);
}
