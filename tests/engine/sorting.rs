//! Sorting, searching, running sums, scatters and small linear algebra.

use crate::common::host::Host;
use crate::common::*;
use lazuli::{Array, DType, Error, Side, grad, vmap};

/// NumPy's order: NaN last, and the zeros equal.
fn order(a: &f64, b: &f64) -> std::cmp::Ordering {
    a.partial_cmp(b).unwrap_or(a.is_nan().cmp(&b.is_nan()))
}

#[test]
fn sorts_are_stable_with_nan_last() {
    let mut rng = Rng(1);
    let cases = [
        (3, 1, DType::F32),
        (700, 5, DType::F16),
        (4, 1024, DType::I32),
        (3, 1025, DType::U8),
        (1, 150_001, DType::F32),
        (2, 0, DType::F32),
        (2, 40, DType::Bool),
    ];
    for (rows, len, dtype) in cases {
        let special = if dtype.is_float() {
            [f64::NAN, -f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0, 0.0]
        } else {
            [0.0; 6]
        };
        let host = Host::from_fn(&[rows, len], dtype, |_| {
            if rng.below(10) == 0 { rng.pick(&special) } else { rng.below(5000) as f64 - 2500.0 }
        });
        let x = host.upload(gpu()).t();
        let arranged = |compare: &dyn Fn(&f64, &f64) -> std::cmp::Ordering, k: usize| -> (Vec<f64>, Vec<f64>) {
            let each = host.data.chunks(len.max(1)).flat_map(|row| {
                let mut pairs: Vec<(f64, f64)> = row.iter().zip(0..).map(|(&x, i)| (x, f64::from(i))).collect();
                pairs.sort_by(|a, b| compare(&a.0, &b.0));
                pairs.into_iter().take(k)
            });
            each.unzip()
        };
        let (what, ascending, k) = (format!("{x:?}"), arranged(&order, len), len.min(7));
        assert_exact(&what, &values(&x.sort(0).t()), &ascending.0);
        assert_exact(&what, &values(&x.argsort(0).t()), &ascending.1);
        let (top, descending) = (x.t().top_k(k, -1), arranged(&|a, b| order(b, a), k));
        assert_exact(&what, &values(&top.0), &descending.0);
        assert_exact(&what, &values(&top.1), &descending.1);

        let wanted = Host::from_fn(&[rows, 50], dtype, |_| {
            if rng.below(3) == 0 { rng.pick(&special) } else { rng.below(5200) as f64 - 2600.0 }
        });
        for side in [Side::Left, Side::Right] {
            let before = |a: &f64, b: f64| if side == Side::Left { order(a, &b).is_lt() } else { order(a, &b).is_le() };
            let want = Host::from_fn(&wanted.shape, DType::I32, |at| {
                ascending.0[at[0] * len..][..len].partition_point(|a| before(a, wanted.get(at))) as f64
            });
            assert_exact(&what, &values(&x.t().sort(1).searchsorted(&wanted.upload(gpu()), side)), &want.data);
        }
    }
}

#[test]
fn running_sums_along_any_axis() {
    let mut rng = Rng(2);
    for (shape, dtype) in [
        ([300, 7, 2], DType::F32),
        ([2, 1025, 3], DType::I32),
        ([1, 5000, 1], DType::Bool),
        ([3, 2049, 1], DType::BF16),
        ([2, 0, 2], DType::U8),
    ] {
        let host = Host::from_fn(&shape, dtype, |_| rng.below(9) as f64 - 4.0);
        let sums = host.upload(gpu()).cumsum(1);
        let want = Host::from_fn(&shape, sums.dtype(), |at| (0..=at[1]).map(|i| host.get(&[at[0], i, at[2]])).sum());
        assert_exact(&format!("{sums:?}"), &values(&sums), &want.data);
    }
    let mut x = gpu().ones([3000], DType::F32);
    x.update(0, 1500, &gpu().array(&[f32::INFINITY, 1.0, f32::NAN], [3]));
    let want = Vec::from_iter((0..3000).map(|i| {
        if i < 1500 {
            f64::from(i + 1)
        } else if i < 1502 {
            f64::INFINITY
        } else {
            f64::NAN
        }
    }));
    assert_exact("special values", &values(&x.cumsum(0)), &want);
}

#[test]
fn running_sums_of_weights_never_fall_and_zeros_change_nothing() {
    let mut rng = Rng(3);
    let weight = |(i, x): (usize, f32)| if x < 0.0 || i / 3000 % 4 == 1 { 0.0 } else { (-20.0 * x).exp() };
    let weights: Vec<f32> = rng.floats(2_500_000).into_iter().enumerate().map(weight).collect();
    let sums = values(&gpu().array(&weights, [weights.len()]).cumsum(0));
    let mut exact = f64::from(weights[0]);
    for (i, pair) in sums.windows(2).enumerate() {
        exact += f64::from(weights[i + 1]);
        assert!(
            pair[1] >= pair[0]
                && (weights[i + 1] > 0.0 || pair[1] == pair[0])
                && (pair[1] - exact).abs() <= 2e-6 * exact,
            "at {i}: {pair:?}"
        );
    }
}

