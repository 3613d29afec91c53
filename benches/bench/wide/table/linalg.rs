//! Linear algebra.

use super::*;
use lazuli::{Array, Triangle, einsum};

/// A matrix on the CPU, as its rows.
type Matrix = Vec<Vec<f64>>;

/// `count` matrices of a `size`, and a right-hand side for each.
fn systems(count: usize, size: usize) -> Vec<Input> {
    vec![signed([count, size, size]), signed([count, size, 1])]
}

fn many(draw: &mut Draw) -> Vec<Input> {
    systems(draw.size(10..100, 10_000..100_000), draw.among(2..9))
}

fn medium(draw: &mut Draw) -> Vec<Input> {
    systems(draw.size(2..6, 2000..10_000), draw.size(9..16, 16..65))
}

fn one(draw: &mut Draw) -> Vec<Input> {
    systems(1, draw.size(8..16, 200..2000))
}

/// Matrices with four times as many rows as columns, and a right-hand side for each.
fn tall(draw: &mut Draw) -> Vec<Input> {
    let [count, columns] = [draw.size(2..6, 500..2000), draw.size(3..6, 8..32)];
    vec![signed([count, 4 * columns, columns]), signed([count, 4 * columns, 1])]
}

/// Only the matrices of some systems.
fn matrices(mut systems: Vec<Input>) -> Vec<Input> {
    systems.truncate(1);
    systems
}

/// Symmetric, and with a diagonal that outweighs the rest.
fn definite(x: &Array) -> Array {
    x + x.t() + x.device().eye(x.dim(-1), F32) * (2 * x.dim(-1)) as f32
}

fn square(size: usize, element: impl Fn(usize, usize) -> f64) -> Matrix {
    (0..size).map(|i| (0..size).map(|j| element(i, j)).collect()).collect()
}

/// One matrix of [`definite`].
fn definite_on_cpu(x: &Host, matrix: usize) -> Matrix {
    square(x.dim(1), |i, j| x.at(&[matrix, i, j]) + x.at(&[matrix, j, i]) + 2.0 * x.dim(1) as f64 * f64::from(i == j))
}

fn column(x: &Host, matrix: usize, column: usize) -> Vec<f64> {
    (0..x.dim(1)).map(|row| x.at(&[matrix, row, column])).collect()
}

/// The products of the columns of one matrix with each other.
fn gram(x: &Host, matrix: usize) -> Matrix {
    let columns = Vec::from_iter((0..x.dim(2)).map(|j| column(x, matrix, j)));
    square(columns.len(), |i, j| dot(columns[i].clone(), columns[j].clone()))
}

/// The Cholesky factor.
fn factor(mut a: Matrix) -> Matrix {
    for i in 0..a.len() {
        for j in 0..=i {
            let rest = a[i][j] - sum(a[i][..j].iter().zip(&a[j]).map(|(x, y)| x * y));
            a[i][j] = if i == j { rest.sqrt() } else { rest / a[j][j] };
        }
        a[i][i + 1..].fill(0.0);
    }
    a
}

fn forward(l: &Matrix, mut y: Vec<f64>) -> Vec<f64> {
    (0..y.len()).for_each(|i| y[i] = (y[i] - sum((0..i).map(|j| l[i][j] * y[j]))) / l[i][i]);
    y
}

/// The solution of the system whose Cholesky factor is `l`.
fn forward_and_back(l: &Matrix, b: Vec<f64>) -> Vec<f64> {
    let (size, mut y) = (b.len(), forward(l, b));
    (0..size).rev().for_each(|i| y[i] = (y[i] - sum((i + 1..size).map(|j| l[j][i] * y[j]))) / l[i][i]);
    y
}

fn log_determinant(l: &Matrix) -> f64 {
    2.0 * sum(l.iter().enumerate().map(|(i, row)| row[i].ln()))
}

/// The eigenvalues of a symmetric matrix in ascending order, by Jacobi's method.
fn eigenvalues(mut a: Matrix) -> Vec<f64> {
    let size = a.len();
    for (p, q) in (0..12).flat_map(|_| (0..size).flat_map(|q| (0..q).map(move |p| (p, q)))) {
        let angle = if a[p][q] == 0.0 { 0.0 } else { 0.5 * (2.0 * a[p][q] / (a[q][q] - a[p][p])).atan() };
        let (sin, cos) = angle.sin_cos();
        let rotated = |x: f64, y: f64| (cos * x - sin * y, sin * x + cos * y);
        (0..size).for_each(|k| (a[p][k], a[q][k]) = rotated(a[p][k], a[q][k]));
        a.iter_mut().for_each(|row| (row[p], row[q]) = rotated(row[p], row[q]));
    }
    let mut diagonal = Vec::from_iter((0..size).map(|i| a[i][i]));
    diagonal.sort_by(f64::total_cmp);
    diagonal
}

/// The negative log-likelihood of observations at some points, without its constant.
fn gaussian_process(x: &[Array]) -> Array {
    let (points, observed) = (&x[0], &x[1]);
    let covariance = (-(points.expand_dims(1) - points).square()).exp() + points.device().eye(points.size(), F32);
    let lower = covariance.cholesky();
    0.5 * lower.solve_triangular(observed, Triangle::Lower).square().sum(..) + lower.diagonal(0, 0, 1).log().sum(..)
}

