//! The rules that span fields or objects, as far as they can be checked without opening anything.

use std::collections::HashMap;
use std::ops::Range;

use crate::table::suggestion;
use crate::units::format_size;
use crate::{Backend, Cipher, Document, Fabric, Fault, Tenant, Volume};

impl Document {
    /// [`crate::parse`] has done this. Do it again after changing a document, as by assigning NSIDs.
    pub fn check(&self) -> Result<(), Fault> {
        self.check_subsystems()?;
        for (name, volume) in &self.volumes {
            self.check_tenants_of(name, volume)?;
            check_storage(name, volume)?;
        }
        self.check_identifiers()?;
        self.check_slices()
    }

    fn check_subsystems(&self) -> Result<(), Fault> {
        let mut owners = HashMap::new();
        for (name, tenant) in &self.tenants {
            if let Some(other) = owners.insert(&tenant.nqn, name) {
                // Point at the one that wrote the NQN out.
                let by_default = tenant.nqn == Tenant::default_nqn(name);
                let (name, other) = if by_default { (other, name) } else { (name, other) };
                return Err(Fault::in_tenant(name, "nqn", format!("is also the NQN of tenant {other:?}")));
            }
        }
        Ok(())
    }

    fn check_tenants_of(&self, name: &str, volume: &Volume) -> Result<(), Fault> {
        for (index, tenant) in volume.tenants().enumerate() {
            let field = if index == 0 { "tenant" } else { "readers" };
            if !self.tenants.contains_key(tenant) {
                let hint = suggestion(tenant, self.tenants.keys().map(String::as_str))
                    .unwrap_or_else(|| "define it in a [tenants.NAME] table".into());
                return Err(Fault::in_volume(name, field, format!("there is no tenant {tenant:?}; {hint}")));
            }
            if index > 0 && *tenant == volume.tenant {
                return Err(Fault::in_volume(
                    name,
                    field,
                    format!("{tenant:?} owns the volume; leave it out"),
                ));
            }
        }
        Ok(())
    }

    fn check_identifiers(&self) -> Result<(), Fault> {
        let (mut nsids, mut uuids) = (HashMap::new(), HashMap::new());
        for (name, volume) in &self.volumes {
            for (tenant, nsid) in volume.tenants().filter_map(|tenant| Some((tenant, volume.nsid?))) {
                if let Some(other) = nsids.insert((tenant, nsid), name) {
                    let message = format!("tenant {tenant:?} already sees volume {other:?} as NSID {nsid}");
                    return Err(Fault::in_volume(name, "nsid", message));
                }
            }
            if let Some(other) = volume.uuid.and_then(|uuid| uuids.insert(uuid, name)) {
                return Err(Fault::in_volume(name, "uuid", format!("is also the UUID of volume {other:?}")));
            }
        }
        Ok(())
    }

    /// Only finds back ends that are spelled alike. The service checks again, by what they really are.
    fn check_slices(&self) -> Result<(), Fault> {
        let mut slices: HashMap<String, Vec<(&String, Range<u64>)>> = HashMap::new();
        for (name, volume) in &self.volumes {
            let places = match &volume.backend {
                Backend::Ram => Vec::new(),
                Backend::File(_) => vec![volume.backend.to_string()],
                Backend::Remote(paths) => paths.iter().map(ToString::to_string).collect(),
            };
            let start = volume.offset_bytes;
            let end = volume.size_bytes.map_or(u64::MAX, |size| start.saturating_add(size));
            for place in places {
                let taken = slices.entry(place).or_default();
                if let Some((other, _)) =
                    taken.iter().find(|(_, slice)| slice.start < end && start < slice.end)
                {
                    let message = format!(
                        "overlaps volume {other:?} on their back end; give each an `offset` and `size` of its own"
                    );
                    return Err(Fault::in_volume(
                        name,
                        if start > 0 { "offset" } else { "backend" },
                        message,
                    ));
                }
                taken.push((name, start..end));
            }
        }
        Ok(())
    }
}

fn check_storage(name: &str, volume: &Volume) -> Result<(), Fault> {
    let fault = |field, message: &str| Err(Fault::in_volume(name, field, message));
    // Only a headerless volume on a device can have smaller blocks, and opening it will tell.
    let block = if volume.cipher == Cipher::None && volume.backend != Backend::Ram { 512 } else { 4096 };
    for (field, bytes) in [("size", volume.size_bytes.unwrap_or(0)), ("offset", volume.offset_bytes)] {
        if !bytes.is_multiple_of(block) {
            let next = format_size(bytes.next_multiple_of(4096));
            return fault(
                field,
                &format!("is not a whole number of blocks; use MiB or GiB, or write {next}"),
            );
        }
    }
    match &volume.backend {
        Backend::Ram if volume.size_bytes.is_none() => {
            fault("size", "is missing; ram: has no size of its own")
        }
        Backend::Ram if volume.offset_bytes > 0 => fault("offset", "cannot be used with ram:"),
        Backend::Ram if volume.read_only => fault("read_only", "would leave a ram: volume empty for good"),
        Backend::Ram | Backend::File(_) if volume.fabric != Fabric::default() => {
            fault("fabric", "applies only to NVMe-oF back ends")
        }
        _ if volume.read_only && volume.scratch => fault("scratch", "cannot be combined with `read_only`"),
        _ => Ok(()),
    }
}
