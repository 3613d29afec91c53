"""Writes `data/speech`: recordings, a tiny random Whisper, and what transformers makes of them.

Run `python speech_models.py data`. It needs `espeak-ng` and `ffmpeg`, and downloads whisper-tiny.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers

RATE = 16_000
WHISPER_TINY = "openai/whisper-tiny"
MULTILINGUAL_KEYS = ["lang_to_id", "task_to_id", "forced_decoder_ids"]
FRENCH = "Bonjour à tous. Le bateau part à midi, et nous allons manger ensemble."
ENGLISH = (
    "The ferry leaves the harbor at noon every day. Most of the people on board are going to work in the city. "
    "Some of them read the news, and others drink coffee and look at the water. When the weather is bad, the trip "
    "can take more than an hour. The captain has worked on this boat for twenty years. She says that no two days "
    "are the same. In the evening, the ferry comes back to the island, and everybody goes home for dinner. "
    "Tomorrow morning it will all begin again. The children wave from the beach, and the birds follow the boat."
)
# Each file has 0.3 seconds of a tone, at this rate, with these channels and this codec.
TONES = {
    "u8.wav": (8_000, 1, "pcm_u8"),
    "s24.wav": (11_025, 2, "pcm_s24le"),
    "alaw.wav": (8_000, 1, "pcm_alaw"),
    "s16.aiff": (16_000, 1, "pcm_s16be"),
    "six_channels.flac": (24_000, 6, "flac"),
    "layer3.mp3": (44_100, 2, "libmp3lame"),
    "vorbis.ogg": (22_050, 1, "libvorbis"),
    "alac.m4a": (32_000, 1, "alac"),
    "aac.m4a": (48_000, 2, "aac"),
    "vorbis.webm": (96_000, 1, "libvorbis"),
    "opus.ogg": (48_000, 1, "libopus"),
}


def ffmpeg(*arguments: Any, data: bytes | None = None) -> bytes:
    command = ["ffmpeg", "-loglevel", "error", *map(str, arguments)]
    return subprocess.run(command, input=data, stdout=subprocess.PIPE, check=True).stdout


def speak(text: str, voice: str, file: Path, *encoding: str) -> None:
    wave = subprocess.run(["espeak-ng", "-v", voice, "-s", "150", "--stdout", text], stdout=subprocess.PIPE, check=True)
    ffmpeg("-i", "-", "-ar", RATE, *encoding, "-bitexact", file, data=wave.stdout)


def tones(folder: Path) -> None:
    folder.mkdir()
    for name, (rate, channels, codec) in TONES.items():
        gains = [0.5] if channels == 1 else [0.8, 0.2] * (channels // 2)
        sound = "|".join(f"{gain}*sin(2*PI*440*t)" for gain in gains)
        source = f"aevalsrc={sound}:s={rate}:d=0.3,aformat=s16"
        ffmpeg("-f", "lavfi", "-i", source, "-c:a", codec, "-bitexact", folder / name)


def tiny_whisper(folder: Path) -> None:
    """Its windows are 2 seconds long, and its text tokens are the letters and the space."""
    text = [*"abcdefghijklmnopqrstuvwxyz", "Ġ"]
    names = ["endoftext", "startoftranscript", "en", "fr", "de", "translate", "transcribe", "notimestamps"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(text)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in names])
    end, start, en, fr, de, translate, transcribe, no_timestamps = range(len(text), len(text) + len(names))

    ids = {"decoder_start_token_id": start, "bos_token_id": end, "eos_token_id": end, "pad_token_id": end}
    stacks = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
    config = transformers.WhisperConfig(
        vocab_size=no_timestamps + 102,
        num_mel_bins=16,
        d_model=32,
        max_source_positions=100,
        max_target_positions=20,
        **{f"{stack}_{key}": size for stack in ("encoder", "decoder") for key, size in stacks.items()},
        **ids,
    )
    model = transformers.WhisperForConditionalGeneration(config)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    model.model.decoder.embed_positions.weight.data *= 8
    # This makes text and its end about as likely as all the timestamps together.
    model.model.decoder.embed_tokens.weight.data[: no_timestamps + 1] *= 1.8
    model.model.decoder.embed_tokens.weight.data[end] *= 1.5
    model.generation_config = transformers.GenerationConfig(
        is_multilingual=True,
        lang_to_id={"<|en|>": en, "<|fr|>": fr, "<|de|>": de},
        task_to_id={"translate": translate, "transcribe": transcribe},
        forced_decoder_ids=[[1, None], [2, transcribe]],
        no_timestamps_token_id=no_timestamps,
        suppress_tokens=[1, 7, start, translate, transcribe],
        begin_suppress_tokens=[len(text) - 1, end],
        max_initial_timestamp_index=10,
        max_length=20,
        **ids,
    )
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=2).save_pretrained(folder)


def transcribe(name: str, recordings: Path, case: dict[str, Any]) -> dict[str, Any]:
    """Adds to `case` what transformers gives for it."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(name)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name, clean_up_tokenization_spaces=False)
    audio = np.frombuffer(ffmpeg("-i", recordings / case["audio"], "-f", "f32le", "-"), np.float32)
    audio = audio[: case.get("samples")].copy()
    whole = {"truncation": False, "padding": "longest"} if len(audio) > extractor.n_samples else {}
    features = extractor(audio, sampling_rate=RATE, return_tensors="pt", **whole).input_features
    settings = model.generation_config
    for key, value in case.get("generation_config", {}).items():
        if value is None:
            delattr(settings, key)
        else:
            setattr(settings, key, value)
    if not settings.is_multilingual:
        code = "en"
    else:
        codes = {token: name.strip("<|>") for name, token in settings.lang_to_id.items()}
        detected = model.detect_language(features, num_segment_frames=extractor.nb_max_frames).item()
        code = case.get("language") or codes[settings.forced_decoder_ids[0][1] or detected]
    options = {"language": case.get("language"), "task": case.get("task"), "return_timestamps": case["timestamps"]}
    segments = model.generate(features, return_segments=True, **options)["segments"][0]

    def text(tokens: list[int]) -> str:
        return tokenizer.decode([token for token in tokens if token < settings.eos_token_id]).strip()

    listed = [
        {key: round(float(segment[key]), 2) for key in ("start", "end")} | {"tokens": segment["tokens"].tolist()}
        for segment in segments
    ]
    return case | {
        "expected": {
            "text": text([token for segment in listed for token in segment["tokens"]]),
            "segments": [segment | {"text": text(segment["tokens"])} for segment in listed],
            "language": code,
        }
    }


