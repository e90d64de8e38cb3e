//! A writer's right to its slice of a namespace, which is an NVMe registration. Nothing here does I/O.
//!
//! Each process has a host identifier of its own for each slice. That and its key say where the slice lies
//! and whether it is being written. The registration stays while the service is stopped.

pub(super) mod report;
pub(super) mod request;
mod rmw_gate;
pub(super) mod rules;
mod state;

pub(crate) use report::{Entry, Process, ReservationReport, Writer};
pub(crate) use request::{RegistrationError, RegistrationRequest, Takeover};
pub(crate) use rules::{Applicant, Step};
pub(crate) use state::Registration;
