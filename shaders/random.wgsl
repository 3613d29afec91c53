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
    // The point and its distance from the nearer end are made in integers, which no compiler rearranges.
    let steps = i32((bits >> 9u) << 2u) + 1i - 0x1000000i;
    let flip = bitcast<u32>(bitcast<i32>(bits) >> 31u);
    let in_tail = f32(bits ^ flip) * 0x1p-31f + f32((words.y ^ flip) | 1u) * 0x1p-63f;
    let distance = select(f32(0x1000000i - abs(steps)) * 0x1p-24f, in_tail, (bits ^ flip) < 0x8000u);
    return 1.41421356237 * erfinv_by_gap(f32(steps) * 0x1p-24f, distance * (2.0 - distance));
}
