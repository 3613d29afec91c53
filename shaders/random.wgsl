// Random bits, and the normal draws that are made of them. Every kernel may call these.

fn threefry_round(x: vec2u, turn: u32) -> vec2u {
    return vec2u(x.x + x.y, ((x.y << turn) | (x.y >> (32u - turn))) ^ (x.x + x.y));
}

fn threefry_rounds(x: vec2u, turns: vec4u) -> vec2u {
    return threefry_round(threefry_round(threefry_round(threefry_round(x, turns.x), turns.y), turns.z), turns.w);
}

// Threefry-2x32 with 20 rounds (Salmon and others, 2011), of the block (0, counter).
fn threefry(k0: u32, k1: u32, counter: u32) -> vec2u {
    let k2 = k0 ^ k1 ^ 0x1bd11bdau;
    let odd = vec4u(13u, 15u, 26u, 6u);
    let even = vec4u(17u, 29u, 16u, 24u);
    var x = threefry_rounds(vec2u(k0, k1 + counter), odd) + vec2u(k1, k2 + 1u);
    x = threefry_rounds(x, even) + vec2u(k2, k0 + 2u);
    x = threefry_rounds(x, odd) + vec2u(k0, k1 + 3u);
    x = threefry_rounds(x, even) + vec2u(k1, k2 + 4u);
    return threefry_rounds(x, odd) + vec2u(k2, k0 + 5u);
}

fn threefry_bits(k0: u32, k1: u32, counter: u32) -> u32 {
    let x = threefry(k0, k1, counter);
    return x.x ^ x.y;
}

// A standard normal draw. JAX takes its 23 top bits to a point in -1..1, so it never draws past 5.5. This does the same
// but for the outermost 64 of those points on each side, where 64 bits place the draw in the tail instead.
fn threefry_normal(k0: u32, k1: u32, counter: u32) -> f32 {
    let words = threefry(k0, k1, counter);
    let bits = words.x ^ words.y;
    // The point is made in integers. A compiler could rearrange a float sum, and lose the last bits near the ends.
    let point = f32(i32((bits >> 9u) << 2u) + 1i - 0x1000000i) * 0x1p-24f;
    if bits + 0x8000u >= 0x10000u { return erfinv_ratio(point) * (point * 1.41421356237); }

    let from_end = select(vec2u(bits, words.y), ~vec2u(bits, words.y), bits >= SIGN_BIT);
    let tail_probability = f32(from_end.x) * 0x1p-32f + f32(from_end.y | 1u) * 0x1p-64f;
    // A Chebyshev fit of the quantile, within 1e-6 for probabilities from 2^-65 to 2^-17.
    let u = sqrt(-log(tail_probability)) - 5.0;
    let tail = 1.416193903e-3 + u * (-2.41520862e-4 + u * (4.785992295e-5 + u * -7.692169947e-6));
    return copy_sign(6.657904437 + u * (1.470162072 + u * (-8.687085148e-3 + u * tail)), point);
}
