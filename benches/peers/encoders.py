"""Time speech and embeddings through `lazuli serve`, beside transformers and sentence-transformers on CUDA in f16.

Usage: encoders.py LAZULI WHISPER MINILM

WHISPER and MINILM are copies of `openai/whisper-tiny` and `sentence-transformers/all-MiniLM-L6-v2`. Only their settings
and tokenizers are read. The models get random weights, and Whisper gets the sizes of large-v3-turbo.
"""

import base64
import contextlib
import io
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import wave
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer

RATE = 16_000
TURBO = {"d_model": 1280, "encoder_layers": 32, "decoder_layers": 4, "encoder_ffn_dim": 5120, "decoder_ffn_dim": 5120}
TURBO |= {"encoder_attention_heads": 20, "decoder_attention_heads": 20, "num_mel_bins": 128}
# About as many as 30 seconds of speech have.
TOKENS = 100


def timed(run: Callable[[], Any]) -> tuple[float, Any]:
    """The median milliseconds of five runs after two, and a result."""
    times = []
    for _ in range(7):
        start, result = time.perf_counter(), run()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[2:]), result


@contextlib.contextmanager
def served(lazuli: str, folder: Path) -> Iterator[httpx.Client]:
    with subprocess.Popen([lazuli, "serve", folder, "--port", "0", "--json"], stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout
            yield httpx.Client(base_url=json.loads(server.stdout.readline())["url"].removesuffix("/v1"), timeout=120)
        finally:
            server.kill()


def speech(lazuli: str, folder: Path) -> None:
    config = transformers.WhisperConfig.from_pretrained(folder, **TURBO)
    with torch.device("cuda"):
        model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig.from_pretrained(folder, max_new_tokens=TOKENS)
    # Special tokens get the logit 0 and some text always gets far more, so that both write one window to its limit.
    model.proj_out.weight.data[model.config.eos_token_id :] = 0
    model.proj_out.weight.data *= 10
    model.half().eval().save_pretrained(folder)
    features = transformers.WhisperFeatureExtractor(feature_size=TURBO["num_mel_bins"])
    features.save_pretrained(folder)

    samples, file = np.random.default_rng(0).integers(-3000, 3000, 30 * RATE, np.int16), io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        writer.writeframes(samples.tobytes())

    def peer() -> int:
        mel = features(samples / 32768, sampling_rate=RATE, return_tensors="pt", device="cuda").input_features
        return model.generate(mel.half().cuda(), language="en", return_timestamps=True).cpu().numel()

    with served(lazuli, folder) as client:
        form = {"data": {"language": "en", "response_format": "verbose_json"}, "files": {"file": file.getvalue()}}
        own, reply = timed(lambda: client.post("/v1/audio/transcriptions", **form).raise_for_status().json())
    theirs, count = timed(peer)
    tokens = sum(len(segment["tokens"]) for segment in reply["segments"])
    print(f"30 s of speech: {own:.1f} ms for {tokens} tokens, transformers {theirs:.1f} ms for {count}")


def embeddings(lazuli: str, folder: Path) -> None:
    transformers.BertModel(transformers.BertConfig.from_pretrained(folder)).half().save_pretrained(folder)
    model, rng = SentenceTransformer(str(folder), device="cuda").half(), np.random.default_rng(0)
    words = [word for word in (folder / "vocab.txt").read_text().split() if word.isascii() and word.isalpha()]
    texts = [" ".join(words[i] for i in rng.integers(len(words), size=rng.integers(4, 100))) for _ in range(2000)]
    with served(lazuli, folder) as client:
        body = {"input": texts, "encoding_format": "base64"}
        own, reply = timed(lambda: client.post("/v1/embeddings", json=body).raise_for_status().json())
    got = np.stack([np.frombuffer(base64.b64decode(row["embedding"]), np.float32) for row in reply["data"]])
    theirs, want = timed(lambda: model.encode(texts, batch_size=256))
    np.testing.assert_allclose(got, want, atol=2e-3)
    print(f"{len(texts)} sentences: {own:.1f} ms, sentence-transformers {theirs:.1f} ms")


def main(lazuli: str, *sources: str) -> None:
    for measure, source in zip((speech, embeddings), sources, strict=True):
        with tempfile.TemporaryDirectory() as scratch:
            folder = shutil.copytree(source, Path(scratch) / "model", ignore=shutil.ignore_patterns("*.safetensors"))
            measure(lazuli, Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
