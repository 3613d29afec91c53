//! Convolution against plain loops, on every path, and what it dispatches and stores.

use crate::common::*;
use lazuli::nn::{self, Module};
use lazuli::random::Key;
use lazuli::{Array, Conv, DType, Device, Options, Pool, Vmap, grad, jvp, scan, stack, vjp, vmap};

#[derive(Clone, Copy, Debug)]
struct Case {
    /// `[batch, height, width, channels]`.
    input: [usize; 4],
    /// `[outputs, taps down, taps across, channels / groups]`.
    weights: [usize; 4],
    stride: [usize; 2],
    padding: [usize; 2],
    dilation: [usize; 2],
}

impl Case {
    fn new(input: [usize; 4], weights: [usize; 4], stride: usize, padding: usize) -> Self {
        Self { input, weights, stride: [stride; 2], padding: [padding; 2], dilation: [1; 2] }
    }

    fn groups(self) -> usize {
        self.input[3] / self.weights[3]
    }

    fn run(self, x: &Array, w: &Array) -> Array {
        x.conv2d(
            w,
            &Conv::new().stride(self.stride).padding(self.padding).dilation(self.dilation).groups(self.groups()),
        )
    }

    /// Random inputs, weights and a cotangent, on the GPU.
    fn arrays(self, gpu: &Device, dtype: DType) -> [Array; 3] {
        let mut rng = Rng(4);
        let [x, w] = [self.input, self.weights].map(|shape| rng.array(gpu, &shape).astype(dtype));
        let cotangent = rng.array(gpu, self.run(&x, &w).shape()).astype(dtype);
        gpu.eval([&x, &w, &cotangent]).unwrap();
        [x, w, cotangent]
    }

    /// The result, and the gradients of the input and of the weights.
    fn results(self, [x, w, cotangent]: &[Array; 3]) -> [Array; 3] {
        let (y, pullback) = vjp([x.clone(), w.clone()], |[x, w]| self.run(&x, &w));
        let [by_input, by_weights] = pullback.call(cotangent.clone());
        [y, by_input, by_weights]
    }

    /// [`Self::results`] on the CPU.
    fn expected(self, arrays: &[Array; 3]) -> [Vec<f64>; 3] {
        let ([x, w, g], shape) = (arrays.each_ref().map(values), arrays[2].shape());
        let ([_, height, width, channels], [outputs, down, across, inputs]) = (self.input, self.weights);
        let [mut y, mut by_input, mut by_weights] = [&g, &x, &w].map(|like| vec![0.0; like.len()]);
        for (at, tap) in (0..y.len()).flat_map(|at| (0..down * across).map(move |tap| (at, tap))) {
            let (window, output) = (at / outputs, at % outputs);
            let place = |axis: usize, window: usize, tap: usize| {
                (window * self.stride[axis] + tap * self.dilation[axis]).wrapping_sub(self.padding[axis])
            };
            let row = place(0, window / shape[2] % shape[1], tap / across);
            let column = place(1, window % shape[2], tap % across);
            if row >= height || column >= width {
                continue;
            }
            let pixel = (window / (shape[1] * shape[2]) * height + row) * width + column;
            let first = pixel * channels + output / (outputs / self.groups()) * inputs;
            for (i, j) in (first..first + inputs).zip((output * down * across + tap) * inputs..) {
                y[at] += x[i] * w[j];
                by_input[i] += g[at] * w[j];
                by_weights[j] += g[at] * x[i];
            }
        }
        [y, by_input, by_weights]
    }

    fn check(self, gpu: &Device, dtype: DType) {
        let arrays = self.arrays(gpu, dtype);
        let tolerance = match dtype {
            DType::F32 => 1e-5,
            DType::F16 => 1e-3,
            _ => 8e-3,
        };
        for (number, (got, want)) in self.results(&arrays).iter().zip(self.expected(&arrays)).enumerate() {
            assert_eq!(got.dtype(), dtype);
            assert_relative(&format!("result {number} of {self:?} in {dtype}"), &values(got), &want, tolerance);
        }
    }
}

