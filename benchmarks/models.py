"""Each checkpoint's speed, and what int8 KV costs it: python -m benchmarks.models [MODEL...]"""

import math
import os
import sys
import time
from pydoc_data.topics import topics
from statistics import mean, median

from PIL import Image

import kvrelay
from benchmarks.serving import first_token_seconds, random_prompt, serving, status_of

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "openai-community/gpt2",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
)
# Texts for perplexity, from the language reference that comes with Python.
_TEXTS = [" ".join(topics[name].split()) for name in ("objects", "naming", "try", "sequence-types")]


def _tokens_per_second(client: kvrelay.Client, users: int) -> float:
    prompts, began = [random_prompt(16) for _ in range(users)], time.perf_counter()
    for reply in client.generate_many(prompts, max_tokens=64, ignore_eos=True):
        assert not reply.trace.fallbacks, reply.trace
    return users * 64 / (time.perf_counter() - began)


def _perplexity(client: kvrelay.Client) -> float:
    return math.exp(mean(client.score(client.tokenize(text)[:1000]).loss for text in _TEXTS))


def _bytes_per_token(client: kvrelay.Client) -> int:
    decode = status_of(client, "decode")
    return int(decode["kv_bytes_total"]) // int(decode["kv_tokens_total"])


def _pictures(client: kvrelay.Client) -> None:
    for detail in ("low", "auto"):
        picture = Image.frombytes("RGB", (320, 240), os.urandom(3 * 320 * 240))
        part, seconds = {"type": "image", "image": picture, "detail": detail}, []
        for question in ("What is this?", "What colour is it?"):
            content = [part, {"type": "text", "text": question}]
            seconds.append(first_token_seconds(client, [{"role": "user", "content": content}]))
        print(f"a picture, detail {detail}: {seconds[0]:.2f} s, then {seconds[1]:.2f} s")


def main(*models: str) -> None:
    print("| model | one user | sixteen | 1,000 tokens | KV a token | int8 | perplexity | int8 |")
    for model in models or MODELS:
        with serving(model, "--kv-cache-memory=256MiB", "--store-memory=256MiB") as client:
            one, many = (median(_tokens_per_second(client, n) for _ in range(3)) for n in (1, 16))
            first = median(first_token_seconds(client, random_prompt(1000)) for _ in range(3))
            size, loss = _bytes_per_token(client), _perplexity(client)
            if "VLM" in model:
                _pictures(client)
        sizes = ("--kv-cache-memory=128MiB", "--store-memory=128MiB")
        with serving(model, *sizes, "--kv-cache-dtype=int8") as client:
            print(
                f"| {model} | {one:.0f} | {many:.0f} | {first:.2f} s | {size / 1024:.1f} KiB | "
                f"{_bytes_per_token(client) / size:.1%} | {loss:.2f} | "
                f"{_perplexity(client) / loss - 1:+.2%} |",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
