// Elementwise functions with NumPy's results for NaN, infinity, zero and large arguments. Every kernel may call these.
//
// WGSL promises nothing for those, and Metal compiles with fast math, so special values are found by their bits and
// chosen by `select`. Built-ins are called only inside the range in which WGSL states their accuracy.

const INFINITY_BITS = 0x7f800000u;
const SIGN_BIT = 0x80000000u;
// Below any score, and yet finite, so that differences from it are defined.
const LOWEST = -3.0e38;
const PI = 3.14159265358979;
const LN_2 = 0.693147180559945;

fn infinity() -> f32 { return from_bits(INFINITY_BITS); }
fn nan() -> f32 { return from_bits(0x7fc00000u); }
fn magnitude(x: f32) -> u32 { return bitcast<u32>(x) & ~SIGN_BIT; }
fn is_nan(x: f32) -> bool { return magnitude(x) > INFINITY_BITS; }
fn is_finite(x: f32) -> bool { return magnitude(x) < INFINITY_BITS; }
fn is_infinite(x: f32) -> bool { return magnitude(x) == INFINITY_BITS; }
// Below zero or NaN, but not -0.
fn is_negative(x: f32) -> bool { return bitcast<u32>(x) > SIGN_BIT; }
fn ordered(a: f32, b: f32) -> bool { return max(magnitude(a), magnitude(b)) <= INFINITY_BITS; }
fn copy_sign(size: f32, like: f32) -> f32 { return from_bits(magnitude(size) | (bitcast<u32>(like) & SIGN_BIT)); }
fn maximum(a: f32, b: f32) -> f32 { return select(nan(), max(a, b), ordered(a, b)); }
fn minimum(a: f32, b: f32) -> f32 { return select(nan(), min(a, b), ordered(a, b)); }

// Some drivers' `round` takes ties away from zero. Half of a tie is none.
fn round_even(x: f32) -> f32 { return select(round(x), 2.0 * round(0.5 * x), abs(x - trunc(x)) == 0.5); }

// Orders floats as unsigned integers: -0 equals 0, and NaN comes last.
fn sort_key(x: f32) -> u32 {
    return select(select(SIGN_BIT + magnitude(x), SIGN_BIT - magnitude(x), is_negative(x)), 0xffffffffu, is_nan(x));
}

// a / b, correctly rounded. WGSL's division may be off by 2.5 units in the last place, so it only gives an estimate
// of the mantissa, which integer arithmetic corrects. Subnormal operands and results count as 0.
fn ieee_divide(a: f32, b: f32) -> f32 {
    let divisor = (magnitude(b) & 0x7fffffu) | 0x800000u;
    let mantissa = (magnitude(a) & 0x7fffffu) | 0x800000u;
    let doubled = u32(mantissa < divisor);
    let inverse = 1.0 / f32(divisor);
    var quotient = u32(f32(mantissa << doubled) * 0x1p23f * inverse) - 16u;
    let shortfall = (mantissa << (23u + doubled)) - quotient * divisor;
    let more = u32(f32(shortfall) * inverse - 0.25);
    quotient += more;
    // Less than 1.5 divisors are left. Ties go to the even quotient.
    quotient += u32(2u * (shortfall - more * divisor) + (quotient & 1u) > divisor);

    let exponents = vec2u(magnitude(a), magnitude(b)) >> vec2u(23u);
    let exponent = i32(exponents.x) - i32(exponents.y) - i32(doubled) + 126i;
    let size = min((u32(clamp(exponent, 0i, 254i)) << 23u) + quotient, INFINITY_BITS);
    let vanishes = (exponents.x == 0u) | (exponents.y == 255u);
    let explodes = (exponents.y == 0u) | (exponents.x == 255u);
    let bits = select(select(size, 0u, vanishes | (exponent < 0i)), INFINITY_BITS, explodes);
    return select(from_bits(bits | ((bitcast<u32>(a) ^ bitcast<u32>(b)) & SIGN_BIT)), nan(), (vanishes & explodes) | !ordered(a, b));
}

fn ieee_sqrt(x: f32) -> f32 {
    return select(select(x, sqrt(x), is_finite(x) & (magnitude(x) != 0u)), nan(), is_negative(x));
}

fn ieee_rsqrt(x: f32) -> f32 {
    let y = select(select(inverseSqrt(x), 0.0, is_infinite(x)), copy_sign(infinity(), x), magnitude(x) == 0u);
    return select(y, nan(), is_negative(x) | is_nan(x));
}

