//! The limits of docs/limits.md that take a real service or command to reach.

mod attachments;
mod commands;
mod control;
mod volumes;
