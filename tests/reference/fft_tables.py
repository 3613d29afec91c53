"""Writes `fft.json`: what NumPy and PyTorch give for transforms over several axes, windows and the STFT.

Run `python fft_tables.py data`. An array is its shape, and its elements as one string.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

Table = dict[str, Any]

RNG = np.random.default_rng(1)


def stored(array: Any) -> Table:
    array = np.asarray(array)
    if np.iscomplexobj(array):
        return {"re": stored(array.real), "im": stored(array.imag)}
    return {"shape": " ".join(map(str, array.shape)), "values": " ".join(f"{value:.9g}" for value in array.flat)}


def noise(*shape: int) -> np.ndarray:
    return RNG.uniform(-1, 1, shape).round(3)


def transforms() -> Table:
    z = noise(3, 2, 4) + 1j * noise(3, 2, 4)
    arrays = {
        "z": z,
        "fftn": np.fft.fftn(z, axes=(2, 0)),
        "ifftn": np.fft.ifftn(z, axes=(2, 0)),
        "rfftn": np.fft.rfftn(z.real, axes=(2, 0)),
        "irfftn": np.fft.irfftn(z, s=(3, 6), axes=(0, 2)),
        "fftshift": np.fft.fftshift(z.real, axes=(0, 2)),
        "ifftshift": np.fft.ifftshift(z.real, axes=(0, 2)),
        "arithmetic": (z * z[:1].conj() + z) * z.real - z.conj(),
    }
    arrays |= {f"{name}{n}": getattr(np.fft, name)(n, 0.3) for name in ["fftfreq", "rfftfreq"] for n in [1, 6, 7]}
    return {name: stored(array) for name, array in arrays.items()}


def windows() -> Table:
    return {
        f"{name} {n} {kind}": stored(getattr(torch, f"{name}_window")(n, kind == "Periodic", dtype=torch.float64))
        for name in ["hann", "hamming", "blackman"]
        for n in [1, 8, 9]
        for kind in ["Periodic", "Symmetric"]
    }


def short_time(n_fft: int, window_len: int, hop: int, center: bool) -> Table:
    """The inverse is of spectra that no signal has. The gradient is that of the sum of the magnitudes."""
    signal = torch.tensor(noise(2, 23), requires_grad=True)
    settings = (n_fft, hop, window_len, torch.hamming_window(window_len, dtype=torch.float64), center)
    spectra = torch.stft(signal, *settings, return_complex=True)
    (gradient,) = torch.autograd.grad(spectra.abs().sum(), signal)
    changed = torch.tensor(noise(*spectra.shape) + 1j * noise(*spectra.shape))
    arrays = {"signal": signal, "spectra": spectra.mT, "gradient": gradient, "changed": changed.mT}
    arrays["inverse"] = torch.istft(changed, *settings, length=23)
    table = {"n_fft": n_fft, "window": window_len, "hop": hop, "center": center}
    return table | {name: stored(array.detach().numpy()) for name, array in arrays.items()}


if __name__ == "__main__":
    tables = {
        "producer": f"numpy {np.__version__}, torch {torch.__version__}",
        "transforms": transforms(),
        "windows": windows(),
        "stft": [short_time(8, 8, 3, True), short_time(9, 6, 4, True), short_time(8, 8, 4, False)],
    }
    (Path(sys.argv[1]) / "fft.json").write_text(json.dumps(tables, indent=1) + "\n")
