"""A corpus's file, and the selectors over it."""

import sqlite3

import numpy as np
import pytest

from kvrelay import InvalidRequestError
from kvrelay.v1 import shelf_pb2 as pb
from kvrelay.v1.inference_pb2 import CorpusOptions
from store_svc.corpora.database import NoCorpusError, transaction
from store_svc.corpora.selection import select

# Each with the directions of its chunks.
DOCUMENTS = {
    "pump": ("The pumps were running dry.", [(127, 0)]),
    "café": ("Le CAFÉ est fermé.", [(0, 127), (-127, 0)]),
    "chinese": ("水泵已经停止运行。", [(90, 90)]),
    "valve": ("The valve is shut.", [(0, -127)]),
    "twin": ("The valve is shut.", [(0, -127)]),
}


def keys(chunks):
    return pb.PooledKeys(chunks=len(chunks), heads=1, data=np.array(chunks, np.int8).tobytes())


def stored(name, text, chunks, space="s"):
    passage = pb.StoredPassage(text=text, tokens=5, keys=keys(chunks))
    return pb.StoredDocument(id=name, digest=b"d", passages=[passage], key_space=space)


@pytest.fixture
def path(tmp_path):
    with transaction(tmp_path / "c?#.sqlite", writes=True, creates=True) as corpus:
        for name, own in DOCUMENTS.items():
            corpus.put(stored(name, *own))
    return tmp_path / "c?#.sqlite"


def chosen(path, query, selector="bm25", chunks=((1, 0),), top=1):
    options = CorpusOptions(query=query, selector=selector, top=top)
    request = pb.ShelfSelectRequest(options=options, keys=keys(chunks), key_space="s")
    with transaction(path) as corpus:
        return {source.id: source.score for source in select(corpus, request).sources}


@pytest.mark.parametrize(
    ("query", "wanted"),
    [
        ("Did a pump run?", "pump"),
        ("cafe\u0301", "café"),
        ("水泵", "chinese"),
        ('NOT "dry* (', "pump"),
    ],
)
def test_words_match_whatever_their_form_and_are_never_syntax(path, query, wanted):
    ((found, score),) = chosen(path, query).items()
    assert (found, score > 0) == (wanted, True)


def test_a_name_beats_its_scattered_words(path):
    with transaction(path, writes=True) as corpus:
        corpus.put(stored("apart", "The Amber Fox passed the Grey Heron.", [(1, 1)]))
        corpus.put(stored("together", "The Amber Heron passed the Grey Fox.", [(1, 1)]))
    assert list(chosen(path, "Where is Amber Heron?")) == ["together"]


def test_ties_go_by_id_and_what_matches_no_word_is_left_out(path):
    assert list(chosen(path, "valve", top=3)) == ["twin", "valve"]
    assert chosen(path, "?!") == {}


def test_keys_score_the_best_pair_of_chunks_and_fusion_breaks_ties_of_words(path):
    scores = chosen(path, "", "keys", [(-127, 0), (76, 102)], top=3)
    assert scores == pytest.approx({"café": 1, "chinese": 0.993, "pump": 0.598}, abs=0.001)
    assert list(chosen(path, "pump", "fusion", [(90, 90)], top=2)) == ["pump", "chinese"]


def test_keys_of_other_weights_are_refused_and_words_still_work(path):
    with transaction(path, writes=True) as corpus:
        assert corpus.put(stored("pump", "A new compressor.", [(1, 1)], "other")) == "replaced"
    with pytest.raises(InvalidRequestError, match="1 passages lack"):
        chosen(path, "", "keys")
    assert chosen(path, "dry") == {}
    assert list(chosen(path, "compressor")) == ["pump"]


def test_unfinished_writes_leave_nothing_and_other_versions_are_refused(path, tmp_path):
    for own in (path, tmp_path / "new"):
        with pytest.raises(KeyError), transaction(own, writes=True, creates=True) as corpus:
            corpus.put(stored("late", "text", [(1, 1)]))
            raise KeyError
    with transaction(path) as corpus:
        assert corpus.size() == (5, 25)
    with pytest.raises(NoCorpusError), transaction(tmp_path / "new"):
        pass
    sqlite3.connect(path).execute("PRAGMA user_version = 3").connection.close()
    with pytest.raises(sqlite3.DatabaseError, match="format 3"), transaction(path):
        pass
