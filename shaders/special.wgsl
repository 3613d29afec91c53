// Inverse trigonometric, hyperbolic and statistical functions, under the rules of `maths.wgsl`. Every kernel may call
// these. Polynomials without a source are minimax fits of the relative error.

const SQRT_2 = 1.41421356237310;

// (x + rest) / log(2), as an exact product and a small rest. The two constants add up to 1 / log(2).
fn in_octaves(x: f32, rest: f32) -> vec2f {
    let upper = upper_half(x);
    return vec2f(opaque(upper * 0x1.714p0f), opaque(upper * 3.12228389e-4 + opaque(opaque(x - upper) + rest) / LN_2));
}

// exp(x + rest), for x from -208 to 0 and a small rest. The built-in's error grows with x, so it gets only a fraction.
fn decay(x: f32, rest: f32) -> f32 {
    let octaves = in_octaves(x, rest);
    // The last place of this sum is 1, and its low bits are the exponent of 2^64 times the result.
    const SHIFT = 0x1.8p23f + 191.0;
    let shifted = opaque(opaque(max(octaves.x + octaves.y, -190.0)) + SHIFT);
    let fraction = opaque(octaves.x - opaque(shifted - SHIFT)) + octaves.y;
    return opaque(exp2(fraction) * from_bits(bitcast<u32>(shifted) << 23u)) * 0x1p-64f;
}

fn ieee_atan2(y: f32, x: f32) -> f32 {
    let is_steep = magnitude(y) > magnitude(x);
    let ratio = abs(ieee_divide(select(y, x, is_steep), select(x, y, is_steep)));
    // Two zeros lie on the axis, and two infinities on a diagonal.
    let t = select(ratio, f32(is_infinite(x)), is_nan(ratio));
    let z = t * t;
    let tail = -7.552209403e-2 + z * (4.321179792e-2 + z * (-1.636788672e-2 + z * 2.920681378e-3));
    let shallow = opaque(t + t * z * (-0.3333315274 + z * (0.199937728 + z * (-0.1421105488 + z * (0.1066600261 + z * tail)))));
    let acute = opaque(select(shallow, 0.5 * PI - shallow, is_steep));
    return select(nan(), copy_sign(select(acute, PI - acute, signs_differ(x, 1.0)), y), ordered(x, y));
}

// sqrt(1 - x^2), which is the cosine of asin(x).
fn other_leg(x: f32) -> f32 { return ieee_sqrt(opaque(1.0 - x) * opaque(1.0 + x)); }

// (exp(|x|) + sign * exp(-|x|)) / 2. It squares exp(|x| / 2), so that it overflows only if the result does.
fn mean_of_exps(x: f32, sign: f32) -> f32 {
    let octaves = in_octaves(0.5 * min(abs(x), 100.0), 0.0);
    let root = opaque(wide_exp2(octaves.x, octaves.y));
    let inverse = 1.0 / root;
    return select(opaque(0.5 * root) * root + sign * 0.5 * inverse * inverse, x, is_nan(x));
}

fn ieee_sinh(x: f32) -> f32 {
    let z = x * x;
    let series = x + x * z * (1.0 / 6.0 + z * (1.0 / 120.0 + z * (1.0 / 5040.0 + z * (1.0 / 362880.0))));
    return copy_sign(select(mean_of_exps(x, -1.0), series, magnitude(x) < 0x3f800000u), x);
}

// From 2^14 on, this and `ieee_acosh` are log(2 |x|).
fn ieee_asinh(x: f32) -> f32 {
    let a = abs(x);
    let is_small = magnitude(x) < 0x46800000u;
    let logarithm = log1p(opaque(select(a - 1.0, a + a * a / (1.0 + sqrt(1.0 + a * a)), is_small)));
    return copy_sign(logarithm + select(LN_2, 0.0, is_small), x);
}

fn ieee_acosh(x: f32) -> f32 {
    let t = opaque(x - 1.0);
    let is_small = magnitude(x) < 0x46800000u;
    let logarithm = log1p(opaque(select(t, t + ieee_sqrt(t * (t + 2.0)), is_small)));
    return select(logarithm + select(LN_2, 0.0, is_small), nan(), is_negative(t));
}

