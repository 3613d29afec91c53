//! Operations that move elements. A view is timed as it is copied into an array of its own.

use super::*;
use lazuli::{Array, concatenate, stack};

fn pair(draw: &mut Draw) -> Vec<Input> {
    vec![signed(draw.matrix()); 2]
}

fn cube(draw: &mut Draw) -> Vec<Input> {
    vec![signed([draw.size(2..8, 8..64), draw.size(8..32, 200..1000), draw.size(8..64, 200..600)])]
}

#[rustfmt::skip]
pub fn views() -> Vec<Row> {
    vec![
        row("t", ALL, counts, |x| x[0].t(), |x, at| x[0].at(&[at[1], at[0]])),
        row("transpose", FLOATS, cube, |x| x[0].transpose([2, 0, 1]), |x, at| x[0].at(&[at[1], at[2], at[0]])),
        row("swap_axes", FLOATS, cube, |x| x[0].swap_axes(0, 1), |x, at| x[0].at(&[at[1], at[0], at[2]])),
        row("move_axis", &[F32], cube, |x| x[0].move_axis(0, 2), |x, at| x[0].at(&[at[2], at[0], at[1]])),
        row("reshape", &[F32], matrix, |x| x[0].flatten().expand_dims(0).squeeze(0).reshape([x[0].dim(1), x[0].dim(0)]) * 2,
            |x, at| x[0].flat(at[0] * x[0].dim(0) + at[1]) * 2.0),
        row("broadcast_to", FLOATS, |d| { let [m, n] = d.matrix(); vec![signed([n]), of([m], Values::Mask)] },
            |x| x[0].broadcast_to([x[1].size(), x[0].size()]), |x, at| x[0].at(&at[1..])),
        row("slice", FLOATS, matrix, |x| x[0].slice(1, 3..), |x, at| x[0].at(&[at[0], at[1] + 3])),
        row("slice_step", FLOATS, matrix, |x| x[0].slice_step(1, .., 2), |x, at| x[0].at(&[at[0], 2 * at[1]])),
        row("flip", FLOATS, matrix, |x| x[0].flip(1), |x, at| x[0].at(&[at[0], x[0].dim(1) - 1 - at[1]])),
        row("at", &[F32], cube, |x| x[0].at(1, 1), |x, at| x[0].at(&[at[0], 1, at[1]])),
        row("split", FLOATS, |d| { let [m, n] = d.matrix(); vec![signed([m, n / 2 * 2])] },
            |x| x[0].split(2, 1).into_iter().reduce(|a, b| a * b).unwrap(),
            |x, at| x[0].at(at) * x[0].at(&[at[0], at[1] + x[0].dim(1) / 2])),
        row("split_at", &[F32], matrix, |x| concatenate(&Vec::from_iter(x[0].split_at([3], 1).into_iter().rev()), 1),
            |x, at| x[0].at(&[at[0], (at[1] + 3) % x[0].dim(1)])),
        row("roll", FLOATS, matrix, |x| x[0].roll(-3, 1), |x, at| x[0].at(&[at[0], (at[1] + 3) % x[0].dim(1)])),
        row("diagonal", &[F32], cube, |x| x[0].diagonal(0, 1, 2), |x, at| x[0].at(&[at[0], at[1], at[1]])),
        row("repeat", FLOATS, matrix, |x| x[0].repeat(2, 1), |x, at| x[0].at(&[at[0], at[1] / 2])),
        row("concatenate", FLOATS, pair, |x| concatenate(x, 1), |x, at| x[at[1] / x[0].dim(1)].at(&[at[0], at[1] % x[0].dim(1)])),
        row("stack", FLOATS, pair, |x| stack(x, 0), |x, at| x[at[0]].at(&at[1..])),
        row("pad", FLOATS, matrix, |x| x[0].pad(1, 2, 3, 0),
            |x, at| if (2..x[0].dim(1) + 2).contains(&at[1]) { x[0].at(&[at[0], at[1] - 2]) } else { 0.0 }),
        row("stencil", FLOATS, matrix, |x| x[0].slice(0, 1..).slice(1, 1..) - x[0].slice(0, ..x[0].dim(0) - 1).slice(1, ..x[0].dim(1) - 1),
            |x, at| x[0].at(&[at[0] + 1, at[1] + 1]) - x[0].at(at)),
    ]
}

