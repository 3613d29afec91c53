//! `lazuli inspect`

use crate::source::Source;
use indicatif::HumanBytes;
use lazuli::checkpoint::{self, Tensor};
use serde_json::{Value, json};
use std::io::{Write, stdout};

pub fn run(source: &Source, json: bool) -> anyhow::Result<()> {
    let (files, mut out) = (checkpoint::open(source.path()?)?, stdout().lock());
    let file = |tensor: &Tensor| {
        tensor.file().and_then(|path| path.file_name()).unwrap_or_default().to_string_lossy().into_owned()
    };
    let bytes = files.tensors.values().map(Tensor::bytes).sum();
    if json {
        let tensors = files.tensors.iter().map(|(name, tensor)| {
            json!({ "name": name, "dtype": tensor.dtype().to_string(), "shape": tensor.shape(), "bytes": tensor.bytes(), "file": file(tensor) })
        });
        let report = json!({ "tensors": tensors.collect::<Value>(), "bytes": bytes, "metadata": files.metadata, "quantization": files.quantization });
        return Ok(writeln!(out, "{report}")?);
    }
    let width = files.tensors.keys().map(|name| name.chars().count()).max().unwrap_or(0).min(100);
    for (name, tensor) in &files.tensors {
        writeln!(out, "{:width$}  {:28}  {}", name.escape_debug().to_string(), format!("{tensor:?}"), file(tensor))?;
    }
    Ok(writeln!(out, "{} tensors, {}", files.tensors.len(), HumanBytes(bytes))?)
}
