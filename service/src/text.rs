use base64::prelude::{BASE64_STANDARD, Engine};

/// Bytes for a pair of JSON fields: as text if they are UTF-8, and always as base64.
pub(crate) fn text_and_base64(bytes: Option<&[u8]>) -> (Option<&str>, Option<String>) {
    (bytes.and_then(|bytes| str::from_utf8(bytes).ok()), bytes.map(|bytes| BASE64_STANDARD.encode(bytes)))
}

/// Escapes what could break a line or drive a terminal, and leaves all other text as it is.
pub(crate) fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '"' | '\'' | '\\' => escaped.push(character),
            _ if character.is_alphanumeric() => escaped.push(character),
            _ => escaped.extend(character.escape_debug()),
        }
    }
    escaped
}
