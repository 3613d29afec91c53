//! Fourier transforms against their definition in f64, and their dispatches by counting.

use crate::common::host::Host;
use crate::common::*;
use crate::translate::translate;
use lazuli::fft::{self, Complex, Stft, Symmetry};
use lazuli::{Array, DType, Device, Options, Restriction, grad, jvp, scan, vjp, vmap};
use std::f64::consts::TAU;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Fft,
    Ifft,
    Rfft,
    Irfft,
}

use Kind::{Fft, Ifft, Irfft, Rfft};

const KINDS: [Kind; 4] = [Fft, Ifft, Rfft, Irfft];

impl Kind {
    /// Random parts for a transform along the middle axis of `[outer, len, inner]`.
    fn inputs(self, rng: &mut Rng, device: &Device, [outer, len, inner]: [usize; 3]) -> Vec<Array> {
        let shape = [outer, if self == Irfft { len / 2 + 1 } else { len }, inner];
        (0..if self == Rfft { 1 } else { 2 }).map(|_| rng.array(device, &shape)).collect()
    }

    /// The transform along the axis before the last.
    fn run(self, parts: &[Array], len: usize) -> Vec<Array> {
        let z = || Complex::new(parts[0].clone(), parts[1].clone());
        let Complex { re, im } = match self {
            Fft => fft::fft(&z(), -2),
            Ifft => fft::ifft(&z(), -2),
            Rfft => fft::rfft(&parts[0], -2),
            Irfft => return vec![fft::irfft(&z(), len, -2)],
        };
        vec![re, im]
    }

    /// Both parts of the element `[outer, k, inner]` of the result, given the sine and the cosine of each angle.
    fn definition(self, parts: &[Host], angles: &[(f64, f64)], [outer, k, inner]: [usize; 3]) -> [f64; 2] {
        let len = angles.len();
        let (sign, scale) = if matches!(self, Fft | Rfft) { (-1.0, 1.0) } else { (1.0, 1.0 / len as f64) };
        (0..len).fold([0.0; 2], |[sum_re, sum_im], n| {
            let (n_stored, flip) = if self == Irfft && 2 * n > len { (len - n, -1.0) } else { (n, 1.0) };
            let at = (outer * parts[0].shape[1] + n_stored) * parts[0].shape[2] + inner;
            let (re, im) = (parts[0].data[at], parts.get(1).map_or(0.0, |im| flip * im.data[at]));
            let (sin, cos) = angles[n * k % len];
            [sum_re + scale * (re * cos - sign * im * sin), sum_im + scale * (im * cos + sign * re * sin)]
        })
    }
}

fn read(arrays: &[Array]) -> Vec<Host> {
    arrays[0].device().eval(arrays).unwrap();
    arrays.iter().map(Host::read).collect()
}

/// The root mean square of the errors over that of the values. It takes every element if that is cheap, and otherwise
/// the last and others at random. Parseval's theorem then speaks for the rest.
fn relative_error(kind: Kind, len: usize, inputs: &[Host], results: &[Host]) -> f64 {
    let angles = Vec::from_iter((0..len).map(|n| (TAU * n as f64 / len as f64).sin_cos()));
    let (count, mut rng) = (results[0].data.len(), Rng(5));
    let (samples, &[_, bins, inner]) = (((1 << 23) / len).max(24), &results[0].shape[..]) else { unreachable!() };
    let positions =
        (0..count.min(samples)).map(|i| if count <= samples || i == 0 { count - 1 - i } else { rng.below(count) });
    let (mut errors, mut squares) = (0.0, 0.0);
    for at in positions {
        let want = kind.definition(inputs, &angles, [at / inner / bins, at / inner % bins, at % inner]);
        for (result, want) in results.iter().zip(want) {
            (errors, squares) = (errors + (result.data[at] - want).powi(2), squares + want * want);
        }
    }
    if kind == Fft {
        let energy = |parts: &[Host]| parts.iter().flat_map(|part| &part.data).map(|x| x * x).sum::<f64>();
        assert_relative("the energy", &[energy(results)], &[len as f64 * energy(inputs)], 1e-6);
    }
    (errors / squares).sqrt()
}

