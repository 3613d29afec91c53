//! Fourier transforms. Of a complex result, both parts are timed and the real one is checked.

use super::*;
use lazuli::Array;
use lazuli::fft::{
    Complex, Stft, fft, fftn, fftshift, ifft, ifftn, ifftshift, irfft, irfftn, istft, rfft, rfftn, stft,
};
use std::f64::consts::TAU;

const N_FFT: usize = 400;
const HOP: usize = 160;

fn power_of_two(draw: &mut Draw, small: std::ops::Range<usize>, large: std::ops::Range<usize>) -> usize {
    draw.size(small, large).next_power_of_two()
}

/// Rows of `len`, as many as make an array of the usual size.
fn rows(draw: &mut Draw, len: usize) -> Input {
    signed([(draw.len() / len).max(1), len])
}

fn signals(draw: &mut Draw) -> Input {
    let len = power_of_two(draw, 16..128, 128..4096);
    rows(draw, len)
}

fn images(draw: &mut Draw) -> Input {
    let side = power_of_two(draw, 8..16, 128..1024);
    signed([(draw.len() / (side * side)).max(1), side, side])
}

/// Both parts of the half spectra of such `signals`.
fn halved(mut signals: Input) -> Vec<Input> {
    let len = signals.shape.last_mut().expect("a signal has an axis");
    *len = *len / 2 + 1;
    vec![signals; 2]
}

fn complex(x: &[Array]) -> Complex {
    Complex::new(x[0].clone(), x[1].clone())
}

fn parts(z: Complex) -> Vec<Array> {
    vec![z.re, z.im]
}

/// The real part of element `at` of the transform along the last `lens.len()` axes, which have those lengths. The last
/// may be stored as half of a spectrum. `sign` is that of the exponent, and an inverse takes the mean.
fn real_part(x: &[Host], at: &[usize], lens: &[usize], sign: f64) -> f64 {
    let (first, last, count) = (at.len() - lens.len(), at.len() - 1, lens.iter().product::<usize>());
    let (len, stored) = (lens[lens.len() - 1], x[0].dim(last));
    let term = |mut number: usize| {
        let (mut place, mut turns) = (at.to_vec(), 0.0);
        for (axis, &len) in (first..at.len()).zip(lens).rev() {
            let size = x[0].dim(axis);
            (place[axis], number) = (number % size, number / size);
            turns += (place[axis] * at[axis] % len) as f64 / len as f64;
        }
        let copies = if stored < len && 2 * place[last] % len != 0 { 2.0 } else { 1.0 };
        let (sin, cos) = (sign * TAU * turns).sin_cos();
        copies * (x[0].at(&place) * cos - x.get(1).map_or(0.0, |im| im.at(&place)) * sin)
    };
    sum((0..count / len * stored).map(term)) / if sign > 0.0 { count as f64 } else { 1.0 }
}

fn forward(x: &[Host], at: &[usize]) -> f64 {
    real_part(x, at, &[x[0].dim(1)], -1.0)
}

fn down_columns(x: &[Host], at: &[usize]) -> f64 {
    let len = x[0].dim(0);
    sum((0..len).map(|n| {
        let (sin, cos) = (TAU * (n * at[0] % len) as f64 / len as f64).sin_cos();
        x[0].at(&[n, at[1]]) * cos + x[1].at(&[n, at[1]]) * sin
    }))
}

fn with_window(samples: Input) -> [Input; 2] {
    [samples, between([N_FFT], 0.5, 1.0)]
}

fn short_time(x: &[Host], at: &[usize]) -> f64 {
    let last = x[0].dim(0) - 1;
    sum((0..N_FFT).map(|n| {
        let sample = last - last.abs_diff((at[0] * HOP + n).abs_diff(N_FFT / 2));
        x[0].flat(sample) * x[1].flat(n) * (TAU * (n * at[1]) as f64 / N_FFT as f64).cos()
    }))
}

