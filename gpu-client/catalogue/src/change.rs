//! Adds, replaces, renames and removes files, all at once or not at all.

use std::io::{self, Read};
use std::sync::Arc;

use forebay_calls::{Call, Kind, Step, check_name};

use crate::calls::{KEY_BYTES, NUMBER_BYTES, batches, call, check_fit};
use crate::catalogue::ATTEMPTS;
use crate::hold::Drafts;
use crate::{Disk, Error, Object};

const CHUNK_BYTES: u64 = 16 << 20;

/// Any number of changes may be under way in a volume. Dropping one publishes nothing, and frees what it has written.
pub struct Change {
    pub(crate) disk: Arc<dyn Disk>,
    drafts: Drafts,
    steps: Vec<Step>,
    /// Whether it has yet to erase the volume.
    must_erase: bool,
}

pub(crate) fn checked(name: &str) -> Result<String, Error> {
    check_name(name).map(|()| name.into()).map_err(|fault| Error::BadName(name.into(), fault))
}

impl Change {
    /// A blank volume becomes a store of files. With `erase_volume`, so does one that holds anything else, once the
    /// first files are known to fit.
    pub fn begin(disk: Arc<dyn Disk>, erase_volume: bool) -> Result<Self, Error> {
        if !erase_volume {
            call(&*disk, &Call::Open { kind: Kind::Objects, erase: false }, 0)?;
        }
        Ok(Self { must_erase: erase_volume, ..Self::of_names(disk) })
    }

    fn erase_for(&mut self, sizes: &[u64]) -> Result<(), Error> {
        if self.must_erase {
            check_fit(&*self.disk, sizes)?;
            call(&*self.disk, &Call::Open { kind: Kind::Objects, erase: true }, 0)?;
            self.must_erase = false;
        }
        Ok(())
    }

    /// For renames and removals, which make no store.
    pub fn of_names(disk: Arc<dyn Disk>) -> Self {
        Self { drafts: Drafts::new(disk.clone()), disk, steps: Vec::new(), must_erase: false }
    }

    /// Finds space for a file, which replaces one of the same name. The caller writes all its bytes to the draft.
    pub fn add(&mut self, name: &str, size_bytes: u64) -> Result<Object, Error> {
        checked(name)?;
        let draft = self.create(&[size_bytes])?[0];
        self.link(name, draft).map(|()| draft)
    }

    /// Gives a draft of this change one more name. A file that has several refuses writes in place.
    pub fn link(&mut self, name: &str, draft: Object) -> Result<(), Error> {
        self.steps.push(Step::Put { name: checked(name)?, draft: draft.key });
        Ok(())
    }

    /// Finds space for many files with few calls. [`Self::link`] names them.
    pub fn create(&mut self, sizes: &[u64]) -> Result<Vec<Object>, Error> {
        self.erase_for(sizes)?;
        let drafts: Vec<_> = sizes.iter().map(|size_bytes| (self.drafts.add(), *size_bytes)).collect();
        for drafts in batches(&*self.disk, &drafts, |_| KEY_BYTES + NUMBER_BYTES) {
            call(&*self.disk, &Call::Create { drafts: drafts.into() }, 0)?;
        }
        Ok(drafts.into_iter().map(|(key, size_bytes)| Object { key, version: 0, size_bytes }).collect())
    }

    /// Makes a draft of this change longer, for a file whose size was not known at first.
    pub fn grow(&mut self, draft: Object, size_bytes: u64) -> Result<Object, Error> {
        call(&*self.disk, &Call::Grow { draft: draft.key, size_bytes }, 0)?;
        Ok(Object { size_bytes: size_bytes.max(draft.size_bytes), ..draft })
    }

    /// Adds a file with all that `source` gives, and returns its size. `progress` hears of the bytes of each step, and
    /// can stop the copy.
    pub fn stream(
        &mut self,
        name: &str,
        mut source: impl Read,
        mut progress: impl FnMut(u64) -> io::Result<()>,
    ) -> Result<u64, Error> {
        let mut draft = self.add(name, 0)?;
        let mut chunk = Vec::new();
        loop {
            chunk.clear();
            let read = source.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk);
            let len = read.map_err(|cause| Error::Source(name.into(), cause))? as u64;
            if len == 0 {
                return Ok(draft.size_bytes);
            }
            draft = self.grow(draft, draft.size_bytes + len)?;
            self.disk.write_objects(&[(draft, draft.size_bytes - len, &chunk)])?;
            progress(len)?;
        }
    }

    /// Removes a file, or a folder with all that lies in it. The commit fails if there is none.
    pub fn remove(&mut self, name: &str) -> Result<(), Error> {
        self.steps.push(Step::Remove { name: self.existing(name)? });
        Ok(())
    }

    /// Removes a folder if there is one, so that the files which follow replace it.
    pub fn vacate(&mut self, folder: &str) -> Result<(), Error> {
        self.steps.push(Step::Vacate { folder: checked(folder.trim_end_matches('/'))? });
        Ok(())
    }

    /// Renames a file or a folder. A file replaces the one of its new name, and a folder replaces nothing.
    pub fn rename(&mut self, from: &str, to: &str) -> Result<(), Error> {
        self.steps.push(Step::Rename { from: self.existing(from)?, to: checked(to.trim_end_matches('/'))? });
        Ok(())
    }

    fn existing(&self, name: &str) -> Result<String, Error> {
        checked(name.trim_end_matches('/')).map_err(|_| Error::NotFound(self.disk.name().into(), name.into()))
    }

    /// Publishes the change, durably.
    pub fn commit(mut self) -> Result<(), Error> {
        self.erase_for(&[])?;
        let mut result = Ok(());
        for _ in 0..ATTEMPTS {
            result = self.send_steps();
            // The service has restarted between two calls.
            if !matches!(result, Err(Error::Refused(_, forebay_calls::Error::StepsMissing))) {
                break;
            }
        }
        result.inspect(|()| self.drafts.keys.clear())
    }

    fn send_steps(&self) -> Result<(), Error> {
        let len_bytes = |step: &Step| match step {
            Step::Put { name, .. } | Step::Remove { name } | Step::Vacate { folder: name } => {
                3 + name.len() + KEY_BYTES
            }
            Step::Rename { from, to } => 5 + from.len() + to.len(),
        };
        let change = rand::random();
        let mut earlier = 0;
        for steps in batches(&*self.disk, &self.steps, len_bytes) {
            let commit = earlier + steps.len() == self.steps.len();
            call(
                &*self.disk,
                &Call::Change { change, earlier: earlier as u64, steps: steps.into(), commit },
                0,
            )?;
            earlier += steps.len();
        }
        Ok(())
    }
}
