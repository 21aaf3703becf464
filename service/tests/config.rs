//! Config files: what is accepted, and what each mistake is told.

#![cfg(test)]

use steadfast_service::{Config, ConfigError};

const HEADING: &str = "[consumers.billing]";
const KAFKA: &str = r#"kafka = { brokers = "127.0.0.1:9092", topics = ["orders"] }"#;
const AMQP: &str = r#"amqp = { url = "amqp://guest:hunter2@127.0.0.1:5672", queue = "orders" }"#;
const HTTP: &str = r#"http = { url = "http://me:hunter2@127.0.0.1:8080/orders?token=hunter2" }"#;

#[track_caller]
fn assert_refused(lines: &[&str], line: usize, key: &str, remedy: &str) {
    let Err(error) = Config::parse(&lines.join("\n")) else { panic!("accepted: {lines:?}") };
    assert_eq!((error.line(), error.key().unwrap_or_default()), (Some(line), key), "{error}");
    assert!(error.to_string().contains(remedy), "{error}");
    assert!(!format!("{error} {error:?}").contains("hunter2"), "{error}");
}

fn load(bytes: impl AsRef<[u8]>) -> Result<Config, ConfigError> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("steadfast.toml");
    std::fs::write(&path, bytes).unwrap();
    Config::load(path)
}

#[test]
fn the_samples_in_the_docs_are_valid() {
    let page = concat!(
        include_str!("../../docs/binary.md"),
        include_str!("../../docs/binary-policies.md"),
        include_str!("../../docs/policies.md"),
        include_str!("../../docs/dedup.md"),
        include_str!("../../docs/kafka-clusters.md"),
        include_str!("../../docs/rabbitmq-clusters.md")
    );
    let samples: Vec<_> = page.split("```toml").skip(1).filter_map(|rest| rest.split("```").next()).collect();
    assert!(samples.len() >= 2);
    for sample in samples {
        Config::parse(sample).unwrap();
    }
}

#[test]
fn the_summary_has_no_secrets() {
    let config = Config::parse(&["[admin]", HEADING, AMQP, HTTP].join("\n")).unwrap();
    assert_eq!(
        config.to_string(),
        "consumer billing: amqp orders -> POST http://127.0.0.1:8080/orders\nadmin server: http://127.0.0.1:9464"
    );
    assert!(!format!("{config:?}").contains("hunter2"));
}

