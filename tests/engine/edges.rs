//! Softmax, losses, attention and gradients at large offsets, at infinities, and where rows are masked whole.

use crate::common::*;
use lazuli::nn::{loss, top_k_router};
use lazuli::{Array, Attention, DType, KeepDims, Sparsity, grad, scan, stack};

const INF: f32 = f32::INFINITY;

fn floats(values: &[f32]) -> Array {
    gpu().array(values, [values.len()])
}

#[test]
fn a_common_offset_changes_no_softmax_or_loss() {
    let functions: [fn(&Array) -> Array; 6] = [
        |x| x.softmax(0),
        |x| x.log_softmax(0),
        |x| loss::cross_entropy(x, &gpu().scalar(1)),
        |x| loss::cross_entropy(x, &floats(&[0.2, 0.3, 0.5])),
        |x| grad(x.clone(), |x| loss::cross_entropy(&x, &gpu().scalar(1))),
        |x| grad(x.clone(), |x| x.logsumexp(0)),
    ];
    for logits in [floats(&[0.0; 3]), floats(&[0.0, -4.0, 4.0])] {
        for (function, offset) in functions.iter().flat_map(|f| [3e4, 2e6, 5e7, -5e7].map(|offset| (f, offset))) {
            assert_exact(&format!("at {offset}"), &values(&function(&(&logits + offset))), &values(&function(&logits)));
        }
    }
    assert_relative("equal logits", &values(&functions[2](&floats(&[5e7; 3]))), &[3f64.ln()], 1e-6);
}

#[test]
fn a_row_that_is_masked_whole_has_no_weight_and_a_finite_gradient() {
    let x = floats(&[-INF, -INF, 1.0, -INF]).reshape([2, 2]);
    let minus_infinity = f64::NEG_INFINITY;
    assert_eq!(values(&x.softmax(1)), [0.0, 0.0, 1.0, 0.0]);
    assert_eq!(values(&x.log_softmax(1)), [minus_infinity, minus_infinity, 0.0, minus_infinity]);
    assert_eq!(values(&top_k_router(&x, 1, true).0), [0.0, 1.0]);
    let labels = gpu().zeros([2], DType::I32);
    assert_eq!(values(&loss::cross_entropy(&x, &labels)), [f64::INFINITY, 0.0]);
    assert_eq!(values(&grad(x.clone(), |x| (x.softmax(1) * floats(&[2.0, 3.0])).sum(..))), [0.0; 4]);
    assert_eq!(values(&grad(x.clone(), |x| x.logsumexp(1).sum(..))), [0.0, 0.0, 1.0, 0.0]);
    assert_eq!(values(&grad(x, |x| loss::cross_entropy(&x, &labels).at(0, 1))), [0.0; 4]);
}

#[test]
fn binary_cross_entropy_is_accurate_for_confident_and_infinite_logits() {
    let logits = [INF, -INF, INF, -INF, 30.0, -30.0, 1e8];
    let targets = floats(&[1.0, 0.0, 0.0, 1.0, 1.0, 0.0, 0.0]);
    let (got, tiny) = (loss::binary_cross_entropy(&floats(&logits), &targets), (-30f64).exp());
    let want = [0.0, 0.0, f64::INFINITY, f64::INFINITY, tiny, tiny, 1e8];
    assert_within("loss", &values(&got), &want, |i| 1e-5 * want[i]);
    let slopes = grad(floats(&logits), |x| loss::binary_cross_entropy(&x, &targets).sum(..));
    let want = [0.0, 0.0, 1.0, -1.0, -tiny, tiny, 1.0];
    assert_within("gradient", &values(&slopes), &want, |i| 1e-5 * want[i].abs());
}

/// Queries, keys and the keys' features, for each kernel of attention.
const ATTENTION_SHAPES: [(usize, usize, usize); 4] = [(2, 9, 8), (3, 700, 64), (70, 90, 20), (17, 40, 200)];

