"""Run every benchmark beside its peers, and write results.jsonl, results.md and speed.svg.

It needs an NVIDIA GPU with JAX and PyTorch, numpy, gguf, matplotlib, and 25 GB for the models. It does not need cargo.
"""

import argparse
import json
import statistics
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


def model_results(lazuli: Path, llama_bench: Path, shape: str) -> Iterator[Result]:
    """The time of a token in prefill, in decoding, and in decoding with a long cache."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "model.gguf"
        output(sys.executable, HERE / "synthetic_gguf.py", shape, file)
        for depth, phases in [(0, ["prefill", "decode"]), (4096, ["decode"])]:
            sizes = ["-p", 512, "-n", 128, "-d", depth, "-r", 3]
            ours = json.loads(output(lazuli, "bench", file, "--json", *sizes))
            theirs = json.loads(output(llama_bench, "-m", file, "-ngl", 99, "-fa", 1, "-o", "json", *sizes))
            for phase in phases:
                run = next(run for run in theirs if (run["n_gen"] > 0) == (phase == "decode"))
                speeds = {"lazuli": ours[f"{phase}_tokens_per_s"], "llama.cpp": statistics.median(run["samples_ts"])}
                workload = f"{shape} {phase}" + (f" depth={depth}" if depth else "")
                for peer, speed in speeds.items():
                    yield {"workload": workload, "peer": peer, "us": 1e6 / speed, "note": f"{speed:.0f} tokens/s"}


def measure(arguments: argparse.Namespace) -> Iterator[Result]:
    yield from lines(output(arguments.bench, "--json"))
    yield from lines(output(sys.executable, HERE / "cuda_peers.py"))
    for peer in arguments.peer:
        yield from lines(output(peer))
    for shape in MODELS:
        yield from model_results(arguments.lazuli, arguments.llama_bench, shape)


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
    axes.set_xlim(min(1, *ratios.values()) / 3, max(1, *ratios.values()) * 3)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.tick_params(labelsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the results go")
    parser.add_argument("--bench", type=Path, default="bench", help="the binary of `benches/bench`")
    parser.add_argument("--lazuli", type=Path, default="lazuli")
    parser.add_argument("--llama-bench", type=Path, default="llama-bench")
    parser.add_argument("--peer", type=Path, action="append", default=[], help="another program that prints results")
    parser.add_argument("--redraw", action="store_true", help="use the folder's results.jsonl, and run nothing")
    arguments = parser.parse_args()

    saved = arguments.folder / "results.jsonl"
    if not arguments.redraw:
        arguments.folder.mkdir(parents=True, exist_ok=True)
        with saved.open("w") as file:
            for result in measure(arguments):
                print(json.dumps(result), file=file, flush=True)
    results = lines(saved.read_text())
    (arguments.folder / "results.md").write_text(table(results), encoding="utf-8")
    chart(results).savefig(arguments.folder / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
