//! The TOML document that configures a service.
