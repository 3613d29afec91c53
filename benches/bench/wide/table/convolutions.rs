//! Convolution and pooling. Windows are square, and padded by half their size.

use super::*;
use lazuli::{Conv, Pool};

/// A batch of square images with this many `channels`.
fn images(draw: &mut Draw, channels: usize) -> Input {
    let (elements, side) = (draw.size(3000..10_000, 4_000_000..12_000_000), draw.size(6..12, 14..64));
    signed([elements.div_ceil(side * side * channels), side, side, channels])
}

fn channels(draw: &mut Draw) -> usize {
    8 * draw.size(1..3, 8..40)
}

fn layer(draw: &mut Draw, taps: usize) -> Vec<Input> {
    let [inputs, outputs] = [channels(draw), channels(draw)];
    vec![images(draw, inputs), signed([outputs, taps, taps, inputs])]
}

fn depthwise(draw: &mut Draw, taps: usize) -> Vec<Input> {
    let channels = channels(draw);
    vec![images(draw, channels), signed([channels, taps, taps, 1])]
}

fn sequences(draw: &mut Draw, taps: usize) -> Vec<Input> {
    let [inputs, outputs] = [channels(draw), channels(draw)];
    vec![signed([draw.size(1..3, 4..16), draw.size(20..80, 1000..6000), inputs]), signed([outputs, taps, inputs])]
}

fn features(draw: &mut Draw) -> Vec<Input> {
    layer(draw, 1)[..1].to_vec()
}

/// Each tap of the window of a result at `at`, with the position of `x` that `source` gives for it along every axis.
fn window(
    x: &Host,
    at: &[usize],
    taps: usize,
    source: impl Fn(usize, usize) -> Option<usize>,
) -> Vec<(Vec<usize>, Vec<usize>)> {
    let mut found = vec![(Vec::new(), Vec::new())];
    for (axis, &result) in at.iter().enumerate().take(at.len() - 1).skip(1) {
        let along = (0..taps).filter_map(|tap| Some((tap, source(result, tap).filter(|&it| it < x.dim(axis))?)));
        let longer = |(tap, position): (usize, usize)| {
            found.iter().map(move |(taps, place)| ([&taps[..], &[tap]].concat(), [&place[..], &[position]].concat()))
        };
        found = along.flat_map(longer).collect();
    }
    found
}

fn weighted(x: &[Host], at: &[usize], source: impl Fn(usize, usize) -> Option<usize>) -> f64 {
    let (last, output) = (at.len() - 1, at[at.len() - 1]);
    let inputs = x[1].dim(last);
    let first = output / (x[1].dim(0) * inputs / x[0].dim(last)) * inputs;
    let term = |(tap, place): (Vec<usize>, Vec<usize>)| {
        let input = |c: usize| x[0].at(&[&at[..1], &place, &[first + c]].concat());
        sum((0..inputs).map(|c| input(c) * x[1].at(&[&[output], &tap[..], &[c]].concat())))
    };
    sum(window(&x[0], at, x[1].dim(1), source).into_iter().map(term))
}

fn convolved<const STRIDE: usize>(x: &[Host], at: &[usize]) -> f64 {
    weighted(x, at, |result, tap| (result * STRIDE + tap).checked_sub(x[1].dim(1) / 2))
}

/// With a stride of 2 and a padding of 1.
fn transposed(x: &[Host], at: &[usize]) -> f64 {
    weighted(x, at, |result, tap| (result + 1).checked_sub(tap).filter(|it| it % 2 == 0).map(|it| it / 2))
}

/// The elements of a window of 3, with a stride of 2.
fn pooled(x: &[Host], at: &[usize]) -> Vec<f64> {
    let window = window(&x[0], at, 3, |result, tap| (2 * result + tap).checked_sub(1));
    window.into_iter().map(|(_, place)| x[0].at(&[&at[..1], &place, &at[at.len() - 1..]].concat())).collect()
}

fn largest(x: &[Host], at: &[usize]) -> f64 {
    pooled(x, at).into_iter().fold(f64::NEG_INFINITY, f64::max)
}

fn pool<const N: usize>() -> Pool<N> {
    Pool::new(3).stride(2).padding(1)
}

#[rustfmt::skip]
pub fn rows() -> Vec<Row> {
    vec![
        row("conv2d", FLOATS, |d| layer(d, 3), |x| x[0].conv2d(&x[1], &Conv::new().padding(1)), convolved::<1>),
        row("conv2d with a stride", FLOATS, |d| layer(d, 3), |x| x[0].conv2d(&x[1], &Conv::new().stride(2).padding(1)), convolved::<2>),
        row("conv2d of colours", FLOATS, |d| vec![images(d, 3), signed([d.size(8..16, 32..96), 7, 7, 3])],
            |x| x[0].conv2d(&x[1], &Conv::new().stride(2).padding(3)), convolved::<2>),
        row("conv2d in groups", FLOATS, |d| { let c = channels(d); vec![images(d, 4 * c), signed([4 * c, 3, 3, c])] },
            |x| x[0].conv2d(&x[1], &Conv::new().padding(1).groups(4)), convolved::<1>),
        row("depthwise 3x3", FLOATS, |d| depthwise(d, 3), |x| x[0].conv2d(&x[1], &Conv::new().padding(1).groups(x[0].dim(3))), convolved::<1>),
        row("depthwise 7x7", FLOATS, |d| depthwise(d, 7), |x| x[0].conv2d(&x[1], &Conv::new().padding(3).groups(x[0].dim(3))), convolved::<1>),
        row("conv1d", FLOATS, |d| sequences(d, 5), |x| x[0].conv1d(&x[1], &Conv::new().padding(2)), convolved::<1>),
        row("conv_transpose2d", FLOATS, |d| layer(d, 4), |x| x[0].conv_transpose2d(&x[1], &Conv::new().stride(2).padding(1)), transposed),
        row("conv_transpose1d", FLOATS, |d| sequences(d, 3), |x| x[0].conv_transpose1d(&x[1], &Conv::new().stride(2).padding(1)), transposed),
        row("max_pool2d", FLOATS, features, |x| x[0].max_pool2d(&pool()), largest),
        row("avg_pool2d", FLOATS, features, |x| x[0].avg_pool2d(&pool()), |x, at| sum(pooled(x, at)) / 9.0),
        row("max_pool1d", &[F32], |d| sequences(d, 1)[..1].to_vec(), |x| x[0].max_pool1d(&pool()), largest),
        row("avg_pool1d", &[F32], |d| sequences(d, 1)[..1].to_vec(), |x| x[0].avg_pool1d(&pool()), |x, at| sum(pooled(x, at)) / 3.0),
        row("pad_edge", FLOATS, matrix, |x| x[0].pad_edge(1, 2, 3), |x, at| x[0].at(&[at[0], at[1].saturating_sub(2).min(x[0].dim(1) - 1)])),
        row("pad_reflect", FLOATS, matrix, |x| x[0].pad_reflect(1, 2, 3),
            |x, at| { let last = x[0].dim(1) - 1; x[0].at(&[at[0], last - last.abs_diff(at[1].abs_diff(2))]) }),
    ]
}