fn gaussian_process_on_cpu(x: &[Host], _: &[usize]) -> f64 {
    let points = x[0].all();
    let l = factor(square(points.len(), |i, j| (-(points[i] - points[j]).powi(2)).exp() + f64::from(i == j)));
    let whitened = forward(&l, x[1].all());
    0.5 * (dot(whitened.clone(), whitened) + log_determinant(&l))
}

#[rustfmt::skip]
pub fn rows() -> Vec<Row> {
    fn factor_at(x: &[Host], at: &[usize]) -> Matrix {
        factor(definite_on_cpu(&x[0], at[0]))
    }
    let cholesky = |name, inputs| row(name, &[F32], inputs, |x| definite(&x[0]).cholesky(), |x, at| factor_at(x, at)[at[1]][at[2]]);
    let solve = |name, inputs| row(name, &[F32], inputs, |x| definite(&x[0]).solve(&x[1]),
        |x, at| forward_and_back(&factor_at(x, at), column(&x[1], at[0], 0))[at[1]]);
    let with_gradients = [
        cholesky("cholesky of many", |d| matrices(many(d))),
        solve("solve many", many),
        row("Gaussian process", &[F32], |d| { let n = d.size(10..30, 800..1300); vec![between([n], -20.0, 20.0), signed([n])] },
            gaussian_process, gaussian_process_on_cpu),
        row("trace", &[F32], |d| matrices(medium(d)), |x| x[0].trace(), |x, at| sum((0..x[0].dim(1)).map(|i| x[0].at(&[at[0], i, i])))),
        row("norm", FLOATS, matrix, |x| x[0].norm(1), |x, at| dot(x[0].row(at), x[0].row(at)).sqrt()),
        row("vector_norm", FLOATS, matrix, |x| x[0].vector_norm(1.0, 1), |x, at| sum(x[0].row(at).into_iter().map(f64::abs))),
        row("einsum", FLOATS, |d| { let [b, h, n, k] = [d.among(2..5), d.among(2..9), d.size(4..20, 200..800), d.among(16..100)]; vec![signed([b, n, h, k]); 2] },
            |x| einsum("bqhd,bkhd->bhqk", x), |x, at| dot(x[0].row(&[at[0], at[2], at[1]]), x[1].row(&[at[0], at[3], at[1]]))),
    ];
    let others = [
        cholesky("cholesky of medium ones", |d| matrices(medium(d))),
        cholesky("cholesky of one", |d| matrices(one(d))),
        solve("solve medium ones", medium),
        solve("solve one", one),
        row("solve_triangular", &[F32], one, |x| definite(&x[0]).solve_triangular(&x[1], Triangle::Lower),
            |x, at| forward(&definite_on_cpu(&x[0], 0), column(&x[1], 0, 0))[at[1]]),
        row("cholesky_solve", &[F32], medium, |x| definite(&x[0]).cholesky_solve(&x[1]),
            |x, at| forward_and_back(&definite_on_cpu(&x[0], at[0]), column(&x[1], at[0], 0))[at[1]]),
        row("lu", &[F32], |d| matrices(medium(d)), |x| definite(&x[0]).lu().2, |x, at| { let l = factor_at(x, at); l[at[1]][at[1]] * l[at[2]][at[1]] }),
        row("inv", &[F32], |d| matrices(one(d)), |x| definite(&x[0]).inv(),
            |x, at| forward_and_back(&factor_at(x, at), (0..x[0].dim(1)).map(|i| f64::from(i == at[2])).collect())[at[1]]),
        row("slogdet", &[F32], |d| matrices(medium(d)), |x| definite(&x[0]).slogdet().1, |x, at| log_determinant(&factor_at(x, at))),
        row("det", &[F32], |d| matrices(many(d)), |x| definite(&x[0]).det(), |x, at| log_determinant(&factor_at(x, at)).exp()),
        row("qr", &[F32], |d| matrices(tall(d)), |x| x[0].qr().1.abs(), |x, at| factor(gram(&x[0], at[0]))[at[2]][at[1]].abs()),
        row("lstsq", &[F32], tall, |x| x[0].lstsq(&x[1]), |x, at| {
            let projected = (0..x[0].dim(2)).map(|j| dot(column(&x[0], at[0], j), column(&x[1], at[0], 0)));
            forward_and_back(&factor(gram(&x[0], at[0])), projected.collect())[at[1]]
        }),
        row("eigenvalues", &[F32], |d| matrices(medium(d)), |x| definite(&x[0]).eigh().0, |x, at| eigenvalues(definite_on_cpu(&x[0], at[0]))[at[1]]),
        row("singular values", &[F32], |d| matrices(tall(d)), |x| x[0].svd().1, |x, at| eigenvalues(gram(&x[0], at[0]))[x[0].dim(2) - 1 - at[1]].sqrt()),
    ];
    with_gradients.into_iter().chain(others.map(Row::without_gradient)).collect()
}
