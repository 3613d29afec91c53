// Conversions between the bits of each dtype and the registers that hold it. Every kernel may call these.
//
// Half types are f32 in registers. They are rounded to nearest, with ties to even. That takes integer arithmetic unless
// the adapter is known to do it, because WGSL lets a conversion round either way and leaves overflow open.

// Calls keep a literal out of WGSL's constant evaluation, which rejects infinity, overflow and division by zero.
fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn word(bits: u32) -> u32 { return bits; }

// Element `i` of an array, given the word that holds it.
fn f16_at(packed: u32, i: u32) -> f32 { return unpack2x16float(packed >> ((i & 1u) * 16u)).x; }
fn bf16_at(packed: u32, i: u32) -> f32 { return from_bits((packed >> ((i & 1u) * 16u)) << 16u); }
fn byte_at(packed: u32, i: u32) -> u32 { return (packed >> ((i & 3u) * 8u)) & 0xffu; }

fn f16_bits(x: f32) -> u32 {
    let size = magnitude(x);
    let normal = (size - 0x38000000u + 0xfffu + ((size >> 13u) & 1u)) >> 13u;
    // The last place of 0.5 is that of a subnormal f16, so the sum rounds to it.
    let subnormal = bitcast<u32>(from_bits(min(size, 0x38800000u)) + 0.5) - 0x3f000000u;
    let finite = select(min(normal, 0x7c00u), subnormal, size < 0x38800000u);
    return select(finite, 0x7e00u, is_nan(x)) | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}

// The same in two instructions, for an adapter with `Caps::rounds_halves`.
fn converted_f16_bits(x: f32) -> u32 { return bitcast<u32>(vec2<f16>(vec2f(x, 0.0))) | hidden_zero(); }

fn bf16_bits(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    return select((bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u, 0x7fc0u, is_nan(x));
}

fn round_bf16(x: f32) -> f32 { return from_bits(bf16_bits(x) << 16u); }

// Floats saturate, and NaN becomes 0.
fn to_i32(x: f32) -> i32 { return select(select(i32(x), 0x7fffffffi, x >= 2147483648.0), 0i, is_nan(x)); }
fn to_u32(x: f32) -> u32 { return select(select(u32(x), 0xffffffffu, x >= 4294967296.0), 0u, is_nan(x)); }
