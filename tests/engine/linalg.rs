//! Linear algebra: derivatives, `vmap`, hard inputs, and counts. `tests/reference/linalg.rs` has values and residuals.

use crate::common::*;
use lazuli::DType::{F16, F32, I32};
use lazuli::*;
use std::collections::BTreeSet;

fn eye(size: usize) -> Array {
    gpu().eye(size, F32)
}

fn joined(parts: impl IntoIterator<Item = Array>) -> Array {
    concatenate(&Vec::from_iter(parts.into_iter().map(|part| part.flatten())), 0)
}

/// A matrix near a diagonal one, so that its pivots, eigenvalues and singular values are all well apart.
fn dominant(a: &Array) -> Array {
    a * (2.0 / a.dim(-1) as f32) + eye(a.dim(-1)) * gpu().linspace(2.0, 11.0, a.dim(-1))
}

type Function = fn(&Array, &Array) -> Array;

/// Functions of a [`dominant`] `a[n, n]` and `b[n, 2]`. None depends on the arbitrary signs of vectors.
const SOLVES: &[(&str, Function)] =
    &[("cholesky_solve", |a, b| a.cholesky().cholesky_solve(b)), ("solve", |a, b| a.roll(1, 0).solve(b))];
const OTHERS: &[(&str, Function)] = &[
    ("lu", |a, b| {
        let (_, lower, upper) = a.roll(1, 0).lu();
        (lower + upper).matmul(b)
    }),
    ("lstsq", |a, b| a.slice(1, ..3).lstsq(b)),
    ("eigh", |a, b| {
        let (values, vectors) = a.eigh();
        (vectors.matmul((&vectors * values.sin()).t())).matmul(b)
    }),
    ("svd", |a, b| {
        let (u, s, vt) = a.slice(1, ..3).svd();
        (u * s.sin()).matmul(vt).t().matmul(b)
    }),
];

/// Compares forward mode with central differences, and reverse mode with forward mode. With `second_order`, it also
/// compares the derivative of the gradient with central differences.
fn check_derivatives(name: &str, function: Function, size: usize, second_order: bool) {
    const STEP: f32 = 1.0 / 64.0;
    let [mut point, direction] = [1, 3]
        .map(|seed| [(seed, size), (seed + 1, 2)].map(|(seed, columns)| Rng(seed).array(gpu(), &[size, columns])));
    point[0] = dominant(&point[0]);
    let at = |step: f32| {
        let moved = [0, 1].map(|input| &point[input] + &direction[input] * step);
        gpu().eval(&moved).unwrap();
        moved
    };
    let with_gradients = |x: [Array; 2]| {
        let (y, pullback) = vjp(x, |[a, b]| function(&a, &b));
        let [of_a, of_b] = pullback.call(y.clone());
        vec![y, of_a, of_b]
    };
    let read = |arrays: Vec<Array>| {
        gpu().eval(&arrays).unwrap();
        Vec::from_iter(arrays.iter().map(values))
    };
    let [down, middle, up] = [-STEP, 0.0, STEP].map(|step| read(with_gradients(at(step))));
    let mut tangents = jvp(at(0.0), direction.clone(), with_gradients).1;
    tangents.truncate(if second_order { 3 } else { 1 });
    let tangents = read(tangents);
    for (part, tangent) in tangents.iter().enumerate() {
        let want = up[part].iter().zip(&down[part]).map(|(up, down)| (up - down) / f64::from(2.0 * STEP));
        assert_relative(&format!("tangent {part} of {name}, side {size}"), tangent, &Vec::from_iter(want), 2e-3);
    }
    let terms = Vec::from_iter(middle[0].iter().zip(&tangents[0]).map(|(y, tangent)| y * tangent));
    let got = middle[1..].concat().into_iter().zip(direction.iter().flat_map(values)).map(|(slope, step)| slope * step);
    let bound = 1e-4 * terms.iter().map(|term| term * term).sum::<f64>().sqrt();
    assert_within(&format!("gradient of {name}, side {size}"), &[got.sum()], &[terms.iter().sum()], |_| bound);
}

