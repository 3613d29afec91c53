//! The kernels that only large arrays get: wide and tiled maps, running totals of columns, joined reductions, and
//! top-k.

use crate::common::host::rounded;
use crate::common::*;
use lazuli::{Array, DType, Device, KeepDims, Options};

/// Small whole numbers without a short period.
fn number(position: usize) -> f64 {
    (position % 1009 * (position % 997) % 13) as f64
}

fn numbers(gpu: &Device, shape: &[usize], dtype: DType) -> Array {
    let positions = gpu.arange(shape.iter().product()).reshape(shape);
    let x = (&positions % 1009 * (&positions % 997) % 13).astype(dtype);
    x.eval().unwrap();
    x
}

fn devices() -> [Device; 2] {
    [with(Options { guarded: true, ..Options::default() }), portable().clone()]
}

#[track_caller]
fn assert_all(x: &Array, want: impl Fn(usize) -> f64) {
    assert_exact(&format!("{x:?}"), &values(x), &Vec::from_iter((0..x.size()).map(want)));
}

#[test]
fn wide_maps_are_right_in_each_dtype_whether_or_not_rows_are_aligned() {
    for (gpu, columns) in
        devices().iter().zip([[1003, 1000], [1000, 1001]]).flat_map(|(gpu, sizes)| sizes.map(|size| (gpu, size)))
    {
        for dtype in [DType::F32, DType::F16, DType::BF16, DType::U8] {
            let (x, row) = (numbers(gpu, &[531, columns], dtype), numbers(gpu, &[columns], dtype));
            let (y, is_odd) = (&x * 19 * &row + x.slice(1, ..1), (&x % 2).equal(1));
            gpu.eval([&y, &is_odd]).unwrap();
            assert_all(&y, |i| {
                rounded(rounded(number(i) * 19.0 * number(i % columns), dtype) + number(i / columns * columns), dtype)
            });
            assert_all(&is_odd, |i| number(i) % 2.0);
        }
        let (table, rows) = (numbers(gpu, &[50, columns], DType::F16), gpu.arange(600) * 7 % 50);
        assert_all(&table.take(&rows, 0).slice(1, 8..), |i| {
            number(i / (columns - 8) * 7 % 50 * columns + 8 + i % (columns - 8))
        });
    }
}

#[test]
fn transposes_are_tiled() {
    for gpu in devices() {
        for dtype in [DType::F32, DType::BF16] {
            let x = numbers(&gpu, &[3, 70, 25, 101], dtype);
            let y = x.swap_axes(1, 3) + x.reshape([3, 101, 25, 70]);
            assert!(dtype != DType::F32 || gpu.plan([&y]).unwrap().to_string().contains("tiled map"));
            let source = |i: usize| i / 176_750 * 176_750 + i % 70 * 2525 + i / 70 % 25 * 101 + i / 1750 % 101;
            assert_all(&y, |i| number(source(i)) + number(i));
        }
    }
}

#[test]
fn running_totals_of_every_kind_along_long_and_short_columns() {
    for gpu in devices() {
        for [outer, len, inner] in [[2, 9001, 31], [1, 13, 41_000], [3, 5000, 1], [2, 1500, 3]] {
            let x = numbers(&gpu, &[outer, len, inner], DType::F32);
            let running = |term: &dyn Fn(usize) -> f64, combine: fn(f64, f64) -> f64| {
                let mut totals = Vec::<f64>::new();
                (0..x.size()).for_each(|i| {
                    totals.push(if i / inner % len == 0 { term(i) } else { combine(totals[i - inner], term(i)) })
                });
                totals
            };
            assert_exact("sums", &values(&x.cumsum(1)), &running(&number, |a, b| a + b));
            assert_exact(
                "signs",
                &values(&x.less(3).select(-1.0, 1.0).cumprod(1)),
                &running(&|i| if number(i) < 3.0 { -1.0 } else { 1.0 }, |a, b| a * b),
            );
            let (rising, drift) =
                (x.astype(DType::I32) + gpu.arange(x.size()).reshape(x.shape()).floor_divide(9 * inner), |i| {
                    number(i) + (i / (9 * inner)) as f64
                });
            assert_exact("maxima", &values(&rising.cummax(1)), &running(&drift, f64::max));
            let want = running(&|i| number(i) + 500.0, |a, b| a.max(b) + (-(a - b).abs()).exp().ln_1p());
            assert_relative("logarithms", &values(&(&x + 500).logcumsumexp(1)), &want, 1e-5);
        }
    }
    let x = gpu().array(&[f32::NEG_INFINITY, f32::NEG_INFINITY, 1.0, f32::NAN, 2.0], [5]);
    for totals in [x.cummax(0), x.logcumsumexp(0)] {
        assert_exact("edges", &values(&totals), &[f64::NEG_INFINITY, f64::NEG_INFINITY, 1.0, f64::NAN, f64::NAN]);
    }
    assert_eq!(values(&lazuli::grad(gpu().array(&[2.0f32, 0.0, 3.0], [3]), |x| x.cumprod(0).sum(..))), [1.0, 8.0, 0.0]);
}

