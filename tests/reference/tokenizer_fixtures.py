"""Writes `tokenizers/`: GGUF files with only a vocabulary, one for each kind of tokenizer, and llama.cpp's tokens.

Run `python tokenizer_fixtures.py data`, with llama.cpp's programs on `PATH`.
"""

import io
import json
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

import gguf
import sentencepiece
from gguf import TokenType
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

TEXTS = [
    "The ferry's late, isn't it? WE'LL see: I'd say they're 12345 metres off, or 3.14159 miles.",
    "  two spaces,   three,\ttabs\t\tand" + " " * 37 + "a long run ",
    "fn parseHTTPRequest(rawInput: &str) -> Option<u32> {\n    // a/b\n    x += 1000;\r\n}//\n\n\n/usr/bin\n",
    "naïve café, cafe\u0301 déjà, हिन्दी में, 日本語のテキスト 🙂, ١٢٣٤",
    "<s><|user|>\nHello there<|end|>\n<|assistant|>  Hi</s> <tag>x" + "\n" * 5 + "aaaaaaa ------- ...",
    "a",
    " ",
]
UNSEEN = "Жук и \U0001f980\x07 are in no vocabulary"
CONTROL = ["<|user|>", "<|end|>", "<|assistant|>", "<|endoftext|>"]
BYTE_LEVEL = ["gpt-2", "refact", "llama-bpe", "smaug-bpe", "dbrx", "qwen2", "qwen35", "gpt-4o", "tekken"]

# llama.cpp's copies of these patterns are exact only for ASCII.
PATTERNS = {name: GGUF_PRE_TOKENIZER_SPLITS[name] for name in ("gpt-4o", "tekken")}


@dataclass
class Vocabulary:
    model: str
    tokens: list[str]
    types: list[int]
    scores: list[float] = field(default_factory=list)
    merges: list[str] = field(default_factory=list)
    pre: str = "default"
    name: str = "tiny"
    flags: dict[str, bool] = field(default_factory=dict)


def by_sentencepiece(corpus: list[str], size: int) -> Vocabulary:
    """With Llama 2's settings, and like it with one low score for all runs of spaces."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus),
        model_writer=model,
        model_type="bpe",
        vocab_size=size,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        control_symbols=CONTROL,
        minloglevel=2,
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    kinds = {TokenType.UNKNOWN: pieces.is_unknown, TokenType.CONTROL: pieces.is_control, TokenType.BYTE: pieces.is_byte}
    tokens = [pieces.id_to_piece(i) for i in range(size)]
    types = [next((kind for kind, has in kinds.items() if has(i)), TokenType.NORMAL) for i in range(size)]
    runs = [run for run in ("▁" * length for length in range(2, 17)) if run not in tokens]
    scores = [pieces.get_score(i) for i in range(size)] + [-1e9] * len(runs) + [0.0]
    types += [TokenType.NORMAL] * len(runs) + [TokenType.USER_DEFINED]
    return Vocabulary("llama", [*tokens, *runs, "<tag>"], types, scores)


def by_merges(model: str, corpus: list[str], size: int) -> Vocabulary:
    """Trained on texts that are not cut into words, so that the tokens of a text depend on where it is cut."""
    tokenizer, whole = Tokenizer(models.BPE()), ["<unk>", "<s>", "</s>", *CONTROL]
    if model == "gpt2":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        # The last is a word that no merge makes.
        alphabet, others = pre_tokenizers.ByteLevel.alphabet(), ["Ġvocabulary"]
    else:
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        alphabet, others = [], [f"<0x{byte:02X}>" for byte in range(256)] + ["\n" * count for count in range(2, 7)]
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=whole, initial_alphabet=alphabet, max_token_length=6, show_progress=False
    )
    tokenizer.train_from_iterator(corpus, trainer)
    trained = json.loads(tokenizer.to_str())["model"]
    tokens = list(dict.fromkeys([*trained["vocab"], *others, "<tag>"]))
    kinds = dict.fromkeys(whole, TokenType.CONTROL) | {"<tag>": TokenType.USER_DEFINED}
    types = [TokenType.BYTE if text.startswith("<0x") else kinds.get(text, TokenType.NORMAL) for text in tokens]
    return Vocabulary(model, tokens, types, merges=[" ".join(pair) for pair in trained["merges"]])


def write(path: Path, vocabulary: Vocabulary) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(vocabulary.name)
    writer.add_tokenizer_model(vocabulary.model)
    writer.add_tokenizer_pre(vocabulary.pre)
    writer.add_token_list(vocabulary.tokens)
    writer.add_token_types([int(kind) for kind in vocabulary.types])
    if vocabulary.merges:
        writer.add_token_merges(vocabulary.merges)
        writer.add_bos_token_id(1)
        writer.add_eos_token_id(2)
    else:
        writer.add_token_scores(vocabulary.scores)
    for name, flag in vocabulary.flags.items():
        writer.add_bool(f"tokenizer.ggml.{name}", flag)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def by_pattern(vocabulary: Vocabulary, text: str) -> list[int]:
    ids, is_tekken = {token: i for i, token in enumerate(vocabulary.tokens)}, vocabulary.pre == "tekken"
    merges = [tuple(merge.split(" ")) for merge in vocabulary.merges]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=is_tekken))
    split = pre_tokenizers.Split(Regex(PATTERNS[vocabulary.pre]), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    return [1] * is_tekken + tokenizer.encode(text).ids


def tokenize(path: Path, vocabulary: Vocabulary, text: str) -> list[int]:
    if vocabulary.pre in PATTERNS and not text.isascii():
        return by_pattern(vocabulary, text)
    command = ["llama-tokenize", "--model", str(path), "--stdin", "--ids", "--no-escape", "--log-disable"]
    return json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)


def make(folder: Path, corpus: list[str], texts: list[str], size: int) -> None:
    pieces, byte_level = by_sentencepiece(corpus, size), by_merges("gpt2", corpus, size)
    vocabularies = {name: replace(byte_level, pre=name) for name in BYTE_LEVEL} | {
        "sentencepiece": pieces,
        "phi3": replace(pieces, name="Phi3", flags={"add_bos_token": False}),
        "gemma3": replace(pieces, flags={"add_space_prefix": False}),
        "gemma4": replace(by_merges("gemma4", corpus, size - 256), pre="gemma4", flags={"add_bos_token": False}),
    }
    folder.mkdir(exist_ok=True)
    ids = {}
    for name, vocabulary in vocabularies.items():
        write(folder / f"{name}.gguf", vocabulary)
        ids[name] = [" ".join(map(str, tokenize(folder / f"{name}.gguf", vocabulary, text))) for text in texts]
    (folder / "expected.json").write_text(json.dumps({"texts": texts, "ids": ids}, indent=1) + "\n")


if __name__ == "__main__":
    make(Path(sys.argv[1]) / "tokenizers", TEXTS, [*TEXTS, UNSEEN], 520)
