//! Who calls, what they may do and see, and the audit log of what they did.

mod audit;
mod authorizer;
mod caller;
pub(crate) mod certificate;
pub(crate) mod policy;
pub(crate) mod tls;
pub(crate) mod view;

pub(crate) use audit::Audit;
pub(crate) use authorizer::Authorizer;
pub(crate) use caller::{Caller, Role, TenantSocket};
