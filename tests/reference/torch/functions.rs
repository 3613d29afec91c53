//! Activations, and the smaller functions of NumPy.

use super::check;
use crate::common::*;
use lazuli::{Array, DType, Error, Indexing, KeepDims, concatenate, meshgrid, stack};

#[test]
#[rustfmt::skip]
fn activations_are_pytorchs() {
    check("activations", 1e-30, &[
        ("gelu", |x| x[0].gelu()),
        ("gelu_tanh", |x| x[0].gelu_tanh()),
        ("leaky_relu", |x| x[0].leaky_relu(0.125)),
        ("elu", |x| x[0].elu(0.5)),
        ("selu", |x| x[0].selu()),
        ("mish", |x| x[0].mish()),
        ("relu6", |x| x[0].relu6()),
        ("hard_sigmoid", |x| x[0].hard_sigmoid()),
        ("hard_swish", |x| x[0].hard_swish()),
        ("softsign", |x| x[0].softsign()),
        ("glu", |x| x[0].glu(-2)),
        ("special values", |x| {
            let x = &x[0];
            let rest = [x.mish(), x.relu6(), x.hard_sigmoid(), x.hard_swish(), x.softsign()];
            stack(&[[x.gelu(), x.gelu_tanh(), x.leaky_relu(0.125), x.elu(0.5), x.selu()], rest].concat(), 0)
        }),
    ]);
}

#[test]
#[rustfmt::skip]
fn functions_of_floats_are_numpys() {
    check("floats", 1e-37, &[
        ("log2", |x| x[0].log2()),
        ("log10", |x| x[0].log10()),
        ("hypot", |x| x[0].hypot(&x[1])),
        ("copysign", |x| x[0].copysign(&x[1])),
        ("nan_to_num", |x| x[0].nan_to_num(7.0)),
        ("edges of one", |x| stack(&[x[0].isinf(), x[0].trunc(), x[0].log2(), x[0].log10(), x[0].nan_to_num(0.0)], 0)),
        ("edges of two", |x| stack(&[x[0].hypot(&x[1]), x[0].copysign(&x[1]), x[0].isclose(&x[1], 0.5, 0.1)], 0)),
        ("signs", |x| stack(&[x[0].signbit(), x[0].trunc().signbit(), x[0].copysign(x[0].flip(0)).signbit()], 0)),
    ]);
}

#[test]
#[rustfmt::skip]
fn functions_of_arrays_are_numpys() {
    fn unique(x: &Array, size: usize) -> Array {
        let found = x.unique(size);
        concatenate(&[found.values, found.indices, found.counts, found.inverse.flatten()], 0)
    }
    check("arrays", 1.0, &[
        ("tril", |x| x[0].tril(1)),
        ("triu", |x| x[0].triu(-1)),
        ("diag", |x| x[0].diag(2) + x[0].diag(-2) * 2),
        ("diag of a matrix", |x| x[0].diag(1)),
        ("tile", |x| x[0].tile([2, 1, 3]).tile([2])),
        ("meshgrid", |x| stack(&meshgrid(x, Indexing::Xy), 0)),
        ("meshgrid ij", |x| stack(&meshgrid(x, Indexing::Ij), 0)),
        ("one_hot", |x| x[0].astype(DType::I32).one_hot(4, DType::F16)),
        ("diff", |x| x[0].diff(2, 1)),
        ("std", |x| x[0].std(KeepDims([0, 2]), 1)),
        ("outer", |x| x[0].outer(&x[1])),
        ("kron", |x| x[0].kron(&x[1])),
        ("tensordot", |x| x[0].tensordot(&x[1], [2, 0], [0, -1])),
        ("interp", |x| x[0].interp(&x[1], &x[2])),
        ("edges of interp", |x| x[0].interp(&x[1], &x[2])),
        ("nonzero", |x| stack(&x[0].nonzero(9), 1)),
        ("few nonzero", |x| stack(&x[0].nonzero(2), 1)),
        ("unique", |x| unique(&x[0], 7)),
        ("few unique", |x| unique(&x[0], 2)),
        ("isin", |x| x[0].isin(&x[1])),
    ]);
}