fn ieee_exp(x: f32) -> f32 {
    let y = select(exp(clamp(x, -104.0, 88.72283)), 0.0, x < -104.0);
    return select(select(y, infinity(), x > 88.72283), x, is_nan(x));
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

fn ieee_log(x: f32) -> f32 {
    let subnormal = magnitude(x) < 0x800000u;
    let bits = select(magnitude(x), bitcast<u32>(f32(magnitude(x))), subnormal);
    let exponent = bitcast<i32>(bits - 0x3f3504f3u) >> 23u;
    let mantissa = from_bits(bits - (bitcast<u32>(exponent) << 23u));
    let y = log_near_one(mantissa - 1.0) + f32(exponent - select(0i, 149i, subnormal)) * LN_2;
    let special = select(x, from_bits(SIGN_BIT | INFINITY_BITS), magnitude(x) == 0u);
    return select(select(special, y, is_finite(x) & (magnitude(x) != 0u)), nan(), is_negative(x));
}

fn log1p(x: f32) -> f32 { return select(ieee_log(1.0 + x), log_near_one(x), magnitude(x) < 0x3e940000u); }

fn logaddexp(a: f32, b: f32) -> f32 {
    let larger = maximum(a, b);
    return select(larger, larger + log1p(ieee_exp(min(a, b) - larger)), is_finite(larger));
}

// Metal's tanh overflows from 44 on, and hardware approximations lose the relative accuracy of small results.
fn ieee_tanh(x: f32) -> f32 {
    if magnitude(x) - 0x3f200000u <= INFINITY_BITS - 0x3f200000u {
        return copy_sign(1.0 - 2.0 / (exp2(min(abs(x), 15.0) * (2.0 / LN_2)) + 1.0), x);
    }
    // Below 0.625, or NaN.
    let z = x * x;
    let tail = -5.37397155531e-2 + z * (2.06390887954e-2 + z * -5.70498872745e-3);
    return x + x * z * (-3.33332819422e-1 + z * (1.33314422036e-1 + z * tail));
}

fn sigmoid(x: f32) -> f32 {
    let e = ieee_exp(-abs(x));
    return select(1.0, e, is_negative(x)) / (1.0 + e);
}

// The high word of a 64-bit product.
fn high_product(a: u32, b: u32) -> u32 {
    let middle = (a & 0xffffu) * (b >> 16u) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
    return (a >> 16u) * (b >> 16u) + (middle >> 16u) + (((middle & 0xffffu) + (a >> 16u) * (b & 0xffffu)) >> 16u);
}

// sin(|x| + quarters * pi / 2). WGSL's sine is accurate only within one turn, so the fraction of a turn is found
// in fixed point, from the 96 bits of 1 / (2 pi) that matter at this exponent.
fn sine(x: f32, quarters: u32) -> f32 {
    let at = max(magnitude(x) >> 23u, 126u) - 118u;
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
    let small = magnitude(x) < 0x3f490000u;
    let r = select(select(size, -size, rest < 0i) * (PI * 0x1p-31f), abs(x), small);
    let quadrant = select(nearest, 0u, small) + quarters;

    let z = r * r;
    let sin_r = r + r * z * (-1.6666654611e-1 + z * (8.3321608736e-3 + z * -1.9515295891e-4));
    let cos_r = 1.0 + z * (-0.5 + z * (4.166664568298827e-2 + z * (-1.388731625493765e-3 + z * 2.443315711809948e-5)));
    let y = select(sin_r, cos_r, (quadrant & 1u) == 1u);
    return select(nan(), select(y, -y, (quadrant & 2u) == 2u), is_finite(x));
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

// Giles, "Approximating the erfinv function".
fn erfinv(x: f32) -> f32 {
    let w = -ieee_log((1.0 - x) * (1.0 + x));
    var p: f32;
    if w < 5.0 {
        let u = w - 2.5;
        let tail = 2.1858087e-4 + u * (-4.39150654e-6 + u * (-3.5233877e-6 + u * (3.43273939e-7 + u * 2.81022636e-8)));
        p = 1.50140941 + u * (2.46640727e-1 + u * (-4.17768164e-3 + u * (-1.25372503e-3 + u * tail)));
    } else {
        let u = sqrt(w) - 3.0;
        let tail = 5.73950773e-3 + u * (-3.67342844e-3 + u * (1.34934322e-3 + u * (1.00950558e-4 + u * -2.00214257e-4)));
        p = 2.83297682 + u * (1.00167406 + u * (9.43887047e-3 + u * (-7.6224613e-3 + u * tail)));
    }
    let edge = select(nan(), copy_sign(infinity(), x), magnitude(x) == 0x3f800000u);
    return select(edge, p * x, magnitude(x) < 0x3f800000u);
}

// Stirling's series from 4 up, reached by the recurrence; negative arguments by reflection.
fn lgamma(x: f32) -> f32 {
    let a = abs(x);
    let near = a < 4.0;
    let z = select(a, a + 4.0, near);
    let r = 1.0 / min(z, 1e18);
    let series = r * (1.0 / 12.0 + r * r * (-1.0 / 360.0 + r * r * (1.0 / 1260.0)));
    let stirling = (z - 0.5) * (ieee_log(z) - 1.0) + (0.418938533204673 + series);
    let shifted = stirling - ieee_log(select(1.0, a * (a + 1.0) * (a + 2.0) * (a + 3.0), near));
    let positive = select(shifted, 0.0, (a == 1.0) | (a == 2.0));
    let reflected = 1.144729885849400 - ieee_log(a) - ieee_log(sine(PI * (a - round(a)), 0u)) - positive;
    return select(select(positive, reflected, is_negative(x)), a, !is_finite(x));
}

// The exact remainder with the divisor's sign, by long division of the mantissas, 8 bits at a time.
fn floor_remainder(a: f32, b: f32) -> f32 {
    if !is_finite(a) | is_nan(b) | (magnitude(b) < 0x800000u) { return nan(); }
    var size = abs(a);
    if magnitude(a) >= magnitude(b) {
        let divisor = (magnitude(b) & 0x7fffffu) | 0x800000u;
        var rest = ((magnitude(a) & 0x7fffffu) | 0x800000u) % divisor;
        for (var gap = (magnitude(a) >> 23u) - (magnitude(b) >> 23u); gap > 0u; gap -= min(gap, 8u)) {
            rest = (rest << min(gap, 8u)) % divisor;
        }
        size = f32(rest) * 0x1p-23f * from_bits(magnitude(b) & INFINITY_BITS);
    }
    let opposed = ((bitcast<u32>(a) ^ bitcast<u32>(b)) >= SIGN_BIT) & (magnitude(size) != 0u);
    return copy_sign(select(size, abs(b) - size, opposed), b);
}

fn floor_divide(a: f32, b: f32) -> f32 {
    let quotient = ieee_divide(a, b);
    if magnitude(b) == 0u { return quotient; }
    if (magnitude(a) < magnitude(b)) & !is_nan(b) {
        return select(quotient * 0.0, -1.0, ((bitcast<u32>(a) ^ bitcast<u32>(b)) >= SIGN_BIT) & (magnitude(a) != 0u));
    }
    return round(quotient - ieee_divide(floor_remainder(a, b), b));
}

// WGSL defines x / 0 and overflow, but `%` of negative numbers varies among drivers, so only `/` is used.
fn floor_divide_i32(a: i32, b: i32) -> i32 {
    let quotient = a / b;
    return select(quotient - i32((quotient * b != a) & ((a ^ b) < 0i)), 0i, b == 0i);
}

fn floor_remainder_i32(a: i32, b: i32) -> i32 { return select(a - floor_divide_i32(a, b) * b, 0i, b == 0i); }

// Whole exponents up to 15 are multiplied out, so that small integer powers are exact.
fn power(a: f32, b: f32) -> f32 {
    let whole = is_finite(b) & (round(b) == b);
    if whole & (abs(b) < 16.0) {
        let n = u32(abs(b));
        let square = a * a;
        let fourth = square * square;
        let factors = select(vec4f(1.0), vec4f(a, square, fourth, fourth * fourth), (vec4u(n) & vec4u(1u, 2u, 4u, 8u)) != vec4u());
        let product = (factors.x * factors.y) * (factors.z * factors.w);
        return select(product, ieee_divide(1.0, product), b < 0.0);
    }
    let size = select(ieee_exp(b * ieee_log(abs(a))), 1.0, magnitude(a) == 0x3f800000u);
    if whole { return select(size, copy_sign(size, a), fract(b * 0.5) != 0.0); }
    return select(size, nan(), is_negative(a) & is_finite(a) & !is_infinite(b));
}

fn power_u32(a: u32, b: u32) -> u32 {
    var product = 1u;
    var square = a;
    for (var n = b; n > 0u; n >>= 1u) {
        product *= select(1u, square, (n & 1u) == 1u);
        square *= square;
    }
    return product;
}

// A negative exponent gives the true result rounded toward zero.
fn power_i32(a: i32, b: i32) -> i32 {
    let n = select(u32(b), u32(b) & 1u, b < 0i);
    return select(bitcast<i32>(power_u32(bitcast<u32>(a), n)), 0i, (b < 0i) & (abs(a) != 1i));
}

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
