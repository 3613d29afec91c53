//! The library against the outputs of MLX, JAX, transformers and GGML. `README.md` gives their meaning and tolerances.
//!
//! Shapes and parameters come from the files. Set `LAZULI_REFERENCE` to check another generated set.

#[path = "../common/mod.rs"]
mod common;

mod experts;
mod fft;
mod formats;
mod gradients;
mod linalg;
#[cfg(feature = "lm")]
mod models;
mod quantization;
mod random;
mod scan;
mod scipy;
#[cfg(feature = "lm")]
mod tokenizers;
mod torch;
mod transformer;

use lazuli::Array;
use lazuli::checkpoint::{self, Checkpoint};
use std::path::PathBuf;

fn folder() -> PathBuf {
    std::env::var_os("LAZULI_REFERENCE").map_or("tests/reference/data".into(), PathBuf::from)
}

/// One file of tensors, and the parameters that made them.
struct Reference {
    file: Checkpoint,
    params: serde_json::Value,
}

impl Reference {
    fn open(name: &str) -> Self {
        let file = checkpoint::load(common::gpu(), folder().join(format!("{name}.safetensors"))).unwrap();
        Self { params: serde_json::from_str(file.files().metadata["params"].as_str().unwrap()).unwrap(), file }
    }

    fn get(&self, name: &str) -> Array {
        self.file.array(name).unwrap()
    }

    fn size(&self, name: &str) -> usize {
        self.params[name].as_u64().unwrap() as usize
    }

    fn sizes(&self, name: &str) -> Vec<usize> {
        serde_json::from_value(self.params[name].clone()).unwrap()
    }

    /// The values of `got` and of the tensor `name`, which must have its shape.
    #[track_caller]
    fn pair(&self, name: &str, got: &Array) -> (Vec<f64>, Vec<f64>) {
        let want = self.get(name);
        assert_eq!(got.shape(), want.shape(), "{name}");
        (common::values(got), common::values(&want))
    }

    #[track_caller]
    fn exact(&self, name: &str, got: &Array) {
        self.absolute(name, got, 0.0);
    }

    #[track_caller]
    fn absolute(&self, name: &str, got: &Array, tolerance: f64) {
        let (got, want) = self.pair(name, got);
        common::assert_within(name, &got, &want, |_| tolerance);
    }

    #[track_caller]
    fn relative(&self, name: &str, got: &Array, tolerance: f64) {
        let (got, want) = self.pair(name, got);
        common::assert_relative(name, &got, &want, tolerance);
    }
}
