// An operand of floats. Kernels take its rows a chunk at a time, which is CHUNK consecutive values.
//
// `fused::fetch(row, c)` loads chunk `c` of a row, and does as little else as it can. `decode` does the rest, so that a
// kernel can have other work to do in between.

const QUADS = CHUNK / 4u;
alias Chunk = array<u32, CHUNK_WORDS>;
alias Values = array<vec4f, QUADS>;

fn f16_quad(low: u32, high: u32) -> vec4f {
    return vec4f(unpack2x16float(low), unpack2x16float(high));
}

fn bf16_quad(low: u32, high: u32) -> vec4f {
    return bitcast<vec4f>(vec4u(low << 16u, low & 0xffff0000u, high << 16u, high & 0xffff0000u));
}

// The values of a chunk, times `gain`.
fn decode(chunk: Chunk, gain: f32) -> Values {
    var values: Values;
    @unroll for (var q = 0u; q < QUADS; q++) {
        const FIRST = q * BITS / 8u;
        @if(BITS == 32u) let quad = bitcast<vec4f>(vec4(chunk[FIRST], chunk[FIRST + 1u], chunk[FIRST + 2u], chunk[FIRST + 3u]));
        @else @if(IS_F16) let quad = f16_quad(chunk[FIRST], chunk[FIRST + 1u]);
        @else let quad = bf16_quad(chunk[FIRST], chunk[FIRST + 1u]);
        values[q] = gain * quad;
    }
    return values;
}
