//! The stored forms of a retry and of a dead letter.

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use steadfast::Origin;
use steadfast::adapter::{Attempts, Cause, HEADER_PREFIX, RetryState};

use crate::frame::{self, PACKED};
use crate::record::Content;
use crate::topology::text;

pub(crate) const DELIVERY_COUNT: &str = "x-delivery-count";
const RETRY: &str = "steadfast-retry";
const FORMAT: i64 = 1;
const PERSISTENT: u8 = 2;

/// Headers that the broker acts on or rewrites on the way through a delay queue.
fn is_active(name: &str) -> bool {
    matches!(name, "CC" | "BCC" | "x-death" | "x-acquired-count" | DELIVERY_COUNT | RETRY | PACKED)
        || name.starts_with("x-first-death-")
        || name.starts_with("x-last-death-")
}

/// The original properties with these headers, less those that could make the broker expire or refuse a copy.
fn with_headers(original: &BasicProperties, headers: FieldTable) -> BasicProperties {
    type Setter = fn(BasicProperties, ShortString) -> BasicProperties;
    let texts: [(_, Setter); 8] = [
        (original.content_type(), BasicProperties::with_content_type),
        (original.content_encoding(), BasicProperties::with_content_encoding),
        (original.correlation_id(), BasicProperties::with_correlation_id),
        (original.reply_to(), BasicProperties::with_reply_to),
        (original.message_id(), BasicProperties::with_message_id),
        (original.kind(), BasicProperties::with_type),
        (original.app_id(), BasicProperties::with_app_id),
        (original.cluster_id(), BasicProperties::with_cluster_id),
    ];
    let mut copy = BasicProperties::default().with_headers(headers).with_delivery_mode(PERSISTENT);
    for (value, set) in texts {
        copy = value.iter().cloned().fold(copy, set);
    }
    copy = original.priority().iter().copied().fold(copy, BasicProperties::with_priority);
    original.timestamp().iter().copied().fold(copy, BasicProperties::with_timestamp)
}

/// What a copy cannot carry in its usual place.
fn displaced(content: &Content) -> impl Iterator<Item = (&'static str, &ShortString)> {
    let (user, expiration) = (content.properties.user_id().as_ref(), content.properties.expiration().as_ref());
    [
        ("exchange", Some(&content.exchange)),
        ("routing-key", Some(&content.routing_key)),
        ("user-id", user),
        ("expiration", expiration),
    ]
    .into_iter()
    .filter_map(|(name, value)| Some((name, value?)))
}

/// A retry's properties. One table holds its state and all that was displaced.
pub(crate) fn retry(content: &Content, state: RetryState) -> BasicProperties {
    let (mut headers, mut kept, mut table) = (FieldTable::default(), FieldTable::default(), FieldTable::default());
    for (name, value) in content.headers().filter(|(name, _)| name.as_str() != DELIVERY_COUNT) {
        if is_active(name.as_str()) { &mut kept } else { &mut headers }.insert(name.clone(), value.clone());
    }
    table.insert("format".into(), AMQPValue::LongLongInt(FORMAT));
    table.insert("due".into(), AMQPValue::LongLongInt(state.due.try_into().unwrap_or(i64::MAX)));
    table.insert("attempts".into(), text(&state.attempts.to_string()));
    table.insert("headers".into(), AMQPValue::FieldTable(kept));
    for (name, value) in displaced(content) {
        table.insert(name.into(), text(value.as_str()));
    }
    headers.insert(RETRY.into(), AMQPValue::FieldTable(table));
    with_headers(&content.properties, headers)
}

