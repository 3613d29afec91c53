//! The contract of `docs/arithmetic.md`: no driver may regroup, fold or round twice what a program wrote.

use crate::common::*;
use crate::scans::is_kernel;
use lazuli::{Array, DType, KeepDims, fori_loop, scan, scan_n};

const INF: f32 = f32::INFINITY;

fn floats(values: &[f32]) -> Array {
    gpu().array(values, [values.len()])
}

#[test]
fn compensated_summation_compensates() {
    let terms = Vec::from_iter(Rng(1).floats(4000).iter().map(|x| 0.1 + 0.01 * x));
    let (mut want, mut lost) = (1e6f32, 0f32);
    for term in &terms {
        let (corrected, before) = (term - lost, want);
        want += corrected;
        lost = (want - before) - corrected;
    }
    assert_ne!(want, terms.iter().fold(1e6, |sum, term| sum + term));
    for device in [gpu(), unfused()] {
        let start = (device.scalar(1e6f32), device.scalar(0f32));
        let ((sum, _), ()) = scan(start, device.array(&terms, [terms.len()]), |(sum, lost), term| {
            let corrected = term - lost;
            let next = &sum + &corrected;
            ((next.clone(), (next - sum) - corrected), ())
        });
        assert_eq!(sum.item::<f32>().unwrap(), want);
    }
}

#[test]
fn expressions_are_computed_as_they_are_written() {
    /// Writes a row of the table: the same expression on arrays and on the CPU's floats.
    macro_rules! rows {
        (|$a:ident, $b:ident, $c:ident| $($expression:expr;)*) => {
            [$((
                stringify!($expression),
                (|$a, $b, $c| { let _ = ($a, $b, $c); $expression }) as fn(&Array, &Array, &Array) -> Array,
                (|$a, $b, $c| { let _ = ($a, $b, $c); $expression }) as fn(f32, f32, f32) -> f32,
            )),*]
        };
    }
    #[allow(clippy::eq_op, clippy::erasing_op, reason = "these are what a driver would simplify")]
    let table = rows! { |a, b, c|
        b - ((a + b) - a);
        (a + b) + c;
        a + (b + c);
        (a - b) + b;
        a - a;
        a + -a;
        (a + b) - (a + b);
        a * b - a * b;
        (a * b) * c;
        (a + b) * c;
        (a * 1e30) * 1e-30;
        (a + 1e8) - 1e8;
        (a - 1e8) * 0.1;
        a * 0.0;
        (a / 49.0) * 49.0;
        a / a;
        a - a.floor();
        a.abs() - a;
    };
    let numbers = [1e8, 1.0, -1e8, 0.0, 3e38, -2.5, 1e-10, INF, -INF, f32::NAN];
    let x = floats(&numbers);
    let [a, b, c] = [[10, 1, 1], [1, 10, 1], [1, 1, 10]].map(|shape| x.reshape(shape).broadcast_to([10; 3]));
    for (name, on_arrays, on_floats) in table {
        let want = (0..1000).map(|i| f64::from(on_floats(numbers[i / 100], numbers[i / 10 % 10], numbers[i % 10])));
        let want = Vec::from_iter(want);
        // The bound only allows for subnormal results, which a GPU may flush.
        assert_within(name, &values(&on_arrays(&a, &b, &c)), &want, |_| f32::MIN_POSITIVE.into());
        let in_loop = scan_n(a.clone(), 1, |a| (on_arrays(&a, &b, &c), ())).0;
        assert_within(name, &values(&in_loop), &want, |_| f32::MIN_POSITIVE.into());
    }
}

#[test]
fn constants_and_masks_do_not_erase_nan_or_infinity() {
    for dtype in FLOATS {
        let x = floats(&[f32::NAN, INF, -INF, 2.0]).astype(dtype);
        let is_never = gpu().arange(4).less(0);
        let cases = [
            &x * x.zeros_like(),
            &x * is_never.astype(dtype),
            &x * &is_never,
            &x * is_never.select(x.zeros_like() + 1, x.zeros_like()),
            &x * gpu().eye(4, dtype).at(0, 0).flip(0).at(0, 0),
            &x - is_never.select(x.zeros_like(), &x),
            &x - x.maximum(&x),
            x.expand_dims(1).log_softmax(1).squeeze(1),
            (x.expand_dims(1) * floats(&[1.0, -1.0]).astype(dtype)).sum(1),
        ];
        for (number, y) in cases.iter().enumerate() {
            assert_exact(&format!("case {number} in {dtype}"), &values(y), &[f64::NAN, f64::NAN, f64::NAN, 0.0]);
        }
    }
    let (large, small) = (floats(&[1e8]), floats(&[-1.0]));
    assert_eq!(values(&(&large + &small).less(&large)), [0.0]);
    assert_eq!(values(&(floats(&[3e38, 3e38]) * 0.25).sum(..)), [f64::from(1.5e38f32)]);
}

