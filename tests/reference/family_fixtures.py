"""Makes a tiny random model of each family in `data/families`, with the likelihoods that transformers gives.

    python family_fixtures.py LLAMA_CPP

`LLAMA_CPP` is a checkout of llama.cpp, whose converter writes the GGUF files. It needs torch, transformers, peft and
mlx-lm. Every weight is a bf16, so that each format holds the same model.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

OUT = Path(__file__).parent / "data" / "families"
VOCABULARY = 96
TOKENS = torch.randint(VOCABULARY, (150,), generator=torch.Generator().manual_seed(0))
SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 1024,
    "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 1,
}  # fmt: skip
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 8.0, "original_max_position_embeddings": 128}
GEMMA4 = {
    "sliding_window": 20, "global_head_dim": 32, "final_logit_softcapping": 6.0, "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2, "vocab_size_per_layer_input": VOCABULARY,
}  # fmt: skip
QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2, "linear_key_head_dim": 16,
    "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}  # fmt: skip

# For each name: the model type, its settings, and the other forms in which it is stored.
MODELS: dict[str, tuple[str, dict[str, Any], list[str]]] = {
    "mistral": ("mistral", {"sliding_window": 20}, ["gguf", "peft", "mlx-lora"]),
    "mixtral": ("mixtral", EXPERTS | {"head_dim": 8}, ["gguf", "mlx"]),
    "relu": ("llama", {"hidden_act": "relu"}, []),
    "qwen2_yarn": (
        "qwen2",
        {"rope_parameters": YARN, "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
        [],
    ),
    "qwen3_yarn": ("qwen3", {"rope_parameters": YARN | {"beta_fast": 8.0}}, ["gguf"]),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "no_rope_layer_interval": 3}, ["gguf"]),
    "granite": (
        "granite",
        {
            "embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2,
            "hidden_size": 64,  # Its converter takes a head to be the width over the heads.
        },
        ["gguf"],
    ),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 160, "n_ctx": 160}, ["gguf", "mlx"]),
    "phi3": (
        "phi3",
        {
            "num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 70,
            "original_max_position_embeddings": 100,
            "rope_parameters": {
                "rope_type": "longrope", "rope_theta": 1000.0, "partial_rotary_factor": 0.75,
                "short_factor": [1.0, 1.0, 1.5, 1.5, 2.0, 2.0], "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 9.0],
            },
        },
        ["gguf"],
    ),
    "gemma3": (
        "gemma3_text",
        {
            "sliding_window": 20, "query_pre_attn_scalar": 16, "num_hidden_layers": 6,
            "rope_scaling": {"rope_type": "linear", "factor": 4.0},
        },
        ["gguf", "multimodal"],
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA4 | {"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
        ["gguf"],
    ),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA4 | {
            "hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1,
            "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16,
            "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"],
        },
        ["gguf", "mlx"],
    ),
    "gpt_oss": (
        "gpt_oss",
        EXPERTS | {"sliding_window": 20, "swiglu_limit": 7.0, "rope_parameters": YARN | {"truncate": False}},
        ["gguf", "mxfp4"],
    ),
    "qwen3_5": ("qwen3_5_text", QWEN3_5, ["gguf", "multimodal"]),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        QWEN3_5 | {
            "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16,
            "shared_expert_intermediate_size": 24,
        },
        ["gguf", "mlx"],
    ),
}  # fmt: skip
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def likelihoods(model: Any, count: int = len(TOKENS)) -> list[float]:
    with torch.no_grad():
        logits = model.eval()(TOKENS[None, :count]).logits[0, :-1].double()
    return [round(x, 6) for x in torch.nn.functional.cross_entropy(logits, TOKENS[1:count], reduction="none").tolist()]


def random_model(model_type: str, settings: dict[str, Any]) -> Any:
    ids = {key: value for key, value in SIZES.items() if key.endswith("_id") or key == "vocab_size"}
    sizes = ids if model_type == "gpt2" else SIZES
    config = transformers.AutoConfig.for_model(model_type, **(sizes | json.loads(json.dumps(settings))))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1 and "bias" not in name:
            tensor.copy_((torch.randn_like(tensor) * 0.2).bfloat16())
        else:
            # Whole 64ths stay exact when a converter adds 1 to them.
            tensor.copy_(((tensor + torch.randn_like(tensor) * 0.3) * 64).round().div(64).bfloat16())
    return model


def write(folder: Path, tensors: dict[str, torch.Tensor], config: dict[str, Any]) -> None:
    folder.mkdir(exist_ok=True)
    halves = {name: (it.bfloat16() if it.is_floating_point() else it).contiguous() for name, it in tensors.items()}
    save_file(halves, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config) + "\n")


def read(folder: Path) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


def gguf(folder: Path, out: Path) -> None:
    import conversion
    import gguf as package

    # The models have no tokenizer. Gemma 3's converter still counts the tokens in this file.
    tokenizer = {"model": {"vocab": list(range(VOCABULARY))}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = read(folder)[1]
    base = conversion.get_model_class(config["architectures"][0])

    class Converter(base):
        model_arch = base.model_arch
        no_mtp = True

        def set_vocab(self) -> None:
            self._set_vocab_none()

        def set_gguf_parameters(self) -> None:
            super().set_gguf_parameters()
            # The converter leaves out Mistral's window, which makes it another model.
            if config["model_type"] == "mistral":
                self.gguf_writer.add_sliding_window(config["sliding_window"])

    Converter(folder, package.LlamaFileType.MOSTLY_BF16, out, eager=True).write()
    (folder / "tokenizer.json").unlink()


def multimodal(folder: Path, out: Path) -> None:
    """The layouts in which Google and Qwen publish them, with one tensor that stands for the part that sees."""
    tensors, text = read(folder)
    if text["model_type"] == "gemma3_text":
        tensors = {f"language_model.{name}": it for name, it in tensors.items()}
        tensors["vision_tower.vision_model.post_layernorm.weight"] = torch.ones(4)
        # Their config has the older keys, and leaves out what is usual.
        text["rope_scaling"] = {"rope_type": "linear", "factor": 4.0}
        text = {key: it for key, it in text.items() if key not in ("rope_parameters", "layer_types", "rms_norm_eps")}
    else:
        tensors = {name.replace("model.", "model.language_model."): it for name, it in tensors.items()}
        tensors |= {"model.visual.pos_embed.weight": torch.ones(4, 4), "mtp.norm.weight": torch.ones(4)}
    write(out, tensors, {"model_type": text["model_type"].removesuffix("_text"), "text_config": text})


def mlx(folder: Path, out: Path) -> None:
    from mlx_lm import utils

    config = read(folder)[1]
    changes = {"model_type": config["model_type"].replace("moe_text", "moe")}
    if config["model_type"] == "gemma4_text":
        changes |= {"global_head_dim": 32, "num_global_key_value_heads": 1}
    utils.save_model(out, utils.load_model(folder, model_config=changes)[0])
    (out / "model.safetensors.index.json").unlink()
    shutil.copy(folder / "config.json", out)


def mxfp4(model: Any, folder: Path, out: Path) -> list[float]:
    """OpenAI's layout, with random codes. It changes `model` to the values that those stand for."""
    tensors, config = read(folder)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        powers = torch.randint(-5, -2, (experts, outputs, inputs // 32))
        tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        tensors[f"{name}_scales"] = (powers + 127).to(torch.uint8)
        model.state_dict()[name].copy_((FP4[codes] * 2.0 ** powers[..., None]).flatten(-2).mT)
    write(out, tensors, config | {"quantization_config": {"quant_method": "mxfp4"}})
    return likelihoods(model)


def peft_adapter(folder: Path, out: Path) -> list[float]:
    import peft

    settings = peft.LoraConfig(
        r=4, lora_alpha=2, target_modules=["q_proj", "k_proj", "down_proj"], init_lora_weights=False,
        rank_pattern={"k_proj": 2}, alpha_pattern={"down_proj": 6}, use_rslora=True,
    )  # fmt: skip
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = peft.get_peft_model(base, settings)
    model.peft_config["default"].base_model_name_or_path = folder.name
    model.save_pretrained(out, save_embedding_layers=False)
    (out / "README.md").unlink()
    return likelihoods(model)


def mlx_adapter(folder: Path, out: Path) -> list[float]:
    import mlx.core as mx
    from mlx import nn
    from mlx.utils import tree_flatten, tree_map
    from mlx_lm import utils
    from mlx_lm.tuner.utils import linear_to_lora_layers

    model = utils.load_model(folder)[0]
    model.set_dtype(mx.float32)
    model.freeze()
    settings = {"rank": 2, "scale": 3.0, "dropout": 0.0}
    linear_to_lora_layers(model, 1, settings)
    mx.random.seed(0)
    model.update(tree_map(lambda it: mx.random.normal(it.shape) * 0.1, model.trainable_parameters()))
    out.mkdir()
    mx.save_safetensors(str(out / "adapters.safetensors"), dict(tree_flatten(model.trainable_parameters())))
    config = {"fine_tune_type": "lora", "num_layers": 1, "lora_parameters": settings}
    (out / "adapter_config.json").write_text(json.dumps(config) + "\n")
    # mlx-lm gives this model no window, so the text stays within it.
    tokens = mx.array(TOKENS[:20].tolist())
    return [round(x, 6) for x in nn.losses.cross_entropy(model(tokens[None, :-1])[0], tokens[1:]).tolist()]


def powerinfer(name: str, architecture: str) -> None:
    """A Llama in PowerInfer's layout. The reference is its dense block, masked by the predictor."""
    import gguf as package

    torch.manual_seed(2)
    model, threshold = random_model("llama", {"hidden_act": "relu"}), 0.25
    writer = package.GGUFWriter(OUT / f"{name}.gguf", architecture)
    for key, value in {
        "block_count": 2, "embedding_length": 32, "feed_forward_length": 32, "attention.head_count": 4,
        "attention.head_count_kv": 2, "attention.key_length": 16, "context_length": 1024,
    }.items():  # fmt: skip
        writer.add_uint32(f"{architecture}.{key}", value)
    writer.add_float32("powerinfer.sparse_threshold", threshold)
    names = package.get_tensor_name_map(package.MODEL_ARCH.LLAMA, 2)
    for key, tensor in model.state_dict().items():
        if "q_proj" in key or "k_proj" in key:
            tensor = tensor.unflatten(0, (-1, 2, 8)).swapaxes(1, 2).flatten(0, 2)
        own = names.get_name(key, try_suffixes=[".weight"]).replace("ffn_down", "ffn_down_t")
        writer.add_tensor(own, (tensor.T if "down" in key else tensor).contiguous().half().numpy())
    for number, layer in enumerate(model.model.layers):
        first, second = (torch.randn(shape).half().float() for shape in [(8 + 8 * number, 32), (32, 8 + 8 * number)])
        writer.add_tensor(f"blk.{number}.fc1.weight", first.half().numpy())
        writer.add_tensor(f"blk.{number}.fc2.weight", second.half().numpy())
        seen: list[torch.Tensor] = []
        layer.post_attention_layernorm.register_forward_pre_hook(lambda _, given, seen=seen: seen.append(given[0]))

        def masked(_: Any, __: Any, up: Any, seen: Any = seen, first: Any = first, second: Any = second) -> Any:
            is_kept = (seen.pop() @ first.T).relu() @ second.T >= threshold
            return (up.relu() if architecture == "bamboo" else up) * is_kept

        layer.mlp.up_proj.register_forward_hook(masked)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    (OUT / f"{name}.gguf").write_bytes(b"PWRI" + (OUT / f"{name}.gguf").read_bytes()[4:])
    (OUT / f"{name}.json").write_text(json.dumps({"nll": likelihoods(model)}, separators=(",", ":")) + "\n")


def make(name: str) -> None:
    (model_type, settings, forms), folder = MODELS[name], OUT / name
    for old in [folder, *OUT.glob(f"{name}-*")]:
        shutil.rmtree(old, ignore_errors=True)
    torch.manual_seed(1)
    model = random_model(model_type, settings)
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    tensors, config = read(folder)
    # These two are published in other layouts than transformers saves.
    if name == "gpt2":
        tensors = {key.removeprefix("transformer."): it for key, it in tensors.items()}
    elif name == "qwen3_5_moe":
        tensors = model.state_dict()
    write(folder, tensors, config)
    # With LongRoPE, the start of a text has other likelihoods by itself.
    expected = {"tokens": TOKENS.tolist(), "nll": likelihoods(model), "nll_of_60": likelihoods(model, 60)}
    for form in forms:
        out = OUT / f"{name}-{form}"
        match form:
            case "gguf":
                gguf(folder, OUT / f"{name}.gguf")
            case "multimodal":
                multimodal(folder, out)
            case "mlx":
                mlx(folder, out)
            case "mxfp4":
                expected[form] = mxfp4(model, folder, out)
            case "peft":
                expected[form] = peft_adapter(folder, out)
            case "mlx-lora":
                expected[form] = mlx_adapter(folder, out)
    (OUT / f"{name}.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    for each in MODELS:
        make(each)
    powerinfer("powerinfer", "llama")
    powerinfer("bamboo", "bamboo")