fn without_factor(len: usize, factor: usize) -> usize {
    if len.is_multiple_of(factor) { without_factor(len / factor, factor) } else { len }
}

/// The bounds are about twice SciPy's errors in f32 for long rows: 1.7e-7 at 2^20, and 3.1e-7 at a large prime.
#[track_caller]
fn check(device: &Device, kind: Kind, shape: [usize; 3]) {
    let inputs = kind.inputs(&mut Rng(shape[1] as u64), device, shape);
    let results = read(&kind.run(&inputs, shape[1]));
    assert_eq!(results[0].shape, [shape[0], if kind == Rfft { shape[1] / 2 + 1 } else { shape[1] }, shape[2]]);
    let error = relative_error(kind, shape[1], &read(&inputs), &results);
    println!("{kind:?} of {shape:?}: {error:.2e}");
    let is_smooth = (2..=13).fold(shape[1], without_factor) == 1;
    assert!(error < if is_smooth { 3e-7 } else { 6e-7 }, "{kind:?} of {shape:?} is off by {error:e}");
}

fn guarded(restriction: Option<Restriction>) -> Device {
    with(Options { guarded: true, restriction, ..Options::default() })
}

#[test]
fn every_radix_is_right() {
    for len in [1, 2, 3, 6, 13, 16, 7 * 11, 9 * 15, 1024] {
        check(gpu(), Fft, [3, len, 1]);
    }
    check(gpu(), Ifft, [70, 12 * 10, 1]);
}

#[test]
fn real_transforms_of_even_and_odd_lengths_are_right() {
    for shape in [[3, 1, 1], [3, 2, 1], [2, 15, 3], [5, 14, 2], [11, 400, 1]] {
        check(gpu(), Rfft, shape);
        check(gpu(), Irfft, shape);
    }
}

#[test]
fn lengths_with_large_prime_factors_are_right() {
    for (kind, shape) in [(Fft, [3, 17, 1]), (Ifft, [2, 17, 3]), (Rfft, [3, 38, 1]), (Irfft, [3, 38, 1])] {
        check(gpu(), kind, shape);
    }
}

#[test]
fn long_transforms_stay_accurate() {
    check(gpu(), Fft, [1, 1 << 20, 1]);
    check(gpu(), Fft, [1, 100_003, 1]);
}

#[test]
fn kernels_stay_in_bounds_within_the_smallest_limits() {
    let device = guarded(Some(Restriction::WebGpu));
    // The parts take turns in workgroup memory, a workgroup is partly empty, and rows take two passes.
    for (kind, shape) in [(Fft, [2, 2048, 1]), (Rfft, [7, 100, 3]), (Irfft, [2, 270, 5]), (Rfft, [3, 19, 1])] {
        check(&device, kind, shape);
    }
}

#[test]
fn arrays_past_the_binding_limit_are_transformed_in_windows() {
    check(windowed(), Fft, [300, 8, 1]);
    check(windowed(), Rfft, [1, 8, 200]);
}

#[test]
#[ignore = "it takes minutes to compile its guarded shaders"]
fn many_shapes_are_right() {
    let mut rng = Rng(7);
    for device in [guarded(None), guarded(Some(Restriction::WebGpu))] {
        for _ in 0..50 {
            let smooth = (0..rng.below(6)).map(|_| rng.pick(&[2, 2, 3, 4, 5, 7, 8, 11, 13, 16])).product();
            let len = if rng.below(4) == 0 { 1 + rng.below(5000) } else { smooth };
            let shape = [1 + rng.below(1 + 20_000 / len), len, rng.pick(&[1, 1, 1, 2, 3, 20])];
            check(&device, rng.pick(&KINDS), shape);
        }
    }
}

