//! Special functions, order statistics and draws, against the tables that `scipy_tables.py` writes.

mod arrays;
mod draws;
mod functions;

use crate::common::gpu;
use lazuli::Array;
use serde_json::Value;
use std::sync::LazyLock;

static TABLES: LazyLock<Value> = LazyLock::new(|| {
    serde_json::from_str(&std::fs::read_to_string(crate::folder().join("scipy.json")).unwrap()).unwrap()
});

fn numbers(list: &Value) -> Vec<f64> {
    list.as_str().unwrap().split_whitespace().map(|number| number.parse().unwrap()).collect()
}

fn floats(values: &[f64]) -> Array {
    gpu().from_vec(values.iter().map(|&value| value as f32).collect(), [values.len()])
}
