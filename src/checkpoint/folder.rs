//! Which files make up a checkpoint.

use super::file::{OpenFile, Stamp};
use super::journal::{self, Journal, is_plain_name};
use super::shards::{shard_name, shard_number};
use super::{Files, fp8, gguf, read_json, safetensors};
use crate::{Error, Result, Source};
use serde::Deserialize;
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

pub(super) const INDEX: &str = "model.safetensors.index.json";
/// The key of a safetensors header under which `save` puts [`Files::quantization`].
pub(super) const QUANTIZATION: &str = "quantization";

/// How often to open a checkpoint again, because a save replaced it meanwhile.
const MAX_ATTEMPTS: usize = 100;

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// Opens a checkpoint and reads its headers.
///
/// `path` is a `.safetensors` file, a `.gguf` file or any part of a split one, or a folder. A folder has the files
/// that its index names or, without one, its `model*.safetensors`, its `*.safetensors` or one GGUF.
///
/// If a save to the folder was killed, this first finishes it or clears it away. Where it may not write, and while a
/// save is running, it still reads one whole checkpoint.
pub fn open(path: impl AsRef<Path>) -> Result<Files> {
    let path = path.as_ref();
    let look = || Folder::at(if path.is_dir() { path } else { path.parent().unwrap_or(path) });
    let mut before = look()?;
    for _ in 1..MAX_ATTEMPTS {
        let (files, after) = (open_in(&before, path), look()?);
        if after == before && (files.is_ok() || after.journal.is_none()) {
            return files;
        }
        before = after;
    }
    open_in(&before, path)
}

/// The file `name` of the checkpoint in `folder`, such as `config.json`, if it has one.
///
/// That is `folder.join(name)`, except while a save has yet to move it there: see [`open`].
pub fn companion(folder: impl AsRef<Path>, name: &str) -> Result<Option<PathBuf>> {
    Ok(Some(Folder::at(folder.as_ref())?.file(name)).filter(|file| file.exists()))
}

/// A folder at one moment. Two are equal if no save has changed its checkpoint in between.
#[derive(PartialEq)]
struct Folder<'a> {
    path: &'a Path,
    journal: Option<Journal>,
    /// Every save writes a new index.
    index: Option<Stamp>,
}

impl<'a> Folder<'a> {
    fn at(path: &'a Path) -> Result<Self> {
        // If this fails, the journal says where the files are.
        let _ = journal::recover(path, false);
        let folder = Self { path, journal: Journal::read(path)?, index: None };
        Ok(Self { index: folder.file(INDEX).metadata().ok().map(|index| Stamp::of(&index)), ..folder })
    }

    fn file(&self, name: &str) -> PathBuf {
        self.journal.as_ref().map_or_else(|| self.path.join(name), |journal| journal.locate(self.path, name))
    }
}

fn open_in(folder: &Folder, path: &Path) -> Result<Files> {
    let mut files = match path.is_dir() {
        true if folder.index.is_some() => indexed(folder)?,
        true => unindexed(path)?,
        false => whole(&path.file_name().and_then(|name| name.to_str()).map_or(path.into(), |name| folder.file(name)))?,
    };
    let config = folder.file("config.json");
    // Anything but an object is someone else's note under the same name.
    let note = files.metadata.get(QUANTIZATION).and_then(Value::as_str);
    if let Some(Ok(settings @ Value::Object(_))) = note.map(serde_json::from_str) {
        files.metadata.remove(QUANTIZATION);
        files.quantization = settings;
    } else if config.exists() && files.tensors.keys().any(|name| name.ends_with(".scales")) {
        files.quantization = read_json::<Value>(&config)?[QUANTIZATION].as_object().cloned().into();
    }
    if config.exists() && files.tensors.values().any(fp8::is_codes) {
        files.fp8_block = fp8::block_size(&read_json(&config)?);
    }
    Ok(files)
}

fn one(path: &Path) -> Result<Files> {
    let (file, mut first_bytes) = (OpenFile::open(path)?, [0; 8]);
    if file.len < 8 {
        return Err(file.error(format!("it is cut short, at {} bytes", file.len)));
    }
    file.read(0, &mut first_bytes)?;
    match &first_bytes {
        b"version " => Err(file.error("it is a Git LFS pointer, not the weights: run `git lfs pull`")),
        // PowerInfer's files differ from GGUF only in these bytes.
        [b'G', b'G', b'U', b'F', ..] | [b'P', b'W', b'R', b'I', ..] => gguf::open(&file),
        _ => safetensors::open(&file, first_bytes),
    }
}

