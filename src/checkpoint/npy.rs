//! NumPy's `.npy` files.

use crate::{Array, DType, Device, Element, Error, Result, f16};
use npyz::{AutoSerialize, Deserialize, NpyFile, Order, TypeChar, WriteOptions, WriterBuilder};
use std::fs::File;
use std::io::{self, BufReader, BufWriter};
use std::path::Path;

/// Elements that are read back from the GPU at a time.
const PIECE: usize = 1 << 24;

fn write<T: Element + AutoSerialize>(path: &Path, array: &Array) -> Result<()> {
    let failed = |error| Error::file(path, error);
    let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let file = tempfile::Builder::new().make_in(folder, |name| File::create_new(name)).map_err(failed)?;
    let shape: Vec<u64> = array.shape().iter().map(|&size| size as u64).collect();
    let mut writer = WriteOptions::<T>::new()
        .default_dtype()
        .shape(&shape)
        .writer(BufWriter::new(file.as_file()))
        .begin_nd()
        .map_err(failed)?;
    for start in (0..array.size()).step_by(PIECE) {
        writer
            .extend(array.flatten().slice(0, start..array.size().min(start + PIECE)).to_vec::<T>()?)
            .map_err(failed)?;
    }
    writer.finish().map_err(failed)?;
    file.persist(path).map(drop).map_err(|error| failed(error.error))
}

/// Saves `array` for `numpy.load`, replacing any file at `path` only once it is whole. NumPy has no bf16, so that
/// becomes f32.
pub fn save_npy(path: impl AsRef<Path>, array: &Array) -> Result<()> {
    let path = path.as_ref();
    match array.dtype() {
        DType::Bool => write::<bool>(path, array),
        DType::U8 => write::<u8>(path, array),
        DType::U32 => write::<u32>(path, array),
        DType::I32 => write::<i32>(path, array),
        DType::F16 => write::<f16>(path, array),
        DType::BF16 | DType::F32 => write::<f32>(path, &array.astype(DType::F32)),
    }
}

fn read<T: Element + Deserialize>(device: &Device, file: NpyFile<impl io::Read>) -> io::Result<Array> {
    let mut shape: Vec<usize> = file.shape().iter().map(|&size| size as usize).collect();
    let by_columns = file.order() == Order::Fortran;
    if by_columns {
        shape.reverse();
    }
    let array = device.from_vec(file.into_vec::<T>()?, &shape);
    Ok(if by_columns { array.transpose(Vec::from_iter((0..shape.len() as isize).rev())) } else { array })
}

/// Reads what `numpy.save` wrote, in either order. Its dtype must be one that arrays have.
pub fn load_npy(device: &Device, path: impl AsRef<Path>) -> Result<Array> {
    let loaded = File::open(&path).and_then(|file| {
        let (len, file) = (file.metadata()?.len(), NpyFile::new(BufReader::new(file))?);
        let shape: Vec<usize> = file.shape().iter().map(|&size| size as usize).collect();
        let npyz::DType::Plain(kind) = file.dtype() else {
            return Err(io::Error::other("it has records, not numbers"));
        };
        if super::tensor::elements(&shape).is_none_or(|count| count.saturating_mul(kind.size_field()) > len) {
            return Err(io::Error::other(format!("it is cut short: its {len} bytes cannot hold the shape {shape:?}")));
        }
        match (kind.type_char(), kind.size_field()) {
            (TypeChar::Bool, 1) => read::<bool>(device, file),
            (TypeChar::Uint, 1) => read::<u8>(device, file),
            (TypeChar::Uint, 4) => read::<u32>(device, file),
            (TypeChar::Int, 4) => read::<i32>(device, file),
            (TypeChar::Float, 2) => read::<f16>(device, file),
            (TypeChar::Float, 4) => read::<f32>(device, file),
            _ => Err(io::Error::other(format!(
                "arrays cannot hold its dtype {kind}: save it with astype('float32') or astype('int32')"
            ))),
        }
    });
    loaded.map_err(|error| Error::file(path.as_ref(), error))
}
