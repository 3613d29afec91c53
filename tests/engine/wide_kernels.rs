//! The kernels that only large arrays get: wide, stencil and tiled maps, running totals in large tiles and of columns, resident
//! and joined reductions, histograms, merge sorts and top-k.

use crate::common::host::rounded;
use crate::common::*;
use lazuli::{Array, Conv, DType, Device, KeepDims, Options};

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
fn padding_several_axes_is_one_wide_map() {
    for (gpu, channels) in devices().iter().flat_map(|gpu| [(gpu, 24), (gpu, 25)]) {
        let x = numbers(gpu, &[110, 14, 15, channels], DType::F16);
        let y = x.pad(1, 1, 2, -1).pad(2, 2, 1, -1);
        assert_eq!(gpu.plan([&y]).unwrap().dispatches(), 1);
        assert_all(&y, |i| {
            let (image, row, column) = (i / channels / (17 * 18), i / channels / 18 % 17, i / channels % 18);
            let is_inside = (1..15).contains(&row) && (2..17).contains(&column);
            if is_inside { number(((image * 14 + row - 1) * 15 + column - 2) * channels + i % channels) } else { -1.0 }
        });
    }
}

#[test]
fn a_thread_of_a_stencil_takes_several_rows() {
    for (gpu, dtype) in devices().iter().flat_map(|gpu| [(gpu, DType::F32), (gpu, DType::F16)]) {
        let [images, rows, columns] = [400, 35, 40];
        let (x, weights) = (numbers(gpu, &[images, rows + 3, columns], dtype), numbers(gpu, &[columns, 4, 1], dtype));
        let y = x.conv1d(&weights, &Conv::new().groups(columns));
        assert!(gpu.plan([&y]).unwrap().to_string().contains("stencil map"));
        assert_all(&y, |i| {
            let first = i + i / (rows * columns) * 3 * columns;
            (0..4).map(|tap| number(first + tap * columns) * number(i % columns * 4 + tap)).sum()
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
        for [outer, len, inner] in [[2, 9001, 31], [1, 13, 41_000], [3, 5000, 1], [2, 1500, 3], [2, 3000, 1]] {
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
}

#[test]
fn running_sums_of_many_rows_take_one_pass_whatever_their_length() {
    for gpu in devices() {
        for [rows, len] in [[180_001, 3], [5301, 100], [175, 3001], [140, 9000]] {
            let sums = numbers(&gpu, &[rows, len], DType::F32).cumsum(1);
            assert_eq!(gpu.plan([&sums]).unwrap().dispatches(), 1);
            let running = (0..rows * len).scan(0.0, |total, i| {
                *total = number(i) + if i % len == 0 { 0.0 } else { *total };
                Some(*total)
            });
            assert_exact(&format!("{sums:?}"), &values(&sums), &Vec::from_iter(running));
        }
    }
}

#[test]
fn stages_of_a_reduction_agree_whether_rows_are_resident_wide_or_neither() {
    let cases = [
        ([3001, 179], DType::F32),
        ([5301, 100], DType::BF16),
        ([70_001, 8], DType::U8),
        ([461, 1160], DType::F16),
        ([133, 10_355], DType::F32),
        ([133, 33_000], DType::F16),
    ];
    for (gpu, ([rows, len], dtype)) in devices().iter().flat_map(|gpu| cases.map(|case| (gpu, case))) {
        let (x, gain) = (numbers(gpu, &[rows, len], dtype), numbers(gpu, &[len], dtype));
        let below = || x.max(KeepDims(1)).astype(DType::I32) - x.astype(DType::I32);
        let y = ((below().sum(KeepDims(1)) + below()) % 100 + gain.astype(DType::I32)).astype(dtype);
        assert_eq!(gpu.plan([&y]).unwrap().dispatches(), 1);
        let row = |row: usize| (row * len..(row + 1) * len).map(number);
        let largest = Vec::from_iter((0..rows).map(|number| row(number).fold(0.0, f64::max)));
        let totals = Vec::from_iter((0..rows).map(|number| row(number).map(|x| largest[number] - x).sum::<f64>()));
        assert_all(&y, |i| (totals[i / len] + largest[i / len] - number(i)) % 100.0 + number(i % len));
        let (total, below) = (below().sum(1), below());
        gpu.eval([&below, &total]).unwrap();
        assert_all(&below, |i| largest[i / len] - number(i));
        assert_all(&total, |i| totals[i]);

        // One NaN in every other row, at each place in turn.
        let (row, column) = (gpu.arange(rows).expand_dims(1), gpu.arange(len));
        let marked = ((&row * 97 % len).equal(column) & (row % 2).equal(0)).select(f32::NAN, x.astype(DType::F32));
        assert_all(&marked.max(1), |i| if i % 2 == 0 { f64::NAN } else { largest[i] });
    }
}

#[test]
fn long_columns_get_large_workgroups() {
    for gpu in devices() {
        for [len, inner] in [[8000, 67], [200_000, 23], [601, 2207], [50_000, 181]] {
            let sums = numbers(&gpu, &[len, inner], DType::I32).sum(0);
            assert_all(&sums, |column| (0..len).map(|row| number(row * inner + column)).sum());
        }
    }
}

#[test]
fn a_large_outer_product_fuses_with_what_reads_it() {
    let (rows, columns) = (2100, 2051);
    let product = numbers(gpu(), &[rows, 1], DType::F32).matmul(numbers(gpu(), &[1, columns], DType::F32)).t() + 1;
    assert_eq!(gpu().plan([&product]).unwrap().dispatches(), 1);
    assert_all(&product, |i| number(i % rows) * number(i / rows) + 1.0);
}

#[test]
fn a_long_reduction_takes_two_dispatches_and_also_stores_what_it_reads() {
    for gpu in devices() {
        for [outer, len, inner] in [[1, 100_003, 1], [1, 600_004, 1], [3, 20_001, 1], [2, 9000, 5]] {
            let x = numbers(&gpu, &[outer, len, inner], DType::F32);
            let doubled = &x * 2;
            let total = doubled.sum(KeepDims(1)) + 1;
            assert_eq!(gpu.plan([&total, &doubled]).unwrap().dispatches(), 2);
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
fn counts_and_sums_of_integers_need_no_sort() {
    for gpu in devices() {
        for [count, places] in [[5, 3], [70_001, 2], [50_000, 1225], [90_000, 20_001]] {
            let place = |i: usize| if i.is_multiple_of(3) { places - 1 } else { i * i % 49_999 * 2 % places };
            let indices = gpu.array(&Vec::from_iter((0..count).map(|i| place(i) as i32)), [count]);
            let check = |dtype: DType, terms: Array, term: &dyn Fn(usize) -> f64| {
                let mut sums = numbers(&gpu, &[places], dtype);
                sums.scatter_add(&indices, &terms, 0);
                assert!(gpu.plan([&sums]).unwrap().to_string().contains("histogram"));
                let mut want = Vec::from_iter((0..places).map(number));
                (0..count).for_each(|i| want[place(i)] += term(i));
                assert_all(&sums, |i| rounded(want[i], dtype));
            };
            check(DType::I32, numbers(&gpu, &[count], DType::I32) - 7, &|i| number(i) - 7.0);
            check(DType::U8, numbers(&gpu, &[count], DType::U8), &number);
            check(DType::F16, gpu.scalar(0.5f32).astype(DType::F16), &|_| 0.5);
            check(DType::F32, gpu.scalar(f32::INFINITY), &|_| f64::INFINITY);
        }
    }
}

#[test]
fn merge_sorts_are_stable_at_any_length() {
    for gpu in devices() {
        for [rows, len] in [[30_001, 3], [27_001, 20], [700, 129], [3, 2049], [131, 4097], [2, 40_961]] {
            // Many ties, also with the padding, and in the second half of a row only smaller keys than in the first.
            let key = |i: usize| u32::MAX - number(i) as u32 * (i % 89) as u32 - 2000 * (2 * (i % len) / len) as u32;
            let order = gpu.from_vec((0..rows * len).map(key).collect(), [rows, len]).argsort(1);
            let mut want = Vec::from_iter(0..rows * len);
            want.chunks_mut(len).for_each(|row| row.sort_by_key(|&i| key(i)));
            assert_all(&order, |i| (want[i] % len) as f64);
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
