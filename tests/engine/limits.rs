//! Programs that would pass an adapter's limits on loops and workgroup memory if they were compiled as they stand.

use crate::common::*;
use crate::scans::is_kernel;
use lazuli::{Array, Attention, DType, Error, KeepDims, Options, Restriction, fori_loop, scan_n};

#[test]
fn operations_hide_no_loops_from_the_cap() {
    let total = fori_loop(0..30_000, gpu().scalar(0), |i, total| total + i.pow(2) % 3);
    assert_eq!(total.item::<i32>().unwrap(), 20_000);
    let divisor = gpu().scalar(7f32);
    let total = fori_loop(0..30_000, gpu().scalar(0f32), |_, total| total + 2f32.powi(120) % &divisor);
    assert_eq!(total.item::<f32>().unwrap(), 30_000.0);

    // The functions that every kernel may call are all that follows the entry point.
    let shader = gpu().plan([&gpu().arange(2).exp()]).unwrap().shaders().next().unwrap();
    let library = shader.split_once("fn main(").unwrap().1.lines().map(str::trim_start);
    let is_loop = |line: &&str| ["for ", "while ", "loop "].iter().any(|keyword| line.starts_with(keyword));
    assert_eq!(Vec::from_iter(library.filter(is_loop)), [""; 0]);
}

#[test]
fn many_short_inner_loops_count_toward_the_cap() {
    let once = |total: Array| fori_loop(0..1, total, |_, total| fori_loop(0..1, total, |_, total| total + 1));
    let total = fori_loop(0..5000, gpu().scalar(0), |_, total| (0..8).fold(total, |total, _| once(total)));
    assert!(is_kernel(&total));
    assert_eq!(total.item::<i32>().unwrap(), 40_000);
}

#[test]
fn long_chains_of_reductions_share_their_workgroup_memory() {
    for (device, count) in [(gpu(), 9), (portable(), 40), (&like(Restriction::Metal), 40)] {
        // The unit vectors of a Walsh basis, so that the exact result is known.
        let index = device.arange(2048);
        let parity = |bits: Array| (0..11).fold(device.scalar(0), |parity, bit| parity ^ (&bits >> bit & 1));
        let basis = Vec::from_iter((0..count).map(|row| (1 - 2 * parity(&index & row)) / 2048f32.sqrt()));
        device.eval(&basis).unwrap();
        let x = Rng(1).array(device, &[2048]);
        let rest = basis.iter().fold(x, |x, unit| &x - (&x * unit).sum(KeepDims(0)) * unit);
        rest.eval().unwrap();
        let overlaps = values(&lazuli::stack(&basis, 0).matmul(&rest));
        assert!(overlaps.iter().all(|overlap| overlap.abs() < 1e-5), "{overlaps:?}");
    }
}

#[test]
fn a_loop_kernel_with_many_carries_and_reductions_has_one_workgroup_array() {
    let start = vec![Rng(2).array(gpu(), &[2, 40]); 3];
    let step = |carries: Vec<Array>| {
        let spread = |x: Array| (0..12).fold(x.clone(), |sum, power| sum + (&x * power as f32).sin().mean(KeepDims(1)));
        (Vec::from_iter(carries.into_iter().map(|x| spread(x).tanh())), ())
    };
    let last = scan_n(start.clone(), 2, step).0;
    let plan = gpu().plan(&last).unwrap();
    assert!(plan.shaders().all(|shader| shader.matches("var<workgroup>").count() <= 1), "{plan}");
    assert_relative("the last carry", &values(&last[2]), &values(&step(step(start).0).0[2]), 1e-4);
}

#[test]
fn attention_over_very_many_keys_is_split_to_fit_the_cap() {
    let keys = 300_000;
    let (q, k) = (gpu().ones([1, 1, 16, 8], DType::F32), gpu().zeros([1, 1, keys, 8], DType::F32));
    let v = (gpu().arange(keys) % 4).astype(DType::F32).expand_dims(1).broadcast_to([1, 1, keys, 8]);
    assert_eq!(values(&q.attention(&k, &v, &Attention::new())), [1.5; 128]);
}

#[test]
fn a_chain_that_cannot_be_evaluated_is_not_planned_at_every_other_evaluation() {
    struct Broken;
    impl lazuli::Source for Broken {
        fn read(&self, _: u64, _: &mut [u8]) -> lazuli::Result<()> {
            Err(Error::Invalid("it is broken".into()))
        }
    }
    let gpu = fresh();
    let mut chain = Vec::from([gpu.from_source(Broken, [4], DType::F32)]);
    let mut extend = |count| (0..count).for_each(|_| chain.push(chain[chain.len() - 1].sin()));
    let other = || gpu.arange(3).exp().eval().unwrap();
    extend(200);
    other();
    let before = gpu.counters();
    for _ in 0..150 {
        extend(1);
        other();
    }
    assert_eq!((gpu.counters() - before).plans_created, 0);
    assert_eq!(chain[350].eval(), Err(Error::Invalid("it is broken".into())));
}

#[test]
fn the_sum_of_a_long_row_is_right_when_one_dispatch_cannot_do_it() {
    let few = |count| with(Options { max_workgroups: Some(count), ..Options::default() });
    for (gpu, len, sines) in [(few(5), 70_003, 1), (few(80), 300_000, 1), (like(Restriction::Metal), 1 << 22, 30)] {
        let (x, want) = (gpu.array(&vec![1f32; len], [len]), (0..sines).fold(1f64, |x, _| x.sin()) * len as f64);
        x.eval().unwrap();
        // The second time finds buffers that the first has used.
        for _ in 0..2 {
            let sum = (0..sines).fold(x.clone(), |x, _| x.sin()).sum(0);
            assert_relative("the sum", &values(&sum), &[want], 1e-4);
            assert_eq!(x.slice(0, ..30_001).sum(0).item::<f32>(), Ok(30_001.0));
        }
    }
}
