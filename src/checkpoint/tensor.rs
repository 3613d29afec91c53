//! A tensor that is not on a device: a description, and a source of bytes.

use super::file::OpenFile;
use crate::quant::Format;
use crate::{Array, DType, Device, Element, Error, Quantized, Result, Source, Weight, bf16, f16};
use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// How a [`Tensor`]'s values are stored.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TensorType {
    /// As an array holds them.
    Dense(DType),
    /// In GGML's blocks.
    Blocks(Format),
    /// In a type of safetensors or GGML that arrays do not have, by its name there, such as `F64` or `IQ2_S`.
    Other(String),
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dense(dtype) => dtype.fmt(f),
            Self::Blocks(format) => format.fmt(f),
            // GGML's quantized types keep their capitals, as formats do.
            Self::Other(name) if name.contains('Q') => f.write_str(name),
            Self::Other(name) => f.write_str(&name.to_lowercase()),
        }
    }
}

/// One tensor of a checkpoint. Its bytes are read only when they are asked for, through [`Source`].
#[derive(Clone)]
pub struct Tensor {
    dtype: TensorType,
    shape: Vec<usize>,
    bytes: u64,
    /// Runs of other sources, each with the offset at which it ends in this one.
    runs: Arc<[Run]>,
    file: Option<PathBuf>,
}

#[derive(Clone)]
struct Run {
    source: Arc<dyn Source>,
    range: Range<u64>,
    end: u64,
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}

impl Source for Tensor {
    fn read(&self, mut offset: u64, mut into: &mut [u8]) -> Result<()> {
        for run in &self.runs[self.runs.partition_point(|run| run.end <= offset)..] {
            let Some(part) =
                into.split_off_mut(..into.len().min((run.end - offset) as usize)).filter(|part| !part.is_empty())
            else {
                break;
            };
            run.source.read(run.range.end - (run.end - offset), part)?;
            offset += part.len() as u64;
        }
        if into.is_empty() { Ok(()) } else { Err(Error::Invalid(format!("{self:?} has no byte {offset}"))) }
    }
}

/// The product of `shape`, unless its sizes are absurd. Those of an empty tensor are not bounded by its file.
pub(super) fn elements(shape: &[usize]) -> Option<u64> {
    let nonzero = shape.iter().try_fold(1u64, |count, &size| count.checked_mul(size.max(1) as u64));
    nonzero.filter(|&count| count < 1 << 48).map(|count| if shape.contains(&0) { 0 } else { count })
}

impl Tensor {
    pub(super) fn from_runs(
        dtype: TensorType,
        shape: Vec<usize>,
        runs: impl IntoIterator<Item = (Arc<dyn Source>, Range<u64>)>,
    ) -> Self {
        let mut bytes = 0;
        let runs = runs.into_iter().filter(|run| !run.1.is_empty()).map(|(source, range)| {
            bytes += range.end - range.start;
            Run { source, range, end: bytes }
        });
        Self { runs: runs.collect(), dtype, shape, bytes, file: None }
    }

    pub(super) fn in_file(file: &Arc<OpenFile>, range: Range<u64>, dtype: TensorType, shape: Vec<usize>) -> Self {
        Self { file: Some(file.path.clone()), ..Self::from_runs(dtype, shape, [(file.clone() as _, range)]) }
    }

    /// A dense tensor whose bytes come from `source`, such as a `Vec<f32>`.
    pub fn new(source: impl Source + 'static, shape: impl AsRef<[usize]>, dtype: DType) -> Self {
        let bytes = shape.as_ref().iter().product::<usize>() * dtype.size();
        Self::from_runs(TensorType::Dense(dtype), shape.as_ref().to_vec(), [(Arc::new(source) as _, 0..bytes as u64)])
    }

    /// How its values are stored.
    pub fn dtype(&self) -> &TensorType {
        &self.dtype
    }

    /// The size of each axis, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The size of its data.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The file that it was read from.
    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    /// An error about the values of this tensor, which is called `name`.
    pub(super) fn fault(&self, name: &str, cause: impl fmt::Display) -> Error {
        let cause = format!("`{name}` {cause}");
        self.file().map_or_else(|| Error::Invalid(cause.clone()), |file| Error::file(file, &cause))
    }

