"""Checks `lazuli serve` with OpenAI's own client, on real models: `python openai_client.py LAZULI`."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import openai
import pydantic

DATA = Path(__file__).parent / "reference" / "data"


class Capital(pydantic.BaseModel):
    city: Literal["Berlin", "Paris", "Rome"]


@contextmanager
def serving(model: str) -> Iterator[openai.OpenAI]:
    command = [sys.argv[1], "serve", model, "--port", "0", "--api-key", "sesame", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout
            url = json.loads(server.stdout.readline())["url"]
            direct = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(base_url=url, api_key="sesame", max_retries=0, http_client=direct)
            assert [it.id for it in client.models.list()] == [client.models.retrieve(model).id] == [model]
            yield client
        finally:
            server.kill()


@contextmanager
def raises(kind: type[openai.APIStatusError], code: str) -> Iterator[None]:
    try:
        yield
    except kind as error:
        assert error.code == code, error
    else:
        raise AssertionError(f"no {kind.__name__}")


def check_text(model: str) -> None:
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    ask: dict[str, Any] = {"model": model, "messages": messages, "temperature": 0}
    with serving(model) as client:
        chat = client.chat.completions
        whole = chat.create(**ask, max_tokens=10, logprobs=True, top_logprobs=2)
        text, tokens = whole.choices[0].message.content, whole.choices[0].logprobs.content
        print(text)
        assert "Paris" in text and "".join(it.token for it in tokens) == text
        assert all(it.logprob == it.top_logprobs[0].logprob > it.top_logprobs[1].logprob for it in tokens)

        with chat.stream(**ask, max_tokens=10, stream_options={"include_usage": True}) as stream:
            streamed = stream.get_final_completion()
        assert streamed.choices[0].message.content == text
        assert streamed.usage.total_tokens == whole.usage.total_tokens
        assert streamed.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1

        assert chat.parse(**ask, response_format=Capital).choices[0].message.parsed == Capital(city="Paris")
        with chat.stream(**ask, tools=[openai.pydantic_function_tool(Capital)], tool_choice="required") as stream:
            called = stream.get_final_completion().choices[0]
        call = called.message.tool_calls[0]
        assert called.finish_reason == "tool_calls" and isinstance(call.function.parsed_arguments, Capital)
        turns = [*messages, called.message, {"role": "tool", "tool_call_id": call.id, "content": "It is right."}]
        assert chat.create(**ask | {"messages": turns}, max_tokens=2).usage.prompt_tokens > whole.usage.prompt_tokens

        counted = client.completions.create(model=model, prompt="1, 2, 3,", temperature=0, stop=", 6").choices[0]
        assert (counted.text, counted.finish_reason) == (" 4, 5", "stop"), counted
        with raises(openai.BadRequestError, "context_length_exceeded"):
            client.completions.create(model=model, prompt=[5] * 9000)
        with raises(openai.AuthenticationError, "invalid_api_key"):
            client.with_options(api_key="wrong").models.list()


def check_embeddings(model: str) -> None:
    expected = json.loads((DATA / "embeddings" / "minilm.json").read_text())
    with serving(model) as client:
        # The client asks for base64, and decodes it.
        vectors = client.embeddings.create(model=model, input=expected["texts"]).data
    for got, want in zip(vectors, expected["embeddings"], strict=True):
        assert max(abs(a - b) for a, b in zip(got.embedding, want, strict=True)) < 1e-4


def check_speech(model: str) -> None:
    audio = DATA / "speech" / "french.flac"
    with serving(model) as client:
        heard = client.audio.transcriptions.create(model=model, file=audio, response_format="verbose_json")
    print(heard.text)
    assert heard.language == "fr" and " ".join(it.text for it in heard.segments) == heard.text
    assert heard.text.startswith("Bonjour")


if __name__ == "__main__":
    check_text("HuggingFaceTB/SmolLM2-135M-Instruct")
    check_embeddings("sentence-transformers/all-MiniLM-L6-v2")
    check_speech("openai/whisper-tiny")
