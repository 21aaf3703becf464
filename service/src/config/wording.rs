//! Rewords the parser's and serde's errors, to give a remedy and to leave out the value, which may be a secret.

use super::{Mistake, Step};

pub(super) fn syntax(message: &str, line: &str) -> String {
    let remedy = line.chars().find_map(mistyped).unwrap_or(if message.contains("duplicate") {
        "give each key and table once"
    } else {
        "write key = value, with text, durations and sizes in \"quotes\", and close each quote and bracket"
    });
    format!("is not valid TOML ({message}); {remedy}")
}

/// Characters that pasting or saving brings in, for which the parser's message alone would puzzle.
fn mistyped(character: char) -> Option<&'static str> {
    Some(match character {
        '“' | '”' | '„' | '‘' | '’' | '«' | '»' => "replace the curly quotes with straight ones (\")",
        '\u{a0}' | '\u{2000}'..='\u{200d}' | '\u{202f}' | '\u{2060}' | '\u{3000}' => {
            "the line holds a non-breaking or invisible space; type it again with plain spaces"
        }
        '`' => "remove the backticks or the Markdown fence; text goes in straight quotes (\")",
        '\0' => "the file holds NUL bytes, as UTF-16 does; save it as UTF-8",
        '\r' => "the file's lines end in CR alone; save it with LF or CRLF",
        _ => return None,
    })
}

pub(super) fn mismatch(mut path: Vec<Step>, message: &str) -> Mistake {
    let key = match path.last() {
        Some(Step::Key(key)) => key.as_str(),
        _ => "",
    };
    // The last one, since the value that comes before may hold these words too.
    let expected = message.rsplit_once(", expected ").map(|(_, expected)| in_toml_terms(key, expected));
    let problem = if let Some(field) = message.strip_prefix("missing field ") {
        path.push(field.trim_matches('`').into());
        "is missing; add it".to_owned()
    } else if key == "by_reason"
        && let Some((reason, expected)) =
            message.strip_prefix("unknown variant `").and_then(|rest| rest.rsplit_once("`, expected "))
    {
        // Serde's path leaves out a key that is an unknown variant.
        path.push(reason.into());
        format!("is not a known reason; use {expected}")
    } else if let Some(expected) = expected {
        if message.starts_with("unknown field") {
            // The library's table does not know of the key that is read beside it.
            let in_downstream = matches!(&path[..], [Step::Key(section), _, _] if section == "downstreams");
            format!("is not a known key; use {expected}{}", if in_downstream { ", `health_check`" } else { "" })
        } else if message.starts_with("invalid type") {
            format!("has the wrong type; use {expected}")
        } else {
            format!("is not a valid value; use {expected}")
        }
    } else if let Some(choices) = choices(key) {
        format!("has the wrong type; use {choices}")
    } else {
        format!("is not valid: {message}")
    };
    Mistake { path, problem }
}

/// The parser does not list these when the value is not text.
fn choices(key: &str) -> Option<&'static str> {
    Some(match key {
        "order" => r#""key", "partition" or "none""#,
        "unrouted" => r#""dead_letter" or "skip""#,
        "schedule" => r#""exponential", "fixed" or "fibonacci""#,
        "mode" => r#""normal", "forced_open", "disabled" or "metrics_only""#,
        _ => return None,
    })
}

fn list_for(key: &str) -> &'static str {
    match key {
        "routes" => "a list of tables, each under a heading in double brackets, such as [[consumers.billing.routes]]",
        "fallbacks" => r#"a list of tables, such as [{ http = { url = "http://127.0.0.1:8081/orders" } }]"#,
        "delays" => r#"a list, such as ["1s", "1m"]"#,
        "success" | "retry" | "unavailable" | "reject" | "malformed" | "slow_down" | "retry_after" => {
            "a list of statuses, such as [404]"
        }
        _ => r#"a list, such as ["orders"]"#,
    }
}

fn in_toml_terms<'a>(key: &str, expected: &'a str) -> &'a str {
    match expected {
        "u8" | "u16" | "u32" | "u64" | "usize" => "a positive whole number in range, without quotes",
        "f32" | "f64" => "a number, without quotes",
        "a string" => "text in quotes",
        "a boolean" => "true or false, without quotes",
        "a sequence" => list_for(key),
        "a map" => "a table",
        "a duration" => "a duration in quotes, such as \"500ms\", \"30s\" or \"5m\"",
        size if size.contains("byte size") => "a size, such as \"32MiB\"",
        other => other,
    }
}