#[test]
fn a_row_that_fits_in_a_workgroup_takes_one_dispatch() {
    // WebGPU's workgroups hold 2,048 elements, or 8 lines of 256.
    let dispatches = |kind: Kind, shape: [usize; 3]| {
        let inputs = kind.inputs(&mut Rng(1), portable(), shape);
        let results = kind.run(&Vec::from_iter(inputs.iter().map(|part| part * 2.0)), shape[1]);
        portable().plan(&results).unwrap().dispatches()
    };
    for kind in KINDS {
        for (shape, count) in [([9, 2048, 1], 1), ([9, 400, 1], 1), ([2, 256, 50], 1), ([1, 1 << 16, 1], 2)] {
            assert_eq!(dispatches(kind, shape), count, "{kind:?} of {shape:?}");
        }
        // The signal, the filter, and their product.
        assert_eq!(dispatches(kind, [9, 1009, 1]), 3, "{kind:?} of a prime length");
    }
    assert_eq!([dispatches(Rfft, [9, 4096, 1]), dispatches(Fft, [1, 1 << 20, 1])], [1, 3]);

    let (signal, window) = (Rng(1).array(portable(), &[2, 4000]), fft::hann(portable(), 400, Symmetry::Periodic));
    let spectra = fft::stft(&signal, &Stft::new(&window, 160).uncentered());
    assert_eq!(portable().plan([&spectra.re, &spectra.im]).unwrap().dispatches(), 1);
}

#[test]
fn shaders_have_few_barriers_and_translate() {
    for (kind, len, barriers) in [(Fft, 256, 1), (Ifft, 1024, 3), (Rfft, 512, 3), (Irfft, 512, 1), (Rfft, 127, 1)] {
        let device = like(Restriction::Metal);
        let results = kind.run(&kind.inputs(&mut Rng(1), &device, [100, len, 1]), len);
        for source in device.plan(&results).unwrap().shaders() {
            let count = source.matches("workgroupBarrier").count();
            assert_eq!(count, barriers, "{kind:?} of {len}");
            translate(&source);
        }
    }
}

fn dot(a: &[Array], b: &[Array]) -> f64 {
    read(a).iter().zip(read(b)).flat_map(|(a, b)| a.data.iter().zip(b.data).map(|(a, b)| a * b)).sum()
}

/// A linear `function` is its own forward derivative, and its gradient is its transpose.
#[track_caller]
fn check_derivatives(what: &str, x: Vec<Array>, function: impl Fn(Vec<Array>) -> Vec<Array>) {
    let mut rng = Rng(3);
    let mut random_like = |arrays: &[Array]| Vec::from_iter(arrays.iter().map(|x| rng.array(gpu(), x.shape())));
    let (y, pullback) = vjp(x.clone(), &function);
    let (tangent, cotangent) = (random_like(&x), random_like(&y));
    let (change, (_, forward)) = (function(tangent.clone()), jvp(x, tangent.clone(), &function));
    for (got, want) in read(&forward).iter().zip(read(&change)) {
        assert_relative(what, &got.data, &want.data, 1e-6);
    }
    let size = (dot(&change, &change) * dot(&cotangent, &cotangent)).sqrt();
    assert_within(what, &[dot(&pullback.call(cotangent.clone()), &tangent)], &[dot(&cotangent, &change)], |_| {
        1e-6 * size
    });
}

