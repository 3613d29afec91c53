// The numbers that the codes of quantized formats stand for, where those are not the codes themselves.

// The 4-bit floats at the bottom of each half of a word, times 2^-14: their bits are moved into place as f16.
fn e2m1_pair(codes: u32) -> vec2f { return unpack2x16float(((codes & 0x70007u) << 9u) | ((codes & 0x80008u) << 12u)); }
fn e2m1(code: u32) -> f32 { return e2m1_pair(code).x * 0x1p14f; }

// The 8-bit floats at the top of each half of a word, times 2^-8, in the same way.
fn e4m3_pair(codes: u32) -> vec2f { return unpack2x16float(((codes >> 1u) & 0x3f803f80u) | (codes & 0x80008000u)); }
fn e4m3(code: u32) -> f32 { return e4m3_pair(code << 8u).x * 0x1p8f; }

// The bits of `b` where `mask` is set, and those of `a` elsewhere.
fn mix_bits(a: u32, b: u32, mask: u32) -> u32 { return (a & ~mask) | (b & mask); }
fn mix_bits4(a: vec4u, b: vec4u, mask: u32) -> vec4u { return (a & vec4u(~mask)) | (b & vec4u(mask)); }

// 127 plus the level of each of eight codes of IQ4, as the bytes of two words: the low nibbles', and the high ones'.
//
// WGSL cannot index registers, and a table in memory would cost a load for each weight. So the low digits of all eight
// are picked at once, by one bit of the codes after another. The table is, in hexadecimal:
// 00 17 2c 3e 4e 5c 69 75 80 8c 98 a5 b4 c4 d8 f0.
fn level_bytes(codes: u32) -> vec2u {
    const EACH = 0x11111111u;
    let bits = (vec4u(codes) >> vec4u(0u, 1u, 2u, 3u)) & vec4u(EACH);
    let masks = bits * 15u;
    let first = mix_bits4(vec4u(0u, 7u, 12u, 14u) * EACH, vec4u(0u, 12u, 8u, 5u) * EACH, masks.w);
    let second = mix_bits4(vec4u(14u, 12u, 9u, 5u) * EACH, vec4u(4u, 4u, 8u, 0u) * EACH, masks.w);
    let four = mix_bits4(first, second, masks.z);
    let low = mix_bits(mix_bits(four.x, four.y, masks.x), mix_bits(four.z, four.w, masks.x), masks.y);
    // The high digit is the code, less 1 for the codes from 9 to 14.
    let high = codes - (bits.w & ((bits.x ^ bits.y) | (bits.y ^ bits.z)));
    return vec2u(mix_bits(low, high << 4u, 0xf0f0f0f0u), mix_bits(low >> 4u, high, 0xf0f0f0f0u));
}

fn level(code: u32) -> f32 { return f32(level_bytes(code).x & 0xffu); }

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
