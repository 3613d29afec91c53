//! `while_loop`, `cond` and `switch`: in kernels that stop and resume, and replayed.

use crate::common::*;
use crate::scans::is_kernel;
use lazuli::{
    Array, DType, Device, Error, bounded_while_loop, cond, custom_vjp, fori_loop, grad, jvp, scan_n, switch, vmap,
    while_loop,
};

fn collatz_steps(n: Array) -> Array {
    let count = n.device().scalar(0);
    while_loop(
        (n, count),
        |(n, _)| n.greater(1),
        |(n, count)| (cond(&(&n & 1).equal(0), || &n >> 1, || &n * 3 + 1), count + 1),
    )
    .1
}

#[test]
fn each_lane_has_its_own_while_and_its_own_branch() {
    let want = (1..=300).map(|n| {
        std::iter::successors(Some(n), |&n| (n > 1).then_some(if n % 2 == 0 { n / 2 } else { 3 * n + 1 })).count()
            as f64
            - 1.0
    });
    for device in [gpu(), portable(), unfused(), windowed()] {
        let counts = vmap(device.arange(300) + 1, collatz_steps);
        assert_eq!(is_kernel(&counts), device != unfused());
        assert_eq!(values(&counts), Vec::from_iter(want.clone()));
    }
}

#[test]
fn a_condition_for_each_row_runs_as_under_vmap() {
    for device in [gpu(), unfused()] {
        let grown = |x: Array| while_loop(x, |x| x.sum(-1).less(5000), |x| x.flip(-1) * 2 + 1);
        let x = device.arange(30_000).reshape([10_000, 3]);
        let (by_hand, mapped) = (grown(x.clone()), vmap(x, grown));
        assert_eq!(is_kernel(&by_hand), device != unfused());
        assert_eq!(values(&by_hand), values(&mapped));
    }
    let message = panic_message(|| while_loop((gpu().arange(2), gpu().scalar(0)), |(x, _)| x.less(1), |carry| carry));
    assert_eq!(message, "while_loop: the condition is bool[2], not one bool or one for each row of the carry");
}

#[test]
fn a_kernel_that_uses_up_its_budget_goes_on_where_it_stopped() {
    // Far more iterations than one thread of lavapipe may take, in three levels of loops, with a different number for
    // each lane. The wider carry is in workgroup memory, and the middle one in an array of one thread.
    for (lanes, width) in [(5, 1), (4000, 2), (2, 80), (2, 3000)] {
        let (gpu, most) = (fresh(), if lanes * width > 1000 { 700 } else { 24_000 });
        let rounds = gpu.arange(lanes) % 5 * (most / 4);
        let stacks = vmap(rounds, |rounds| {
            let spin = |x: Array| {
                while_loop(
                    (x, gpu.scalar(0)),
                    |(_, n)| n.less(&rounds),
                    |(x, n)| (fori_loop(0..3, x, |_, x| x.roll(1, 0) + 1), n + 1),
                )
                .0
            };
            scan_n(gpu.arange(width), 3, |x| (spin(x.clone()), x)).1
        });
        assert!(is_kernel(&stacks));
        let want = (0..lanes * 3 * width).map(|i| {
            let (moves, place) = (i / (3 * width) % 5 * (most / 4) * 3 * (i / width % 3), i % width);
            ((place + width - moves % width) % width + moves) as f64
        });
        assert_eq!(values(&stacks), Vec::from_iter(want), "{lanes} lanes of {width}");
        assert!(!gpu.adapter().software || most < 1000 || gpu.counters().dispatches > 5);
    }
}

#[test]
fn a_bound_that_is_never_reached_does_not_cut_the_lanes_into_small_dispatches() {
    let gpu = unrestricted(lazuli::Options::default());
    let halved = |most: usize| {
        let lanes = gpu.arange(100_000).astype(DType::F32);
        vmap(lanes, |x| bounded_while_loop(most, x, |x| x.greater(1), |x| (x * 0.5).floor().exp().log().minimum(50)))
    };
    let (generous, tight) = (halved(30_000), halved(20));
    let plan = gpu.plan([&generous]).unwrap();
    assert_eq!(plan.dispatches(), gpu.plan([&tight]).unwrap().dispatches(), "{plan}");
    assert_eq!(values(&generous), values(&tight));
}

