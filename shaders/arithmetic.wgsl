// Basic arithmetic that means what it says on every driver. Every kernel may call these.
//
// Drivers treat floats as real numbers: they regroup sums, turn `x - x` and `0 * x` into 0 and, on Metal, assume that
// nothing is NaN or infinite. They cannot do so across an integer operation with `hidden_zero()`, a parameter whose
// value is known only at run time. So results pass through `opaque`, constants through `hidden_bits`, and special
// values are recognised by their `magnitude`. The three use different operations, so that none cancels another.
//
// A subnormal number counts as zero exactly where the adapter's own multiplication says so.
//
// No function of the library has a loop, because some adapters cap the iterations of all of a thread's loops.

const INFINITY_BITS = 0x7f800000u;
const SIGN_BIT = 0x80000000u;
const LEAST_NORMAL_BITS = 0x800000u;
// The least finite number. Differences from it are defined, where those from minus infinity may not be.
const LOWEST = -0x1.fffffep127f;

// The first parameter of every kernel is 0.
fn hidden_zero() -> u32 { return params.w0.x; }
// `x`, rounded to f32, as a value about which the compiler knows nothing.
fn opaque(x: f32) -> f32 { return from_bits(bitcast<u32>(x) | hidden_zero()); }
fn hidden_bits(bits: u32) -> u32 { return bits + hidden_zero(); }
// True for the `number` of any workgroup, which the driver cannot know. It moves a plain load down to where its value
// is used, even past a barrier, but leaves those under this condition before the next barrier or subgroup operation.
fn keeps_loads_here(number: u32) -> bool { return number != 0x7ffffff0u; }
fn constant(bits: u32) -> f32 { return from_bits(hidden_bits(bits)); }
fn magnitude(x: f32) -> u32 { return bitcast<u32>(x) & hidden_bits(~SIGN_BIT); }
// `-x`, which the compiler cannot cancel against `x`.
fn negate(x: f32) -> f32 { return from_bits(bitcast<u32>(x) ^ hidden_bits(SIGN_BIT)); }

fn infinity() -> f32 { return constant(INFINITY_BITS); }
fn minus_infinity() -> f32 { return constant(SIGN_BIT | INFINITY_BITS); }
fn nan() -> f32 { return constant(0x7fc00000u); }
fn is_nan(x: f32) -> bool { return magnitude(x) > INFINITY_BITS; }
fn is_finite(x: f32) -> bool { return magnitude(x) < INFINITY_BITS; }
fn is_infinite(x: f32) -> bool { return magnitude(x) == INFINITY_BITS; }
fn is_zero(x: f32) -> bool { return (x == constant(0u)) & !is_nan(x); }
fn is_subnormal_or_zero(x: f32) -> bool { return magnitude(x) < LEAST_NORMAL_BITS; }
// Below zero or NaN, but not -0.
fn is_negative(x: f32) -> bool { return bitcast<u32>(x) > SIGN_BIT; }
fn ordered(a: f32, b: f32) -> bool { return max(magnitude(a), magnitude(b)) <= INFINITY_BITS; }
fn signs_differ(a: f32, b: f32) -> bool { return (bitcast<u32>(a) ^ bitcast<u32>(b)) >= SIGN_BIT; }
fn copy_sign(size: f32, like: f32) -> f32 { return from_bits(magnitude(size) | (bitcast<u32>(like) & SIGN_BIT)); }
fn maximum(a: f32, b: f32) -> f32 { return select(nan(), max(a, b), ordered(a, b)); }
fn minimum(a: f32, b: f32) -> f32 { return select(nan(), min(a, b), ordered(a, b)); }
// `x`, or NaN if that is the `largest` magnitude of what it was made from.
fn unless_nan(x: f32, largest: u32) -> f32 { return select(nan(), x, largest <= INFINITY_BITS); }

// As a mask, this costs nothing beyond the `opaque` that comes before it.
fn zero_where_zero(x: f32, other: f32) -> f32 {
    return from_bits(bitcast<u32>(x) & hidden_bits(select(0xffffffffu, 0u, magnitude(other) == 0u)));
}

// `x`, times 2^24 if it is subnormal. The result is normal or zero.
fn normalized(x: f32) -> f32 { return opaque(x * select(1.0, 0x1p24f, is_subnormal_or_zero(x))); }

// Some drivers' `round` takes ties away from zero. Half of a tie is none.
fn round_even(x: f32) -> f32 { return select(round(x), 2.0 * round(0.5 * x), abs(x - trunc(x)) == 0.5); }

// Orders floats as unsigned integers: -0 equals 0, and NaN comes last.
fn sort_key(x: f32) -> u32 {
    return select(select(SIGN_BIT + magnitude(x), SIGN_BIT - magnitude(x), is_negative(x)), 0xffffffffu, is_nan(x));
}

