//! Small kernels that share a dispatch.

use crate::common::{Rng, *};
use lazuli::{Array, DType, Device, Error, KeepDims, Options, Restriction};

/// Seven kernels of different sizes and kinds, of which none needs another. The sums of long rows are taken in runs,
/// whose totals a second dispatch adds up. The values are whole numbers, so every order of summation is exact.
fn independent_results(gpu: &Device) -> Vec<Array> {
    let mut rng = Rng(4);
    let mut whole = |shape: &[usize]| (rng.array(gpu, shape) * 8).round();
    let inputs = [&[30_001][..], &[70_003], &[37, 90], &[50, 21], &[1003], &[7], &[9, 33]].map(&mut whole);
    gpu.eval(&inputs).unwrap();
    let [a, b, c, d, e, f, mut cache] = inputs;
    cache.update(0, 4, &gpu.arange(33).astype(DType::F32).expand_dims(0));
    vec![a.sum(0), b.abs().sum(0), &c - c.max(KeepDims(1)), d.sum(0), e.greater(0), (f * 2).astype(DType::F16), cache]
}

#[test]
fn kernels_of_any_size_share_a_dispatch_and_are_cut_to_any_limit() {
    let want = Vec::from_iter(independent_results(unfused()).iter().map(values));
    let cases = [
        (Options::default(), 2..=2),
        (Options { guarded: true, ..Options::default() }, 2..=2),
        (Options { restriction: Some(Restriction::WebGpu), ..Options::default() }, 2..=4),
        (Options { max_workgroups: Some(80), ..Options::default() }, 2..=4),
        (Options { max_binding_bytes: Some(1 << 16), ..Options::default() }, 2..=20),
    ];
    for (options, expected) in cases {
        let gpu = unrestricted(options.clone());
        // The second time finds buffers that the first has used.
        for _ in 0..2 {
            let got = independent_results(&gpu);
            let plan = gpu.plan(&got).unwrap();
            assert!(expected.contains(&plan.dispatches()), "{options:?}\n{plan}");
            gpu.eval(&got).unwrap();
            got.iter().zip(&want).for_each(|(got, want)| assert_exact("a result", &values(got), want));
        }
    }
}

#[test]
fn a_small_kernel_moves_past_a_large_one_in_either_direction() {
    let (gpu, mut rng) = (unrestricted(Options::default()), Rng(5));
    let (x, row) = (rng.array(&gpu, &[40, 50]), rng.array(&gpu, &[300]));
    gpu.eval([&x, &row]).unwrap();
    // The second sum can run before the sort that needs the first, and the first can wait for a sum that needs a sort.
    let rises = [x.sum(0).argsort(0), row.sum(0)];
    assert_eq!(gpu.plan(&rises).unwrap().dispatches(), 2);
    let waits = [row.sum(0), x.argsort(1).sum(0)];
    assert_eq!(gpu.plan(&waits).unwrap().dispatches(), 2);
    gpu.eval(&waits).unwrap();
    assert_eq!(values(&waits[1]).iter().sum::<f64>(), 40.0 * 49.0 * 25.0);
    assert_relative("the sum", &values(&waits[0]), &[values(&row).iter().sum()], 1e-4);
}

#[test]
fn an_update_stays_after_the_readers_of_its_array_and_so_in_place() {
    let gpu = unrestricted(Options::default());
    let (mut x, other) = (gpu.arange(600).reshape([20, 30]), gpu.arange(77));
    gpu.eval([&x, &other]).unwrap();
    let (first, sums) = (other.sum(0), x.sum(0));
    x.update(0, 3, &gpu.zeros([1, 30], DType::I32));
    let before = gpu.counters();
    gpu.eval([&first, &sums, &x]).unwrap();
    let used = gpu.counters() - before;
    assert_eq!((used.dispatches, used.copied_bytes), (2, 0));
    assert_eq!((values(&sums)[0], values(&x)[90]), (5700.0, 0.0));
}

#[test]
fn a_bad_index_fails_only_the_kernel_that_has_it() {
    let gpu = unrestricted(Options::default());
    let (table, indices) = (gpu.arange(10), gpu.array(&[1, 12, 3], [3]));
    gpu.eval([&table, &indices]).unwrap();
    let (bad, good) = (table.take(&indices, 0), table.sum(0));
    assert_eq!(gpu.plan([&bad, &good]).unwrap().dispatches(), 1);
    assert!(matches!(gpu.eval([&bad, &good]), Err(Error::Index(_))));
    assert_eq!(good.item::<i32>(), Ok(45));
}

#[test]
fn small_kernels_on_large_arrays_do_not_hold_them_all_at_once() {
    const LEN: usize = 1 << 20;
    /// The sum of the first four elements of an array of `LEN` ones, which has to be uploaded or copied.
    type Case = fn(&Device, &Array) -> Array;
    let cases: [Case; 2] = [
        |gpu, _| gpu.array(&vec![1f32; LEN], [LEN]).slice(0, ..4).sum(0),
        |gpu, shared| changed(shared, |it| it.update(0, 9, &gpu.zeros([1], DType::F32))).slice(0, ..4).sum(0),
    ];
    for (number, case) in cases.into_iter().enumerate() {
        let gpu = unrestricted(Options::default());
        let shared = [(); 8].map(|()| gpu.array(&vec![1f32; LEN], [LEN]));
        gpu.eval(&shared).unwrap();
        let sums = shared.each_ref().map(|shared| case(&gpu, shared));
        gpu.reset_peak();
        let before = gpu.memory().live_bytes;
        gpu.eval(&sums).unwrap();
        let arrays = (gpu.memory().peak_bytes - before) / (4 * LEN as u64);
        assert!(arrays <= 4, "case {number} held {arrays} large arrays");
        sums.iter().for_each(|sum| assert_eq!(sum.item::<f32>(), Ok(4.0)));
    }
}
