//! Running out of memory loses no input, however a loop's trips differ from those of its rehearsal.

use crate::common::*;
use lazuli::{Array, DType, Device, Error, Fault, KeepDims, cond, fori_loop, while_loop};

/// A number made of `x`, in so many `passes` that each have a temporary of `rows` hundreds.
fn summary(x: &Array, rows: usize, passes: usize) -> Array {
    (0..passes).fold(x.slice(0, ..rows * 100).reshape([rows, 100]), |x, _| x.cumsum(1).t()).max(..).tanh()
}

/// The state of a loop. Each array is a temporary, shared with others, an input that may be overwritten, or one that
/// may not, since it is put in `kept`.
fn first_state(rng: &mut Rng, start: &Array, kept: &mut Vec<Array>) -> Vec<Array> {
    let count = 2 + rng.below(6);
    let each = |number: usize| match rng.below(4) {
        0 => start + number,
        1 => start.clone(),
        kind => {
            let input = start.device().arange(REPLAYED) * 1.5 + number;
            input.eval().unwrap();
            kept.extend((kind == 2).then(|| input.clone()));
            input
        }
    };
    (0..count).map(each).collect()
}

/// Work on `x` that has a replayed loop in its middle, whose carries may change places.
fn looped(rng: &mut Rng, x: &Array, kept: &mut Vec<Array>) -> Array {
    let (gpu, start) = (x.device(), x.device().arange(REPLAYED) + summary(x, 50, 2));
    let (state, count) = (first_state(rng, &start, kept), gpu.scalar(0));
    // A step of many passes has its condition read each time, so it may not run at all.
    let (trips, passes, movement) = ([0, 1, 4, 5, 8][rng.below(5)], [1, 20][rng.below(2)], rng.below(5));
    let changed = |y: &Array| y.flip(0) * summary(y, 20, passes);
    let step = |(mut state, y): (Vec<Array>, Array)| {
        match movement {
            0 => state[0] = changed(&state[0]),
            1 => state[0] = start.clone(),
            2 => state[0].update(0, 0, &y.slice(0, ..1)),
            3 => {}
            _ => return (state, changed(&y)),
        }
        state.rotate_left(1);
        (state, changed(&y))
    };
    let first = (state, start.clone());
    let (mut state, y) = match rng.below(3) {
        0 => fori_loop(0..trips + 1, first, |_, both| step(both)),
        1 => while_loop((first, count), |(_, count)| count.less(trips), |(both, count)| (step(both), count + 1)).0,
        _ => cond(&count.less(trips), || step(first.clone()), || first.clone()),
    };
    state[0].update(0, 0, &x.slice(0, ..1));
    let scale = summary(&state.remove(0), [20, 170][rng.below(2)], 3);
    state.iter().fold(scale * y, |total, part| total + part).astype(DType::F16)
}

/// Whether the work of this `seed` ran out of memory, after `restrict` had made that short.
fn runs_out(gpu: &Device, seed: u64, restrict: impl Fn()) -> bool {
    let (mut rng, mut kept) = (Rng(seed), Vec::new());
    gpu.trim().unwrap();
    let mut x = gpu.linspace(0.0, 1.0, REPLAYED) * 1;
    // These leave buffers that temporaries can borrow.
    let idle = Vec::from_iter((0..rng.below(5)).map(|i| gpu.arange([9_000, 30_000, 90_000][rng.below(3)]) + i));
    gpu.eval(idle.iter().chain([&x])).unwrap();
    drop(idle);
    x.update(0, 0, &gpu.full([1], 5, DType::F32));
    let y = looped(&mut rng, &x, &mut kept);

    restrict();
    let outcome = gpu.eval([&x, &y]);
    gpu.inject(None).unwrap();
    gpu.set_memory_budget(None);
    assert!(matches!(outcome, Ok(()) | Err(Error::OutOfMemory { .. })), "seed {seed}: {outcome:?}");
    assert_eq!(try_values(&x).map(|x| x[0]), Ok(5.0), "seed {seed}");
    outcome.is_err()
}

#[test]
fn when_the_driver_refuses_a_buffer() {
    let gpu = fresh();
    for seed in 0..60 {
        let refuse_after = |spared| gpu.inject(Some((Fault::OutOfMemory, spared))).unwrap();
        assert!((0..).take_while(|&spared| runs_out(&gpu, seed, || refuse_after(spared))).count() > 0);
    }
}

