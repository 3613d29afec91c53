//! Progress bars and remarks, on standard error.

use indicatif::{ProgressBar, ProgressStyle};
use std::io::{Write, stderr};

/// Writes to standard error. If nobody can read it, the work still goes on.
pub fn tell(text: impl std::fmt::Display) {
    let _ = write!(stderr(), "{text}");
}

fn bar(verb: &'static str, figures: &str, total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{prefix}} {{wide_bar}} {figures}"));
    let bar = ProgressBar::new(total).with_style(style.expect("the template is valid"));
    bar.with_prefix(verb).with_finish(indicatif::ProgressFinish::AndClear)
}

pub fn byte_bar(verb: &'static str) -> ProgressBar {
    bar(verb, "{bytes}/{total_bytes} {bytes_per_sec}", 0)
}

/// A bar for `total` of some `unit`. It is drawn at once, since its first step may take long.
pub fn count_bar(verb: &'static str, unit: &str, total: u64) -> ProgressBar {
    let bar = bar(verb, &format!("{{pos}}/{{len}} {unit}, {{eta}} left"), total);
    bar.tick();
    bar
}

pub fn show(bar: &ProgressBar, done: u64, total: u64) {
    bar.set_length(total);
    bar.set_position(done);
}
