//! Which role may call which method. No I/O.

/// The least role that a method takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RequiredRole {
    /// Open to all who can connect, or it checks the tenant that its message names.
    Nothing,
    /// It shows a tenant only its own.
    Tenant,
    Viewer,
    Admin,
}

/// A method that is not named here is for admins.
pub(crate) fn required_role(path: &str) -> RequiredRole {
    match path.strip_prefix('/').and_then(|path| path.split_once('/')).unwrap_or_default() {
        (
            "forebay.v1.AttachService"
            | "grpc.health.v1.Health"
            | "grpc.reflection.v1.ServerReflection"
            | "grpc.reflection.v1alpha.ServerReflection",
            _,
        ) => RequiredRole::Nothing,
        ("forebay.v1.ControlService", "Status" | "Activity" | "WatchStatistics")
        | ("forebay.v1.ConfigService", "GetTenant" | "ListTenants" | "GetVolume" | "ListVolumes") => {
            RequiredRole::Tenant
        }
        ("forebay.v1.ControlService", "Export" | "WatchEvents")
        | (
            "forebay.v1.ConfigService",
            "GetListener" | "ListListeners" | "GetPool" | "ListPools" | "GetSettings",
        ) => RequiredRole::Viewer,
        _ => RequiredRole::Admin,
    }
}
