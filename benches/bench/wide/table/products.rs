//! Matrix products of every kind, and attention.

use super::*;
use lazuli::quant::Format;
use lazuli::{Array, Attention, INFER, Quantized, Sparsity};
use std::ops::Range;

fn side(draw: &mut Draw) -> usize {
    draw.size(16..100, 1000..4000)
}

fn by(m: usize, k: usize, n: usize) -> Vec<Input> {
    vec![signed([m, k]), signed([k, n])]
}

fn by_rows(m: usize, k: usize, n: usize) -> Vec<Input> {
    vec![signed([m, k]), signed([n, k])]
}

fn product(x: &[Host], at: &[usize]) -> f64 {
    dot(x[0].row(&at[..1]), x[1].column(at[1]))
}

fn product_by_rows(x: &[Host], at: &[usize]) -> f64 {
    dot(x[0].row(&at[..1]), x[1].row(&at[1..]))
}

#[rustfmt::skip]
pub fn dense() -> Vec<Row> {
    let plain: fn(&[Array]) -> Array = |x| x[0].matmul(&x[1]);
    let transposed: fn(&[Array]) -> Array = |x| x[0].matmul(x[1].t());
    vec![
        row("matmul", FLOATS, |d| by(side(d), side(d), side(d)), plain, product),
        row("matmul by a transpose", FLOATS, |d| by_rows(side(d), side(d), side(d)), transposed, product_by_rows),
        row("matmul of a transpose", FLOATS, |d| { let k = side(d); vec![signed([k, side(d)]), signed([k, side(d)])] },
            |x| x[0].t().matmul(&x[1]), |x, at| dot(x[0].column(at[0]), x[1].column(at[1]))),
        row("matmul_to_f32", FLOATS, |d| by(side(d), side(d), side(d)), |x| x[0].matmul_to_f32(&x[1]), product),
        row("one vector by rows", FLOATS, |d| by_rows(1, 2 * side(d), 2 * side(d)), transposed, product_by_rows),
        row("one vector by columns", FLOATS, |d| by(1, 2 * side(d), 2 * side(d)), plain, product),
        row("a few vectors", FLOATS, |d| by_rows(d.among(2..48), 2 * side(d), 2 * side(d)), transposed, product_by_rows),
        row("long sums", FLOATS, |d| by(d.among(8..128), d.size(300..2000, 30_000..120_000), d.among(8..128)), plain, product),
        row("short sums", FLOATS, |d| by(side(d), d.among(2..48), side(d)), plain, product),
        row("batched", FLOATS, |d| { let [b, m, k, n] = [d.size(2..9, 50..400), d.among(8..200), d.among(8..200), d.among(8..200)]; vec![signed([b, m, k]), signed([b, k, n])] },
            plain, |x, at| sum((0..x[1].dim(1)).map(|k| x[0].at(&[at[0], at[1], k]) * x[1].at(&[at[0], k, at[2]])))),
        row("layer", FLOATS, |d| { let n = side(d); [by_rows(side(d), side(d), n), vec![signed([n])]].concat() },
            |x| ((x[0].matmul(x[1].t()) + &x[2]) / 64).tanh(), |x, at| ((product_by_rows(x, at) + x[2].flat(at[1])) / 64.0).tanh()),
        row("tensordot", FLOATS, |d| { let [m, k, n] = [side(d), side(d) / 8, side(d)]; vec![signed([m, k, 8]), signed([8, k, n])] },
            |x| x[0].tensordot(&x[1], [1, 2], [1, 0]),
            |x, at| sum((0..8 * x[0].dim(1)).map(|k| x[0].at(&[at[0], k / 8, k % 8]) * x[1].at(&[k % 8, k / 8, at[1]])))),
        row("gather_matmul", FLOATS, |d| {
            let [tokens, experts, k, n] = [d.size(1..20, 16..512), d.among(4..32), d.size(16..100, 500..2000), d.size(16..100, 500..1500)];
            vec![signed([tokens, 1, k]), signed([experts, n, k]), of([tokens], Values::Below(experts))]
        }, |x| x[0].gather_matmul(x[1].t(), None, Some(&x[2])), |x, at| dot(x[0].row(&at[..2]), x[1].row(&[x[2].flat(at[0]) as usize, at[2]])))
            .without_gradient(),
    ]
}