fn short_time_inverse(x: &[Host], at: &[usize]) -> f64 {
    let sample = at[0] + N_FFT / 2;
    let frames = (0..x[0].dim(0)).filter(|frame| (frame * HOP..frame * HOP + N_FFT).contains(&sample));
    let places = Vec::from_iter(frames.map(|frame| [frame, sample - frame * HOP]));
    let weighted = places.iter().map(|place| real_part(&x[..2], place, &[N_FFT], 1.0) * x[2].flat(place[1]));
    sum(weighted) / sum(places.iter().map(|place| x[2].flat(place[1]).powi(2)))
}

#[rustfmt::skip]
pub fn transforms() -> Vec<Row> {
    vec![
        row("fft", &[F32], |d| vec![signals(d); 2], |x| fft(&complex(x), 1).re, forward)
            .with_results(|x| parts(fft(&complex(x), 1))),
        row("fft of columns", &[F32], |d| { let mut x = signals(d); x.shape.reverse(); vec![x; 2] },
            |x| fft(&complex(x), 0).re, down_columns)
            .with_results(|x| parts(fft(&complex(x), 0))),
        row("fft of long rows", &[F32], |d| { let len = power_of_two(d, 128..256, 32_768..1_000_000); vec![rows(d, len); 2] },
            |x| fft(&complex(x), 1).re, forward)
            .with_results(|x| parts(fft(&complex(x), 1))),
        row("fft of any length", &[F32], |d| { let len = d.size(17..32, 200..5000) | 1; vec![rows(d, len); 2] },
            |x| fft(&complex(x), 1).re, forward)
            .with_results(|x| parts(fft(&complex(x), 1))),
        row("ifft", &[F32], |d| vec![signals(d); 2], |x| ifft(&complex(x), 1).re,
            |x, at| real_part(x, at, &[x[0].dim(1)], 1.0))
            .with_results(|x| parts(ifft(&complex(x), 1))),
        row("rfft", &[F32], |d| vec![signals(d)], |x| rfft(&x[0], 1).re, forward)
            .with_results(|x| parts(rfft(&x[0], 1))),
        row("irfft", &[F32], |d| halved(signals(d)), |x| irfft(&complex(x), 2 * x[0].dim(1) - 2, 1),
            |x, at| real_part(x, at, &[2 * x[0].dim(1) - 2], 1.0)),
        row("fftn", &[F32], |d| vec![images(d); 2], |x| fftn(&complex(x), [1, 2]).re,
            |x, at| real_part(x, at, &[x[0].dim(1); 2], -1.0))
            .with_results(|x| parts(fftn(&complex(x), [1, 2]))),
        row("ifftn", &[F32], |d| vec![images(d); 2], |x| ifftn(&complex(x), [1, 2]).re,
            |x, at| real_part(x, at, &[x[0].dim(1); 2], 1.0))
            .with_results(|x| parts(ifftn(&complex(x), [1, 2]))),
        row("rfftn", &[F32], |d| vec![images(d)], |x| rfftn(&x[0], [1, 2]).re,
            |x, at| real_part(x, at, &[x[0].dim(1); 2], -1.0))
            .with_results(|x| parts(rfftn(&x[0], [1, 2]))),
        row("irfftn", &[F32], |d| halved(images(d)), |x| irfftn(&complex(x), x[0].dim(1), [1, 2]),
            |x, at| real_part(x, at, &[x[0].dim(1); 2], 1.0)),
        row("fftshift", &[F32], matrix, |x| fftshift(&x[0], [1]),
            |x, at| x[0].at(&[at[0], (at[1] + x[0].dim(1).div_ceil(2)) % x[0].dim(1)])),
        row("ifftshift", &[F32], matrix, |x| ifftshift(&x[0], [1]),
            |x, at| x[0].at(&[at[0], (at[1] + x[0].dim(1) / 2) % x[0].dim(1)])),
        row("stft", &[F32], |d| with_window(signed([d.len()])).to_vec(), |x| stft(&x[0], &Stft::new(&x[1], HOP)).re, short_time)
            .with_results(|x| parts(stft(&x[0], &Stft::new(&x[1], HOP)))),
        row("istft", &[F32], |d| { let [bins, window] = with_window(signed([d.len() / HOP, N_FFT / 2 + 1])); vec![bins.clone(), bins, window] },
            |x| istft(&complex(x), (x[0].dim(0) - 1) * HOP, &Stft::new(&x[2], HOP)), short_time_inverse),
    ]
}
