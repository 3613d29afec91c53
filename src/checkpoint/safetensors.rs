//! The header of one safetensors file.

use super::Tensor;
use super::file::{OpenFile, Region};
use super::folder::Contents;
use crate::{DType, Result};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use std::path::Path;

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

pub fn open(path: &Path) -> Result<Contents> {
    let file = OpenFile::open(path)?;
    let mut start = [0; 8];
    if file.len < 8 {
        return Err(file.error(format!("it is cut short, at {} bytes", file.len)));
    }
    file.read(0, &mut start)?;
    let header_bytes = u64::from_le_bytes(start);
    if &start == b"version " {
        return Err(file.error("it is a Git LFS pointer, not the weights: run `git lfs pull`"));
    } else if header_bytes > MAX_HEADER_BYTES {
        return Err(file.error(format!(
            "it is not safetensors: a header has at most {MAX_HEADER_BYTES} bytes, not {header_bytes}"
        )));
    } else if 8 + header_bytes > file.len {
        return Err(file.error("it is cut short, inside its header"));
    }
    let mut header = vec![0; header_bytes as usize];
    file.read(8, &mut header)?;
    let header: Metadata =
        serde_json::from_slice(&header).map_err(|error| file.error(format!("its header is damaged: {error}")))?;
    let expected = (8 + header_bytes).saturating_add(header.data_len() as u64);
    if expected != file.len {
        let fault = if expected > file.len { "cut short" } else { "too long" };
        return Err(
            file.error(format!("it is {fault}: it has {} bytes, and its header describes {expected}", file.len))
        );
    }

    let mut contents = Contents {
        metadata: header.metadata().iter().flatten().map(|(k, v)| (k.clone(), v.clone())).collect(),
        ..Contents::default()
    };
    for (name, info) in header.tensors() {
        // The sizes of an empty tensor are not bounded by the file's.
        if info
            .shape
            .iter()
            .try_fold(1usize, |count, &size| count.checked_mul(size.max(1)))
            .is_none_or(|count| count >= 1 << 48)
        {
            return Err(file.error(format!("`{name}` has the absurd shape {:?}", info.shape)));
        }
        let dtype =
            DTYPES.iter().find(|pair| pair.0 == info.dtype).map(|pair| pair.1).ok_or_else(|| info.dtype.to_string());
        let bytes = Region { file: file.clone(), start: 8 + header_bytes + info.data_offsets.0 as u64 };
        contents.tensors.insert(name, Tensor { dtype, shape: info.shape.clone(), bytes });
    }
    Ok(contents)
}