#[test]
fn a_query_that_sees_no_key_gives_zeros_and_one_at_the_least_float_gives_the_mean() {
    for (queries, keys, dim) in ATTENTION_SHAPES {
        let mut rng = Rng(1);
        let [q, k, v] = [queries, keys, keys].map(|rows| rng.array(gpu(), &[1, 1, rows, dim]));
        let is_first = gpu().arange(queries).equal(0).expand_dims(1);
        let attend = |settings: Attention| q.attention(&k, &v, &settings);
        let plain = values(&attend(Attention::new()));

        let hidden = values(&attend(Attention::new().mask(&!&is_first)));
        assert_eq!(hidden[..dim], vec![0.0; dim]);
        assert_relative("the other queries", &hidden[dim..], &plain[dim..], 1e-5);
        let lowest = values(&attend(Attention::new().mask(&is_first.select(f32::MIN, 0.0))));
        assert_relative("the mean", &lowest[..dim], &values(&v.mean(2)), 1e-5);
        assert_eq!(values(&attend(Attention::new().length(0))), vec![0.0; queries * dim]);
        assert_eq!(values(&attend(Attention::new().causal().length(1)))[..dim], vec![0.0; dim]);

        let masked = Attention::new().mask(&!&is_first);
        let gradients = grad([q, k, v], |[q, k, v]| q.attention(&k, &v, &masked).square().sum(..));
        assert!(gradients.iter().flat_map(values).all(f64::is_finite));
    }
}

#[test]
fn a_hidden_key_has_no_effect_whatever_it_holds() {
    for (queries, keys, dim) in ATTENTION_SHAPES {
        let mut rng = Rng(2);
        let [q, k, v] = [queries, keys, keys].map(|rows| rng.array(gpu(), &[1, 1, rows, dim]));
        let is_seen = gpu().arange(keys).less(keys - 1);
        for settings in [Attention::new().mask(&is_seen), Attention::new().causal()] {
            // The last query of the causal case does see the last key.
            let attend = |[q, k, v]: [Array; 3]| q.attention(&k, &v, &settings).slice(2, ..queries - 1);
            let inputs = |filler: f32| {
                let fill = |x: &Array| is_seen.expand_dims(1).select(x, filler);
                [q.clone(), fill(&k), fill(&v)]
            };
            for filler in [f32::NAN, INF] {
                assert_relative("result", &values(&attend(inputs(filler))), &values(&attend(inputs(0.5))), 1e-6);
                let [got, want] = [filler, 0.5].map(|filler| grad(inputs(filler), |x| attend(x).square().sum(..)));
                for (got, want) in got.iter().zip(&want) {
                    assert_relative("gradient", &values(got), &values(want), 1e-5);
                }
            }
        }
    }
}

#[test]
fn a_zero_cotangent_contributes_zero_whatever_the_slope() {
    let nothing = floats(&[-INF, -INF]).logsumexp(0);
    let slope =
        grad([gpu().scalar(0.5f32), nothing], |[x, y]| stack(&[x, stack(&[&y, &y], 0).logsumexp(0)], 0).logsumexp(0));
    assert_eq!(slope.map(|slope| values(&slope)[0]), [1.0, 0.0]);
    assert_eq!(values(&grad(floats(&[0.0; 3]), |x| x.square().sum(..).sqrt().maximum(0.001))), [0.0; 3]);

    let branches: [fn(&Array) -> Array; 14] = [
        Array::sqrt,
        Array::rsqrt,
        Array::log,
        Array::log1p,
        Array::lgamma,
        Array::erfinv,
        |x| (x * -1000).exp(),
        |x| x.pow(0.5),
        |x| x.pow(x),
        |x| 1 / x,
        |x| (x * x.log()).abs(),
        |x| x.sqrt().cumsum(0).sin(),
        |x| x / x.log().prod(KeepDims(0)),
        |x| scan(x.clone(), gpu().arange(3), |c, _| (c.log(), ())).0,
    ];
    let x = floats(&[0.0, -1.0, -2.0, INF, f32::NAN]);
    for (number, branch) in branches.into_iter().enumerate() {
        let is_never = gpu().arange(5).less(0);
        let slope = |x: Array| grad(x, |x| is_never.select(branch(&x), 2 * &x).sum(..));
        assert_eq!(values(&slope(x.clone())), [2.0; 5], "branch {number}");
        assert_eq!(values(&grad(x.clone(), |x| slope(x).sum(..))), [0.0; 5], "branch {number}, twice");
    }
}

