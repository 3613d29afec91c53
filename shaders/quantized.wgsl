// A quantized operand, which kernels use as they do one of `dense.wgsl`. A value is scale * code + bias.
//
// If the same code or level stands for 0 in every group, it is ZERO_CODE, the middle one. Otherwise that is 0.
//
// A chunk lies in one group. It holds its codes, of BITS each, and then the words that `fused::scale_and_bias` needs.
// If groups are short, `fused::fetch` can give a run of RUN chunks, which takes fewer and wider loads.

const QUADS = CHUNK / 4u;
const CODE_WORDS = CHUNK * BITS / 32u;
const TOP = (1u << BITS) - 1u;
alias Chunk = array<u32, CHUNK_WORDS>;
alias Values = array<vec4f, QUADS>;

@if(HAS_LEVELS)
fn levels_of(chunk: Chunk) -> array<vec4u, 2> {
    var words = vec4u();
    @unroll for (var i = 0u; i < CODE_WORDS; i++) { words[i] = chunk[i]; }
    return level_bytes(words);
}

// The codes as floats, each times a power of two that `places` and LIFT undo.
//
// A code is masked where it lies, not shifted down, which saves an instruction for each weight. AS_HALVES, one mask
// leaves two codes as subnormal f16s.
fn codes_of(chunk: Chunk) -> Values {
    var codes: Values;
    @if(HAS_LEVELS) let levels = levels_of(chunk);
    @unroll for (var i = 0u; i < CHUNK; i++) {
        const WORD = i * BITS / 32u;
        const SHIFT = i * BITS % 32u;
        @if(IS_E2M1) {
            let code = e2m1_pair(chunk[WORD] >> (SHIFT % 16u))[SHIFT / 16u];
        } @else @if(IS_E4M3) {
            let code = e4m3_pair(chunk[WORD] << (8u - SHIFT % 16u))[SHIFT / 16u];
        } @else @if(HAS_LEVELS) {
            let code = f32(levels[i % 2u][WORD] & (0xffu << (SHIFT / 8u * 8u)));
        } @else @if(AS_HALVES) {
            let pair = (chunk[WORD] >> (SHIFT % 16u / 8u * 8u)) & ((TOP * 0x10001u) << (SHIFT % 8u));
            let code = unpack2x16float(pair)[SHIFT / 16u];
        } @else @if(SHIFT + BITS <= 32u) {
            let code = f32(chunk[WORD] & (TOP << SHIFT));
        } @else {
            let code = f32(((chunk[WORD] >> SHIFT) | (chunk[WORD + 1u] << (32u - SHIFT))) & TOP);
        }
        codes[i / 4u][i % 4u] = code;
    }
    return codes;
}

const LIFT = select(1.0f, 0x1p24f, AS_HALVES);

fn places() -> Values {
    var factors: Values;
    @unroll for (var i = 0u; i < CHUNK; i++) {
        const SHIFT = i * BITS % select(32u, 8u, AS_HALVES);
        const LEFT_AT = select(select(0u, SHIFT, SHIFT + BITS <= 32u), SHIFT / 8u * 8u, HAS_LEVELS);
        @if(IS_E4M3) factors[i / 4u][i % 4u] = 0x1p8f;
        @else factors[i / 4u][i % 4u] = select(1.0 / f32(1u << LEFT_AT), 0x1p14f, IS_E2M1);
    }
    return factors;
}

// The values of a chunk, times `gain`.
fn decode(chunk: Chunk, gain: f32) -> Values {
    let line = fused::scale_and_bias(chunk) * gain;
    let codes = codes_of(chunk);
    let factors = places();
    // Lifting a scale of a wider type than f16 could overflow, so the codes are lifted then.
    let lifts = select(vec2f(LIFT, 1.0), vec2f(1.0, LIFT), HAS_SMALL_SCALES);
    var values: Values;
    @unroll for (var q = 0u; q < QUADS; q++) {
        values[q] = fma(codes[q] * lifts.x, line.x * lifts.y * factors[q], vec4f(line.y));
    }
    return values;
}

// A bound on the magnitudes of a chunk's values.
fn peak_of(chunk: Chunk) -> f32 {
    let line = fused::scale_and_bias(chunk);
    const LARGEST = select(select(TOP, 240u, HAS_LEVELS), 480u, IS_E4M3);
    @if(ZERO_CODE > 0u) return abs(line.y);
    @else return max(abs(line.y), abs(line.x * f32(LARGEST) + line.y));
}
