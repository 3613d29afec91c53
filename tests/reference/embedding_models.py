"""Writes `data/embeddings`: tiny random encoders, and the vectors that sentence-transformers gives with them.

Run `python embedding_models.py data`. It also downloads all-MiniLM-L6-v2, for `minilm.json`.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import sentence_transformers
import tokenizers
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
STORY = (Path(__file__).parent / "data/perplexity.txt").read_text()
TEXTS = [
    "The ferry leaves at noon.",
    "",
    "  Café   CRÈME,\tnaïve 東京 ＡＢＣ 🙂 ",
    "It has [SEP], [MASK], <pad> and </s> in it.",
    " ".join(STORY.split()),
    " ".join(STORY.split()[:9]),
    "a",
]
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}


def write(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, ensure_ascii=False) + "\n")


def randomized(model: torch.nn.Module) -> torch.nn.Module:
    """Moves every parameter far enough from its initial value that leaving one out changes the result."""
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def pieces() -> list[str]:
    """The characters of the story, and some of its words."""
    return sorted(set(STORY) - set(" \n")) + sorted({word for word in STORY.lower().split() if len(word) > 1})[:120]


def bert(folder: Path) -> None:
    """Laid out as older versions saved it, and with a tokenizer.json that its tokenizer_config.json overrides."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces(), *(f"##{c}" for c in pieces() if len(c) == 1)]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}, do_lower_case=False).save_pretrained(folder)
    write(folder / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer", "do_lower_case": True})
    config = transformers.BertConfig(vocab_size=len(words), max_position_embeddings=64, **SIZES)
    randomized(transformers.BertForMaskedLM(config)).save_pretrained(folder)
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    listed = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{name}"}
        for i, (name, path) in enumerate(paths.items())
    ]
    write(folder / "modules.json", listed)
    write(folder / "sentence_bert_config.json", {"max_seq_length": 40, "do_lower_case": False})
    write(folder / "1_Pooling/config.json", {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True})


def xlm_roberta(folder: Path) -> None:
    """Saved by this version, with every pooling mode, dense layers, a prompt, lowercasing and truncated vectors."""
    special = [(token, 0.0) for token in ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]]
    scored = [(piece if len(piece) == 1 else f"▁{piece}", -2 - i / 64) for i, piece in enumerate(["▁", *pieces()])]
    transformers.XLMRobertaTokenizer(special + scored, model_max_length=48).save_pretrained(folder)
    config = transformers.XLMRobertaConfig(
        vocab_size=len(special + scored), max_position_embeddings=50, type_vocab_size=1, layer_norm_eps=1e-5, **SIZES
    )
    randomized(transformers.XLMRobertaModel(config)).save_pretrained(folder)
    stages = [
        modules.Transformer(str(folder)),
        modules.Pooling(32, modules.Pooling.POOLING_MODES[::-1]),
        modules.Dense(6 * 32, 24, bias=False, activation_function=None),
        modules.Dense(24, 20),
    ]
    model = SentenceTransformer(modules=stages, prompts={"ask": "Ask: "}, default_prompt_name="ask", truncate_dim=18)
    model.save(str(folder), create_model_card=False)
    settings = folder / "sentence_bert_config.json"
    write(settings, json.loads(settings.read_text()) | {"do_lower_case": True})


def expected(name: str, texts: list[str]) -> dict[str, Any]:
    model = SentenceTransformer(name, device="cpu")
    prompt = model.prompts.get(model.default_prompt_name) or ""
    packages = (sentence_transformers, transformers, tokenizers)
    return {
        "producer": ", ".join(f"{package.__name__} {package.__version__}" for package in packages),
        "texts": texts,
        "ids": [model.preprocess([text], prompt=prompt)["input_ids"][0].tolist() for text in texts],
        "embeddings": [[round(float(value), 7) for value in vector] for vector in model.encode(texts)],
    }


if __name__ == "__main__":
    torch.manual_seed(1)
    out = Path(sys.argv[1]) / "embeddings"
    shutil.rmtree(out, ignore_errors=True)
    for make in (bert, xlm_roberta):
        make(out / make.__name__)
        write(out / f"{make.__name__}.json", expected(str(out / make.__name__), TEXTS))
    write(out / "minilm.json", {"model": MINILM} | expected(MINILM, TEXTS))