    /// Joins tensors of one type and shape along a new first axis, without reading them.
    pub fn stack(tensors: &[Self]) -> Result<Self> {
        let Some(first) = tensors
            .first()
            .filter(|first| tensors.iter().all(|one| (&one.dtype, &one.shape) == (&first.dtype, &first.shape)))
        else {
            return Err(Error::Invalid(format!("the tensors {tensors:?} cannot be stacked")));
        };
        let runs = tensors.iter().map(|one| (Arc::new(one.clone()) as _, 0..one.bytes));
        Ok(Self::from_runs(first.dtype.clone(), [&[tensors.len()], first.shape()].concat(), runs))
    }

    /// The first and the second half of the rows of each matrix, without reading them.
    pub fn halves(&self) -> Result<[Self; 2]> {
        match self.shape.last_chunk() {
            Some([rows, _]) if rows % 2 == 0 => self.split_rows(rows / 2),
            _ => Err(Error::Invalid(format!("the rows of {self:?} cannot be halved"))),
        }
    }

    /// The first `count` rows of each matrix and the others, without reading them. Neither part may be empty.
    pub fn split_rows(&self, count: usize) -> Result<[Self; 2]> {
        let Some((batch, &[rows, width])) =
            self.shape.split_last_chunk().filter(|(_, [rows, _])| (1..*rows).contains(&count) && self.bytes > 0)
        else {
            return Err(Error::Invalid(format!("the rows of {self:?} cannot be split after the first {count}")));
        };
        let (whole, matrices) = (Arc::new(self.clone()), batch.iter().product::<usize>());
        let offset = |matrix: usize, row: usize| self.bytes / (matrices * rows) as u64 * (matrix * rows + row) as u64;
        Ok([0..count, count..rows].map(|part| {
            let run = |matrix| (whole.clone() as _, offset(matrix, part.start)..offset(matrix, part.end));
            Self::from_runs(self.dtype.clone(), [batch, &[part.len(), width]].concat(), (0..matrices).map(run))
        }))
    }

    /// Its values on `device`, where they are uploaded when they are first used.
    ///
    /// Integers and floats of a width that arrays do not have become i32, u32 or f32. Evaluation fails if one does not
    /// fit.
    pub fn to_weight(&self, device: &Device) -> Result<Weight> {
        self.to_named_weight(device, &format!("{self:?}"))
    }

    /// Like [`Tensor::to_weight`], with the `name` for the errors that reading it may give.
    pub(super) fn to_named_weight(&self, device: &Device, name: &str) -> Result<Weight> {
        match &self.dtype {
            TensorType::Dense(dtype) => Ok(device.from_source(self.clone(), &self.shape, *dtype).into()),
            TensorType::Blocks(format) => {
                Quantized::from_ggml(device, *format, self.clone(), &self.shape).map(Weight::from)
            }
            TensorType::Other(other) => match self.in_32_bits(name) {
                Some(tensor) => tensor.to_weight(device),
                None => Err(Error::Invalid(format!("it is {other}, which arrays cannot hold"))),
            },
        }
    }
}

/// The bytes of an array, read back from its device in the pieces that are asked for.
struct OnDevice(Array);

impl Source for OnDevice {
    fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        fn copy<T: Element>(piece: &Array, skip: usize, into: &mut [u8]) -> Result<()> {
            piece.to_vec::<T>()?.read(skip as u64, into)
        }
        let (start, size) = (offset as usize, self.0.dtype().size());
        let piece = self.0.flatten().slice(0, start / size..(start + into.len()).div_ceil(size));
        let copy = match self.0.dtype() {
            DType::Bool => copy::<bool>,
            DType::U8 => copy::<u8>,
            DType::U32 => copy::<u32>,
            DType::I32 => copy::<i32>,
            DType::F16 => copy::<f16>,
            DType::BF16 => copy::<bf16>,
            DType::F32 => copy::<f32>,
        };
        copy(&piece, start % size, into)
    }
}

/// A tensor to save. The array is computed when the tensor is read, so this cannot be loaded onto the same device.
impl From<&Array> for Tensor {
    fn from(array: &Array) -> Self {
        Self::new(OnDevice(array.clone()), array.shape(), array.dtype())
    }
}
