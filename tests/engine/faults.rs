//! Each kind of failure, at every point at which it can strike.

use crate::common::*;
use crate::embedding::Application;
use crate::memory::held;
use lazuli::{Array, Device, Error, Fault, Restriction, fori_loop, grad, scan, while_loop};

/// An update in place, then an upload, a scan and its gradient, a checked index, a replayed loop that reads its
/// condition, and a loop kernel that keeps its state.
fn work(gpu: &Device) -> Array {
    let mut start = gpu.linspace(-1.0, 1.0, 300) * 1;
    start.eval().unwrap();
    start.update(0, 0, &(start.slice(0, ..10) + 1));
    let gradient = grad(start, |start| {
        scan(start.clone(), Rng(1).array(gpu, &[3, 300]), |c, x| (c.sort(0) * x, c)).1.square().sum(..)
    });
    let grown = while_loop(gradient.take(&(gpu.arange(300) >> 1), 0), |x| x.max(..).less(20), |x| x.sort(0) * 1.5);
    while_loop(grown, |x| x.max(..).less(200), |x| x * 3)
}

/// Calls `attempt` with 0, 1, 2, ... until the fault comes too late to strike.
fn sweep(least: u64, attempt: impl Fn(u64) -> bool) {
    let points = (0..).take_while(|&spared| attempt(spared)).count() as u64;
    assert!(points >= least, "it could strike at only {points} points");
}

#[test]
fn after_any_failed_allocation_a_retry_gives_the_same_bits() {
    for gpu in [fresh(), like(Restriction::WebGpu), like(Restriction::Metal)] {
        let want = values(&work(&gpu));
        sweep(40, |spared| {
            let y = work(&gpu);
            gpu.trim().unwrap();
            let before = held(&gpu);
            gpu.inject(Some((Fault::OutOfMemory, spared))).unwrap();
            let outcome = y.eval_async();
            assert!(outcome.is_ok() || held(&gpu) == before, "{spared}: {before:?} became {:?}", held(&gpu));
            let outcome = outcome.and_then(|()| try_values(&y));
            gpu.inject(None).unwrap();
            assert!(matches!(outcome, Ok(_) | Err(Error::OutOfMemory { .. })), "{spared}: {outcome:?}");
            assert_eq!(try_values(&y).as_ref(), Ok(&want), "{spared}");
            outcome.is_err()
        });
        assert_eq!(held(&gpu), (0, 0, 0));
    }
}

#[test]
fn a_failed_allocation_loses_no_input_when_a_temporary_borrows_a_buffer() {
    let gpu = fresh();
    sweep(1, |spared| {
        gpu.trim().unwrap();
        let mut x = gpu.linspace(0.0, 1.0, 20_000) * 1;
        gpu.eval([&x, &(gpu.arange(60_000) + 1)]).unwrap();
        x.update(0, 0, &gpu.scalar(5.0f32).reshape([1]));
        // The temporary borrows the idle buffer, and the result then makes one of just the temporary's size.
        let y = x.reshape([200, 100]).cumsum(1).t().cumsum(1);
        gpu.inject(Some((Fault::OutOfMemory, spared))).unwrap();
        let outcome = gpu.eval([&x, &y]);
        gpu.inject(None).unwrap();
        assert_eq!(try_values(&x).map(|x| x[0]), Ok(5.0), "{spared}");
        outcome.is_err()
    });
}

#[test]
fn past_any_budget_a_retry_gives_the_same_bits() {
    let (gpu, want) = (fresh(), values(&work(gpu())));
    sweep(20, |room| {
        let y = work(&gpu);
        let before = held(&gpu);
        gpu.set_memory_budget(Some(256 * room));
        let outcome = y.eval();
        assert!(outcome.is_ok() || matches!(outcome, Err(Error::OutOfMemory { .. })) && held(&gpu) == before);
        gpu.set_memory_budget(None);
        assert_eq!(try_values(&y).as_ref(), Ok(&want), "{room}");
        outcome.is_err()
    });
}

/// Whether the fault struck. If it did, everything fails from then on, and otherwise the result is right.
fn is_fatal(gpu: &Device, fault: Fault, spared: u64, want: &[f64]) -> bool {
    let (y, earlier) = (work(gpu), gpu.arange(3) + 1);
    earlier.eval().unwrap();
    gpu.inject(Some((fault, spared))).unwrap();
    let outcome = try_values(&y);
    if let Ok(got) = outcome {
        assert_eq!(got, want, "{fault:?} after {spared}");
        return false;
    }
    let later = [y.eval(), earlier.to_vec::<i32>().map(drop), (&earlier * 2).eval(), gpu.trim()];
    for outcome in later.into_iter().chain([outcome.map(drop)]) {
        assert!(matches!(outcome, Err(Error::Device(_))), "{fault:?} after {spared}: {outcome:?}");
    }
    drop((y, earlier));
    assert_eq!(held(gpu), (0, 0, 0));
    true
}

