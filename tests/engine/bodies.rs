//! Random loop bodies: as one kernel against replay, under `vmap` against each lane alone, and under every derivative.
//!
//! All values are small whole numbers, so every order of summation is exact and results must be equal.

use crate::common::{Rng, *};
use lazuli::random::Key;
use lazuli::{
    Array, DType, Device, KeepDims, LoopPath, Scan, Side, bounded_while_loop, checkpoint, cond, custom_vjp, fori_loop,
    grad, jvp, scan, switch, vjp, vmap, while_loop,
};
use proptest::prelude::*;

const KINDS: usize = 23;

/// Some operations that keep the shape, each from a kind and a seed.
#[derive(Clone, Copy)]
struct Body<'a> {
    steps: &'a [(usize, u64)],
    /// An axis along which nothing is mixed, if the code is batched by hand.
    batch: Option<usize>,
    /// Whether reverse mode must get through it.
    has_gradient: bool,
}

fn tamed(x: Array) -> Array {
    x % 7 - 3
}

fn numbers(gpu: &Device, rng: &mut Rng, shape: &[usize]) -> Array {
    gpu.from_vec((0..shape.iter().product()).map(|_| rng.below(7) as f32 - 3.0).collect(), shape)
}

/// Positions below `limit` that depend on `x`.
fn positions(x: &Array, limit: usize) -> Array {
    (x.astype(DType::I32) * 5 + x.device().arange(x.size()).reshape(x.shape()) / 2).astype(DType::I32) % limit
}

impl Body<'_> {
    fn run(self, x: Array) -> Array {
        let mut earlier = vec![x];
        for (number, &(kind, seed)) in self.steps.iter().enumerate() {
            // A loop or a branch runs up to two of the steps after it.
            let inner = Self { steps: &self.steps[number + 1..self.steps.len().min(number + 3)], ..self };
            let mut rng = Rng(seed);
            let other = rng.pick(&earlier);
            let y = inner.step(kind, &mut rng, &earlier[earlier.len() - 1], &other);
            earlier.push(tamed(y));
        }
        earlier.pop().unwrap()
    }

    fn step(self, kind: usize, rng: &mut Rng, x: &Array, other: &Array) -> Array {
        let (gpu, axes) = (x.device(), Vec::from_iter((0..x.ndim()).filter(|&axis| Some(axis) != self.batch)));
        let axis = rng.pick(&axes) as isize;
        let (size, mut y) = (x.dim(axis), x.clone());
        // One number that depends on the data, or with a batch axis on nothing but the seed.
        let number = |limit: usize| match self.batch {
            Some(_) => gpu.scalar(rng.0 as i32 >> 8) % limit,
            None => x.flatten().at(0, (rng.0 % x.size() as u64) as isize).astype(DType::I32) % limit,
        };
        let (trips, start) = (number(4), number(size.div_ceil(2)));
        let along_last = |x: &Array| x.swap_axes(axis, -1);
        match kind {
            0 => x * other + numbers(gpu, rng, &x.shape()[x.ndim() - 1..]),
            1 => x - other.max(KeepDims(axis)),
            2 => x.flip(axis) + other,
            3 => x + (x * other).sum(KeepDims(&Vec::from_iter(axes.iter().map(|&axis| axis as isize))[..])),
            4 => along_last(&along_last(x).matmul(numbers(gpu, rng, &[size, size]))),
            5 if x.ndim() == 2 => x.matmul(tamed(other.t().matmul(x))),
            6 if x.ndim() == 2 => numbers(gpu, rng, &[x.dim(0), x.dim(0)]).matmul(x),
            7 => x.cumsum(axis),
            8 => x.take_along_axis(&positions(other, size), axis),
            9 => {
                y.scatter_add(&positions(&numbers(gpu, rng, &[size]), size), other, axis);
                y
            }
            10 => {
                y.update(axis, start, &(other.slice(axis, ..size.div_ceil(2)) + 1));
                y
            }
            11 => {
                y.put_along_axis(&positions(other, size), &(other + 1), axis);
                y
            }
            12 => x.roll(1, axis) + other.slice(axis, ..1),
            13 => fori_loop(0..3, (y, other.clone()), |i, (x, other)| (other, self.run(x + i))).0,
            14 => {
                let (goes_on, step) = (|(n, _): &(Array, _)| n.greater(0), |(n, x)| (n - 1, self.run(x + other)));
                if self.has_gradient {
                    bounded_while_loop(3, (trips, y), goes_on, step).1
                } else {
                    while_loop((trips, y), goes_on, step).1
                }
            }
            15 => cond(&trips.less(2), || self.run(x + 1), || other.clone()),
            16 => switch(&trips, &[&|| x - other, &|| self.run(other.clone()), &|| x.cumsum(axis), &|| x * 2]),
            17 => {
                let settings = if rng.below(2) == 0 { Scan::new() } else { Scan::new().reverse() };
                settings
                    .run(other.at(axis, 0), x.move_axis(axis, 0), |c, row| (tamed(&c * &row + 1), c))
                    .1
                    .move_axis(0, axis)
            }
            18 => x + Key::new(gpu, rng.bits()).fold_in(&trips).randint(x.shape(), 0..7),
            19 => x + along_last(&along_last(&(other + 3).cumsum(axis)).searchsorted(&along_last(x), Side::Right)),
            20 => grad(y, |x| (x.flip(axis) * &x * other).cumsum(axis).sum(..)),
            21 => checkpoint(y, |x| self.run(x)) + custom_vjp(other.clone(), |x| x * 2, |_, _, g| g * 2),
            _ => {
                (x.astype(rng.pick(&[DType::F16, DType::BF16])) + 1).cumsum(axis).minimum(1).astype(DType::F32)
                    + x.abs()
            }
        }
    }

    /// The last carry of a short scan of it, plus a row.
    fn scanned(self, start: Array) -> Array {
        let (last, rows) = scan(start.clone(), lazuli::stack(&[&start * 2, start + 1], 0), |x, input| {
            let y = self.run(&x + input);
            (y.clone(), y - x)
        });
        last + rows.at(0, 0) * 8 + rows.at(0, 1)
    }
}

