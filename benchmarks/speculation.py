"""What speculative decoding gains: python -m benchmarks.speculation [MODEL [DRAFTER ...]]

The clusters run side by side and take turns at each prompt, so that a slow moment hits them all.
"""

import argparse
import inspect
import secrets
import statistics
import textwrap
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pydoc_data.topics import topics

import kvrelay
from benchmarks.serving import serving, status_of
from common.cluster.settings import DEFAULT_MODEL

_PROSE = [" ".join(topics[name].split()[:170]) for name in ("objects", "naming")]
_CODE = [
    f"```python\n{inspect.getsource(function)}```"
    for function in (textwrap.indent, statistics.median)
]
_EDITS = [
    f"Repeat this text, with each 'Python' changed to 'Ruby':\n\n{_PROSE[0]}",
    f"Correct the spelling in this text:\n\n{_PROSE[1].replace(' the ', ' teh ', 3)}",
    f"Rename `text` to `source` in this code:\n\n{_CODE[0]}",
    f"Rename `data` to `values` in this code:\n\n{_CODE[1]}",
]
_CHATS = [
    "Tell me a story about a lighthouse.",
    "How should I prepare for a job interview?",
    "Why is the sky blue?",
    "Suggest a plan for a weekend in a small coastal town.",
]
_TOPICS = ("tides", "bread", "chess", "bees", "glass", "maps", "sleep", "trains")
_CROWD = [
    f"{ask} {topic}." for ask in ("Write an essay on", "Tell a story about") for topic in _TOPICS
]
# Each load's batches of prompts, and its temperature. A batch's prompts are sent at once.
_LOADS = {
    "edits": ([[text] for text in _EDITS], 0.0),
    "chat": ([[text] for text in _CHATS], 0.0),
    "sampled-chat": ([[text] for text in _CHATS], 0.8),
    "4-users": ([_CHATS], 0.0),
    "16-users": ([_CROWD, _CROWD], 0.0),
}


def _counters(client: kvrelay.Client) -> Counter[str]:
    counters = status_of(client, "decode")["counters"]
    return Counter({name: int(count) for name, count in counters.items()})


def _send(
    client: kvrelay.Client, texts: list[str], temperature: float, max_tokens: int
) -> tuple[list[list[int]], float]:
    """The replies' tokens, and their milliseconds: one user's decoding, or a whole batch's time."""

    def ask(text: str) -> kvrelay.Reply:
        chat, salt = [{"role": "user", "content": text}], secrets.token_hex(8)
        reply = client.generate(
            chat, max_tokens=max_tokens, temperature=temperature, seed=1, cache_salt=salt
        )
        assert not reply.trace.fallbacks, reply.trace
        return reply

    began = time.perf_counter()
    with ThreadPoolExecutor(len(texts)) as pool:
        replies = list(pool.map(ask, texts))
    whole = 1000 * (time.perf_counter() - began)
    return [own.token_ids for own in replies], whole if replies[1:] else replies[0].trace.decode_ms


def _compare(load: str, clients: dict[str, kvrelay.Client], rounds: int, max_tokens: int) -> None:
    batches, temperature = _LOADS[load]
    before = {mode: _counters(client) for mode, client in clients.items()}
    tokens, milliseconds = 0, dict.fromkeys(clients, 0.0)
    for number, texts in enumerate(batches * rounds):
        replies = {}
        for mode in reversed(clients) if number % 2 else clients:
            replies[mode], spent = _send(clients[mode], texts, temperature, max_tokens)
            milliseconds[mode] += spent
        assert all(own == replies["off"] for own in replies.values())
        tokens += sum(len(token_ids) - 1 for token_ids in replies["off"])
    for mode, client in clients.items():
        counts = _counters(client) - before[mode]
        kept, drafted = (counts[f"speculation_{kind}_tokens"] for kind in ("accepted", "drafted"))
        rate, gain = 1000 * tokens / milliseconds[mode], milliseconds["off"] / milliseconds[mode]
        print(
            f"| {load} | {mode} | {kept:,} of {drafted:,} | {kept / tokens:.0%} | "
            f"{rate:.1f} | {gain:.2f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("drafters", nargs="*", default=["ngram"], help="values of --speculate")
    parser.add_argument("--loads", nargs="+", choices=_LOADS, default=list(_LOADS))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--max-tokens", type=int, default=200)
    asked = parser.parse_args()
    print("| load | --speculate | guesses kept | of all tokens | tokens a second | speed-up |")
    options = ("--kv-cache-memory=1GiB", "--store-memory=256MiB")
    with ExitStack() as stack:
        clients = {
            mode: stack.enter_context(serving(asked.model, *options, "--speculate", mode))
            for mode in ("off", *asked.drafters)
        }
        for load in asked.loads:
            _compare(load, clients, asked.rounds, asked.max_tokens)


if __name__ == "__main__":
    main()
