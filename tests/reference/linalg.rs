//! Linear algebra against what `linalg_tables.py` writes: NumPy's values, and the residuals of LAPACK in f32.

use crate::common::*;
use lazuli::{Array, DType, Triangle, einsum};
use serde_json::Value;
use std::collections::BTreeMap;
use std::sync::LazyLock;

static TABLES: LazyLock<Value> = LazyLock::new(|| {
    serde_json::from_str(&std::fs::read_to_string(crate::folder().join("linalg.json")).unwrap()).unwrap()
});

fn numbers(list: &Value) -> Vec<f64> {
    list.as_str().unwrap().split_whitespace().map(|number| number.parse().unwrap()).collect()
}

fn uniform(seed: u64, shape: &[usize]) -> Array {
    Rng(seed).array(gpu(), shape)
}

#[test]
fn values_are_numpys() {
    let check = |name: &str, parts: &[Array]| {
        let got = Vec::from_iter(parts.iter().flat_map(values));
        assert_relative(name, &got, &numbers(&TABLES["values"][name]), 1e-5);
    };
    let (a, b, tall) = (uniform(1, &[2, 5, 5]), uniform(2, &[5, 3]), uniform(3, &[2, 5, 3]));
    let eye = gpu().eye(5, DType::F32);
    let lower = (a.matmul(a.t()) + &eye).cholesky();
    check("cholesky_solve", &[lower.cholesky_solve(&b)]);
    check("cholesky", &[lower]);
    check(
        "solve_triangular",
        &[Triangle::Lower, Triangle::Upper].map(|half| (&a + 2 * &eye).solve_triangular(&b, half)),
    );
    check("solve", &[a.solve(&b)]);
    check("inv", &[a.inv()]);
    check("lu", &<[Array; 3]>::from(a.lu())[1..]);
    check("det", &[a.det()]);
    check("slogdet", &[5, 50, 150].map(|size| <[Array; 2]>::from(uniform(4, &[4, size, size]).slogdet())).concat());
    check("trace", &[tall.trace()]);
    check("qr", &[tall.qr(), tall.t().qr()].map(<[Array; 2]>::from).concat());
    check("lstsq", &[tall.lstsq(&b), tall.t().lstsq(&b.slice(0, ..3))]);
    check("eigh", &<[Array; 2]>::from(a.eigh()).map(|part| part.abs()));
    check("svd", &[tall.svd(), tall.t().svd()].map(|(u, s, vt)| [u.abs(), s, vt.abs()]).concat());
    check("norm", &[tall.norm([1, 2]), tall.norm(0)]);
    check("vector_norm", &[0.0, 1.0, 3.0, 0.5, -1.0, f32::INFINITY, f32::NEG_INFINITY].map(|p| b.vector_norm(p, 0)));
}

#[test]
fn einsum_is_numpys() {
    for case in TABLES["einsums"].as_array().unwrap() {
        let subscripts = case["subscripts"].as_str().unwrap();
        let mut shapes: Vec<Vec<usize>> = serde_json::from_str(case["shapes"].as_str().unwrap()).unwrap();
        let result_shape = shapes.pop().unwrap();
        let result =
            einsum(subscripts, &Vec::from_iter(shapes.iter().zip(0..).map(|(shape, seed)| uniform(seed, shape))));
        assert_eq!(result.shape(), result_shape, "{subscripts}");
        assert_relative(subscripts, &values(&result), &numbers(&case["result"]), 2e-6);
    }
}

/// A matrix on the host, where residuals are computed in f64.
#[derive(Clone)]
struct Matrix {
    columns: usize,
    elements: Vec<f64>,
}

impl Matrix {
    fn new(rows: usize, columns: usize, element: impl Fn(usize, usize) -> f64) -> Self {
        Self { columns, elements: (0..rows * columns).map(|at| element(at / columns, at % columns)).collect() }
    }

    fn uniform(seed: usize, rows: usize, columns: usize) -> Self {
        Self { columns, elements: Rng(seed as u64).floats(rows * columns).into_iter().map(f64::from).collect() }
    }

    fn covariance(seed: usize, size: usize) -> Self {
        let points = Self::uniform(seed, 1, size).elements;
        let exact = |i: usize, j: usize| 1.0 / (1.0 + (points[i] - points[j]).powi(2)) + 1e-4 * f64::from(i == j);
        Self::new(size, size, |i, j| f64::from(exact(i, j) as f32))
    }

    /// Each matrix of a `batch`. A vector counts as one row.
    fn each_of(batch: &Array) -> Vec<Self> {
        let (all, columns) = (values(batch), batch.dim(-1));
        all.chunks(all.len() / batch.dim(0)).map(|elements| Self { columns, elements: elements.to_vec() }).collect()
    }

    fn upload(batch: &[Self]) -> Array {
        let elements = batch.iter().flat_map(|matrix| &matrix.elements).map(|&element| element as f32);
        gpu().from_vec(elements.collect(), [batch.len(), batch[0].rows(), batch[0].columns])
    }

    fn rows(&self) -> usize {
        self.elements.len() / self.columns
    }

    fn at(&self, row: usize, column: usize) -> f64 {
        self.elements[row * self.columns + column]
    }

    fn t(&self) -> Self {
        Self::new(self.columns, self.rows(), |i, j| self.at(j, i))
    }

