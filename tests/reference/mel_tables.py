"""Writes `mel.json`: what transformers gives for mel filters, and for Whisper's log-mel spectrogram.

Run `python mel_tables.py data`. Arrays are stored as in `fft.json`.
"""

import json
import sys
from pathlib import Path

import numpy as np
import transformers
from transformers.audio_utils import mel_filter_bank

RATE = 16_000


def stored(array: np.ndarray) -> dict[str, str]:
    return {"shape": " ".join(map(str, array.shape)), "values": " ".join(f"{value:.7g}" for value in array.flat)}


def sound() -> np.ndarray:
    """A rising tone in faint noise, and then silence."""
    seconds = np.arange(1600) / RATE
    tone = 0.5 * np.sin(2 * np.pi * (300 + 20_000 * seconds) * seconds)
    return ((tone + np.random.default_rng(1).normal(0, 0.01, seconds.size)) * (seconds < 0.07)).round(4)


if __name__ == "__main__":
    signal = sound()
    features = transformers.WhisperFeatureExtractor()(signal, sampling_rate=RATE, padding="longest")
    arrays = {
        "signal": signal,
        "whisper": np.asarray(features["input_features"][0]).T,
        "slaney": mel_filter_bank(33, 6, 0, RATE / 2, RATE, "slaney", "slaney"),
        "htk": mel_filter_bank(33, 6, 300, 3400, RATE, None, "htk"),
    }
    tables = {"producer": f"transformers {transformers.__version__}"} | {k: stored(v) for k, v in arrays.items()}
    (Path(sys.argv[1]) / "mel.json").write_text(json.dumps(tables, indent=1) + "\n")
