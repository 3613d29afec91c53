// Elementwise functions with NumPy's results for NaN, infinity, zero and large arguments. Every kernel may call these.
//
// WGSL promises nothing for those, so special values are found by their bits and chosen by `select`, with the helpers
// of `arithmetic.wgsl`. A built-in's result is used only in the range in which WGSL states its accuracy.

const PI = 3.14159265358979;
const LN_2 = 0.693147180559945;

fn ieee_exp(x: f32) -> f32 {
    return select(select(exp(x), 0.0, x < -104.0), x * infinity(), (x > 88.72283) | is_nan(x));
}

fn expm1(x: f32) -> f32 {
    let tail = 1.0 / 24.0 + x * (1.0 / 120.0 + x * (1.0 / 720.0 + x * (1.0 / 5040.0 + x * (1.0 / 40320.0))));
    let series = x + x * x * (0.5 + x * (1.0 / 6.0 + x * tail));
    return select(ieee_exp(x) - 1.0, series, magnitude(x) < 0x3f000000u);
}

// log(1 + f) for f from -0.3 to 0.42, by the series of atanh. The built-in is only absolutely accurate there.
fn log_near_one(f: f32) -> f32 {
    let s = f / (2.0 + f);
    let z = s * s;
    return f - s * (f - z * (2.0 / 3.0 + z * (2.0 / 5.0 + z * (2.0 / 7.0 + z * (2.0 / 9.0)))));
}

// A positive number as a mantissa from 0.71 to 1.42, times 2 to a whole exponent. It gives the mantissa less 1,
// exactly.
fn split_near_one(x: f32) -> vec2f {
    let bits = magnitude(normalized(x));
    let exponent = bitcast<i32>(bits - 0x3f3504f3u) >> 23u;
    let mantissa = from_bits(bits - (bitcast<u32>(exponent) << 23u));
    return vec2f(opaque(mantissa - 1.0), f32(exponent - select(0i, 24i, is_subnormal_or_zero(x))));
}

fn ieee_log(x: f32) -> f32 {
    let parts = split_near_one(x);
    let y = select(x, log_near_one(parts.x) + parts.y * LN_2, is_finite(x));
    return select(select(y, nan(), is_negative(x)), minus_infinity(), is_zero(x));
}

fn log1p(x: f32) -> f32 { return select(ieee_log(1.0 + x), log_near_one(x), magnitude(x) < 0x3e940000u); }

fn logaddexp(a: f32, b: f32) -> f32 {
    let larger = maximum(a, b);
    return select(larger, larger + opaque(log1p(ieee_exp(opaque(min(a, b) - larger)))), is_finite(larger));
}

// Metal's tanh overflows from 44 on, and hardware approximations lose the relative accuracy of small results.
fn ieee_tanh(x: f32) -> f32 {
    // Both ways keep NaN, so it does not matter which of them a driver sends it.
    if abs(x) >= 0.625 {
        return select(copy_sign(1.0 - 2.0 / (exp2(min(abs(x), 15.0) * (2.0 / LN_2)) + 1.0), x), x, is_nan(x));
    }
    let z = x * x;
    let tail = -5.37397155531e-2 + z * (2.06390887954e-2 + z * -5.70498872745e-3);
    return x + x * z * (-3.33332819422e-1 + z * (1.33314422036e-1 + z * tail));
}

fn sigmoid(x: f32) -> f32 {
    let e = ieee_exp(-abs(x));
    return select(1.0, e, is_negative(x)) / (1.0 + e);
}

// An angle as a number of quarter turns, of which only the last two bits count, and a rest of about pi / 4 at most.
struct Angle { quarters: u32, rest: f32 }

// For an `x` from 0 to 4096, by the method of Cody and Waite. The constants add up to pi / 2, and all but the last are
// so short that their products are exact.
fn small_angle(x: f32) -> Angle {
    // The last place of this sum is 1.
    let shifted = opaque(x * (2.0 / PI) + 0x1.8p23f);
    let n = opaque(shifted - 0x1.8p23f);
    let rest = opaque(opaque(opaque(x - n * 0x1.922p+0f) + n * 0x1.2aep-18f) + n * 0x1.deap-31f);
    return Angle(bitcast<u32>(shifted), opaque(rest - n * 0x1.184698p-44f));
}

