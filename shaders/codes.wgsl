// The numbers that the codes of quantized formats stand for, where those are not the codes themselves.

// The 4-bit floats at the bottom of each half of a word, times 2^-14: their bits are moved into place as f16.
fn e2m1_halves(codes: u32) -> u32 { return ((codes & 0x70007u) << 9u) | ((codes & 0x80008u) << 12u); }
fn e2m1_pair(codes: u32) -> vec2f { return unpack2x16float(e2m1_halves(codes)); }
fn e2m1(code: u32) -> f32 { return e2m1_pair(code).x * 0x1p14f; }

// The 8-bit floats at the top of each half of a word, times 2^-8, in the same way.
fn e4m3_pair(codes: u32) -> vec2f { return unpack2x16float(((codes >> 1u) & 0x3f803f80u) | (codes & 0x80008000u)); }
fn e4m3(code: u32) -> f32 { return e4m3_pair(code << 8u).x * 0x1p8f; }

// The bits of `b` where `mask` is set, and those of `a` elsewhere.
fn mix_bits(a: u32, b: u32, mask: u32) -> u32 { return (a & ~mask) | (b & mask); }
fn mix_bits4(a: vec4u, b: vec4u, mask: u32) -> vec4u { return (a & vec4u(~mask)) | (b & vec4u(mask)); }

// 127 plus each of the sixteen levels of IQ4, as bytes.
const LEVELS = vec4u(0x3e2c1700u, 0x75695c4eu, 0xa5988c80u, 0xf0d8c4b4u);

fn level(code: u32) -> f32 { return f32((LEVELS[code / 4u % 4u] >> (code % 4u * 8u)) & 0xffu); }

// Transposes the square of bits that four words have at each nibble: bit `i` in word `j` becomes bit `j` in word `i`.
fn transpose_nibbles(words: vec4u) -> vec4u {
    let pairs = mix_bits4(words.xxzz >> vec4u(0u, 1u, 0u, 1u), words.yyww << vec4u(1u, 0u, 1u, 0u), 0xaaaaaaaau);
    return mix_bits4(pairs.xyxy >> vec4u(0u, 0u, 2u, 2u), pairs.zwzw << vec4u(2u, 2u, 0u, 0u), 0xccccccccu);
}

// Words of all ones or all zeros, for the four low bits of byte `i` of `entries`.
fn low_bits_of(entries: u32, i: u32) -> vec4u {
    return vec4u() - ((vec4u(entries >> (8u * i)) >> vec4u(0u, 1u, 2u, 3u)) & vec4u(1u));
}

// At each bit of the words, those of the byte that the first two of `bits` choose.
fn choose_low_bits(entries: u32, bits: vec4u) -> vec4u {
    let lower = mix_bits4(low_bits_of(entries, 0u), low_bits_of(entries, 1u), bits.x);
    let upper = mix_bits4(low_bits_of(entries, 2u), low_bits_of(entries, 3u), bits.x);
    return mix_bits4(lower, upper, bits.y);
}

// The LEVELS of 32 codes as bytes: first those of the low nibbles of each word, and then those of the high ones.
//
// WGSL cannot index registers, and a table in memory would cost a load for each weight. So the codes are bit-sliced:
// each of four words gets one bit of all of them. A bit of the levels is then a logical function of those words, which
// the driver reduces to a few instructions for all 32.
fn level_bytes(codes: vec4u) -> array<vec4u, 2> {
    let bits = transpose_nibbles(codes);
    let lower = mix_bits4(choose_low_bits(LEVELS.x, bits), choose_low_bits(LEVELS.y, bits), bits.z);
    let upper = mix_bits4(choose_low_bits(LEVELS.z, bits), choose_low_bits(LEVELS.w, bits), bits.z);
    let low = transpose_nibbles(mix_bits4(lower, upper, bits.w));
    // A level's high nibble is its code, less 1 for the codes from 9 to 14.
    let is_less = bits.w & ((bits.x ^ bits.y) | (bits.y ^ bits.z));
    let high = codes - ((vec4u(is_less) >> vec4u(0u, 1u, 2u, 3u)) & vec4u(0x11111111u));
    return array(mix_bits4(low, high << vec4u(4u), 0xf0f0f0f0u), mix_bits4(low >> vec4u(4u), high, 0xf0f0f0f0u));
}

// Eight codes of 3 bits, from the bottom of a word, each in a nibble of its own.
fn spread_three_bits(codes: u32) -> u32 {
    let fours = mix_bits(codes, codes << 4u, 0xffff0000u);
    let pairs = mix_bits(fours, fours << 2u, 0xff00ff00u);
    return mix_bits(pairs, pairs << 1u, 0xf0f0f0f0u) & 0x77777777u;
}

// Sixteen codes of 3 bits as nibbles. If the `number` of their group is odd, they start halfway through the first word.
fn three_bits_as_nibbles(words: vec2u, number: u32) -> vec2u {
    let if_even = vec2u(words.x, (words.x >> 24u) | (words.y << 8u));
    let if_odd = vec2u((words.x >> 16u) | (words.y << 16u), words.y >> 8u);
    let eights = select(if_even, if_odd, (number & 1u) != 0u);
    return vec2u(spread_three_bits(eights.x), spread_three_bits(eights.y));
}
