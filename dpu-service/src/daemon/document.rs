//! Reads the document that `--apply` or a command names.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use forebay_control::v1::ApplyRequest;
use forebay_document::MAX_DOCUMENT_BYTES;

/// The request that applies the file at `path`, or standard input for `-`.
pub fn read_document(path: &Path) -> Result<ApplyRequest> {
    let read = || {
        let source: Box<dyn Read> =
            if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        let mut document = Vec::new();
        // One byte more than the limit, for the parser to refuse.
        source.take(MAX_DOCUMENT_BYTES as u64 + 1).read_to_end(&mut document)?;
        // A pipe lies in no folder of the user's. A link's own folder counts, not that of its target.
        let is_stream = path == "-" || !path.is_file() || path.starts_with("/dev/stdin");
        let folder = path.parent().filter(|folder| !is_stream && !folder.as_os_str().is_empty());
        io::Result::Ok((document, folder.unwrap_or(Path::new(".")).canonicalize()?))
    };
    let (document, folder) = read().with_context(|| format!("cannot read {path:?}"))?;
    let folder =
        folder.into_os_string().into_string().map_err(|folder| anyhow!("{folder:?} is not UTF-8"))?;
    Ok(ApplyRequest { document, folder, ..ApplyRequest::default() })
}
