//! The text files that come with a checkpoint.

use crate::{Error, Result};
use serde::de::DeserializeOwned;
use std::io::Read;
use std::path::Path;

const MAX_TEXT_BYTES: u64 = 100_000_000;

/// Reads a text file of at most 100 MB: UTF-8, or UTF-16 with a byte order mark. Errors name the file.
pub fn read_text(path: &Path) -> Result<String> {
    let (file, mut text) = (std::fs::File::open(path).map_err(|error| Error::file(path, error))?, String::new());
    let decoded = encoding_rs_io::DecodeReaderBytesBuilder::new().strip_bom(true).utf8_passthru(true).build(file);
    match decoded.take(MAX_TEXT_BYTES + 1).read_to_string(&mut text) {
        Ok(bytes) if bytes as u64 > MAX_TEXT_BYTES => {
            Err(Error::file(path, format!("it is longer than {MAX_TEXT_BYTES} bytes")))
        }
        read => read.map(|_| text).map_err(|error| Error::file(path, error)),
    }
}

/// Reads one of the JSON files that come with a checkpoint, as [`read_text`] does.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).map_err(|error| Error::file(path, error))
}