// For any larger `x`. The fraction of a turn is found in fixed point, from the 96 bits of 1 / (2 pi) that matter at
// this exponent.
fn large_angle(x: f32) -> Angle {
    let at = (magnitude(x) >> 23u) - 118u;
    var bits = vec4u(0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u);
    bits = select(bits, vec4u(bits.yzw, 0x7d4d3770u), at >= 32u);
    bits = select(bits, vec4u(bits.yzw, 0x36d8a566u), at >= 64u);
    bits = select(bits, vec4u(bits.yzw, 0x4f10e410u), at >= 96u);
    bits = select(bits, vec4u(bits.yzw, 0x7f9458eau), at >= 128u);
    let factor = (bits.xyz << vec3u(at & 31u)) | ((bits.yzw >> vec3u(1u)) >> vec3u(31u - (at & 31u)));
    let mantissa = (magnitude(x) & 0x7fffffu) | 0x800000u;
    let low = mantissa * factor.y + high_product(mantissa, factor.z);
    let high = mantissa * factor.x + high_product(mantissa, factor.y) + u32(low < mantissa * factor.y);

    let nearest = (high + 0x20000000u) >> 30u;
    let rest = bitcast<i32>(high - (nearest << 30u));
    let flip = bitcast<u32>(rest >> 31u);
    let size = f32(bitcast<u32>(rest) ^ flip) + f32(low ^ flip) * 0x1p-32f;
    return Angle(nearest, select(nan(), select(size, -size, rest < 0i) * (PI * 0x1p-31f), is_finite(x)));
}

// sin(|x| + quarters * pi / 2). WGSL's sine is accurate only within one turn, and only to 11 bits.
fn sine(x: f32, quarters: u32) -> f32 {
    var angle = small_angle(abs(x));
    if magnitude(x) > 0x45800000u { angle = large_angle(x); }
    let r = angle.rest;
    let quadrant = angle.quarters + quarters;
    let z = r * r;
    let sin_r = r + r * z * (-1.6666654611e-1 + z * (8.3321608736e-3 + z * -1.9515295891e-4));
    let cos_r = 1.0 + z * (-0.5 + z * (4.166664568298827e-2 + z * (-1.388731625493765e-3 + z * 2.443315711809948e-5)));
    let y = select(sin_r, cos_r, (quadrant & 1u) == 1u);
    return from_bits(bitcast<u32>(y) ^ ((quadrant << 30u) & SIGN_BIT));
}

fn wide_sin(x: f32) -> f32 { return from_bits(bitcast<u32>(sine(x, 0u)) ^ (bitcast<u32>(x) & SIGN_BIT)); }
fn wide_cos(x: f32) -> f32 { return sine(x, 1u); }

// Below 1 a minimax polynomial; above, formula 7.1.26 of Abramowitz and Stegun.
fn erf(x: f32) -> f32 {
    let z = x * x;
    let tail = -2.685381193529856e-2 + z * (5.188327685732524e-3 + z * (-8.010193625184903e-4 + z * 7.853861353153693e-5));
    let small = x * (1.128379165726710 + z * (-3.761262582423300e-1 + z * (1.128358514861418e-1 + z * tail)));
    let size = min(abs(x), 6.0);
    let t = 1.0 / (1.0 + 0.3275911 * size);
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    return select(copy_sign(1.0 - series * exp(-size * size), x), small, (magnitude(x) < 0x3f800000u) | is_nan(x));
}

