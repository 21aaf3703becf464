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
