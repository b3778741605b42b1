"""A corpus's vectors: how passages are cut for them, how they are kept, and how they rank."""

import hashlib
import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.v1 import shelf_pb2 as pb
from router_svc.corpora import windows
from store_svc.corpora import selection
from store_svc.corpora.database import transaction

SPACE = pb.Space(kind="vectors", name="one")


def document(name, text):
    return pb.StoredDocument(id=name, passages=[{"text": text}])


def keeping(corpus, vectors, space=SPACE, centre=0):
    """A request that gives pending passages the vectors that are listed under their ids."""
    centre = np.full(len(next(iter(vectors.values()))[0]), centre, "<f4")
    request = pb.ShelfKeepRequest(space=space, centre=centre.tobytes())
    wanted = pb.ShelfListPendingRequest(space=space, documents=vectors)
    while page := corpus.prepared.list_pending(wanted):
        for own in page:
            digest = hashlib.sha256(own.text.encode()).digest()
            data = np.array(vectors[own.document], np.int8).tobytes()
            request.passages.add(number=own.number, text_digest=digest, data=data)
        wanted.after = page[-1].number
    return request


def fill(path, vectors, texts=None, centre=0):
    with transaction(path, writes=True, creates=True) as corpus:
        for name in vectors:
            corpus.put(document(name, (texts or {}).get(name, "Some words.")))
        corpus.prepared.keep(keeping(corpus, vectors, centre=centre))
    return path


def search(path, vector, selector="embedding", query="", top=3, space=SPACE):
    options = {"selector": selector, "query": query, "top": top}
    data = np.array(vector, np.int8).tobytes()
    with transaction(path) as corpus:
        request = pb.ShelfSelectRequest(options=options, space=space, vector=data)
        return selection.select(corpus, request)


def ids(found):
    return [source.id for source in found.sources]


def noise(count, dimensions=70):
    rng = np.random.default_rng(0)
    return {f"{n:03}": rng.integers(-127, 128, (1 + n % 4, dimensions)) for n in range(count)}


def test_a_passage_scores_exactly_as_its_nearest_window(tmp_path):
    vectors, query = noise(600), [127, -127] * 35

    def cosine(window):
        return int(window @ query) / math.sqrt(int(window @ window) * 70 * 127**2)

    cosines = {name: [*map(cosine, own)] for name, own in vectors.items()}
    best = sorted(cosines, key=lambda name: -max(cosines[name]))[:20]
    found = search(fill(tmp_path / "c", vectors), query, top=20)
    assert [(own.id, own.score) for own in found.sources] == [(n, max(cosines[n])) for n in best]
    assert found.windows == [np.argmax(cosines[name]) for name in best]


