//! Changes to the names of files. Any number of steps take effect at once, or none does.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use forebay_calls::{Error, FileInfo, Key, Limit, NameFault, Reply, Step, check_name};

use super::room::{Need, Stop};
use super::{Caller, State};
use crate::format::record::{Record, SessionId};
use crate::index::files::{Files, folder_bounds};
use crate::index::sessions::DONE_BYTES;

// limit: store.staged-bytes
const MAX_STAGED_BYTES: usize = 256 << 20;
/// At most what a listing takes beside the names: once, and for each file.
const LISTING_BYTES: usize = 32;

/// The steps of changes that take several calls. A restart forgets them.
#[derive(Default)]
pub(crate) struct Staged {
    changes: BTreeMap<(SessionId, u64), Vec<Step>>,
    len_bytes: usize,
}

fn len_bytes(steps: &[Step]) -> usize {
    let names_bytes = |step: &Step| match step {
        Step::Put { name, .. } | Step::Remove { name } | Step::Vacate { folder: name } => name.len(),
        Step::Rename { from, to } => from.len() + to.len(),
    };
    size_of_val(steps) + steps.iter().map(names_bytes).sum::<usize>()
}

impl Staged {
    pub fn sessions(&self) -> impl Iterator<Item = SessionId> {
        self.changes.keys().map(|(session, _)| *session)
    }

    /// It may be repeated.
    pub fn add(&mut self, change: (SessionId, u64), earlier: u64, steps: Vec<Step>) -> Result<(), Error> {
        let staged = self.changes.get(&change).map_or(0, Vec::len) as u64;
        if staged < earlier {
            return Err(Error::StepsMissing);
        }
        if self.len_bytes + len_bytes(&steps) > MAX_STAGED_BYTES {
            self.take(change);
            return Err(Error::Limit(Limit::Steps));
        }
        if !steps.is_empty() {
            let all = self.changes.entry(change).or_default();
            self.len_bytes -= len_bytes(&all.split_off(earlier as usize));
            self.len_bytes += len_bytes(&steps);
            all.extend(steps);
        }
        Ok(())
    }

    pub fn take(&mut self, change: (SessionId, u64)) -> Vec<Step> {
        let steps = self.changes.remove(&change).unwrap_or_default();
        self.len_bytes -= len_bytes(&steps);
        steps
    }

    pub fn forget(&mut self, session: SessionId) {
        for (_, steps) in self.changes.extract_if((session, 0)..=(session, u64::MAX), |_, _| true) {
            self.len_bytes -= len_bytes(&steps);
        }
    }
}

/// The names as they would be after the steps so far.
struct Outcome<'a> {
    files: &'a Files,
    added: BTreeMap<String, Key>,
    /// Names of `files`.
    removed: BTreeSet<String>,
}

impl Outcome<'_> {
    fn key_of(&self, name: &str) -> Option<Key> {
        self.added.get(name).copied().or(self.files.key_of(name).filter(|_| !self.removed.contains(name)))
    }

    /// A name that is added again comes twice.
    fn within<'a>(&'a self, folder: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        let (start, end) = folder_bounds(folder);
        let added = self.added.range(start..end).map(|(name, _)| name.as_str());
        let kept =
            self.files.list(folder, "").map(|(name, _)| name).filter(|name| !self.removed.contains(*name));
        added.chain(kept)
    }

    fn remove(&mut self, names: Vec<String>) -> Vec<(String, Key)> {
        let remove = |name: String| {
            let key = self.key_of(&name)?;
            self.added.remove(&name);
            if self.files.key_of(&name).is_some() {
                self.removed.insert(name.clone());
            }
            Some((name, key))
        };
        names.into_iter().filter_map(remove).collect()
    }

    fn remove_folder(&mut self, folder: &str) -> Vec<(String, Key)> {
        self.remove(self.within(folder).map(String::from).collect())
    }

    fn remove_file_or_folder(&mut self, name: &str) -> Vec<(String, Key)> {
        let file = self.remove(vec![name.into()]);
        if file.is_empty() { self.remove_folder(name) } else { file }
    }

    fn add(&mut self, name: String, key: Key) -> Result<(), Error> {
        let fault = if let Err(fault) = check_name(&name) {
            fault
        } else if self.within(&name).next().is_some() {
            NameFault::IsFolder
        } else if name.match_indices('/').any(|(end, _)| self.key_of(&name[..end]).is_some()) {
            NameFault::WithinFile
        } else {
            self.added.insert(name, key);
            return Ok(());
        };
        Err(Error::bad_name(&name, fault))
    }

    fn take(&mut self, step: &Step) -> Result<(), Error> {
        let (Step::Put { name, .. }
        | Step::Remove { name }
        | Step::Vacate { folder: name }
        | Step::Rename { from: name, .. }) = step;
        check_name(name).map_err(|fault| Error::bad_name(name, fault))?;
        match step {
            Step::Put { draft, .. } => self.add(name.clone(), *draft)?,
            Step::Vacate { .. } => _ = self.remove_folder(name),
            Step::Remove { .. } => {
                // An earlier step may have covered it.
                let was_there =
                    self.files.key_of(name).is_some() || self.files.list(name, "").next().is_some();
                if self.remove_file_or_folder(name).is_empty() && !was_there {
                    return Err(Error::not_found(name));
                }
            }
            Step::Rename { to, .. } => {
                check_name(to).map_err(|fault| Error::bad_name(to, fault))?;
                let moved = self.remove_file_or_folder(name);
                if moved.is_empty() {
                    return Err(Error::not_found(name));
                } else if self.within(to).next().is_some() {
                    return Err(Error::bad_name(to, NameFault::IsFolder));
                }
                for (old, key) in moved {
                    self.add(format!("{to}{}", &old[name.len()..]), key)?;
                }
            }
        }
        Ok(())
    }
}

