"""Writes `torch.json`: what PyTorch and NumPy give for convolution, pooling and the smaller array functions.

Run `python torch_tables.py data`. An array is one string of its shape and its numbers, since JSON has no NaN
or infinity. Images have their channels last, and weights have lazuli's layout.
"""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Function = Callable[..., Any]
Case = dict[str, list[str]]

INF, NAN = np.inf, np.nan
RNG = np.random.default_rng(1)


def text(array: Any) -> str:
    array = np.asarray(array.detach() if isinstance(array, Tensor) else array, np.float64)
    return " ".join(map(str, array.shape)) + ": " + " ".join(f"{value:.9g}" for value in array.ravel())


def draw(*shape: int) -> np.ndarray:
    """Multiples of 1/8, which are short to write and exact in every float dtype."""
    return RNG.integers(-16, 17, shape) / 8


def case(function: Function, *inputs: Any) -> Case:
    """The inputs and the result. For a function of tensors, also a cotangent and the gradients that it gives."""
    tensors = [torch.tensor(np.float32(x), dtype=torch.float64, requires_grad=True) for x in inputs]
    result = function(*tensors)
    table = {"inputs": [text(x) for x in tensors], "result": [text(result)]}
    if isinstance(result, Tensor) and result.requires_grad:
        # It has no zeros, since in lazuli those contribute zero even against NaN.
        cotangent = torch.tensor(draw(*result.shape) + 1 / 16)
        gradients = torch.autograd.grad(result, tensors, cotangent)
        table |= {"cotangent": [text(cotangent)], "gradients": [text(gradient) for gradient in gradients]}
    return table


def channels_last(function: Function, **settings: Any) -> Function:
    return lambda *x: function(*(y.movedim(-1, 1) for y in x), **settings).movedim(1, -1)


def transposed(function: Function, groups: int = 1, **settings: Any) -> Function:
    """PyTorch's weights are `[inputs, outputs / groups, taps...]`."""

    def run(x: Tensor, w: Tensor) -> Tensor:
        w = w.unflatten(0, (groups, -1)).movedim(-1, 1).flatten(0, 1)
        return function(x.movedim(-1, 1), w, groups=groups, **settings).movedim(1, -1)

    return run


def with_value(x: np.ndarray, value: float, *place: int) -> np.ndarray:
    x[place] = value
    return x


