// Quantizes by the exact rules of MLX and GGML, which `src/quant/encode.rs` has too. One thread takes one group.
//
// The rules round quotients to whole codes, so they need correctly rounded division. Each has a `choose_scale`, which
// stores a group's scale and gives what its `code_of` needs.

const TOP = (1u << BITS) - 1u;

// The first of a group's values that has the largest magnitude.
fn extreme_of(group: u32) -> f32 {
    var extreme = fused::load(group, 0u);
    for (var i = 1u; i < GROUP_SIZE; i++) {
        let x = fused::load(group, i);
        extreme = select(extreme, x, magnitude(x) > magnitude(extreme));
    }
    return extreme;
}

@if(IS_AFFINE) {
    fn choose_scale(group: u32) -> vec2f {
        var low = fused::load(group, 0u);
        var high = low;
        for (var i = 1u; i < GROUP_SIZE; i++) {
            low = minimum(low, fused::load(group, i));
            high = maximum(high, fused::load(group, i));
        }
        // The edge of larger magnitude becomes the bias, and the scale is adjusted so that 0 has a code.
        let from_low = abs(low) > abs(high);
        let edge = select(high, low, from_low);
        let spacing = maximum(ieee_divide(high - low, f32(TOP)), 1e-7);
        var line = vec2f(select(-spacing, spacing, from_low), 0.0);
        let steps = round_even(ieee_divide(edge, line.x));
        if magnitude(steps) != 0u { line = vec2f(ieee_divide(edge, steps), edge); }
        fused::store_part1(group, line.x);
        fused::store_part2(group, line.y);
        return line;
    }

    fn code_of(x: f32, line: vec2f) -> f32 { return round_even(ieee_divide(x - line.y, line.x)); }
} @else @if(IS_EXPONENT) {
    fn choose_scale(group: u32) -> f32 {
        let exponent = min((magnitude(ieee_divide(extreme_of(group), 6.0)) + 0x7fffffu) >> 23u, 253u);
        fused::store_part1(group, exponent);
        return from_bits((254u - exponent) << 23u);
    }

    // The codes are 0.5 apart up to 2, then 1 apart up to 4, then 2 apart.
    fn code_of(x: f32, inverse: f32) -> f32 {
        let y = abs(opaque(x * inverse));
        let from_two = select(4.0 + round_even(0.5 * y), 2.0 + round_even(y), y < 4.0);
        return min(select(from_two, round_even(2.0 * y), y < 2.0), 7.0) + f32(bitcast<u32>(x) >> 31u) * 8.0;
    }
} @else {
    fn choose_scale(group: u32) -> f32 {
        @if(IS_SYMMETRIC) let scale = ieee_divide(abs(extreme_of(group)), 127.0);
        @else let scale = ieee_divide(extreme_of(group), -8.0);
        fused::store_part1(group, scale);
        return select(ieee_divide(1.0, scale), 0.0, magnitude(scale) == 0u);
    }

    // The rules round the product before they add to it.
    fn code_of(x: f32, inverse: f32) -> f32 {
        let y = opaque(x * inverse);
        @if(IS_SYMMETRIC) return 128.0 + trunc(y) + select(0.0, sign(y), abs(y - trunc(y)) >= 0.5);
        @else return y + 8.5;
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let group = size::first + id.x;
    if group >= size::end { return; }
    let scale = choose_scale(group);
    var pending = 0u;
    for (var i = 0u; i < GROUP_SIZE; i++) {
        let code = min(to_u32(code_of(fused::load(group, i), scale)), TOP);
        let shift = i * BITS % 32u;
        pending |= code << shift;
        if shift + BITS >= 32u {
            fused::store_part0(group, i * BITS / 32u, pending);
            pending = code >> (32u - shift);
        }
    }
}
