//! What a volume keeps from one document to the next, and the changes that would lose it. No I/O.

use std::collections::{BTreeMap, HashSet};

use forebay_document::{Document, Fault, Lines, MAX_NSID, Volume};

use crate::problem::Problem;
use crate::state::{MAX_VACATED, State, Vacated};
use crate::volumes::cannot_shrink;

const START_OVER: &str = "to start over, apply a document without the volume, then add it again";

/// The state that follows `old` once `document` is applied, with an NSID for every volume.
pub(super) fn successor(
    old: &State,
    document: Document,
    lines: &Lines,
    warnings: &mut Vec<String>,
) -> Result<State, Fault> {
    let mut next = State { document, ..old.clone() };
    for name in next.forget_ram_uuids() {
        warnings.push(format!(
            "volume {name:?} is in ram:, and gets a new UUID whenever it starts empty; leave `uuid` out"
        ));
    }
    let is_another_volumes =
        |uuid| old.vacated.has_uuid(uuid) || old.document.volumes.values().any(|it| it.uuid == Some(uuid));
    for (name, before) in &old.document.volumes {
        let Some(volume) = next.document.volumes.get_mut(name) else {
            next.give_up_data(name, before);
            continue;
        };
        if let Some(nsid) = before.nsid.filter(|nsid| *volume.nsid.get_or_insert(*nsid) != *nsid) {
            return Err(Fault::in_volume(name, "nsid", format!("is {nsid} and never changes; {START_OVER}")));
        }
        // A host's queued commands would land in other places.
        if volume.block_size != before.block_size && next.used.contains_key(name) {
            return Err(Fault::in_volume(name, "block_size", format!("never changes; {START_OVER}")));
        }
        let is_in_place = before.has_same_storage(volume);
        let Some(usage) = next.used.get_mut(name) else {
            if is_in_place {
                volume.uuid = volume.uuid.or(before.uuid);
            }
            continue;
        };
        if let Some(uuid) = volume.uuid.filter(|uuid| Some(*uuid) != before.uuid && is_another_volumes(*uuid))
        {
            warnings.push(format!(
                "volume {name:?} keeps its UUID, since {uuid} stands for other data; leave `uuid` out"
            ));
            volume.uuid = None;
        }
        if !volume.backend.is_volatile() {
            volume.uuid = volume.uuid.or(before.uuid);
        }
        if volume.key_fingerprint.is_none() && volume.sector_size.is_some() {
            volume.key_fingerprint.clone_from(&before.key_fingerprint);
        }
        if is_in_place {
            check_change(name, before, volume, usage.holding.is_some())?;
        } else if before.backend.is_volatile() {
            next.give_up_data(name, before);
        } else {
            // Whether it is the same data in its new place shows when that is opened.
            usage.holding = Some(usage.holding_or_assumed(before));
        }
    }
    next.nsid_holders.retain(|tenant, _| next.document.tenants.contains_key(tenant));
    assign_nsids(&mut next, lines)?;
    next.document.check()?;
    Ok(next)
}

/// Sees to it that the space which new and moved volumes take can be remembered once they are dropped. Only a
/// `confirmed` volume may make the service forget whose data lies elsewhere.
pub(super) fn make_room(before: &Document, next: &mut State, confirmed: &[String]) -> Result<(), Fault> {
    for (name, volume) in &next.document.volumes {
        let stays = before.volumes.get(name).is_some_and(|before| before.has_same_storage(volume));
        if stays || volume.backend.is_volatile() {
            continue;
        }
        if let Some(Vacated { volume, tenant, identity, .. }) = next.vacated.make_room()
            && !confirmed.contains(name)
        {
            let risk = format!(
                "the service remembers the space of {MAX_VACATED} dropped volumes, and would forget that \
                 volume {volume:?} of tenant {tenant:?} left {identity}"
            );
            return Err(Fault::in_volume(
                name,
                "backend",
                Problem::unconfirmed(name, "backend", risk).reason,
            ));
        }
    }
    Ok(())
}

/// Where the size of the data `is_recorded`, the opening compares a new size with that instead.
fn check_change(name: &str, old: &Volume, new: &Volume, is_recorded: bool) -> Result<(), Fault> {
    let fault = |field, what: &str| Err(Fault::in_volume(name, field, format!("{what}; {START_OVER}")));
    match (old.size_bytes, new.size_bytes) {
        _ if old.cipher != new.cipher => {
            fault("cipher", &format!("is {} for the stored data, which is not converted", old.cipher))
        }
        _ if old.sector_size != new.sector_size => fault("sector_size", "cannot change for the stored data"),
        _ if old.shared != new.shared => fault("shared", "cannot change while the file is held"),
        (Some(old), Some(new)) if new < old && !is_recorded => {
            Err(Fault::in_volume(name, "size", cannot_shrink(old)))
        }
        _ => Ok(()),
    }
}