#[test]
fn items_that_share_a_workgroup_stop_and_resume_together() {
    let (rows, spin) = (gpu().arange(3001 * 40).reshape([3001, 40]), |(x, n): (Array, Array)| {
        (x.roll(1, 1) + x.max(lazuli::KeepDims(1)) % 3, n + 1)
    });
    let run = |rows: Array| while_loop((rows.clone(), rows.device().scalar(0)), |(_, n)| n.less(2500), spin).0;
    let (all, last) = (run(rows), run(unfused().arange(40).reshape([1, 40]) + 3000 * 40));
    let plan = gpu().plan([&all]).unwrap().to_string();
    let shares = plan.contains("loop of 3001x8 threads") || plan.contains("loop of 3001x16 threads");
    // A GPU with few cores is full with one thread for each item.
    assert!(shares || !format!("{:#?}", gpu()).contains("class: Large"), "{plan}");
    assert_eq!(values(&all.at(0, -1)), values(&last));
}

#[test]
fn a_lane_that_has_finished_and_a_branch_not_taken_fail_no_check_and_do_not_hang() {
    for device in [gpu(), unfused()] {
        let table = device.arange(10) * 2;
        let sums = vmap(device.arange(11), |start| {
            while_loop((start, device.scalar(0)), |(i, _)| i.less(10), |(i, sum)| (&i + 1, sum + table.take(&i, 0))).1
        });
        assert_eq!(values(&sums), Vec::from_iter((0..11).map(|start| f64::from((start..10).sum::<i32>() * 2))));

        let to_zero = |n: &Array| while_loop(n.clone(), |n| n.not_equal(0), |n| (n - 2).maximum(-5)) + table.take(n, 0);
        let safe = |n: Array| cond(&(&n % 2).equal(0), || to_zero(&n), || -&n);
        assert_eq!(values(&vmap(device.array(&[4, 33, 0, 7], [4]), safe)), [8.0, -33.0, 0.0, -7.0]);
        assert_eq!(values(&safe(device.scalar(33))), [-33.0]);
        let failed = vmap(device.array(&[3, 12], [2]), safe).eval();
        assert_eq!(failed, Err(Error::Index("take: index 12 is outside an axis of size 10".into())));
    }
}

#[test]
fn work_that_does_not_depend_on_the_carry_is_masked_too() {
    for device in [gpu(), unfused()] {
        let (table, zero) = (device.arange(3) + 4, || device.scalar(0));
        let sum = |i: Array| while_loop(zero(), |sum| i.less(3) & sum.less(7), |sum| sum + table.take(&i, 0));
        assert_eq!(
            [values(&vmap(device.array(&[1, 7], [2]), sum)), values(&sum(device.scalar(7)))].concat(),
            [10.0, 0.0, 0.0]
        );

        let to_zero = |n: &Array| while_loop(n.clone(), |n| n.not_equal(0), |n| (n - 2).maximum(-5));
        let once =
            |n: Array| while_loop(zero(), |count| (&n % 2).equal(0) & count.less(1), |count| count + 1 + to_zero(&n));
        assert_eq!(values(&vmap(device.array(&[4, 3], [2]), once)), [1.0, 0.0]);
    }
}

#[test]
fn a_rule_in_a_branch_not_taken_gives_no_gradient_and_fails_no_check() {
    for device in [gpu(), unfused()] {
        let root = |x: Array| custom_vjp(x, |x| x.sqrt(), |_, y, g| g * 0.5 / y);
        let inputs = (device.array(&[1.0f32, -1.0], [2]), device.scalar(4.0f32));
        let (x, w) = grad(inputs, |(x, w)| vmap(x, |x| cond(&x.greater(0), || root(&x * &w), || x.clone())).sum(..));
        assert_relative("slopes", &[values(&x), values(&w)].concat(), &[1.0, 1.0, 0.25], 1e-6);

        let table = device.arange(3);
        let looked_up = |x: Array| custom_vjp(x, |x| x * 2, |x, _, g| g * table.take(&x.astype(DType::I32), 0));
        assert_eq!(
            values(&grad(device.scalar(7.0f32), |x| cond(&x.less(3), || looked_up(x.clone()), || x.clone()))),
            [1.0]
        );
    }
}

