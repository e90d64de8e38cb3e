//! What tells one file or block device from another, across reboots and under any name. It all blocks.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::UNIX_EPOCH;

use rustix::fs::{XattrFlags, fgetxattr, fsetxattr, major, minor};
use uuid::Uuid;

use super::File;
use crate::BackendError;

/// The extended attribute that holds a file's mark.
const MARK: &str = "user.forebay.id";

/// Where Linux shows a disk's identifier, best first: NVMe, SCSI, device mapper, MD, virtio and MMC.
const DISK_IDENTIFIERS: [&str; 6] = ["wwid", "device/wwid", "dm/uuid", "md/uuid", "serial", "device/cid"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FileIdentity {
    Regular {
        /// It follows the file through `mv`, also to another file system, and through `cp -a`.
        mark: Option<Uuid>,
        inode: u64,
        /// Nanoseconds since 1970, where the file system keeps them. They tell a reused inode.
        born: Option<u64>,
    },
    /// With its WWID or serial number, if it has one.
    BlockDevice(Option<String>),
}

impl File {
    pub fn identity(&self) -> Result<FileIdentity, BackendError> {
        let file = &self.descriptor.file;
        let found = file.metadata().map_err(BackendError::os("identify", &self.path))?;
        if self.descriptor.is_block_device {
            let folder = format!("/sys/dev/block/{}:{}", major(found.rdev()), minor(found.rdev()));
            return Ok(FileIdentity::BlockDevice(block_identifier(folder.as_ref())));
        }
        let age = found.created().ok().and_then(|born| born.duration_since(UNIX_EPOCH).ok());
        let mut text = [0; 64];
        let mark =
            fgetxattr(file, MARK, &mut text).ok().and_then(|len| Uuid::try_parse_ascii(&text[..len]).ok());
        Ok(FileIdentity::Regular { mark, inode: found.ino(), born: age.map(|age| age.as_nanos() as u64) })
    }

    /// Gives a regular file that is open for writing a mark for [`Self::identity`], unless it has one. Where
    /// that cannot be done, its inode identifies it.
    pub fn mark(&self) -> Result<(), BackendError> {
        if self.read_only || self.descriptor.is_block_device {
            return Ok(());
        }
        let file = &self.descriptor.file;
        match fsetxattr(file, MARK, Uuid::new_v4().to_string().as_bytes(), XattrFlags::CREATE) {
            Ok(()) => file.sync_all().map_err(BackendError::os("mark", &self.path)),
            Err(_) => Ok(()),
        }
    }
}

/// A partition goes by its disk and its first sector.
fn block_identifier(folder: &Path) -> Option<String> {
    let Some(start) = attribute(folder, "start") else { return disk_identifier(folder) };
    Some(format!("{}, from sector {start}", disk_identifier(&folder.join(".."))?))
}

fn disk_identifier(folder: &Path) -> Option<String> {
    DISK_IDENTIFIERS.iter().find_map(|name| attribute(folder, name))
}

fn attribute(folder: &Path, name: &str) -> Option<String> {
    let text = fs::read_to_string(folder.join(name)).ok()?;
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partition_is_known_by_its_disk_and_its_start() {
        let disk = tempfile::tempdir().unwrap();
        let partition = disk.path().join("sda2");
        fs::create_dir(&partition).unwrap();
        fs::write(partition.join("start"), "2048\n").unwrap();
        fs::write(disk.path().join("serial"), "\n").unwrap();
        assert_eq!(block_identifier(&partition), None);

        fs::create_dir(disk.path().join("device")).unwrap();
        fs::write(disk.path().join("device/wwid"), "naa.5000c500a1b2c3d4\n").unwrap();
        assert_eq!(block_identifier(disk.path()).unwrap(), "naa.5000c500a1b2c3d4");
        assert_eq!(block_identifier(&partition).unwrap(), "naa.5000c500a1b2c3d4, from sector 2048");
    }
}
