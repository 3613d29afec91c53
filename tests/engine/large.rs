//! Arrays past the limits on a binding and on a buffer, and grids past the limit on workgroups.

use crate::common::host::product;
use crate::common::*;
use crate::scans::is_kernel;
use lazuli::quant::Format;
use lazuli::{Array, DType, Error, Options, Restriction, scan_n};

const LANES: usize = 1_000_000;

/// Runs a stacked scan at each length, counts what it used, and checks every element against `step` on the host.
fn check_stacked(one_kernel: bool, body: fn(&Array) -> Array, step: fn(&mut [f64])) {
    let gpu = unrestricted(Options::default());
    let x = gpu.linspace(-1.0, 1.0, LANES);
    let mut carry = values(&x);
    let want: Vec<Vec<f32>> = (0..200)
        .map(|_| {
            step(&mut carry);
            carry.iter().map(|&c| c as f32).collect()
        })
        .collect();
    for steps in [25, 50, 100, 200] {
        gpu.trim().unwrap();
        gpu.reset_peak();
        let (_, rows) = scan_n(x.clone(), steps, |c| (body(&c), body(&c)));
        assert_eq!(is_kernel(&rows), one_kernel);
        let got = rows.to_vec::<f32>().unwrap();
        for (t, (got, want)) in got.chunks(LANES).zip(&want).enumerate() {
            assert!(got.iter().zip(want).all(|(got, want)| (got - want).abs() <= 1e-5), "row {t} of {steps}");
        }
        assert_eq!((got.len(), gpu.counters().copied_bytes), (steps * LANES, 0));
        let (output, carry) = (4 * (steps * LANES) as u64, 4 * LANES as u64);
        assert!(gpu.memory().peak_bytes <= (output + 3 * carry) * 17 / 16, "{:?}", gpu.memory());
    }
}

#[test]
fn a_stacked_scan_of_a_million_lanes() {
    check_stacked(
        true,
        |c| (0.99 * c + 0.01).tanh(),
        |carry| carry.iter_mut().for_each(|c| *c = (0.99 * *c + 0.01).tanh()),
    );
}

#[test]
fn a_stacked_scan_of_a_million_lanes_with_a_reduction() {
    check_stacked(
        false,
        |c| (0.99 * c + 0.01 * c.mean(..) + 0.01).tanh(),
        |carry| {
            let mean = carry.iter().sum::<f64>() / LANES as f64;
            carry.iter_mut().for_each(|c| *c = (0.99 * *c + 0.01 * mean + 0.01).tanh());
        },
    );
}

#[test]
fn a_table_of_265_megabytes() {
    let (gpu, rows, width) = (fresh(), 64_700, 1024);
    let table = (gpu.arange(rows * width) ^ 1).reshape([rows, width]);
    table.eval().unwrap();
    let picks = [0, 64_699, 32_767, 32_768, 50_000];
    let want = picks.iter().flat_map(|row| (0..1024).map(move |column| (row * 1024 + column) ^ 1));
    assert_eq!(table.take(&gpu.array(&picks, [5]), 0).to_vec::<i32>().unwrap(), want.collect::<Vec<_>>());
    assert_eq!(table.max(..).item::<i32>(), Ok(64_700 * 1024 - 1));
    assert_eq!(table.min(0).to_vec::<i32>().unwrap(), Vec::from_iter((0..1024).map(|column| column ^ 1)));
    assert_eq!(table.at(0, -1).at(0, 4).item::<i32>(), Ok(64_699 * 1024 + 5));
}