def convolutions() -> dict[str, Case]:
    conv1d, conv2d = partial(channels_last, F.conv1d), partial(channels_last, F.conv2d)
    up1d, up2d = partial(transposed, F.conv_transpose1d), partial(transposed, F.conv_transpose2d)
    largest, mean = partial(channels_last, F.max_pool2d), partial(channels_last, F.avg_pool2d)
    overlapping = {"kernel_size": 3, "stride": 2, "padding": 1}
    return {
        "conv1d": case(conv1d(stride=2, padding=3, dilation=2), draw(2, 9, 5), draw(4, 3, 5)),
        "causal": case(lambda x, w: conv1d(groups=4)(F.pad(x, (0, 0, 3, 0)), w), draw(2, 6, 4), draw(4, 4, 1)),
        "conv2d": case(conv2d(stride=(2, 1), padding=(1, 2), dilation=(1, 2)), draw(1, 6, 4, 5), draw(4, 3, 2, 5)),
        "groups": case(conv2d(padding=1, groups=2), draw(1, 3, 4, 6), draw(12, 2, 3, 3)),
        "depthwise": case(conv2d(stride=2, padding=1, groups=3), draw(2, 5, 6, 3), draw(6, 3, 3, 1)),
        "infinite": case(conv2d(stride=2), with_value(draw(1, 5, 5, 5), INF, 0, 2, 1, 3), draw(4, 3, 3, 5)),
        "conv_transpose1d": case(up1d(stride=3, padding=2, output_padding=1), draw(2, 4, 5), draw(4, 5, 5)),
        "conv_transpose2d": case(up2d(groups=2, stride=2, padding=1), draw(1, 3, 2, 6), draw(12, 4, 2, 3)),
        "dilated transpose": case(up2d(stride=(2, 3), dilation=(2, 1)), draw(1, 3, 2, 2), draw(3, 3, 2, 2)),
        "NaN transpose": case(up2d(stride=2), with_value(draw(1, 3, 3, 5), NAN, 0, 1, 1, 0), draw(4, 3, 3, 5)),
        "max_pool1d": case(channels_last(F.max_pool1d, kernel_size=4, stride=1, padding=2), draw(2, 7, 3)),
        "max_pool2d": case(largest(**overlapping), with_value(draw(2, 7, 6, 3), NAN, 1, 3, 3, 0)),
        "ties": case(largest(kernel_size=(2, 3)), np.sign(draw(1, 5, 7, 2))),
        "large windows": case(largest(kernel_size=11, stride=(1, 2), padding=5), draw(1, 6, 7, 2)),
        "avg_pool1d": case(channels_last(F.avg_pool1d, kernel_size=2, stride=3), draw(2, 9, 3)),
        "avg_pool2d": case(mean(**overlapping), draw(2, 7, 6, 3)),
        "pad_edge": case(lambda x: F.pad(x, (2, 3), "replicate"), draw(2, 4)),
        "pad_reflect": case(lambda x: F.pad(x, (3, 1), "reflect"), draw(2, 4)),
        "long reflection": case(lambda x: x[np.pad(np.arange(4), (8, 11), "reflect")], draw(4, 2)),
    }


def in_numpy(function: Function) -> Function:
    """It has no gradient, and works in f32, so that it overflows where lazuli should."""
    return lambda *x: function(*(np.float32(y.detach().numpy()) for y in x))


def activations() -> dict[str, Case]:
    x = np.r_[0, 1e-20, -1e-20, 1e-3, -1e-3, 6, 40, RNG.uniform(-2.9, 2.9, 16), -3.5, 3.5]
    functions = {
        "gelu": F.gelu,
        "gelu_tanh": partial(F.gelu, approximate="tanh"),
        "leaky_relu": partial(F.leaky_relu, negative_slope=0.125),
        "elu": partial(F.elu, alpha=0.5),
        "selu": F.selu,
        "mish": F.mish,
        "relu6": F.relu6,
        "hard_sigmoid": F.hardsigmoid,
        "hard_swish": F.hardswish,
        "softsign": F.softsign,
    }
    special = case(lambda x: torch.stack([f(x) for f in functions.values()]).detach(), [INF, -INF, NAN, 1e30, -1e30])
    ordinary = {name: case(function, x) for name, function in functions.items()}
    return {**ordinary, "glu": case(partial(F.glu, dim=-2), draw(4, 3)), "special values": special}


