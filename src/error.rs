//! The one error type.

use std::fmt;
use std::path::{Path, PathBuf};

/// The result of anything that touches a file, a device or its memory.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What can go wrong in a correct program. Shape and dtype mistakes panic instead.
///
/// `Debug` prints the message, as `Display` does, since that is what `unwrap` and `?` in `main` show.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No usable GPU was found. The text says what to install.
    #[error("{0}")]
    NoAdapter(String),
    /// The driver refused some work, or the device was lost.
    #[error("the GPU failed: {0}")]
    Device(String),
    /// An allocation failed. The device stays usable, and the evaluation can be tried again.
    #[error("out of GPU memory: {bytes} more bytes were needed, with {live} in use")]
    OutOfMemory {
        /// The size of the allocation.
        bytes: u64,
        /// The bytes that arrays and temporaries held at the time.
        live: u64,
    },
    /// The work passes a limit of the adapter. Nothing was allocated.
    #[error("past the GPU's limits: {0}")]
    Limit(String),
    /// An index that came from data was bad. Every array that depends on it fails in the same way.
    #[error("{0}")]
    Index(String),
    /// An array inside a traced function was read.
    #[error("an array inside a traced function has no value yet: return it from the function, and read the result")]
    Tracer,
    /// An argument cannot work, such as a width that is no multiple of a format's group.
    #[error("{0}")]
    Invalid(String),
    /// Parameters do not fit a module, which is unchanged.
    #[error(
        "the weights do not fit the model.{}{}{}",
        list("Missing", missing),
        list("Extra", extra),
        list("Misshapen", misshapen)
    )]
    Mismatch {
        /// The names that the module has and the weights do not.
        missing: Vec<String>,
        /// The names that the weights have and the module does not.
        extra: Vec<String>,
        /// Each name whose shapes differ, with both shapes.
        misshapen: Vec<String>,
    },
    /// A file is missing, damaged or not what it should be.
    #[error("{}: {cause}", path.display())]
    File {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

fn list(title: &str, items: &[String]) -> String {
    match items.split_at_checked(20) {
        Some((first, rest @ [_, ..])) => format!(" {title}: {}; and {} more.", first.join("; "), rest.len()),
        _ if items.is_empty() => String::new(),
        _ => format!(" {title}: {}.", items.join("; ")),
    }
}

impl Error {
    /// An [`Error::File`], for implementations of [`Source`](crate::Source).
    pub fn file(path: &Path, cause: impl ToString) -> Self {
        Self::File { path: path.to_owned(), cause: cause.to_string() }
    }
}
