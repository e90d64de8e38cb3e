//! Adds, replaces and removes files, all at once or not at all.

use std::ops::Range;
use std::sync::Arc;

use crate::disk::BLOCK;
use crate::format::{self, Root};
use crate::lease::{Lease, random};
use crate::{Catalogue, Disk, Error, File};

/// Other writers of the volume wait while this exists. Dropping it publishes nothing.
pub struct Change {
    pub(crate) disk: Arc<dyn Disk>,
    lease: Lease,
    root: Root,
    pub(crate) next: Catalogue,
    table_bytes: u64,
    /// Space that neither the published files nor the new ones have.
    gaps: Vec<Range<u64>>,
}

impl Change {
    /// Waits for its turn while `keep_waiting` says so. A blank volume gets a catalogue. With `erase_volume`, so
    /// does one that holds anything else than a catalogue that can be read.
    pub fn begin(
        disk: Arc<dyn Disk>,
        erase_volume: bool,
        mut keep_waiting: impl FnMut() -> bool,
    ) -> Result<Self, Error> {
        let load = || match format::load(&*disk) {
            Err(Error::Foreign(_) | Error::Damaged(_) | Error::Newer(..)) if erase_volume => Ok(None),
            loaded => loaded,
        };
        let empty = Root::new(disk.size_bytes());
        if load()?.is_none() && empty.data_offset() > disk.size_bytes() {
            return Err(Error::Full(disk.name().into(), "a catalogue".into()));
        }
        let lease = Lease::take(&disk, &mut keep_waiting)?;
        let (root, files) = match load()? {
            // The last writer may have died before its flush. We reuse what its root has set free.
            Some(loaded) => disk.flush().map(|()| loaded)?,
            None => empty.store(&*disk).map(|()| (empty, Vec::new()))?,
        };
        let with_data = files.iter().filter(|file| file.size_bytes > 0);
        let mut taken: Vec<_> = with_data.map(|file| (file.offset, file.size_bytes)).collect();
        taken.sort_unstable();
        let mut gaps = Vec::new();
        let mut free_from = root.data_offset();
        for (offset, size_bytes) in taken.into_iter().chain([(disk.size_bytes(), 0)]) {
            gaps.extend((free_from < offset).then_some(free_from..offset));
            free_from = free_from.max((offset + size_bytes).next_multiple_of(BLOCK));
        }
        let table_bytes = files.iter().map(|file| format::record_bytes(&file.name)).sum();
        Ok(Self { next: Catalogue::of(&*disk, files), disk, lease, root, table_bytes, gaps })
    }

    /// Removes a file, or a folder with all that lies in it.
    pub fn remove(&mut self, name: &str) -> Result<(), Error> {
        let names: Vec<_> = self.next.find(name)?.into_iter().map(|file| file.name.clone()).collect();
        for name in names {
            self.table_bytes -= format::record_bytes(&name);
            self.next.files.remove(&name);
        }
        Ok(())
    }

    /// Finds space for a file, which replaces one of the same name. The caller writes its bytes there.
    pub fn add(&mut self, name: &str, size_bytes: u64) -> Result<File, Error> {
        format::check_name(name)?;
        if self.next.within(name).next().is_some() {
            return Err(Error::BadName(name.into(), "a folder has it"));
        }
        if name.match_indices('/').any(|(end, _)| self.next.files.contains_key(&name[..end])) {
            return Err(Error::BadName(name.into(), "a file has the name of one of its folders"));
        }
        let full = |what| Error::Full(self.disk.name().into(), what);
        let growth = if self.next.files.contains_key(name) { 0 } else { format::record_bytes(name) };
        let capacity = self.root.table_capacity();
        if self.table_bytes + growth > capacity {
            let count = self.next.files.len();
            let what = format!("more than {count} names in its table of files, which has {capacity} bytes");
            return Err(full(what));
        }
        let longest = self.gaps.iter().map(|gap| gap.end - gap.start).max().unwrap_or(0);
        let fitting = self.gaps.iter_mut().filter(|gap| gap.end - gap.start >= size_bytes);
        let offset = match fitting.min_by_key(|gap| gap.end - gap.start) {
            _ if size_bytes == 0 => self.root.data_offset(),
            Some(gap) => {
                let end = (gap.start + size_bytes).next_multiple_of(BLOCK).min(gap.end);
                std::mem::replace(&mut gap.start, end)
            }
            None => {
                return Err(full(format!(
                    "{name:?} of {size_bytes} bytes: its longest free range has {longest}, and a file keeps \
                     its space until its replacement is published"
                )));
            }
        };
        let file = File { name: name.into(), offset, size_bytes, id: random() };
        self.table_bytes += growth;
        self.next.files.insert(name.into(), file.clone());
        Ok(file)
    }

    /// Fails if it is no longer our turn. Call it before each write.
    pub fn check(&self) -> Result<(), Error> {
        self.lease.check()
    }

    /// Publishes the change, durably. The new files' bytes must have been written.
    pub fn commit(self) -> Result<(), Error> {
        let table = format::encode(self.next.files());
        let root = self.root.next(&table);
        self.check()?;
        self.disk.write(root.table_offset(), &table)?;
        self.disk.flush()?;
        self.check()?;
        root.store(&*self.disk)
    }
}
