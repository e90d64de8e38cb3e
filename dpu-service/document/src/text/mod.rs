//! The document as TOML: from saved bytes to the model, with the line of each field, and back to the export.

mod deserializer;
pub(crate) mod export;
mod lines;
mod syntax;

pub(crate) use deserializer::deserialize;
pub use lines::{Error, Lines};
pub(crate) use syntax::{decode, parse_toml};
