"""Writes `scipy.json`: what SciPy and NumPy give for special functions, quantiles and distributions.

Run `python scipy_tables.py data`. Each list of numbers is one string, since JSON has no NaN or infinity.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy
from scipy import special, stats

Function = Callable[..., Any]
Table = dict[str, str]

INF = np.inf
RNG = np.random.default_rng(1)
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -2.0, 2.0, 1e-30, -1e-30, 3e38, -3e38, INF, -INF, np.nan]
# Draws are counted between the quantiles at these probabilities.
LEVELS = np.array([0.001, 0.01, 0.05, *np.arange(1, 10) / 10, 0.95, 0.99, 0.999])


def text(values: Any) -> str:
    return " ".join(f"{value:.10g}" for value in np.ravel(values))


def f32(values: Any) -> np.ndarray:
    return np.asarray(values, np.float32).astype(np.float64)


def spread(low: float, high: float) -> np.ndarray:
    return RNG.uniform(low, high, 40)


def near(point: float) -> np.ndarray:
    distances = np.geomspace(2e-7, 0.3, 8)
    return np.r_[point - distances, point + distances]


def density(x: np.ndarray) -> np.ndarray:
    return stats.norm.pdf(x)


def log_ndtr_slope(x: np.ndarray) -> np.ndarray:
    return np.sqrt(2 / np.pi) / special.erfcx(-x / np.sqrt(2))


def trigamma(x: np.ndarray) -> np.ndarray:
    """SciPy's takes time in proportion to a negative argument, so those are reflected."""
    positive = special.polygamma(1, np.where(x < 0, 1 - x, x))
    return np.where(x < 0, (np.pi / np.sin(np.pi * (x - np.round(x)))) ** 2 - positive, positive)


def functions() -> dict[str, Table]:
    sizes = np.geomspace(1e-20, 1e30, 21)
    unit, wide = np.r_[spread(-1, 1), near(1), near(-1)], np.r_[spread(-4, 4), spread(-90, 90), 89.3, 89.5]
    normal, positive = np.r_[spread(-3, 3), spread(-13, 13)], np.r_[spread(0, 12), near(1.4616321)]
    tails = np.r_[spread(0, 1), np.geomspace(2e-38, 0.1, 60), near(0.5), near(1)]
    rows: dict[str, tuple[Function, Function, np.ndarray]] = {
        "tan": (np.tan, lambda x: np.cos(x) ** -2, np.r_[wide, near(np.pi / 2), near(np.pi)]),
        "asin": (np.arcsin, lambda x: (1 - x * x) ** -0.5, unit),
        "acos": (np.arccos, lambda x: -((1 - x * x) ** -0.5), unit),
        "atan": (np.arctan, lambda x: 1 / (1 + x * x), wide),
        "sinh": (np.sinh, np.cosh, wide),
        "cosh": (np.cosh, np.sinh, wide),
        "asinh": (np.arcsinh, lambda x: 1 / np.hypot(1, x), wide),
        "acosh": (np.arccosh, lambda x: 1 / np.sqrt(x - 1) / np.sqrt(x + 1), np.r_[spread(1, 9), near(1)]),
        "atanh": (np.arctanh, lambda x: 1 / (1 - x * x), unit),
        "softplus": (special.softplus, special.expit, wide),
        "log_sigmoid": (special.log_expit, lambda x: special.expit(-x), wide),
        "erfc": (special.erfc, lambda x: -2 / np.sqrt(np.pi) * np.exp(-x * x), normal * 0.7),
        "ndtr": (special.ndtr, density, normal),
        "log_ndtr": (special.log_ndtr, log_ndtr_slope, np.r_[normal, spread(-300, 0)]),
        "ndtri": (special.ndtri, lambda p: 1 / density(special.ndtri(p)), tails),
        "digamma": (special.digamma, trigamma, np.r_[positive, near(-3), spread(-9, 0)]),
        "lgamma": (special.gammaln, special.digamma, positive),
    }
    tables = {}
    for name, (function, slope, own) in rows.items():
        x = f32(np.r_[EDGES, sizes, -sizes, own])
        tables[name] = {"x": text(x), "y": text(function(x)), "slope": text(slope(x))}
    y, x = f32([np.r_[grid.ravel(), spread(-3, 3)] for grid in np.meshgrid(EDGES, EDGES)])
    slopes = {"by_y": text(x / (x * x + y * y)), "by_x": text(-y / (x * x + y * y))}
    return {**tables, "atan2": {"y": text(y), "x": text(x), "angle": text(np.arctan2(y, x)), **slopes}}


