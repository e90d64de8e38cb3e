//! Which files a name stands for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use regex_lite::Regex;

use crate::{Catalogue, Error, File};

const INDEX_SUFFIX: &str = ".safetensors.index.json";
/// As in model-00002-of-00003.safetensors.
static SHARD_NAME: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?s)^(.*[^0-9]|)([0-9]{1,9})([-_]of[-_])([0-9]{1,9})([^0-9/][^/]*)$").expect("it is our own")
});

pub(super) fn is_index(name: &str) -> bool {
    name.ends_with(INDEX_SUFFIX)
}

pub(super) fn choose(catalogue: &Catalogue, volume: &str, name: &str) -> Result<Vec<File>, Error> {
    let candidates =
        [name.into(), format!("{name}/model.safetensors"), format!("{name}/model{INDEX_SUFFIX}")];
    if let Some(file) = candidates.iter().find_map(|name: &String| catalogue.get(name)) {
        return Ok(vec![file.clone()]);
    }
    let inside = || {
        catalogue.files().filter(|file| file.name.rsplit_once('/').is_some_and(|(folder, _)| folder == name))
    };
    let mut chosen: Vec<_> = inside().filter(|file| is_index(&file.name)).cloned().collect();
    if chosen.len() != 1 {
        chosen = inside().filter(|file| file.name.ends_with(".safetensors")).cloned().collect();
    }
    if chosen.is_empty() {
        return Err(Error::NotFound(volume.into(), format!("{name}/*.safetensors")));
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
