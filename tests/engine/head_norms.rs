//! The attention of one token, which works out the norms of its queries and of its new keys itself.

use crate::common::*;
use lazuli::{Array, Attention, DType, Device, Options, Restriction, Rope, fori_loop};

#[derive(Clone, Copy, Debug)]
struct Case {
    heads: usize,
    kv_heads: usize,
    dim: usize,
    capacity: usize,
    /// Where the new key goes, and how many keys are then valid.
    place: usize,
    len: usize,
    dtype: DType,
}

/// Rotated queries, and a cache whose new keys have been normalized and rotated too. The old ones there are NaN.
fn operands(device: &Device, case: Case) -> [Array; 3] {
    let (Case { heads, kv_heads, dim, capacity, place, dtype, .. }, mut rng) = (case, Rng(4));
    let [queries, new_keys] = [heads, kv_heads].map(|count| (rng.array(device, &[1, count, 1, dim]) * 3).astype(dtype));
    let [mut keys, values] = [(); 2].map(|()| rng.array(device, &[1, kv_heads, capacity, dim]).astype(dtype));
    keys.update(2, place, &device.full([1, 1, 1, 1], f32::NAN, dtype));
    let (weight, rope) = (rng.array(device, &[dim]) + 1, Rope::new(device, dim, 100.0, 1.0));
    device.eval([&queries, &new_keys, &keys, &values, &weight]).unwrap();
    let placed = |x: &Array| x.rms_norm(Some(&weight), 1e-6).rope(&rope, 5);
    keys.update(2, device.scalar(place as u32), &placed(&new_keys));
    [placed(&queries), keys, values]
}

/// Checks `results` against those of a device that fuses nothing, and gives their plan.
fn check(case: Case, results: impl Fn([Array; 3]) -> Vec<Array>) -> String {
    let want = results(operands(unfused(), case));
    let tolerance = if case.dtype == DType::F32 { 1e-5 } else { 0.5f64.powi(6) };
    let devices = [like(Restriction::VaryingSubgroups), unrestricted(Options::default())];
    let [_, plan] = devices.map(|device| {
        let got = results(operands(&device, case));
        let plan = device.plan(&got).unwrap().to_string();
        device.eval(&got).unwrap();
        for (got, want) in got.iter().zip(&want) {
            assert_relative(&format!("{case:?}"), &values(got), &values(want), tolerance);
        }
        plan
    });
    plan
}

const SMALL: Case = Case { heads: 4, kv_heads: 2, dim: 16, capacity: 48, place: 20, len: 21, dtype: DType::F32 };

#[test]
fn attention_norms_its_queries_and_writes_its_new_keys() {
    let cases = [
        SMALL,
        Case { heads: 1, kv_heads: 1, dim: 8, place: 0, len: 1, ..SMALL },
        // The new key may be anywhere, also past the valid ones.
        Case { heads: 3, kv_heads: 3, dim: 40, place: 3, dtype: DType::F16, ..SMALL },
        Case { dim: 64, place: 47, dtype: DType::BF16, ..SMALL },
        // The keys are split, and several queries share a workgroup.
        Case { heads: 6, dim: 24, capacity: 4200, place: 4100, len: 4101, ..SMALL },
    ];
    for case in cases {
        let plan = check(case, |[queries, keys, values]| {
            let settings = Attention::new().causal().length(queries.device().scalar(case.len as u32));
            vec![queries.attention(&keys, &values, &settings), keys]
        });
        assert!(!plan.contains("reduce"), "{case:?}: {plan}");
    }
}

#[test]
fn a_new_key_may_be_in_any_page() {
    for place in [2, 20, 35] {
        let plan = check(Case { place, ..SMALL }, |[queries, keys, values]| {
            let pages = queries.device().array(&[2u32, 0], [1, 2]);
            let settings = Attention::new().pages(&pages, 16).length(25).window(23);
            vec![queries.attention(&keys, &values, &settings), keys]
        });
        assert!(!plan.contains("reduce"), "{plan}");
    }
}

#[test]
fn queries_and_keys_that_have_other_uses_are_right() {
    fn attend(queries: &Array, keys: &Array, values: &Array) -> Array {
        queries.attention(keys, values, &Attention::new())
    }
    let cases: [fn([Array; 3]) -> Vec<Array>; 6] = [
        |[q, k, _]| vec![attend(&q, &k, &k)],
        |[q, k, v]| vec![attend(&q, &k, &v), q],
        |[q, k, v]| vec![attend(&q, &k, &v) + &q],
        |[q, k, v]| vec![attend(&q, &k, &v) + k.slice(1, ..1).slice(2, 20..21)],
        |[q, k, v]| vec![attend(&q, &k, &(v + k.mean(..)))],
        |[q, k, v]| vec![attend(&attend(&q, &k, &v).rms_norm(None, 1e-6), &k, &v)],
    ];
    for case in cases {
        check(SMALL, case);
    }
}

#[test]
fn a_loop_that_attends_from_one_row_and_writes_the_next_copies_nothing() {
    let (gpu, mut rng) = (fresh(), Rng(2));
    let [keys, values] = [(); 2].map(|()| rng.array(&gpu, &[1, 2, 48, 16]));
    let step = |i: Array, mut states: Array| {
        let queries = states.take(&i, 0).reshape([1, 4, 1, 16]).rms_norm(None, 1e-5);
        states.update(0, &i + 1, &queries.attention(&keys, &values, &Attention::new()).reshape([1, 64]));
        states
    };
    fori_loop(0..20, rng.array(&gpu, &[100, 64]), step).eval().unwrap();
    assert_eq!(gpu.counters().copied_bytes, 0);
}