fn shape(rng: &mut Rng) -> Vec<usize> {
    rng.pick(&[[1, 1], [2, 2], [1, 3], [3, 2], [2, 5], [4, 8], [1, 33], [70, 1], [9, 9], [3, 50], [30, 11]]).into()
}

#[track_caller]
fn assert_same(what: &str, got: &Array, want: &Array) {
    let plan = got.device().plan([got]).unwrap();
    assert_exact(&format!("{what}, of {got:?}, after\n{plan}\n"), &values(got), &values(want));
}

fn check_lanes(device: &Device, seed: u64, steps: &[(usize, u64)]) {
    let (mut rng, body) = (Rng(seed), Body { steps, batch: None, has_gradient: false });
    let own = shape(&mut rng);
    let lanes = rng.pick(&[1, 6, 70, if own.iter().product::<usize>() < 40 { 9000 } else { 2501 }]);
    let start = |gpu| numbers(gpu, &mut Rng(seed), &[&[lanes], &own[..]].concat());
    let all = |gpu| match lanes {
        6 => vmap(start(gpu).reshape([2, 3, own[0], own[1]]), |few| vmap(few, |x| body.scanned(x)))
            .reshape(start(gpu).shape()),
        _ => vmap(start(gpu), |x| body.scanned(x)),
    };
    let mapped = all(device);
    assert_same("all the lanes", &mapped, &all(unfused()));
    assert_same("the last lane", &mapped.at(0, -1), &body.scanned(start(unfused()).at(0, -1)));
}

fn check_by_hand(seed: u64, steps: &[(usize, u64)]) {
    let mut rng = Rng(seed);
    let (mut shape, batch) = (shape(&mut rng), rng.below(3));
    shape.insert(batch, if shape.iter().product::<usize>() < 40 { rng.pick(&[2, 70, 9000]) } else { 5 });
    let run =
        |gpu| Body { steps, batch: Some(batch), has_gradient: false }.scanned(numbers(gpu, &mut Rng(seed), &shape));
    assert_same("batched by hand", &run(gpu()), &run(unfused()));
}

/// Each way to the same derivative agrees with reverse mode on one lane, replayed.
fn check_derivatives(seed: u64, steps: &[(usize, u64)]) {
    let (mut rng, body) = (Rng(seed), Body { steps, batch: None, has_gradient: true });
    let shape = [&[3], &shape(&mut rng)[..]].concat();
    let inputs = |gpu| [1, 2, 3].map(|offset| numbers(gpu, &mut Rng(seed ^ offset), &shape));
    let (one, all) = (|x: Array| body.scanned(x), |x: Array| vmap(x, |x| body.scanned(x)));
    let [x, direction, weights] = inputs(unfused()).map(|array| array.at(0, -1));
    let gradient = vjp(x, one).1.call(weights);
    let (want, along) = (values(&gradient), values(&(&gradient * &direction).sum(..)));
    // Ties share a gradient, so these are not whole numbers.
    let bound = 1e-5 * (1.0 + values(&gradient.abs().sum(..))[0]);

    let [x, direction, weights] = inputs(gpu());
    let (got, want) = match rng.below(4) {
        0 => (vjp(x, all).1.call(weights), &want),
        1 => (vmap((x, weights), |(x, weights)| grad(x, |x| (one(x) * weights).sum(..))), &want),
        2 => ((jvp(x, direction, all).1 * weights).sum([1, 2]), &along),
        _ => ((vmap((x, direction), |(x, direction)| jvp(x, direction, one).1) * weights).sum([1, 2]), &along),
    };
    assert_within("the derivative", &values(&got.at(0, -1)), want, |_| bound);
}

#[test]
fn each_kind_of_step_is_right_in_one_kernel() {
    let device = unrestricted(Default::default());
    for kind in 0..KINDS {
        let steps = [(kind, kind as u64), (2, 1)];
        // An item has one thread, part of a workgroup, or a whole one.
        for shape in [[9000, 2, 3], [2501, 5, 8], [2, 12, 50]] {
            let run = |gpu| {
                vmap(numbers(gpu, &mut Rng(1), &shape), |x| {
                    Body { steps: &steps, batch: None, has_gradient: false }.scanned(x)
                })
            };
            let got = run(&device);
            let plan = got.device().plan([&got]).unwrap();
            assert!(matches!(plan.loops(), [LoopPath::Kernel { .. }]), "{kind} on {shape:?}:\n{plan}");
            assert_same(&format!("{kind}"), &got, &run(unfused()));
        }
    }
}

fn steps() -> impl Strategy<Value = Vec<(usize, u64)>> {
    prop::collection::vec((0..KINDS, any::<u64>().no_shrink()), 1..5)
}

mod properties {
    use super::*;

    proptest! {
        #![proptest_config(cases(12))]

        #[test]
        fn mapped(seed in any::<u64>().no_shrink(), steps in steps()) {
            check_lanes(if seed % 3 == 0 { portable() } else { gpu() }, seed, &steps);
        }

        #[test]
        fn batched_by_hand(seed in any::<u64>().no_shrink(), steps in steps()) {
            check_by_hand(seed, &steps);
        }

        #[test]
        fn differentiated(seed in any::<u64>().no_shrink(), steps in steps()) {
            check_derivatives(seed, &steps);
        }
    }
}
