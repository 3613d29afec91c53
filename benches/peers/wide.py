"""Time JAX and PyTorch on the cases of the wide benchmark, and print lazuli's speed beside the faster, worst first.

Usage: cargo xtask bench wide --json --seed 7 | python3 benches/peers/wide.py

JAX is jitted and PyTorch is eager. Both multiply f32 in full. A peer counts for a case only if it can do it, and gives
the elements that lazuli was checked against.
"""

import contextlib
import itertools
import json
import math
import os
import random
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Autotuning a thousand programs takes many minutes. Without it, products go to cuBLAS.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false")

import jax
import torch
from wide_table import COMPLEX_ROWS, TABLE, decoded, dense_weights

jax.config.update("jax_default_matmul_precision", "highest")
# By default cuDNN rounds the f32 operands of a convolution to 11 bits.
torch.backends.cudnn.allow_tf32 = False
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "i32": torch.int32,
    "u32": torch.uint32,
    "u8": torch.uint8,
    "bool": torch.bool,
}
Case = dict[str, Any]


def make(given: dict[str, Any], number: int, dtype: torch.dtype, device: str) -> torch.Tensor:
    """Input `number` of a case, as `benches/bench/wide/inputs.rs` makes it."""
    x = torch.arange(math.prod(given["shape"]), device=device) ^ (0x9E3779B9 * (number + 1) & 0xFFFFFFFF)
    x = (x ^ x >> 16) * 0x7FEB352D & 0xFFFFFFFF
    x = (x ^ x >> 15) * 0x846CA68B & 0xFFFFFFFF
    bits = (x ^ x >> 16).reshape(given["shape"])
    match given["values"]:
        case {"between": [low, high]}:
            return ((bits >> 16).float() * ((high - low) / 65536) + low).to(dtype)
        case {"below": limit}:
            return (bits % limit).int()
        case {"bytes": limit}:
            return (bits % limit).byte()
        case {"halves": limits}:
            return make(given | {"values": {"between": limits}}, number, torch.float16, device)
        case {"masked": mask}:
            return (bits & mask).to(torch.uint32)
        case "mask":
            return bits < 1 << 31
    return bits.to(torch.uint32)


def inputs(case: Case) -> list[torch.Tensor]:
    made = [make(given, number, DTYPES[case["dtype"]], DEVICE) for number, given in enumerate(case["inputs"])]
    if case["row"] in COMPLEX_ROWS:
        made[0] = torch.complex(made[0], made[1])
    if " bits, " in case["row"] and " in " in case["row"]:
        return [made[0], decoded(case["row"].split()[0], *made[1:]).to(made[0].dtype)]
    return [made[0], dense_weights(*made[1:])] if " bits, " in case["row"] else made


def varied(case: Case) -> list[int]:
    numbers = [number for number, given in enumerate(case["inputs"]) if "between" in given["values"]]
    return [number for number in numbers if number != 1 or case["row"] not in COMPLEX_ROWS]


def compiled(case: Case) -> tuple[Callable[..., Any], Any]:
    """JAX's program for a case, and the shape of its cotangent."""
    function = TABLE[case["row"]][0]
    tensors = (make(given | {"shape": [0]}, 0, DTYPES[case["dtype"]], "cpu") for given in case["inputs"])
    dtypes, shapes = [str(x.dtype).removeprefix("torch.") for x in tensors], [x["shape"] for x in case["inputs"]]
    if " bits, " in case["row"]:
        dtypes, shapes = dtypes[:1] * 2, [shapes[0], [shapes[1][0], shapes[0][1]]]
    if case["row"] in COMPLEX_ROWS:
        dtypes[0] = "complex64"
    arguments = list(map(jax.ShapeDtypeStruct, shapes, dtypes))
    if not case["gradient"]:
        return jax.jit(function).lower(*arguments).compile(), None

    def gradient(cotangent: jax.Array, *x: jax.Array) -> Any:
        def of_varied(given: dict[int, jax.Array]) -> jax.Array:
            return function(*(given.get(number, own) for number, own in enumerate(x)))

        return jax.vjp(of_varied, {number: x[number] for number in varied(case)})[1](cotangent)

    result = jax.eval_shape(function, *arguments)
    return jax.jit(gradient).lower(result, *arguments).compile(), result


