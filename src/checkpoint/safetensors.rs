//! The header of one safetensors file.

use super::file::OpenFile;
use super::tensor::elements;
use super::{Files, Tensor, TensorType};
use crate::{DType, Error, Result, Source};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::de::IgnoredAny;
use serde_json::Value;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

const DTYPES: [(Dtype, DType); 7] = [
    (Dtype::F32, DType::F32),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::I32, DType::I32),
    (Dtype::U32, DType::U32),
    (Dtype::U8, DType::U8),
    (Dtype::BOOL, DType::Bool),
];

/// Fails on a name that is given twice, where a plain map would keep the last.
#[derive(serde::Deserialize)]
struct Names(#[serde(with = "serde_with::rust::maps_duplicate_key_is_error")] BTreeMap<String, IgnoredAny>);

pub fn open(file: &Arc<OpenFile>, first_bytes: [u8; 8]) -> Result<Files> {
    let header_bytes = u64::from_le_bytes(first_bytes);
    if header_bytes > MAX_HEADER_BYTES {
        return Err(file.error(format!(
            "it is neither safetensors nor GGUF: a header has at most {MAX_HEADER_BYTES} bytes, not {header_bytes}"
        )));
    } else if 8 + header_bytes > file.len {
        return Err(file.error("it is cut short, inside its header"));
    }
    let mut text = vec![0; header_bytes as usize];
    file.read(8, &mut text)?;
    let damaged = |error| file.error(format!("its header is damaged: {error}"));
    let Names(names) = serde_json::from_slice(&text).map_err(damaged)?;
    let (header, start): (Metadata, _) = (serde_json::from_slice(&text).map_err(damaged)?, 8 + header_bytes);
    let expected = start.saturating_add(header.data_len() as u64);
    if expected != file.len {
        let fault = if expected > file.len { "cut short" } else { "too long" };
        return Err(
            file.error(format!("it is {fault}: it has {} bytes, and its header describes {expected}", file.len))
        );
    }

    let mut files = Files::default();
    files.metadata.extend(header.metadata().iter().flatten().map(|(key, text)| (key.clone(), text.as_str().into())));
    let mut infos: Vec<_> = names.into_keys().filter_map(|name| Some((header.info(&name)?, name))).collect();
    infos.sort_by_key(|(info, _)| info.data_offsets);
    for (TensorInfo { dtype, shape, data_offsets }, name) in infos {
        elements(shape).ok_or_else(|| file.error(format!("`{name}` has the absurd shape {shape:?}")))?;
        let known = DTYPES.iter().find(|pair| pair.0 == *dtype);
        let dtype = known.map_or_else(|| TensorType::Other(dtype.to_string()), |pair| TensorType::Dense(pair.1));
        let range = start + data_offsets.0 as u64..start + data_offsets.1 as u64;
        files.tensors.insert(name, Tensor::in_file(file, range, dtype, shape.clone()));
    }
    Ok(files)
}

/// The bytes that start a file of `tensors`, and where in the file each of those goes.
pub fn header(tensors: &[(&String, &Tensor)], metadata: &HashMap<String, String>) -> Result<(Vec<u8>, Vec<u64>)> {
    // Readers need each tensor aligned to its elements, and the format allows no gaps, so odd sizes go last.
    let mut order = Vec::from_iter(0..tensors.len());
    order.sort_by_key(|&i| std::cmp::Reverse(tensors[i].1.bytes().trailing_zeros().min(3)));
    let (mut infos, mut offsets, mut end) = (Vec::new(), vec![0; tensors.len()], 0);
    for i in order {
        let (name, tensor) = tensors[i];
        let dtype = match tensor.dtype() {
            TensorType::Dense(dtype) => DTYPES.iter().find(|pair| pair.1 == *dtype).map(|pair| pair.0),
            TensorType::Other(name) => serde_json::from_value(Value::from(name.as_str())).ok(),
            TensorType::Blocks(_) => None,
        };
        let dtype = dtype.filter(|_| name != "__metadata__");
        let dtype = dtype.ok_or_else(|| Error::Invalid(format!("safetensors cannot hold {tensor:?} as `{name}`")))?;
        (offsets[i], end) = (end, end + tensor.bytes());
        infos.push((
            name.clone(),
            TensorInfo { dtype, shape: tensor.shape().to_vec(), data_offsets: (offsets[i] as usize, end as usize) },
        ));
    }
    let header = Metadata::new(Some(metadata.clone()), infos).map_err(|error| Error::Invalid(error.to_string()))?;
    // Through a sorted map, so that equal checkpoints are equal files.
    let mut sorted = serde_json::to_value(header).map_err(|error| Error::Invalid(error.to_string()))?;
    sorted.sort_all_objects();
    let mut text = sorted.to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    if text.len() as u64 > MAX_HEADER_BYTES {
        return Err(Error::Invalid(format!(
            "a shard's header would pass the format's limit of {MAX_HEADER_BYTES} bytes"
        )));
    }
    let start = 8 + text.len() as u64;
    Ok((
        [&(text.len() as u64).to_le_bytes(), &text[..]].concat(),
        offsets.into_iter().map(|offset| start + offset).collect(),
    ))
}
