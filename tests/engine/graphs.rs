//! Random graphs, fused, unfused, windowed and on the CPU.
//!
//! All values are small whole numbers, NaN or infinite, so every order of summation is exact and results must be equal.

use crate::common::host::Host;
use crate::common::{Rng, *};
use lazuli::{Array, DType, Device, Error, KeepDims, Options, concatenate, fori_loop};
use proptest::prelude::*;
use std::sync::LazyLock;

/// The same value on the GPU and on the CPU.
type Pair = (Array, Host);

struct Graph<'a> {
    device: &'a Device,
    values: Vec<Pair>,
    /// Whether its floats include NaN and the infinities.
    has_specials: bool,
}

/// The larger of two values, or NaN if either is.
fn maximum(a: f64, b: f64) -> f64 {
    if a.is_nan() || a > b { a } else { b }
}

/// The value with its large finite elements made small again.
fn tamed((x, h): Pair) -> Pair {
    if !h.data.iter().any(|x| x.is_finite() && x.abs() > 60.0) {
        return (x, h);
    }
    let tame = |x: f64| if x.is_finite() { x.clamp(0.0, 7.0) } else { x };
    (x.isfinite().select(x.clip(0, 7), &x), Host::from_fn(&h.shape, h.dtype, |at| tame(h.get(at))))
}

/// One step of a chain along `axis`, which keeps the shape and keeps values from -8 to 8 or not finite.
fn chain_step(x: &Array, kind: usize, axis: usize) -> Array {
    let along = axis as isize;
    let y = match kind {
        0 => x - x.max(KeepDims(along)),
        1 => x + x.greater(0).sum(KeepDims(along)).minimum(3).astype(x.dtype()),
        2 => x.flip(along) - x,
        3 => x * x.min(KeepDims(along)).sign() + 1,
        _ => fori_loop(0..2, x.clone(), |_, x| x.abs() - 3),
    };
    y.isfinite().select(y.clip(-8, 8), &y)
}

/// [`chain_step`] on the CPU.
fn host_chain_step(h: &Host, kind: usize, axis: usize) -> Host {
    let size = h.shape[axis];
    let of_rows = |reduce: &dyn Fn(&mut dyn Iterator<Item = f64>) -> f64| {
        Host::from_fn(&h.resized(axis, 1), h.dtype, |at| reduce(&mut (0..size).map(|i| h.along(at, axis, i))))
    };
    let totals = match kind {
        0 => of_rows(&|row| row.fold(f64::NEG_INFINITY, maximum)),
        1 => of_rows(&|row| row.filter(|&x| x > 0.0).count().min(3) as f64),
        _ => of_rows(&|row| -row.map(|x| -x).fold(f64::NEG_INFINITY, maximum)),
    };
    Host::from_fn(&h.shape, h.dtype, |at| {
        let (x, total) = (h.get(at), totals.get(at));
        let y = match kind {
            0 => x - total,
            1 => x + total,
            2 => h.along(at, axis, size - 1 - at[axis]) - x,
            3 => x * if total == 0.0 { 0.0 } else { total.signum() } + 1.0,
            _ => (x.abs() - 3.0).abs() - 3.0,
        };
        if y.is_finite() { y.clamp(-8.0, 8.0) } else { y }
    })
}