    fn times(&self, other: &Self) -> Self {
        Self::new(self.rows(), other.columns, |i, j| (0..self.columns).map(|k| self.at(i, k) * other.at(k, j)).sum())
    }

    fn times_diagonal(&self, row: &Self) -> Self {
        Self::new(self.rows(), self.columns, |i, j| self.at(i, j) * row.at(0, j))
    }

    fn norm(&self) -> f64 {
        self.elements.iter().map(|element| element * element).sum::<f64>().sqrt()
    }

    fn distance(&self, want: &Self) -> f64 {
        Self::new(self.rows(), self.columns, |i, j| self.at(i, j) - want.at(i, j)).norm() / want.norm()
    }

    fn orthogonality(&self) -> f64 {
        self.t().times(self).distance(&Self::new(self.columns, self.columns, |i, j| f64::from(i == j)))
    }

    fn backward_error(&self, x: &Self, b: &Self) -> f64 {
        self.times(x).distance(b) * b.norm() / (self.norm() * x.norm())
    }
}

/// Compares the worst residuals of `count` matrices of a `size` with LAPACK's. `--nocapture` shows them.
fn check_residuals(size: usize, count: usize) {
    let mut failures = Vec::new();
    for (kind, is_definite) in [("uniform", false), ("covariance", true)] {
        let lapack: BTreeMap<String, f64> =
            serde_json::from_value(TABLES["residuals"][format!("{kind} {size}")].clone()).unwrap();
        let matrix =
            |seed| if is_definite { Matrix::covariance(seed, size) } else { Matrix::uniform(seed, size, size) };
        let a = Vec::from_iter((0..count).map(matrix));
        // A right-hand side near the columns has a small solution, whose residual is the hardest to keep small.
        let b = Vec::from_iter(a.iter().enumerate().map(|(seed, a)| {
            let noise = Matrix::uniform(seed + 100, size, 3);
            Matrix::new(size, 3, |i, j| f64::from((a.at(i, j) + 1e-3 * noise.at(i, j)) as f32))
        }));
        let (matrices, sides, mut checked) = (Matrix::upload(&a), Matrix::upload(&b), 0);
        let mut check = |name: &str, residual: &dyn Fn(usize) -> f64| {
            let worst = (0..count).map(|i| residual(i).abs()).max_by(f64::total_cmp).unwrap();
            let report = format!("{name} of {kind} {size}: {worst:.2e}, {:.1} times LAPACK's", worst / lapack[name]);
            println!("{report}");
            failures.extend((worst.is_nan() || worst > 10.0 * lapack[name]).then_some(report));
            checked += 1;
        };

        let [order, lower, upper] = read(matrices.lu());
        let permuted = |i: usize| Matrix::new(size, size, |row, column| a[i].at(order[i].at(0, row) as usize, column));
        check("lu", &|i| lower[i].times(&upper[i]).distance(&permuted(i)));
        let [x] = read([matrices.solve(&sides)]);
        check("solve", &|i| a[i].backward_error(&x[i], &b[i]));
        let [q, r] = read(matrices.qr());
        check("qr", &|i| q[i].times(&r[i]).distance(&a[i]));
        check("qr orthogonality", &|i| q[i].orthogonality());
        if is_definite {
            let factor = matrices.cholesky();
            let (y, x) = (factor.solve_triangular(&sides, Triangle::Lower), factor.cholesky_solve(&sides));
            let [lower, y, x] = read([factor, y, x]);
            check("cholesky", &|i| lower[i].times(&lower[i].t()).distance(&a[i]));
            check("solve_triangular", &|i| lower[i].backward_error(&y[i], &b[i]));
            check("cholesky_solve", &|i| a[i].backward_error(&x[i], &b[i]));
        }
        if lapack.contains_key("eigh") {
            let ([w, v], [u, s, vt]) = (read(matrices.eigh()), read(matrices.svd()));
            let symmetric = |i: usize| Matrix::new(size, size, |row, column| a[i].at(row.max(column), row.min(column)));
            check("eigh", &|i| v[i].times_diagonal(&w[i]).times(&v[i].t()).distance(&symmetric(i)));
            check("eigh orthogonality", &|i| v[i].orthogonality());
            check("svd", &|i| u[i].times_diagonal(&s[i]).times(&vt[i]).distance(&a[i]));
            check("svd orthogonality", &|i| u[i].orthogonality().max(vt[i].t().orthogonality()));
            assert!(w.iter().all(|w| w.elements.is_sorted()) && s.iter().all(|s| s.elements.iter().rev().is_sorted()));
        }
        assert_eq!(checked, lapack.len());
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

fn read<const N: usize>(batches: impl Into<[Array; N]>) -> [Vec<Matrix>; N] {
    let batches = batches.into();
    gpu().eval(&batches).unwrap();
    batches.each_ref().map(Matrix::each_of)
}

#[test]
fn residuals_of_small_matrices_are_within_ten_times_lapacks() {
    [(4, 32), (8, 16), (21, 4)].into_iter().for_each(|(size, count)| check_residuals(size, count));
}

#[test]
fn residuals_of_blocked_matrices_are_within_ten_times_lapacks() {
    [(70, 2), (290, 1)].into_iter().for_each(|(size, count)| check_residuals(size, count));
}
