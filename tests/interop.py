"""Checks that mlx-lm and transformers read what `lazuli convert` writes. `cargo xtask interop` runs it."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx
import mlx_lm
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

EXPECTED = json.loads((Path(__file__).parent / "reference/data/smollm2.json").read_text())


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def check_quantized(lazuli: str, source: str, scratch: Path) -> None:
    ours, theirs = scratch / "ours", scratch / "theirs"
    our_time = seconds(lambda: subprocess.run([lazuli, "convert", source, ours, "--bits", "4"], check=True))
    their_time = seconds(lambda: mlx_lm.convert(source, str(theirs), quantize=True, q_bits=4))
    print(f"4 bits: lazuli convert took {our_time:.2f} s, mlx_lm.convert {their_time:.2f} s")

    found, wanted = (mx.load(str(folder / "model.safetensors")) for folder in (ours, theirs))
    assert found.keys() == wanted.keys(), found.keys() ^ wanted.keys()
    for name, tensor in wanted.items():
        assert found[name].dtype == tensor.dtype and mx.array_equal(found[name], tensor), name

    model, tokenizer = mlx_lm.load(str(ours))
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)
    answer = mlx_lm.generate(model, tokenizer, prompt, max_tokens=8)
    assert "Paris" in answer, answer
    print(f"its {len(found)} tensors equal mlx-lm's, which answers from them: {answer}")


def check_resharded(lazuli: str, source: str, scratch: Path) -> None:
    folder = scratch / "resharded"
    # The embedding is larger than this, so it gets a shard to itself.
    subprocess.run([lazuli, "convert", source, folder, "--max-shard-size", "50MB"], check=True)
    shards = list(folder.glob("model-*.safetensors"))
    assert len(shards) > 1, shards

    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    case = EXPECTED["cases"][0]
    prompt = AutoTokenizer.from_pretrained(folder)(case["prompt"], return_tensors="pt")
    ids = model.generate(**prompt, do_sample=False, max_new_tokens=8)[0].tolist()
    assert ids == case["prompt_ids"] + case["greedy_ids"][:8], ids
    print(f"transformers gives the reference tokens from {len(shards)} shards")


def main() -> None:
    source = snapshot_download(EXPECTED["model"], allow_patterns=["*.json", "*.safetensors", "merges.txt"])
    with tempfile.TemporaryDirectory() as scratch:
        check_quantized(sys.argv[1], source, Path(scratch))
        check_resharded(sys.argv[1], source, Path(scratch))


if __name__ == "__main__":
    main()
