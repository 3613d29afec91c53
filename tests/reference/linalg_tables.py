"""Writes `linalg.json`: NumPy's values for linear algebra, and the residuals of LAPACK in f32.

Run `python linalg_tables.py data`. The inputs are not stored: `linalg.rs` makes the same ones from their seeds.
"""

import json
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import scipy
from scipy import linalg
from scipy_tables import f32, text

# The number of matrices of each side.
BATCHES = {4: 32, 8: 16, 21: 4, 70: 2, 290: 1}
LARGEST_FOR_JACOBI = 70
EINSUMS = [
    ("ij,jk->ik", [(2, 3), (3, 4)]),
    ("ba,Ab", [(2, 3), (4, 2)]),
    ("ii", [(3, 3)]),
    ("iji->j", [(2, 3, 2)]),
    ("iii,j->ji", [(2, 2, 2), (3,)]),
    ("ijk->kj", [(2, 3, 2)]),
    ("...ij,...jk", [(2, 1, 2, 3), (3, 3, 1)]),
    ("i...j, j -> ...i", [(2, 3, 4), (4,)]),
    ("ij,ij->j", [(1, 3), (4, 3)]),
    ("bi,oij,bj->bo", [(2, 3), (4, 3, 2), (2, 2)]),
    ("ab,cd,bc,e->da", [(2, 3), (4, 2), (3, 4), (5,)]),
    (",i->i", [(), (3,)]),
    ("ij,jk->ik", [(2, 0), (0, 3)]),
]


def uniform(seed: int, *shape: int) -> np.ndarray:
    """What `Rng(seed).array` gives in the Rust tests."""
    z = np.uint64(seed) + np.arange(1, math.prod(shape) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> 27) * np.uint64(0x94D049BB133111EB)
    return (((z ^ z >> 31) >> 40) / 2**23 - 1).reshape(shape)


def covariance(seed: int, size: int) -> np.ndarray:
    """That of a Gaussian process with little noise. Its condition number is about 5,000 times its side."""
    points = uniform(seed, size)
    return f32(1 / (1 + (points[:, None] - points) ** 2) + 1e-4 * np.eye(size))


def distance(got: np.ndarray, want: np.ndarray) -> float:
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def residuals_of(a: np.ndarray, seed: int, is_definite: bool) -> dict[str, float]:
    def lapack(function: Any, *arrays: np.ndarray, **options: Any) -> Any:
        results = function(*(array.astype(np.float32) for array in arrays), **options)
        return [f32(result) for result in results] if isinstance(results, tuple) else f32(results)

    def backward_error(matrix: np.ndarray, x: np.ndarray) -> float:
        return float(np.linalg.norm(matrix @ x - b) / (np.linalg.norm(matrix) * np.linalg.norm(x)))

    size, eye = len(a), np.eye(len(a))
    b = f32(a[:, :3] + 1e-3 * uniform(seed + 100, size, 3))
    p, lower, upper = lapack(linalg.lu, a)
    q, r = lapack(linalg.qr, a)
    found = {
        "lu": distance(p @ lower @ upper, a),
        "solve": backward_error(a, lapack(linalg.solve, a, b, assume_a="general")),
        "qr": distance(q @ r, a),
        "qr orthogonality": distance(q.T @ q, eye),
    }
    if is_definite:
        lower = lapack(linalg.cholesky, a, lower=True)
        found["cholesky"] = distance(lower @ lower.T, a)
        found["solve_triangular"] = backward_error(lower, lapack(linalg.solve_triangular, lower, b, lower=True))
        found["cholesky_solve"] = backward_error(a, lapack(lambda low, b: linalg.cho_solve((low, True), b), lower, b))
    if size <= LARGEST_FOR_JACOBI:
        w, v = lapack(linalg.eigh, a, driver="evd")
        u, s, vt = lapack(linalg.svd, a)
        found["eigh"] = distance(v * w @ v.T, np.tril(a) + np.tril(a, -1).T)
        found["eigh orthogonality"] = distance(v.T @ v, eye)
        found["svd"] = distance(u * s @ vt, a)
        found["svd orthogonality"] = max(distance(u.T @ u, eye), distance(vt @ vt.T, eye))
    return found


def residuals() -> dict[str, dict[str, float]]:
    """The worst of each batch."""
    tables = {}
    for size, count in BATCHES.items():
        for kind in ["uniform", "covariance"]:
            matrices = [uniform(i, size, size) if kind == "uniform" else covariance(i, size) for i in range(count)]
            each = [residuals_of(a, seed, kind == "covariance") for seed, a in enumerate(matrices)]
            tables[f"{kind} {size}"] = {name: float(f"{max(one[name] for one in each):.3g}") for name in each[0]}
    return tables


def values() -> dict[str, str]:
    a, b, tall = uniform(1, 2, 5, 5), uniform(2, 5, 3), uniform(3, 2, 5, 3)
    lower = np.linalg.cholesky(a @ a.mT + np.eye(5))
    results = {
        "cholesky": [lower],
        "cholesky_solve": [np.linalg.solve(lower @ lower.mT, b)],
        "solve_triangular": [np.linalg.solve(part(a + 2 * np.eye(5)), b) for part in [np.tril, np.triu]],
        "solve": [np.linalg.solve(a, b)],
        "inv": [np.linalg.inv(a)],
        "lu": linalg.lu(a)[1:],
        "det": [np.linalg.det(a)],
        "slogdet": [part for size in [5, 50, 150] for part in np.linalg.slogdet(uniform(4, 4, size, size))],
        "trace": [np.linalg.trace(tall)],
        "qr": [*np.linalg.qr(tall), *np.linalg.qr(tall.mT)],
        "lstsq": [np.linalg.pinv(tall) @ b, np.linalg.pinv(tall.mT) @ b[:3]],
        "eigh": map(np.abs, np.linalg.eigh(a)),
        "svd": [np.abs(part) for x in [tall, tall.mT] for part in np.linalg.svd(x, full_matrices=False)],
        "norm": [np.linalg.norm(tall, axis=(1, 2)), np.linalg.norm(tall, axis=0)],
        "vector_norm": [np.linalg.vector_norm(b, axis=0, ord=p) for p in [0, 1, 3, 0.5, -1, np.inf, -np.inf]],
    }
    return {name: text(np.concatenate([np.ravel(part) for part in parts])) for name, parts in results.items()}


def einsums() -> list[dict[str, str]]:
    tables = []
    for subscripts, shapes in EINSUMS:
        result = np.einsum(subscripts, *(uniform(seed, *shape) for seed, shape in enumerate(shapes)))
        shapes_text = json.dumps([*shapes, result.shape])
        tables.append({"subscripts": subscripts, "shapes": shapes_text, "result": text(result)})
    return tables


if __name__ == "__main__":
    parts = {part.__name__: part() for part in [values, einsums, residuals]}
    producer = f"scipy {scipy.__version__}, numpy {np.__version__}"
    (Path(sys.argv[1]) / "linalg.json").write_text(json.dumps({"producer": producer, **parts}, indent=1) + "\n")
