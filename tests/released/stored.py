"""What the stored files were made of, and the requests that read them back."""

import hashlib
import json
import shutil

from tests.released.models import noise
from tests.released.replies import digest, whole_digest

OPTIONS = {"max_tokens": 8, "temperature": 0.9, "seed": 7, "logprobs": 3, "ignore_eos": True}

# The disk tier has this prompt's two full blocks, under no salt and under SALT.
PROMPT, SALT = list(noise("stored", 36)), "pepper"

CORPUS = "harbour"
_TIMETABLE = (f"Boat {n} sails from pier {n % 4} at {n + 6}:40 on weekdays." for n in range(14))
# The disk tier has the KV of only these documents.
CACHED_DOCUMENTS = [
    {"id": "library", "text": "The library is closed on Mondays."},
    {"id": "tides", "text": "High tide floods the causeway."},
]
DOCUMENTS = [
    {"id": "boats/timetable.txt", "text": "\n\n".join(_TIMETABLE)},  # two passages
    {"id": "café", "text": "Le café du port ferme à 18 h. 水は無料です。"},
    *CACHED_DOCUMENTS,
]
_QUESTION = [{"role": "user", "content": "When is the library closed, and when does boat 3 sail?"}]
CORPUS_OPTIONS = {
    "bm25": {"selector": "bm25", "top": 3},
    "keys": {"selector": "keys"},
    "reuse": {"documents": ["tides", "library"], "mode": "reuse"},
}

# Few tokens to choose from, since the small head can learn no more of a random model.
HEAD_TOKENS = 8
GUESSABLE = OPTIONS | {
    "temperature": 0,
    "max_tokens": 200,
    "suppress_tokens": range(HEAD_TOKENS, 258),
}


def recorded(release):
    return json.loads((release / "stored.json").read_text())


def ask(client, way):
    """The passages that were chosen, and the reply's digest."""
    reply = client.generate(_QUESTION, corpus={"name": CORPUS, **CORPUS_OPTIONS[way]}, **OPTIONS)
    # The scores are sums that SQLite and numpy make, which have no fixed order.
    sources = [[source.id, digest(source.text), round(source.score, 3)] for source in reply.sources]
    return {"sources": sources, "reply": whole_digest(reply)}


def copy_folders(release, folder):
    """Settings for a cluster that starts on what the release left behind."""
    names = ("data", "cache")
    return {f"{name}_dir": shutil.copytree(release / name, folder / name) for name in names}


def note_of(model, cache):
    """Where a cache keeps the digest of this model's weights."""
    path = (model / "model.safetensors").resolve()
    return cache / "digests" / f"{hashlib.sha256(bytes(path)).hexdigest()[:32]}.json"


def sizes(client):
    documents = client.corpus.documents(CORPUS)
    return [{"id": own.id, "passages": own.passages, "tokens": own.tokens} for own in documents]