// erfinv(x), given `gap`, which is 1 - x^2 and at least 2^-62. The middle is from Giles, "Approximating the erfinv
// function", and the tails are a Chebyshev fit. They need the logarithm only to an absolute accuracy, which the
// built-in has. There is no branch, so that a thread can work on several draws at once.
fn erfinv_by_gap(x: f32, gap: f32) -> f32 {
    let w = -log(gap);
    let u = w - 2.5;
    let middle_end = 2.1858087e-4 + u * (-4.39150654e-6 + u * (-3.5233877e-6 + u * (3.43273939e-7 + u * 2.81022636e-8)));
    let middle = 1.50140941 + u * (2.46640727e-1 + u * (-4.17768164e-3 + u * (-1.25372503e-3 + u * middle_end)));
    let v = sqrt(max(w, 5.0)) - 4.5;
    let tail_end = 7.75103262e-6 + v * (-3.47980213e-6 + v * (1.15414450e-6 + v * (1.46156319e-7 + v * -1.00317826e-7)));
    let tail_middle = -4.32418708e-4 + v * (1.49610057e-4 + v * (-3.70340191e-5 + v * tail_end));
    let tail = 4.34475388 + v * (1.01023344 + v * (3.26276789e-4 + v * tail_middle));
    return select(copy_sign(tail, x), middle * x, w < 5.0);
}

fn erfinv(x: f32) -> f32 {
    let edge = select(nan(), copy_sign(infinity(), x), magnitude(x) == 0x3f800000u);
    return select(edge, erfinv_by_gap(x, opaque(1.0 - x) * opaque(1.0 + x)), magnitude(x) < 0x3f800000u);
}

// Below 4.5, a Chebyshev fit around the zero at 2, reached by the recurrence, which keeps the relative accuracy at both
// zeros. Above, Stirling's series. Negative arguments go by reflection.
fn lgamma(x: f32) -> f32 {
    let a = abs(x);
    let nearest = round(a);
    let t = opaque(a - nearest);
    let tail = -7.385920885e-3 + t * (2.878868684e-3 + t * (-1.187484814e-3 + t * (5.702512503e-4 + t * -2.505620215e-4)));
    let around_two = t * (0.4227843351 + t * (0.322467018 + t * (-6.735229409e-2 + t * (2.058162544e-2 + t * tail))));
    let below = select(a, a * (a + 1.0), nearest == 0.0);
    let above = select(1.0, t + 2.0, nearest >= 3.0) * select(1.0, t + 3.0, nearest == 4.0);
    let logarithm = opaque(ieee_log(select(select(above, below, nearest < 2.0), a, nearest > 4.0)));

    let r = 1.0 / clamp(a, 1.0, 1e18);
    let series = r * (1.0 / 12.0 + r * r * (-1.0 / 360.0 + r * r * (1.0 / 1260.0)));
    let stirling = (a - 0.5) * opaque(logarithm - 1.0) + (0.418938533204673 + series);
    let positive = opaque(select(around_two + select(logarithm, -logarithm, nearest < 2.0), stirling, nearest > 4.0));
    let reflected = 1.144729885849400 - ieee_log(a) - ieee_log(sine(PI * t, 0u)) - positive;
    return select(select(positive, select(reflected, infinity(), is_zero(t)), is_negative(x)), a, !is_finite(x));
}

// The top 12 bits of a mantissa. The product of two such numbers is exact.
fn upper_half(x: f32) -> f32 { return from_bits(bitcast<u32>(x) & hidden_bits(0xfffff000u)); }

// log2(|a|) to about 30 bits, as a number of 12 bits and a small rest. With s = f / (2 + f), log(1 + f) is 2 atanh(s).
fn wide_log2(a: f32) -> vec2f {
    let parts = split_near_one(a);
    let f = parts.x;
    let inverse = 1.0 / (2.0 + f);
    let s = upper_half(f * inverse);
    let remainder = opaque(opaque(f - 2.0 * s) - s * upper_half(f)) - s * opaque(f - upper_half(f));
    let s_rest = opaque(remainder) * inverse;
    let whole_s = opaque(s + s_rest);
    let z = whole_s * whole_s;
    let series = whole_s * z * (1.0 / 3.0 + z * (1.0 / 5.0 + z * (1.0 / 7.0 + z * (1.0 / 9.0 + z * (1.0 / 11.0)))));
    // The two constants add up to 2 / log(2).
    let leading = opaque(s * 0x1.714p1f);
    let trailing = opaque(s * 6.244567779e-4 + opaque(s_rest + series) * (2.0 / LN_2));
    let upper = upper_half(parts.y + leading + trailing);
    return vec2f(upper, opaque(opaque(opaque(parts.y - upper) + leading) + trailing));
}