def write(file: Path, name: str, cases: list[dict[str, Any]]) -> None:
    results = [transcribe(name, file.parent, {"audio": "french.flac", "timestamps": True} | case) for case in cases]
    content = {"producer": f"transformers {transformers.__version__}", "cases": results}
    file.write_text(json.dumps(content, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    # With this seed, windows end in each way that they can: after text, one timestamp or two.
    torch.manual_seed(12)
    out = Path(sys.argv[1]) / "speech"
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    speak(FRENCH, "fr", out / "french.flac")
    speak(ENGLISH, "en-us", out / "english.ogg", "-q:a", "0")
    tones(out / "tones")
    tiny_whisper(out / "whisper")
    random_cases = [
        {},
        {"language": "de", "task": "translate"},
        {"generation_config": {"is_multilingual": False} | dict.fromkeys(MULTILINGUAL_KEYS)},
        {"generation_config": {"forced_decoder_ids": [[1, 29], [2, 32]], "max_new_tokens": 5}},
        # Without its end token, a window fills the model's context.
        {"generation_config": {"suppress_tokens": [27]}},
        {"samples": 100},
        {"samples": 20_001, "language": "en"},
        {"samples": 32_100},
        {"samples": 32_000, "timestamps": False},
    ]
    write(out / "whisper.json", str(out / "whisper"), random_cases)
    write(out / "whisper_tiny.json", WHISPER_TINY, [{}, {"audio": "english.ogg", "language": "en"}])
