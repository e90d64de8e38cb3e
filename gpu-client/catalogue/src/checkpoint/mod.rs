//! Checkpoints in the safetensors format. This finds and describes their tensors, and the caller moves the bytes.

mod choice;
mod header;
mod tensor;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use header::{Contents, MAX_HEADER_BYTES};
pub use header::{Header, TensorSpec};
pub use tensor::{Runs, Tensor};

use crate::catalogue::until_steady;
use crate::{Catalogue, Disk, Error, File, OpenFiles};

/// The tensors of a file or of a model's folder. Its files are open for as long as it lives.
pub struct Checkpoint {
    contents: Contents,
    _open: OpenFiles,
}

impl Checkpoint {
    /// A folder means `model.safetensors`, or else the shards of its index, or else all its `.safetensors` files. A
    /// folder of the Hugging Face hub's cache means its main snapshot. Without a name it is the file at the start of
    /// the volume's raw bytes.
    pub fn open(disk: Arc<dyn Disk>, name: Option<&str>) -> Result<Self, Error> {
        match name {
            Some(name) => Self::open_named(disk, name, None),
            None => Ok(Self { contents: header::read(&*disk, None)?, _open: OpenFiles::none(disk) }),
        }
    }

    /// The weights that a folder holds under names such as `model.fp16.safetensors`, whose variant is "fp16".
    pub fn open_variant(disk: Arc<dyn Disk>, folder: &str, variant: &str) -> Result<Self, Error> {
        Self::open_named(disk, folder, Some(variant))
    }

    fn open_named(disk: Arc<dyn Disk>, name: &str, variant: Option<&str>) -> Result<Self, Error> {
        let name = name.trim_end_matches('/');
        until_steady(|| {
            let catalogue = match name.rsplit_once('/') {
                // Its shards lie beside it.
                parts if choice::is_index(name) => {
                    Catalogue::read_under(&*disk, parts.map(|(folder, _)| folder))?
                }
                _ => Catalogue::read_part(&*disk, name)?,
            };
            let chosen = choice::choose(&*disk, &catalogue, name, variant)?;
            let mut open = OpenFiles::none(disk.clone());
            open.add(chosen.clone())?;
            let contents = match &chosen[..] {
                [index] if choice::is_index(&index.name) => {
                    read_shards(&*disk, &catalogue, index, &mut open)?
                }
                files => read_files(&*disk, name, files)?,
            };
            Ok(Self { contents, _open: open })
        })
    }

    /// File by file, in the order of their bytes.
    pub fn tensors(&self) -> &[Tensor] {
        &self.contents.tensors
    }

    /// The free text of the files' headers. Where they differ, the first file's holds.
    pub fn metadata(&self) -> Option<&BTreeMap<String, String>> {
        self.contents.metadata.as_ref()
    }
}

fn read_files(disk: &dyn Disk, name: &str, files: &[File]) -> Result<Contents, Error> {
    let mut all = Contents::default();
    for file in files {
        all.append(header::read(disk, Some(file))?);
    }
    match named_twice(&all.tensors) {
        Some(key) => Err(Error::Malformed(format!(
            "{name:?} in volume {:?} has the tensor {key:?} in two files; name one",
            disk.name()
        ))),
        None => Ok(all),
    }
}

fn named_twice(tensors: &[Tensor]) -> Option<&str> {
    let mut seen = BTreeSet::new();
    tensors.iter().map(|tensor| tensor.key.as_str()).find(|key| !seen.insert(*key))
}

/// Each tensor comes from the shard that the index names. One that the index omits comes from the shard that has it.
fn read_shards(
    disk: &dyn Disk,
    catalogue: &Catalogue,
    index: &File,
    open: &mut OpenFiles,
) -> Result<Contents, Error> {
    let fault = |what: String| {
        Error::Malformed(format!(
            "{:?} in volume {:?} is not a proper index: {what}",
            index.name,
            disk.name()
        ))
    };
    let too_long = || fault(format!("it has more than {MAX_HEADER_BYTES} bytes"));
    let text = choice::read_text(disk, index)?.ok_or_else(too_long)?;
    let mut fields: serde_json::Value =
        serde_json::from_str(&text).map_err(|error| fault(error.to_string()))?;
    let places = fields.get_mut("weight_map").and_then(|places| serde_json::from_value(places.take()).ok());
    let places: BTreeMap<String, String> =
        places.ok_or_else(|| fault("it has no weight_map of file names".into()))?;

    let folder = &index.name[..index.name.rfind('/').map_or(0, |slash| slash + 1)];
    let shards: BTreeSet<_> = places.values().collect();
    let find = |shard: &&String| {
        let file = catalogue.get(&format!("{folder}{shard}")).cloned();
        file.ok_or_else(|| fault(format!("the file {shard:?} is missing")))
    };
    let files = shards.iter().map(find).collect::<Result<Vec<_>, _>>()?;
    open.add(files.clone())?;
    let mut all = Contents::default();
    for (shard, file) in shards.into_iter().zip(&files) {
        let mut own = header::read(disk, Some(file))?;
        own.tensors.retain(|tensor| places.get(&tensor.key).is_none_or(|place| place == shard));
        all.append(own);
    }
    let found: BTreeSet<_> = all.tensors.iter().map(|tensor| &tensor.key).collect();
    if let Some((key, shard)) = places.iter().find(|(key, _)| !found.contains(key)) {
        return Err(fault(format!("the tensor {key:?} is not in {shard:?}")));
    }
    match named_twice(&all.tensors) {
        Some(key) => Err(fault(format!("it omits the tensor {key:?}, which two files have"))),
        None => Ok(all),
    }
}
