//! Which role may call which method. A call is judged before its message is read and after, a change again
//! when its turn comes, and a stream for each message.

use crate::access::caller::{Caller, Role};
use crate::{Error, Service};

/// The least role that a method takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    /// Open to all who can connect, or it checks the tenant that its message names.
    Nothing,
    /// It shows a tenant only its own.
    Tenant,
    Viewer,
    Admin,
}

/// A method that is not named here is for admins.
pub(crate) fn need(path: &str) -> Need {
    match path.strip_prefix('/').and_then(|path| path.split_once('/')).unwrap_or_default() {
        (
            "forebay.v1.AttachService"
            | "grpc.health.v1.Health"
            | "grpc.reflection.v1.ServerReflection"
            | "grpc.reflection.v1alpha.ServerReflection",
            _,
        ) => Need::Nothing,
        ("forebay.v1.ControlService", "Status" | "Activity" | "WatchStatistics")
        | ("forebay.v1.ConfigService", "GetTenant" | "ListTenants" | "GetVolume" | "ListVolumes") => {
            Need::Tenant
        }
        ("forebay.v1.ControlService", "Export" | "WatchEvents")
        | (
            "forebay.v1.ConfigService",
            "GetListener" | "ListListeners" | "GetPool" | "ListPools" | "GetSettings",
        ) => Need::Viewer,
        _ => Need::Admin,
    }
}

/// Gives the caller's role at this moment, if it has one.
pub(crate) fn judge(service: &Service, caller: &Caller, need: Need) -> Result<Option<Role>, Error> {
    if let (Caller::Certificate(holder), Some(tls)) = (caller, service.tls.get()) {
        tls.verify(holder)?;
    }
    match (caller.role(&service.live().state.document), need) {
        (role, Need::Nothing) => Ok(role.ok()),
        (Ok(Role::Viewer), Need::Admin) => Err(caller.denied("may only view")),
        (Ok(Role::Tenants(_)), Need::Viewer | Need::Admin) => {
            Err(caller.denied("may only attach and see its tenant's own"))
        }
        (role, _) => role.map(Some),
    }
}

/// As [`judge`], and logs a denial.
pub(crate) fn admit(
    service: &Service,
    caller: &Caller,
    method: &str,
    need: Need,
) -> Result<Option<Role>, Error> {
    judge(service, caller, need).inspect_err(|error| service.audit.turned_away(caller, method, error))
}