#[test]
fn random_small_convolutions_are_right() {
    let mut rng = Rng(1);
    for _ in 0..std::env::var("PROPTEST_CASES").map_or(10, |count| count.parse().unwrap()) {
        let mut pair = |low: usize, high: usize| [(); 2].map(|()| low + rng.below(high - low + 1));
        let (taps, stride, padding, dilation, extra) = (pair(1, 4), pair(1, 3), pair(0, 4), pair(1, 2), pair(1, 6));
        let ([inputs, outputs], [batch, groups]) = (pair(1, 9), pair(1, 3));
        let [height, width] = [0, 1].map(|i| ((taps[i] - 1) * dilation[i]).saturating_sub(2 * padding[i]) + extra[i]);
        let (input, weights) = ([batch, height, width, groups * inputs], [groups * outputs, taps[0], taps[1], inputs]);
        Case { input, weights, stride, padding, dilation }.check(gpu(), rng.pick(&FLOATS));
    }
}

#[test]
fn the_tiled_product_reads_patches_in_every_way() {
    // Whole chunks, with the gradient of the weights in parts.
    Case::new([4, 16, 16, 16], [32, 3, 3, 16], 1, 1).check(gpu(), DType::F32);
    // Groups, a product for each phase, and chunks along the batch.
    Case::new([8, 21, 21, 32], [48, 3, 3, 16], 2, 1).check(gpu(), DType::BF16);
    // Channels that are padded in a half type, and all phases in one product.
    Case::new([5, 46, 46, 3], [40, 4, 4, 3], 2, 1).check(portable(), DType::F16);
    // Groups, with the gradient of the weights in parts that leave a rest.
    Case::new([5, 29, 29, 16], [32, 3, 3, 8], 1, 1).check(gpu(), DType::BF16);
    // No whole chunks anywhere.
    Case { dilation: [2, 1], ..Case::new([3, 25, 23, 9], [21, 3, 5, 9], 1, 0) }.check(gpu(), DType::F32);
}

#[test]
fn patches_are_read_through_windows_of_a_large_buffer() {
    let small_bindings = with(Options { max_binding_bytes: Some(1 << 16), ..Options::default() });
    Case::new([4, 20, 16, 16], [32, 3, 3, 16], 1, 1).check(&small_bindings, DType::F32);
}

#[test]
fn depthwise_convolutions_are_right_unrolled_and_as_reductions() {
    Case::new([2, 9, 20, 24], [24, 3, 3, 1], 1, 1).check(gpu(), DType::F16);
    Case::new([1, 1, 150, 2], [2, 1, 120, 1], 1, 0).check(gpu(), DType::BF16);
    Case::new([2, 12, 9, 6], [12, 9, 9, 1], 1, 4).check(gpu(), DType::F32);
}

/// The dispatches of `array`, and the most memory that computing it takes beyond its result, in units of `unit` bytes.
fn cost(array: &Array, unit: u64) -> (u64, f64) {
    let gpu = array.device();
    let (dispatches, before) = (gpu.plan([array]).unwrap().dispatches(), gpu.memory().live_bytes);
    gpu.reset_peak();
    array.eval().unwrap();
    (dispatches, (gpu.memory().peak_bytes - before - array.bytes()) as f64 / unit as f64)
}

#[test]
fn no_patches_are_stored() {
    let gpu = fresh();
    for (case, most) in [
        (Case::new([8, 32, 32, 16], [16, 3, 3, 16], 1, 1), [(3, 1.3), (4, 1.3), (4, 1.9)]),
        (Case::new([8, 32, 32, 16], [16, 3, 3, 16], 1, 0), [(1, 0.1), (4, 1.3), (2, 0.7)]),
        (Case::new([8, 32, 32, 32], [32, 3, 3, 1], 1, 1), [(4, 1.3), (4, 1.3), (5, 1.5)]),
    ] {
        let arrays = case.arrays(&gpu, DType::F32);
        for (number, most) in most.into_iter().enumerate() {
            let cost = cost(&case.results(&arrays)[number], arrays[0].bytes());
            assert!(cost.0 <= most.0 && cost.1 <= most.1, "result {number} of {case:?} costs {cost:?}");
        }
    }
}

