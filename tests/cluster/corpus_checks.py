"""A small corpus, and what must hold of it on any cluster."""

import random

import pytest

import kvrelay
from tests.cluster.harness import SAMPLED, at_once, bits, new_salt


def prose(seed, words):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdefgh", k=5)) for _ in range(words)) + "."


# The tiny model has a token for each byte.
TEXTS = {
    "pump": f"The pump {prose(1, 30)}",
    "valve": f"The valve is shut {prose(2, 40)}",
    "boiler": f"The boiler {prose(3, 22)}",
    "fan": f"The fan </s> {prose(4, 35)}",
}
DOCUMENTS = [{"id": name, "text": text} for name, text in TEXTS.items()]
QUESTION = [{"role": "user", "content": "Is the valve shut, or the pump?"}]


def ask(client, name, prompt=QUESTION, salt=None, **corpus):
    salt = salt or new_salt()
    return client.generate(prompt, corpus={"name": name, **corpus}, cache_salt=salt, **SAMPLED)


def assert_reuse_is_right(cluster):
    client = cluster.client
    client.corpus.add("right", DOCUMENTS[:3])
    # A lone passage stands where it stood when it was encoded, so reusing its KV is exact.
    reused, exact = (ask(client, "right", top=1, mode=mode) for mode in ("reuse", "recompute"))
    assert reused.usage.cached_tokens > 200 > exact.usage.cached_tokens
    assert bits(reused) == bits(exact)
    alone = ask(client, "right", mode="reuse")
    batched = at_once(lambda _: ask(client, "right", mode="reuse"), range(3))
    assert all(bits(reply) == bits(alone) for reply in batched)
    assert alone.logprobs != ask(client, "right").logprobs
    cluster.assert_untroubled()


def assert_only_recompute_works(cluster, reason):
    # All four documents, since among only two BM25 gives no weight to a word that one of them has.
    cluster.client.corpus.add("only", DOCUMENTS)
    sources = ask(cluster.client, "only", top=2).sources
    assert [source.id for source in sources] == ["valve", "pump"]
    with pytest.raises(kvrelay.InvalidRequestError, match=f"cannot be reuse: {reason}"):
        ask(cluster.client, "only", mode="reuse")
    cluster.assert_untroubled()
