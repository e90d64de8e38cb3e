//! The rules that span fields or objects, as far as they can be checked without opening anything.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use crate::table::suggestion;
use crate::units::format_size;
use crate::{Backend, Cipher, Document, Fabric, Fault, Tenant, Volume};

impl Document {
    /// [`crate::parse`] has done this. Do it again after changing a document, as by assigning NSIDs.
    pub fn check(&self) -> Result<(), Fault> {
        self.check_subsystems()?;
        self.check_access()?;
        self.check_sockets()?;
        for (name, volume) in &self.volumes {
            self.check_tenants_of(name, volume)?;
            check_storage(name, volume)?;
        }
        self.check_identifiers()?;
        self.check_security()?;
        self.check_scheduling()?;
        self.check_slices(|_, size_bytes| size_bytes)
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

    /// Refuses overlaps, where a volume of some size takes `stored_bytes` of its back end. It only finds
    /// back ends that are spelled alike: whoever opens them must check what they really are.
    pub fn check_slices(&self, stored_bytes: impl Fn(&Cipher, u64) -> u64) -> Result<(), Fault> {
        let mut slices: HashMap<String, Vec<(&String, Range<u64>)>> = HashMap::new();
        for (name, volume) in &self.volumes {
            let places = match &volume.backend {
                Backend::Ram => BTreeSet::new(),
                Backend::File(_) | Backend::Spdk { .. } => [volume.backend.to_string()].into(),
                // Either transport leads to the same namespace.
                Backend::Remote(paths) => paths
                    .iter()
                    .map(|it| format!("{}/{}/{}", it.endpoint.authority(), it.nqn, it.nsid))
                    .collect(),
            };
            let start = volume.offset_bytes;
            let end = volume
                .size_bytes
                .map_or(u64::MAX, |size| start.saturating_add(stored_bytes(&volume.cipher, size)));
            for place in places {
                let taken = slices.entry(place).or_default();
                if let Some((other, slice)) =
                    taken.iter().find(|(_, slice)| slice.start < end && start < slice.end)
                {
                    let field = if start > 0 { "offset" } else { "backend" };
                    return Err(Fault::in_volume(name, field, describe_overlap(&(start..end), other, slice)));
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
    let block = match volume.cipher.has_header() || volume.backend == Backend::Ram {
        true => 4096,
        false => volume.cipher.sector_size().unwrap_or(512).into(),
    };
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
        Backend::Ram | Backend::File(_) | Backend::Spdk { .. } if volume.fabric != Fabric::default() => {
            fault("fabric", "applies only to NVMe-oF back ends")
        }
        Backend::Ram | Backend::Remote(_) | Backend::Spdk { .. } if volume.shared => {
            fault("shared", "applies only to file: back ends")
        }
        Backend::Ram | Backend::Remote(_) | Backend::Spdk { .. } if volume.resident => {
            fault("resident", "applies only to file: back ends")
        }
        _ if volume.key_fingerprint.is_some() && volume.cipher.sector_size().is_none() => {
            fault("key_fingerprint", "applies only to aes-256-xts")
        }
        _ if volume.resident && !volume.read_only => fault("resident", "needs `read_only = true`"),
        _ if volume.shared && volume.cipher.has_header() => {
            fault("shared", "cannot be used with GCM, which has one writer")
        }
        _ if volume.read_only && volume.scratch => fault("scratch", "cannot be combined with `read_only`"),
        _ => Ok(()),
    }
}

/// Words the refusal of the slice `ours`. An end of `u64::MAX` stands for the back end's own.
pub fn describe_overlap(ours: &Range<u64>, other: &str, theirs: &Range<u64>) -> String {
    let show = |slice: &Range<u64>| match slice.end {
        u64::MAX => format!("{} to the end", format_size(slice.start)),
        end => format!("{} to {}", format_size(slice.start), format_size(end)),
    };
    format!(
        "overlaps volume {other:?}: with any metadata, this one takes their back end from {} and that one \
         from {}; give each an `offset` and a `size` of its own",
        show(ours),
        show(theirs)
    )
}
