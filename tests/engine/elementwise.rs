//! Each elementwise function against f64, at ordinary and at special values.

use crate::common::host::{Host, rounded};
use crate::common::*;
use lazuli::{Array, DType, bf16, f16};

const INF: f32 = f32::INFINITY;
const SPECIAL: [f32; 26] = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    2.0,
    -2.0,
    3.0,
    -3.0,
    0.5,
    -0.5,
    2.5,
    1e-10,
    -1e-10,
    1.000_001,
    44.0,
    45.0,
    -45.0,
    1000.0,
    -1000.0,
    1e20,
    -1e20,
    3e38,
    std::f32::consts::PI,
    INF,
    -INF,
    f32::NAN,
];

/// A function, its f64 twin, and the error allowed: relative to the result, and absolute.
type Unary = (&'static str, fn(&Array) -> Array, fn(f64) -> f64, f64, f64);
type Binary = (&'static str, fn(&Array, &Array) -> Array, fn(f64, f64) -> f64, f64);

fn nan_or(a: f64, b: f64, otherwise: f64) -> f64 {
    if a.is_nan() || b.is_nan() { f64::NAN } else { otherwise }
}

fn remainder(a: f64, b: f64) -> f64 {
    let rest = a % b;
    if rest != 0.0 && (rest < 0.0) != (b < 0.0) { rest + b } else { rest }
}

fn erfinv(y: f64) -> f64 {
    if y.abs() >= 1.0 || y.is_nan() {
        return if y.abs() == 1.0 { y * f64::INFINITY } else { f64::NAN };
    }
    (0..100).fold(0.0, |x: f64, _| x - (libm::erf(x) - y) / (std::f64::consts::FRAC_2_SQRT_PI * (-x * x).exp()))
}

#[test]
fn unary_functions() {
    let table: [Unary; 23] = [
        ("neg", |x| -x, |x| -x, 0.0, 0.0),
        ("abs", Array::abs, f64::abs, 0.0, 0.0),
        ("sign", Array::sign, |x| if x == 0.0 { 0.0 } else { x.signum() }, 0.0, 0.0),
        ("floor", Array::floor, f64::floor, 0.0, 0.0),
        ("ceil", Array::ceil, f64::ceil, 0.0, 0.0),
        ("round", Array::round, f64::round_ties_even, 0.0, 0.0),
        ("sqrt", Array::sqrt, f64::sqrt, 5e-7, 0.0),
        ("rsqrt", Array::rsqrt, |x| x.sqrt().recip(), 5e-7, 0.0),
        ("exp", Array::exp, f64::exp, 1e-5, 1e-37),
        ("expm1", Array::expm1, f64::exp_m1, 1e-5, 0.0),
        ("log", Array::log, f64::ln, 5e-7, 0.0),
        ("log1p", Array::log1p, f64::ln_1p, 1e-6, 0.0),
        ("sin", Array::sin, f64::sin, 1e-6, 0.0),
        ("cos", Array::cos, f64::cos, 1e-6, 0.0),
        ("tanh", Array::tanh, f64::tanh, 1e-6, 0.0),
        ("sigmoid", Array::sigmoid, |x| 1.0 / (1.0 + (-x).exp()), 1e-5, 1e-37),
        ("silu", Array::silu, |x| x * (1.0 / (1.0 + (-x).exp())), 1e-5, 1e-35),
        ("relu", Array::relu, |x| nan_or(x, x, x.max(0.0)), 0.0, 0.0),
        ("erf", Array::erf, libm::erf, 1e-6, 0.0),
        ("erfinv", Array::erfinv, erfinv, 2e-6, 0.0),
        ("lgamma", Array::lgamma, libm::lgamma, 2e-6, 4e-6),
        ("isnan", Array::isnan, |x| x.is_nan().into(), 0.0, 0.0),
        ("isfinite", Array::isfinite, |x| x.is_finite().into(), 0.0, 0.0),
    ];
    let mut rng = Rng(1);
    let mut inputs = SPECIAL.to_vec();
    for scale in [1e-3, 1.0, 8.0, 80.0, 1e6, 1e30] {
        inputs.extend(rng.floats(500).iter().map(|x| x * scale));
    }
    let x = gpu().array(&inputs, [inputs.len()]);
    for (name, function, twin, relative, absolute) in table {
        let want: Vec<f64> = inputs.iter().map(|&x| rounded(twin(x.into()), DType::F32)).collect();
        assert_within(name, &values(&function(&x)), &want, |i| relative * want[i].abs() + absolute);
    }
}

#[test]
fn binary_functions() {
    let table: [Binary; 16] = [
        ("+", |a, b| a + b, |a, b| a + b, 0.0),
        ("-", |a, b| a - b, |a, b| a - b, 0.0),
        ("*", |a, b| a * b, |a, b| a * b, 0.0),
        ("/", |a, b| a / b, |a, b| a / b, 0.0),
        ("%", |a, b| a % b, remainder, 0.0),
        (
            "floor_divide",
            |a, b| a.floor_divide(b),
            |a, b| if b == 0.0 { a / b } else { ((a - a % b) / b).round() - f64::from(remainder(a, b) != a % b) },
            3e-7,
        ),
        ("pow", |a, b| a.pow(b), f64::powf, 2e-5),
        ("maximum", |a, b| a.maximum(b), |a, b| nan_or(a, b, a.max(b)), 0.0),
        ("minimum", |a, b| a.minimum(b), |a, b| nan_or(a, b, a.min(b)), 0.0),
        (
            "logaddexp",
            |a, b| a.logaddexp(b),
            |a, b| nan_or(a, b, a.max(b) + if a == b { 2f64.ln() } else { (-(a - b).abs()).exp().ln_1p() }),
            2e-5,
        ),
        ("equal", |a, b| a.equal(b), |a, b| (a == b).into(), 0.0),
        ("not_equal", |a, b| a.not_equal(b), |a, b| (a != b).into(), 0.0),
        ("less", |a, b| a.less(b), |a, b| (a < b).into(), 0.0),
        ("less_equal", |a, b| a.less_equal(b), |a, b| (a <= b).into(), 0.0),
        ("greater", |a, b| a.greater(b), |a, b| (a > b).into(), 0.0),
        ("greater_equal", |a, b| a.greater_equal(b), |a, b| (a >= b).into(), 0.0),
    ];
    let inputs = [&SPECIAL[..], &Rng(2).floats(30).iter().map(|x| x * 20.0).collect::<Vec<_>>()].concat();
    let b = gpu().array(&inputs, [inputs.len()]);
    for (name, function, twin, relative) in table {
        let got = values(&function(&b.expand_dims(1), &b));
        for (&a, got) in inputs.iter().zip(got.chunks(inputs.len())) {
            let want: Vec<f64> = inputs.iter().map(|&b| rounded(twin(a.into(), b.into()), DType::F32)).collect();
            // A GPU may flush subnormal results to 0.
            assert_within(&format!("{a:e} {name}"), got, &want, |i| {
                relative * want[i].abs() + f64::from(f32::MIN_POSITIVE)
            });
        }
    }
}

#[test]
fn small_powers_and_whole_quotients_are_exact() {
    assert_eq!(values(&gpu().scalar(-3.0f32).pow(gpu().array(&[2.0f32, 3.0], [2]))), [9.0, -27.0]);
    let n = (gpu().arange(2000) + 1).astype(DType::F32);
    let products = n.expand_dims(1) * n.slice(0, ..50);
    products.eval().unwrap();
    assert!((products / n.slice(0, ..50)).equal(n.expand_dims(1)).all(..).item::<bool>().unwrap());
}

#[test]
fn integer_functions_wrap_and_floor() {
    type Row = (&'static str, fn(&Array, &Array) -> Array, fn(i128, i128) -> i128);
    let table: [Row; 11] = [
        ("+", |a, b| a + b, |a, b| a + b),
        ("-", |a, b| a - b, |a, b| a - b),
        ("*", |a, b| a * b, |a, b| a * b),
        (
            "floor_divide",
            |a, b| a.floor_divide(b),
            |a, b| if b == 0 { 0 } else { (a * b.signum()).div_euclid(b.abs()) },
        ),
        ("%", |a, b| a % b, |a, b| if b == 0 { 0 } else { (a % b + b) % b }),
        ("&", |a, b| a & b, |a, b| a & b),
        ("| and !", |a, b| a | !b, |a, b| a | !b),
        ("^ and -", |a, b| -a ^ b, |a, b| -a ^ b),
        ("<<", |a, b| a << b, |a, b| if (0..32).contains(&b) { a << b } else { 0 }),
        (">>", |a, b| a >> b, |a, b| a >> if (0..32).contains(&b) { b } else { 64 }),
        ("pow", |a, b| a.pow(b & 7), |a, b| (a as i64).wrapping_pow(b as u32 & 7).into()),
    ];
    let numbers = [0i64, 1, -1, 2, 3, -3, 7, -7, 31, 32, 200, 255, 65_537, i32::MAX.into(), i32::MIN.into()];
    for dtype in [DType::I32, DType::U32, DType::U8] {
        let host = Host::from_fn(&[numbers.len()], dtype, |at| numbers[at[0]] as f64);
        let b = host.upload(gpu());
        for (name, function, twin) in table {
            let want = Host::from_fn(&[numbers.len(); 2], dtype, |at| {
                f64::from(twin(host.data[at[0]] as i128, host.data[at[1]] as i128) as u32)
            });
            assert_exact(&format!("{dtype} {name}"), &values(&function(&b.expand_dims(1), &b)), &want.data);
        }
    }
}

#[test]
fn half_types_widen_exactly_and_round_to_even() {
    let all = || (0..=u16::MAX).filter(|bits| bits % 3 == 0);
    let halves: Vec<f16> = all().map(f16::from_bits).collect();
    let brains: Vec<bf16> = all().map(bf16::from_bits).filter(|x| x.is_normal() || !x.is_finite()).collect();
    for narrow in [gpu().array(&halves, [halves.len()]), gpu().array(&brains, [brains.len()])] {
        let (dtype, exact) = (narrow.dtype(), values(&narrow));
        assert_exact("widened", &values(&narrow.astype(DType::F32)), &exact);
        let near =
            exact.iter().flat_map(|&x| [0.4999, 0.5, 0.5001].map(|part| (x + part * last_place(x, dtype)) as f32));
        let near: Vec<f32> = near.chain(SPECIAL).collect();
        let want: Vec<f64> = near.iter().map(|&x| rounded(x.into(), dtype)).collect();
        for device in [gpu(), portable()] {
            assert_exact("rounded", &values(&device.array(&near, [near.len()]).astype(dtype)), &want);
        }
    }
}

#[test]
fn floats_saturate_as_integers() {
    let x = gpu().array(&SPECIAL, [SPECIAL.len()]);
    assert_eq!(x.astype(DType::I32).to_vec::<i32>().unwrap(), SPECIAL.map(|x| x as i32));
    assert_eq!(x.astype(DType::U32).to_vec::<u32>().unwrap(), SPECIAL.map(|x| x as u32));
    assert_eq!(x.astype(DType::U8).to_vec::<u8>().unwrap(), SPECIAL.map(|x| x as u8));
    assert_eq!(x.astype(DType::Bool).to_vec::<bool>().unwrap(), SPECIAL.map(|x| x != 0.0));
    assert_eq!(x.bitcast(DType::U32).to_vec::<u32>().unwrap(), SPECIAL.map(f32::to_bits));
}

#[test]
fn numbers_take_the_dtype_of_the_array() {
    let of = |dtype| gpu().ones([2], dtype);
    assert_eq!((of(DType::F16) * 0.5).dtype(), DType::F16);
    assert_eq!((of(DType::U8) + 1).dtype(), DType::U8);
    assert_eq!((of(DType::I32) * 0.5).dtype(), DType::F32);
    assert_eq!((of(DType::I32) / 2).dtype(), DType::F32);
    assert_eq!((of(DType::Bool) + 1).dtype(), DType::I32);
    assert_eq!((of(DType::F16) + of(DType::BF16)).dtype(), DType::F32);
    assert_eq!((of(DType::I32) + of(DType::BF16)).dtype(), DType::BF16);
}

#[test]
fn numbers_and_operands_work_on_the_left_of_an_operator() {
    let x = gpu().arange(3);
    assert_eq!(values(&(2 * &x).sum(..)), [6.0]);
    assert_eq!(values(&(0.5 * &x + 0.25).abs()), [0.25, 0.75, 1.25]);
    assert_eq!(values(&(lazuli::f16::ONE - &x)), [1.0, 0.0, -1.0]);
    assert_eq!(values(&(lazuli::bf16::ONE / (&x + 1).slice(0, ..2))), [1.0, 0.5]);
    assert_eq!(values(&(true ^ x.less(1))), [0.0, 1.0, 1.0]);
    assert_eq!(values(&(lazuli::Operand::from(x.size()) - &x)), [3.0, 2.0, 1.0]);
    assert_eq!((lazuli::Operand::from(0.1f64) * x.astype(DType::F16)).dtype(), DType::F16);
    assert_eq!(values(&(lazuli::Operand::from(u32::MAX) >> x.astype(DType::U32)))[2], f64::from(u32::MAX >> 2));
}