#[test]
fn derivatives_of_solves_match_finite_differences() {
    SOLVES.iter().for_each(|&(name, function)| check_derivatives(name, function, 10, true));
    check_derivatives("blocked solve", SOLVES[1].1, 131, false);
}

#[test]
fn derivatives_of_factorizations_match_finite_differences() {
    OTHERS.iter().for_each(|&(name, function)| check_derivatives(name, function, 5, true));
}

#[test]
fn vmap_is_each_lane_whichever_inputs_are_shared() {
    let sharing = [[Some(0), Some(0)], [Some(0), None], [None, Some(0)]];
    let solves = SOLVES.iter().flat_map(|row| sharing.map(|axes| (row, 10, axes)));
    for (&(name, function), size, axes) in solves.chain(OTHERS.iter().map(|row| (row, 5, sharing[0]))) {
        let given = [dominant(&Rng(1).array(gpu(), &[2, size, size])), Rng(2).array(gpu(), &[2, size, 2])];
        let evaluated = |pick: &dyn Fn(&Array) -> Array| {
            let inputs =
                [0, 1].map(|input| if axes[input].is_some() { pick(&given[input]) } else { given[input].at(0, 0) } * 1);
            gpu().eval(&inputs).unwrap();
            inputs
        };
        let one = |[a, b]: [Array; 2]| function(&a, &b);
        let want = [0, 1].map(|lane| values(&one(evaluated(&|x| x.at(0, lane))))).concat();
        let got = Vmap::new().in_axes(axes).run(evaluated(&Array::clone), one);
        assert_relative(&format!("{name} over {axes:?}"), &values(&got), &want, 1e-5);
    }
}

#[test]
fn gradients_of_determinants_and_values_need_no_distinct_values() {
    let a = dominant(&Rng(1).array(gpu(), &[10, 10])).roll(1, 0) / 4;
    assert_relative("slogdet", &values(&grad(a.clone(), |a| a.slogdet().1)), &values(&a.inv().t()), 1e-5);
    assert_relative("det", &values(&grad(a.clone(), |a| a.det())), &values(&(a.inv().t() * a.det())), 1e-5);
    assert_exact("eigenvalues", &values(&grad(eye(4), |a| a.eigh().0.sum(..))), &values(&eye(4)));
    assert_exact("singular values", &values(&grad(eye(4), |a| a.svd().1.sum(..))), &values(&eye(4)));
    assert_exact("norm", &values(&grad(gpu().zeros([3], F32), |x| x.norm(..))), &[0.0; 3]);
    let singular = gpu().array(&[1.0f32, 2.0, 2.0, 4.0], [2, 2]);
    assert!(values(&grad(singular, |a| a.det())).iter().all(|slope| !slope.is_finite()));

    // The loss leaves out the matrix that is not positive definite.
    let pair = stack(&[eye(3), -eye(3)], 0);
    let gradient = grad(pair, |pair| pair.cholesky().at(0, 0).trace());
    assert_exact("unused", &values(&gradient), &values(&stack(&[eye(3) * 0.5, eye(3).zeros_like()], 0)));
}

#[test]
fn a_bad_matrix_shows_and_leaves_the_rest_of_its_batch_alone() {
    for size in [4, 21, 131] {
        let good = dominant(&Rng(1).array(gpu(), &[size, size]));
        let (row, column) = (gpu().arange(size).expand_dims(1), gpu().arange(size));
        let batch = stack(
            &[
                good.clone(),
                &good * 1e30,
                &good * 1e-30,
                row.less(&column).select(f32::NAN, &good),
                column.equal(2).select(0, &good),
                (row.equal(size - 1) & column.equal(1)).select(f32::NAN, &good),
            ],
            0,
        );
        batch.eval().unwrap();
        let each = |x: Array| Vec::from_iter(values(&x).chunks(x.size() / 6).map(<[f64]>::to_vec));
        let scaled = |x: &[f64], factor: f64| Vec::from_iter(x.iter().map(|x| x * factor));

        let lower = each(batch.cholesky());
        assert_relative("large", &scaled(&lower[1], 1e-15), &lower[0], 1e-6);
        assert_relative("small", &scaled(&lower[2], 1e15), &lower[0], 1e-6);
        assert_exact("the upper triangle", &lower[3], &lower[0]);
        assert!(lower[4..].iter().all(|lower| lower[size * size - 1].is_nan()), "side {size}");

        let x = each(batch.solve(&gpu().ones([size], F32)));
        assert_relative("large", &scaled(&x[1], 1e30), &x[0], 1e-5);
        assert_relative("small", &scaled(&x[2], 1e-30), &x[0], 1e-5);
        assert!(x[3..].iter().all(|x| !x[0].is_finite()), "side {size}");

        let (sign, logarithm) = batch.slogdet();
        let got = values(&joined([sign.slice(0, 3..), logarithm.slice(0, 3..), batch.det().slice(0, 3..)]));
        let nan = f64::NAN;
        assert_exact("determinants", &got, &[nan, 0.0, nan, nan, f64::NEG_INFINITY, nan, nan, 0.0, nan]);
    }
}