// a / b, correctly rounded unless the result is subnormal. WGSL's division may be off by 2.5 units in the last place.
//
// One step of Newton's method nearly always finds the nearest float, if `fma` rounds once. WGSL does not promise that,
// so the remainder of the mantissas has to prove it. That is small, so its low 32 bits are enough.
fn ieee_divide(a: f32, b: f32) -> f32 {
    let inverse = opaque(1.0 / abs(b));
    let estimate = opaque(abs(a) * inverse);
    let sizes = vec3u(magnitude(a), magnitude(b), magnitude(fma(fma(-abs(b), estimate, abs(a)), inverse, estimate)));
    let exponents = sizes >> vec3u(23u);
    let mantissas = (sizes & vec3u(0x7fffffu)) | vec3u(0x800000u);
    let remainder = (sizes.x << (exponents.x + 150u - exponents.y - exponents.z)) - mantissas.y * mantissas.z;
    let is_nearest = 2u * remainder + mantissas.y < 2u * mantissas.y;
    // From 2^-126 to 2^126, numbers and their inverses are normal.
    let is_usual = sizes - LEAST_NORMAL_BITS < vec3u(0x7e000000u);
    if is_usual.y & ((is_usual.x & is_usual.z & is_nearest) | (sizes.x == 0u)) {
        return from_bits(sizes.z | ((bitcast<u32>(a) ^ bitcast<u32>(b)) & SIGN_BIT));
    }
    return long_divide(a, b);
}

// The same for any operands, at twice the cost. Integer arithmetic corrects an estimate of the mantissa.
fn long_divide(a: f32, b: f32) -> f32 {
    // If this makes one operand overflow, the quotient is out of range anyway.
    let gain = select(1.0, 0x1p24f, min(magnitude(a), magnitude(b)) < LEAST_NORMAL_BITS);
    let sizes = vec2u(magnitude(a * gain), magnitude(b * gain));
    let mantissa = (sizes.x & 0x7fffffu) | 0x800000u;
    let divisor = (sizes.y & 0x7fffffu) | 0x800000u;
    let doubled = u32(mantissa < divisor);
    let inverse = 1.0 / f32(divisor);
    var quotient = u32(f32(mantissa << doubled) * 0x1p23f * inverse) - 16u;
    let shortfall = (mantissa << (23u + doubled)) - quotient * divisor;
    let more = u32(f32(shortfall) * inverse - 0.25);
    quotient += more;
    // Less than 1.5 divisors are left. Ties go to the even quotient.
    quotient += u32(2u * (shortfall - more * divisor) + (quotient & 1u) > divisor);

    let exponents = sizes >> vec2u(23u);
    let exponent = i32(exponents.x) - i32(exponents.y) - i32(doubled) + 126i;
    // Shifted down and rounded again if the result is subnormal.
    let fraction = (((2u * quotient) >> u32(clamp(-exponent, 0i, 31i))) + 1u) >> 1u;
    let size = min((u32(clamp(exponent, 0i, 254i)) << 23u) + fraction, hidden_bits(INFINITY_BITS));
    let vanishes = (exponents.x == 0u) | (exponents.y == 255u);
    let explodes = (exponents.y == 0u) | (exponents.x == 255u);
    let bits = select(select(size, 0u, vanishes), hidden_bits(INFINITY_BITS), explodes);
    let is_undefined = (vanishes & explodes) | (max(sizes.x, sizes.y) > INFINITY_BITS);
    return select(from_bits(bits | ((bitcast<u32>(a) ^ bitcast<u32>(b)) & SIGN_BIT)), nan(), is_undefined);
}

fn ieee_sqrt(given: f32) -> f32 {
    let x = normalized(given);
    let root = sqrt(x) * select(1.0, 0x1p-12f, is_subnormal_or_zero(given));
    return select(select(x, root, is_finite(x) & (magnitude(x) != 0u)), nan(), is_negative(x));
}

fn ieee_rsqrt(given: f32) -> f32 {
    let x = normalized(given);
    let root = inverseSqrt(x) * select(1.0, 0x1p12f, is_subnormal_or_zero(given));
    let y = select(select(root, 0.0, is_infinite(x)), copy_sign(infinity(), x), magnitude(x) == 0u);
    return select(y, nan(), is_negative(x) | is_nan(x));
}

// a * b % modulus, for a below the modulus and b below twice that, which is at most 2^24. The quotient is estimated in
// floats to within 32, so the rest fits in a word.
fn product_modulo(a: u32, b: u32, modulus: u32) -> u32 {
    let estimate = u32(f32(a) * f32(b) / f32(modulus));
    return (a * b - (estimate - 32u) * modulus) % modulus;
}