/// The drafts that the steps name.
pub(crate) fn drafts_of(steps: &[Step]) -> BTreeSet<Key> {
    steps
        .iter()
        .filter_map(|step| if let Step::Put { draft, .. } = step { Some(*draft) } else { None })
        .collect()
}

impl State {
    /// `losses` is the volume's count after a flush, which has followed the sealing of the drafts.
    pub fn change(&mut self, caller: &Caller, steps: &[Step], losses: u64) -> Result<(), Stop> {
        let drafts = drafts_of(steps);
        for draft in &drafts {
            self.durable_object(Some(caller.session), draft, losses)?;
            if self.index.stat(draft).is_some() {
                return Err(Error::KeyExists.into());
            }
        }
        let files = &self.index.files;
        let mut outcome = Outcome { files, added: BTreeMap::new(), removed: BTreeSet::new() };
        steps.iter().try_for_each(|step| outcome.take(step))?;
        let Outcome { added, mut removed, .. } = outcome;
        removed.retain(|name| !added.contains_key(name));

        let record = |(name, key): (String, Key)| {
            let object = files.get(&key).map(|file| &file.object);
            let object = object.unwrap_or_else(|| &self.index.drafts.get(&key).expect("it is sealed").object);
            Record::File { name: name.into(), key, object: Cow::Owned(object.clone()) }
        };
        let new_names = || added.keys().filter(|name| files.key_of(name).is_none());
        let growth = new_names().count() as i64 - removed.len() as i64;
        let bytes = new_names().map(String::len).sum::<usize>() as i64
            - removed.iter().map(String::len).sum::<usize>() as i64;
        if !files.has_room(growth, bytes) {
            return Err(Error::Limit(Limit::Names).into());
        }
        let displaced: Vec<_> = added.keys().chain(&removed).filter_map(|name| files.key_of(name)).collect();
        let records: Vec<_> = added.into_iter().map(record).collect();
        if records.is_empty() {
            self.await_room_for_done()?;
        } else {
            self.require(Need::of_log(records.iter().map(Record::len_bytes).sum::<u64>() + DONE_BYTES))?;
        }

        for record in
            records.into_iter().chain(removed.into_iter().map(|name| Record::Unlink { name: name.into() }))
        {
            let _ = self.record(record);
        }
        for key in drafts {
            let draft = self.take_draft(key).expect("it is sealed");
            // A later step has removed it again.
            if self.index.files.get(&key).is_none() {
                self.space.release(&draft.object, true);
            }
        }
        displaced.into_iter().for_each(|key| self.delete_if_unused(key));
        self.note_done(Some(caller));
        Ok(())
    }

    pub fn list(&self, name: &str, after: &str, reply_bytes: usize) -> Result<Reply, Error> {
        let all = &self.index.files;
        let itself = all.key_of(name).filter(|_| after < name).map(|key| (name, key));
        let mut names =
            itself.into_iter().chain(all.list(name, after).map(|(name, key)| (name, *key))).peekable();
        let mut room = reply_bytes.saturating_sub(LISTING_BYTES);
        let mut files = Vec::new();
        while let Some((name, key)) = names.next_if(|(name, _)| name.len() + LISTING_BYTES <= room) {
            room -= name.len() + LISTING_BYTES;
            let size_bytes = all.get(&key).expect("each name has its object").object.size_bytes;
            files.push(FileInfo { name: name.into(), key, size_bytes });
        }
        let has_more = names.peek().is_some();
        if files.is_empty() && !has_more && after.is_empty() && !name.is_empty() {
            return Err(Error::not_found(name));
        }
        Ok(Reply::Files { files, has_more, generation: all.generation })
    }
}
