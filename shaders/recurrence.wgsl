// Joins two consecutive runs of the recurrence `y[t] = factors[t] * y[t - 1] + x[t]`. Every kernel may call these.
//
// A run is a pair: its last `y` if it starts from zero, and the product of its factors.

// A zero gives zero, even against infinity or NaN.
fn product_or_zero(a: f32, b: f32) -> f32 { return zero_where_zero(zero_where_zero(opaque(a * b), a), b); }

fn join_runs(earlier: vec2f, later: vec2f) -> vec2f {
    return vec2f(opaque(later.x + product_or_zero(earlier.x, later.y)), product_or_zero(earlier.y, later.y));
}

// The same, for pairs that hold the logarithm of that product.
fn join_logarithmic_runs(earlier: vec2f, later: vec2f) -> vec2f {
    let factor = opaque(ieee_exp(later.y));
    return vec2f(opaque(later.x + product_or_zero(earlier.x, factor)), opaque(earlier.y + later.y));
}
