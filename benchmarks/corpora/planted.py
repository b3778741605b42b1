"""Facts planted in a large corpus: python -m benchmarks.corpora.planted [DOCUMENTS] [MODEL]

Each ship has eight facts, in different documents, and shares each word of its name with many other
ships. A document is four facts among random sentences of Python's language reference. Apart from
the name, a question avoids its fact's words. 2,048 documents are a million tokens, or 12 GB of KV.

MODEL is the embedding model. With "keys" in its place, keys and KV are measured instead.
"""

import random
import re
import secrets
import sys
import threading
from itertools import product
from pydoc_data.topics import topics
from statistics import median

import psutil

import kvrelay
from benchmarks.corpora.selecting import (
    CORPUS,
    EMBEDDING_MODEL,
    RERANK_MODEL,
    Question,
    add,
    chat,
    first_token_ms,
    prepare,
    report,
    report_by_meaning,
)
from benchmarks.serving import serving, status_of
from common.cluster.settings import DEFAULT_MODEL

_STORE_MIB = 512
_FACTS_EACH, _CHARACTERS = 4, 2400
_FIRST_NAMES = (
    "Amber Arctic Autumn Bold Brave Bright Copper Crimson Distant Eastern Emerald Fair Gentle "
    "Golden Grey Hidden Iron Ivory Jade Lonely Lucky Merry Misty Noble Northern Proud Quiet Royal "
    "Scarlet Silver Swift Wild"
)
_LAST_NAMES = (
    "Albatross Anchor Arrow Badger Comet Condor Crane Dolphin Eagle Falcon Fox Gull Hawk Heron "
    "Horizon Kestrel Lantern Lark Marlin Meadow Osprey Otter Pearl Petrel Raven Rose Sparrow Swan "
    "Thistle Tiger Willow Wolf"
)
_KINDS = (
    ("The {} was launched in {}.", "When did the {} first enter the water?"),
    ("The {} has a crew of {}.", "How many people work aboard the {}?"),
    ("The {} carries {} tonnes of cargo.", "How much freight can the {} hold?"),
    ("The {} is moored at berth {}.", "Where is the {} tied up?"),
    ("The {} was bought for {} crowns.", "What price did the {} fetch?"),
    ("The {} measures {} feet from bow to stern.", "How long is the {}?"),
    ("The {} burns {} litres of diesel a day.", "How much fuel does the {} use?"),
    ("The {} was overhauled in {}.", "Which year saw repairs to the {}?"),
)


def _plant(count: int) -> tuple[list[kvrelay.Document], list[Question]]:
    chance = random.Random(0)
    sentences = re.findall(r"[A-Z][a-z ,]{40,200}\.", " ".join(" ".join(topics.values()).split()))
    ships = [" ".join(name) for name in product(_FIRST_NAMES.split(), _LAST_NAMES.split())]
    facts = list(product(chance.sample(ships, count * _FACTS_EACH // len(_KINDS)), _KINDS))
    chance.shuffle(facts)
    documents, questions = [], []
    for number in range(count):
        name, parts = f"log-{number}", []
        for ship, (fact, question) in facts[number::count]:
            value = str(chance.randrange(1850, 2020))
            parts.append(fact.format(ship, value))
            questions.append(Question(question.format(ship), [value], name))
        while sum(map(len, parts)) < _CHARACTERS:
            parts.append(chance.choice(sentences))
        chance.shuffle(parts)
        documents.append(kvrelay.Document(id=name, text=" ".join(parts)))
    return documents, chance.sample(questions, min(200, len(questions)))


def _answer(client: kvrelay.Client, questions: list[Question]) -> None:
    before, waits = status_of(client, "store")["counters"], []
    for question in questions:
        corpus, salt = {"name": CORPUS, "mode": "reuse", "top": 4}, secrets.token_hex(8)
        reply = client.generate(
            chat(question.question), corpus=corpus, max_tokens=1, cache_salt=salt
        )
        waits.append(first_token_ms(reply.trace))
    after = status_of(client, "store")["counters"]
    tiers = ("hit_blocks.disk", "hit_blocks.memory")
    hits = {tier: after.get(tier, 0) - before.get(tier, 0) for tier in tiers}
    print(f"reuse of 4 passages: first token {median(waits):.0f} ms, {hits}")
    print(f"on disk: {after['disk_bytes_used'] / 1e9:.1f} GB")


def main(count: str = "2048", model: str = EMBEDDING_MODEL) -> None:
    documents, questions = _plant(int(count))
    sizes = ("--kv-cache-memory=256MiB", f"--store-memory={_STORE_MIB}MiB", "--store-disk=20GiB")
    encoders = (
        () if model == "keys" else ("--embedding-model", model, "--rerank-model", RERANK_MODEL)
    )
    with serving(DEFAULT_MODEL, "--kv-cache-dtype=int8", *sizes, *encoders) as client:
        store, done = psutil.Process(status_of(client, "store")["pid"]), threading.Event()
        resident = [store.memory_info().rss >> 20]

        def watch() -> None:
            while not done.wait(0.2):
                resident.append(store.memory_info().rss >> 20)

        threading.Thread(target=watch, daemon=True).start()
        add(client, documents, prepare=False)
        if encoders:
            report_by_meaning(client, questions)
        else:
            prepare(client, "kv")
            report(client, questions, ("bm25", "keys", "fusion"))
            _answer(client, questions[:20])
        done.set()
        print(f"the store, given {_STORE_MIB} MiB: {resident[0]} at start, {max(resident)} at most")


if __name__ == "__main__":
    main(*sys.argv[1:])
