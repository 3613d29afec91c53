//! Every operation's first and second derivatives against finite differences, and what has none.

use crate::common::*;
use crate::scans::is_kernel;
use lazuli::nn::loss;
use lazuli::quant::Format;
use lazuli::*;

/// The shapes of a function's inputs, and the function.
type Case = (&'static str, &'static [&'static [usize]], fn(&[Array]) -> Array);

/// Writes a row of the table: the inputs with their shapes, and an expression of them.
macro_rules! cases {
    ($($($input:ident $shape:tt),+ => $body:expr;)*) => {
        &[$((stringify!($body), &[$(&$shape),+], |inputs| {
            let [$($input),+] = inputs else { unreachable!() };
            $body
        })),*]
    };
}

fn ints(values: &[i32], shape: &[usize]) -> Array {
    gpu().array(values, shape)
}

fn constant(shape: &[usize]) -> Array {
    Rng(9).array(gpu(), shape)
}

fn joined((last, rows): (Array, Array)) -> Array {
    concatenate(&[last.flatten(), rows.flatten()], 0)
}

fn recurrence(settings: Scan, h: &Array, xs: &Array, gain: &Array) -> Array {
    joined(settings.run(h.clone(), xs.clone(), |h, x| ((&h * gain + &x).sin(), h * x)))
}

fn mapped() -> Sparsity {
    Sparsity::new(constant(&[2, 7])).row_map(ints(&[6, 0, 3, 2, 5], &[5]))
}

fn packed(shape: &[usize]) -> Quantized {
    constant(shape).quantize(Format::Q4_0).unwrap()
}

fn many_choices() -> Array {
    gpu().arange(40).square() % 3
}

const ELEMENTWISE: &[Case] = cases! {
    x[9] => stack(&[-x, x.abs(), x.exp(), x.expm1(), x.sin(), x.cos(), x.tanh(), x.sigmoid(), x.erf()], 0);
    x[9] => stack(&[(x + 2).sqrt(), (x + 2).rsqrt(), (x + 2).log(), (x * 0.5).log1p(), (x * 0.7).erfinv()], 0);
    x[9] => stack(&[x.square(), x.relu(), x.silu(), x.clip(-0.25, 0.4), x.pow(3), x.pow(0), x.bitcast(DType::F32)], 0);
    x[8] => x * (x.floor() + x.ceil() + x.round() + x.sign() + x.floor_divide(0.3) + (x * 3).astype(DType::I32));
    x[4] => (x * 0.2 + gpu().array(&[0.6f32, 3.0, 20.0, -1.5], [4])).lgamma();
    x[9] => stack(&[x.tan(), (x * 0.7).asin(), (x * 0.7).acos(), x.atan(), x.atan2(x.flip(0) + 2), x.softplus()], 0);
    x[9] => stack(&[x.sinh(), x.cosh(), x.asinh(), (x + 3).acosh(), (x * 0.7).atanh(), x.log_sigmoid()], 0);
    x[9] => stack(&[x.erfc(), x.ndtr(), x.log_ndtr(), (x * 0.3 + 0.5).ndtri(), (x + 3).digamma()], 0);
    a[2, 3], b[3] => stack(&[a + b, a - b, a * b, a / (b + 2), (a + 2).pow(b), (3.3 * a) % (b + 2)], 0);
    a[2, 1], b[3] => stack(&[a.maximum(b), a.minimum(b), a.logaddexp(b), a.less(0).select(a, b)], 0);
    x[5] => x.logaddexp(x) + x.maximum(x);
};

const MOVEMENT: &[Case] = cases! {
    x[2, 3, 4] => x.transpose([2, 0, 1]).flip(1).reshape([4, 6]).t();
    x[3, 8] => x.slice_step(1, 1.., 3).slice_step(0, ..3, -2);
    x[4, 5] => x.at(1, 3).expand_dims(1).broadcast_to([2, 4, 3]) + x.slice(1, 1..4).at(0, -1);
    x[3, 2, 4] => x.roll(-1, 2).diagonal(1, 0, 2);
    x[2, 5], q[2] => x.quantile(q * 0.1 + 0.375, 1) + x.median(..);
    x[2, 3] => x.repeat(2, 1).pad(0, 1, 2, x.at(0, 0).at(0, 1));
    a[2, 3], b[2, 1] => concatenate(&[a, b, a, &a.slice(1, ..0)], 1);
    x[3, 7] => concatenate(&[x, &x.sin(), x, x, &x.t().reshape([3, 7]), x], 1);
    x[4, 3] => x.take(&ints(&[3, 0, 3, -1], &[2, 2]), 0);
    x[2, 4, 3] => x.take(&ints(&[1, 1, 0], &[3]), 1) + x.take(&ints(&[2], &[]), 2).slice(1, 1..).expand_dims(1);
    x[3, 4] => x.take_along_axis(&ints(&[1, 1, 0, 3, 2, 2], &[3, 2]), 1) + x.take_along_axis(&ints(&[0, 3, 1], &[3, 1]), 1);
    x[2, 3, 2] => x.take_along_axis(&ints(&[2, 2, 0, 1], &[2, 2, 1]), 1);
    x[1, 4] => x.take_along_axis(&ints(&[1, 1, 0], &[3, 1]), 1);
    x[3, 5], y[1, 2] => changed(x, |x| x.update(1, ints(&[2], &[]), y));
    x[3, 5], y[3, 2] => changed(x, |x| x.update_at(1, &ints(&[4, 1], &[2]), y));
    x[2, 4], y[2, 3] => changed(x, |x| x.put_along_axis(&ints(&[1, 3, 1, 0, 0, 0], &[2, 3]), y, 1));
    x[3, 2], y[4, 2] => changed(x, |x| x.scatter_add(&ints(&[2, 0, 2, 2], &[4]), y, 0));
    x[3, 5] => concatenate(&[x.sort(0), x.top_k(2, 1).0], 1);
};

const REDUCTIONS: &[Case] = cases! {
    x[2, 3, 4] => stack(&[x.sum([0, 2]), x.mean([0, 2]), x.var([0, 2], 1), x.logsumexp([0, 2])], 0);
    x[2, 3, 4] => x.max(1) * x.min(KeepDims(1)).squeeze(1) + x.slice(1, ..0).sum(1);
    x[2, 5] => (x + 0.5).prod(1);
    x[3, 4] => x.cumsum(0) + x.cumsum(1);
    x[3, 5] => x.cumprod(1) + x.cummax(0) + x.cummin(1) + x.logcumsumexp(1);
    x[2, 5] => nn::top_k_router(x, 2, true).0 + nn::top_k_router(x, 2, false).0;
    x[3, 4] => x.softmax(0) + x.log_softmax(1);
    x[2, 6], w[6], b[6] => x.rms_norm(Some(w), 1e-5) + x.layer_norm(Some(w), Some(b), 1e-5);
    x[2, 3, 6] => x.rope(&Rope::new(gpu(), 4, 100.0, 1.0), 2) + x.rope(&Rope::new(gpu(), 6, 9.0, 1.0).pairs(), 0);
    x[3, 4], t[3, 4] => loss::cross_entropy(x, &ints(&[3, 0, 1], &[3])) + loss::cross_entropy(x, t) + loss::kl_divergence(x, t);
    x[6], t[6] => loss::squared_error(x, t) + loss::absolute_error(x, t) + loss::huber(x, t, 0.6) + loss::binary_cross_entropy(x, t);
};

const PRODUCTS: &[Case] = cases! {
    a[2, 1, 3, 4], b[2, 4, 2] => a.matmul(b);
    a[3], b[3, 3] => a.matmul(b) + b.matmul(a);
    x[2, 128], w[3, 128] => x.matmul(w.t());
    x[2, 3, 3] => (x.matmul(x.t()) + gpu().eye(3, DType::F32)).cholesky();
    a[3, 3], b[3, 2] => (a + 3 * gpu().eye(3, DType::F32).flip(0)).solve(b);
    x[2, 32], y[2, 3] => concatenate(&[x.matmul(packed(&[3, 32]).t()), y.matmul(packed(&[3, 32]))], 1);
    x[2, 8], w[5, 8] => x.sparse_matmul(w, &mapped());
    h[2, 7], w[5, 8] => h.sparse_matmul_down(w, &mapped());
    x[2, 32] => x.sparse_matmul(packed(&[5, 32]), &mapped()).sin().sparse_matmul_down(packed(&[5, 32]), &mapped());
    x[2, 2, 8], w[3, 8, 2] => x.gather_matmul(w, Some(&ints(&[1, 0, 1], &[3])), Some(&ints(&[2, 2, 0], &[3])));
    x[40, 1, 4], w[3, 4, 2] => x.gather_matmul(w, None, Some(&many_choices()));
    x[2, 1, 1, 32] => x.gather_matmul(packed(&[3, 2, 32]).t(), None, Some(&ints(&[2, 0, 1, 1], &[2, 2])));
    q[1, 4, 2, 4], k[1, 2, 3, 4], v[1, 2, 3, 5] => q.attention(&k.pad(2, 0, 2, f32::NAN), &v.pad(2, 0, 2, f32::NAN), &Attention::new().causal().length(3));
    q[2, 1, 2, 4], k[2, 1, 3, 4], mask[2, 3] => q.attention(k, k, &Attention::new().scale(0.7).mask(mask));
};

const CONVOLUTIONS: &[Case] = cases! {
    x[1, 4, 3, 5], w[4, 3, 2, 5] => x.conv2d(w, &Conv::new().stride([2, 1]).padding(1));
    x[2, 3, 2], w[4, 4, 1] => x.conv_transpose1d(w, &Conv::new().stride(2).padding(1).groups(2));
    x[1, 4, 5, 2] => x.max_pool2d(&Pool::new(3).stride(2).padding(1)) * x.avg_pool2d(&Pool::new([2, 3]).stride([2, 1]));
};

const LOOPS: &[Case] = cases! {
    h[3], xs[5, 3], gain[] => recurrence(Scan::new(), h, xs, gain);
    h[3], xs[7, 3], gain[3] => recurrence(Scan::new().reverse().thin(3), h, xs, gain);
    h[3], gain[3] => recurrence(Scan::new(), h, &constant(&[0, 3]), gain) + recurrence(Scan::new(), h, &constant(&[1, 3]), gain).slice(0, ..3);
    a[2], b[2] => scan_n((a.clone(), b.clone(), gpu().scalar(1)), 3, |(a, b, n)| ((b * &n * 0.5, a.sin(), n + 1), a)).1;
    x[2] => scan_n((constant(&[2]), constant(&[2])), 4, |(a, b)| (((&a * x).cos(), a * b), ())).0.1;
    x[3], w[3, 3] => fori_loop(0..3, x.clone(), |i, x| (x.matmul(w) + w.take(&i, 0)).tanh());
    xs[4, 2, 3], w[3, 3] => joined(scan(xs.at(0, 0), xs.clone(), |h, x| ((h.matmul(w) + x.matmul(w.t())).tanh(), h.matmul(w).exp())));
    table[2, 3, 2] => joined(scan(table.at(0, 0).at(0, 0), table.clone(), |c, rows| scan(c, rows, |c, row| (c.sin() * &row, c + row))));
    x[3] => scan_n(x.clone(), 3, |x| (&x - 0.3 * grad(x.clone(), |x| x.cos().sum(..).square()), x)).1;
    x[3] => custom_vjp(x.clone(), |x| (x.sin(), x.cos()), |_, (s, c), (gs, gc)| gs * c - gc * s).0;
    x[3] => compile(|(a, b): (Array, Array)| (a.sin() * &b, b)).call((x.clone(), x.exp())).0;
    x[3], y[3] => custom_vjp((x.clone(), y.clone()), |(x, y)| x.exp() * y, |(x, _), result, g| (&g * result, g * x.exp()));
};

/// Values in -1..1 that are all well apart, and away from 0, so that a small step crosses no kink.
fn apart(shapes: &[&[usize]], rng: &mut Rng) -> Vec<Vec<f32>> {
    let sizes = Vec::from_iter(shapes.iter().map(|shape| shape.iter().product::<usize>()));
    let total = sizes.iter().sum::<usize>().next_multiple_of(2);
    let mut all = rng.permutation(total).into_iter().map(|place| (2 * place + 1) as f32 / total as f32 - 1.0);
    sizes.into_iter().map(|size| all.by_ref().take(size).collect()).collect()
}

/// Checks a `vjp` of `function` against central differences, for up to 12 elements of each input.
fn check(name: &str, shapes: &[&[usize]], function: &dyn Fn(&[Array]) -> Array) {
    const STEP: f32 = 1.0 / 256.0;
    let mut rng = Rng(5);
    let point = apart(shapes, &mut rng);
    let upload = |point: &[Vec<f32>]| Vec::from_iter(point.iter().zip(shapes).map(|(x, shape)| gpu().array(x, shape)));
    let (y, pullback) = vjp(upload(&point), |inputs| function(&inputs));
    let weights = rng.floats(y.size());
    let gradients = pullback.call(gpu().array(&weights, y.shape()));
    drop((y, pullback));
    gpu().eval(&gradients).unwrap();

    for (input, gradient) in gradients.iter().enumerate() {
        assert_eq!(gradient.shape(), shapes[input], "{name}");
        let at = |element: usize, shift: f32| {
            let mut moved = point.clone();
            moved[input][element] += shift;
            values(&function(&upload(&moved)))
                .iter()
                .zip(&weights)
                .map(|(y, &weight)| y * f64::from(weight))
                .sum::<f64>()
        };
        let (all, chosen) = (values(gradient), Vec::from_iter(rng.permutation(gradient.size()).into_iter().take(12)));
        let want = Vec::from_iter(chosen.iter().map(|&i| (at(i, STEP) - at(i, -STEP)) / f64::from(2.0 * STEP)));
        let scale = all.iter().fold(0.1, |scale: f64, slope| scale.max(slope.abs()));
        let got = Vec::from_iter(chosen.iter().map(|&i| all[i]));
        assert_within(&format!("input {input} of {name}"), &got, &want, |_| 3e-3 * scale);
    }
}

fn check_both(cases: &[Case]) {
    for &(name, shapes, function) in cases {
        check(name, shapes, &function);
        check(&format!("the gradient of {name}"), shapes, &|inputs| {
            let gradients = grad(inputs.to_vec(), |inputs| function(&inputs).square().mean(..));
            concatenate(&Vec::from_iter(gradients.iter().map(Array::flatten)), 0)
        });
    }
}

#[test]
fn convolutions() {
    check_both(CONVOLUTIONS);
}

#[test]
fn elementwise_operations() {
    check_both(ELEMENTWISE);
}

#[test]
fn views_joins_and_indexing() {
    check_both(MOVEMENT);
}

#[test]
fn reductions_norms_and_losses() {
    check_both(REDUCTIONS);
}

#[test]
fn products_and_attention() {
    check_both(PRODUCTS);
}

#[test]
fn loops_calls_and_custom_rules() {
    check_both(LOOPS);
}

#[test]
fn zeros_ties_and_long_sums() {
    let slope = |x: &[f32], f: fn(Array) -> Array| values(&grad(gpu().array(x, [x.len()]), f));
    assert_eq!(slope(&[2.0, 0.0, 3.0], |x| x.prod(..)), [0.0, 6.0, 0.0]);
    assert_eq!(slope(&[0.0, 5.0], |x| grad(x, |x| x.prod(..)).at(0, 0)), [0.0, 1.0]);
    assert_eq!(slope(&[1.0, 7.0, 7.0], |x| x.max(..)), [0.0, 0.5, 0.5]);
    assert_eq!(slope(&[0.0], |x| x.relu() + x.abs() + x.pow(2) + x.pow(0)), [0.0]);
    assert_eq!(slope(&[f32::NEG_INFINITY, 0.0], |x| x.logsumexp(..)), [0.0, 1.0]);
    assert_eq!(slope(&[3.0], |x| &x * stop_gradient((x.clone(), ())).0), [3.0]);
    assert_eq!(slope(&[0.0; 2500], |x| x.cumsum(0).sum(..)), Vec::from_iter((1..=2500).rev().map(f64::from)));
}

#[test]
fn a_loop_carries_back_all_that_the_result_depends_on_and_no_more() {
    let zero = gpu().scalar(0f32);
    let surrogate = |c: Array, w: &Array| custom_vjp((c, w.clone()), |(c, _)| c, |_, _, g| (g.clone(), g));
    assert_eq!(values(&grad(zero.clone(), |w| fori_loop(0..3, zero.clone(), |_, c| surrogate(c, &w)))), [3.0]);
    let watched = |x: &Array| x.sqrt() + while_loop(x.clone(), |x| x.less(1), |x| x + 1);
    let doubled = |x: Array| fori_loop(0..2, (x, zero.clone()), |_, (x, _)| (&x * 2, watched(&x))).0;
    assert_eq!(values(&grad(zero.clone(), doubled)), [4.0]);
}

#[test]
fn a_cotangent_too_small_for_f16_survives_a_product() {
    let (x, w) = (gpu().ones([4096, 8], DType::F16), gpu().ones([8, 2], DType::F16));
    let gradient = grad(w, |w| x.matmul(w).astype(DType::F32).sum(..) * 0.5f32.powi(26));
    assert_eq!(values(&gradient), [0.5f64.powi(14); 16]);
}

#[test]
fn what_has_no_gradient_says_so() {
    let x = constant(&[2, 32]);
    type Function = fn(Array) -> Array;
    let table: [(Function, &str); 7] = [
        (|x| custom_vjp(x.clone(), |y| (y * x).sum(..), |y, _, _| y), "`custom_vjp` captures has no gradient"),
        (|x| x.quantize(Format::Q4_0).unwrap().dequantize().sum(..), "a quantized array has no gradient"),
        (|x| constant(&[32]).matmul(x.quantize(Format::Q8_0).unwrap().t()).sum(..), "a quantized array has no"),
        (|x| x.quantize(Format::Q4_0).unwrap().scales().sum(..), "`quantize` has no gradient"),
        (|x| (x.bitcast(DType::U32) + 1).bitcast(DType::F32).sum(..), "`bitcast` has no gradient"),
        (|x| while_loop(x.sum(..).abs(), |x| x.less(9), |x| x * 2), "`while_loop` has no gradient"),
        (|x| x, "the function gave f32[2, 32], not one float"),
    ];
    for (function, cause) in table {
        let message = panic_message(|| grad(x.clone(), function));
        assert!(message.contains(cause), "{message}");
    }
    let message = panic_message(|| grad((x.clone(), gpu().arange(2)), |(x, _)| x.sum(..)));
    assert_eq!(message, "grad: `x.1` is i32[2], and only floats have gradients");
    let message = panic_message(|| vjp(x.clone(), |x| (x.t(), x)).1.call((x.clone(), x.clone())));
    assert_eq!(message, "vjp: the cotangent.0 is f32[2, 32], not of the shape [32, 2]");

    // Each is fine where no gradient has to go through it.
    let through = |x: Array| custom_vjp(x, |x| x.quantize(Format::Q8_0).unwrap().dequantize(), |_, _, g| g);
    let count = |x: &Array| while_loop((x.max(..), gpu().scalar(0)), |(x, _)| x.less(9), |(x, n)| (x * 2, n + 1)).1;
    assert_eq!(values(&grad(x, |x| through(x.clone()).sum(..) * count(&x))), [4.0; 64]);
}

#[test]
fn the_gradient_of_a_scan_is_linear_in_its_steps() {
    for (thin, mixes) in [(1, false), (1, true), (4, true)] {
        let [short, long] = [100, 400].map(|steps| {
            let gpu = fresh();
            let inputs = (gpu.ones([REPLAYED], DType::F32), Rng(1).array(&gpu, &[steps, REPLAYED]));
            let gradients = grad(inputs, |(start, xs)| {
                let step = |c: Array, x: Array| ((x + if mixes { c.flip(0) } else { c.clone() }).tanh(), c);
                Scan::new().thin(thin).run(start, xs, step).1.sum(..)
            });
            let paths = gpu.plan([&gradients.1]).unwrap().loops().to_vec();
            assert_eq!(paths.iter().all(|path| matches!(path, LoopPath::Kernel { .. })), !mixes, "{paths:?}");
            gpu.eval([&gradients.0, &gradients.1]).unwrap();
            assert_eq!(gpu.counters().copied_bytes, 0);
            // The inputs, the carries and the gradient.
            assert!(gpu.memory().peak_bytes < (4 * REPLAYED * steps) as u64 * 7 / 2, "{:?}", gpu.memory());
            gpu.counters().dispatches
        });
        assert!(long <= 4 * short, "{short} and {long} dispatches");
    }
}

#[test]
fn the_way_back_through_a_recurrent_layer_has_one_product_for_each_step() {
    let inputs = (constant(&[256, 256]), constant(&[50, 8, 256]));
    let (w, xs) = grad(inputs, |(w, xs)| {
        let step = |h: Array, x: Array| {
            let h = (h.matmul(&w) + x).tanh();
            (h.clone(), h)
        };
        scan(gpu().zeros([8, 256], DType::F32), xs, step).1.square().sum(..)
    });
    let plan = gpu().plan([&w, &xs]).unwrap();
    assert!(plan.dispatches() < 3 * 50 + 10, "{plan}");

    // Stacks that a kernel could not bind are not made.
    let (h, w) = (Rng(1).array(windowed(), &[4, 16]), Rng(2).array(windowed(), &[16, 16]));
    let gradient = grad(w, |w| fori_loop(0..600, h.clone(), |_, h| h.matmul(w.t()).tanh()).sum(..));
    windowed().plan([&gradient]).unwrap();
}

#[test]
fn a_gradient_inside_a_lane_leaves_the_loop_one_kernel() {
    let energy = |x: Array| (x.at(1, 0) * x.slice(1, 1..).square().sum(1)).sin().sum(..);
    let descend =
        |gpu: &Device| fori_loop(0..9, Rng(1).array(gpu, &[500, 4]), |_, x| &x - 0.1 * grad(x.clone(), energy));
    assert!(is_kernel(&descend(gpu())));
    assert_relative("descent", &values(&descend(gpu())), &values(&descend(unfused())), 1e-5);
}
