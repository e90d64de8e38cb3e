//! An open back end, which volumes may share, and the part of it that one volume takes.

use std::ops::Range;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use forebay_backends::{Access, BackendError, File, FileOptions, Ram, Slice, open_drive};
use forebay_block::{Device, IoError};
use forebay_document::PciAddress;
use forebay_fabrics::RemoteNamespace;
use uuid::Uuid;

use super::Problem;
use crate::Service;
use crate::service::blocking;

/// What a back end really is, however the document spells it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Identity {
    Ram(Uuid),
    /// Derived from the namespace's identifier or, if it has none, from the paths to it.
    Remote(Uuid),
    File {
        device: u64,
        inode: u64,
    },
    BlockDevice(u64),
    Drive {
        pci: PciAddress,
        nsid: u32,
    },
}

impl Identity {
    pub async fn of_path(path: &Path) -> io::Result<Self> {
        let path = path.to_owned();
        let found = blocking(move || fs::metadata(path)).await?;
        Ok(match found.file_type().is_block_device() {
            true => Self::BlockDevice(found.rdev()),
            false => Self::File { device: found.dev(), inode: found.ino() },
        })
    }
}

enum Kind {
    Ram(Arc<Ram>),
    File { file: Arc<File>, path: PathBuf, access: Access },
    Remote(RemoteNamespace),
    Drive(Arc<dyn Device>),
}

pub(crate) struct Store {
    pub identity: Identity,
    kind: Kind,
}

impl Store {
    pub fn ram(size_bytes: u64) -> Result<Arc<Self>, Problem> {
        let ram = Ram::new(size_bytes).map_err(|error| Problem::mistake("size", error))?;
        Ok(Arc::new(Self { identity: Identity::Ram(Uuid::new_v4()), kind: Kind::Ram(ram) }))
    }

    pub async fn file(path: &Path, access: Access, create_bytes: Option<u64>) -> Result<Arc<Self>, Problem> {
        let (owned, options) =
            (path.to_owned(), FileOptions { access, create_bytes, ..FileOptions::default() });
        let file = blocking(move || File::open(&owned, &options)).await.map_err(backend_problem)?;
        let identity = Identity::of_path(path).await;
        let identity = identity.map_err(|error| Problem::mistake("backend", format!("{path:?}: {error}")))?;
        Ok(Arc::new(Self { identity, kind: Kind::File { file, path: path.into(), access } }))
    }

    pub async fn drive(service: &Service, pci: PciAddress, nsid: u32) -> Result<Arc<Self>, Problem> {
        let reactors = service.reactors().len();
        // SPDK waits for ever on a drive that is silent. Its thread keeps this, so that no more pile up.
        static OPENING: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
        let open = async {
            let turn = OPENING.lock().await;
            blocking(move || (open_drive(&pci.to_string(), nsid, reactors), turn).0).await
        };
        let drive = tokio::time::timeout(std::time::Duration::from_secs(60), open)
            .await
            .map_err(|_| Problem::unreachable(format!("the drive {pci} was not opened within 60 s")))?;
        let kind = Kind::Drive(drive.map_err(backend_problem)?.device);
        Ok(Arc::new(Self { identity: Identity::Drive { pci, nsid }, kind }))
    }

    pub fn remote(name: Uuid, namespace: RemoteNamespace) -> Arc<Self> {
        Arc::new(Self { identity: Identity::Remote(name), kind: Kind::Remote(namespace) })
    }

    pub fn device(&self) -> Arc<dyn Device> {
        match &self.kind {
            Kind::Ram(ram) => super::stand_in::for_ram(ram.clone()),
            Kind::File { file, .. } => file.clone(),
            Kind::Remote(namespace) => namespace.device(),
            Kind::Drive(drive) => drive.clone(),
        }
    }

    pub fn namespace(&self) -> Option<&RemoteNamespace> {
        if let Kind::Remote(namespace) = &self.kind { Some(namespace) } else { None }
    }

    pub fn size_bytes(&self) -> u64 {
        self.device().geometry().size_bytes
    }

    pub fn is_file(&self, identity: Identity, wanted: Access) -> bool {
        self.identity == identity && matches!(self.kind, Kind::File { access, .. } if access == wanted)
    }