#[test]
fn taking_putting_and_adding_with_repeated_indices() {
    let mut rng = Rng(4);
    for (device, dtype, count) in [
        (gpu(), DType::F32, 2500),
        (gpu(), DType::I32, 1),
        (portable(), DType::F16, 37),
        (gpu(), DType::U8, 9),
        (gpu(), DType::F32, 0),
    ] {
        let mut small = |shape: &[usize], dtype, limit: usize, low: f64| {
            Host::from_fn(shape, dtype, |_| rng.below(limit) as f64 + low)
        };
        let (x, updates, along) = (
            small(&[2, 11, 3], dtype, 9, 0.0),
            small(&[2, count, 3], dtype, 9, 0.0),
            small(&[2, count, 3], DType::I32, 16, -8.0),
        );
        let (flat, place) = (small(&[count], DType::I32, 16, -8.0), |index: f64| index.rem_euclid(11.0) as usize);

        let taken = Host::from_fn(&along.shape, dtype, |at| x.along(at, 1, place(along.get(at))));
        assert_exact("take", &values(&x.upload(device).take_along_axis(&along.upload(device), 1)), &taken.data);

        let last = |at: &[usize]| (0..count).rfind(|&i| place(along.along(at, 1, i)) == at[1]);
        let (mut put, want) = (
            x.upload(device),
            Host::from_fn(&x.shape, dtype, |at| last(at).map_or(x.get(at), |i| updates.along(at, 1, i))),
        );
        put.put_along_axis(&along.upload(device), &updates.upload(device), 1);
        assert_exact("put", &values(&put), &want.data);

        let total = |at: &[usize]| {
            (0..count).filter(|&i| place(flat.data[i]) == at[1]).map(|i| updates.along(at, 1, i)).sum::<f64>()
        };
        let mut added = x.upload(device);
        added.scatter_add(&flat.upload(device), &updates.upload(device), 1);
        assert_exact("add", &values(&added), &Host::from_fn(&x.shape, dtype, |at| x.get(at) + total(at)).data);
    }
}

#[test]
fn rows_with_indices_of_their_own_are_each_sorted_by_themselves() {
    let mut rng = Rng(5);
    // Few of the places are used, so that segments span whole blocks.
    for (gpu, places, count) in [(gpu(), 7, 5), (gpu(), 900, 150), (portable(), 40, 1500), (gpu(), 6000, 2100)] {
        for ([outer, inner], index_sides) in [([5, 1], [5, 1]), ([3, 4], [3, 1]), ([3, 4], [1, 4]), ([1, 6], [1, 6])] {
            let indices =
                Host::from_fn(&[index_sides[0], count, index_sides[1]], DType::I32, |_| rng.below(3) as f64 * 3.0);
            let cotangent = Host::from_fn(&[outer, count, inner], DType::F32, |_| rng.below(9) as f64);
            let (x, on_gpu) = (gpu.zeros([outer, places, inner], DType::F32), indices.upload(gpu));
            let sums = lazuli::vjp(x, |x| x.take_along_axis(&on_gpu, 1)).1.call(cotangent.upload(gpu));
            let plan = gpu.plan([&sums]).unwrap().to_string();
            assert!(inner > 1 || count > 2048 || !plan.contains("merge"), "{plan}");

            let mut want = vec![0.0; sums.size()];
            for (i, term) in cotangent.data.iter().enumerate() {
                let at = [i / inner / count, i / inner % count, i % inner];
                want[(at[0] * places + indices.get(&at) as usize) * inner + at[2]] += term;
            }
            assert_exact(&plan, &values(&sums), &want);

            let by_lane =
                |x: &Array| x.broadcast_to([outer, count, inner]).swap_axes(1, 2).reshape([outer * inner, count]);
            let lanes = lazuli::vmap((by_lane(&on_gpu), by_lane(&cotangent.upload(gpu))), |(indices, terms)| {
                changed(&gpu.zeros([places], DType::F32), |sums| sums.scatter_add(&indices, &terms, 0))
            });
            assert_exact("lanes", &values(&lanes.reshape([outer, inner, places]).swap_axes(1, 2)), &want);
        }
    }
}

#[test]
fn many_values_for_few_places_are_summed_in_pieces_that_are_never_merged() {
    let mut rng = Rng(6);
    for (gpu, [outer, places, inner], count) in [(gpu(), [1, 130, 1], 50_001), (portable(), [2, 3, 5], 8192)] {
        let indices = Vec::from_iter((0..count).map(|_| rng.below(places).min(rng.below(places)) as u32));
        let terms = Host::from_fn(&[outer, count, inner], DType::F32, |_| rng.below(9) as f64);
        let mut sums = gpu.ones([outer, places, inner], DType::F32);
        sums.scatter_add(&gpu.array(&indices, [count]), &terms.upload(gpu), 1);
        let (plan, mut want) = (gpu.plan([&sums]).unwrap().to_string(), vec![1.0; sums.size()]);
        assert!(!plan.contains("merge"), "{plan}");
        for (i, term) in terms.data.iter().enumerate() {
            want[(i / inner / count * places + indices[i / inner % count] as usize) * inner + i % inner] += term;
        }
        assert_exact(&plan, &values(&sums), &want);
    }
}

