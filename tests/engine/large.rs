//! Arrays past the binding limit, and grids past the limit on workgroups.

use crate::common::host::product;
use crate::common::*;
use crate::scans::is_kernel;
use lazuli::quant::Format;
use lazuli::{Array, DType, Options, scan_n};

const LANES: usize = 1_000_000;

/// Runs a stacked scan at each length, counts what it used, and checks every element against `step` on the host.
fn check_stacked(one_kernel: bool, body: fn(&Array) -> Array, step: fn(&mut [f64])) {
    let gpu = fresh();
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
fn products_are_split_by_rows() {
    let mut rng = Rng(1);
    let gpu = with(Options { max_binding_bytes: Some(1 << 15), ..Options::default() });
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