/// Vectors, and the codes, scales and biases of weights with `BITS` in groups of 64.
fn packed<const BITS: usize>(draw: &mut Draw, vectors: Range<usize>) -> Vec<Input> {
    let [m, n, groups] =
        [draw.size(vectors.start.min(20)..vectors.end.min(60), vectors), 2 * side(draw), draw.size(1..12, 16..128)];
    let top = (1 << BITS) as f32;
    let scales = between([n, groups], 1.0 / top, 2.0 / top);
    vec![signed([m, 64 * groups]), of([n, 2 * BITS * groups], Values::Bits), scales, between([n, groups], -1.0, -0.5)]
}

fn weights<const BITS: usize>(x: &[Array]) -> Quantized {
    Quantized::from_arrays(Format::Affine { bits: BITS, group_size: 64 }, x[1..].to_vec()).unwrap()
}

fn weight<const BITS: usize>(x: &[Host], row: usize, k: usize) -> f64 {
    let code = (x[1].at(&[row, k * BITS / 32]) as u32 >> (k * BITS % 32)) % (1 << BITS);
    x[2].at(&[row, k / 64]) * f64::from(code) + x[3].at(&[row, k / 64])
}

fn by_weights<const BITS: usize>(name: &'static str, inputs: fn(&mut Draw) -> Vec<Input>) -> Row {
    let want = |x: &[Host], at: &[usize]| {
        dot(x[0].row(&at[..1]), (0..x[0].dim(1)).map(|k| weight::<BITS>(x, at[1], k)).collect())
    };
    row(name, FLOATS, inputs, |x| x[0].matmul(weights::<BITS>(x).t()), want)
}

/// A vector as long as the rows of some weights or as their columns, the weights, and scores that keep an eighth of
/// them.
fn sparse(draw: &mut Draw, is_down: bool) -> Vec<Input> {
    let [n, k] = [4 * side(draw), 32 * draw.size(1..12, 32..128)];
    vec![signed([1, if is_down { n } else { k }]), signed([n, k]), between([1, n], -7.0, 1.0)]
}

#[rustfmt::skip]
pub fn quantized() -> Vec<Row> {
    let rows = [
        by_weights::<4>("4 bits, one vector", |d| packed::<4>(d, 1..2)),
        by_weights::<4>("4 bits, a few vectors", |d| packed::<4>(d, 2..48)),
        by_weights::<4>("4 bits, many vectors", |d| packed::<4>(d, 100..2000)),
        by_weights::<8>("8 bits, one vector", |d| packed::<8>(d, 1..2)),
        by_weights::<8>("8 bits, a few vectors", |d| packed::<8>(d, 2..48)),
        row("dequantize", FLOATS, |d| packed::<4>(d, 1..2), |x| weights::<4>(x).dequantize(), |x, at| weight::<4>(x, at[0], at[1])),
        row("quantize", FLOATS, |d| vec![signed([side(d), 32 * d.size(1..12, 32..128)])],
            |x| x[0].quantize(Format::Q8_0).unwrap().scales().astype(F16),
            |x, at| (0..32).map(|k| x[0].at(&[at[0], 32 * at[1] + k]).abs()).fold(0.0, f64::max) / 127.0),
        row("sparse_matmul", FLOATS, |d| sparse(d, false), |x| x[0].sparse_matmul(&x[1], &Sparsity::new(x[2].clone())),
            |x, at| if x[2].at(at) < 0.0 { 0.0 } else { product_by_rows(x, at) }),
        row("sparse_matmul_down", FLOATS, |d| sparse(d, true), |x| x[0].sparse_matmul_down(&x[1], &Sparsity::new(x[2].clone())),
            |x, at| sum((0..x[1].dim(0)).filter(|&i| x[2].flat(i) >= 0.0).map(|i| x[0].flat(i) * x[1].at(&[i, at[1]])))),
    ];
    rows.map(Row::without_gradient).into()
}

