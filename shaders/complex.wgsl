// Complex numbers as `vec2f`, for the generated kernel of a Fourier transform.

fn complex_multiply(a: vec2f, b: vec2f) -> vec2f {
    return vec2f(fma(a.x, b.x, -(a.y * b.y)), fma(a.x, b.y, a.y * b.x));
}

fn conjugate(a: vec2f) -> vec2f { return vec2f(a.x, -a.y); }
fn times_minus_i(a: vec2f) -> vec2f { return vec2f(a.y, -a.x); }

// exp(-2πi k / n), for k below n and n at most 2^29. The two parts of `unit` add up to π / 2n.
//
// The nearest quarter turn is taken out in integers, which is exact. What is left is at most π / 4, where the
// polynomials of `sine` are good to the last place. The built-in `sin` promises only 11 bits.
fn root_of_unity(k: u32, n: u32, unit: vec2f) -> vec2f {
    let quarters = (4u * k + n / 2u) / n;
    let rest = f32(bitcast<i32>(4u * k - quarters * n));
    let r = fma(rest, unit.x, rest * unit.y);
    let z = r * r;
    let sin_r = r + r * z * (-1.6666654611e-1 + z * (8.3321608736e-3 + z * -1.9515295891e-4));
    let cos_r = 1.0 + z * (-0.5 + z * (4.166664568298827e-2 + z * (-1.388731625493765e-3 + z * 2.443315711809948e-5)));
    let root = select(vec2f(cos_r, -sin_r), vec2f(-sin_r, -cos_r), (quarters & 1u) == 1u);
    return select(root, -root, (quarters & 2u) == 2u);
}