/// Numbers new volumes in the order written. An NSID that another volume had is the last choice, because
/// a client that still remembers it gets only errors there.
fn assign_nsids(state: &mut State, lines: &Lines) -> Result<(), Fault> {
    let mut volumes: Vec<_> = state.document.volumes.iter_mut().collect();
    volumes.sort_by_cached_key(|(name, volume)| (volume.nsid.is_none(), lines.of_volume(name)));
    let mut taken: BTreeMap<String, HashSet<u32>> = BTreeMap::new();
    for (name, volume) in volumes {
        let choose = || {
            let taken: Vec<_> = volume.tenants().filter_map(|tenant| taken.get(tenant)).collect();
            let history: Vec<_> =
                volume.tenants().filter_map(|tenant| state.nsid_holders.get(tenant)).collect();
            let is_free = |nsid: &u32| !taken.iter().any(|taken| taken.contains(nsid));
            let is_unused = |nsid: &u32| !history.iter().any(|holders| holders.contains_key(nsid));
            let mut own = history.iter().copied().flatten().filter(|(_, holder)| *holder == name);
            own.find_map(|(nsid, _)| Some(*nsid).filter(is_free))
                .or_else(|| (1..=MAX_NSID).find(is_unused))
                .or_else(|| (1..=MAX_NSID).find(is_free))
        };
        let nsid = volume.nsid.or_else(choose).ok_or_else(|| {
            let message = format!("none up to {MAX_NSID} is free for the owner and all readers");
            Fault::in_volume(name, "nsid", message)
        })?;
        volume.nsid = Some(nsid);
        for tenant in volume.tenants() {
            taken.entry(tenant.clone()).or_default().insert(nsid);
            state.nsid_holders.entry(tenant.clone()).or_default().insert(nsid, name.clone());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::Usage;

    /// Applies RAM volumes, each a name and further fields, of which tenant `a` is the default owner.
    fn apply(old: &State, volumes: &[(&str, &str)]) -> Result<State, Fault> {
        let mut text = String::from("[tenants.a]\n[tenants.b]\n");
        for (name, fields) in volumes {
            let owner = if fields.contains("tenant") { "" } else { "tenant = 'a'" };
            text +=
                &format!("[volumes.{name}]\nbackend='ram:'\nsize='1MiB'\ncipher='none'\n{owner}\n{fields}\n");
        }
        let (document, lines) = forebay_document::parse(text.as_bytes(), "/".as_ref()).unwrap();
        successor(old, document, &lines, &mut Vec::new())
    }

    fn nsids(state: &State) -> Vec<(&str, u32)> {
        state.document.volumes.iter().map(|(name, volume)| (name.as_str(), volume.nsid.unwrap())).collect()
    }

    #[test]
    fn a_tenants_old_space_is_forgotten_only_for_a_confirmed_volume() {
        let text =
            "[tenants.a]\n[volumes.v]\ntenant = 'a'\nbackend = 'file:/d'\nsize = '1MiB'\ncipher = 'none'";
        let (document, _) = forebay_document::parse(text.as_bytes(), "/".as_ref()).unwrap();
        let mut state = State { document: document.clone(), ..State::new() };
        let usage = Usage { key_fingerprint: None, holding: None, clearing: None };
        for index in 0..MAX_VACATED {
            state.vacated.add(&format!("old{index}"), &document.volumes["v"], &usage);
        }
        let oldest = |state: &State| state.vacated.iter().next().unwrap().volume.clone();

        make_room(&document, &mut state, &[]).unwrap();
        assert_eq!(oldest(&state), "old0");
        let refusal = make_room(&Document::default(), &mut state.clone(), &[]).unwrap_err();
        assert!(refusal.message.contains("\"old0\"") && refusal.message.contains("--confirm v"), "{refusal}");
        make_room(&Document::default(), &mut state, &["v".into()]).unwrap();
        assert_eq!(oldest(&state), "old1");
    }

    #[test]
    fn nsids_follow_the_document_around_those_given() {
        let state = apply(&State::new(), &[("z", ""), ("y", ""), ("x", "nsid = 2"), ("w", "tenant = 'b'")]);
        assert_eq!(nsids(&state.unwrap()), [("w", 1), ("x", 2), ("y", 3), ("z", 1)]);
    }

    #[test]
    fn a_dropped_volumes_nsid_is_kept_for_its_return() {
        let first = apply(&State::new(), &[("x", ""), ("y", "")]).unwrap();
        let second = apply(&first, &[("y", ""), ("z", "")]).unwrap();
        let third = apply(&second, &[("z", ""), ("y", ""), ("x", "")]).unwrap();
        assert_eq!(nsids(&third), [("x", 1), ("y", 2), ("z", 3)]);
        assert_eq!(apply(&third, &[("x", "nsid = 9")]).unwrap_err().field, "volumes.x.nsid");
    }

    #[test]
    fn a_volume_with_readers_needs_an_nsid_that_is_free_for_all() {
        let first = apply(&State::new(), &[("x", ""), ("y", "tenant = 'b'")]).unwrap();
        let added = apply(&first, &[("x", ""), ("y", "tenant = 'b'"), ("z", "readers = ['b']")]).unwrap();
        assert_eq!(nsids(&added), [("x", 1), ("y", 1), ("z", 2)]);
        let clash = apply(&first, &[("x", "readers = ['b']"), ("y", "tenant = 'b'")]).unwrap_err();
        assert!(clash.message.contains("already sees"), "{clash}");
    }
}
