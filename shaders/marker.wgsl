// Counts the passes that ran to their end. One thread runs it, last in each pass.

@group(0) @binding(0) var<storage, read_write> passes: u32;

@compute @workgroup_size(1)
fn main() { passes += 1u; }
