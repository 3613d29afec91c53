//! Each family of kernels once, against the CPU. This is what `cargo xtask test-adapters` runs on each adapter.

use crate::common::gpu;

#[path = "../../src/bin/lazuli/check.rs"]
pub mod check;

/// In two halves, which run at once.
fn run(half: usize) {
    for (name, check) in check::CHECKS.iter().skip(half).step_by(2) {
        check(gpu()).unwrap_or_else(|error| panic!("{name}: {error}"));
    }
}

#[test]
fn even() {
    run(0);
}

#[test]
fn odd() {
    run(1);
}