#[test]
fn an_array_may_take_several_buffers() {
    // WebGPU's buffers hold 256 MiB, which is 65,536 of these rows.
    let (gpu, rows, width) = (like(Restriction::WebGpu), 66_000, 1024);
    let before = gpu.from_vec(Vec::from_iter(0..(rows * width) as i32), [rows, width]);
    before.eval().unwrap();
    let mut table = before.clone();
    table.update(0, 65_535, &-before.slice(0, 65_535..65_537));
    let want = |at: usize| if (65_535..65_537).contains(&(at / width)) { -(at as i32) } else { at as i32 };
    assert!(table.to_vec::<i32>().unwrap().into_iter().eq((0..rows * width).map(want)));
    let picks = [65_999, 3, 65_536, 65_535];
    let picked = table.take(&gpu.array(&picks.map(|row| row as i32), [4]), 0).to_vec::<i32>().unwrap();
    assert!(picked.into_iter().eq(picks.iter().flat_map(|row| (row * width..(row + 1) * width).map(want))));
    assert_eq!((before + 1).max(1).at(0, -1).item::<i32>(), Ok((rows * width) as i32));
    drop(table);
    assert_eq!(gpu.memory().live_bytes, 0);
}

#[test]
fn products_are_split_by_rows() {
    let mut rng = Rng(1);
    let gpu = unrestricted(Options { max_binding_bytes: Some(1 << 15), ..Options::default() });
    let packed = rng.array(&gpu, &[700, 128]).quantize(Format::Q4_0).unwrap();
    let dense = packed.dequantize();
    dense.eval().unwrap();
    for m in [1, 3, 130] {
        let x = rng.array(&gpu, &[m, 128]);
        let want = product(&values(&x), &values(&dense), 128);
        assert_relative("quantized", &values(&x.matmul(packed.t())), &want, 1e-5);
        assert_relative("dense", &values(&x.matmul(dense.t())), &want, 1e-5);
    }
}

#[test]
fn a_quarter_of_a_million_small_products() {
    let mut rng = Rng(2);
    let (a, b) = (rng.array(gpu(), &[500, 500, 4, 5]), rng.array(gpu(), &[500, 500, 6, 5]));
    let got = values(&a.matmul(b.t()));
    let want: Vec<f64> = values(&a).chunks(20).zip(values(&b).chunks(30)).flat_map(|(a, b)| product(a, b, 5)).collect();
    assert_relative("products", &got, &want, 1e-6);
}

#[test]
fn more_workgroups_than_a_dispatch_can_have() {
    let bytes = (portable().arange(70_000_001) % 251).astype(DType::U8);
    let bytes = bytes.to_vec::<u8>().unwrap();
    assert!(bytes.iter().enumerate().all(|(i, &byte)| usize::from(byte) == i % 251));
}

#[test]
fn a_product_of_over_four_gibibytes_is_right_or_refused() {
    let (gpu, columns) = (fresh(), 10_342_400);
    let left = (gpu.arange(104) + 1).expand_dims(1) * gpu.ones([21], DType::F32);
    let product = left.matmul((gpu.arange(columns) % 101).astype(DType::F32).broadcast_to([21, columns]));
    match product.eval() {
        Ok(()) => {
            let want = Vec::from_iter((columns - 5..columns).map(|column| (104 * 21 * (column % 101)) as f64));
            assert_eq!(values(&product.at(0, -1).slice(0, columns - 5..)), want);
        }
        Err(error) => assert!(matches!(error, Error::Limit(_)) && gpu.adapter().max_array_bytes < product.bytes()),
    }
}

/// About ten seconds of work for lavapipe, and for a large GPU.
#[test]
fn a_long_job_comes_in_short_submissions_and_is_right() {
    let gpu = fresh();
    let (lanes, steps) = if gpu.adapter().software { (1 << 14, 1 << 21) } else { (1 << 22, 1 << 24) };
    let step = |x: u32| (x ^ x >> 7).wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
    let start = gpu.arange(lanes).astype(DType::U32);
    let (last, ()) = scan_n(start, steps, |x| ((&x ^ &x >> 7) * 1_664_525 + 1_013_904_223, ()));
    let last = last.to_vec::<u32>().unwrap();
    for lane in [0, lanes / 3, lanes - 1] {
        assert_eq!(last[lane], (0..steps).fold(lane as u32, |x, _| step(x)));
    }
    let each = 4 * (lanes * steps) as u64 / gpu.counters().submissions;
    assert!(each <= 1 << 35, "a submission has {each} operations");
}
