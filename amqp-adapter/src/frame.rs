//! Makes a copy's properties fit in one frame, since AMQP cannot split them.

use std::borrow::Cow;

use lapin::BasicProperties;
use lapin::protocol::basic::gen_properties;
use lapin::types::generation::gen_field_table;
use lapin::types::parsing::parse_field_table;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use steadfast::adapter::HEADER_PREFIX;

use crate::record::Content;
use crate::topology::text;

/// Marks a copy whose body starts with its headers, as an AMQP field table.
pub(crate) const PACKED: &str = "steadfast-packed";
const ERROR: &str = "steadfast-error";
/// A frame's own bytes, and the class, weight and body size that come before the properties.
const FRAMING: usize = 20;
/// Room for the `x-death` and its companions that a delay queue adds, with the longest queue names.
const DELAY_RESERVE: usize = 1792;
/// Room for the counts that a quorum queue adds on delivery.
const DELIVERY_RESERVE: usize = 64;
/// When room is short these diagnostics go last, from the end of the list.
const MOST_NEEDED: [&str; 6] = [
    "steadfast-format",
    "steadfast-reason",
    "steadfast-origin-routing-key",
    "steadfast-origin-exchange",
    "steadfast-origin",
    "steadfast-attempts",
];

/// Properties and a body.
type Fitted<'a> = Option<(BasicProperties, Cow<'a, [u8]>)>;
type Headers = Vec<(ShortString, AMQPValue)>;

/// A retry needs all its headers, so if they do not fit they are packed.
pub(crate) fn fit_retry(properties: BasicProperties, payload: &[u8], frame_max: usize) -> Fitted<'_> {
    if size(&properties)? + DELAY_RESERVE <= frame_max {
        return Some((properties, payload.into()));
    }
    let body = pack(properties.headers().as_ref()?, payload)?;
    Some((properties.with_headers(table([(PACKED.into(), text("headers"))])), body.into()))
}

/// A dead letter is for any client to read, so its diagnostics give way first. It is packed only if the original's
/// headers alone are too large, and `may_pack` says that it goes to the consumer's own queue.
pub(crate) fn fit_dead_letter(
    properties: BasicProperties,
    payload: &[u8],
    frame_max: usize,
    may_pack: bool,
) -> Fitted<'_> {
    if size(&properties)? + DELIVERY_RESERVE <= frame_max {
        return Some((properties, payload.into()));
    }
    let headers = properties.headers().as_ref()?.inner().clone().into_iter();
    let (diagnostics, original): (Headers, Headers) =
        headers.partition(|(name, _)| name.as_str().starts_with(HEADER_PREFIX));
    let mut properties = properties.with_headers(table(original));
    let mut body = Cow::from(payload);
    if size(&properties)? > frame_max {
        body = pack(properties.headers().as_ref().filter(|_| may_pack)?, payload)?.into();
        properties = properties.with_headers(table([(PACKED.into(), text("headers"))]));
    }
    let room = frame_max.saturating_sub(size(&properties)? + DELIVERY_RESERVE);
    let mut headers = properties.headers().clone()?;
    for (name, value) in shrink(diagnostics, room) {
        headers.insert(name, value);
    }
    Some((properties.with_headers(headers), body))
}

/// Undoes the packing of a retry. A message that only claims to be packed is left as it is.
pub(crate) fn unpack(content: Content) -> Content {
    let parsed = content.header(PACKED).and_then(|_| parse_field_table(&content.payload[..]).ok());
    let Some((payload, headers)) = parsed else { return content };
    Content { payload: payload.to_vec(), properties: content.properties.with_headers(headers), ..content }
}

/// As many as fit in `room`, by need. The error text comes last, and is cut to what is left.
fn shrink(mut diagnostics: Headers, mut room: usize) -> Headers {
    diagnostics.sort_by_key(|(name, _)| {
        (name.as_str() == ERROR, MOST_NEEDED.iter().position(|it| *it == name.as_str()).unwrap_or(usize::MAX))
    });
    let fit = |(name, mut value): (ShortString, AMQPValue)| {
        if name.as_str() == ERROR {
            let error = value.as_long_string()?.to_string();
            let length = room.checked_sub(field_size(&name, &text(""))?)?;
            value = text(error.get(..error.floor_char_boundary(length))?);
        }
        room = room.checked_sub(field_size(&name, &value)?)?;
        Some((name, value))
    };
    diagnostics.into_iter().filter_map(fit).collect()
}

fn pack(headers: &FieldTable, payload: &[u8]) -> Option<Vec<u8>> {
    let mut body = gen_field_table(headers)(Vec::new().into()).ok()?.write;
    body.extend_from_slice(payload);
    Some(body)
}

