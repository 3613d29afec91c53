//! Scans, as one kernel and replayed.

use crate::common::host::rounded;
use crate::common::*;
use lazuli::{Array, DType, Device, LoopPath, Scan, scan, scan_n};
use std::collections::BTreeMap;

pub fn is_kernel(array: &Array) -> bool {
    matches!(array.device().plan([array]).unwrap().loops(), [LoopPath::Kernel { .. }])
}

fn both_paths() -> [&'static Device; 4] {
    [gpu(), unfused(), portable(), windowed()]
}

#[test]
fn rows_match_a_host_loop_in_both_directions_and_at_every_length() {
    for (device, (steps, reverse)) in both_paths()
        .into_iter()
        .flat_map(|device| [(0, false), (1, true), (33, false), (300, true), (161, false)].map(|case| (device, case)))
    {
        let mut rng = Rng(1);
        let (init, xs) = (rng.array(device, &[37]), rng.array(device, &[steps, 37]));
        let settings = if reverse { Scan::new().reverse() } else { Scan::new() };
        let (last, rows) = settings.run(init.clone(), xs.clone(), |c, x| ((&c * 0.5 + x).tanh(), c));
        assert_eq!(rows.shape(), [steps, 37]);
        let (got_rows, got_last) = (values(&rows), values(&last));

        let (mut carry, xs, mut want) = (values(&init), values(&xs), vec![0.0; steps * 37]);
        for t in (0..steps).map(|t| if reverse { steps - 1 - t } else { t }) {
            want[t * 37..][..37].copy_from_slice(&carry);
            carry = carry.iter().zip(&xs[t * 37..]).map(|(c, x)| (c * 0.5 + x).tanh()).collect();
        }
        assert_relative("rows", &got_rows, &want, 1e-6);
        assert_relative("carry", &got_last, &carry, 1e-6);
    }
}

#[test]
fn carries_can_be_structs_maps_and_lists() {
    struct State {
        position: Array,
        more: BTreeMap<String, Vec<Array>>,
    }
    lazuli::tree!(State { position, more });
    for device in both_paths() {
        let init = State {
            position: device.arange(3),
            more: [("pair".into(), vec![device.scalar(1), device.scalar(2)])].into(),
        };
        let (last, (firsts, nothing)) = scan_n(init, 3, |State { position, mut more }| {
            more.get_mut("pair").unwrap().swap(0, 1);
            let first = more["pair"][0].clone();
            (State { position: position + &first, more }, (first, None::<Array>))
        });
        assert_eq!((values(&last.position), values(&firsts)), (vec![5.0, 6.0, 7.0], vec![2.0, 1.0, 2.0]));
        assert_eq!((values(&last.more["pair"][1]), nothing.is_none()), (vec![1.0], true));
    }
}

#[test]
fn a_narrow_carry_rounds_at_every_step() {
    for (device, dtype) in
        both_paths().into_iter().flat_map(|device| [DType::F16, DType::BF16, DType::U8].map(|dtype| (device, dtype)))
    {
        let (_, rows) = scan_n(device.arange(5).astype(dtype) + 1, 9, |c| (&c * 3, c));
        let want = (0..45).map(|i| (0..i / 5).fold(f64::from(i % 5 + 1), |c, _| rounded(c * 3.0, dtype)));
        assert_exact(&dtype.to_string(), &values(&rows), &want.collect::<Vec<_>>());
    }
}

#[test]
fn a_body_that_reverses_or_updates_its_carry_leaves_held_arrays_alone() {
    for len in [300, REPLAYED] {
        let (gpu, end) = (fresh(), len as i32);
        let init = gpu.arange(len) + 0;
        init.eval().unwrap();
        let (reversed, ()) = scan_n(init.clone(), 3, |c| (c.flip(0) + 1, ()));
        assert_eq!(is_kernel(&reversed), len < REPLAYED);
        assert_eq!(reversed.to_vec::<i32>().unwrap(), Vec::from_iter((3..end + 3).rev()));
        assert_eq!(gpu.counters().copied_bytes, 0);

        let (sums, ()) = scan(init.clone(), gpu.arange(299), |mut c, t| {
            c.update(0, &t + 1, &(c.take(&t, 0) + c.take(&(&t + 1), 0)).reshape([1]));
            (c, ())
        });
        let want = (0..end).map(|i| if i < 300 { i * (i + 1) / 2 } else { i });
        assert_eq!(sums.to_vec::<i32>().unwrap(), Vec::from_iter(want));
        assert_eq!(init.to_vec::<i32>().unwrap(), Vec::from_iter(0..end));
        let copies = u64::from(len == REPLAYED);
        assert_eq!(gpu.counters().copied_bytes, copies * init.bytes(), "replay copies once, because `init` is held");
    }
}

#[test]
fn a_recurrent_layer_is_one_kernel_or_if_wide_one_dispatch_a_step() {
    for (width, dispatches) in [(33, 2), (64, 2), (100, 2), (264, 2), (1100, 21)] {
        let mut rng = Rng(2);
        let (w, xs) =
            (rng.array(gpu(), &[width, width]) / (width as f32).sqrt().max(16.0), rng.array(gpu(), &[20, 8, width]));
        w.eval().unwrap();
        let cell = |h: &Array, x: Array| (h.matmul(&w) + x).tanh();
        let start = gpu().zeros([8, width], DType::F32);
        let (_, rows) = scan(start.clone(), xs.clone(), |h, x| (cell(&h, x.clone()), cell(&h, x)));
        let rows_plan = gpu().plan([&rows]).unwrap();
        assert_eq!(rows_plan.dispatches(), dispatches, "with one for the first carry");
        let unrolled = (0..20).fold(start, |h, t| cell(&h, xs.at(0, t)));
        assert_relative("last row", &values(&rows.at(0, -1)), &values(&unrolled), 1e-5);

        let stored = w.t();
        stored.eval().unwrap();
        let layer = lazuli::nn::Linear { weight: stored.into(), bias: None };
        let cell = |h: &Array, x: Array| (layer.forward(h) + x).tanh();
        let (_, by_layer) =
            scan(gpu().zeros([8, width], DType::F32), xs.clone(), |h, x| (cell(&h, x.clone()), cell(&h, x)));
        assert_eq!(is_kernel(&by_layer), dispatches == 2, "a `Linear` layer gets the same loop");
        if dispatches == 2 {
            assert_eq!(gpu().plan([&by_layer]).unwrap().loops(), rows_plan.loops());
        }
        assert_relative("rows of a layer", &values(&by_layer), &values(&rows), 1e-5);
    }
}

#[test]
fn long_scalar_scans_take_few_dispatches_and_linear_memory() {
    let gpu = fresh();
    for steps in [200_000, 400_000] {
        let before = gpu.counters();
        let (_, rows) = scan_n(gpu.scalar(0), steps, |c| (&c + 1, c));
        assert_eq!(rows.to_vec::<i32>().unwrap(), Vec::from_iter(0..steps as i32));
        let used = gpu.counters() - before;
        assert!(used.dispatches <= 2 + steps as u64 / 30_000 && used.copied_bytes == 0, "{used:?}");
    }
    assert_eq!(scan_n(gpu.scalar(0), 10_000_000, |c| (c + 3, ())).0.item::<i32>(), Ok(30_000_000));
}
