//! The library against plain CPU references, and its promises by counting.

#[path = "../common/mod.rs"]
mod common;

mod arithmetic;
mod bodies;
mod clusters;
mod conditions;
mod convolution;
mod distributions;
mod edges;
mod elementwise;
mod embedding;
mod errors;
mod evaluation;
mod experts;
mod families;
mod faults;
mod fft;
mod gradients;
mod graphs;
mod inspection;
mod kernels;
mod large;
mod layers;
mod limits;
mod linalg;
mod loops;
mod memory;
mod models;
mod one_vector;
mod operations;
mod outliers;
mod products;
mod random;
mod scans;
mod shaders;
mod sorting;
mod sparse;
mod sweep;
mod training;
mod transforms;
mod translate;
mod tuning;
mod weights;
mod wide;
mod wide_kernels;