    /// Whether opening it made it, so that it held nothing then.
    pub fn was_created(&self) -> bool {
        match &self.kind {
            Kind::Ram(_) => true,
            Kind::File { file, .. } => file.created(),
            Kind::Remote(_) | Kind::Drive(_) => false,
        }
    }

    /// The same on every service that reaches this remote namespace.
    pub fn uuid_of_slice(&self, offset_bytes: u64) -> Option<Uuid> {
        let Identity::Remote(name) = self.identity else { return None };
        Some(Uuid::new_v5(&name, offset_bytes.to_string().as_bytes()))
    }

    /// Whether `next`, which a volume's document gives as the same storage, can be taken for that.
    pub fn continues_as(&self, next: &Self) -> bool {
        let same = match (self.identity, next.identity) {
            (Identity::Remote(_), Identity::Remote(_)) => true,
            (ours, theirs) => ours == theirs,
        };
        same && self.device().geometry().block_size == next.device().geometry().block_size
    }

    pub fn can_grow(&self) -> bool {
        match &self.kind {
            Kind::Ram(_) => true,
            Kind::File { access, .. } => {
                !access.is_read_only() && matches!(self.identity, Identity::File { .. })
            }
            Kind::Remote(_) | Kind::Drive(_) => false,
        }
    }

    /// Refuses a size for which [`Self::grow`] is sure to fail.
    pub fn check_growth(&self, size_bytes: u64) -> Result<(), Problem> {
        let Kind::Ram(ram) = &self.kind else { return Ok(()) };
        ram.check_growth(size_bytes).map_err(|error| Problem::mistake("size", error))
    }

    /// Makes it at least this large, and takes note of any growth that came from outside.
    pub async fn grow(&self, size_bytes: u64) -> Result<(), Problem> {
        let grown = match &self.kind {
            Kind::Ram(ram) => ram.grow(size_bytes),
            Kind::File { file, .. } => {
                let file = file.clone();
                blocking(move || file.grow(size_bytes)).await
            }
            Kind::Remote(_) | Kind::Drive(_) => Ok(()),
        };
        grown.map_err(|error| Problem::mistake("size", error))
    }

    pub async fn close(&self, service: &Service) -> Result<(), IoError> {
        let device = self.device();
        service.on_reactor(move |reactor| device.close(&reactor)).await
    }

    /// Undoes the creation of a file that no volume has come to use.
    pub async fn remove_if_created(&self) {
        if let Kind::File { file, path, .. } = &self.kind
            && file.created()
            && Identity::of_path(path).await.is_ok_and(|identity| identity == self.identity)
            && let Err(error) = fs::remove_file(path)
        {
            tracing::warn!("cannot remove {path:?}, which is empty and unused: {error}");
        }
    }
}

#[derive(Clone)]
pub(crate) struct Placement {
    pub store: Arc<Store>,
    /// The volume's data and metadata.
    pub extent: Range<u64>,
    /// The UUID in the GCM header that it writes on a remote namespace. That is all that gives away
    /// another volume which reaches the same place through a namespace with another identifier, or none.
    pub remote_header: Option<Uuid>,
}

impl Placement {
    /// As much of the extent as the back end has at present.
    pub fn slice(&self) -> Result<Arc<dyn Device>, Problem> {
        let Range { start, end } = self.extent;
        let present = end.min(self.store.size_bytes()).checked_sub(start).filter(|len| *len > 0);
        Ok(Slice::new(self.store.device(), start, present).map_err(backend_problem)?)
    }

    pub fn check_fits(&self) -> Result<(), Problem> {
        let (end, size_bytes) = (self.extent.end, self.store.size_bytes());
        match end <= size_bytes {
            true => Ok(()),
            false => Err(backend_problem(BackendError::BeyondEnd { end: end.into(), size_bytes })),
        }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.store.identity == other.store.identity
            && self.extent.start < other.extent.end
            && other.extent.start < self.extent.end
    }
}

pub(super) fn backend_problem(error: BackendError) -> Problem {
    let field = match error {
        BackendError::BadOffset { .. } => "offset",
        BackendError::BadSize { .. } | BackendError::BeyondEnd { .. } => "size",
        _ => "backend",
    };
    Problem::mistake(field, error)
}
