//! Checkpoints in the safetensors format. This finds and describes their tensors, and the caller moves the bytes.

mod choice;
mod header;
mod tensor;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use header::MAX_HEADER_BYTES;
pub use header::{Header, TensorSpec};
pub use tensor::{Runs, Tensor};

use crate::catalogue::until_steady;
use crate::{Catalogue, Disk, Error, File, OpenFiles};

/// The tensors of a file or of a model's folder. Its files are open for as long as it lives.
pub struct Checkpoint {
    tensors: Vec<Tensor>,
    _open: OpenFiles,
}

impl Checkpoint {
    /// A folder means `model.safetensors`, or else the shards of its index, or else all its `.safetensors` files.
    /// Without a name it is the file at the start of the volume's raw bytes.
    pub fn open(disk: Arc<dyn Disk>, name: Option<&str>) -> Result<Self, Error> {
        let Some(name) = name.map(|name| name.trim_end_matches('/')) else {
            return Ok(Self { tensors: header::read(&*disk, None)?, _open: OpenFiles::none(disk) });
        };
        until_steady(|| {
            let catalogue = match name.rsplit_once('/') {
                // Its shards lie beside it.
                parts if choice::is_index(name) => {
                    Catalogue::read_under(&*disk, parts.map(|(folder, _)| folder))?
                }
                _ => Catalogue::read_part(&*disk, name)?,
            };
            let chosen = choice::choose(&catalogue, disk.name(), name)?;
            let mut open = OpenFiles::none(disk.clone());
            open.add(chosen.clone())?;
            let tensors = match &chosen[..] {
                [index] if choice::is_index(&index.name) => {
                    read_shards(&*disk, &catalogue, index, &mut open)?
                }
                files => read_files(&*disk, name, files)?,
            };
            Ok(Self { tensors, _open: open })
        })
    }

    /// File by file, in the order of their bytes.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }
}

fn read_files(disk: &dyn Disk, name: &str, files: &[File]) -> Result<Vec<Tensor>, Error> {
    let mut tensors = Vec::new();
    for file in files {
        tensors.extend(header::read(disk, Some(file))?);
    }
    match named_twice(&tensors) {
        Some(key) => Err(Error::Malformed(format!(
            "{name:?} in volume {:?} has the tensor {key:?} in two files; name one",
            disk.name()
        ))),
        None => Ok(tensors),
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
) -> Result<Vec<Tensor>, Error> {
    let fault = |what: String| {
        Error::Malformed(format!(
            "{:?} in volume {:?} is not a proper index: {what}",
            index.name,
            disk.name()
        ))
    };
    if index.size_bytes > MAX_HEADER_BYTES {
        return Err(fault(format!("it has more than {MAX_HEADER_BYTES} bytes")));
    }
    let mut bytes = vec![0; index.size_bytes as usize];
    disk.read_object(index.object(), 0, &mut bytes)?;
    let mut fields: serde_json::Value = serde_json::from_str(&encoding_rs::UTF_8.decode(&bytes).0)
        .map_err(|error| fault(error.to_string()))?;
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
    let mut tensors = Vec::new();
    for (shard, file) in shards.into_iter().zip(&files) {
        let own = header::read(disk, Some(file))?.into_iter();
        tensors.extend(own.filter(|tensor| places.get(&tensor.key).is_none_or(|place| place == shard)));
    }
    let found: BTreeSet<_> = tensors.iter().map(|tensor| &tensor.key).collect();
    if let Some((key, shard)) = places.iter().find(|(key, _)| !found.contains(key)) {
        return Err(fault(format!("the tensor {key:?} is not in {shard:?}")));
    }
    match named_twice(&tensors) {
        Some(key) => Err(fault(format!("it omits the tensor {key:?}, which two files have"))),
        None => Ok(tensors),
    }
}
