//! `lazuli convert`

use crate::model::{Precision, Quantization};
use crate::progress::{byte_bar, show, tell};
use crate::source::Source;
use bytesize::ByteSize;
use lazuli::checkpoint::SaveOptions;
use lazuli::lm::{ConvertOptions, convert};
use serde_json::json;
use std::collections::BTreeSet;
use std::io::{Write, stdout};
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
    /// The folder to make. It must not exist
    out: PathBuf,
    #[command(flatten)]
    quantization: Quantization,
    /// Turn quantized weights back into floats
    #[arg(long, conflicts_with = "bits")]
    dequantize: bool,
    /// Convert all floats to this
    #[arg(long)]
    dtype: Option<Precision>,
    /// The most bytes of tensors in one file, such as 500MB or 2GiB
    #[arg(long, default_value = "5GiB")]
    max_shard_size: ByteSize,
}

/// The widths of the matrices of floats in `folder`.
fn dense_widths(folder: &Path) -> lazuli::Result<Vec<usize>> {
    let tensors = lazuli::checkpoint::open(folder)?.tensors;
    let widths = tensors.iter().filter_map(|(name, tensor)| match tensor.shape() {
        &[_, width] if name.ends_with(".weight") && tensor.float_dtype().is_some() => Some(width),
        _ => None,
    });
    Ok(widths.collect())
}

pub fn run(arguments: &Arguments, json: bool) -> anyhow::Result<()> {
    let (format, dtype) = (arguments.quantization.format(), arguments.dtype.map(Into::into));
    let (path, bar) = (arguments.source.path()?, byte_bar("writing"));
    let progress = &|done, total| {
        show(&bar, done, total);
        Ok(())
    };
    let save = SaveOptions { max_shard_bytes: arguments.max_shard_size.as_u64(), progress, ..SaveOptions::default() };
    convert(path, &arguments.out, ConvertOptions { format, dequantize: arguments.dequantize, dtype, save })?;
    bar.finish_and_clear();
    tell(format!("wrote {} of tensors to {}\n", ByteSize(bar.position()), arguments.out.display()));
    arguments.quantization.tell_of_dense(|| dense_widths(&arguments.out))?;
    if json {
        let files = lazuli::checkpoint::open(&arguments.out)?;
        let shards =
            BTreeSet::from_iter(files.tensors.values().filter_map(|tensor| tensor.file()?.file_name()?.to_str()));
        let (path, tensors) = (arguments.out.to_string_lossy(), files.tensors.len());
        writeln!(
            stdout(),
            "{}",
            json!({ "path": path, "files": shards, "tensors": tensors, "bytes": bar.position() })
        )?;
    }
    Ok(())
}
