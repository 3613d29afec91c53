"""Writes `data/tiny_t5`: a random T5, and what transformers answers with it.

Run `python t5_model.py data`.
"""

import json
import sys
from pathlib import Path

import torch
import transformers

TOKENS = 14

if __name__ == "__main__":
    torch.manual_seed(1)
    config = transformers.T5Config(
        vocab_size=64,
        d_model=16,
        d_kv=8,
        d_ff=64,
        num_layers=2,
        num_heads=3,
        relative_attention_num_buckets=8,
        relative_attention_max_distance=11,
        decoder_start_token_id=0,
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.4 * torch.randn_like(parameter)
    prompt = torch.randint(2, config.vocab_size, (1, 17))
    result = model.generate(prompt, max_new_tokens=TOKENS, output_logits=True, return_dict_in_generate=True)
    tokens = result.sequences[0, 1:].tolist()
    assert len(tokens) == TOKENS and config.eos_token_id not in tokens

    folder = Path(sys.argv[1]) / "tiny_t5"
    model.save_pretrained(folder)
    expected = {
        "producer": f"transformers {transformers.__version__}",
        "prompt": prompt[0].tolist(),
        "tokens": tokens,
        "logits": [round(value, 6) for value in result.logits[-1][0].tolist()],
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
