//! What a file may be called.

use serde::{Deserialize, Serialize};

// limit: store.name-bytes
pub const MAX_NAME_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum NameFault {
    #[error("it is longer than 1,024 bytes")]
    TooLong,
    #[error("it holds a zero byte")]
    ZeroByte,
    #[error("it must be a relative path, with no part that is empty, `.` or `..`")]
    NotRelative,
    #[error("it is not UTF-8")]
    NotText,
    #[error("a folder has it")]
    IsFolder,
    #[error("a file has the name of one of its folders")]
    WithinFile,
}

/// Names become paths when files are fetched, so none may lead out of its folder.
pub fn check_name(name: &str) -> Result<(), NameFault> {
    if name.len() > MAX_NAME_BYTES {
        Err(NameFault::TooLong)
    } else if name.contains('\0') {
        Err(NameFault::ZeroByte)
    } else if name.split('/').any(|part| ["", ".", ".."].contains(&part)) {
        Err(NameFault::NotRelative)
    } else {
        Ok(())
    }
}
