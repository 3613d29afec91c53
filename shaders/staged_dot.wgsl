// Dot products of a chunk of the weights `w` with a chunk of a vector, which `staging.wgsl` has made ready.

// `sum` plus the dot product.
@if(staging::INTEGERS)
fn add(sum: f32, chunk: w::Chunk, x: staging::Staged) -> f32 {
    let codes = staging::code_bytes(chunk);
    var sums = vec2i();
    @unroll for (var i = 0u; i < w::QUADS / 2u; i++) {
        sums += staging::dot_codes(codes[2u * i], x.words[i].xy);
        sums += staging::dot_codes(codes[2u * i + 1u], x.words[i].zw);
    }
    let total = x.unit_and_sum.x * f32(sums.x + 256 * sums.y);
    let by_codes = select(total, 0.5 * total - 7.5 * x.unit_and_sum.y, w::IS_E2M1);
    let line = w::scale_and_bias(chunk);
    return fma(line.x, by_codes, fma(line.y, x.unit_and_sum.y, sum));
}

@else @if(staging::SUMS_APART)
fn add(sum: f32, chunk: w::Chunk, x: staging::Staged) -> f32 {
    let codes = w::codes_of(chunk);
    var by_codes = 0.0;
    @unroll for (var q = 0u; q < w::QUADS; q++) {
        by_codes = add_dot(by_codes, codes[q], bitcast<vec4f>(x.words[q]));
    }
    return sum + dot(w::scale_and_bias(chunk), vec2f(by_codes, x.unit_and_sum.y));
}

@else
fn add(sum: f32, chunk: w::Chunk, x: staging::Staged) -> f32 {
    var values: w::Values;
    @unroll for (var q = 0u; q < w::QUADS; q++) {
        values[q] = bitcast<vec4f>(x.words[q]);
    }
    return sum + w::dot_product(chunk, values);
}

// The dot product of `whole`, chunk `c` of a row, with that of the vector `source`, from decoded weights and not
// through staging.
//
// It takes a piece at a time, moving the codes down for the next, so that it needs fewer registers than integers do.
@if(staging::SUMS_APART)
fn in_floats(whole: w::Chunk, c: u32, source: u32) -> f32 {
    const EIGHTS = staging::PIECE / 8u;
    const PIECE_WORDS = w::CODE_WORDS / staging::PIECES;
    var chunk = whole;
    var sums = vec4f();
    for (var piece = c * staging::PIECES; piece < hidden_bits((c + 1u) * staging::PIECES); piece++) {
        let values = w::decode(chunk, 1.0);
        @unroll for (var i = 0u; i < EIGHTS; i++) {
            let x = vectors::decode(vectors::fetch(source, piece * EIGHTS + i), 1.0);
            sums += values[2u * i] * x[0] + values[2u * i + 1u] * x[1];
        }
        @unroll for (var i = PIECE_WORDS; i < w::CODE_WORDS; i++) {
            chunk[i - PIECE_WORDS] = chunk[i];
        }
    }
    return (sums.x + sums.y) + (sums.z + sums.w);
}