#[test]
fn pooling_stores_no_windows() {
    let gpu = unrestricted(Options::default());
    let x = Rng(1).array(&gpu, &[8, 64, 64, 32]);
    x.eval().unwrap();
    type Pooling = fn(&Array) -> Array;
    let pools: [(Pooling, _); 4] = [
        (|x| x.max_pool2d(&Pool::new(2)), [(1, 0.1), (2, 0.6)]),
        (|x| x.avg_pool2d(&Pool::new(2)), [(1, 0.1), (2, 0.6)]),
        (|x| x.max_pool2d(&Pool::new(3).stride(2).padding(1)), [(3, 1.2), (8, 1.2)]),
        (|x| x.avg_pool2d(&Pool::new(3).stride(1).padding(1)), [(3, 1.2), (6, 2.3)]),
    ];
    for (number, (pool, most)) in pools.into_iter().enumerate() {
        let forward = cost(&pool(&x), x.bytes());
        let costs = [forward, cost(&grad(x.clone(), |x| pool(&x).square().sum(..)), x.bytes())];
        assert!((0..2).all(|i| costs[i].0 <= most[i].0 && costs[i].1 <= most[i].1), "pool {number} costs {costs:?}");
    }
}

#[test]
fn a_layer_and_its_activation_are_one_kernel_with_wide_loads() {
    let [x, w, _] = Case::new([8, 32, 32, 16], [32, 3, 3, 16], 1, 0).arrays(gpu(), DType::F16);
    let bias = gpu().from_vec(vec![lazuli::f16::ONE; 32], [32]);
    let y = (x.conv2d(&w, &Conv::new()) + &bias).relu();
    let plan = gpu().plan([&y]).unwrap();
    assert_eq!(plan.dispatches(), 1);
    let shader = plan.shaders().next().unwrap();
    // With matrix units, the bias and the result are wide too.
    let wide = if shader.contains("coopLoad") { 4 } else { 2 };
    assert_eq!(shader.lines().filter(|line| line.contains("var<storage") && line.contains("vec4")).count(), wide);
}

#[test]
fn a_zero_cotangent_contributes_zero() {
    for case in [Case::new([2, 6, 6, 8], [8, 3, 3, 8], 1, 1), Case::new([2, 6, 6, 8], [8, 3, 3, 1], 1, 1)] {
        let [x, w, _] = case.arrays(gpu(), DType::F32);
        let spoilt = stack(&[x.at(0, 0), x.at(0, 1) * f32::NAN], 0);
        let by_weights = |x: &Array| values(&grad(w.clone(), |w| case.run(x, &w).at(0, 0).sum(..)));
        assert_relative("weights", &by_weights(&spoilt), &by_weights(&x), 1e-6);
    }
}

#[test]
fn transforms_compose() {
    let case = Case::new([1, 5, 4, 6], [6, 3, 2, 3], 2, 1);
    let (xs, ws) = (Rng(1).array(gpu(), &[3, 1, 5, 4, 6]), Rng(2).array(gpu(), &[3, 6, 3, 2, 3]));
    let (x, w) = (xs.at(0, 0), ws.at(0, 0));
    let loss = |x: &Array, w: &Array| case.run(x, w).max_pool2d(&Pool::new(2).stride(1)).square().sum(..);
    let gradient = |x: &Array, w: &Array| grad(w.clone(), |w| loss(x, &w));
    let each = |function: &dyn Fn(isize) -> Array| values(&stack(&[0, 1, 2].map(function), 0));

    let per_example = each(&|lane| gradient(&xs.at(0, lane), &w));
    assert_relative("vmap of grad", &values(&vmap(xs.clone(), |x| gradient(&x, &w))), &per_example, 1e-5);
    let in_loop = scan(gpu().scalar(0), xs.clone(), |carry, x| (carry, gradient(&x, &w))).1;
    assert_relative("scan of grad", &values(&in_loop), &per_example, 1e-5);

    let ensemble =
        grad(ws.clone(), |ws| Vmap::new().in_axes((None, 0)).run((x.clone(), ws), |(x, w)| loss(&x, &w)).sum(..));
    assert_relative("grad of vmap", &values(&ensemble), &each(&|lane| gradient(&x, &ws.at(0, lane))), 1e-5);

    let direction = xs.at(0, 1);
    let forward_over_reverse = jvp(x.clone(), direction.clone(), |x| grad(x, |x| loss(&x, &w))).1;
    let reverse_over_forward = grad(x.clone(), |x| jvp(x, direction.clone(), |x| loss(&x, &w)).1);
    assert_relative("Hessian", &values(&reverse_over_forward), &values(&forward_over_reverse), 1e-5);
}