impl Graph<'_> {
    fn leaf(&self, rng: &mut Rng, shape: &[usize], dtype: DType) -> Pair {
        let low = if dtype.is_float() || dtype == DType::I32 { -4.0 } else { 0.0 };
        // About two in each array, so that many rows have none.
        let rarity = (self.has_specials && dtype.is_float()).then(|| 2 + shape.iter().product::<usize>() / 2);
        let host = Host::from_fn(shape, dtype, |_| match rarity.map(|rarity| rng.below(rarity)) {
            Some(0) => rng.pick(&[f64::NAN, f64::INFINITY, f64::NEG_INFINITY]),
            _ => rng.below(9) as f64 + low,
        });
        (host.upload(self.device), host)
    }

    /// An earlier value that fits, or else a new one that broadcasts.
    fn partner(&self, rng: &mut Rng, of: &Host) -> Pair {
        let fits = self.values.iter().filter(|pair| pair.1.dtype == of.dtype && pair.1.shape == of.shape);
        let fits: Vec<Pair> = fits.cloned().collect();
        if rng.below(2) == 0 && !fits.is_empty() {
            return rng.pick(&fits);
        }
        let shape: Vec<usize> =
            of.shape[rng.below(of.shape.len() + 1)..].iter().map(|&size| rng.pick(&[size, size, 1])).collect();
        self.leaf(rng, &shape, of.dtype)
    }

    fn grow(&self, choice: usize, rng: &mut Rng) -> Pair {
        let recent = self.values.len().saturating_sub(3);
        let (x, h) = rng.pick(&self.values[recent..]);
        if h.shape.is_empty() || h.shape.len() > 5 || h.data.len() > 20_000 {
            let flat = Host { shape: vec![h.data.len()], ..h.clone() };
            let len = h.data.len().min(5000);
            return (x.flatten().slice(0, ..len), Host::from_fn(&[len], h.dtype, |at| flat.get(at)));
        }
        let axis = rng.below(h.shape.len());
        let (size, along, dtype) = (h.shape[axis], axis as isize, h.dtype);
        match choice {
            0..=3 => {
                let (y, g) = self.partner(rng, &h);
                let (z, op): (Array, fn(f64, f64) -> f64) = match choice {
                    0 => (&x + y, |a, b| a + b),
                    1 => (&x * y, |a, b| a * b),
                    2 => (x.maximum(y), maximum),
                    _ => (x.greater(&y).select(&y, &x), |a, b| if a > b { b } else { a }),
                };
                (z, Host::from_fn(&h.shape, dtype, |at| op(h.get(at), g.get(at))))
            }
            4 => {
                let to = rng.pick(&DTYPES);
                // Infinity would saturate to a large integer.
                let limit = if to.is_float() { f64::INFINITY } else { 60.0 };
                let x = if dtype.is_float() { x.abs().minimum(limit) } else { x.abs() };
                (x.astype(to), Host::from_fn(&h.shape, to, |at| h.get(at).abs().clamp(0.0, limit)))
            }
            5 => {
                let order = rng.permutation(h.shape.len());
                let shape: Vec<usize> = order.iter().map(|&axis| h.shape[axis]).collect();
                let source = |at: &[usize]| {
                    (0..order.len()).map(|axis| at[order.iter().position(|&o| o == axis).unwrap()]).collect::<Vec<_>>()
                };
                (
                    x.transpose(Vec::from_iter(order.iter().map(|&axis| axis as isize))),
                    Host::from_fn(&shape, dtype, |at| h.get(&source(at))),
                )
            }
            6 => {
                let (start, end) = (rng.below(size / 3 + 1), size - rng.below(size / 3 + 1));
                let step = rng.pick(&[1, 1, 2, 3, -1, -2isize]);
                let shape = h.resized(axis, (end - start).div_ceil(step.unsigned_abs()));
                let source = |i: usize| (if step > 0 { start } else { end - 1 }).strict_add_signed(i as isize * step);
                (
                    x.slice_step(along, start..end, step),
                    Host::from_fn(&shape, dtype, |at| h.along(at, axis, source(at[axis]))),
                )
            }
            7 => {
                let len = h.data.len();
                let first = rng.pick(&Vec::from_iter((1..=len.max(1)).filter(|&part| len.is_multiple_of(part))));
                (x.reshape([first, len / first]), Host { shape: vec![first, len / first], ..h })
            }
            8 => {
                let shape = [&h.shape[..axis], &[rng.pick(&[2, 3, 5])], &h.shape[axis..]].concat();
                let expanded = Host { shape: [&h.shape[..axis], &[1], &h.shape[axis..]].concat(), ..h };
                (x.expand_dims(along).broadcast_to(&shape), Host::from_fn(&shape, dtype, |at| expanded.get(at)))
            }
            9 | 10 => {
                let sum = x.sum(KeepDims(along));
                let total = Host::from_fn(sum.shape(), sum.dtype(), |at| (0..size).map(|i| h.along(at, axis, i)).sum());
                if choice == 9 || sum.dtype() != dtype {
                    return (sum, total);
                }
                (&x + sum, Host::from_fn(&h.shape, dtype, |at| h.get(at) + total.get(at)))
            }
            11 if !h.data.is_empty() => {
                let other = rng.below(h.shape.len());
                let largest = |of: &Host, axis| {
                    Host::from_fn(&of.resized(axis, 1), dtype, |at| {
                        (0..of.shape[axis]).map(|i| of.along(at, axis, i)).fold(f64::NEG_INFINITY, maximum)
                    })
                };
                let axes = if other == axis { vec![along] } else { vec![along, other as isize] };
                (x.max(KeepDims(&axes[..])), largest(&largest(&h, axis), other))
            }
            12 => {
                let mut pieces = vec![(x, h.clone())];
                for _ in 0..rng.pick(&[1, 2, 6]) {
                    let shape = h.resized(axis, rng.pick(&[0, 1, 3, 7]));
                    pieces.push(self.leaf(rng, &shape, dtype));
                }
                let places: Vec<(&Host, usize)> =
                    pieces.iter().flat_map(|(_, piece)| (0..piece.shape[axis]).map(move |i| (piece, i))).collect();
                let joined = Host::from_fn(&h.resized(axis, places.len()), dtype, |at| {
                    places[at[axis]].0.along(at, axis, places[at[axis]].1)
                });
                (concatenate(&pieces.iter().map(|piece| &piece.0).collect::<Vec<_>>(), along), joined)
            }
            13 if size > 0 => {
                let indices: Vec<i32> =
                    (0..rng.pick(&[0, 1, 4, 9])).map(|_| rng.below(2 * size) as i32 - size as i32).collect();
                let taken = |at: &[usize]| h.along(at, axis, indices[at[axis]].rem_euclid(size as i32) as usize);
                (
                    x.take(&self.device.array(&indices, [indices.len()]), along),
                    Host::from_fn(&h.resized(axis, indices.len()), dtype, taken),
                )
            }
            14 => {
                let len = rng.below(size + 1);
                let (start, from, mut x) = (rng.below(size - len + 1), rng.below(size - len + 1), x);
                x.update(along, start, &x.slice(along, from..from + len));
                let source = |i: usize| if (start..start + len).contains(&i) { i - start + from } else { i };
                (x, Host::from_fn(&h.shape, dtype, |at| h.along(at, axis, source(at[axis]))))
            }
            15 if dtype != DType::Bool && h.shape[h.shape.len() - 1] < 1000 => {
                let (last, n) = (h.shape.len() - 1, rng.pick(&[1, 3, 10]));
                let (w, g) = self.leaf(rng, &[n, h.shape[last]], dtype);
                let dot = |at: &[usize]| (0..h.shape[last]).map(|k| h.along(at, last, k) * g.get(&[at[last], k])).sum();
                (x.matmul(w.t()), Host::from_fn(&h.resized(last, n), dtype, dot))
            }
            16 if h.shape[0] > 0 => {
                let (_, rows) = lazuli::scan(x.at(0, 0), x.clone(), |carry, row| (carry.maximum(&row), carry));
                let before =
                    |at: &[usize]| (0..at[0].max(1)).map(|t| h.along(at, 0, t)).fold(f64::NEG_INFINITY, maximum);
                (rows, Host::from_fn(&h.shape, dtype, before))
            }
            // A long chain of reductions, and a loop whose body is a random one.
            17 | 18 if !h.data.is_empty() && (dtype.is_float() || dtype == DType::I32) => {
                let (len, steps) = if choice == 17 { (rng.pick(&[3, 12, 40]), 1) } else { (1 + rng.below(4), 5) };
                let chain = Vec::from_iter((0..len).map(|_| {
                    (
                        rng.below(if choice == 17 { 2 } else { 5 }),
                        if rng.below(4) > 0 { axis } else { rng.below(h.shape.len()) },
                    )
                }));
                let body = |x: Array| chain.iter().fold(x, |x, &(kind, axis)| chain_step(&x, kind, axis));
                let all = chain.iter().cycle().take(len * steps as usize);
                let want = all.fold(h, |h, &(kind, axis)| host_chain_step(&h, kind, axis));
                (if choice == 17 { body(x) } else { fori_loop(0..steps, x, |_, x| body(x)) }, want)
            }
            _ => (x.flip(along), Host::from_fn(&h.shape, dtype, |at| h.along(at, axis, size - 1 - at[axis]))),
        }
    }
}

