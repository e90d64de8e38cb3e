//! From the bytes that an editor saved to a TOML tree.

use toml::de::DeTable;

use super::lines::Error;
use crate::bounds::MAX_DOCUMENT_BYTES;

/// Takes UTF-8, or UTF-16 with a byte order mark, with any line ends. Undecodable bytes become U+FFFD, which
/// does no harm in a comment and is refused in a value.
pub(crate) fn decode(bytes: &[u8]) -> Result<String, Error> {
    if bytes.len() > MAX_DOCUMENT_BYTES {
        let message = format!("the document is larger than the limit of {} MiB", MAX_DOCUMENT_BYTES >> 20);
        return Err(Error { line: None, message });
    }
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// The error never quotes the line, where a secret may have been pasted.
pub(crate) fn parse_toml(text: &str) -> Result<DeTable<'_>, Error> {
    let tree = DeTable::parse(text).map_err(|error| {
        let before = |offset| text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
        let index = error.span().map(|span| before(span.start));
        let source = index.and_then(|index| text.lines().nth(index)).unwrap_or_default();
        let hint = if source.contains('\0') {
            "; the line holds NUL bytes, as UTF-16 without a byte order mark does; save the file as UTF-8"
        } else if source.contains(['“', '”', '‘', '’']) {
            "; replace the typographic quotes with plain ones"
        } else if source.contains(['\u{A0}', '\u{202F}', '\u{200B}', '\u{FEFF}']) {
            "; the line holds a no-break or zero-width space"
        } else if source.starts_with("```") {
            "; remove the Markdown fence"
        } else if error.message().contains("number") {
            "; a value with a unit needs quotes, as in \"1GiB\""
        } else if error.message().contains("escape") {
            "; write a backslash twice, or put the text in single quotes"
        } else {
            ""
        };
        let message = format!("not valid TOML: {}{hint}", error.message().trim_end());
        Error { line: index.map(|index| index + 1), message }
    })?;
    if tree.get_ref().is_empty() {
        // Most likely a truncated file, and applying it would detach every volume.
        let message = "the document is empty; to remove everything, apply one that says `listeners = []`";
        return Err(Error { line: None, message: message.into() });
    }
    Ok(tree.into_inner())
}
