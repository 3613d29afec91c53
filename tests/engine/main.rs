//! The library against plain CPU references, and its promises by counting.

#[path = "../common/mod.rs"]
mod common;

mod elementwise;
mod embedding;
mod errors;
mod evaluation;
mod experts;
mod families;
mod faults;
mod gradients;
mod graphs;
mod inspection;
mod kernels;
mod large;
mod loops;
mod memory;
mod one_vector;
mod operations;
mod products;
mod random;
mod scans;
mod shaders;
mod sorting;
mod sparse;
mod sweep;
mod training;
mod translate;
mod weights;
