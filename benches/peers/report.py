"""Run every benchmark beside its peers, and write results.jsonl, results.md, speed.svg, models.txt and wide.txt.

It needs an NVIDIA GPU with JAX and PyTorch, numpy, gguf, matplotlib, and 25 GB for the models. It does not need cargo.
"""

import argparse
import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

HERE = Path(__file__).parent
MODELS = ["qwen3-0.6b", "llama3-8b", "qwen3-30b-a3b"]
Result = dict[str, Any]


def output(*command: object) -> str:
    print(*command, file=sys.stderr)
    return subprocess.run([str(word) for word in command], check=True, stdout=subprocess.PIPE, text=True).stdout


def lines(text: str) -> list[Result]:
    return [json.loads(line) for line in text.splitlines()]


def forget(file: Path) -> None:
    """Drop a file from the page cache."""
    with file.open("rb") as opened:
        os.fsync(opened.fileno())
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def model_results(lazuli: Path, llama_bench: Path, file: Path) -> Iterator[Result]:
    """The time to the first token, and that of a token in prefill, in decoding, and in decoding with a long cache."""
    forget(file)
    with tempfile.TemporaryDirectory() as shaders:
        # NVIDIA's driver keeps compiled shaders there, so the first run finds none.
        command = ["env", f"__GL_SHADER_DISK_CACHE_PATH={shaders}", lazuli, "bench", file, "--json"]
        cold = json.loads(output(*command, "-p", 512, "-n", 128, "-r", 5))
        warm = json.loads(output(*command, "-p", 1, "-n", 128, "-d", 4096, "-r", 3))
    for name, run in [("cold", cold), ("warm", warm)]:
        note = f"loaded in {run['load_s']:.2f} s; the run's peak is {run['peak_bytes'] / 2**30:.2f} GiB"
        workload = f"{file.stem} first token, {name}"
        yield {"workload": workload, "peer": "lazuli", "us": 1e6 * run["first_token_s"], "note": note}

    # One call, since each spends many seconds on compiling its shaders.
    command = [llama_bench, "-m", file, "-ngl", 99, "-fa", 1, "-o", "json", "-p", 512, "-n", 128, "-d", "0,4096"]
    runs = {(run["n_prompt"], run["n_depth"]): run for run in json.loads(output(*command, "-r", 9))}
    prefill, decode, deep = runs[512, 0], runs[0, 0], runs[0, 4096]
    for phase, ours, theirs in [
        ("prefill", cold["prefill_tokens_per_s"], prefill["samples_ts"]),
        ("decode", cold["decode_tokens_per_s"], decode["samples_ts"]),
        ("decode depth=4096", warm["decode_tokens_per_s"], deep["samples_ts"]),
    ]:
        # llama.cpp's first repetitions can be several times slower, so it is credited with its best.
        for peer, speed in [("lazuli", ours), ("llama.cpp", max(theirs))]:
            yield {"workload": f"{file.stem} {phase}", "peer": peer, "us": 1e6 / speed, "note": f"{speed:.0f} tokens/s"}


def measure(arguments: argparse.Namespace) -> Iterator[Result]:
    # A check that fails, such as a time that grew, should not lose the other groups' results.
    bench = subprocess.run([arguments.bench, "--json"], check=False, stdout=subprocess.PIPE, text=True)
    yield from lines(bench.stdout)
    yield from lines(output(sys.executable, HERE / "cuda_peers.py"))
    for shape in MODELS:
        file = (arguments.models or arguments.folder) / f"{shape}.gguf"
        if not arguments.models:
            output(sys.executable, HERE / "synthetic_gguf.py", shape, file)
        yield from model_results(arguments.lazuli, arguments.llama_bench, file)
        if not arguments.models:
            file.unlink()
    for peer in arguments.peer:
        yield from lines(output(peer))
    bench.check_returncode()


