//! Running totals under any associative operation.

use super::carry::check_carry;
use super::tree::{flatten, unflatten};
use crate::{Array, Tree, concatenate, stack, vmap};

/// The running totals of the rows of `xs` under `combine`, which must be associative.
///
/// ```text
/// ys[0] = xs[0]
/// for t in 1..T:
///     ys[t] = combine(ys[t - 1], xs[t])
/// ```
///
/// `combine` takes two rows, the earlier first. It is used about `2 T` times, but in only `2 log T` rounds, so this
/// beats a [`scan`](crate::scan) where the rows are many and each is too small to fill the GPU. For totals from the
/// end, flip the input and the result.
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// let records = lazuli::associative_scan(gpu.array(&[2, 1, 5, 3, 7], [5]), |a, b| a.maximum(b));
/// assert_eq!(records.to_vec::<i32>()?, [2, 2, 5, 5, 7]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn associative_scan<X: Tree>(xs: X, combine: impl Fn(X, X) -> X) -> X {
    let (xs, structure) = flatten(xs);
    for (x, path) in xs.iter().zip(structure.paths("xs")) {
        assert!(x.ndim() > 0, "associative_scan: `{path}` is {x:?}, which has no rows");
        assert!(x.dim(0) == xs[0].dim(0), "associative_scan: `{path}` is {x:?}, not {} rows", xs[0].dim(0));
    }
    let combine_rows = |earlier: Vec<Array>, later: Vec<Array>| {
        vmap((earlier, later), |(earlier, later)| {
            let (total, returned) =
                flatten(combine(unflatten(&structure, earlier.clone()), unflatten(&structure, later)));
            check_carry("associative_scan", (&earlier, &structure), (&total, &returned));
            total
        })
    };
    unflatten(&structure, running_totals(xs, &combine_rows))
}

/// Combines neighbours, which gives the totals at odd rows by the same method. Each even row follows from the one
/// before.
fn running_totals(xs: Vec<Array>, combine: &impl Fn(Vec<Array>, Vec<Array>) -> Vec<Array>) -> Vec<Array> {
    let Some(rows) = xs.first().map(|x| x.dim(0)).filter(|&rows| rows > 1) else { return xs };
    let every_other = |start: usize, end: usize| Vec::from_iter(xs.iter().map(|x| x.slice_step(0, start..end, 2)));
    let odd = running_totals(combine(every_other(0, rows - 1), every_other(1, rows)), combine);
    let even = combine(odd.iter().map(|odd| odd.slice(0, ..(rows - 1) / 2)).collect(), every_other(2, rows));
    let interleaved = |((x, even), odd): ((&Array, Array), Array)| {
        let (even, pairs) = (concatenate(&[x.slice(0, ..1), even], 0), rows / 2);
        let paired = stack(&[even.slice(0, ..pairs), odd], 1).shaped(&x.shape_with(0, &[2 * pairs]));
        concatenate(&[paired, even.slice(0, pairs..)], 0)
    };
    xs.iter().zip(even).zip(odd).map(interleaved).collect()
}