#[test]
fn a_device_lost_at_any_submission_is_an_error() {
    let want = values(&work(gpu()));
    sweep(5, |spared| is_fatal(&fresh(), Fault::Lost, spared, &want));
    sweep(5, |spared| {
        let application = Application::new(|_| Default::default());
        let struck = is_fatal(&application.lend().unwrap(), Fault::Lost, spared, &values(&work(portable())));
        assert_eq!(application.calls()[0], 0);
        struck
    });
}

#[test]
fn a_long_evaluation_keeps_its_batches_in_order_and_can_lose_its_device_at_any() {
    sweep(8, |spared| {
        let gpu = fresh();
        let y = fori_loop(0..999, gpu.arange(REPLAYED), |step, x| x.flip(0) * 3 + step);
        let want = (0..999).fold(Vec::from_iter(0..REPLAYED as i32), |x: Vec<i32>, step| {
            x.iter().rev().map(|x| x.wrapping_mul(3).wrapping_add(step)).collect()
        });
        gpu.inject(Some((Fault::Lost, spared))).unwrap();
        let outcome = y.to_vec::<i32>();
        assert!(outcome == Ok(want) || matches!(outcome, Err(Error::Device(_))), "{spared}: {outcome:?}");
        outcome.is_err()
    });
}

#[test]
fn work_killed_at_any_dispatch_is_an_error() {
    let want = values(&work(gpu()));
    sweep(10, |spared| is_fatal(&like(Restriction::Metal), Fault::Killed, spared, &want));
    // Waiting finds it out too, without a read.
    let gpu = fresh();
    gpu.inject(Some((Fault::Killed, 0))).unwrap();
    assert!((gpu.arange(9) * 2).eval().is_err_and(|error| error.to_string().contains("watchdog")));
}

#[test]
fn a_copy_killed_at_any_point_is_an_error() {
    let want = values(&work(gpu()));
    sweep(10, |spared| is_fatal(&like(Restriction::Metal), Fault::KilledCopy, spared, &want));
    // Neither the first command of a device nor one of two uploads in a row has a kernel before it.
    for spared in 0..2 {
        let gpu = like(Restriction::Metal);
        gpu.inject(Some((Fault::KilledCopy, spared))).unwrap();
        let arrays = [1, 2].map(|x| gpu.from_vec(vec![x; 9], [9]));
        arrays.iter().for_each(|array| array.eval_async().unwrap());
        assert!(arrays[0].to_vec::<i32>().is_err_and(|error| error.to_string().contains("watchdog")));
    }
    let gpu = like(Restriction::Metal);
    let buffer = gpu.arange(9).to_buffer(lazuli::wgpu::BufferUsages::COPY_SRC).unwrap();
    let imported = || gpu.from_buffer(&buffer, 0, [9], lazuli::DType::I32).unwrap().sum(..).item::<i32>();
    assert!(gpu.from_buffer(&buffer, 2, [1], lazuli::DType::I32).is_err() && imported() == Ok(36));
    gpu.inject(Some((Fault::KilledCopy, 0))).unwrap();
    assert!(matches!(imported(), Err(Error::Device(_))));
}

#[test]
fn a_source_that_panics_is_an_error_and_no_update_is_applied_twice() {
    struct PanicsOnce(std::sync::Once);
    impl lazuli::Source for PanicsOnce {
        fn read(&self, _: u64, into: &mut [u8]) -> lazuli::Result<()> {
            if !self.0.is_completed() {
                self.0.call_once(|| ());
                panic!("not yet");
            }
            into.fill(0);
            Ok(())
        }
    }
    for steps in [3, 300] {
        let gpu = fresh();
        let x = gpu.arange(4) * 2;
        x.eval().unwrap();
        let y = fori_loop(0..steps, x, |_, x| changed(&x, |x| x.update(0, 0, &(x.slice(0, ..1) + 1))));
        let z = y + gpu.from_source(PanicsOnce(std::sync::Once::new()), [4], lazuli::DType::I32);
        let panicked = Error::Invalid("an array's `Source` panicked".into());
        assert_eq!(z.eval(), Err(panicked.clone()));
        let again = z.to_vec::<i32>();
        assert!(again == Ok(vec![steps, 2, 4, 6]) || again == Err(panicked), "{again:?}");
    }
}