#[test]
fn logarithms_are_exact_at_powers_of_their_base() {
    let twos = Vec::from_iter((-126..128).map(|power| 2f64.powi(power) as f32));
    assert_eq!(values(&gpu().array(&twos, [254]).log2()), Vec::from_iter((-126..128).map(f64::from)));
    let tens = Vec::from_iter((-37..39).map(|power| 10f64.powi(power) as f32));
    assert_eq!(values(&gpu().array(&tens, [76]).log10()), Vec::from_iter((-37..39).map(f64::from)));
}

#[test]
fn other_dtypes_and_empty_arrays_work() {
    let (bools, empty) = (gpu().array(&[true, true, false, true], [2, 2]), gpu().zeros([0, 3], DType::F32));
    assert_eq!(bools.tril(0).to_vec::<bool>().unwrap(), [true, false, false, true]);
    assert_eq!(bools.triu(isize::MIN).to_vec::<bool>().unwrap(), [true, true, false, true]);
    assert_eq!(bools.diff(1, 1).to_vec::<bool>().unwrap(), [false, true]);
    assert_eq!(bools.at(0, 0).diag(0).to_vec::<bool>().unwrap(), [true, false, false, true]);
    assert_eq!(bools.unique(2).values.to_vec::<bool>().unwrap(), [false, true]);
    assert_eq!(bools.diff(5, 0).shape(), [0, 2]);
    assert_eq!(values(&stack(&empty.nonzero(2), 0)), [-1.0; 4]);
    assert_eq!(values(&empty.unique(1).indices), [-1.0]);
    assert_eq!(values(&gpu().scalar(3).unique(2).counts), [1.0, 0.0]);
    assert_eq!(values(&bools.isin(&empty)), [0.0; 4]);
    assert!(empty.allclose(1, 0.0, 0.0).item::<bool>().unwrap());
    let halves = gpu().array(&[300f32, f32::INFINITY], [2]).astype(DType::F16);
    assert_eq!(values(&halves.nan_to_num(0.0)), [300.0, 65_504.0]);
    assert_eq!(values(&halves.hypot(400)), [500.0, f64::INFINITY]);
    let scales = gpu().array(&[-126, -60, -42, -41, 38, 39, 60, 125].map(|exponent| 2f32.powi(exponent)), [8]);
    assert_relative("hypot", &values(&((&scales * 3).hypot(&scales * 4) / &scales)), &[5.0; 8], 3e-7);
    assert_eq!(values(&(halves.at(0, 0) * gpu().array(&[-1, 1], [2])).std(0, 0)), [300.0]);
    for result in [halves.gelu(), halves.log2(), halves.copysign(-1), halves.std(0, 0), halves.relu6()] {
        assert_eq!(result.dtype(), DType::F16);
    }
}

#[test]
fn mistakes_name_the_operation() {
    let (vector, cube) = (gpu().arange(3), gpu().ones([2, 3, 4], DType::F32));
    for (message, start) in [
        (panic_message(|| vector.tril(0)), "tril: i32[3]"),
        (panic_message(|| cube.diag(0)), "diag: f32[2, 3, 4]"),
        (panic_message(|| cube.glu(1)), "glu: axis 1 of f32[2, 3, 4]"),
        (panic_message(|| cube.one_hot(3, DType::F32)), "one_hot: f32[2, 3, 4]"),
        (panic_message(|| meshgrid(&[&cube], Indexing::Ij)), "meshgrid: f32[2, 3, 4]"),
        (panic_message(|| cube.interp(&vector, &cube)), "interp: the knots i32[3]"),
        (panic_message(|| cube.hypot(&vector)), "hypot: the shapes [2, 3, 4] and [3]"),
        (panic_message(|| cube.tensordot(&vector, [0], [0])), "tensordot: the axes [0] of f32[2, 3, 4]"),
        (panic_message(|| cube.tensordot(&cube, [0, -3], [0, 1])), "tensordot: axis -3"),
        (panic_message(|| cube.std(3, 0)), "std: f32[2, 3, 4]"),
        (panic_message(|| gpu().scalar(1).nonzero(1)), "nonzero: i32[]"),
    ] {
        assert!(message.starts_with(start), "{message}");
    }
    assert!(matches!(vector.one_hot(2, DType::F32).eval(), Err(Error::Index(_))));
}