#[test]
fn a_cotangent_that_happens_to_be_zero_keeps_its_own_derivative() {
    let slope = |x: Array| grad(x, |x| x.sin().square());
    assert_eq!(values(&grad(gpu().scalar(0f32), slope)), [2.0]);
    assert!(values(&grad(gpu().scalar(-1f32), |x| x.sqrt()))[0].is_nan());
}

#[test]
fn rows_and_columns_that_a_loss_leaves_out_do_not_spoil_the_gradient_of_a_product() {
    // A sum, the kernels for a few vectors, the tiled product in parts, and the tiled product with and without matrix
    // units.
    let shapes = [(5, 4, 3), (3, 1024, 1100), (3000, 40, 50), (190, 170, 150)];
    let cases = shapes.map(|shape| (shape, DType::F32)).into_iter().chain([(shapes[3], DType::BF16)]);
    for (((m, k, n), dtype), is_by_rows) in cases.flat_map(|case| [(case, true), (case, false)]) {
        let mut rng = Rng(3);
        let (x, w) = (rng.array(gpu(), &[m, k]), rng.array(gpu(), &[n, k]));
        let [has_row, has_column] = [m, n].map(|len| gpu().arange(len).not_equal(1).expand_dims(1));
        let gradients = |filler: f32| {
            let w = has_column.select(&w, filler).astype(dtype);
            let inputs = [has_row.select(&x, filler).astype(dtype), if is_by_rows { w } else { w.t() * 1 }];
            gpu().eval(&inputs).unwrap();
            grad(inputs, |[x, w]| {
                let y = x.matmul(if is_by_rows { w.t() } else { w }).astype(DType::F32);
                (&has_row & has_column.t()).select(y.sin() * 1e-6, 0).sum(..)
            })
        };
        for filler in [f32::NAN, INF] {
            for (got, want) in gradients(filler).iter().zip(&gradients(0.5)) {
                let tolerance = if dtype == DType::F32 { 1e-6 } else { 1e-2 };
                assert_relative(&format!("{m} x {k} x {n} in {dtype}"), &values(got), &values(want), tolerance);
            }
        }
        // A row that the loss does use still shows.
        let used = grad(w.astype(dtype), |w| has_row.select(&x, f32::NAN).astype(dtype).matmul(w.t()).sum(..));
        assert!(values(&used).iter().all(|slope| slope.is_nan()));
    }
}

#[test]
fn a_token_that_a_loss_leaves_out_does_not_spoil_the_gradient_of_sparse_or_routed_weights() {
    let mut rng = Rng(4);
    let (x, w, scores) = (rng.array(gpu(), &[6, 16]), rng.array(gpu(), &[16, 16]), rng.array(gpu(), &[6, 16]));
    let (has_row, sparsity) = (gpu().arange(6).not_equal(1).expand_dims(1), Sparsity::new(scores));
    type Product<'a> = &'a dyn Fn(&Array, &Array) -> Array;
    let products: [Product; 3] =
        [&|x, w| x.sparse_matmul(w, &sparsity), &|x, w| x.sparse_matmul_down(w, &sparsity), &|x, w| {
            x.expand_dims(1).gather_matmul(w.reshape([2, 16, 8]), None, Some(&(gpu().arange(6) % 2))).squeeze(1)
        }];
    for product in products {
        let [got, want] = [f32::NAN, 0.5]
            .map(|filler| grad(w.clone(), |w| has_row.select(product(&has_row.select(&x, filler), &w), 0).sum(..)));
        assert_exact("the weights' gradient", &values(&got), &values(&want));
    }
}
