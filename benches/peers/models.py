"""Run JAX on the rows of the models benchmark, compare the results, and print lazuli's speed beside it, worst first.

Usage: cargo xtask bench models --json --seed 7 | python3 benches/peers/models.py

Each model is one jitted program that multiplies f32 in full. A row that lazuli batches by hand is compared with the
same program as its `vmap` form. The exit status is 1 if any row fails on either side, or if the two disagree.
"""

import json
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np
from models_table import MODELS, Sizes

jax.config.update("jax_default_matmul_precision", "highest")
Row = dict[str, Any]
# A program that takes more seconds than this is timed only three times, and needs no more warm-up than one run.
SLOW = 0.03


@dataclass(frozen=True)
class Problem:
    model: str
    seed: int
    sizes: Sizes

    @staticmethod
    def of(row: Row) -> "Problem":
        return Problem(row["model"], row["seed"], Sizes(row["items"], row["steps"]))


@dataclass
class Program:
    run: Callable[[], Any]
    compile_seconds: float


def prepare(problem: Problem) -> Program:
    """Makes a model's data, and compiles it. The key and the data are arguments, so that nothing is folded away."""
    model, (for_data, key) = MODELS[problem.model], jax.random.split(jax.random.key(problem.seed))
    data = jax.block_until_ready(jax.jit(model.data, static_argnums=0)(problem.sizes, for_data))
    start = time.perf_counter()
    compiled = jax.jit(model.run, static_argnums=0).lower(problem.sizes, key, *data).compile()
    return Program(lambda: jax.block_until_ready(compiled(key, *data)), time.perf_counter() - start)


def micros(run: Callable[[], object]) -> float:
    """The median time of as many runs as lazuli makes."""

    def once() -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    first = once()
    if first > SLOW:
        return statistics.median([first, once(), once()]) * 1e6
    warm_until = time.perf_counter() + 0.5
    while time.perf_counter() < warm_until:
        once()
    return statistics.median(once() for _ in range(9)) * 1e6


def compare(row: Row, summaries: list[Any]) -> float:
    """The largest difference between the two sides' summaries, as a share of its tolerance. Raises above 1."""
    worst = 0.0
    for theirs, ours in zip(row["summaries"], map(np.ravel, summaries), strict=True):
        differences, tolerances = np.abs(ours - theirs["values"]), np.array(theirs["tolerances"])
        if len(ours) != len(tolerances) or not np.all(differences <= tolerances):
            raise ValueError(f"MISMATCH in {theirs['name']}: lazuli {theirs['values']} ± {tolerances}, JAX {ours}")
        worst = max(worst, np.max(differences / np.maximum(tolerances, 1e-30)))
    return worst


class Peer:
    """JAX's side of some rows. Rows of the same problem share one program and one measurement."""

    def __init__(self, rows: list[Row]) -> None:
        # Leaving the block waits for every thread, so nothing is compiled while anything is timed.
        with ThreadPoolExecutor() as pool:
            problems = dict.fromkeys(Problem.of(row) for row in rows if "error" not in row)
            self.programs: dict[Problem, Future[Program]] = {it: pool.submit(prepare, it) for it in problems}
        self.summaries: dict[Problem, list[Any]] = {}
        self.times: dict[Problem, float] = {}

    def measure(self, row: Row) -> tuple[float, str]:
        """Lazuli's speed as a multiple of JAX's, and a line of the table."""
        if "error" in row:
            raise RuntimeError(f"lazuli failed: {row['error']}")
        problem = Problem.of(row)
        program = self.programs[problem].result()
        if problem not in self.summaries:
            outputs = (np.asarray(output, np.float64) for output in program.run())
            self.summaries[problem] = MODELS[problem.model].summarize(*outputs)
        difference = compare(row, self.summaries[problem])
        if problem not in self.times:
            self.times[problem] = micros(program.run)
        speed, kernels = self.times[problem] / row["us"], sum(path.startswith("one kernel") for path in row["loops"])
        return speed, (
            f"{speed:7.2f} {row['us'] / 1e3:10.2f} {self.times[problem] / 1e3:10.2f} {row['tracing_us'] / 1e3:10.2f} "
            f"{row['first_call_us'] / 1e6:7.2f} {program.compile_seconds:9.2f} {difference:10.2f} "
            f"{kernels:4} of {len(row['loops'])}  {row['row']} N={row['items']} T={row['steps']}"
        )


HEADER = "  speed  lazuli ms     JAX ms tracing ms first s compile s difference one kernel row"
LEGEND = """Speed is lazuli's as a multiple of JAX's. Lazuli's time includes its tracing, and `first` is its first call.
JAX compiles all the models at once. The difference between the results is a share of its tolerance."""


def main() -> None:
    rows = [json.loads(line) for line in sys.stdin]
    peer, lines, failed = Peer(rows), [], []
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}\n{HEADER}", flush=True)
    for row in rows:
        try:
            lines.append(peer.measure(row))
            print(lines[-1][1], flush=True)
        except Exception as error:
            failed.append(row["row"])
            print(f"FAILED {row['row']}: {''.join(traceback.format_exception_only(error))}", end="", flush=True)
    if lines:
        print(f"\n{LEGEND}\n\n{HEADER}", *(line for _, line in sorted(lines)), sep="\n")
        print(f"{statistics.geometric_mean(speed for speed, _ in lines):7.2f}  geometric mean of {len(lines)} rows")
    if failed or not rows:
        sys.exit(f"FAILED: {'; '.join(failed) or 'there were no rows on standard input'}")


if __name__ == "__main__":
    main()