#[test]
fn rank_deficient_and_badly_scaled_matrices_have_orthonormal_factors() {
    let (random, column) = (Rng(1).array(gpu(), &[12, 12]), gpu().arange(12));
    let symmetric = &random + random.t();
    let low_rank = random.slice(1, ..3).matmul(random.slice(1, ..3).t());
    let good =
        [eye(12).zeros_like(), gpu().ones([12, 12], F32), low_rank, eye(12), &symmetric * 1e30, &symmetric * 1e-30];
    let bad = [f32::NAN, f32::INFINITY].map(|value| column.equal(1).select(value, &symmetric));
    let batch = stack(&[&good[..], &bad].concat(), 0);
    let ((q, r), (w, v), (u, s, vt)) = (batch.qr(), batch.eigh(), batch.svd());
    gpu().eval([&batch, &q, &r, &w, &v, &u, &s, &vt]).unwrap();

    let products = [q.matmul(r), (&v * w.expand_dims(1)).matmul(v.t()), (&u * s.expand_dims(1)).matmul(&vt)];
    for (number, product) in products.iter().enumerate() {
        for (got, want) in values(product).chunks(144).zip(values(&batch).chunks(144)).take(good.len()) {
            assert_relative(&format!("product {number}"), got, want, 3e-6);
        }
    }
    for vectors in [q, v, u, vt] {
        let gram = values(&vectors.t().matmul(&vectors));
        gram.chunks(144).take(good.len()).for_each(|gram| assert_relative("gram", gram, &values(&eye(12)), 3e-6));
    }
    assert!([w, s].iter().all(|x| values(x)[12 * good.len()..].iter().all(|value| value.is_nan())));
    let x = values(&batch.lstsq(&gpu().ones([12], F32)));
    let is_nan = Vec::from_iter(x.chunks(12).map(|x| x.iter().all(|x| x.is_nan())));
    assert_eq!(is_nan, [true, true, true, false, false, false, true, true]);
}

#[test]
fn empty_arrays_dtypes_and_mistakes() {
    let zeros = |shape: &[usize]| gpu().zeros(shape, F32);
    assert_eq!(zeros(&[0, 70, 70]).cholesky().shape(), [0, 70, 70]);
    assert_eq!(zeros(&[2, 1, 20, 20]).solve(&zeros(&[3, 20, 0])).shape(), [2, 3, 20, 0]);
    assert_eq!(vmap(zeros(&[2, 0, 0]), |a| a.inv()).shape(), [2, 0, 0]);
    assert_eq!(values(&zeros(&[2, 0, 0]).det()), [1.0; 2]);
    assert_eq!(values(&zeros(&[0, 2]).lstsq(&zeros(&[0]))), [0.0; 2]);
    assert_eq!(values(&zeros(&[0]).vector_norm(f32::INFINITY, ..)), [0.0]);
    let ((q, r), (u, s, vt)) = (zeros(&[0, 3]).qr(), zeros(&[3, 0]).svd());
    assert_eq!([&q, &r, &u, &s, &vt].map(Array::shape), [&[0, 0][..], &[0, 3], &[3, 0], &[0], &[0, 0]]);
    let one = gpu().array(&[-4], [1, 1]);
    assert_eq!(
        values(&joined([one.inv(), one.det(), one.eigh().0, one.svd().1, one.qr().1])),
        [-0.25, -4.0, -4.0, 4.0, -4.0]
    );
    let half = one.astype(F16);
    assert_eq!([half.inv(), half.svd().0, half.slogdet().1, half.norm(..)].map(|x| x.dtype()), [F16; 4]);
    assert_eq!([one.lu().0, one.trace(), einsum("ij,jk", &[&one, &one])].map(|x| x.dtype()), [I32; 3]);

    let wide = zeros(&[2, 3]);
    assert_eq!(panic_message(|| wide.eigh()), "eigh: f32[2, 3] is not square");
    assert_eq!(panic_message(|| zeros(&[3]).qr()), "qr: f32[3] is not a matrix");
    assert!(panic_message(|| wide.lstsq(&zeros(&[3]))).starts_with("lstsq: f32[3, 1] does not have a row"));
    for (subscripts, complaint) in [
        ("ij", "names 1 operands"),
        ("ij,j", "does not name each axis"),
        ("ij,jk", "has the size 3 elsewhere"),
        ("ii,jk", "is not square"),
        ("ij,ij->ii", "new or repeated letter"),
        ("ij,ij->k", "new or repeated letter"),
        ("...j,ij->i", "needs `...`"),
        ("i1,ij", "only letters"),
    ] {
        assert!(panic_message(|| einsum(subscripts, &[&wide, &wide])).contains(complaint), "{subscripts}");
    }
}

