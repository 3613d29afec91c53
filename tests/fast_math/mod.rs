//! Metal compiles with fast maths, which lets it regroup sums and assume that nothing is NaN or infinite. These tests
//! run the kernels that a Mac would get, compiled that way by clang, and compare their results with this adapter's.
//!
//! They are part of the library's own tests, since they read the steps of plans. `cargo xtask test-fast-math` runs
//! them.

mod machine;
#[path = "../engine/translate.rs"]
mod translate;

use crate::nn::loss;
use crate::plan::{Caps, Target, imagined};
use crate::{Array, Attention, DType, Device, grad, scan, stack};
use indexmap::IndexSet;
use machine::Machine;

const INF: f32 = f32::INFINITY;
const NUMBERS: [f32; 16] =
    [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-10, 45.0, -100.0, 1e8, -1e8, 3e38, INF, -INF, f32::NAN];

/// A name, how far the results may differ relative to their size, and an expression in f32.
type Case = (&'static str, f32, Array);

/// Every combination of `N` of the numbers.
fn grid<const N: usize>(gpu: &Device) -> [Array; N] {
    let count = NUMBERS.len().pow(N as u32);
    let digit = |axis: usize, at: usize| NUMBERS[at / NUMBERS.len().pow(axis as u32) % NUMBERS.len()];
    std::array::from_fn(|axis| gpu.from_vec((0..count).map(|at| digit(axis, at)).collect(), [count]))
}

fn floats(results: &[Array]) -> Array {
    stack(&Vec::from_iter(results.iter().map(|result| result.astype(DType::F32))), 0)
}

fn noise(gpu: &Device, shape: &[usize]) -> Array {
    gpu.from_vec((0..shape.iter().product()).map(|i: usize| (i as f32).powi(2).sin()).collect(), shape)
}

#[allow(clippy::eq_op, reason = "these are what a compiler would simplify")]
fn contract(gpu: &Device) -> Vec<Case> {
    let [a, b, c] = &grid(gpu);
    let regrouped = [b - ((a + b) - a), (a + b) + c, a + (b + c), (a - b) + b, (a * b) * c, (a + 1e8) - 1e8];
    let folded = [a - a, a + -a, a * a.zeros_like(), a / a, (a / 49.0) * 49.0, a.abs() - a, a - a.floor()];
    let tests = [a.equal(a), a.less(b), a.greater_equal(b), a.isnan(), a.maximum(b), a.minimum(b), a % b];
    let terms = noise(gpu, &[400]) * 0.01 + 0.1;
    let ((sum, _), ()) = scan((gpu.scalar(1e6f32), gpu.scalar(0f32)), terms, |(sum, lost), term| {
        let corrected = term - lost;
        let next = &sum + &corrected;
        ((next.clone(), (next - sum) - corrected), ())
    });
    vec![
        ("regrouped sums", 0.0, floats(&regrouped)),
        ("folded expressions", 0.0, floats(&folded)),
        ("comparisons", 0.0, floats(&tests)),
        ("casts", 0.0, floats(&[DType::F16, DType::BF16, DType::I32, DType::Bool].map(|dtype| a.astype(dtype)))),
        ("compensated summation", 0.0, sum),
    ]
}

fn maths(gpu: &Device) -> Vec<Case> {
    let ([x], [a, b]) = (&grid(gpu), &grid(gpu));
    vec![
        ("logarithms and roots", 1e-5, floats(&[x.log(), x.log1p(), x.exp(), x.expm1(), x.sqrt(), x.rsqrt()])),
        ("activations", 1e-5, floats(&[x.tanh(), x.sigmoid(), x.softplus(), x.erf(), x.sin(), x.cos()])),
        ("special functions", 1e-5, floats(&[x.erfinv(), x.lgamma(), x.log_ndtr(), x.atanh()])),
        ("functions of two numbers", 1e-5, floats(&[a.pow(b), a.logaddexp(b)])),
    ]
}

/// Rows with some entries masked, with all of them masked, far from zero, and with a NaN.
fn logits(gpu: &Device, width: usize) -> Array {
    let logit = |at: usize| match (at / width, at % width) {
        (0, column) if column % 3 == 1 => -INF,
        (1, _) => -INF,
        (2, _) => 1e6 + (at % 5) as f32,
        (3, 2) => f32::NAN,
        _ => (at as f32).sin(),
    };
    gpu.from_vec((0..5 * width).map(logit).collect(), [5, width])
}

fn masks(gpu: &Device) -> Vec<Case> {
    let [scores, labels] = &grid(gpu);
    let losses = [loss::binary_cross_entropy(scores, &labels.abs().minimum(1)), loss::huber(scores, labels, 1.0)];
    let loss = |logits: Array| loss::cross_entropy(&logits, &gpu.from_vec(vec![0i32, 0, 3, 1, 4], [5]));
    let attention = |queries: usize, settings: Attention| {
        let cache = noise(gpu, &[1, 1, 40, 16]);
        noise(gpu, &[1, 2, queries, 16]).attention(&cache, &cache, &settings)
    };
    // The second query sees no key.
    let mask = gpu.from_vec((0..120).map(|at| at / 40 != 1 && at % 4 != 0).collect(), [3, 40]);
    vec![
        ("softmax of short rows", 1e-5, logits(gpu, 6).softmax(1)),
        ("softmax of long rows", 1e-5, logits(gpu, 700).softmax(1)),
        ("log_softmax", 1e-5, logits(gpu, 700).log_softmax(1)),
        ("logsumexp", 1e-5, logits(gpu, 700).logsumexp(1)),
        ("cross-entropy", 1e-5, loss(logits(gpu, 6))),
        ("its gradient", 1e-5, grad(logits(gpu, 6), |logits| loss(logits).sum(..))),
        ("other losses", 1e-5, floats(&losses)),
        ("causal attention, few queries", 1e-3, attention(3, Attention::new().causal())),
        ("causal attention, many queries", 1e-3, attention(40, Attention::new().causal())),
        ("masked attention", 1e-3, attention(3, Attention::new().mask(&mask))),
    ]
}

/// The first difference in each case that has one.
fn differences(gpu: &Device, cases: &[Case], edit: impl Fn(String) -> String) -> Vec<String> {
    let [_, (_, apple), ..] = imagined::adapters();
    let target = Target::new(Caps { matrix_side: None, ..apple.caps });
    let plans = Vec::from_iter(cases.iter().map(|case| gpu.plan_with_inputs(&case.2, &target).unwrap()));
    let kernels = IndexSet::<_>::from_iter(plans.iter().flat_map(|(plan, ..)| plan.kernels.clone()));
    let machine = Machine::new(kernels.into_iter().collect(), edit);
    let differences = cases.iter().zip(plans).filter_map(|((name, tolerance, array), (plan, inputs, output))| {
        let bytes = &machine.run(&plan, &inputs)[output];
        let (got, want) = (bytemuck::pod_collect_to_vec::<u8, f32>(bytes), array.to_vec::<f32>().unwrap());
        let agree = |got: f32, want: f32| {
            // Either side may flush a subnormal number.
            let is_close = want.is_finite() && (got - want).abs() <= tolerance * want.abs() + f32::MIN_POSITIVE;
            got == want || got.is_nan() && want.is_nan() || is_close
        };
        let at = (0..want.len()).find(|&at| !agree(got[at], want[at]))?;
        Some(format!("{name}: element {at} is {:e}, not {:e}", got[at], want[at]))
    });
    differences.collect()
}

#[test]
#[ignore = "it needs a recent clang"]
fn the_contract_the_maths_and_the_masks_survive_it() {
    let gpu = Device::new().unwrap();
    let cases = [contract, maths, masks].map(|family| family(&gpu)).concat();
    assert_eq!(differences(&gpu, &cases, |wgsl| wgsl), [""; 0]);
}

#[test]
#[ignore = "it needs a recent clang"]
fn the_contract_would_not_survive_it_without_the_hidden_zero() {
    let gpu = Device::new().unwrap();
    let in_plain_sight = |wgsl: String| wgsl.replace("return params.w0.x;", "return 0u;");
    assert_eq!(differences(&gpu, &contract(&gpu)[..2], in_plain_sight).len(), 2);
}