def floats() -> dict[str, Case]:
    positive = np.r_[RNG.uniform(0.1, 20, 16), 1 + 2.0**-20, 1 - 2.0**-20, 1e20]
    edges = np.array([0.0, -0.0, 1.7, -1.2, -0.5, 1e-30, -1e-30, 2e38, -1e30, INF, -INF, NAN])

    def of_one(x: np.ndarray) -> list[np.ndarray]:
        return [np.isinf(x), np.trunc(x), np.log2(x), np.log10(x), np.nan_to_num(x)]

    def of_two(a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
        return [np.hypot(a, b), np.copysign(a, b), np.isclose(a, b, 0.5, 0.1)]

    return {
        "log2": case(torch.log2, positive),
        "log10": case(torch.log10, positive),
        "hypot": case(torch.hypot, draw(3, 4), draw(4) + 1 / 16),
        "copysign": case(torch.copysign, draw(3, 4) + 1 / 16, draw(4)),
        "nan_to_num": case(lambda x: x.nan_to_num(7), [1, NAN, -2]),
        "edges of one": case(in_numpy(of_one), edges),
        "edges of two": case(in_numpy(of_two), edges[:, None], edges),
        "signs": case(in_numpy(lambda x: np.signbit([x, np.trunc(x), np.copysign(x, x[::-1])])), edges[:-1]),
    }


def interp(x: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    """PyTorch has none, so this gives the gradients, and NumPy checks its values."""
    x = x.clamp(knots[0], knots[-1])
    right = torch.searchsorted(knots, x).clamp(min=1)
    y = values[right - 1].lerp(values[right], (x - knots[right - 1]) / (knots[right] - knots[right - 1]))
    assert np.allclose(y.detach(), in_numpy(np.interp)(x, knots, values))
    return y


def unique(x: np.ndarray, size: int) -> np.ndarray:
    values, indices, inverse, counts = np.unique(x, True, True, True)
    fills = [(values, values[-1]), (indices, -1), (counts, 0)]
    return np.concatenate([*(np.r_[found, [fill] * size][:size] for found, fill in fills), inverse.ravel()])


def arrays() -> dict[str, Case]:
    sparse, repeated = [[0, 2, NAN], [-0.0, 0, -1], [INF, 0, 0]], [[3, NAN, 0, 3], [-0.0, -INF, -NAN, 3]]
    steep = [-INF, -1, 0, 0.5, 1, 1.5, 2, 2.5, 3, 3.5, 4, 9, INF, NAN], [0, 1, 2, 2, 3, 4], [1, INF, INF, 5, 6, -INF]
    return {
        "tril": case(lambda x: x.tril(1), with_value(draw(2, 3, 4), NAN, 0, 0, 3)),
        "triu": case(lambda x: x.triu(-1), draw(4, 3)),
        "diag": case(lambda x: x.diag(2) + x.diag(-2) * 2, draw(3)),
        "diag of a matrix": case(lambda x: x.diag(1), draw(3, 5)),
        "tile": case(lambda x: x.tile(2, 1, 3).tile(2), draw(2, 2)),
        "meshgrid": case(lambda *x: torch.stack(torch.meshgrid(x, indexing="xy")), draw(2), draw(3), draw(2)),
        "meshgrid ij": case(lambda *x: torch.stack(torch.meshgrid(x, indexing="ij")), draw(2), draw(3)),
        "one_hot": case(lambda x: F.one_hot(x.long(), 4), [[3, 0], [1, 1]]),
        "diff": case(lambda x: x.diff(2, 1), draw(2, 5, 2)),
        "std": case(lambda x: x.std((0, 2), keepdim=True), draw(2, 3, 4)),
        "outer": case(lambda a, b: a.flatten().outer(b), draw(2, 2), draw(3)),
        "kron": case(torch.kron, draw(2, 2), draw(2, 1, 3)),
        "tensordot": case(lambda a, b: torch.tensordot(a, b, ([2, 0], [0, 2])), draw(2, 3, 4), draw(4, 2, 2)),
        "interp": case(interp, draw(3, 4) + 1 / 16, [-1.5, -1, 0.25, 1.5], draw(4)),
        "edges of interp": case(in_numpy(np.interp), *steep),
        "nonzero": case(lambda x: x.nonzero_static(size=9), sparse),
        "few nonzero": case(lambda x: x.nonzero_static(size=2), sparse),
        "unique": case(in_numpy(partial(unique, size=7)), repeated),
        "few unique": case(in_numpy(partial(unique, size=2)), repeated),
        "isin": case(in_numpy(np.isin), repeated, [NAN, 0, 7, -INF]),
    }


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        parts = {part.__name__: part() for part in [convolutions, activations, floats, arrays]}
    producer = f"torch {torch.__version__}, numpy {np.__version__}"
    (Path(sys.argv[1]) / "torch.json").write_text(json.dumps({"producer": producer, **parts}, indent=1) + "\n")
