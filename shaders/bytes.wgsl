// Codes of the weights `w`, and activations, as bytes for dot products of four at a time.
//
// Codes repeat their places in bytes with a period of 1, 3 or 5 bytes, so that many words hold four periods. The number
// is odd, so byte `j` of each period has another place in its word, and masks alone gather the four into one word, a
// plane. A quad is the same code of each period.

const PERIOD = w::PERIOD;
const PERIOD_CODES = 8u * PERIOD / w::BITS;

// A mask that the compiler cannot see. NVIDIA's pushes a constant one back through the work that quads could share.
fn mask(bits: u32) -> u32 { return select(bits, hidden_bits(bits), PERIOD > 1u || w::IS_E2M1); }

fn rotated(bits: u32, right: u32) -> u32 { return (bits >> right) | (bits << (32u - right)); }

fn planes_of(chunk: w::Chunk) -> array<u32, w::CODE_WORDS> {
    var planes: array<u32, w::CODE_WORDS>;
    @unroll for (var p = 0u; p < w::CODE_WORDS; p++) {
        const FIRST_BYTE = p / PERIOD * PERIOD * 4u + p % PERIOD;
        planes[p] = chunk[FIRST_BYTE / 4u];
        @unroll for (var period = 1u; period < 4u && PERIOD > 1u; period++) {
            const BYTE = FIRST_BYTE + period * PERIOD;
            planes[p] = mix_bits(planes[p], chunk[BYTE / 4u], mask(0xffu << (BYTE % 4u * 8u)));
        }
    }
    return planes;
}

// 15 plus twice each 4-bit float, as the bytes of two words: the low nibbles, and the high ones.
fn e2m1_bytes(codes: u32) -> vec2u {
    // Twice the magnitudes are 0, 1, 2, 3, 4, 6, 8 and 12: the three low bits, plus 1, 2 or 5 for the last three.
    let extra = codes & (((codes >> 2u) & 0x11111111u) * 3u);
    let doubled = (codes & 0x77777777u) + extra + (extra & (extra << 1u));
    let positive = (~vec2u(codes >> 3u, codes >> 7u) & vec2u(0x01010101u)) * 15u;
    // 15 - x is x with its bits flipped.
    return (~(vec2u(doubled, doubled >> 4u) ^ positive) & vec2u(mask(0x0f0f0f0fu))) + positive;
}

// The quads of a chunk. The rest of a code that leaves its byte is one byte up in the next plane.
fn code_bytes(chunk: w::Chunk) -> array<u32, w::QUADS> {
    let planes = planes_of(chunk);
    @if(w::HAS_LEVELS) let levels = w::levels_of(chunk);
    var quads: array<u32, w::QUADS>;
    @unroll for (var q = 0u; q < w::QUADS; q++) {
        const PLANE = q * w::BITS / 8u;
        const SHIFT = q * w::BITS % 8u;
        const LOW = (1u << min(w::BITS, 8u - SHIFT)) - 1u;
        @if(w::IS_E2M1) quads[q] = e2m1_bytes(planes[PLANE])[q % 2u];
        @else @if(w::HAS_LEVELS) quads[q] = levels[q % 2u][PLANE];
        @else quads[q] = (planes[PLANE] >> SHIFT) & mask(LOW * 0x01010101u);
        @if(LOW < w::TOP) quads[q] |= rotated(planes[PLANE + 1u], SHIFT) & mask((w::TOP - LOW) * 0x01010101u);
    }
    return quads;
}

// The values of a piece, in the order in which `code_bytes` has their codes.
fn in_quads(values: array<vec4f, PIECE / 4u>) -> array<vec4f, PIECE / 4u> {
    var quads = values;
    @unroll for (var i = 0u; i < PIECE; i++) {
        const CODE = i / 4u % PERIOD_CODES;
        const OWN_PERIOD = (i % 4u + 4u - CODE * w::BITS / 8u) * PERIOD % 4u;
        const AT = (i / 4u / PERIOD_CODES * 4u + OWN_PERIOD) * PERIOD_CODES + CODE;
        quads[i / 4u][i % 4u] = values[AT / 4u][AT % 4u];
    }
    return quads;
}

// The low bytes and the high bytes of four values, each rounded to an i16.
fn split_bytes(x: vec4f) -> vec2u {
    // The last place of this sum is 1.
    let bits = bitcast<vec4u>(x + 0x1.8p23f);
    let pairs = (bits.xy & vec2u(0xffffu)) | (bits.zw << vec2u(16u));
    let low = (pairs.x & 0xff00ffu) | ((pairs.y << 8u) & 0xff00ff00u);
    return vec2u(low, ((pairs.x >> 8u) & 0xff00ffu) | (pairs.y & 0xff00ff00u));
}

// Codes are below 128, so they are the same with a sign or without.
fn dot_bytes(codes: u32, bytes: vec2u) -> vec2i {
    return vec2i(i32(dot4U8Packed(codes, bytes.x)), dot4I8Packed(codes, bytes.y));
}

// Levels reach 240, so they meet the signed bytes less 128. The term that makes up for that is the same for every row.
@if(w::HAS_LEVELS)
fn dot_codes(levels: u32, bytes: vec2u) -> vec2i {
    let high = dot4I8Packed(levels ^ 0x80808080u, bytes.y) - dot4I8Packed(0x80808080u, bytes.y);
    return vec2i(i32(dot4U8Packed(levels, bytes.x)), high);
}

@else
fn dot_codes(codes: u32, bytes: vec2u) -> vec2i { return dot_bytes(codes, bytes); }