/// The dispatches and the distinct shaders that `arrays` take.
fn counts(arrays: &[Array]) -> (u64, usize) {
    let plan = arrays[0].device().plan(arrays).unwrap();
    (plan.dispatches(), BTreeSet::from_iter(plan.shaders()).len())
}

#[test]
fn factorizations_take_few_dispatches_and_shaders() {
    let gpu = unrestricted(Options::default());
    let input = |shape: &[usize]| gpu.from_vec(vec![1.0f32; shape.iter().product()], shape);
    for size in [4, 7, 16, 32, 48] {
        let (a, b) = (input(&[1000, size, size]), input(&[1000, size, 1]));
        assert_eq!(counts(&[a.cholesky()]), (1, 1), "side {size}");
        assert!(counts(&[a.solve(&b)]).0 <= 2, "side {size}");
    }
    let (a, y) = (input(&[1024, 1024]), input(&[1024]));
    let likelihood = |covariance: Array| {
        let lower = covariance.cholesky();
        0.5 * lower.solve_triangular(&y, Triangle::Lower).square().sum(..) + lower.diagonal(0, 0, 1).log().sum(..)
    };
    let cases = [
        ("cholesky", vec![a.cholesky()], (130, 25)),
        ("solve_triangular", vec![a.solve_triangular(&y, Triangle::Lower)], (40, 15)),
        ("solve", vec![a.solve(&y)], (1100, 65)),
        ("Gaussian process", <[Array; 2]>::from(value_and_grad(a.clone(), likelihood)).into(), (280, 65)),
    ];
    for (name, arrays, (most_dispatches, most_shaders)) in cases {
        let (dispatches, shaders) = counts(&arrays);
        println!("{name}: {dispatches} dispatches, {shaders} shaders");
        assert!(dispatches <= most_dispatches && shaders <= most_shaders, "{name}: {dispatches} and {shaders}");
    }
}

#[test]
fn blocks_are_written_in_place_and_loops_with_solves_stay_one_kernel() {
    let gpu = fresh();
    let a = Rng(1).array(&gpu, &[290, 290]) + gpu.eye(290, F32) * 30;
    a.eval().unwrap();
    let (before, b) = (gpu.counters().copied_bytes, a.slice(1, ..3));
    let results = [a.cholesky().cholesky_solve(&b), a.solve(&b)];
    gpu.eval(&results).unwrap();
    assert_eq!(gpu.counters().copied_bytes, before);

    for size in [3, 12] {
        let step = |a: Array| a.cholesky().solve(&a).square().sum(..);
        let last = fori_loop(0..20, Rng(1).array(&gpu, &[100, size, size]), |_, a| &a - grad(a.clone(), step));
        assert_eq!(gpu.plan([&last]).unwrap().loops(), [LoopPath::Kernel { lanes: 100 }], "side {size}");
    }
}