#[test]
fn when_the_budget_is_spent() {
    let gpu = fresh();
    for seed in 60..90 {
        let limit = |steps: u64| gpu.set_memory_budget(Some(30_000 * steps));
        assert!((1..).take_while(|&steps| runs_out(&gpu, seed, || limit(steps))).count() > 0);
    }
}

/// Refuses each buffer in turn to the work that `build` makes of an updated array, beside `idle` larger buffers.
fn refuse_each_buffer(idle: usize, build: impl Fn(&Array) -> Vec<Array>) {
    let gpu = fresh();
    let runs_out = |&spared: &u64| {
        gpu.trim().unwrap();
        let mut x = gpu.linspace(0.0, 1.0, REPLAYED) * 1;
        x.eval().unwrap();
        gpu.eval(&Vec::from_iter((0..idle).map(|number| gpu.arange(30_000) + number))).unwrap();
        x.update(0, 0, &gpu.full([1], 5, DType::F32));
        let results = build(&x);
        gpu.inject(Some((Fault::OutOfMemory, spared))).unwrap();
        let outcome = gpu.eval(results.iter().chain([&x]));
        gpu.inject(None).unwrap();
        assert_eq!(try_values(&x).map(|x| x[0]), Ok(5.0), "{spared}");
        outcome.is_err()
    };
    assert!((0..).take_while(runs_out).count() > 0);
}

/// A replayed loop that takes no step, and so keeps its `first` state.
fn never_stepping(first: Array) -> Array {
    while_loop(first, |y| y.max(..).less(0), |y| y.flip(0) * summary(&y, 20, 20))
}

#[test]
fn when_a_loop_keeps_a_first_state_that_could_borrow_its_buffer() {
    refuse_each_buffer(3, |x| {
        let y = never_stepping(x * 2);
        vec![&y * summary(&y, 50, 3)]
    });
}

#[test]
fn when_a_loop_leaves_a_carry_with_an_input_that_is_then_updated() {
    let swapping = |first: Array| {
        let step = |_, (a, b, c): (Array, Array, Array)| (b, a.clone(), (c.flip(0) * a).tanh());
        let (a, _, c) = fori_loop(0..6, (first.clone(), &first + 1, &first + 2), step);
        (a, c)
    };
    let keeping = |first: Array| {
        let y = never_stepping(first);
        (y.clone(), y)
    };
    for looping in [swapping, keeping] {
        refuse_each_buffer(0, |x| {
            let mut input = x.device().linspace(1.0, 2.0, 40_000) * 2;
            input.eval().unwrap();
            let (carried, other) = looping(input.clone());
            input.update(0, 0, &(other.max(KeepDims(0)) + x.sum(..)));
            let a = (&input * (carried * input.max(..)).sum(..)).cumsum(0);
            let b = a.flip(0).cumsum(0);
            let c = (&b + &a).flip(0).cumsum(0);
            let d = (&c + &b).flip(0).cumsum(0);
            vec![input, a, b, c, d]
        });
    }
}

#[test]
fn carries_that_keep_or_swap_their_buffers_are_given_no_room_for_copies() {
    let gpu = fresh();
    let [cache, front, back, table] = [1.0, 2.0, 3.0, 4.0].map(|scale| gpu.arange(50 * REPLAYED) * scale);
    let total = gpu.arange(1) * 1.0;
    gpu.eval([&cache, &front, &back, &table, &total]).unwrap();
    gpu.set_memory_budget(Some(cache.bytes() * 9 / 2));
    let first = (cache, (front, back), table.clone(), total);
    let (cache, (front, back), carried, total) =
        fori_loop(0..9, first, |step, (mut cache, (mut front, back), table, total)| {
            let peak = (back.slice(0, ..REPLAYED).flip(0) + table.slice(0, ..REPLAYED)).max(KeepDims(0));
            cache.update(0, &step, &peak);
            front.update(0, &step, &peak);
            (cache, (back, front), table, total + peak)
        });
    assert_eq!(gpu.eval([&cache, &front, &back, &total, &(carried.max(..) + table.min(..))]), Ok(()));
}