def arrays() -> Table:
    x = f32(RNG.normal(size=(3, 4, 5)))
    results = {
        "x": x,
        "roll": [np.roll(x, shift, axis) for shift, axis in [(1, 0), (-2, 1), (13, -1), (0, 2)]],
        "diagonal": np.concatenate([x.diagonal(*args).ravel() for args in [(0, 0, 1), (2, 1, 2), (-1, 2, 0)]]),
        "quantile": np.quantile(x, 0.3, 1),
        "quantiles": np.quantile(x, f32([0, 0.1, 0.5, 0.95, 1]), (0, 2)),
        "median": np.r_[np.median(x), np.median(x, 2).ravel()],
    }
    return {name: text(result) for name, result in results.items()}


def binned(distribution: Any, parameters: tuple[float, ...], dtype: type = np.float32) -> Table:
    """Edges that `dtype` can hold, and the probability of a draw that is at most each."""
    edges = distribution.ppf(LEVELS).astype(dtype)
    if dtype is np.float32:
        edges = edges[(abs(edges) > 1e-30) & (abs(edges) < 1e30) & (edges != 1)]
        # Values round to an edge from up to half a step above it.
        limits = (f32(np.unique(edges)) + f32(np.nextafter(np.unique(edges), np.float32(INF)))) / 2
    else:
        limits = np.unique(edges)
    return {"parameters": text(parameters), "edges": text(np.unique(edges)), "cdf": text(distribution.cdf(limits))}


def distributions() -> dict[str, list[Table]]:
    shapes = [(1e-3,), (0.1,), (0.9,), (1,), (2.5,), (40,), (1e6,), (1e10,)]
    pairs = [(1e-3, 2e-3), (0.5, 0.5), (2, 5), (1e-2, 30), (1e3, 1), (1e6, 3e6)]
    bounds = [(-INF, INF), (-1, 2), (0, INF), (1e-6, 2e-6), (-6, -5), (7.9, INF), (8, 9), (30, INF), (-INF, -30)]
    bounds += [(-12.0625, -12), (300, 301)]
    rates = [(0.01,), (1,), (9.9,), (10,), (15.5,), (333.25,), (1e8,), (2e9,)]
    trials = [(1, 0.25), (7, 0.5), (19, 0.5), (20, 0.5), (100, 0.875), (1000, 0.01), (1e9, 3e-9), (1e9, 0.3125)]
    trials += [(1e9, 2e-8), (2**31 - 1, 0.75)]
    return {
        "gamma": [binned(stats.gamma(*row), row) for row in shapes],
        "log_gamma": [binned(stats.loggamma(*row), row) for row in [(1e-6,), *shapes[:-1]]],
        "beta": [binned(stats.beta(*row), row) for row in pairs],
        "student_t": [binned(stats.t(*row), row) for row in [(0.05,), (1,), (2,), (7.5,), (1e6,), (INF,)]],
        "truncated_normal": [binned(stats.truncnorm(*row), row) for row in bounds],
        "poisson": [binned(stats.poisson(*row), row, np.int64) for row in rates],
        "binomial": [binned(stats.binom(*row), row, np.int64) for row in trials],
    }


def slope_tables(quantile: Function, rows: list[tuple[float, ...]]) -> list[Table]:
    """Quantiles on a fine grid, and their derivatives by each parameter, which are a draw's pathwise gradients."""
    levels, tables = special.ndtr(np.linspace(-3.6, 3.6, 97)), []
    for row in rows:
        table = {"parameters": text(row), "x": text(quantile(levels, *row))}
        for number, parameter in enumerate(row):
            step = np.eye(len(row))[number] * (1e-5 * abs(parameter) if np.isfinite(parameter) else 1)
            difference = quantile(levels, *(row + step)) - quantile(levels, *(row - step))
            table[f"slope{number}"] = text(difference / (2 * step[number]))
        tables.append(table)
    return tables


def gradients() -> dict[str, list[Table]]:
    return {
        "log_gamma": slope_tables(stats.loggamma.ppf, [(1e-3,), (0.3,), (1,), (2.5,), (7.5,), (9,), (300,), (1e6,)]),
        "truncated_normal": slope_tables(stats.truncnorm.ppf, [(-1, 2), (3, INF), (8, 9), (30, INF), (-10.25, -10)]),
    }


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        parts = {part.__name__: part() for part in [functions, arrays, distributions, gradients]}
    producer = f"scipy {scipy.__version__}, numpy {np.__version__}"
    (Path(sys.argv[1]) / "scipy.json").write_text(json.dumps({"producer": producer, **parts}, indent=1) + "\n")