/// A table, the row of it for each of some indices, and values for each.
fn rows_and_indices(draw: &mut Draw) -> Vec<Input> {
    let [count, width] = [draw.size(30..300, 8000..60_000), draw.size(8..64, 64..512)];
    let rows = draw.size(20..200, 1000..50_000);
    vec![signed([rows, width]), of([count], Values::Below(rows)), signed([count, width])]
}

fn changed(array: &Array, change: impl FnOnce(&mut Array)) -> Array {
    let mut array = array.clone();
    change(&mut array);
    array
}

/// The positions of `indices` that hold `index`.
fn hits(indices: &Host, index: usize) -> impl Iterator<Item = usize> {
    indices.all().into_iter().enumerate().filter(move |hit| hit.1 == index as f64).map(|hit| hit.0)
}

#[rustfmt::skip]
pub fn indexed() -> Vec<Row> {
    vec![
        row("take rows", FLOATS, |d| rows_and_indices(d)[..2].to_vec(), |x| x[0].take(&x[1], 0),
            |x, at| x[0].at(&[x[1].flat(at[0]) as usize, at[1]])),
        row("take elements", &[F32, BF16, I32, U8], |d| { let n = d.len(); vec![between([n], 0.0, 64.0), of([n / 2], Values::Below(n))] },
            |x| x[0].take(&x[1], 0), |x, at| x[0].flat(x[1].at(at) as usize)),
        row("take_along_axis", FLOATS, |d| { let [m, n] = d.matrix(); vec![signed([m, n]), of([m, n / 2], Values::Below(n))] },
            |x| x[0].take_along_axis(&x[1], 1), |x, at| x[0].at(&[at[0], x[1].at(at) as usize])),
        row("update", FLOATS, |d| { let [m, n] = d.matrix(); vec![signed([m, n]), signed([m / 2, n])] },
            |x| changed(&x[0], |y| y.update(0, 1, &x[1])),
            |x, at| if (1..=x[1].dim(0)).contains(&at[0]) { x[1].at(&[at[0] - 1, at[1]]) } else { x[0].at(at) }),
        row("update_at", FLOATS, |d| { let [m, n] = d.matrix(); vec![signed([m, n]), signed([m / 2, n])] },
            |x| changed(&x[0], |y| y.update_at(0, &(x[0].device().arange(x[1].dim(0)) * 2 + 1), &x[1])),
            |x, at| if at[0] % 2 == 1 { x[1].at(&[at[0] / 2, at[1]]) } else { x[0].at(at) }),
        row("put_along_axis", FLOATS, |d| { let [m, n] = d.matrix(); vec![signed([m, n]), of([m, 1], Values::Below(n)), signed([m, 1])] },
            |x| changed(&x[0], |y| y.put_along_axis(&x[1], &x[2], 1)),
            |x, at| if x[1].flat(at[0]) == at[1] as f64 { x[2].flat(at[0]) } else { x[0].at(at) }),
        row("scatter_add rows", FLOATS, rows_and_indices, |x| changed(&x[0], |y| y.scatter_add(&x[1], &x[2], 0)),
            |x, at| x[0].at(at) + sum(hits(&x[1], at[0]).map(|hit| x[2].at(&[hit, at[1]])))),
        row("scatter_add counts", &[F32, I32], |d| { let (bins, n) = (d.among(16..4000), d.len() / 4); vec![between([bins], 0.0, 4.0), of([n], Values::Below(bins))] },
            |x| changed(&x[0], |y| y.scatter_add(&x[1], &x[0].device().ones([1], x[0].dtype()), 0)),
            |x, at| x[0].at(at) + hits(&x[1], at[0]).count() as f64).without_gradient(),
    ]
}