#[test]
fn empty_arrays_and_integers_work() {
    let ones = |shape: [usize; 3]| gpu().ones(shape, DType::F32);
    assert_eq!(ones([0, 5, 2]).conv1d(&ones([3, 2, 2]), &Conv::new()).shape(), [0, 4, 3]);
    assert_eq!(values(&ones([1, 3, 0]).conv1d(&ones([1, 2, 0]), &Conv::new())), [0.0; 2]);
    assert_eq!(values(&ones([1, 0, 1]).conv1d(&ones([1, 2, 1]), &Conv::new().padding(1))), [0.0]);
    assert_eq!(ones([0, 4, 2]).max_pool1d(&Pool::new(2).padding(1)).shape(), [0, 3, 2]);
    assert_eq!(ones([1, 4, 0]).avg_pool1d(&Pool::new(2)).shape(), [1, 2, 0]);
    assert_eq!(ones([1, 0, 2]).pad_reflect(1, 0, 0).shape(), [1, 0, 2]);
    let (numbers, pool) = (gpu().array(&[-3, -7, 0, -5], [1, 4, 1]), Pool::new(2).padding(1));
    assert_eq!(numbers.max_pool1d(&pool).to_vec::<i32>().unwrap(), [-3, 0, -5]);
    assert_eq!(numbers.equal(0).max_pool1d(&pool).to_vec::<bool>().unwrap(), [false, true, false]);
    assert_eq!(numbers.conv1d(&numbers, &Conv::new()).to_vec::<f32>().unwrap(), [83.0]);
}

#[test]
fn mistakes_name_the_operation_and_the_shapes() {
    let (x, w) = (gpu().ones([1, 5, 4], DType::F32), gpu().ones([6, 3, 4], DType::F32));
    let (plain, shapes) = (Conv::new(), "f32[1, 5, 4] with the weights f32[6, 3, 4]");
    let conv = |settings: Conv<1>| panic_message(|| x.conv1d(&w, &settings));
    let transposed = |settings: Conv<1>| panic_message(|| x.conv_transpose1d(&w, &settings));
    assert_eq!(conv(plain.dilation(3)), format!("conv1d: {shapes}: a window of 7 does not fit in 5"));
    for (message, part) in [
        (panic_message(|| x.conv2d(&w, &Conv::new())), "both need 4 axes"),
        (conv(plain.groups(2)), "should hold 2 × 4 channels"),
        (conv(plain.groups(4)), "6 output channels do not divide into 4 groups"),
        (conv(plain.groups(0)), "into 0 groups"),
        (conv(plain.stride(0)), "must be at least 1"),
        (conv(plain.padding(usize::MAX)), "the padding is too large"),
        (conv(plain.output_padding(1)), "only a transposed convolution"),
        (transposed(plain.output_padding(1)), "is not less than the stride"),
        (transposed(plain.padding(4)), "removes all 7 positions"),
        (panic_message(|| x.max_pool1d(&Pool::new(6))), "max_pool1d: f32[1, 5, 4]"),
        (panic_message(|| x.avg_pool1d(&Pool::new(3).padding(2))), "more than half a window"),
        (panic_message(|| x.avg_pool2d(&Pool::new(1))), "it needs 4 axes"),
        (panic_message(|| x.slice(1, ..0).pad_edge(1, 1, 0)), "pad_edge: axis 1 of f32[1, 0, 4]"),
        (panic_message(|| nn::Conv1d::new(&Key::new(gpu(), 0), 4, 6, 3, plain.groups(4))), "Conv1d: 4 input"),
    ] {
        assert!(message.contains(part), "{message}");
    }
}

#[test]
fn a_layer_has_mlxs_parameters_and_adds_its_bias() {
    let (key, settings) = (Key::new(gpu(), 0), Conv::new().groups(2));
    let mut layer = nn::Conv2d::new(&key, 4, 6, [3, 2], settings).with_bias();
    let shapes = Vec::from_iter(layer.parameters().into_iter().map(|(name, weight)| (name, weight.shape())));
    assert_eq!(shapes, [("bias".into(), vec![6]), ("weight".into(), vec![6, 3, 2, 2])]);
    assert!((0.2..=12f64.sqrt().recip()).contains(&values(&layer.weight.abs().max(..))[0]));
    layer.bias = Some(gpu().linspace(1.0, 6.0, 6));
    assert_eq!(values(&layer.forward(&gpu().zeros([1, 3, 2, 4], DType::F32))), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
}
