//! Progress bars and remarks, on standard error.

use indicatif::{ProgressBar, ProgressStyle};
use std::io::{Write, stderr};

/// Writes to standard error. If nobody can read it, the work still goes on.
pub fn tell(text: impl std::fmt::Display) {
    let _ = write!(stderr(), "{text}");
}

pub fn byte_bar(verb: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}")
        .expect("the template is valid");
    ProgressBar::new(0).with_style(style).with_prefix(verb).with_finish(indicatif::ProgressFinish::AndClear)
}

pub fn show(bar: &ProgressBar, done: u64, total: u64) {
    bar.set_length(total);
    bar.set_position(done);
}