def compare_group(arguments: argparse.Namespace, group: str) -> None:
    """Write the table of a group whose sizes or data come from the seed, and whose peer has a script of its own."""
    # The peer starts when lazuli has finished, so that they do not share the GPU.
    command = [arguments.bench, group, "--json", "--seed", str(arguments.seed)]
    bench = subprocess.run(command, check=False, stdout=subprocess.PIPE, text=True)
    with (arguments.folder / f"{group}.txt").open("w", encoding="utf-8") as file:
        print(f"seed {arguments.seed}", file=file, flush=True)
        peer = [sys.executable, HERE / f"{group}.py"]
        subprocess.run(peer, input=bench.stdout, stdout=file, check=True, text=True)
    bench.check_returncode()


def pairs(results: list[Result]) -> Iterator[tuple[Result, Result | None]]:
    """Each of lazuli's results with each peer's for the same workload, or with none."""
    for ours in results:
        if ours["peer"] == "lazuli":
            theirs = [other for other in results if other["workload"] == ours["workload"] and other is not ours]
            yield from ((ours, other) for other in theirs or [None])


def table(results: list[Result]) -> str:
    rows = ["| Workload | lazuli, µs | Note | Peer | Peer, µs | Ratio |", "|---|--:|---|---|--:|--:|"]
    for ours, other in pairs(results):
        peer = f"{other['peer']} | {other['us']:,.1f} | {other['us'] / ours['us']:.2f}" if other else "| |"
        rows.append(f"| {ours['workload']} | {ours['us']:,.1f} | {ours.get('note', '')} | {peer} |")
    return "\n".join(rows) + "\n"


def chart(results: list[Result]) -> Figure:
    ratios = {f"{a['workload']} ({b['peer']})": b["us"] / a["us"] for a, b in pairs(results) if b}
    figure = Figure(figsize=(8, 0.8 + 0.24 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    colors = ["#1f5fbf" if ratio >= 1 else "#d1603d" for ratio in ratios.values()]
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colors)
    axes.bar_label(bars, [f"{ratio:.3g}×" for ratio in ratios.values()], padding=3, fontsize=8)
    axes.set(xscale="log", xlabel="lazuli's speed ÷ the peer's", ylim=(len(ratios), -1))
    axes.set_xlim(min([1, *ratios.values()]) / 3, max([1, *ratios.values()]) * 3)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.tick_params(labelsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    return figure


def draw(folder: Path) -> None:
    """Write the table and the chart of whatever has been measured."""
    results = lines((folder / "results.jsonl").read_text())
    (folder / "results.md").write_text(table(results), encoding="utf-8")
    chart(results).savefig(folder / "speed.svg", metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the results go")
    parser.add_argument("--bench", type=Path, default="bench", help="the binary of `benches/bench`")
    parser.add_argument("--lazuli", type=Path, default="lazuli")
    parser.add_argument("--llama-bench", type=Path, default="llama-bench")
    parser.add_argument("--peer", type=Path, action="append", default=[], help="another program that prints results")
    parser.add_argument("--models", type=Path, help="a folder with SHAPE.gguf for each, to save writing them")
    parser.add_argument("--seed", type=int, default=secrets.randbits(31), help="by default a fresh one")
    parser.add_argument("--redraw", action="store_true", help="use the folder's results.jsonl, and run nothing")
    arguments = parser.parse_args()

    if arguments.redraw:
        draw(arguments.folder)
        return

    arguments.folder.mkdir(parents=True, exist_ok=True)
    # A part that fails is reported at the end, and the others still run. The stack calls the last one first.
    with contextlib.ExitStack() as parts:
        parts.callback(compare_group, arguments, "wide")
        parts.callback(compare_group, arguments, "models")
        parts.callback(draw, arguments.folder)
        with (arguments.folder / "results.jsonl").open("w") as file:
            for result in measure(arguments):
                print(json.dumps(result), file=file, flush=True)


if __name__ == "__main__":
    main()