def agrees(case: Case, result: torch.Tensor) -> bool:
    positions, wanted = zip(*case["samples"], strict=True)
    got = result.double().flatten()[list(positions)].tolist()
    bound = max(map(abs, wanted)) * (1e-3 if case["dtype"] == "f32" else 0.05)
    return all(abs(a - b) <= bound for a, b in zip(got, wanted, strict=True))


def micros(run: Callable[[], object]) -> float:
    """The median time of as many runs as lazuli makes."""
    run()
    times: list[float] = []
    while len(times) < 3 or (len(times) < 15 and sum(times) < 0.005):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def time_jax(case: Case, x: Sequence[torch.Tensor], program: Callable[..., Any], result: Any) -> float | None:
    if result is not None:
        x = [torch.rand(result.shape, dtype=getattr(torch, result.dtype.name), device=DEVICE), *x]
    arguments = [jax.dlpack.from_dlpack(array) for array in x]
    if case["samples"] and not agrees(case, torch.from_dlpack(jax.block_until_ready(program(*arguments)))):
        return None
    return micros(lambda: jax.block_until_ready(program(*arguments)))


def time_torch(case: Case, x: Sequence[torch.Tensor]) -> float | None:
    function, kinds = TABLE[case["row"]][1], (given["values"] for given in case["inputs"])
    # PyTorch does next to nothing in u32, and its indices are i64.
    if function is None or case["dtype"] == "u32":
        return None
    x = [array.long() if "below" in kind else array for array, kind in zip(x, kinds, strict=False)]
    wanted = [x[number].requires_grad_() for number in varied(case)] if case["gradient"] else []
    result = function(*x)
    if case["samples"] and not agrees(case, result):
        return None
    cotangent = torch.rand_like(result) if wanted else None

    def run() -> None:
        result = function(*x)
        if wanted:
            torch.autograd.grad(result, wanted, cotangent)
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    return micros(run)


def attempt(step: Callable[..., Any], case: Case, *arguments: Any) -> Any:
    """What `step` gives, or None if the peer refuses the case."""
    try:
        return step(case, *arguments)
    except (RuntimeError, TypeError, ValueError) as error:
        print(f"{step.__name__}: {case['title']}: {str(error).splitlines()[0]}", file=sys.stderr)
        return None


def best_times(cases: list[Case]) -> Iterator[tuple[Case, tuple[float, str] | None]]:
    """Each case, with the time and the name of its faster peer. Nothing is compiled while anything is timed."""
    for batch in itertools.batched(cases, 128):
        with ThreadPoolExecutor() as pool:
            programs = list(pool.map(lambda case: attempt(compiled, case), batch))
        for case, program in zip(batch, programs, strict=True):
            x = inputs(case)
            times = {"jax": program and attempt(time_jax, case, x, *program), "torch": attempt(time_torch, case, x)}
            yield case, min(((us, peer) for peer, us in times.items() if us), default=None)


def main() -> None:
    cases = [json.loads(line) for line in sys.stdin]
    # So that a run which is interrupted has a fair sample to print.
    random.Random(0).shuffle(cases)
    lines, families, alone = [], defaultdict(list), []
    with contextlib.suppress(KeyboardInterrupt):
        for case, best in best_times(cases):
            if best is None:
                alone.append(case["title"])
                continue
            speeds = [best[0] / us for us in case["us"]]
            lines.append((speeds, f"{case['us'][0]:10.1f} {best[0]:10.1f} {best[1]:5}  {case['title']}"))
            for name in (case["family"], "all"):
                families[name].append((case["large"], speeds))
    print("Speed as a multiple of the faster peer's.\n\n   eval compile    eval µs    peer µs peer   case")
    for speeds, line in sorted(lines):
        print(f"{speeds[0]:7.3f} {speeds[1]:7.3f} {line}")
    print("".join(f"\nno peer agrees with {title}" for title in alone))
    print(f"{len(lines)} of {len(cases)} cases were compared.")
    print("\n     small cases     large cases\n   eval compile    eval compile  cases  geometric mean of")
    for name, rows in sorted(families.items(), key=lambda family: (family[0] == "all", family[0])):
        columns = ([speeds[way] for large, speeds in rows if large == size] for size in (False, True) for way in (0, 1))
        means = (statistics.geometric_mean(column or [math.nan]) for column in columns)
        print(*(f"{mean:7.3f}" for mean in means), f"{len(rows):6} ", name)


if __name__ == "__main__":
    main()