/// Builds the graph, keeps some of its values, evaluates those together or one by one, and checks them.
fn check(device: &Device, seed: u64, steps: &[(usize, u64)]) -> lazuli::Result<()> {
    let mut rng = Rng(seed);
    let mut graph = Graph { device, values: Vec::new(), has_specials: rng.below(2) == 0 };
    let shape: Vec<usize> =
        (0..1 + rng.below(3)).map(|_| rng.pick(&[0, 1, 2, 3, 3, 4, 5, 5, 8, 8, 17, 17, 33, 33, 70, 136])).collect();
    let dtype = rng.pick(&DTYPES);
    graph.values.push(graph.leaf(
        &mut rng,
        &shape[..if shape.iter().product::<usize>() > 20_000 { 2 } else { shape.len() }],
        dtype,
    ));
    for &(choice, seed) in steps {
        let (x, h) = tamed(graph.grow(choice, &mut Rng(seed)));
        assert_eq!((x.shape(), x.dtype()), (&h.shape[..], h.dtype));
        graph.values.push((x, h));
    }
    let last = graph.values.pop().unwrap();
    let is_together = seed.is_multiple_of(2);
    graph.values.retain(|_| rng.below(if is_together { 2 } else { 5 }) == 0);
    let roots = Vec::from_iter([&last].into_iter().chain(graph.values.iter().filter(|_| is_together)).map(|it| &it.0));
    let plan = device.plan(roots.iter().copied())?;
    device.eval(roots)?;
    for (x, h) in [&last].into_iter().chain(&graph.values) {
        assert_exact(&format!("{x:?} after\n{plan}\n"), &try_values(x)?, &h.data);
    }
    Ok(())
}

