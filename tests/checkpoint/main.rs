//! Reading, saving and converting checkpoints, and loading modules from them.

#[path = "../common/mod.rs"]
mod common;

mod bad_files;
#[cfg(feature = "lm")]
mod converting;
mod dtypes;
#[path = "../common/heap.rs"]
mod heap;
mod modules;
#[cfg(feature = "npy")]
mod npy;
mod released;
mod replacing;
mod saving;

use lazuli::checkpoint::{self, Files, SaveOptions, Tensor};
use lazuli::{DType, Source};
use std::path::Path;
use std::process::{Command, Output};

const DATA: &str = "tests/reference/data";

fn bytes(tensor: &Tensor) -> Vec<u8> {
    let mut bytes = vec![0; tensor.bytes() as usize];
    tensor.read(0, &mut bytes).unwrap();
    bytes
}

/// Each tensor's name, description and bytes, by name.
fn contents(files: &Files) -> Vec<(String, String, Vec<u8>)> {
    let mut all: Vec<_> =
        files.tensors.iter().map(|(name, tensor)| (name.clone(), format!("{tensor:?}"), bytes(tensor))).collect();
    all.sort();
    all
}

/// `count` tensors of 400 bytes, whose values depend on `version`.
fn numbered(count: u32, version: u32) -> Files {
    let tensor = |number: u32| {
        Tensor::new(Vec::from_iter((0..100).map(|i| version * 10_000 + number * 100 + i)), [100], DType::U32)
    };
    Files {
        tensors: (0..count).map(|number| (format!("tensor{number}"), tensor(number))).collect(),
        ..Files::default()
    }
}

fn save(folder: impl AsRef<Path>, files: &Files, max_shard_bytes: u64) {
    checkpoint::save(folder, files, &SaveOptions { max_shard_bytes, ..SaveOptions::default() }).unwrap();
}

fn listing(folder: impl AsRef<Path>) -> Vec<String> {
    let mut names: Vec<String> =
        folder.as_ref().read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// What the parent passed, if this process is the child that `in_child` started.
fn child_argument() -> Option<String> {
    std::env::var("LAZULI_TEST_CHILD").ok()
}

/// Runs the current test again in a process of its own, after the shell commands `setup`.
fn in_child(setup: &str, argument: &str) -> Output {
    let (test, program) = (std::thread::current().name().unwrap().to_owned(), std::env::current_exe().unwrap());
    let script = format!("{setup}\nexec \"$0\" --exact {test} --nocapture");
    Command::new("sh").arg("-c").arg(script).arg(program).env("LAZULI_TEST_CHILD", argument).output().unwrap()
}

/// Runs `test` alone in a process, so that it can count that process's memory, threads and files.
fn alone(setup: &str, test: impl FnOnce()) {
    if child_argument().is_some() {
        return test();
    }
    let Output { status, stdout, stderr } = in_child(setup, "");
    let stdout = String::from_utf8_lossy(&stdout);
    assert!(status.success() && stdout.contains("1 passed"), "{stdout}{}", String::from_utf8_lossy(&stderr));
}