/// Turns a message from the due queue back into the original. One that someone else put there starts afresh.
pub(crate) fn restore(content: Content) -> (Content, RetryState) {
    let content = frame::unpack(content);
    let Some(table) = content.header(RETRY).and_then(AMQPValue::as_field_table).map(FieldTable::inner) else {
        return (content, RetryState::default());
    };
    let field = |name: &str| std::str::from_utf8(table.get(name)?.as_long_string()?.as_bytes()).ok();
    let short = |name: &str| ShortString::try_new(field(name)?).ok();
    let mut headers = table.get("headers").and_then(AMQPValue::as_field_table).cloned().unwrap_or_default();
    for (name, value) in content.headers().filter(|(name, _)| !is_active(name.as_str())) {
        headers.insert(name.clone(), value.clone());
    }
    let mut properties = with_headers(&content.properties, headers);
    properties = short("user-id").into_iter().fold(properties, BasicProperties::with_user_id);
    properties = short("expiration").into_iter().fold(properties, BasicProperties::with_expiration);
    let state = RetryState {
        attempts: field("attempts").and_then(Attempts::parse).unwrap_or_default(),
        due: table.get("due").and_then(|due| due.as_long_long_int()?.try_into().ok()).unwrap_or(0),
    };
    let (exchange, routing_key) = (short("exchange").unwrap_or_default(), short("routing-key").unwrap_or_default());
    (Content { exchange, routing_key, properties, payload: content.payload }, state)
}

/// A dead letter's properties.
pub(crate) fn dead_letter(content: &Content, cause: &Cause, consumer: &str, origin: Origin<'_>) -> BasicProperties {
    let mut headers = FieldTable::default();
    for (name, value) in content.headers() {
        let name = match name.as_str() {
            "CC" => "steadfast-origin-cc".into(),
            "BCC" | DELIVERY_COUNT => continue,
            other if other.starts_with(HEADER_PREFIX) => continue,
            _ => name.clone(),
        };
        headers.insert(name, value.clone());
    }
    for (name, value) in cause.headers(consumer, origin) {
        headers.insert(name.into(), text(&value));
    }
    for (name, value) in displaced(content) {
        headers.insert(format!("steadfast-origin-{name}").into(), text(value.as_str()));
    }
    with_headers(&content.properties, headers)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table<const N: usize>(fields: [(&str, AMQPValue); N]) -> FieldTable {
        let mut table = FieldTable::default();
        for (name, value) in fields {
            table.insert(name.into(), value);
        }
        table
    }

    #[test]
    fn format_1_reads_and_writes_as_stored() {
        let sent = [("CC", text("audit")), ("steadfast-retry", text("another's")), ("x-death", text("old"))];
        let stored_state = table([
            ("format", AMQPValue::LongLongInt(1)),
            ("due", AMQPValue::LongLongInt(1_800_000_000_000)),
            ("attempts", text("2,1,3,9,0,12345,0")),
            ("headers", AMQPValue::FieldTable(table(sent.clone()))),
            ("exchange", text("shop")),
            ("routing-key", text("order.paid")),
            ("user-id", text("web")),
            ("expiration", text("60000")),
        ]);
        let plain = BasicProperties::default().with_delivery_mode(2).with_message_id("m1".into()).with_priority(3);
        let mut headers = table([("tenant", text("a")), (RETRY, AMQPValue::FieldTable(stored_state))]);
        let stored = plain.clone().with_headers(headers.clone());
        headers.insert("x-death".into(), text("added by the delay queue"));
        headers.insert("x-first-death-queue".into(), text("likewise"));
        let delivered = Content { properties: plain.clone().with_headers(headers), ..Content::default() };

        let (original, state) = restore(delivered);

        let mut headers = table(sent);
        headers.insert("tenant".into(), text("a"));
        let properties = plain.with_headers(headers).with_user_id("web".into()).with_expiration("60000".into());
        let (exchange, routing_key) = ("shop".into(), "order.paid".into());
        assert_eq!(original, Content { exchange, routing_key, properties, payload: vec![] });
        assert_eq!((state.attempts.spent(), state.due), (3, 1_800_000_000_000));
        assert_eq!(retry(&original, state), stored);
    }

    #[test]
    fn damaged_state_means_due_now_with_fresh_attempts() {
        let damaged = table([("due", AMQPValue::LongLongInt(-5)), ("attempts", text("-1")), ("headers", text(""))]);
        for value in [text("junk"), AMQPValue::FieldTable(damaged)] {
            let properties = BasicProperties::default().with_headers(table([(RETRY, value)]));
            let (_, state) = restore(Content { properties, ..Content::default() });
            assert_eq!(state, RetryState::default());
        }
    }
}