#[test]
fn a_saved_state_needs_no_windows() {
    let run = |gpu: &Device| {
        vmap(gpu.arange(900).reshape([3, 300]), |x| while_loop(x, |x| x.sum(..).less(1_000_000), |x| x.flip(0) * 2))
    };
    assert!(is_kernel(&run(windowed())));
    assert_eq!(values(&run(windowed())), values(&run(unfused())));
}

#[test]
fn a_large_branch_that_is_not_taken_is_not_dispatched() {
    let gpu = fresh();
    let x = Rng(1).array(&gpu, &[600, 600]);
    let dispatches = [false, true].map(|is_taken| {
        let (before, y) =
            (gpu.counters(), cond(&gpu.scalar(is_taken), || x.matmul(&x).sort(0).matmul(&x), || x.clone()));
        assert_eq!(values(&y) == values(&x), !is_taken);
        (gpu.counters() - before).dispatches
    });
    assert!(dispatches[0] <= 1 && dispatches[1] >= 4, "{dispatches:?}");
}

#[test]
fn a_small_replayed_body_has_its_condition_read_rarely() {
    let gpu = fresh();
    let (last, count) = while_loop(
        (gpu.arange(REPLAYED), gpu.scalar(0)),
        |(x, _)| x.at(0, 0).not_equal(200),
        |(x, n)| (x.flip(0) + 1, n + 1),
    );
    assert!(!is_kernel(&last));
    assert_eq!((count.item::<i32>(), last.at(0, 1).item::<i32>()), (Ok(200), Ok(201)));
    assert!(gpu.counters().submissions < 40, "{:?}", gpu.counters());
}

#[test]
fn a_bounded_while_ends_at_its_bound_and_has_a_gradient() {
    fn squared_past_ten(most: usize, x: Array) -> Array {
        bounded_while_loop(most, x, |x| x.less(10), |x| x.square())
    }
    for device in [gpu(), unfused()] {
        let x = device.array(&[2.0f32, 20.0, 1.0, 4.0], [4]);
        let mapped = |most: usize| move |x: Array| vmap(x, |x| squared_past_ten(most, x));
        assert_eq!(
            [0, 1, 5].map(|most| values(&mapped(most)(x.clone()))),
            [[2.0, 20.0, 1.0, 4.0], [4.0, 20.0, 1.0, 16.0], [16.0, 20.0, 1.0, 16.0]]
        );
        let slopes = [32.0, 1.0, 32.0, 8.0];
        assert_eq!(values(&grad(x.clone(), |x| mapped(5)(x).sum(..))), slopes);
        assert_eq!(values(&vmap(x.clone(), |x| grad(x, |x| squared_past_ten(5, x)))), slopes);
        assert_eq!(values(&jvp(x.clone(), device.ones([4], DType::F32), mapped(5)).1), slopes);
        let curvatures = vmap(x, |x| grad(x, |x| grad(x, |x| squared_past_ten(5, x))));
        assert_eq!(values(&curvatures), [48.0, 0.0, 992.0, 2.0]);
    }
}

#[test]
fn the_gradient_of_a_branch_not_taken_is_zero_and_not_nan() {
    for device in [gpu(), unfused()] {
        let root = |x: Array, scale: &Array| cond(&x.greater(0), || x.sqrt() * scale, || -&x);
        let inputs = (device.array(&[4.0f32, -1.0, 0.0], [3]), device.scalar(3.0f32));
        let (x, scale) = grad(inputs, |(x, scale)| vmap(x, |x| root(x, &scale)).sum(..));
        assert_relative("slopes", &[values(&x), values(&scale)].concat(), &[0.75, -1.0, -1.0, 2.0], 1e-6);
    }
}

#[test]
fn mistakes_in_branches_are_named() {
    let (gpu, yes): (&Device, _) = (gpu(), gpu().scalar(true));
    let message = panic_message(|| cond(&yes, || (gpu.scalar(1), gpu.arange(2)), || (gpu.scalar(1), gpu.arange(3))));
    assert_eq!(message, "cond: `result.1` is i32[2] in one branch, and i32[3] in another");
    let message = panic_message(|| cond(&gpu.arange(2).less(1), || yes.clone(), || yes.clone()));
    assert_eq!(message, "cond: the condition is bool[2], not one bool");
    let outcome = switch(&gpu.scalar(2), &[&|| gpu.scalar(1), &|| gpu.scalar(2)]).eval();
    assert_eq!(outcome, Err(Error::Index("switch: the index is 2, and there are 2 branches".into())));
}
