//! Which files a name stands for.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::LazyLock;

use regex_lite::Regex;

use super::header::MAX_HEADER_BYTES;
use crate::{Catalogue, Disk, Error, File};

/// Those that models are published with.
const VARIANTS: [&str; 7] = ["fp32", "fp16", "bf16", "fp8", "ema", "non_ema", "no_ema"];
/// As in model.safetensors.index.json, and a variant's model.safetensors.index.fp16.json.
static INDEX_NAME: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\.safetensors\.index(\.[^/]+)?\.json$").expect("it is our own"));
/// As in model-00002-of-00003.safetensors.
static SHARD_NAME: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?s)^(.*[^0-9]|)([0-9]{1,9})([-_]of[-_])([0-9]{1,9})([^0-9/][^/]*)$").expect("it is our own")
});

pub(super) fn is_index(name: &str) -> bool {
    INDEX_NAME.is_match(name)
}

/// The text of a file that describes a checkpoint, unless it is longer than any such file may be.
pub(super) fn read_text(disk: &dyn Disk, file: &File) -> Result<Option<String>, Error> {
    if file.size_bytes > MAX_HEADER_BYTES {
        return Ok(None);
    }
    let mut bytes = vec![0; file.size_bytes as usize];
    disk.read_object(file.object(), 0, &mut bytes).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => Error::Replaced(disk.name().into(), file.name.clone()),
        _ => error.into(),
    })?;
    Ok(Some(encoding_rs::UTF_8.decode(&bytes).0.into()))
}

/// One index, or the files that hold the tensors. It takes the steps of `transformers`, and then is more lenient.
pub(super) fn choose(
    disk: &dyn Disk,
    catalogue: &Catalogue,
    name: &str,
    variant: Option<&str>,
) -> Result<Vec<File>, Error> {
    if let Some(file) = catalogue.get(name) {
        return match variant {
            Some(_) => Err(Error::Invalid(format!("{name:?} is a file, and only a folder has variants"))),
            None => Ok(vec![file.clone()]),
        };
    }
    let folder = main_snapshot(disk, catalogue, name)?.unwrap_or(name.into());
    let infix = variant.map_or(String::new(), |variant| format!(".{variant}"));
    let usual = match configured_weights(disk, catalogue, &folder)? {
        Some(weights) if variant.is_none() => {
            let weights = format!("{folder}/{weights}");
            let file = catalogue.get(&weights).cloned();
            return Ok(vec![file.ok_or_else(|| Error::NotFound(disk.name().into(), weights))?]);
        }
        _ => [format!("model{infix}.safetensors"), format!("model.safetensors.index{infix}.json")],
    };
    match usual.iter().find_map(|file| catalogue.get(&format!("{folder}/{file}"))) {
        Some(file) => Ok(vec![file.clone()]),
        None => unusual_weights(catalogue, disk.name(), &folder, &infix),
    }
}

/// For a model's folder in the cache of the Hugging Face hub.
fn main_snapshot(disk: &dyn Disk, catalogue: &Catalogue, folder: &str) -> Result<Option<String>, Error> {
    let Some(reference) = catalogue.get(&format!("{folder}/refs/main")) else { return Ok(None) };
    Ok(read_text(disk, reference)?.map(|revision| format!("{folder}/snapshots/{}", revision.trim())))
}

/// The file that the model's configuration names, if it names one.
fn configured_weights(disk: &dyn Disk, catalogue: &Catalogue, folder: &str) -> Result<Option<String>, Error> {
    let Some(file) = catalogue.get(&format!("{folder}/config.json")) else { return Ok(None) };
    let config =
        read_text(disk, file)?.and_then(|text| serde_json::from_str::<serde_json::Value>(&text).ok());
    Ok(config.and_then(|config| config["transformers_weights"].as_str().map(String::from)))
}

/// The folder's only index, or else all its files of that variant. `infix` is empty, or such as ".fp16".
fn unusual_weights(
    catalogue: &Catalogue,
    volume: &str,
    folder: &str,
    infix: &str,
) -> Result<Vec<File>, Error> {
    let visible = catalogue.files().filter_map(|file| {
        let (_, base) = file.name.rsplit_once('/').filter(|(parent, _)| *parent == folder)?;
        // Such as the ._model.safetensors that macOS leaves.
        (!base.starts_with('.')).then_some((base, file))
    });
    let visible: BTreeMap<_, _> = visible.collect();
    let having = |is_wanted: &dyn Fn(&str) -> bool| -> Vec<File> {
        visible.iter().filter(|(base, _)| is_wanted(base)).map(|(_, file)| (*file).clone()).collect()
    };
    let is_of_variant = |stem: &str| match infix {
        // Leaves out unet.fp16.safetensors if there is unet.safetensors, but not part.1 beside part.
        "" => stem.rsplit_once('.').is_none_or(|(plain, variant)| {
            !(VARIANTS.contains(&variant) && visible.contains_key(&*format!("{plain}.safetensors")))
        }),
        _ => stem.ends_with(infix) || stem.contains(&format!("{infix}-")),
    };
    let mut chosen = having(&|base| base.ends_with(&format!(".safetensors.index{infix}.json")));
    if chosen.len() != 1 {
        chosen = having(&|base| base.strip_suffix(".safetensors").is_some_and(is_of_variant));
    }
    if chosen.is_empty() {
        return Err(Error::NotFound(volume.into(), format!("{folder}/*{infix}.safetensors")));
    }
    match missing_shard(&chosen) {
        Some((number, pattern)) => {
            Err(Error::Malformed(format!("volume {volume:?} lacks shard {number} of {pattern:?}")))
        }
        None => Ok(chosen),
    }
}

/// Without an index, only their names say how many there must be. Some writers count from 0.
fn missing_shard(files: &[File]) -> Option<(u32, String)> {
    let mut series: BTreeMap<(String, u32), BTreeSet<u32>> = BTreeMap::new();
    for found in files.iter().filter_map(|file| SHARD_NAME.captures(&file.name)) {
        let (_, [before, number, between, total, after]) = found.extract();
        let [number, count] = [number, total].map(|digits| digits.parse().expect("up to nine digits"));
        series.entry((format!("{before}*{between}{total}{after}"), count)).or_default().insert(number);
    }
    series.into_iter().find_map(|((pattern, count), numbers)| {
        let first = u32::from(!numbers.contains(&0));
        Some(((first..first + count).find(|number| !numbers.contains(number))?, pattern))
    })
}
