//! The library against plain CPU references, and its promises by counting.

#[path = "../common/mod.rs"]
mod common;

mod elementwise;
mod errors;
mod evaluation;
mod graphs;
mod large;
mod loops;
mod memory;
mod operations;
mod products;
mod random;
mod scans;
mod shaders;
mod sorting;