/// Queries, keys and values. Each key head serves `shared` heads of queries.
fn heads(draw: &mut Draw, shared: usize, queries: Option<usize>, keys: Range<usize>) -> Vec<Input> {
    let [batch, heads, dim] = [draw.size(1..3, 1..4), draw.size(1..3, 4..12), [32, 64, 80, 128][draw.among(1..5) - 1]];
    let stored = signed([batch, heads, draw.size(16..100, keys), dim]);
    vec![between([batch, heads * shared, queries.unwrap_or(stored.shape[2]), dim], -2.0, 2.0), stored.clone(), stored]
}

/// Over some `keys`, with each scaled score changed by `shaped`, and with one more score that is the `sink`.
fn attend_with(x: &[Host], at: &[usize], keys: Range<usize>, shaped: fn(f64) -> f64, sink: f64) -> f64 {
    let (query, head) = (x[0].row(&at[..3]), at[1] / (x[0].dim(1) / x[1].dim(1)));
    let score = |key| shaped(dot(query.clone(), x[1].row(&[at[0], head, key])) / (query.len() as f64).sqrt());
    let scores = Vec::from_iter(keys.clone().map(score).chain([sink]));
    let total = log_sum_exp(&scores);
    sum(keys.zip(scores).map(|(key, score)| (score - total).exp() * x[2].at(&[at[0], head, key, at[3]])))
}

fn attend(x: &[Host], at: &[usize], keys: usize) -> f64 {
    attend_with(x, at, 0..keys, |score| score, f64::NEG_INFINITY)
}

/// Each sequence's keys and values are one page.
fn in_pages(x: &[Array]) -> Array {
    let [keys, values] = [&x[1], &x[2]].map(|x| x.swap_axes(0, 1).reshape([1, x.dim(1), INFER, x.dim(3)]));
    let table = x[0].device().arange(x[0].dim(0)).expand_dims(1);
    x[0].attention(&keys, &values, &Attention::new().pages(&table, x[1].dim(2)))
}

#[rustfmt::skip]
pub fn attention() -> Vec<Row> {
    let plain: fn(&[Array]) -> Array = |x| x[0].attention(&x[1], &x[2], &Attention::new());
    vec![
        row("attention", FLOATS, |d| heads(d, 1, None, 500..2000), plain, |x, at| attend(x, at, x[1].dim(2))),
        row("causal attention", FLOATS, |d| heads(d, 2, None, 500..2000), |x| x[0].attention(&x[1], &x[2], &Attention::new().causal()),
            |x, at| attend(x, at, at[2] + 1)),
        row("attention with a window, a cap and sinks", FLOATS, |d| heads(d, 1, None, 500..2000),
            |x| x[0].attention(&x[1], &x[2], &Attention::new().window(x[1].dim(2) / 4).soft_cap(4.0).sinks(&x[0].device().scalar(0.0))),
            |x, at| attend_with(x, at, (at[2] + 1).saturating_sub(x[1].dim(2) / 4)..at[2] + 1, |score| 4.0 * (score / 4.0).tanh(), 0.0)),
        row("attention over pages", FLOATS, |d| heads(d, 4, Some(1), 1000..16_000), in_pages, |x, at| attend(x, at, x[1].dim(2))).without_gradient(),
        row("attention of one query", FLOATS, |d| heads(d, 4, Some(1), 1000..16_000), plain, |x, at| attend(x, at, x[1].dim(2))).without_gradient(),
    ]
}