@pytest.mark.parametrize("selector", ["embedding", "hybrid"])
def test_a_shortlist_does_not_depend_on_the_order_of_adding(tmp_path, monkeypatch, selector):
    monkeypatch.setattr(selection, "SHORTLIST", 8)
    vectors = noise(600)
    query = vectors["123"][2]
    vectors |= {f"twin-{n:02}": [query // 2] for n in range(20)}
    one = fill(tmp_path / "one", vectors)
    shuffled = random.Random(0).sample(list(vectors.items()), len(vectors))
    other = fill(tmp_path / "other", {"gone": [query], "123": [-query]})
    for part in (shuffled[:300], shuffled[300:]):
        fill(other, dict(part), dict.fromkeys(vectors, "Some words!"))
    fill(other, dict(shuffled))
    with transaction(other, writes=True) as corpus:
        corpus.remove(["gone"])
    found = [search(path, query, selector, top=4) for path in (one, other)]
    assert found[0].sources == found[1].sources
    assert ids(found[0]) == ["123", "twin-00", "twin-01", "twin-02"]


def test_vectors_that_all_point_one_way_are_told_apart_from_their_centre(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "SHORTLIST", 8)
    vectors = {name: 100 + own // 8 for name, own in noise(300).items()}
    for centre, is_found in ((70**-0.5, True), (0, False)):
        path = fill(tmp_path / str(centre), vectors, centre=centre)
        assert ("123" in ids(search(path, vectors["123"][2]))) == is_found


def test_hybrid_finds_by_meaning_and_by_a_rare_word_outside_the_shortlist(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "SHORTLIST", 100)
    vectors = noise(300)
    query = vectors["123"][2]
    path = fill(tmp_path / "c", vectors | {"code": [-query]}, {"code": "Error E4711."})
    assert ids(search(path, query, "hybrid", "E4711", top=2)) == ["123", "code"]
    assert "code" not in ids(search(path, query, "embedding", "E4711", top=100))


def test_one_shared_word_of_a_long_question_does_not_outweigh_its_meaning(tmp_path):
    vectors = {"meant": [(9, 1)], "stray": [(5, 5)], **{str(n): [(n, 9)] for n in range(4)}}
    path = fill(tmp_path / "c", vectors, {"stray": "What a day."})
    assert ids(search(path, (1, 0), "hybrid", "What time does our boat leave?"))[0] == "meant"
    assert ids(search(path, (1, 0), "hybrid", "What?"))[0] == "stray"


def test_nothing_is_chosen_while_any_passage_is_pending(tmp_path):
    path = fill(tmp_path / "c", {"a": [(1, 0)], "b": [(0, 1)]})
    with transaction(path, writes=True) as corpus:
        assert corpus.put(document("a", "Some words.")) == "unchanged"
        assert corpus.put(document("b", "Other words.")) == "replaced"
    assert search(path, (1, 0)) == pb.ShelfSelectResponse(is_pending=True)
    assert ids(search(fill(path, {"b": [(1, 1)]}), (0, 1))) == ["b", "a"]


def test_a_late_result_is_not_kept_for_the_passage_that_took_its_number(tmp_path):
    with transaction(tmp_path / "c", writes=True, creates=True) as corpus:
        corpus.put(document("a", "First."))
        late = keeping(corpus, {"a": [(1, 0)]})
        corpus.put(document("a", "Second."))
        assert corpus.numbers_of("a") == [late.passages[0].number]
        corpus.prepared.keep(late)
        assert corpus.prepared.count_pending(SPACE) == 1


def test_the_vectors_of_two_models_are_kept_and_a_third_displaces_the_oldest(tmp_path):
    path, spaces = fill(tmp_path / "c", {"a": [(1, 0)]}), [SPACE]
    for name, pending in (("two", [0, 0]), ("three", [1, 0, 0])):
        spaces.append(pb.Space(kind="vectors", name=name))
        with transaction(path, writes=True) as corpus:
            corpus.prepared.keep(keeping(corpus, {"a": [(1, 2, 3)]}, spaces[-1]))
            assert list(map(corpus.prepared.count_pending, spaces)) == pending
    assert search(path, (1, 0)).is_pending
    assert ids(search(path, (1, 2, 3), space=spaces[1])) == ["a"]


@pytest.mark.parametrize("selector", ["bm25", "embedding", "hybrid"])
def test_an_emptied_corpus_has_no_sources(tmp_path, selector):
    with transaction(path := fill(tmp_path / "c", {"a": [(1, 0)]}), writes=True) as corpus:
        corpus.remove(["a"])
    assert search(path, (1, 0), selector, "words") == pb.ShelfSelectResponse()


def test_windows_are_sentences_items_and_rows():
    wanted = [
        "# Boats\n\nDr. Lund sails at 7.40, e.g. on\nMondays. ",
        'He said "the ferry is always late." ',
        "The prices are as follows:\n",
        "- an adult pays five crowns\n",
        "| a child | pays two crowns |\n\n",
        "水泵已经停止运行了。",
        "阀门已经完全关闭了。End.",
    ]
    assert windows.windows("".join(wanted), 256) == wanted


@given(
    st.lists(st.sampled_from(["a" * 30, "Bb", " ", "\n", ". ", "水" * 9, "😀"])), st.integers(1, 99)
)
def test_windows_join_to_their_passage_and_fit_the_model(parts, tokens):
    cut = windows.windows(passage := "".join(parts), tokens)
    assert "".join(cut) == passage
    assert max(map(windows.size, cut)) <= windows.room_for(tokens)