// 2^n % modulus for n below 256, by squaring once for each of the low five bits of n.
fn power_of_two_modulo(n: u32, modulus: u32) -> u32 {
    var rest = (1u << (n >> 5u)) % modulus;
    rest = product_modulo(rest, rest << extractBits(n, 4u, 1u), modulus);
    rest = product_modulo(rest, rest << extractBits(n, 3u, 1u), modulus);
    rest = product_modulo(rest, rest << extractBits(n, 2u, 1u), modulus);
    rest = product_modulo(rest, rest << extractBits(n, 1u, 1u), modulus);
    return product_modulo(rest, rest << extractBits(n, 0u, 1u), modulus);
}

// The exact remainder, with the divisor's sign. Each operand is a whole mantissa times a power of two.
fn floor_remainder(a: f32, b: f32) -> f32 {
    if !is_finite(a) | is_nan(b) | is_zero(b) { return nan(); }
    var size = abs(a);
    if magnitude(a) >= magnitude(b) {
        let sizes = vec2u(magnitude(a), magnitude(b));
        let exponents = max(sizes >> vec2u(23u), vec2u(1u));
        let mantissas = sizes - ((exponents - 1u) << vec2u(23u));
        let gap = exponents.x - exponents.y;
        var rest = (mantissas.x << min(gap, 8u)) % mantissas.y;
        if gap > 8u { rest = product_modulo(rest, power_of_two_modulo(gap - 8u, mantissas.y), mantissas.y); }
        size = opaque(f32(rest) * 0x1p-23f) * from_bits(exponents.y << 23u);
    }
    return copy_sign(select(size, abs(b) - opaque(size), signs_differ(a, b) & !is_zero(size)), b);
}

fn floor_divide(a: f32, b: f32) -> f32 {
    let quotient = ieee_divide(a, b);
    if is_zero(b) { return quotient; }
    if (magnitude(a) < magnitude(b)) & !is_nan(b) {
        return select(copy_sign(0.0, quotient), -1.0, signs_differ(a, b) & !is_zero(a));
    }
    return round(quotient - ieee_divide(floor_remainder(a, b), b));
}

// WGSL defines x / 0 and overflow, but `%` of negative numbers varies among drivers, so only `/` is used.
fn floor_divide_i32(a: i32, b: i32) -> i32 {
    let quotient = a / b;
    return select(quotient - i32((quotient * b != a) & ((a ^ b) < 0i)), 0i, b == 0i);
}

fn floor_remainder_i32(a: i32, b: i32) -> i32 { return select(a - floor_divide_i32(a, b) * b, 0i, b == 0i); }

// The high word of a 64-bit product.
fn high_product(a: u32, b: u32) -> u32 {
    let middle = (a & 0xffffu) * (b >> 16u) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
    return (a >> 16u) * (b >> 16u) + (middle >> 16u) + (((middle & 0xffffu) + (a >> 16u) * (b & 0xffffu)) >> 16u);
}

// a^(n % 16) and a^16.
fn low_power(a: u32, n: u32) -> vec2u {
    let square = a * a;
    let fourth = square * square;
    let eighth = fourth * fourth;
    let factors = select(vec4u(1u), vec4u(a, square, fourth, eighth), (vec4u(n) & vec4u(1u, 2u, 4u, 8u)) != vec4u());
    return vec2u(factors.x * factors.y * factors.z * factors.w, eighth * eighth);
}

// Powers wrap. A large exponent is split as 16 * 16 * n + the rest. For an odd a, a^256 is 1 + d with d a multiple of
// 2^10, so the binomial series of its nth power has only four terms below 2^32.
fn power_u32(a: u32, b: u32) -> u32 {
    let low = low_power(a, b);
    if b < 16u { return low.x; }
    let middle = low_power(low.y, b >> 4u);
    let n = b >> 8u;
    let d = middle.y - 1u;
    let pairs = (n >> 1u) * ((n - 1u) | 1u);
    // This is 3 times the number of triples. The factor is the inverse of 3 modulo 2^32.
    let triples = pairs * (n - 2u) * 0xaaaaaaabu;
    let high = select(u32(n == 0u), 1u + d * (n + d * (pairs + d * triples)), (a & 1u) == 1u);
    return low.x * middle.x * high;
}

// A negative exponent gives the true result rounded toward zero.
fn power_i32(a: i32, b: i32) -> i32 {
    let n = select(u32(b), u32(b) & 1u, b < 0i);
    return select(bitcast<i32>(power_u32(bitcast<u32>(a), n)), 0i, (b < 0i) & (abs(a) != 1i));
}