#[test]
fn a_running_total_takes_its_terms_one_at_a_time() {
    let total = fori_loop(0..1000, floats(&[1e8]), |_, total| total + 1);
    assert!(is_kernel(&total));
    assert_eq!(values(&total), [1e8]);
}

#[test]
fn a_value_that_is_computed_twice_has_the_same_bits() {
    let mut rng = Rng(2);
    for shape in [[200, 7], [30, 300], [3, 20_000]] {
        let (x, y) = (rng.array(gpu(), &shape), rng.array(gpu(), &shape));
        let cases: [&dyn Fn() -> Array; 5] = [
            &|| &x * 1.1e6 + &y * 0.9e8,
            &|| &x * 1.3e8,
            &|| (&x * &y - &x) * 1e8 * 1.7,
            &|| (&x * 3.3 + &y).tanh() * 1e8 + (&x + 1.5).log() * 1e7,
            &|| (x.exp() + y.sigmoid()).pow(2.5) * 1e7,
        ];
        for (number, logits) in cases.into_iter().enumerate() {
            let first = logits();
            first.eval().unwrap();
            assert_exact(&format!("softmax {number}"), &values(&logits().softmax(1)), &values(&first.softmax(1)));
            assert_exact(&format!("argmax {number}"), &values(&logits().argmax(1)), &values(&first.argmax(1)));
        }
    }
}

#[test]
fn a_sum_that_a_loop_kernel_computes_twice_has_the_same_bits() {
    for width in [5, 36] {
        let (start, w) = (Rng(3).array(gpu(), &[2, width]), Rng(4).array(gpu(), &[width, width]) * 1e8);
        let (_, is_largest) = scan_n(start, 3, |h| {
            let logits = h.matmul(&w);
            ((&logits * 1e-8).sin(), logits.equal(logits.max(KeepDims(1))))
        });
        assert_eq!(values(&is_largest.sum(-1)), [1.0; 6], "{}", gpu().plan([&is_largest]).unwrap());
    }
}

#[test]
fn powers_that_f32_can_hold_are_exact() {
    let mut cases =
        vec![(4.0, 0.5, 2.0), (9.0, 0.5, 3.0), (16.0, 0.75, 8.0), (100.0, 1.5, 1e3), (0.25, -20.5, 2f32.powi(41))];
    cases.extend((-126..128).map(|n| (2.0, n as f32, 2f32.powi(n))));
    cases.extend((1..40).map(|n| (-8.0, n as f32, (-8f32).powi(n))));
    cases.extend((2..4000).map(|n| ((n * n) as f32, 0.5, n as f32)));
    cases.extend((2..256).map(|n| ((n * n) as f32, 1.5, (n * n * n) as f32)));
    let [bases, exponents] = [0, 1].map(|i| floats(&Vec::from_iter(cases.iter().map(|case| [case.0, case.1][i]))));
    assert_exact("pow", &values(&bases.pow(exponents)), &Vec::from_iter(cases.iter().map(|case| case.2.into())));
}

#[test]
fn sines_keep_their_relative_accuracy_beside_their_zeros() {
    // These pass 4096, where the angle starts to be reduced in another way.
    let x = Vec::from_iter((0..4000).map(|quarters| (f64::from(quarters) * std::f64::consts::FRAC_PI_2) as f32));
    let array = gpu().array(&x, [x.len()]);
    for (got, exact) in [(array.sin(), f64::sin as fn(f64) -> f64), (array.cos(), f64::cos)] {
        for (got, want) in values(&got).into_iter().zip(x.iter().map(|&x| exact(x.into()))) {
            assert!((got - want).abs() <= 3e-7 * want.abs(), "{got} is not {want}");
        }
    }
}

