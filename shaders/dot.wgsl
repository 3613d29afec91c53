// Products of an operand of `dense.wgsl` or `quantized.wgsl` that decode each weight before they multiply it.
//
// If it SKIPS_ZEROS, it is multiplied by a cotangent, whose zeros give zero even where a weight is infinite or NaN.

fn dot_product(chunk: Chunk, x: Values) -> f32 {
    let values = decode(chunk, 1.0);
    var total = 0.0;
    @unroll for (var q = 0u; q < QUADS; q++) {
        total = add_dot(total, select(values[q], vec4f(), vec4(SKIPS_ZEROS) & (x[q] == vec4f())), x[q]);
    }
    return total;
}

// `sums` plus `factor` times the chunk.
fn add_multiple(sums: Values, chunk: Chunk, factor: f32) -> Values {
    if SKIPS_ZEROS && magnitude(factor) == 0u { return sums; }
    var values = decode(chunk, 1.0);
    @unroll for (var q = 0u; q < QUADS; q++) {
        values[q] = fma(values[q], vec4f(factor), sums[q]);
    }
    return values;
}
