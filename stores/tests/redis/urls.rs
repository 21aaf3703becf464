//! URLs, which are read without a server.

use super::*;

#[test]
fn a_good_url_shows_its_nodes_and_not_its_password() {
    for (url, nodes) in [
        ("redis://cache", r#"["cache:6379"]"#),
        ("redis://:hunter2@cache:7000/2", r#"["cache:7000"]"#),
        ("rediss://app:hunter2@:%2F@a,[::1]:7001,10.0.0.3/?ca=/ca.pem", r#"["a:6379", "[::1]:7001", "10.0.0.3:6379"]"#),
    ] {
        let shown = format!("{:?}", store(url));
        assert!(shown.contains(nodes) && !shown.contains("hunter2"), "{shown}");
    }
}

#[test]
fn a_bad_url_is_explained_and_not_quoted() {
    for (url, complaint) in [
        ("hunter2", "must start with redis://"),
        ("http://:hunter2@cache", "must start with redis://"),
        ("redis://", "bad host or port"),
        ("redis://app:hunter2", "bad host or port"),
        ("redis://:hunter2@a,,b", "bad host or port"),
        ("redis://:hunter2@cache:65536", "bad host or port"),
        ("redis://:hunter2@[::1", "bad host or port"),
        ("redis://hunter2@cache", "no colon"),
        ("redis://app:12/hunter2@cache", "%2F"),
        ("rediss://:hunter2@cache?ca=me@home", "%40"),
        ("redis://cache/hunter2", "not a database's number"),
        ("redis://a,b/1", "only database 0"),
        ("redis://cache?password=hunter2", "unknown option"),
        ("redis://cache?prefix=a&prefix=b", "twice"),
        ("redis://cache?prefix=%ff", "not UTF-8"),
        ("redis://cache?ca=ca.pem", "write rediss://"),
        ("rediss://cache?key=hunter2", "give both"),
        ("rediss://cache?server_name=", "not a host name"),
    ] {
        let error = Redis::new(url).unwrap_err().to_string();
        assert!(error.starts_with("`dedup.store` ") && error.contains(complaint), "{url}: {error}");
        assert!(!error.contains("hunter2"), "{error}");
    }
}
