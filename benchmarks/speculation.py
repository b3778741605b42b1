"""What speculative decoding gains: python -m benchmarks.speculation [MODEL] [HEAD]

The clusters run side by side and take turns at each prompt, so that a slow moment hits them all.
"""

import inspect
import secrets
import statistics
import sys
import textwrap
from collections import Counter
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
_LOADS = (("edits", _EDITS, 0.0), ("chat, greedy", _CHATS, 0.0), ("chat, sampled", _CHATS, 0.8))
_ROUNDS = 2


def _counters(client: kvrelay.Client) -> Counter[str]:
    counters = status_of(client, "decode")["counters"]
    return Counter({name: int(count) for name, count in counters.items()})


def _compare(
    name: str, clients: dict[str, kvrelay.Client], texts: list[str], temperature: float
) -> None:
    before = {mode: _counters(client) for mode, client in clients.items()}
    tokens, milliseconds = 0, dict.fromkeys(clients, 0.0)
    for text in texts * _ROUNDS:
        chat, salt, replies = [{"role": "user", "content": text}], secrets.token_hex(8), []
        for mode, client in clients.items():
            reply = client.generate(
                chat, max_tokens=200, temperature=temperature, seed=1, cache_salt=salt
            )
            assert not reply.trace.fallbacks, reply.trace
            milliseconds[mode] += reply.trace.decode_ms
            replies.append(reply.token_ids)
        assert all(token_ids == replies[0] for token_ids in replies)
        tokens += len(replies[0]) - 1
    for mode, client in clients.items():
        counts = _counters(client) - before[mode]
        kept, drafted = (counts[f"speculation_{kind}_tokens"] for kind in ("accepted", "drafted"))
        rate, gain = 1000 * tokens / milliseconds[mode], milliseconds["off"] / milliseconds[mode]
        print(
            f"| {name} | {mode} | {kept:,} of {drafted:,} | {kept / tokens:.0%} | "
            f"{rate:.0f} | {gain:.2f} |"
        )


def main(model: str = DEFAULT_MODEL, *heads: str) -> None:
    print("| load | --speculate | guesses kept | of all tokens | tokens a second | speed-up |")
    sizes = ("--kv-cache-memory=256MiB", "--store-memory=256MiB")
    with ExitStack() as stack:
        clients = {
            mode: stack.enter_context(serving(model, *sizes, "--speculate", mode))
            for mode in ("off", "ngram", *heads)
        }
        for name, texts, temperature in _LOADS:
            _compare(name, clients, texts, temperature)


if __name__ == "__main__":
    main(*sys.argv[1:])