fn ieee_atanh(x: f32) -> f32 { return copy_sign(0.5 * log1p(ieee_divide(2.0 * abs(x), opaque(1.0 - abs(x)))), x); }

// exp(x^2) erfc(x), for x of at least 0. Times 1 + 2 x, it is close to 1 everywhere.
fn erfcx(x: f32) -> f32 {
    let size = min(x, 1e30);
    let s = opaque(size / (size + 2.0));
    let q = opaque(2.0 * s - 1.0);
    let tail = 1.318247338e-2 + q * (4.160918934e-3 + q * (-2.081126926e-3 + q * (-6.679186204e-4 + q * 3.037849314e-4)));
    let fit = 0.5539568054 + q * (-0.7394828998 + q * (0.4074193943 + q * (-7.934879031e-2 + q * (-2.906353908e-2 + q * tail))));
    return (0.5 + 0.5 * s * fit) / opaque(x + 0.5);
}

// erfc(x * sqrt(scale)), for a scale of 1 or 1/2. The square is split, because the tail would magnify its rounding.
fn scaled_erfc(x: f32, scale: f32) -> f32 {
    let size = opaque(min(abs(x), 14.4));
    let upper = upper_half(size);
    let gaussian = decay(opaque(-scale * upper * upper), -scale * opaque(size - upper) * (size + upper));
    let tail = opaque(opaque(gaussian) * erfcx(size * select(0.5 * SQRT_2, 1.0, scale == 1.0)));
    return select(select(tail, 2.0 - tail, is_negative(x)), x, is_nan(x));
}

fn ndtr(x: f32) -> f32 { return 0.5 * scaled_erfc(negate(x), 0.5); }

fn log_ndtr(x: f32) -> f32 {
    if is_negative(x) { return opaque(ieee_log(0.5 * erfcx(abs(x) * (0.5 * SQRT_2)))) - opaque(0.5 * x) * x; }
    return log1p(negate(ndtr(negate(x))));
}

// Tails below 2^-52 have a fit of their own.
fn ndtri(p: f32) -> f32 {
    let x = opaque(2.0 * p - 1.0);
    let tail = select(p, opaque(1.0 - p), p > 0.5);
    let middle = SQRT_2 * erfinv_by_gap(x, opaque(max(4.0 * tail * opaque(1.0 - tail), 0x1p-62f)));
    let v = sqrt(clamp(-ieee_log(tail), 36.0, 104.0));
    let r = 1.0 / v;
    let far = -SQRT_2 * v - (-0.02289928073 + r * (-2.923913207 + r * (7.988908986 + r * (-20.8972225 + r * 26.39185001))));
    let y = select(select(middle, far, magnitude(tail) < 0x25800000u), copy_sign(infinity(), x), is_zero(tail));
    return select(y, nan(), is_nan(p) | (is_negative(tail) & !is_zero(tail)));
}

// Four steps of the recurrence, and then log(z) plus a fit in 1 / z. Each term has its value at the positive zero
// subtracted, which leaves the distance from that zero as a factor. Negative arguments go by reflection.
fn digamma(x: f32) -> f32 {
    if magnitude(x) < 0x30000000u { return ieee_divide(-1.0, x); }
    let a = opaque(select(x, 1.0 - x, is_negative(x)));
    let distance = opaque(opaque(a - 0x1.762d86p0f) - 1.243814984e-8);
    let size = min(a, 1e30);
    let steps = dot(vec4f(0.68416667, 0.40623454, 0.28888107, 0.22413322), 1.0 / (size + vec4f(0.0, 1.0, 2.0, 3.0)));
    let r = 1.0 / (size + 4.0);
    let fit = r * (9.433215172e-2 + r * (1.520936565e-2 + r * (-3.075694704e-4 + r * -1.328906692e-3)));
    let positive = opaque(log1p(opaque(distance * 0.18309545)) + min(distance, 1e30) * (steps + fit));
    if !is_negative(x) { return select(x, positive, is_finite(x)); }
    let angle = opaque(PI * opaque(x - round(x)));
    return select(positive - PI * ieee_divide(wide_cos(angle), wide_sin(angle)), nan(), is_zero(angle) | !is_finite(x));
}