#[test]
fn a_long_reduction_is_one_dispatch_that_also_stores_what_it_reads() {
    for gpu in devices() {
        for [outer, len, inner] in [[1, 100_003, 1], [3, 20_001, 1], [2, 9000, 5]] {
            let x = numbers(&gpu, &[outer, len, inner], DType::F32);
            let doubled = &x * 2;
            let total = doubled.sum(KeepDims(1)) + 1;
            assert_eq!(gpu.plan([&total, &doubled]).unwrap().dispatches(), 1);
            assert_all(&total, |i| {
                1.0 + (0..len).map(|k| 2.0 * number((i / inner * len + k) * inner + i % inner)).sum::<f64>()
            });
            assert_all(&doubled, |i| 2.0 * number(i));
            assert_all(&(&x - &x).max(1), |_| 0.0);
            assert_all(&(x / 0).min(1), |_| f64::NAN);
        }
    }
}

#[test]
fn scatter_add_sums_segments_of_any_length() {
    for gpu in devices() {
        for [outer, count, inner, places] in
            [[1, 40_000, 1, 300], [2, 3000, 5, 70], [1, 1500, 3, 9000], [1, 33, 2, 1], [1, 1024, 1, 2]]
        {
            // Most go to two places, and some places get none.
            let place = |i: usize| [places / 2, places / 2, places - 1, i * i % 4999 * 2 % places][i % 4];
            let (indices, mut sums) = (
                Vec::from_iter((0..count).map(|i| place(i) as i32)),
                numbers(&gpu, &[outer, places, inner], DType::F32),
            );
            sums.scatter_add(&gpu.array(&indices, [count]), &numbers(&gpu, &[outer, count, inner], DType::F32), 1);
            let mut want = Vec::from_iter((0..sums.size()).map(number));
            for i in 0..outer * count * inner {
                want[(i / (count * inner) * places + place(i / inner % count)) * inner + i % inner] += number(i);
            }
            assert_all(&sums, |i| want[i]);
        }
    }
}

#[test]
fn a_few_of_many_are_found_without_sorting_them_all() {
    for gpu in devices() {
        // Ties everywhere, also with the padding of the last run.
        for (shape, axis, k) in
            [([3, 50_001], 1, 40), ([1, 300_000], 1, 1), ([5003, 4], 0, 7), ([2000, 300], 1, 5), ([2, 1030], 1, 64)]
        {
            let spread = numbers(&gpu, &shape, DType::U32)
                * (gpu.arange(shape[0] * shape[1]).reshape(shape) % 89).astype(DType::U32);
            for x in [spread.astype(DType::F32), spread.floor_divide(1050)] {
                let (largest, positions) = x.top_k(k, axis);
                let plan = gpu.plan([&positions]).unwrap().to_string();
                assert!(!plan.contains(&format!("x{},", shape[axis as usize])), "{plan}");
                let want = (-x.astype(DType::F32)).argsort(axis).slice(axis, ..k);
                assert_eq!(values(&positions), values(&want), "{shape:?}");
                assert_eq!(values(&largest), values(&x.take_along_axis(&want, axis)));
            }
        }
    }
}
