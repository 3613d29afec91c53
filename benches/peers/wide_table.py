"""Each row of `benches/bench/wide/table`, by name, as JAX and as PyTorch would have it."""

import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax import lax, random
from jax.scipy import special
from torch import distributions

Function = Callable[..., Any]
LEVELS = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
FORMATS = ["Q2_K in 2", "Q3_K in 3", "IQ4_NL in 4", "IQ4_XS in 4", "FP8 in 8"]


def both(function: Function) -> tuple[Function, Function]:
    return function, function


def with_module(function: Function) -> tuple[Function, Function]:
    """For a function whose first argument is `jnp` or `torch`."""
    return lambda *x: function(jnp, *x), lambda *x: function(torch, *x)


def copied(view: Function) -> tuple[Function, Function]:
    """PyTorch's views cost nothing until they are copied."""
    return view, lambda *x: view(*x).clone(memory_format=torch.contiguous_format)


def keyed(draw: Function, in_torch: Function | None) -> tuple[Function, Function | None]:
    return lambda x, key: draw(random.wrap_key_data(key), x), in_torch and (lambda x, _: in_torch(x))


def dense_weights(codes: torch.Tensor, scales: torch.Tensor, biases: torch.Tensor) -> torch.Tensor:
    """Neither peer has these formats, so both multiply by weights that were decoded beforehand."""
    bits = codes.shape[1] // scales.shape[1] // 2
    values = codes.long()[..., None] >> torch.arange(0, 32, bits, device=codes.device) & (1 << bits) - 1
    groups = values.reshape(*scales.shape, 64) * scales[..., None].float() + biases[..., None].float()
    return groups.flatten(1).to(scales.dtype)


def decoded(format_name: str, words: torch.Tensor, scales: torch.Tensor, *units: torch.Tensor) -> torch.Tensor:
    """The same for a format of GGML's or FP8, in f32."""
    bits = {"Q2_K": 2, "Q3_K": 3, "FP8": 8}.get(format_name, 4)
    shifts = torch.arange(32, device=words.device)
    stream = (words.long()[..., None] >> shifts & 1).byte().reshape(len(words), -1, bits)
    codes = (stream << shifts[:bits].byte()).sum(-1)

    def spread(part: torch.Tensor) -> torch.Tensor:
        return part.float().repeat_interleave(codes.shape[1] // part.shape[1], 1)

    if format_name == "Q2_K":
        pairs = units[0].view(torch.float16)
        return spread(pairs[:, ::2]) * spread(scales & 15) * codes - spread(pairs[:, 1::2]) * spread(scales >> 4)
    factors = spread(units[0]) * (spread(scales) - 32) if units else spread(scales)
    if format_name == "FP8":
        sizes = (codes % 128 * 128).short().view(torch.float16).float() * 256
        return factors * torch.where(codes < 128, sizes, -sizes)
    return factors * (codes - 4 if format_name == "Q3_K" else torch.tensor(LEVELS, device=words.device)[codes])


def dequantize(_: jax.Array, codes: jax.Array, scales: jax.Array, biases: jax.Array) -> jax.Array:
    values = (codes[..., None] >> jnp.arange(0, 32, 4, dtype=jnp.uint32) & 15).reshape(*scales.shape, 64)
    return (values.astype(scales.dtype) * scales[..., None] + biases[..., None]).reshape(len(codes), -1)


def rope(xp: Any, x: Any) -> Any:
    half, place = x.shape[2] // 2, {} if xp is jnp else {"device": x.device}
    angles = xp.arange(x.shape[1], **place)[:, None] * 10_000.0 ** (-xp.arange(half, **place) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], xp.cos(angles), xp.sin(angles)
    rotated = xp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)
    return rotated.astype(x.dtype) if xp is jnp else rotated.to(x.dtype)


