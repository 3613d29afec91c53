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

#[test]
fn after_a_loop_that_takes_no_step_and_so_keeps_its_first_state() {
    let gpu = fresh();
    let runs_out = |&spared: &u64| {
        gpu.trim().unwrap();
        let mut x = gpu.linspace(0.0, 1.0, REPLAYED) * 1;
        // These leave buffers that the loop's state could borrow, and the temporaries after it too.
        let idle = [1, 2, 3].map(|number| gpu.arange(30_000) + number);
        gpu.eval(idle.iter().chain([&x])).unwrap();
        drop(idle);
        x.update(0, 0, &gpu.full([1], 5, DType::F32));
        let y = while_loop(&x * 2, |y| y.max(..).less(0), |y| y.flip(0) * summary(&y, 20, 20));
        let z = &y * summary(&y, 50, 3);
        drop(y);
        gpu.inject(Some((Fault::OutOfMemory, spared))).unwrap();
        let outcome = gpu.eval([&x, &z]);
        gpu.inject(None).unwrap();
        assert_eq!(try_values(&x).map(|x| x[0]), Ok(5.0), "{spared}");
        outcome.is_err()
    };
    assert!((0..).take_while(runs_out).count() > 0);
}

#[test]
fn a_carry_that_stays_in_its_buffer_is_not_given_room_for_a_copy() {
    let gpu = fresh();
    let [cache, table] = [1.0, 2.0].map(|scale| gpu.arange(50 * REPLAYED) * scale);
    gpu.eval([&cache, &table]).unwrap();
    gpu.set_memory_budget(Some(cache.bytes() * 5 / 2));
    let (cache, carried) = fori_loop(0..9, (cache, table.clone()), |step, (mut cache, table)| {
        cache.update(0, step, &(cache.slice(0, ..REPLAYED).flip(0) + table.slice(0, ..REPLAYED)).max(KeepDims(0)));
        (cache, table)
    });
    assert_eq!(gpu.eval([&cache, &(carried.max(..) + table.min(..))]), Ok(()));
}
