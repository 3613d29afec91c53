"""Renders chat templates with transformers, for the test that compares lazuli with it.

Usage: templates.py OUT.json. The templates are those that the `trl` package ships, and each line of `snippets.jinja`.
"""

import importlib.metadata
import json
import sys
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
CONVERSATIONS = [
    [("user", "Is 1<2 & it's né?")],
    [("system", "Be brief. /no_think"), ("user", '  Say "hello"\n\ttwice, in 日本語 😀 ')],
    [("user", "One"), ("assistant", "<think>\nWhy?\n</think>\n\nTwo"), ("user", ""), ("assistant", ""), ("user", "3")],
    [("system", "Use tools."), ("user", "Weather?"), ("assistant", "Wait."), ("tool", '{"degrees": 20}')],
]


def case(name: str, source: str, turns: list[tuple[str, str]]) -> dict[str, object]:
    """One conversation through one template. Its text is None if the template refuses it."""
    messages = [{"role": role, "content": content} for role, content in turns]
    try:
        texts, _ = render_jinja_template([messages], chat_template=source, add_generation_prompt=True, **SPECIAL_TOKENS)
    except Exception:  # noqa: BLE001 - a template can raise any error of Python's.
        texts = [None]
    return {"name": name, "source": source, "messages": messages, "text": texts[0]}


def main() -> None:
    files = [file for file in importlib.metadata.files("trl") or [] if file.suffix == ".jinja"]
    cases = [case(file.name, file.read_text("utf-8"), turns) for file in files for turns in CONVERSATIONS]
    snippets = Path(__file__).with_name("snippets.jinja").read_text("utf-8").splitlines()
    cases += [case(snippet, snippet, CONVERSATIONS[0]) for snippet in snippets]
    Path(sys.argv[1]).write_text(json.dumps({"special_tokens": SPECIAL_TOKENS, "cases": cases}), "utf-8")


if __name__ == "__main__":
    main()