#[test]
fn pow_and_lgamma_keep_their_relative_accuracy() {
    let mut rng = Rng(5);
    let bases = Vec::from_iter(rng.floats(3000).iter().zip(0..).map(|(x, i)| (x * [30.0, 0.4, 1e-5][i % 3]).exp()));
    let exponents = Vec::from_iter(rng.floats(3000).iter().zip(&bases).map(|(x, a)| 80.0 * x / (a.ln().abs() + 1e-6)));
    let want = Vec::from_iter(bases.iter().zip(&exponents).map(|(&a, &b)| f64::from(a).powf(b.into())));
    assert_within("pow", &values(&floats(&bases).pow(floats(&exponents))), &want, |i| 5e-7 * want[i]);

    let mut x = vec![0.999_999_9, 1.000_000_1, 1.999_999_9, 2.000_000_2, 1e-30, -2e38, -1e7, -3.0, 0.0, 3e38, 1e30];
    x.extend(rng.floats(3000).iter().map(|x| 3.0 + 3.0 * x));
    let want = Vec::from_iter(x.iter().map(|&x| host::rounded(libm::lgamma(x.into()), DType::F32)));
    assert_within("lgamma", &values(&floats(&x).lgamma()), &want, |i| 1e-6 * want[i].abs());
}

#[test]
fn large_integer_powers_wrap() {
    let mut rng = Rng(6);
    let [a, b] = [(); 2].map(|()| Vec::from_iter((0..4000).map(|_| rng.bits() as u32 >> rng.below(32))));
    let want = Vec::from_iter(a.iter().zip(&b).map(|(a, &b)| a.wrapping_pow(b)));
    assert_eq!(gpu().array(&a, [4000]).pow(gpu().array(&b, [4000])).to_vec::<u32>().unwrap(), want);
}

#[test]
fn remainders_are_exact_however_far_apart_the_operands_are() {
    let mut rng = Rng(7);
    let mut draw = || f32::from_bits(rng.bits() as u32 % (0x7f80_0000 - 0x0d00_0000) + 0x0d00_0000);
    let [a, b] = [(); 2].map(|()| Vec::from_iter((0..4000).map(|_| draw())));
    let want = Vec::from_iter(a.iter().zip(&b).map(|(a, b)| f64::from(a % b)));
    assert_exact("%", &values(&(floats(&a) % floats(&b))), &want);
}

#[test]
fn every_operation_treats_a_subnormal_number_alike() {
    let x = floats(&[1e-39]);
    // Whether it counts as zero is the adapter's choice.
    let counts_as = if x.greater(0).item().unwrap() { f64::from(1e-39f32) } else { 0.0 };
    type Case = (&'static str, Array, fn(f64) -> f64);
    let cases: [Case; 9] = [
        ("x / x", &x / &x, |x| x / x),
        ("1e-9 / x", 1e-9 / &x, |x| 1e-9 / x),
        ("x / 2", &x / 2, |x| x / 2.0),
        ("1e-30 % x", (1e-30 % &x).isnan(), |x| (x == 0.0).into()),
        ("bool", x.astype(DType::Bool), |x| (x != 0.0).into()),
        ("log", x.log(), f64::ln),
        ("sqrt", x.sqrt(), f64::sqrt),
        ("rsqrt", x.rsqrt(), |x| x.sqrt().recip()),
        ("pow", x.pow(0.25), |x| x.powf(0.25)),
    ];
    for (name, got, twin) in cases {
        assert_relative(name, &values(&got), &[twin(counts_as)], 1e-5);
    }
}

#[test]
fn quotients_are_the_nearest_floats() {
    let mut rng = Rng(5);
    let mut pair = |number: usize| {
        let [a, b] = [(); 2].map(|()| f32::from_bits(rng.bits() as u32));
        let near = |x: f32| f32::from_bits(x.to_bits() & 0x81ff_ffff | 0x3e00_0000);
        match number % 5 {
            0 => (a, b),
            1 => (near(a), near(b)),
            // The quotient is next to the midpoint of two floats, or to a power of two.
            2 => {
                let midpoint = (f64::from(near(a)) + f64::from(near(a).next_up())) / 2.0;
                ((midpoint * f64::from(near(b))) as f32, near(b))
            }
            3 => (f32::from_bits(b.to_bits() ^ a.to_bits() & 0x8180_0003), b),
            _ => (0f32.copysign(a), b),
        }
    };
    let is_decided = |(a, b): &(f32, f32)| {
        let exact = (f64::from(*a) / f64::from(*b)).abs();
        !a.is_subnormal() && !b.is_subnormal() && (exact == 0.0 || exact >= f64::from(f32::MIN_POSITIVE))
    };
    let (a, b): (Vec<f32>, Vec<f32>) = (0..2_000_000).map(&mut pair).filter(is_decided).unzip();
    let quotients = (floats(&a) / floats(&b)).to_vec::<f32>().unwrap();
    for ((a, b), got) in a.iter().zip(b).zip(quotients) {
        assert_eq!(got.to_bits(), (a / b).to_bits(), "{a:e} / {b:e}");
    }
}
