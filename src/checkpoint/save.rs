//! Writing sharded safetensors, as mlx-lm and transformers read them.

use super::folder::{INDEX, QUANTIZATION};
use super::journal::{JOURNAL, is_plain_name};
use super::replace::Replacement;
use super::shards::{is_shard, shard_name};
use super::{Files, Tensor, safetensors};
use crate::{Error, Result, Source};
use positioned_io::WriteAt;
use serde_json::{Value, json};
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::Path;

/// A tensor is read and written this many bytes at a time. It is a whole number of pieces of any converted tensor.
const PIECE_BYTES: u64 = 15 << 22;

/// Choices for [`save`]. Fill in the rest with `..SaveOptions::default()`.
pub struct SaveOptions<'a> {
    /// The most bytes of tensors in a shard, 5 GiB by default. A larger tensor gets a shard to itself.
    pub max_shard_bytes: u64,
    /// More files that are part of the checkpoint, such as `config.json`, by name.
    pub files: BTreeMap<String, Vec<u8>>,
    /// Told the bytes written and the bytes in all, before each step. An error from it cancels the save,
    /// unless the new files have begun to replace the old.
    pub progress: &'a dyn Fn(u64, u64) -> Result<()>,
}

impl Default for SaveOptions<'_> {
    fn default() -> Self {
        Self { max_shard_bytes: 5 << 30, files: BTreeMap::new(), progress: &|_, _| Ok(()) }
    }
}

/// Which of some tensors of these `sizes` go in each shard. The order is kept, and no shard is empty.
fn shard_ranges(sizes: impl IntoIterator<Item = u64>, limit: u64) -> Vec<Range<usize>> {
    let (mut shards, mut filled): (Vec<Range<usize>>, u64) = (Vec::new(), 0);
    for (number, size) in sizes.into_iter().enumerate() {
        filled = filled.saturating_add(size);
        match shards.last_mut().filter(|_| filled <= limit) {
            Some(shard) => shard.end += 1,
            None => {
                shards.push(number..number + 1);
                filled = size;
            }
        }
    }
    shards
}

/// Saves `files` in `folder`, as `model.safetensors` or as numbered shards, with an index.
///
/// A save that fails or is killed leaves the old checkpoint or the new one, whole. The folder's other files stay as
/// they are, and so do arrays that were lazily loaded from the old checkpoint. A file that is replaced keeps its mode,
/// and one that is a symbolic link stays one: its target is replaced. Saves to one folder take turns.
pub fn save(folder: impl AsRef<Path>, files: &Files, options: &SaveOptions) -> Result<()> {
    let folder = folder.as_ref();
    if let Some(name) = options.files.keys().find(|name| is_shard(name) || *name == INDEX) {
        return Err(Error::Invalid(format!("`{name}` is the name of one of the checkpoint's own files")));
    }
    let shards = shard_ranges(files.tensors.values().map(Tensor::bytes), options.max_shard_bytes);
    let count = shards.len();
    let shards = Vec::from_iter((1..).map(|number| shard_name(number, count)).zip(shards));
    let names = Vec::from_iter(files.tensors.keys());
    let weight_map = shards.iter().flat_map(|(file, shard)| names[shard.clone()].iter().map(move |name| (name, file)));
    let sizes = json!({ "total_size": total_bytes(files), "total_parameters": parameters(files) });
    let mut index = json!({ "metadata": sizes, "weight_map": BTreeMap::from_iter(weight_map) });
    index.sort_all_objects();
    write(folder, files, &shards, Some(format!("{index:#}\n").into_bytes()), options)
}

/// Saves `files` as the one safetensors file `path`, whatever its size, with [`SaveOptions::files`] beside it.
///
/// As with [`save`], a failure leaves the old files or the new ones, whole.
pub fn save_file(path: impl AsRef<Path>, files: &Files, options: &SaveOptions) -> Result<()> {
    let path = path.as_ref();
    let name = path.file_name().and_then(|name| name.to_str()).filter(|name| *name != JOURNAL);
    let name = name.filter(|name| !options.files.contains_key(*name));
    let name = name.ok_or_else(|| Error::file(path, "it is not a name that the file can have"))?;
    write(path.parent().unwrap_or(path), files, &[(name.into(), 0..files.tensors.len())], None, options)
}

fn total_bytes(files: &Files) -> u64 {
    files.tensors.values().map(Tensor::bytes).sum()
}