#[test]
fn the_summary_shows_a_pattern() {
    for (topics, shown) in [("", ""), (r#"topics = ["orders"],"#, "orders, ")] {
        let kafka = format!(r#"kafka = {{ brokers = "127.0.0.1:9092", {topics} pattern = 'eu\..*' }}"#);
        let summary = Config::parse(&[HEADING, &kafka, HTTP].join("\n")).unwrap().to_string();
        assert!(summary.contains(&format!(r"kafka {shown}topics matching eu\..* -> POST")), "{summary}");
    }
}

#[test]
fn a_bad_consumer_setting_gets_its_line_key_and_remedy() {
    for (setting, key, remedy) in [
        ("retries = 3", "retries", "`retry`"),
        ("retry = { atempts = 3 }", "retry.atempts", "`attempts`"),
        ("retry = { attempts = 0 }", "retry.attempts", "from 1"),
        ("retry = { attempts = -1 }", "retry.attempts", "whole number"),
        (r#"retry = { attempts = "hunter2, expected hunter2" }"#, "retry.attempts", "without quotes"),
        ("retry = { delay = 5 }", "retry.delay", "\"30s\""),
        (r#"retry = { delay = "soon" }"#, "retry.delay", "\"30s\""),
        ("retry = { delay = 5s }", "retry.delay", "quotes"),
        (r#"retry = { delay = "2s", max_delay = "1s" }"#, "retry.max_delay", "2s or more"),
        ("retry = { jitter = nan }", "retry.jitter", "0.0 to 1.0"),
        ("retry = 3", "retry", "a table such as"),
        (r#"order = "hunter2""#, "order", "`partition`"),
        ("order = true", "order", "\"partition\""),
        ("order = “key”", "order", "curly quotes"),
        (r#"grace = "0s""#, "grace", "from 1ms"),
        (r#"buffer = { bytes = "1B" }"#, "buffer.bytes", "from 1024"),
        (r#"buffer = { bytes = "lots" }"#, "buffer.bytes", "MiB"),
        ("buffer = { bytes = true }", "buffer.bytes", "MiB"),
        (r#"downstream = "payments""#, "downstream", "[downstreams.NAME]"),
        ("dedup = {}", "dedup", "name a header or field"),
        (r#"dedup = { field = "$.id" }"#, "dedup.field", "payment.id"),
        ("dedup = { message_id = true }", "dedup", "Kafka's records do not have"),
        (r#"dedup = { header = "id", lease = "10ms" }"#, "dedup.lease", "1s"),
        (r#"dedup = { header = "" }"#, "dedup.header", "event-id"),
        (r#"dedup = { header = "id", store = "mysql://:hunter2@db" }"#, "dedup.store", "unknown scheme"),
        (r#"dedup = { header = "id", store = "redis://:hunter2@db:x" }"#, "dedup.store", "bad host or port"),
        (r#"dedup = { header = "id", store = "host=db.local password=hunter2" }"#, "dedup.store", "names no store"),
        (r#"dedup = { header = "id", store = "10.0.0.1:6379" }"#, "dedup.store", "names no store"),
        (r#"dedup = { header = "id", store = "cache.internal" }"#, "dedup.store", "names no store"),
        (r#"dedup = { header = "id", store = "a.db", max_bytes = "1MiB" }"#, "dedup.max_bytes", "remove it"),
        (r#"dedup = { header = "id", ttl = "0s" }"#, "dedup.ttl", "from 1ms"),
        (r#"dedup = { header = "id", max_bytes = 64 }"#, "dedup.max_bytes", "64MiB"),
        (AMQP, "amqp", "remove one"),
        (r#"retry = { schedule = "linear" }"#, "retry.schedule", "`fibonacci`"),
        ("retry = { schedule = 1 }", "retry.schedule", "\"fibonacci\""),
        (r#"retry = { delays = "1s" }"#, "retry.delays", r#"["1s", "1m"]"#),
        (r#"retry = { delays = ["1s", 5] }"#, "retry.delays[1]", "\"30s\""),
        (r#"retry = { delays = ["1s"], delay = "1s" }"#, "retry.delays", "remove `delay`"),
        (r#"retry = { jitter = "some" }"#, "retry.jitter", "\"decorrelated\""),
        (r#"retry = { max_age = "0s" }"#, "retry.max_age", "from 1ms"),
        ("retry = { budget = { floor = 0 } }", "retry.budget.floor", "from 0.0001"),
        ("tenants = { rate = 5 }", "tenants", "key = true"),
        ("tenants = { key = true, concurrency = 0 }", "tenants.concurrency", "from 1"),
        ("batch = { size = 0 }", "batch.size", "from 1"),
        (r#"batch = { wait = "2m" }"#, "batch.wait", "50ms"),
        (r#"batch = { max_bytes = "1GiB" }"#, "batch.max_bytes", "16MiB"),
        (r#"unrouted = "skip""#, "unrouted", "remove one"),
        ("unrouted = true", "unrouted", "\"dead_letter\""),
        (r#"dead_letters.hook = "me:hunter2@db""#, "dead_letters.hook", "http://"),
        (r#"dead_letters.hold_keys = "yes""#, "dead_letters.hold_keys", "true or false"),
        (r#"dead_letters.by_reason.reject = "x""#, "dead_letters.by_reason.reject", "`rejected`"),
        (r#"dead_letters.by_reason.rejected = "orders""#, "dead_letters.by_reason.rejected", "another name"),
        (r#"fallbacks = "http://me:hunter2@db""#, "fallbacks", "[{ http ="),
        (r#"fallbacks = ["http://me:hunter2@db"]"#, "fallbacks[0]", "{ http ="),
        (r#"fallbacks = [{ http.url = "http://db" }, { http.url = "hunter2" }]"#, "fallbacks[1].http.url", "http://"),
        (r#"fallbacks = [{ http.url = "http://db", downstream = "x" }]"#, "fallbacks[0].downstream", "[downstreams."),
        (r#"routes.refunds.http.url = "http://db""#, "routes", "double brackets"),
    ] {
        assert_refused(&[HEADING, KAFKA, HTTP, setting], 4, &format!("consumers.billing.{key}"), remedy);
    }
}

#[test]
fn a_bad_list_of_statuses_is_refused() {
    for (statuses, key, remedy) in [
        ("reject = 404", "reject", "[404]"),
        (r#"reject = [404, "4xx"]"#, "reject[1]", "whole number"),
        ("retry = [99]", "retry", "200 to 599"),
        ("success = [409], reject = [409]", "reject", "as `success` does"),
    ] {
        let http = format!(r#"http = {{ url = "http://db", {statuses} }}"#);
        assert_refused(&[HEADING, KAFKA, &http], 3, &format!("consumers.billing.http.{key}"), remedy);
    }
}

#[test]
fn a_mistake_in_a_route_is_found_in_that_route() {
    const ROUTE: &str = "[[consumers.billing.routes]]";
    const GOOD: [&str; 3] = [r#"name = "b""#, r#"when.key = "k""#, HTTP];
    for (setting, key, remedy) in [
        (r#"name = "a""#, "name", "is taken"),
        (r#"name = "billing""#, "name", "is taken"),
        (r#"name = "a.retry""#, "name", "no dot"),
        ("when = {}", "when", "no condition"),
        (r#"when = { header = "type" }"#, "when.header", "`headers`"),
        ("when = { headers = { v = 2 } }", "when.headers.v", "text in quotes"),
        (r#"when = { headers = { "a.b" = [] } }"#, r#"when.headers."a.b""#, "empty list"),
        ("when = { key = [] }", "when.key", "empty list"),
        (r#"when = { topic = ["orders", "order"] }"#, "when.topic", "use \"orders\""),
        ("when = { key = k }", "when.key", "quotes"),
        (r#"http = { url = "hunter2" }"#, "http.url", "http://"),
        ("retry = { attempts = 0 }", "retry.attempts", "from 1"),
        ("tenants = {}", "tenants", "key = true"),
        (r#"downstream = "bank""#, "downstream", "[downstreams.NAME]"),
        (r#"fallbacks = [{ http.url = "http://db", batch.size = 0 }]"#, "fallbacks[0].batch.size", "from 1"),
    ] {
        let mut lines = vec![HEADING, AMQP, ROUTE, r#"name = "a""#, GOOD[1], HTTP, ROUTE, setting];
        lines.extend(GOOD.into_iter().filter(|good| good[..4] != setting[..4]));
        assert_refused(&lines, 8, &format!("consumers.billing.routes[1].{key}"), remedy);
    }
    let [name, when, http] = GOOD;
    assert_refused(&[HEADING, AMQP, ROUTE, name, when], 3, "consumers.billing.routes[0].http", "is missing");
    let tombstones = [HEADING, AMQP, ROUTE, "when.tombstone = true", name, http];
    assert_refused(&tombstones, 4, "consumers.billing.routes[0].when.tombstone", "only Kafka");
    assert_refused(&[HEADING, AMQP, "batch = {}", ROUTE, name, when, http], 3, "consumers.billing.batch", "to a route");
}

#[test]
fn settings_that_contradict_each_other_are_refused() {
    assert_refused(
        &[HEADING, AMQP, HTTP, "dead_letters.hold_keys = true"],
        4,
        "consumers.billing.dead_letters.hold_keys",
        "`order`",
    );
    assert_refused(
        &["[downstreams.billing]", HEADING, AMQP, HTTP],
        2,
        "consumers.billing",
        "add downstream = \"billing\"",
    );
    let fallback = r#"fallbacks = [{ http.url = "http://db", while_open = true, downstream = "pay" }]"#;
    let shared = ["[downstreams.pay]", HEADING, AMQP, HTTP, r#"downstream = "pay""#, fallback];
    assert_refused(&shared, 6, "consumers.billing.fallbacks[0].downstream", "name another");
}

#[test]
fn the_summary_shows_routes_fallbacks_and_dead_letters_without_secrets() {
    let text = r#"
        downstreams.bank.health_check = "http://me:hunter2@bank/health?hunter2"
        [consumers.billing]
        kafka = { brokers = "127.0.0.1:9092", topics = ["orders"] }
        dead_letters = { by_reason.expired = "late", hold_keys = true, hook = "http://me:hunter2@pager/?hunter2" }
        [[consumers.billing.routes]]
        name = "refunds"
        when = { topic = "orders", headers.type = ["refund", "\u001b"] }
        http.url = "http://me:hunter2@bank/refunds?hunter2"
        batch.size = 20
        fallbacks = [{ http.url = "http://me:hunter2@spare/?hunter2", while_open = true, downstream = "bank" }]"#;
    let config = Config::parse(text).unwrap();
    let expected = [
        "consumer billing: kafka orders",
        r#"  route refunds: topic is "orders", and header type is "refund" or "\u{1b}" -> POST http://bank/refunds in batches of 20"#,
        "    fallback 1, also while the breaker is open -> POST http://spare/ (downstream bank)",
        "  anything else -> dead letter",
        "  dead letters with reason expired -> late",
        "  dead-letter hook -> POST http://pager/",
        "  dead letters hold their keys until released",
        "downstream bank: health check GET http://bank/health",
        "admin server: off",
    ];
    assert_eq!(config.to_string(), expected.join("\n"));
    assert!(!format!("{config:?}").contains("hunter2"));
}

#[test]
fn a_bad_source_is_refused_without_its_secrets() {
    for (source, key, remedy) in [
        (r#"amqp = "amqp://guest:hunter2@db""#, "amqp", "wrong type"),
        (r#"amqp = { url = amqp://guest:hunter2@db, queue = "q" }"#, "amqp.url", "quotes"),
        (r#"amqp = { url = "ampq://guest:hunter2@db", queue = "q" }"#, "amqp.url", "amqp://"),
        (r#"amqp = { url = ["amqp://db", "guest:hunter2@db"], queue = "q" }"#, "amqp.url", "amqp://"),
        (r#"amqp = { url = [], queue = "q" }"#, "amqp.url", "at least one"),
        (r#"amqp = { url = "amqps://db", queue = "q", tls.certificate = "c.pem" }"#, "amqp.tls.key", "is missing"),
        (r#"amqp = { url = "amqp://guest:hunter2@db" }"#, "amqp.queue", "is missing"),
        (r#"kafka = { brokers = "db:9092", topics = [] }"#, "kafka.topics", "topic"),
        (r#"kafka = { brokers = "db:9092", topics = "orders" }"#, "kafka.topics", "a list"),
        (r#"kafka.properties = { sasl.password = [{ a = "hunter2" }] }"#, "kafka.properties.sasl", "use text"),
        (r#"kafka = { brokers = "db:9092", pattern = "*" }"#, "kafka.pattern", "regular expression"),
        (r#"kafka = { brokers = "db:9092", pattern = "t", properties.acks = 1 }"#, "kafka.properties.acks", "remove"),
        (
            r#"kafka = { brokers = "db:9092", topics = ["t"], properties = { "sasl.pasword" = "hunter2" } }"#,
            r#"kafka.properties."sasl.pasword""#,
            "",
        ),
    ] {
        assert_refused(&[HEADING, HTTP, source], 3, &format!("consumers.billing.{key}"), remedy);
    }
}

#[test]
fn a_bad_url_is_refused_without_being_repeated() {
    for (url, remedy) in [
        ("localhost:8080/orders?token=hunter2", "must start with http://"),
        ("ftp://me:hunter2@localhost", "must start with http://"),
        ("http://", "empty host"),
        ("http://me:hunter2@localhost:99999", "port"),
        ("http://me:hunter2/x@localhost", "percent-encode"),
        ("http://me:hunter2@localhost/new orders", "percent-encode"),
    ] {
        let http = format!("http = {{ url = \"{url}\" }}");
        assert_refused(&[HEADING, KAFKA, &http], 3, "consumers.billing.http.url", remedy);
    }
}

#[test]
fn what_is_missing_is_reported_at_its_table() {
    assert_refused(&["", HEADING, HTTP], 2, "consumers.billing", "add kafka =");
    assert_refused(&["", HEADING, KAFKA], 2, "consumers.billing.http", "add a line");
    assert_refused(&["[consumers]"], 1, "consumers", "[consumers.billing]");
    assert_eq!(Config::parse("").unwrap_err().key(), Some("consumers"));
}

#[test]
fn other_tables_are_checked_too() {
    assert_refused(&["[admin]", r#"listen = "9464""#], 2, "admin.listen", "127.0.0.1:9464");
    assert_refused(&["[consumer.billing]"], 1, "consumer", "`consumers`");
    assert_refused(&["[downstreams.pay]", "", "concurrency = 0"], 3, "downstreams.pay.concurrency", "from 1");
    assert_refused(
        &[r#"[downstreams."a.b".breaker]"#, "failures = 0"],
        2,
        r#"downstreams."a.b".breaker.failures"#,
        "1",
    );
    for (setting, key, remedy) in [
        (r#"health_check = "me:hunter2@db""#, "health_check", "http://"),
        (r#"health_check = { url = "hunter2" }"#, "health_check", "text in quotes"),
        (r#"healthcheck = "hunter2""#, "healthcheck", "`health_check`"),
        ("breaker = { failure_rate = 50 }", "breaker.failure_rate", "to 1.0"),
        ("breaker = { min_calls = 5 }", "breaker.min_calls", "add `failure_rate`"),
        ("breaker = { mode = false }", "breaker.mode", "\"disabled\""),
        ("adaptive_concurrency = true", "adaptive_concurrency", "{ floor = 1 }"),
        (r#"adaptive_timeout = { floor = "1m" }"#, "adaptive_timeout.floor", "30s or less"),
    ] {
        assert_refused(&["[downstreams.pay]", setting], 2, &format!("downstreams.pay.{key}"), remedy);
    }
    let misspelt = ["[downstreams.payments]", HEADING, KAFKA, HTTP, r#"downstream = "payment""#];
    assert_refused(&misspelt, 5, "consumers.billing.downstream", "use \"payments\"");
    assert_refused(&[HEADING, KAFKA, HTTP, HEADING], 4, "", "once");
}

#[test]
fn control_characters_in_a_name_are_escaped() {
    let error = Config::parse(&[r#"[consumers."\u001b[2J\n"]"#, KAFKA, HTTP].join("\n")).unwrap_err().to_string();
    assert!(error.contains("printable") && !error.contains(char::is_control), "{error:?}");
}

#[test]
fn a_file_saved_on_windows_reads_the_same_or_is_told_why_not() {
    let clean = [HEADING, KAFKA, HTTP, ""].join("\n");
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    assert_eq!(load(&windows).unwrap().to_string(), load(&clean).unwrap().to_string());
    for text in [&windows, &clean] {
        let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let error = load(utf16).unwrap_err().to_string();
        assert!(error.contains("steadfast.toml, line 1") && error.contains("as UTF-8"), "{error}");
    }
}

#[test]
fn huge_and_deeply_nested_files_are_refused() {
    assert!(load("#".repeat(2 << 20)).unwrap_err().to_string().contains("larger than 1 MiB"));
    load(format!("a = {}", "[".repeat(100_000))).unwrap_err();
    load(format!("a = {}", "{ a = ".repeat(100_000))).unwrap_err();
    load(format!("{}a = 1", "a.".repeat(100_000))).unwrap_err();
}

#[test]
fn no_cut_or_damaged_file_causes_a_panic() {
    let route = r#"routes = [{ name = "r", when.key = ["k"], http.url = "http://db" }]"#;
    let text = [HEADING, KAFKA, "# café", HTTP, r#"retry = { delay = "1s" }"#, route].join("\n");
    for (at, _) in text.char_indices() {
        let _ = Config::parse(&text[..at]);
        for stray in ["\"", "é", "\n", "\\", "]"] {
            let _ = Config::parse(&[&text[..at], stray, &text[at..]].concat());
        }
    }
}