/// The size of the frame that holds these properties.
fn size(properties: &BasicProperties) -> Option<usize> {
    Some(FRAMING + gen_properties(properties)(Vec::new().into()).ok()?.write.len())
}

fn field_size(name: &ShortString, value: &AMQPValue) -> Option<usize> {
    Some(pack(&table([(name.clone(), value.clone())]), &[])?.len() - size_of::<u32>())
}

fn table(fields: impl IntoIterator<Item = (ShortString, AMQPValue)>) -> FieldTable {
    fields.into_iter().collect::<std::collections::BTreeMap<_, _>>().into()
}

#[cfg(test)]
mod tests {
    use steadfast::Origin;
    use steadfast::adapter::{Cause, Reason, RetryState};

    use super::*;
    use crate::copy;

    const FRAME_MAX: usize = 4096;

    fn padded(length: usize) -> Content {
        let headers = table([("pad".into(), text(&"x".repeat(length))), (PACKED.into(), text("another's"))]);
        let properties = BasicProperties::default().with_delivery_mode(2).with_headers(headers);
        Content { exchange: "shop".into(), routing_key: "paid".into(), properties, payload: b"\0\0\0\0body".into() }
    }

    #[test]
    fn a_packed_retry_of_format_1_reads_and_writes_as_stored() {
        let stored = b"\0\0\0\x98\
            \x0fsteadfast-retryF\0\0\0\x76\
                \x08attemptsS\0\0\0\x112,1,3,9,0,12345,0\
                \x03duel\0\0\x01\xa3\x18\x5c\x50\0\
                \x08exchangeS\0\0\0\x04shop\
                \x06formatl\0\0\0\0\0\0\0\x01\
                \x07headersF\0\0\0\0\
                \x0brouting-keyS\0\0\0\x0aorder.paid\
            \x06tenantS\0\0\0\x01a\
            body";
        let persistent = BasicProperties::default().with_delivery_mode(2);
        let marked = persistent.clone().with_headers(table([("steadfast-packed".into(), text("headers"))]));

        let (original, state) =
            copy::restore(Content { properties: marked.clone(), payload: stored.into(), ..Content::default() });

        let properties = persistent.with_headers(table([("tenant".into(), text("a"))]));
        let (exchange, routing_key) = ("shop".into(), "order.paid".into());
        assert_eq!(original, Content { exchange, routing_key, properties, payload: b"body".into() });
        assert_eq!((state.attempts.spent(), state.due), (3, 1_800_000_000_000));
        assert_eq!(fit_retry(copy::retry(&original, state), b"body", 0), Some((marked, stored.into())));
    }

    #[test]
    fn a_retry_fits_and_comes_back_whole_whatever_the_size_of_its_headers() {
        for original in (0..FRAME_MAX + 200).step_by(7).map(padded) {
            let retry = copy::retry(&original, RetryState::default());
            let (properties, body) = fit_retry(retry, &original.payload, FRAME_MAX).unwrap();
            assert!(size(&properties).unwrap() + DELAY_RESERVE <= FRAME_MAX);
            assert_eq!(copy::restore(Content { properties, payload: body.into(), ..Content::default() }).0, original);
        }
    }

    #[test]
    fn a_dead_letter_fits_and_is_packed_only_if_the_original_does_not() {
        let cause = Cause { reason: Reason::Rejected, attempts: 1, error: "é".repeat(512) };
        let origin = Origin { source: "orders", partition: None, offset: None };
        // The frame, the flags, the delivery mode, the table's length, and the name and length of "pad".
        let longest = FRAME_MAX - FRAMING - 2 - 1 - 4 - 9;
        for length in 2500..FRAME_MAX + 10 {
            let original = padded(length);
            let letter = || copy::dead_letter(&original, &cause, "billing", origin);
            let (properties, body) = fit_dead_letter(letter(), &original.payload, FRAME_MAX, true).unwrap();
            assert!(size(&properties).unwrap() <= FRAME_MAX);
            assert_eq!(fit_dead_letter(letter(), b"", FRAME_MAX, false).is_some(), length <= longest);
            let stored = Content { properties, payload: body.into(), ..Content::default() };
            assert_eq!(stored.header(PACKED).is_some(), length > longest);
            assert!(stored.header("steadfast-reason").is_some() || (longest - 120..=longest).contains(&length));
            let stored = unpack(stored);
            assert_eq!((stored.header("pad"), &stored.payload), (original.header("pad"), &original.payload));
        }
    }

    #[test]
    fn a_damaged_packing_is_left_as_it_is() {
        for payload in [&b""[..], b"\xff\xff\xff\xffbody", b"\0\0\0\x03\x01a?body"] {
            let content = Content { payload: payload.into(), ..padded(0) };
            assert_eq!(unpack(content.clone()), content);
        }
    }
}