def normed(x: jax.Array, centred: bool) -> jax.Array:
    wide = x.astype(jnp.float32)
    wide -= wide.mean(1, keepdims=True) if centred else 0
    return (wide * lax.rsqrt(jnp.square(wide).mean(1, keepdims=True) + 1e-5)).astype(x.dtype)


def attention(causal: bool) -> tuple[Function, Function]:
    return (
        lambda *x: jax.nn.dot_product_attention(*(y.swapaxes(1, 2) for y in x), is_causal=causal).swapaxes(1, 2),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=q.shape[1] > k.shape[1]),
    )


def windowed_attention(xp: Any, q: Any, k: Any, v: Any) -> Any:
    """Neither peer's fused attention has sinks. Capped scores are too small to overflow."""
    weights = xp.exp(4 * xp.tanh(q @ k.swapaxes(2, 3) / (4 * q.shape[3] ** 0.5)))
    weights = xp.triu(xp.tril(weights), 1 - k.shape[2] // 4)
    return weights / (1 + weights.sum(-1)[..., None]) @ v


def channels_last(function: Function) -> Function:
    """PyTorch takes these views as its channels-last format, and copies nothing."""
    return lambda *x: function(*(y.movedim(-1, 1) for y in x)).movedim(1, -1)


def layouts(x: Any) -> tuple[str, str, str]:
    return ("NHWC", "OHWI", "NHWC") if x.ndim == 4 else ("NWC", "OWI", "NWC")


def convolution(stride: int) -> tuple[Function, Function]:
    def in_jax(x: jax.Array, w: jax.Array) -> jax.Array:
        padding, groups = [(taps // 2,) * 2 for taps in w.shape[1:-1]], x.shape[-1] // w.shape[-1]
        return lax.conv_general_dilated(x, w, [stride] * len(padding), padding, None, None, layouts(x), groups)

    def in_torch(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return (F.conv2d if x.ndim == 4 else F.conv1d)(x, w, None, stride, w.shape[2] // 2, 1, x.shape[1] // w.shape[1])

    return in_jax, channels_last(in_torch)


def transposed_convolution(in_torch: Function) -> tuple[Function, Function]:
    def in_jax(x: jax.Array, w: jax.Array) -> jax.Array:
        padding, flipped = [(taps - 2,) * 2 for taps in w.shape[1:-1]], jnp.flip(w, range(1, w.ndim - 1))
        return lax.conv_transpose(x, flipped, [2] * len(padding), padding, dimension_numbers=layouts(x))

    return in_jax, channels_last(lambda x, w: in_torch(x, w.swapaxes(0, 1), None, 2, 1))


def pooling(in_torch: Function, is_mean: bool) -> tuple[Function, Function]:
    def in_jax(x: jax.Array) -> jax.Array:
        axes = x.ndim - 2
        windows = (1, *[3] * axes, 1), (1, *[2] * axes, 1), [(0, 0), *[(1, 1)] * axes, (0, 0)]
        if is_mean:
            return lax.reduce_window(x, 0.0, lax.add, *windows) / 3**axes
        return lax.reduce_window(x, -math.inf, lax.max, *windows)

    return in_jax, channels_last(lambda x: in_torch(x, 3, 2, 1))


def definite(xp: Any, x: Any) -> Any:
    return x + x.mT + 2 * x.shape[1] * xp.eye(x.shape[1], **({} if xp is jnp else {"device": x.device}))


def solve_lower(xp: Any, lower: Any, b: Any) -> Any:
    if xp is jnp:
        return lax.linalg.triangular_solve(lower, b, left_side=True, lower=True)
    return torch.linalg.solve_triangular(lower, b, upper=False)


def gaussian_process(xp: Any, points: Any, observed: Any) -> Any:
    noise = xp.diag(xp.ones_like(points))
    lower = xp.linalg.cholesky(xp.exp(-((points[:, None] - points) ** 2)) + noise)
    return 0.5 * (solve_lower(xp, lower, observed[:, None]) ** 2).sum() + xp.log(xp.diag(lower)).sum()


def twice(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    return x, x


def gamma(like: torch.Tensor, alpha: float) -> torch.Tensor:
    return distributions.Gamma(like.new_full((), alpha), like.new_ones(()), False).sample(like.shape)


def resample(key: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.searchsorted(jax.nn.softmax(x).cumsum(), (random.uniform(key) + jnp.arange(x.size)) / x.size)


def jax_stft(x: jax.Array, window: jax.Array) -> jax.Array:
    places = 160 * jnp.arange(1 + x.size // 160)[:, None] + jnp.arange(400)
    return jnp.fft.rfft(jnp.pad(x, 200, "reflect")[places] * window).real


def jax_istft(z: jax.Array, _: jax.Array, window: jax.Array) -> jax.Array:
    places, zeros = 160 * jnp.arange(len(z))[:, None] + jnp.arange(400), jnp.zeros(160 * len(z) + 240)
    return (zeros.at[places].add(jnp.fft.irfft(z) * window) / zeros.at[places].add(window**2))[200:-200]


# The first two inputs of these rows are the parts of one complex array. It is made beforehand, and replaces the first.
COMPLEX_ROWS = {
    *["fft", "fft of columns", "fft of long rows", "fft of any length"],
    *["ifft", "irfft", "fftn", "ifftn", "irfftn", "istft"],
}
SAME_NAMES = (
    "sign floor ceil round isnan isfinite abs square sqrt exp expm1 log log1p sin cos tanh negative floor_divide "
    "remainder not_equal less less_equal greater greater_equal add subtract multiply divide pow maximum minimum "
    "logaddexp tan asin acos atan atan2 sinh cosh asinh acosh atanh isinf signbit trunc nan_to_num log2 log10 hypot "
    "copysign tril diag outer kron diff isin"
)
PLAIN, BY_ROWS = both(operator.matmul), both(lambda x, w: x @ w.T)
CHOLESKY = with_module(lambda xp, x: xp.linalg.cholesky(definite(xp, x)))
SOLVE = with_module(lambda xp, x, b: xp.linalg.solve(definite(xp, x), b))

# fmt: off
TABLE: dict[str, tuple[Function, Function | None]] = {
    **{name: (getattr(jnp, name), getattr(torch, name)) for name in SAME_NAMES.split()},
    "not": both(operator.invert),
    "astype": (lambda x: x.astype(jnp.float32), lambda x: x.float()),
    "astype bf16": (lambda x: x.astype(jnp.bfloat16), lambda x: x.bfloat16()),
    "bitcast": (lambda x: x.view(jnp.int32), lambda x: x.view(torch.int32).clone()),
    "full": with_module(lambda xp, x: xp.ones_like(x)),
    "arange": (lambda x: jnp.arange(x.size), lambda x: torch.arange(x.numel(), dtype=x.dtype, device=x.device)),
    "linspace": (lambda x: jnp.linspace(0, 1, x.size), lambda x: torch.linspace(0, 1, x.numel(), device=x.device)),
    "eye": (lambda x: jnp.eye(len(x)), lambda x: torch.eye(len(x), device=x.device)),
    "rsqrt": (lax.rsqrt, torch.rsqrt),
    "sigmoid": (jax.nn.sigmoid, torch.sigmoid),
    "erf": (special.erf, torch.erf),
    "erfinv": (special.erfinv, torch.erfinv),
    "lgamma": (special.gammaln, torch.lgamma),
    "erfc": (special.erfc, torch.erfc),
    "ndtr": (special.ndtr, torch.special.ndtr),
    "log_ndtr": (special.log_ndtr, torch.special.log_ndtr),
    "ndtri": (special.ndtri, torch.special.ndtri),
    "digamma": (special.digamma, torch.digamma),
    "softplus": (jax.nn.softplus, F.softplus),
    "log_sigmoid": (jax.nn.log_sigmoid, F.logsigmoid),
    "relu": (jax.nn.relu, F.relu),
    "silu": (jax.nn.silu, F.silu),
    "clip": both(lambda x: x.clip(-0.5, 0.5)),
    "equal": both(operator.eq),
    "and": both(operator.and_),
    "or": both(operator.or_),
    "xor": both(operator.xor),
    "shift left": both(operator.lshift),
    "shift right": both(operator.rshift),
    "chain": with_module(lambda xp, a, b: xp.tanh(a * b * 0.25) * a + xp.exp(b * 0.5)),
    "add a row": both(operator.add),
    "multiply by a column": both(operator.mul),
    "select": with_module(lambda xp, a, b, mask: xp.where(mask, a, b)),

    "t": copied(lambda x: x.T),
    "transpose": copied(lambda x: x.swapaxes(0, 2).swapaxes(1, 2)),
    "swap_axes": copied(lambda x: x.swapaxes(0, 1)),
    "move_axis": copied(lambda x: x.swapaxes(0, 1).swapaxes(1, 2)),
    "reshape": both(lambda x: x.reshape(x.shape[::-1]) * 2),
    "broadcast_to": (lambda x, rows: jnp.tile(x, (len(rows), 1)), lambda x, rows: x.expand(len(rows), -1).contiguous()),
    "slice": copied(lambda x: x[:, 3:]),
    "slice_step": copied(lambda x: x[:, ::2]),
    "flip": with_module(lambda xp, x: xp.fliplr(x)),
    "at": copied(lambda x: x[:, 1]),
    "split": (lambda x: operator.mul(*jnp.split(x, 2, 1)), lambda x: operator.mul(*x.chunk(2, 1))),
    "split_at": with_module(lambda xp, x: xp.concatenate([x[:, 3:], x[:, :3]], 1)),
    "roll": with_module(lambda xp, x: xp.roll(x, -3, 1)),
    "diagonal": copied(lambda x: x.diagonal(0, 1, 2)),
    "repeat": (lambda x: x.repeat(2, 1), lambda x: x.repeat_interleave(2, 1)),
    "concatenate": with_module(lambda xp, *x: xp.concatenate(x, 1)),
    "stack": with_module(lambda xp, *x: xp.stack(x)),
    "pad": (lambda x: jnp.pad(x, [(0, 0), (2, 3)]), lambda x: F.pad(x, (2, 3))),
    "stencil": both(lambda x: x[1:, 1:] - x[:-1, :-1]),

    "take rows": (lambda x, at: x[at], lambda x, at: x.index_select(0, at)),
    "take elements": (lambda x, at: x[at], lambda x, at: x.index_select(0, at)),
    "take_along_axis": (lambda x, at: jnp.take_along_axis(x, at, 1), lambda x, at: x.gather(1, at)),
    "update": (lambda x, y: x.at[1 : 1 + len(y)].set(y), lambda x, y: x.slice_scatter(y, 0, 1, 1 + len(y))),
    "update_at": (lambda x, y: x.at[jnp.arange(len(y)) * 2 + 1].set(y),
                  lambda x, y: x.index_copy(0, torch.arange(len(y), device=x.device) * 2 + 1, y)),
    "put_along_axis": (lambda x, at, y: jnp.put_along_axis(x, at, y, 1, inplace=False),
                       lambda x, at, y: x.scatter(1, at, y)),
    "scatter_add rows": (lambda x, at, y: x.at[at].add(y), lambda x, at, y: x.index_add(0, at, y)),
    "scatter_add counts": (lambda x, at: x.at[at].add(1), lambda x, at: x + at.bincount(minlength=len(x))),

    "sum of rows": both(lambda x: x.sum(1)),
    "sum of columns": both(lambda x: x.sum(0)),
    "sum of all": both(lambda x: x.sum()),
    "sum of integers": both(lambda x: x.sum(1)),
    "sum of short rows": both(lambda x: x.sum(1)),
    "sum of a sum": with_module(lambda xp, x: xp.sqrt((x * x).sum(1)).sum()),
    "mean": both(lambda x: x.mean(0)),
    "var": (lambda x: x.var(1), lambda x: x.var(1, correction=0)),
    "prod": both(lambda x: x.prod(1)),
    "max": with_module(lambda xp, x: xp.amax(x, 1)),
    "min": with_module(lambda xp, x: xp.amin(x, 0)),
    "logsumexp": (lambda x: special.logsumexp(x, 1), lambda x: x.logsumexp(1)),
    "argmax": both(lambda x: x.argmax(1)),
    "argmin": both(lambda x: x.argmin(0)),
    "any": both(lambda x: x.any(1)),
    "all": both(lambda x: x.all(0)),

    "softmax": (jax.nn.softmax, lambda x: x.softmax(1)),
    "softmax of columns": (lambda x: jax.nn.softmax(x, 0), lambda x: x.softmax(0)),
    "log_softmax": (jax.nn.log_softmax, lambda x: x.log_softmax(1)),
    "cross_entropy": (lambda x, at: -jnp.take_along_axis(jax.nn.log_softmax(x), at[:, None], 1)[:, 0],
                      lambda x, at: F.cross_entropy(x, at, reduction="none")),
    "rms_norm": (lambda x, w: normed(x, False) * w, lambda x, w: F.rms_norm(x, w.shape, w, 1e-5)),
    "layer_norm": (lambda x, w, b: normed(x, True) * w + b, lambda x, w, b: F.layer_norm(x, w.shape, w, b)),
    "rope": with_module(rope),

    "cumsum": both(lambda x: x.cumsum(1)),
    "cumsum of columns": (lambda x: x.cumsum(0), lambda x: x.cumsum(0, dtype=x.dtype)),
    "cummax": (lambda x: lax.cummax(x, 1), lambda x: x.cummax(1).values),
    "cummin": (lambda x: lax.cummin(x, 0), lambda x: x.cummin(0).values),
    "cumprod": both(lambda x: (x / 64 + 1).cumprod(0)),
    "logcumsumexp": (lambda x: lax.cumlogsumexp(x, 1), lambda x: x.logcumsumexp(1)),
    "cumsum of all": both(lambda x: x.flatten().cumsum(0)),
    "sort": (jnp.sort, lambda x: x.sort().values),
    "sort of all": (jnp.sort, lambda x: x.sort().values),
    "argsort": both(lambda x: x.argsort(stable=True)),
    "top_k": (lambda x: lax.top_k(x, min(40, x.shape[1] // 4))[0], lambda x: x.topk(min(40, x.shape[1] // 4)).values),
    "quantile": (lambda x: jnp.quantile(x, 0.9, 1), lambda x: x.float().quantile(0.9, 1).to(x.dtype)),
    "median": (lambda x: jnp.median(x, 1), lambda x: x.quantile(0.5, 1)),
    "searchsorted": (lambda x, table: jnp.searchsorted(jnp.arange(len(table)) / 64, x),
                     lambda x, table: torch.searchsorted(torch.arange(len(table), device=x.device) / 64, x)),

    **dict.fromkeys(["matmul", "one vector by columns", "long sums", "short sums", "batched"], PLAIN),
    **dict.fromkeys(["matmul by a transpose", "one vector by rows", "a few vectors"], BY_ROWS),
    "matmul of a transpose": both(lambda x, w: x.T @ w),
    "layer": (lambda x, w, b: jnp.tanh((x @ w.T + b) / 64), lambda x, w, b: (F.linear(x, w, b) / 64).tanh()),
    "gather_matmul": both(lambda x, w, at: x @ w[at].mT),

    **{f"{bits} bits, {n}": BY_ROWS for bits in (4, 8) for n in ("one vector", "a few vectors", "many vectors")},
    **{f"{name} bits, {n}": BY_ROWS for name in FORMATS for n in ("one vector", "many vectors")},
    "dequantize": (dequantize, lambda _, *parts: dense_weights(*parts)),
    "quantize": with_module(lambda xp, x: xp.amax(abs(x).reshape(len(x), -1, 32), 2) / 127),
    "sparse_matmul": both(lambda x, w, scores: x @ w.T * (scores >= 0)),
    "sparse_matmul_down": both(lambda x, w, scores: x * (scores >= 0) @ w),

    "gelu": (lambda x: jax.nn.gelu(x, False), F.gelu),
    "gelu_tanh": (jax.nn.gelu, lambda x: F.gelu(x, approximate="tanh")),
    "leaky_relu": (lambda x: jax.nn.leaky_relu(x, 0.125), lambda x: F.leaky_relu(x, 0.125)),
    "elu": (jax.nn.elu, F.elu),
    "selu": (jax.nn.selu, F.selu),
    "mish": (jax.nn.mish, F.mish),
    "relu6": (jax.nn.relu6, F.relu6),
    "hard_sigmoid": (jax.nn.hard_sigmoid, F.hardsigmoid),
    "hard_swish": (jax.nn.hard_swish, F.hardswish),
    "softsign": (jax.nn.soft_sign, F.softsign),
    "glu": (jax.nn.glu, F.glu),
    "isclose": with_module(lambda xp, a, b: xp.isclose(a, b, 0.0, 0.5)),
    "allclose": with_module(lambda xp, a, b: xp.isclose(a, b, 0.0, 2.0).all()),
    "triu": with_module(lambda xp, x: xp.triu(x, 1)),
    "tile": with_module(lambda xp, x: xp.tile(x, (1, 2))),
    "meshgrid": with_module(lambda xp, *x: operator.add(*xp.meshgrid(*x, indexing="ij"))),
    "one_hot": (lambda x: jax.nn.one_hot(x, 100), lambda x: F.one_hot(x.long(), 100).float()),
    "nonzero": (lambda x: jnp.nonzero(x, size=len(x) // 16, fill_value=-1)[0],
                lambda x: x.nonzero_static(size=len(x) // 16)[:, 0]),
    "unique": (lambda x: jnp.unique(x, return_counts=True, size=32)[1], lambda x: x.unique(return_counts=True)[1]),
    "interp": (lambda x, values: jnp.interp(x, jnp.arange(130) / 16, values), None),
    "std": (lambda x: x.std(1), lambda x: x.std(1, correction=0)),
    "matmul_to_f32": (
        lambda x, w: jnp.matmul(x, w, preferred_element_type=jnp.float32),
        lambda x, w: torch.mm(x, w, out_dtype=torch.float32),
    ),
    "tensordot": with_module(lambda xp, a, b: xp.tensordot(a, b, ([1, 2], [1, 0]))),

    **dict.fromkeys(["conv2d", "conv2d in groups", "depthwise 3x3", "depthwise 7x7", "conv1d"], convolution(1)),
    **dict.fromkeys(["conv2d with a stride", "conv2d of colours"], convolution(2)),
    "conv_transpose2d": transposed_convolution(F.conv_transpose2d),
    "conv_transpose1d": transposed_convolution(F.conv_transpose1d),
    "max_pool2d": pooling(F.max_pool2d, False),
    "avg_pool2d": pooling(F.avg_pool2d, True),
    "max_pool1d": pooling(F.max_pool1d, False),
    "avg_pool1d": pooling(F.avg_pool1d, True),
    "pad_edge": (lambda x: jnp.pad(x, [(0, 0), (2, 3)], "edge"), lambda x: F.pad(x, (2, 3), "replicate")),
    "pad_reflect": (lambda x: jnp.pad(x, [(0, 0), (2, 3)], "reflect"), lambda x: F.pad(x, (2, 3), "reflect")),

    "attention": attention(False),
    "causal attention": attention(True),
    "attention with a window, a cap and sinks": with_module(windowed_attention),
    **dict.fromkeys(["attention of one query", "attention over pages"], attention(False)),

    **dict.fromkeys(["cholesky of many", "cholesky of medium ones", "cholesky of one"], CHOLESKY),
    **dict.fromkeys(["solve many", "solve medium ones", "solve one"], SOLVE),
    "solve_triangular": with_module(lambda xp, x, b: solve_lower(xp, definite(xp, x), b)),
    "cholesky_solve": (lambda x, b: jax.scipy.linalg.cho_solve((definite(jnp, x), True), b),
                       lambda x, b: torch.cholesky_solve(b, definite(torch, x))),
    "Gaussian process": with_module(gaussian_process),
    "lu": (lambda x: jnp.triu(lax.linalg.lu(definite(jnp, x))[0]),
           lambda x: torch.linalg.lu_factor(definite(torch, x))[0].triu()),
    "inv": with_module(lambda xp, x: xp.linalg.inv(definite(xp, x))),
    "slogdet": with_module(lambda xp, x: xp.linalg.slogdet(definite(xp, x))[1]),
    "det": with_module(lambda xp, x: xp.linalg.det(definite(xp, x))),
    "trace": with_module(lambda xp, x: xp.linalg.diagonal(x).sum(-1)),
    "qr": (lambda x: abs(jnp.linalg.qr(x, "r")), lambda x: abs(torch.linalg.qr(x, "r")[1])),
    "lstsq": (jax.vmap(lambda x, b: jnp.linalg.lstsq(x, b)[0]), lambda x, b: torch.linalg.lstsq(x, b)[0]),
    "eigenvalues": with_module(lambda xp, x: xp.linalg.eigvalsh(definite(xp, x))),
    "singular values": with_module(lambda xp, x: xp.linalg.svdvals(x)),
    "norm": with_module(lambda xp, x: xp.linalg.vector_norm(x, axis=1)),
    "vector_norm": with_module(lambda xp, x: xp.linalg.vector_norm(x, ord=1, axis=1)),
    "einsum": with_module(lambda xp, q, k: xp.einsum("bqhd,bkhd->bhqk", q, k)),

    **dict.fromkeys(["fft", "fft of long rows", "fft of any length"], with_module(lambda xp, z, _: xp.fft.fft(z).real)),
    "fft of columns": with_module(lambda xp, z, _: xp.fft.fft(z, None, 0).real),
    "ifft": with_module(lambda xp, z, _: xp.fft.ifft(z).real),
    "rfft": with_module(lambda xp, x: xp.fft.rfft(x).real),
    "irfft": with_module(lambda xp, z, _: xp.fft.irfft(z)),
    "fftn": with_module(lambda xp, z, _: xp.fft.fft2(z).real),
    "ifftn": with_module(lambda xp, z, _: xp.fft.ifft2(z).real),
    "rfftn": with_module(lambda xp, x: xp.fft.rfft2(x).real),
    "irfftn": with_module(lambda xp, z, _: xp.fft.irfft2(z)),
    "fftshift": with_module(lambda xp, x: xp.fft.fftshift(x, 1)),
    "ifftshift": with_module(lambda xp, x: xp.fft.ifftshift(x, 1)),
    "stft": (jax_stft, lambda x, window: torch.stft(x, 400, 160, window=window, return_complex=True).T.real),
    "istft": (jax_istft, lambda z, _, window: torch.istft(z.T, 400, 160, window=window)),

    "bits": keyed(lambda key, x: random.bits(key, x.shape), lambda x: torch.empty_like(x, dtype=torch.int32).random_()),
    "uniform": keyed(lambda key, x: random.uniform(key, x.shape, x.dtype), torch.rand_like),
    "normal": keyed(lambda key, x: random.normal(key, x.shape), torch.randn_like),
    "exponential": keyed(lambda key, x: random.exponential(key, x.shape), lambda x: torch.empty_like(x).exponential_()),
    "gumbel": keyed(lambda key, x: random.gumbel(key, x.shape), lambda x: -torch.empty_like(x).exponential_().log()),
    "randint": keyed(lambda key, x: random.randint(key, x.shape, 0, 1000),
                     lambda x: torch.randint_like(x, 1000, dtype=torch.int32)),
    "bernoulli": keyed(lambda key, x: random.bernoulli(key, 0.3, x.shape),
                       lambda x: torch.empty_like(x, dtype=torch.bool).bernoulli_(0.3)),
    "gamma": keyed(lambda key, x: random.gamma(key, 2.5, x.shape), lambda x: gamma(x, 2.5)),
    "log_gamma": keyed(lambda key, x: random.loggamma(key, 0.5, x.shape), lambda x: gamma(x, 0.5).log()),
    "beta": keyed(lambda key, x: random.beta(key, 2.0, 6.0, x.shape),
                  lambda x: distributions.Beta(x.new_full((), 2), x.new_full((), 6), False).sample(x.shape)),
    "dirichlet": keyed(lambda key, x: random.dirichlet(key, x + 2),
                       lambda x: distributions.Dirichlet(x + 2, False).sample()),
    "student_t": keyed(lambda key, x: random.t(key, 5.0, x.shape),
                       lambda x: torch.randn_like(x) * (gamma(x, 2.5) / 2.5).rsqrt()),
    "poisson": keyed(lambda key, x: random.poisson(key, 30.0, x.shape),
                     lambda x: torch.poisson(torch.full_like(x, 30))),
    "binomial": keyed(lambda key, x: random.binomial(key, 100, 0.3, x.shape),
                      lambda x: torch.binomial(torch.full_like(x, 100), torch.full_like(x, 0.3))),
    "truncated_normal": keyed(lambda key, x: random.truncated_normal(key, -1, 2, x.shape),
                              lambda x: torch.nn.init.trunc_normal_(torch.empty_like(x), a=-1, b=2)),
    "multivariate_normal": keyed(lambda key, x: random.multivariate_normal(key, jnp.ones(4), jnp.eye(4) + 0.5, x.shape),
                                 lambda x: 1 + x.new_empty(len(x), 4).normal_()
                                 @ torch.linalg.cholesky(torch.eye(4, device=x.device) + 0.5).T),
    "split_n": keyed(lambda key, x: random.key_data(random.split(random.fold_in(key, 1), x.size)), None),
    "permutation": keyed(lambda key, x: random.permutation(key, x.size),
                         lambda x: torch.randperm(len(x), device=x.device)),
    "categorical": keyed(random.categorical, lambda x: x.softmax(1).multinomial(1)),
    "categorical_n": keyed(lambda key, x: random.choice(key, x.size, x.shape, p=jax.nn.softmax(x)),
                           lambda x: x.softmax(0).multinomial(math.prod(x.shape), True)),
    "resample": keyed(resample, None),

    "scan": (lambda xs: lax.scan(lambda c, x: twice(0.9 * c + x), jnp.zeros_like(xs[0]), xs)[1], None),
    "scan_n": (lambda x: lax.scan(lambda c, _: twice(jnp.sin(c)), x, length=32)[1], None),
    "fori_loop": (lambda x: lax.fori_loop(0, 100, lambda _, c: jnp.sin(c), x), None),
    "while_loop": (lambda x: lax.while_loop(lambda c: c[0] < 20, lambda c: (c[0] + 1, jnp.sin(c[1])), (0, x))[1], None),
    "recurrent layer": (lambda xs, w: lax.scan(lambda h, x: twice(jnp.tanh(h @ w + x)), jnp.zeros_like(xs[0]), xs)[1],
                        None),
}
# fmt: on
