//! Progress bars, on standard error.

use indicatif::{ProgressBar, ProgressStyle};

pub fn byte_bar(verb: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}")
        .expect("the template is valid");
    ProgressBar::new(0).with_style(style).with_prefix(verb).with_finish(indicatif::ProgressFinish::AndClear)
}

pub fn show(bar: &ProgressBar, done: u64, total: u64) {
    bar.set_length(total);
    bar.set_position(done);
}
