//! Mistakes panic with a clear message, and bad data is an error for just what depends on it.

use crate::common::*;
use lazuli::{Array, DType, Error, concatenate, scan, scan_n};

#[test]
fn shape_and_dtype_mistakes_name_the_operation_and_the_shapes() {
    let x = gpu().zeros([2, 3], DType::F32);
    let table: [(&dyn Fn() -> Array, &str); 13] = [
        (&|| &x + x.t(), "+: the shapes [2, 3] and [3, 2] do not broadcast"),
        (&|| x.matmul(&x), "matmul: f32[2, 3] cannot be multiplied by [2, 3]"),
        (&|| x.reshape([4, 2]), "reshape: f32[2, 3] does not fit the shape [4, 2]"),
        (&|| x.sum(2), "sum: f32[2, 3] has no axis 2"),
        (&|| x.slice(1, 2..5), "slice: 2..5 is outside axis 1 of f32[2, 3]"),
        (&|| x.slice(1, ..0).max(1), "max: a reduced axis of f32[2, 0] is empty"),
        (&|| x.take(&x, 0), "take: f32[2, 3] cannot be used as indices"),
        (&|| concatenate(&[&x, &x.t()], 0), "concatenate: f32[2, 3] and f32[3, 2] differ outside axis 0"),
        (&|| &x & &x, "& does not take f32"),
        (&|| x.astype(DType::U8) + 300, "+: 300 does not fit in u8"),
        (&|| x.astype(DType::U32) + x.astype(DType::I32), "+: no dtype holds both i32 and u32, so cast one"),
        (&|| &x + unfused().zeros([2, 3], DType::F32), "f32[2, 3] belongs to another device"),
        (&|| scan((), (x.clone(), x.t()), |(), (a, _)| ((), a)).1, "scan: `xs.1` is f32[3, 2], not 2 rows"),
    ];
    for (mistake, message) in table {
        assert_eq!(panic_message(mistake), message);
    }
    assert_eq!(
        panic_message(|| x.clone().update(1, 2, &x.slice(1, ..2))),
        "update: the start is 2, and must be below 2"
    );
    assert_eq!(panic_message(|| x.to_vec::<i32>()), "cannot read f32[2, 3] as i32: use `astype` first");
}

#[test]
fn tracers_cannot_be_read_or_escape() {
    let (gpu, mut escaped) = (fresh(), None);
    let (last, ()) = scan_n(gpu.arange(3), 2, |c| {
        assert_eq!((&c + 1).to_vec::<i32>(), Err(Error::Tracer));
        assert_eq!(gpu.arange(2).to_vec::<i32>(), Ok(vec![0, 1]));
        escaped = Some(c.clone());
        (c + 1, ())
    });
    let escaped = escaped.unwrap();
    assert!(panic_message(|| &escaped + 1).contains("was used outside it"));
    assert!(panic_message(|| scan_n(last.clone(), 2, |_| (escaped.clone(), ()))).contains("was used outside it"));
    assert_eq!((escaped.eval(), last.to_vec::<i32>()), (Err(Error::Tracer), Ok(vec![2, 3, 4])));
    drop((escaped, last));
    assert_eq!(gpu.memory().nodes, 0);
}

#[test]
fn a_bad_index_fails_its_dependants_on_every_read_and_nothing_else() {
    for gpu in [gpu(), unfused()] {
        let table = gpu.array(&[10, 20, 30], [3]);
        let indices = gpu.from_vec((0..1000).map(|t| if t == 777 { 3 } else { t % 3 }).collect(), [1000]);
        let (bad, ()) = scan(gpu.scalar(0), indices, |sum, i| (sum + table.take(&i, 0), ()));
        let good = table.take(&gpu.array(&[-1], [1]), 0);
        gpu.eval_async([&bad, &good]).unwrap();
        let child = &bad + 1;
        child.eval_async().unwrap();

        std::thread::scope(|scope| assert_eq!(scope.spawn(|| good.to_vec::<i32>()).join().unwrap(), Ok(vec![30])));
        let error = Error::Index("take: index 3 is outside an axis of size 3".into());
        for array in [&bad, &bad, &child, &(&child * &good)] {
            assert_eq!(array.to_vec::<i32>(), Err(error.clone()));
            assert_eq!(array.eval(), Err(error.clone()));
            assert_eq!(array.to_vec_async::<i32>().unwrap().wait(), Err(error.clone()));
        }
        assert_eq!((&table + &good).to_vec::<i32>(), Ok(vec![40, 50, 60]));
    }
}

#[test]
fn among_any_number_of_checks_only_the_bad_ones_fail() {
    let gpu = fresh();
    let table = gpu.arange(1000) * 2;
    // The second evaluation needs a larger status buffer while the first is still under way.
    let evaluations = [70, 600].map(|count| {
        let index = |at: i32| if at % 67 == 3 { 1000 + at } else { at };
        let taken = Vec::from_iter((0..count).map(|at| (index(at), table.take(&gpu.scalar(index(at)), 0))));
        gpu.eval_async(taken.iter().map(|(_, array)| array)).unwrap();
        let children = Vec::from_iter(taken.into_iter().map(|(index, array)| (index, array + 1)));
        gpu.eval_async(children.iter().map(|(_, array)| array)).unwrap();
        children
    });
    for (index, array) in evaluations.concat() {
        let error = Error::Index(format!("take: index {index} is outside an axis of size 1000"));
        assert_eq!(array.item::<i32>(), if index < 1000 { Ok(2 * index + 1) } else { Err(error) });
    }
}

