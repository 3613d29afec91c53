"""Measure the decode speed of `lazuli serve` with several clients at once, to compare with `lazuli bench --batch`.

Usage: serve_clients.py LAZULI MODEL CLIENTS...

Each client has a prompt of its own, of 256 tokens, and streams 256 more. Tokens count while all the clients are getting
them. The model must write a piece of text for each token, as those of `synthetic_gguf.py --tokenizer` do.
"""

import http.client
import json
import random
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlparse

TOKENS = 256


def arrivals(address: str, temperature: float) -> list[float]:
    """When each token of one reply arrives."""
    prompt = random.choices(range(TOKENS), k=TOKENS)
    body = {"prompt": prompt, "max_tokens": TOKENS, "temperature": temperature, "ignore_eos": True, "stream": True}
    connection = http.client.HTTPConnection(address)
    connection.request("POST", "/v1/completions", json.dumps(body))
    times = [time.perf_counter() for line in connection.getresponse() if b'"finish_reason":null' in line]
    if len(times) != TOKENS:
        raise RuntimeError(f"a client got {len(times)} pieces of text, and not {TOKENS}")
    return times


def tokens_per_second(address: str, clients: int, temperature: float) -> float:
    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(lambda _: arrivals(address, temperature), range(clients)))
    start, end = max(times[0] for times in replies), min(times[-1] for times in replies)
    return sum(start < moment <= end for times in replies for moment in times) / (end - start)


def main(lazuli: str, model: str, *counts: str) -> None:
    with subprocess.Popen([lazuli, "serve", model, "--port", "0", "--json"], stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout
            address = urlparse(json.loads(server.stdout.readline())["url"]).netloc
            for clients in map(int, counts):
                for temperature in (0, 1):
                    # The first runs compile, and fill the pool of pages.
                    speeds = [tokens_per_second(address, clients, temperature) for _ in range(5)][2:]
                    print(f"{clients} clients, temperature {temperature}: {statistics.median(speeds):.1f} tokens/s")
        finally:
            server.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
