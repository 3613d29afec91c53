"""Writes `formats/`: a GGUF file with a tensor of every type, and FP8 weights with what transformers makes of them.

Run `python format_fixtures.py data`.
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

# Where the f16 numbers of a block are, for the types whose values are compared.
F16_FIELDS = {"Q2_K": (80, 82), "Q3_K": (108,), "IQ4_NL": (0,), "IQ4_XS": (0,)}
BLOCK = [32, 64]
# The shapes of the codes and of the scales, and the dtype of the scales.
FP8_CASES = {
    "blocks": ((64, 128), (2, 2), torch.float32),
    "short_blocks": ((40, 96), (2, 2), torch.float32),
    "experts": ((2, 32, 128), (2, 1, 2), torch.bfloat16),
    "rows": ((5, 256), (5, 1), torch.float16),
    "tensor": ((3, 96), (), torch.float32),
    "exponents": ((3, 96), (3, 3), torch.uint8),
    "narrow": ((3, 20), (3, 1), torch.float32),
}


def write_ggml_types(path: Path) -> None:
    rng, writer = np.random.default_rng(1), gguf.GGUFWriter(path, "none")
    for kind, (values, size) in gguf.GGML_QUANT_SIZES.items():
        # The package has an older size for this type, which only llama.cpp's activations use.
        if kind.name == "Q8_1":
            continue
        rows, width = (6, 512) if kind.name in F16_FIELDS else (1, values)
        blocks = rng.integers(0, 256, (rows * width // values, size), np.uint8)
        for at in F16_FIELDS.get(kind.name, ()):
            field = rng.normal(0, 0.01, len(blocks)).astype("<f2")
            field[:3] = 0, 3e-6, -3e-6
            blocks[:, at : at + 2] = field.view(np.uint8).reshape(-1, 2)
        data = blocks.reshape(rows, -1)
        writer.add_tensor(kind.name, data, raw_dtype=kind)
        writer.add_uint32(f"bytes.{kind.name}", data.size)
        if kind.name in F16_FIELDS:
            writer.add_tensor(f"{kind.name}.dequant", gguf.dequantize(data, kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def random_codes(shape: tuple[int, ...]) -> torch.Tensor:
    """Every code but the two for NaN."""
    return (torch.randint(0, 127, shape) + 128 * torch.randint(0, 2, shape)).byte().view(torch.float8_e4m3fn)


def write_fp8_weights(folder: Path) -> None:
    tensors, expected = {}, {}
    for name, (shape, grid, dtype) in FP8_CASES.items():
        codes = random_codes(shape)
        scales = torch.randint(110, 125, grid).byte() if dtype == torch.uint8 else (torch.rand(grid) / 99).to(dtype)
        tensors[f"{name}.weight"] = codes
        tensors[f"{name}.weight_scale" + ("" if name in ("rows", "tensor") else "_inv")] = scales
        # On a CPU, transformers takes only whole blocks.
        padding = (0, -shape[1] % BLOCK[1], 0, -shape[0] % BLOCK[0]) if name == "short_blocks" else (0, 0)
        padded = torch.nn.functional.pad(codes.view(torch.uint8), padding).view(codes.dtype)
        values = Fp8Dequantize(None)._dequantize_one(padded, scales, torch.float32)
        expected[f"{name}.weight"] = values[..., : shape[-2], : shape[-1]].contiguous()
    tensors["tensor.input_scale"] = torch.tensor(0.5)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    settings = {"quant_method": "fp8", "weight_block_size": BLOCK}
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}) + "\n")
    save_expected(expected, folder)


def write_fp8_model(folder: Path) -> None:
    """A mixture of experts, with each expert's matrices apart as published checkpoints have them."""
    config = transformers.Qwen3MoeConfig(
        vocab_size=40,
        hidden_size=128,
        moe_intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
        num_experts=3,
        num_experts_per_tok=2,
        initializer_range=0.1,
    )
    model = transformers.Qwen3MoeForCausalLM(config)
    model.save_pretrained(folder)
    tensors = transformers.modeling_utils.load_state_dict(str(folder / "model.safetensors"))
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        rows, columns = tensors[name].shape
        tensors[name] = (100 * torch.randn(rows, columns)).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = (0.5 + torch.rand(rows // BLOCK[0], columns // BLOCK[1])) / 1000
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config.quantization_config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": BLOCK}
    config.save_pretrained(folder)
    # Without a GPU, transformers dequantizes the weights and leaves the activations as they are.
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.randint(0, config.vocab_size, (20,))
    save_expected({"ids": ids, "logits": model(ids[None]).logits[0].detach()}, folder)


def save_expected(tensors: dict[str, torch.Tensor], folder: Path) -> None:
    metadata = {"producer": f"transformers {transformers.__version__}", "params": "{}"}
    save_file(tensors, f"{folder}_expected.safetensors", metadata)


if __name__ == "__main__":
    torch.manual_seed(1)
    out = Path(sys.argv[1]) / "formats"
    out.mkdir(exist_ok=True)
    write_ggml_types(out / "types.gguf")
    write_fp8_weights(out / "fp8")
    write_fp8_model(out / "tiny_fp8")