#[test]
fn a_failure_follows_just_its_own_values_through_a_compiled_function_and_many_evaluations() {
    let table = gpu().arange(3);
    let swap = lazuli::compile(|(a, b): (Array, Array)| (b + 1, a + 1));
    let mut pair = (table.take(&gpu().scalar(2), 0), table.take(&gpu().scalar(3), 0));
    for _ in 0..1001 {
        pair = swap.call(pair);
        gpu().eval_async([&pair.0, &pair.1]).unwrap();
    }
    assert_eq!(pair.0.item::<i32>(), Err(Error::Index("take: index 3 is outside an axis of size 3".into())));
    assert_eq!(pair.1.item::<i32>(), Ok(1003));
}

#[test]
fn a_bad_index_is_still_found_after_a_trim() {
    let gpu = fresh();
    let table = gpu.arange(3) + 0;
    table.eval().unwrap();
    // Its buffers outlive the trim, and so does the bind group that names them.
    let good = table.take(&gpu.scalar(1), 0);
    good.eval().unwrap();
    gpu.trim().unwrap();
    drop(good);
    assert!(matches!(table.take(&gpu.scalar(3), 0).eval(), Err(Error::Index(_))));
}

#[test]
fn positions_from_data_are_checked() {
    let (mut x, start) = (gpu().zeros([1, 1, 4, 8], DType::F32), gpu().array(&[5], [1]));
    let attended = x.attention(&x, &x, &lazuli::Attention::new().length(&start));
    assert_eq!(attended.eval(), Err(Error::Index("attention: the length is 5, and must be below 5".into())));
    x.update(2, -start, &x.slice(2, ..2));
    assert_eq!(x.eval(), Err(Error::Index("update: the start is -5, and must be below 3".into())));
}

#[test]
fn what_cannot_fit_is_refused_before_anything_is_allocated() {
    let gpu = fresh();
    let (_, rows) = scan_n(gpu.linspace(0.0, 1.0, 1_000_000), 1_000_000, |c| (&c * 0.5, c));
    let product = gpu.ones([104, 21], DType::F32).matmul(gpu.ones([21, 21_000_000], DType::F32));
    for array in [rows, product] {
        assert!(matches!(array.eval(), Err(Error::Limit(_))));
    }
    assert_eq!(gpu.counters().buffers_created, 0);
}

#[test]
fn a_source_that_fails_can_be_tried_again() {
    struct Flaky(std::sync::atomic::AtomicBool);
    impl lazuli::Source for Flaky {
        fn read(&self, _: u64, into: &mut [u8]) -> lazuli::Result<()> {
            into.fill(1);
            if self.0.swap(true, std::sync::atomic::Ordering::Relaxed) {
                Ok(())
            } else {
                Err(Error::Invalid("not yet".into()))
            }
        }
    }
    let gpu = fresh();
    let mut x = gpu.arange(4) + 0;
    x.eval().unwrap();
    x.update(0, 0, &(x.slice(0, ..1) + 5));
    let y = x + gpu.from_source(Flaky(false.into()), [4], DType::U8);
    assert_eq!(y.eval(), Err(Error::Invalid("not yet".into())));
    // The update had already been written, so the old value is gone. It must not be applied twice.
    assert_eq!(y.eval(), Err(Error::Invalid("not yet".into())));
    let z = gpu.from_source(Flaky(false.into()), [4], DType::U8) + 1;
    assert!(z.eval().is_err());
    assert_eq!(z.to_vec::<u8>(), Ok(vec![2; 4]));
}

mod properties {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(cases(8))]

        /// Each array is followed on the host, where one that depends on a bad index has no value.
        #[test]
        fn just_what_depends_on_a_bad_index_fails(seed: u64) {
            let (gpu, mut rng) = (gpu(), Rng(seed));
            let table = gpu.arange(16);
            let mut held = Vec::from_iter((0..6).map(|value| (gpu.array(&[value], [1]), Some(value))));
            for _ in 0..40 {
                let ((a, x), (b, y)) = (rng.pick(&held), rng.pick(&held));
                let both = |join: fn(i32, i32) -> i32| Some(join(x?, y?));
                let made = match rng.below(5) {
                    0 | 1 => (table.take(&(a + 7), 0), x.map(|x| x + 7).filter(|&x| x < 16)),
                    2 => ((a + b) & 15, both(|x, y| (x + y) & 15)),
                    3 => (scan_n(a, 3, |c| ((c + &b) & 15, ())).0, both(|x, y| (x + 3 * y) & 15)),
                    _ => (changed(&a, |a| a.update(0, 0, &b)), both(|_, y| y)),
                };
                held.push(made);
                match rng.below(6) {
                    0 => gpu.eval_async(held.iter().rev().step_by(2).map(|each| &each.0)).unwrap(),
                    1 => drop(held.swap_remove(rng.below(held.len()))),
                    _ => {}
                }
            }
            for (array, want) in held {
                match array.item::<i32>() {
                    Err(Error::Index(_)) => prop_assert_eq!(None, want),
                    got => prop_assert_eq!(Some(got.unwrap()), want),
                }
            }
        }
    }
}