#[test]
fn a_replayed_loop_sorts_indices_from_outside_only_once() {
    for places in [REPLAYED, 9 * REPLAYED] {
        let [from, to] = [7, 11].map(|factor| gpu().arange(20_000) * factor % 3000 * 5);
        let step = |x: Array| changed(&(&x * 2), |sums| sums.scatter_add(&to, &x.take(&from, 0), 0)) % 7;
        let start = (gpu().arange(places) % 5).astype(DType::F32);
        let looped = lazuli::fori_loop(0..3, start.clone(), |_, x| step(x));
        let plan = gpu().plan([&looped]).unwrap().to_string();
        let (before, body) = plan.split_once("for 0..3").unwrap();
        assert!(before.contains("dispatch sort") && !body.contains("dispatch sort"), "{plan}");
        assert_eq!(values(&looped), values(&step(step(step(start)))));
    }
}

#[test]
fn scatters_are_in_place_and_checked() {
    let gpu = fresh();
    let mut counts = gpu.zeros([10], DType::I32);
    for _ in 0..3 {
        counts.scatter_add(&(gpu.arange(100_000) % 10), &gpu.scalar(1), 0);
        counts.put_along_axis(&gpu.array(&[0, 0], [2]), &gpu.array(&[5, 6], [2]), 0);
        counts.eval().unwrap();
    }
    assert_eq!((&values(&counts)[..2], gpu.counters().copied_bytes), (&[6.0, 30_000.0][..], 0));
    counts.scatter_add(&gpu.array(&[1, 10], [2]), &gpu.scalar(1), 0);
    assert_eq!(counts.eval(), Err(Error::Index("scatter_add: index 10 is outside an axis of size 10".into())));
}

#[test]
fn variance_and_logsumexp() {
    let x = gpu().array(&[1000.0f32, 1001.0, 1002.0, 1005.0], [4]);
    assert_eq!((values(&x.var(.., 0)), x.var(0, 1).item::<f32>()), (vec![3.5], Ok(14.0 / 3.0)));
    let (low, high) = (f32::NEG_INFINITY, f32::INFINITY);
    let rows = gpu().array(&[1000.0, 1000.0, low, low, low, 2.0, high, 1.0, f32::NAN, 1.0], [5, 2]);
    assert_relative(
        "logsumexp",
        &values(&rows.logsumexp(1)),
        &[1000.0 + 2f64.ln(), low.into(), 2.0, high.into(), f64::NAN],
        1e-7,
    );
    assert_relative("log_softmax", &values(&x.log_softmax(0).exp()), &values(&x.softmax(0)), 1e-6);
    assert_exact("clip", &values(&rows.clip(0, 5).at(1, 0)), &[5.0, 0.0, 0.0, 5.0, f64::NAN]);
}

#[test]
fn cholesky_and_solve_undo_products() {
    let mut rng = Rng(5);
    for n in [1, 3, 12] {
        let (a, x) = (rng.array(gpu(), &[5, n, n]), rng.array(gpu(), &[n, 2]));
        let definite = a.matmul(a.t()) + gpu().eye(n, DType::F32);
        let l = definite.cholesky();
        assert_relative("cholesky", &values(&l.matmul(l.t())), &values(&definite), 2e-6);
        assert!(values(&l).iter().enumerate().all(|(i, &x)| x == 0.0 || i % n <= i / n % n));
        // The first entry is 0 unless the rows are exchanged.
        let shuffled = if n > 1 { l.t().flip(1) } else { l };
        assert_relative(
            "solve",
            &values(&shuffled.solve(&shuffled.matmul(&x))),
            &values(&x.broadcast_to([5, n, 2])),
            2e-5,
        );
    }
    assert!(values(&gpu().array(&[1.0f32, 2.0, 2.0, 1.0], [2, 2]).cholesky())[3].is_nan());
}

#[test]
fn gradients_of_sorts_sort_only_once() {
    let (mut rng, rows, len) = (Rng(9), 7, 40);
    let orders = Vec::from_iter((0..rows).flat_map(|_| rng.permutation(len)).map(|rank| rank as f32));
    let (x, ranks) = (gpu().array(&orders, [rows, len]), gpu().arange(len));
    let gradient = grad(x.clone(), |x| (x.sort(1) * &ranks).sum(..));
    assert_eq!(gpu().plan([&gradient]).unwrap().to_string().matches("sort").count(), 1);
    assert_eq!(gradient.to_vec::<f32>().unwrap(), orders);

    // Every lane picks the same two elements of what they share.
    let (first, shifts) = (x.at(0, 0), gpu().arange(3).astype(DType::F32));
    let gradient = grad(first, |first| vmap(shifts, |shift| (&first + shift).top_k(2, 0).0).sum(..));
    let want = Vec::from_iter(orders[..len].iter().map(|&rank| if rank >= len as f32 - 2.0 { 3.0 } else { 0.0 }));
    assert_eq!(values(&gradient), want);
}
