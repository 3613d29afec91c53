//! The header of one GGUF file, of version 2 or 3.
//!
//! Every count is checked against a limit before anything is made of it, so a damaged file costs little time or memory.

use super::file::OpenFile;
use super::tensor::elements;
use super::{Files, Tensor, TensorType, ggml_types};
use crate::{Error, Result};
use positioned_io::Cursor;
use serde_json::Value;
use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;
use std::sync::Arc;

const MAX_HEADER_BYTES: u64 = 100_000_000;
const MAX_TENSORS: u64 = 1 << 20;
/// Keys and elements of lists, together. The largest vocabularies have about a million.
const MAX_VALUES: u64 = 1 << 22;
const CUT_SHORT: &str = "it is cut short, inside its header";

struct Parser<'a> {
    reader: BufReader<Cursor<&'a File>>,
    position: u64,
    end: u64,
    values_left: u64,
}

struct TensorInfo {
    name: String,
    dtype: TensorType,
    shape: Vec<usize>,
    /// From the start of the data.
    offset: u64,
    /// The size is not known for a type that is newer than this library.
    bytes: Option<u64>,
}

type Parsed<T> = Result<T, String>;

impl Parser<'_> {
    fn advance(&mut self, bytes: u64) -> Parsed<usize> {
        self.position = self.position.saturating_add(bytes);
        if self.position > self.end {
            Err(CUT_SHORT.into())
        } else if self.position > MAX_HEADER_BYTES {
            Err(format!("its header is longer than {MAX_HEADER_BYTES} bytes"))
        } else {
            Ok(bytes as usize)
        }
    }

    fn bytes<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        let mut bytes = [0; N];
        self.advance(N as u64)?;
        self.reader.read_exact(&mut bytes).map(|()| bytes).map_err(|error| error.to_string())
    }

    fn u32(&mut self) -> Parsed<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Parsed<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn text(&mut self) -> Parsed<String> {
        let len = self.u64()?;
        let mut bytes = vec![0; self.advance(len)?];
        self.reader.read_exact(&mut bytes).map_err(|error| error.to_string())?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn count(&mut self) -> Parsed<u64> {
        let count = self.u64()?;
        let left = self.values_left.checked_sub(count);
        self.values_left =
            left.ok_or_else(|| format!("it claims {count} values, and a header may have {MAX_VALUES}"))?;
        Ok(count)
    }

    fn value(&mut self, kind: u32, in_list: bool) -> Parsed<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => f32::from_le_bytes(self.bytes()?).into(),
            7 => (self.bytes()? != [0]).into(),
            8 => self.text()?.into(),
            9 if !in_list => {
                let (kind, count) = (self.u32()?, self.count()?);
                (0..count).map(|_| self.value(kind, true)).collect::<Parsed<_>>()?
            }
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => f64::from_le_bytes(self.bytes()?).into(),
            _ => return Err(format!("it has a value of the unknown type {kind}")),
        })
    }

    fn tensor(&mut self) -> Parsed<TensorInfo> {
        let (name, rank) = (self.text()?, self.u32()?);
        if rank > 4 {
            return Err(format!("`{name}` has {rank} axes, and GGUF allows 4"));
        }
        let mut shape: Vec<usize> = (0..rank).map(|_| self.u64().map(|size| size as usize)).collect::<Parsed<_>>()?;
        shape.reverse();
        let count = elements(&shape).ok_or_else(|| format!("`{name}` has the absurd shape {shape:?}"))?;
        let (number, offset) = (self.u32()?, self.u64()?);
        let Some((dtype, block_values, block_bytes)) = ggml_types::by_number(number) else {
            let dtype = TensorType::Other(format!("GGML_TYPE_{number}"));
            return Ok(TensorInfo { name, dtype, shape, offset, bytes: None });
        };
        let width = shape.last().map_or(1, |&width| width as u64);
        if !width.is_multiple_of(block_values) {
            return Err(format!(
                "`{name}`: {dtype} needs rows that are a multiple of {block_values} wide, not {width}"
            ));
        }
        Ok(TensorInfo { name, dtype, shape, offset, bytes: Some(count / block_values * block_bytes) })
    }

    fn files(&mut self, file: &Arc<OpenFile>) -> Parsed<Files> {
        let (_magic, version, tensors) = (self.u32()?, self.u32()?, self.u64()?);
        if !(2..=3).contains(&version) {
            return Err(format!("it is GGUF of version {version}, and only little-endian 2 and 3 are supported"));
        } else if tensors > MAX_TENSORS {
            return Err(format!("it claims {tensors} tensors, and a file may have {MAX_TENSORS}"));
        }
        let mut files = Files::default();
        for _ in 0..self.count()? {
            let (key, kind) = (self.text()?, self.u32()?);
            if files.metadata.insert(key.clone(), self.value(kind, false)?).is_some() {
                return Err(format!("it has the key `{key}` twice"));
            }
        }
        let infos: Vec<_> = (0..tensors).map(|_| self.tensor()).collect::<Parsed<_>>()?;
        let alignment = files.metadata.get("general.alignment").map_or(Some(32), Value::as_u64);
        let alignment = alignment
            .filter(|bytes| bytes.is_power_of_two() && *bytes <= 1 << 30)
            .ok_or("its alignment is not a power of two")?;
        let data = self.position.next_multiple_of(alignment);
        let starts = BTreeSet::from_iter(infos.iter().map(|info| info.offset).chain([file.len.saturating_sub(data)]));
        for TensorInfo { name, dtype, shape, offset, bytes } in infos {
            let up_to_next = || starts.range(offset..).nth(1).map_or(0, |next| next - offset);
            let bytes = bytes.unwrap_or_else(up_to_next);
            let range = data.saturating_add(offset)..data.saturating_add(offset).saturating_add(bytes);
            if range.end > file.len {
                return Err(format!("it is cut short: it has {} bytes, and `{name}` ends at {}", file.len, range.end));
            } else if files.tensors.insert(name.clone(), Tensor::in_file(file, range, dtype, shape)).is_some() {
                return Err(format!("it has the tensor `{name}` twice"));
            }
        }
        Ok(files)
    }
}

pub(super) fn open(file: &Arc<OpenFile>) -> Result<Files> {
    let reader = BufReader::with_capacity(1 << 16, file.cursor());
    Parser { reader, position: 0, end: file.len, values_left: MAX_VALUES }
        .files(file)
        .map_err(|cause| file.error(cause))
}

/// Whether `path` is the start of a GGUF file, and ends before its header does.
///
/// Once it does not, a file that is being downloaded can be given its full length and [`open`](super::open)ed, to see
/// what model it is.
pub fn lacks_header(path: impl AsRef<Path>) -> bool {
    let files = OpenFile::open(path.as_ref()).and_then(|file| open(&file));
    matches!(files, Err(Error::File { cause, .. }) if cause == CUT_SHORT)
}