#[test]
fn derivatives_are_the_transform_and_its_transpose() {
    for (kind, len) in [(Fft, 6), (Ifft, 6), (Rfft, 6), (Irfft, 6), (Rfft, 5), (Irfft, 5)] {
        let x = kind.inputs(&mut Rng(2), gpu(), [2, len, 2]);
        check_derivatives(&format!("{kind:?} of {len}"), x, |x| kind.run(&x, len));
    }
    for part in 0..2 {
        let x = Rfft.inputs(&mut Rng(2), gpu(), [2, 6, 2]);
        check_derivatives("one part of a result", x, |x| vec![Rfft.run(&x, 6).remove(part)]);
    }
    let settings = Stft::new(&fft::hamming(gpu(), 8, Symmetry::Periodic), 3);
    check_derivatives("stft", vec![Rng(2).array(gpu(), &[2, 20])], |x| vec![fft::stft(&x[0], &settings).im]);
    let spectra = Fft.inputs(&mut Rng(2), gpu(), [2, 7, 5]);
    check_derivatives("istft", spectra, |z| vec![fft::istft(&Complex::new(z[0].clone(), z[1].clone()), 20, &settings)]);
}

#[test]
fn a_gradient_has_a_gradient() {
    // By Parseval's theorem, the energy of the spectrum is 6 times that of the signal.
    let energy = |x: Array| fft::fft(&Complex::from_real(x), 0).abs_squared().sum(..);
    let second = grad(Rng(1).array(gpu(), &[6]), |x| grad(x, energy).sum(..));
    assert_relative("the second derivative", &values(&second), &[12.0; 6], 1e-6);
}

#[test]
fn a_magnitude_is_right_at_the_edges() {
    let (re, im) = ([0.0, 3e-30, -3e30, f32::INFINITY, f32::NAN], [0.0, 4e-30f32, 4e30, 1.0, 1.0]);
    let z = Complex::new(gpu().array(&re, [5]), gpu().array(&im, [5]));
    let want = [0.0, 5e-30, 5e30, f64::INFINITY, f64::NAN];
    assert_within("abs", &values(&z.abs()), &want, |i| 3e-7 * want[i]);
    let slope = grad(z.map(|part| part.slice(0, ..3)), |z| z.abs().sum(..));
    assert_relative("its gradient", &values(&slope.re), &[0.0, 0.6, -0.6], 1e-6);
}

#[test]
fn lanes_and_steps_give_what_a_batch_does() {
    for kind in [Fft, Rfft, Irfft] {
        let x = kind.inputs(&mut Rng(2), gpu(), [2, 6, 2]);
        let (want, lanes) = (read(&kind.run(&x, 6)), vmap(x.clone(), |x| kind.run(&x, 6)));
        assert_eq!(gpu().plan(&lanes).unwrap().dispatches(), 1);
        let ((), steps) = scan((), x, |(), x| ((), kind.run(&x, 6)));
        for (got, want) in read(&lanes).iter().chain(&read(&steps)).zip(want.iter().cycle()) {
            assert_relative(&format!("{kind:?}"), &got.data, &want.data, 1e-6);
        }
    }
}

#[test]
fn a_loop_can_carry_a_complex_array_through_transforms() {
    // Two transforms reverse a row and multiply it by its length, so four leave it 36 times as large.
    let z = Complex::new(Rng(1).array(gpu(), &[6]), Rng(2).array(gpu(), &[6]));
    let repeated = |z: Complex| lazuli::fori_loop(0..4, z, |_, z| fft::fft(&z, 0));
    assert_relative("the carry", &values(&repeated(z.clone()).im), &values(&(&z.im * 36.0)), 1e-6);
    assert_relative("its gradient", &values(&grad(z, |z| repeated(z).re.sum(..)).re), &[36.0; 6], 1e-6);
}

#[test]
fn a_loop_can_use_the_transform_of_what_it_captures() {
    let taps = Rng(1).array(gpu(), &[17]);
    let filter = |x: Array, taps: &Array| fft::irfft(&(&fft::rfft(&x, 0) * &fft::rfft(taps, 0)), 17, 0);
    let x = Rng(2).array(gpu(), &[17]);
    let in_loop = |taps: Array| lazuli::fori_loop(0..2, x.clone(), |_, x| filter(x, &taps)).square().sum(..);
    let unrolled = |taps: Array| filter(filter(x.clone(), &taps), &taps).square().sum(..);
    assert_relative("the gradient", &values(&grad(taps.clone(), in_loop)), &values(&grad(taps, unrolled)), 1e-5);
}