fn steps() -> impl Strategy<Value = Vec<(usize, u64)>> {
    prop::collection::vec((0..20usize, any::<u64>().no_shrink()), 1..12)
}

mod properties {
    use super::*;

    proptest! {
        #![proptest_config(cases(100))]

        #[test]
        fn fused(seed in any::<u64>().no_shrink(), steps in steps()) {
            check(gpu(), seed, &steps).unwrap();
        }

        #[test]
        fn not_fused(seed in any::<u64>().no_shrink(), steps in steps()) {
            check(unfused(), seed, &steps).unwrap();
        }

        #[test]
        fn with_default_limits_and_no_features(seed in any::<u64>().no_shrink(), steps in steps()) {
            check(portable(), seed, &steps).unwrap();
        }

        #[test]
        fn in_windows_or_refused(seed in any::<u64>().no_shrink(), steps in steps()) {
            static UNFUSED: LazyLock<Device> =
                LazyLock::new(|| with(Options { max_binding_bytes: Some(4096), fuse: false, ..Options::default() }));
            let outcome = check(if seed % 3 == 0 { &UNFUSED } else { windowed() }, seed, &steps);
            prop_assert!(matches!(outcome, Ok(()) | Err(Error::Limit(_))), "{outcome:?}");
        }
    }
}