// 2^(upper + rest), for a sum within 300 of 0, and a rest that is small beside the upper part.
fn wide_exp2(upper: f32, rest: f32) -> f32 {
    let whole = round(upper + rest);
    let fraction = opaque(upper - whole);
    let r = opaque(fraction + rest);
    let r_upper = upper_half(r);
    let tail = 9.618078716e-3 + r * (1.333351935e-3 + r * (1.545517123e-4 + r * 1.52924944e-5));
    let curve = r * r * (0.2402265077 + r * (5.550410872e-2 + r * tail));
    // The two constants add up to log(2).
    let leading = opaque(r_upper * 0x1.62ep-1f);
    let trailing = opaque(r_upper * 3.194618495e-5 + opaque(opaque(fraction - r_upper) + rest) * LN_2 + curve);
    let sum = opaque(1.0 + leading);
    let mantissa = opaque(sum + opaque(opaque(leading - opaque(sum - 1.0)) + trailing));
    let exponent = clamp(i32(whole), -160i, 160i);
    let halves = bitcast<vec2f>(vec2u(vec2i(exponent / 2i, exponent - exponent / 2i) + 127i) << vec2u(23u));
    return opaque(mantissa * halves.x) * halves.y;
}

// |a|^b, accurate enough that a result which f32 can hold is exact.
fn power_of_magnitude(a: f32, b: f32) -> f32 {
    if magnitude(a) == 0x3f800000u { return 1.0; }
    if !ordered(a, b) { return nan(); }
    let logarithm = wide_log2(a);
    if is_zero(a) | is_infinite(a) | is_infinite(b) | (magnitude(b * logarithm.x) > 0x43800000u) {
        return select(infinity(), 0.0, signs_differ(logarithm.x, b));
    }
    let b_upper = upper_half(b);
    return wide_exp2(opaque(b_upper * logarithm.x), opaque(opaque(b - b_upper) * logarithm.x + b * logarithm.y));
}

// Small whole exponents are multiplied out, which is much faster.
fn power(a: f32, b: f32) -> f32 {
    let whole = is_finite(b) & (round(b) == b);
    if whole & (abs(b) < 16.0) {
        let n = u32(abs(b));
        let square = opaque(a * a);
        let fourth = opaque(square * square);
        let factors = select(vec4f(1.0), vec4f(a, square, fourth, opaque(fourth * fourth)), (vec4u(n) & vec4u(1u, 2u, 4u, 8u)) != vec4u());
        let product = opaque(opaque(factors.x * factors.y) * opaque(factors.z * factors.w));
        if b < 0.0 { return ieee_divide(1.0, product); }
        return product;
    }
    let size = power_of_magnitude(a, b);
    if whole { return select(size, copy_sign(size, a), fract(b * 0.5) != 0.0); }
    return select(size, nan(), is_negative(a) & !is_zero(a) & is_finite(a) & !is_infinite(b));
}

// `total` plus the dot product, one term after another.
fn add_dot(total: f32, a: vec4f, b: vec4f) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, total))));
}

fn sum_of_magnitudes(values: array<vec4f, 2>) -> f32 { return dot(abs(values[0]) + abs(values[1]), vec4f(1.0)); }
fn largest_of_four(x: vec4f) -> f32 { return max(max(x.x, x.y), max(x.z, x.w)); }
fn largest_magnitude(values: array<vec4f, 2>) -> f32 { return largest_of_four(max(abs(values[0]), abs(values[1]))); }

// The exponent must be that of a normal number.
fn power_of_two(exponent: i32) -> f32 { return from_bits(u32(exponent + 127i) << 23u); }

// The column and the row of a thread in a square of them, whose `side` is a multiple of 8. Each four neighbours make a
// square too, so they share their loads of both operands of a product. On an H200 that is 6 to 9% faster than rows are.
fn place_in_square(thread: u32, side: u32) -> vec2u {
    let block = vec2u(thread / 32u % (side / 8u), thread / 32u / (side / 8u));
    return block * vec2u(8u, 4u) + vec2u(thread / 2u % 8u, thread / 16u % 2u * 2u + thread % 2u);
}
