"""How fast a reply is verified: python -m benchmarks.verify [MODEL] [FLAG OF `serve` ...]

Each round generates one reply with nothing cached, and then verifies it. Another reply is made
without a receipt, to show what asking for one costs.
"""

import argparse
import secrets
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import kvrelay
from benchmarks.serving import serving

T = TypeVar("T")

_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_CHAT = [{"role": "user", "content": "Tell me a long story about a lighthouse."}]


def _timed(call: Callable[[], T]) -> tuple[T, float]:
    began = time.perf_counter()
    return call(), time.perf_counter() - began


def _round(client: kvrelay.Client, tokens: int, seed: int) -> tuple[float, float, float]:
    """The seconds to generate without a receipt, to generate with one, and to verify."""

    def generate(*, receipt: bool) -> kvrelay.Reply:
        return client.generate(
            _CHAT,
            max_tokens=tokens,
            ignore_eos=True,
            temperature=0.8,
            top_p=0.95,
            seed=seed,
            cache_salt=secrets.token_hex(8),
            return_receipt=receipt,
        )

    _, plain = _timed(partial(generate, receipt=False))
    reply, with_receipt = _timed(partial(generate, receipt=True))
    result, verifying = _timed(partial(client.verify, reply))
    if not (result.reproduced and result.tokens == tokens):
        raise SystemExit(f"the reply was not reproduced: {result}")
    return plain, with_receipt, verifying


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=_MODEL)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    flags, for_serve = parser.parse_known_args()
    with serving(flags.model, *for_serve) as client:
        _round(client, 16, 0)
        rounds = [_round(client, flags.tokens, seed) for seed in range(flags.rounds)]
    plain, with_receipt, verifying = map(statistics.median, zip(*rounds, strict=True))
    print(f"{flags.tokens} tokens of {flags.model}, the median of {flags.rounds}")
    print(f"generating              {plain:7.2f} s")
    print(f"with a receipt          {with_receipt:7.2f} s")
    print(f"verifying               {verifying:7.2f} s, {plain / verifying:.1f} times faster")


if __name__ == "__main__":
    main()