#[test]
fn istft_undoes_stft_in_each_lane_where_a_window_covers() {
    let signals = Rng(1).array(gpu(), &[2, 18]);
    let settings = Stft::new(&fft::hann(gpu(), 4, Symmetry::Periodic), 6).uncentered();
    let again = vmap(signals.clone(), |signal| fft::istft(&fft::stft(&signal, &settings), 18, &settings));
    let is_covered = |at: usize| (1..4).contains(&(at % 6));
    let want = Vec::from_iter(values(&signals).iter().enumerate().map(|(at, &x)| if is_covered(at) { x } else { 0.0 }));
    assert_relative("the signals", &values(&again), &want, 1e-6);
}

#[test]
fn views_other_dtypes_and_empty_batches_are_transformed() {
    let x = (Rng(1).array(gpu(), &[9, 4]) * 100.0).astype(DType::I32);
    for dtype in [DType::BF16, DType::I32] {
        let view = x.astype(dtype).t().slice(1, 1..).flip(1).expand_dims(-1);
        let results = Rfft.run(std::slice::from_ref(&view), 8);
        assert_eq!(results[0].dtype(), DType::F32);
        assert!(relative_error(Rfft, 8, &read(&[view]), &read(&results)) < 2e-7);
    }
    let none = fft::irfft(&fft::rfft(&gpu().zeros([0, 8], DType::F32), 1), 8, 1);
    assert_eq!((none.shape(), values(&none)), (&[0, 8][..], vec![]));
}

#[test]
fn a_nan_spoils_only_its_own_row() {
    let mut samples = Rng(1).floats(3 * 8);
    samples[11] = f32::NAN;
    let power = values(&fft::rfft(&gpu().from_vec(samples, [3, 8]), 1).abs_squared());
    assert!(power.iter().enumerate().all(|(at, x)| x.is_nan() == (at / 5 == 1)), "{power:?}");
}

#[test]
fn mistakes_name_the_operation_and_the_shapes() {
    let x = gpu().zeros([3, 8], DType::F32);
    let (z, settings) = (Complex::from_real(x.clone()), Stft::new(&gpu().ones([16], DType::F32), 4));
    let mistakes: [(&dyn Fn(), &str); 9] = [
        (&|| _ = fft::fft(&z, 2), "fft: f32[3, 8] has no axis 2"),
        (
            &|| _ = fft::ifft(&Complex { re: x.clone(), im: x.t() }, 0),
            "ifft: the real part f32[3, 8] and the imaginary",
        ),
        (&|| _ = fft::rfft(&x.slice(1, ..0), 1), "rfft: the length along axis 1 of f32[3, 0] is 0"),
        (&|| _ = fft::irfft(&z, 8, 1), "irfft: 8 samples have 5 bins, but axis 1 of f32[3, 8] has 8"),
        (&|| _ = fft::fftn(&z, [1, -1]), "fftn: [1, -1] names axis 1 of f32[3, 8] twice"),
        (&|| _ = fft::rfftn(&x, []), "rfftn: no axis of f32[3, 8] is given"),
        (
            &|| _ = fft::stft(&x, &settings),
            "stft: frames of 16 need at least 9 samples along the last axis of f32[3, 8]",
        ),
        (&|| _ = fft::istft(&z, 8, &settings), "istft: f32[3, 8] must end in one or more frames of 9 bins"),
        (&|| _ = Stft::new(&x, 1), "Stft: the window f32[3, 8] must be a vector"),
    ];
    for (mistake, start) in mistakes {
        let message = panic_message(mistake);
        assert!(message.starts_with(start), "{message}");
    }
}
