//! Who calls, what they may do and see, and the audit log of what they did.

mod audit;
mod authorizer;
mod caller;
mod certificate;
mod tls;
pub(crate) mod view;

pub(crate) use audit::Audit;
pub(crate) use authorizer::{Authorizer, RequiredRole, required_role};
pub(crate) use caller::{Caller, Role, TenantSocket};
pub(crate) use certificate::{ClientCertificate, names_in};
pub(crate) use tls::Tls;
