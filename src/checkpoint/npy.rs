//! NumPy's `.npy` files.

use super::journal::follow_links;
use super::replace::create_like;
use crate::{Array, DType, Device, Element, Error, Result, f16};
use npyz::{AutoSerialize, Deserialize, NpyFile, Order, TypeChar, WriteOptions, WriterBuilder};
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read};
use std::path::Path;

/// Elements that are read back from the GPU at a time.
const PIECE: usize = 1 << 24;
/// NumPy's own limit.
const MAX_HEADER_BYTES: usize = 10_000;

fn write<T: Element + AutoSerialize>(path: &Path, array: &Array) -> Result<()> {
    let failed = |error| Error::file(path, error);
    let place = follow_links(path);
    let old = path.metadata().ok();
    // A pipe or a device has no contents to protect, and must not be replaced by a file.
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        return write_to::<T>(&File::create(path).map_err(failed)?, path, array);
    }
    let folder = place.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let file = tempfile::Builder::new().make_in(folder, |name| create_like(name, old.as_ref())).map_err(failed)?;
    write_to::<T>(file.as_file(), path, array)?;
    file.as_file().sync_all().map_err(failed)?;
    file.persist(&place).map(drop).map_err(|error| failed(error.error))
}

fn write_to<T: Element + AutoSerialize>(file: &File, path: &Path, array: &Array) -> Result<()> {
    let failed = |error| Error::file(path, error);
    let shape: Vec<u64> = array.shape().iter().map(|&size| size as u64).collect();
    let mut writer = WriteOptions::<T>::new()
        .default_dtype()
        .shape(&shape)
        .writer(BufWriter::new(file))
        .begin_nd()
        .map_err(failed)?;
    for start in (0..array.size()).step_by(PIECE) {
        writer
            .extend(array.flatten().slice(0, start..array.size().min(start + PIECE)).to_vec::<T>()?)
            .map_err(failed)?;
    }
    writer.finish().map_err(failed)
}

/// Saves `array` for `numpy.load`, replacing any file at `path` only once it is whole. That keeps its mode, and
/// a symbolic link is followed. NumPy has no bf16, so that becomes f32.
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

/// Refuses a file that `start`s with a header on which the parser would run out of memory or time, or overflow.
fn check_header(start: &[u8]) -> io::Result<()> {
    let (len, rest) = match *start {
        [0x93, b'N', b'U', b'M', b'P', b'Y', 1, _, a, b, ref rest @ ..] => (u32::from_le_bytes([a, b, 0, 0]), rest),
        [0x93, b'N', b'U', b'M', b'P', b'Y', _, _, a, b, c, d, ref rest @ ..] => {
            (u32::from_le_bytes([a, b, c, d]), rest)
        }
        _ => return Err(io::Error::other("it is not a .npy file")),
    };
    let cause = match rest.get(..len as usize).map(String::from_utf8_lossy) {
        _ if len as usize > MAX_HEADER_BYTES => format!("a header has at most {MAX_HEADER_BYTES} bytes, not {len}"),
        None => "it is cut short, inside its header".into(),
        Some(header) if header.matches(['(', '[', '{']).count() > 2 => "it has records, not numbers".into(),
        Some(header) => {
            let numbers = header.split(|c: char| !c.is_ascii_digit()).filter(|digits| !digits.is_empty());
            let sizes = Vec::from_iter(numbers.map(|digits| digits.parse().unwrap_or(usize::MAX)));
            return super::tensor::elements(&sizes).map(drop).ok_or_else(|| io::Error::other("its shape is absurd"));
        }
    };
    Err(io::Error::other(cause))
}

/// Reads what `numpy.save` wrote, in either order. Its dtype must be one that arrays have.
pub fn load_npy(device: &Device, path: impl AsRef<Path>) -> Result<Array> {
    let loaded = File::open(&path).and_then(|file| {
        let mut start = Vec::new();
        (&file).take(12 + MAX_HEADER_BYTES as u64).read_to_end(&mut start)?;
        check_header(&start)?;
        let (len, file) = (file.metadata()?.len(), NpyFile::new(start.chain(BufReader::new(file)))?);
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
