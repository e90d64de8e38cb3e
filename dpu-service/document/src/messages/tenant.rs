//! Tenants and their hosts as messages.

use forebay_control::v1;
use forebay_units::nanos;

use super::field::{AmountField, choice, list, or_empty, table, text, texts};
use super::quota;
use crate::fault::{Fault, InField};
use crate::model::{Burst, Host, Requirement, Tenant, Weight};

impl From<&Tenant> for v1::Tenant {
    fn from(tenant: &Tenant) -> Self {
        Self {
            name: String::new(),
            nqn: tenant.nqn.clone(),
            hosts: tenant.hosts.iter().map(Into::into).collect(),
            uids: tenant.uids.clone(),
            socket: tenant.socket.as_ref().map(|path| path.display().to_string()),
            clients: tenant.clients.clone(),
            require: tenant.require.iter().map(|it| v1::Requirement::from(*it).into()).collect(),
            limit: Some(quota::limits_message(tenant.limit)),
            burst_nanos: Some(nanos(tenant.burst)),
            service_class: quota::class_message(tenant.class).into(),
            weight: Some(tenant.weight.get()),
            reserve: Some(quota::rates_message(tenant.reserve)),
            caps: Some(quota::caps_message(tenant.caps)),
        }
    }
}

impl TryFrom<v1::Tenant> for Tenant {
    type Error = Fault;

    fn try_from(message: v1::Tenant) -> Result<Self, Fault> {
        let default = Self::default();
        Ok(Self {
            nqn: text("nqn", &message.nqn)?.unwrap_or(default.nqn),
            hosts: list("hosts", message.hosts, Host::try_from)?,
            uids: message.uids,
            socket: text("socket", &message.socket.unwrap_or_default())?,
            clients: texts("clients", message.clients)?,
            require: list("require", message.require, read_requirement)?,
            limit: table("limit", message.limit, quota::read_limits)?,
            burst: Burst::read("burst", message.burst_nanos)?.unwrap_or(default.burst),
            class: quota::read_class(message.service_class).in_field("class")?,
            weight: Weight::read("weight", message.weight)?.unwrap_or(default.weight),
            reserve: table("reserve", message.reserve, quota::read_rates)?,
            caps: table("caps", message.caps, quota::read_caps)?,
        })
    }
}

impl From<&Host> for v1::Host {
    fn from(host: &Host) -> Self {
        Self {
            nqn: host.nqn.clone(),
            tls_key: or_empty(&host.tls_key),
            dhchap_key: or_empty(&host.dhchap_key),
            dhchap_ctrl_key: or_empty(&host.dhchap_ctrl_key),
        }
    }
}

impl TryFrom<v1::Host> for Host {
    type Error = Fault;

    fn try_from(message: v1::Host) -> Result<Self, Fault> {
        Ok(Self {
            nqn: text("nqn", &message.nqn)?.unwrap_or_default(),
            tls_key: text("tls_key", &message.tls_key)?,
            dhchap_key: text("dhchap_key", &message.dhchap_key)?,
            dhchap_ctrl_key: text("dhchap_ctrl_key", &message.dhchap_ctrl_key)?,
        })
    }
}

impl From<Requirement> for v1::Requirement {
    fn from(requirement: Requirement) -> Self {
        match requirement {
            Requirement::Direct => Self::Direct,
            Requirement::Tls => Self::Tls,
            Requirement::Dhchap => Self::Dhchap,
        }
    }
}

fn read_requirement(number: i32) -> Result<Requirement, Fault> {
    match choice(number)? {
        v1::Requirement::Direct => Ok(Requirement::Direct),
        v1::Requirement::Tls => Ok(Requirement::Tls),
        v1::Requirement::Dhchap => Ok(Requirement::Dhchap),
        v1::Requirement::Unspecified => Err(Fault::here("must be \"direct\", \"tls\" or \"dhchap\"")),
    }
}