/// Writes the named `shards` of `files`. With an `index`, they replace all the shards that `folder` has.
fn write(
    folder: &Path,
    files: &Files,
    shards: &[(String, Range<usize>)],
    index: Option<Vec<u8>>,
    options: &SaveOptions,
) -> Result<()> {
    if let Some(name) = options.files.keys().find(|name| !is_plain_name(name)) {
        return Err(Error::Invalid(format!("`{name}` is not the name of a file in the checkpoint's folder")));
    } else if options.files.contains_key(JOURNAL) {
        return Err(Error::Invalid(format!("`{JOURNAL}` is the name of one of the checkpoint's own files")));
    }
    let tensors: Vec<(&String, &Tensor)> = files.tensors.iter().collect();
    let (metadata, total) = (header_metadata(files), total_bytes(files));
    let headers: Vec<_> = shards
        .iter()
        .map(|(_, shard)| safetensors::header(&tensors[shard.clone()], &metadata))
        .collect::<Result<_>>()?;
    let others =
        options.files.iter().map(|(name, bytes)| (name.as_str(), bytes)).chain(index.iter().map(|it| (INDEX, it)));
    let is_replaced = |name: &str| index.is_some() && is_shard(name);

    let names = others.clone().map(|(name, _)| name.to_owned()).chain(shards.iter().map(|(name, _)| name.clone()));
    let replacement = Replacement::begin(folder, names.collect(), is_replaced)?;
    let (mut done, mut piece) = (0, Vec::new());
    for ((name, shard), (header, offsets)) in shards.iter().zip(headers) {
        let failed = |error| Error::file(&folder.join(name), error);
        let mut file = replacement.create(name, is_replaced).map_err(failed)?;
        file.write_all_at(0, &header).map_err(failed)?;
        for (&(tensor_name, tensor), offset) in tensors[shard.clone()].iter().zip(offsets) {
            for start in (0..tensor.bytes()).step_by(PIECE_BYTES as usize) {
                (options.progress)(done, total)?;
                piece.resize(PIECE_BYTES.min(tensor.bytes() - start) as usize, 0);
                tensor.read(start, &mut piece).map_err(|error| match error {
                    Error::Invalid(cause) => Error::Invalid(format!("cannot save `{tensor_name}`: {cause}")),
                    other => other,
                })?;
                file.write_all_at(offset + start, &piece).map_err(failed)?;
                done += piece.len() as u64;
            }
        }
        file.sync_all().map_err(failed)?;
    }
    for (name, bytes) in others {
        (options.progress)(done, total)?;
        let written = replacement
            .create(name, |_| false)
            .and_then(|mut file| file.write_all_at(0, bytes).and_then(|()| file.sync_all()));
        written.map_err(|error| Error::file(&folder.join(name), error))?;
    }
    replacement.commit(&|| (options.progress)(done, total))
}

fn header_metadata(files: &Files) -> HashMap<String, String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let mut metadata: HashMap<_, _> = files.metadata.iter().map(|(key, value)| (key.clone(), text(value))).collect();
    metadata.entry("format".into()).or_insert(if files.quantization.is_null() { "pt" } else { "mlx" }.into());
    metadata.extend(files.quantization.is_object().then(|| (QUANTIZATION.into(), files.quantization.to_string())));
    metadata
}

/// The number of values, counting those of quantized weights as unpacked and leaving out their scales.
fn parameters(files: &Files) -> usize {
    let weights = files.weight_names().map(|name| match files.weight(name) {
        Ok((Some(format), tensors)) if format.check(0).is_ok() => {
            tensors[1].shape().iter().product::<usize>() * format.group_size()
        }
        _ => files.tensors[name].shape().iter().product(),
    });
    weights.sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::read_json;

    #[test]
    fn shard_boundaries_are_those_of_mlx_lm() {
        assert_eq!(shard_ranges([11, 4, 6, 1], 10), [0..1, 1..3, 3..4]);
        let reference: Value = read_json(Path::new("tests/reference/data/make_shards.json")).unwrap();
        for case in reference["cases"].as_array().unwrap() {
            let sizes = case["sizes"].as_array().unwrap().iter().map(|size| size.as_u64().unwrap());
            let shards: Vec<Vec<usize>> =
                shard_ranges(sizes, case["limit"].as_u64().unwrap()).into_iter().map(Vec::from_iter).collect();
            assert_eq!(json!(shards), case["shards"], "{}", case["name"]);
        }
    }
}