/// A file and, if it is part of a split GGUF, the other parts.
fn whole(path: &Path) -> Result<Files> {
    let files = one(path)?;
    let Some(count) = files.metadata.get("split.count").and_then(Value::as_u64).filter(|&count| count > 1) else {
        return Ok(files);
    };
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let stem = name
        .strip_suffix(&format!("-of-{count:05}.gguf"))
        .and_then(|rest| rest.rsplit_once('-'))
        .filter(|_| count <= 99_999);
    let (stem, _) = stem.ok_or_else(|| {
        Error::file(path, format!("it is one of {count} parts, so its name must end like -00001-of-{count:05}.gguf"))
    })?;
    let all = merge((1..=count).map(|part| path.with_file_name(format!("{stem}-{part:05}-of-{count:05}.gguf"))))?;
    match all.metadata.get("split.tensors.count").and_then(Value::as_u64) {
        Some(expected) if expected != all.tensors.len() as u64 => {
            Err(Error::file(path, format!("its parts have {} tensors, and should have {expected}", all.tensors.len())))
        }
        _ => Ok(all),
    }
}

fn indexed(folder: &Folder) -> Result<Files> {
    let index = folder.file(INDEX);
    let Index { weight_map } = read_json(&index)?;
    if let Some(outside) = weight_map.values().find(|file| !is_plain_name(file)) {
        return Err(Error::file(&index, format!("it points outside its folder, to {outside}")));
    }
    let shards = BTreeSet::from_iter(weight_map.values());
    let paths = BTreeMap::from_iter(shards.into_iter().map(|shard| (shard, folder.file(shard))));
    let files = merge(paths.values().cloned())?;
    let is_there =
        |name: &str, shard| files.tensors.get(name).is_some_and(|tensor| tensor.file() == Some(&paths[shard]));
    if let Some((name, shard)) = weight_map.iter().find(|(name, shard)| !is_there(name, *shard)) {
        return Err(Error::file(&index, format!("it puts `{name}` in {shard}, which does not have it")));
    }
    match files.tensors.keys().find(|name| !weight_map.contains_key(*name)) {
        Some(name) => Err(Error::file(&index, format!("it does not list `{name}`, which a shard has"))),
        None => Ok(files),
    }
}

fn unindexed(folder: &Path) -> Result<Files> {
    let names = folder
        .read_dir()
        .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect::<Result<BTreeSet<_>, _>>());
    let names = names.map_err(|error| Error::file(folder, error))?;
    let like = |start: &str, end: &str| -> Vec<&str> {
        names
            .iter()
            .filter_map(|name| name.to_str())
            .filter(|name| name.starts_with(start) && name.ends_with(end) && !name.starts_with('.'))
            .collect()
    };
    let shards = Some(like("model", ".safetensors"))
        .filter(|shards| !shards.is_empty())
        .unwrap_or_else(|| like("", ".safetensors"));
    if let Some((_, count)) = shards.iter().find_map(|name| shard_number(name)).filter(|shard| shard.1 > 1)
        && let Some(missing) =
            (1..=count).map(|number| shard_name(number, count)).find(|name| !shards.contains(&name.as_str()))
    {
        return Err(Error::file(&folder.join(missing), "this shard is missing"));
    }
    let ggufs: Vec<&str> =
        like("", ".gguf").into_iter().filter(|name| !name.contains("-of-") || name.contains("-00001-of-")).collect();
    match (shards.is_empty(), &ggufs[..]) {
        (false, _) => merge(shards.iter().map(|name| folder.join(name))),
        (true, [only]) => whole(&folder.join(only)),
        (true, []) => Err(Error::file(folder, "it has no .safetensors or .gguf file")),
        (true, several) => {
            Err(Error::file(folder, format!("it has several models, so name one: {}", several.join(", "))))
        }
    }
}

fn merge(paths: impl IntoIterator<Item = PathBuf>) -> Result<Files> {
    let mut all = Files::default();
    for path in paths {
        let Files { tensors, metadata, .. } = one(&path)?;
        metadata.into_iter().for_each(|(key, value)| _ = all.metadata.entry(key).or_insert(value));
        for (name, tensor) in tensors {
            if let Some(other) = all.tensors.insert(name.clone(), tensor) {
                return Err(Error::file(
                    &path,
                    format!("`{name}` is also in {}", other.file().unwrap_or(&path).display()),
                ));
            }
        }
    }
    Ok(all)
}
