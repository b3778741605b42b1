"""The corpus that the first release stored, as today's store reads it and migrates it."""

import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from kvrelay.v1 import shelf_pb2 as pb
from store_svc.corpora.database import transaction
from store_svc.corpora.selection import select
from tests.released.stored import DOCUMENTS

(RELEASED,) = Path(__file__).parents[1].glob("released/0.1.0/data/store-0/corpora/*/*.sqlite")
TEXTS = {document["id"]: document["text"] for document in DOCUMENTS}

# Dies before the Nth statement of a first write. With no cache, pages reach the file at once.
CRASH = """
import os, pathlib, sqlite3, sys
from store_svc.corpora.database import transaction

def crash_at(steps):
    def connect(*arguments, **options):
        (db := real(*arguments, **options)).execute("PRAGMA cache_size = 1")
        db.set_trace_callback(lambda _: next(steps, None) or os.kill(os.getpid(), 9))
        return db
    sqlite3.connect = connect

real, path = sqlite3.connect, pathlib.Path(sys.argv[1])
for line in sys.stdin:
    if not (child := os.fork()):
        crash_at(iter(range(1, int(line))))
        with transaction(path, writes=True):
            pass
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.fixture
def path(tmp_path):
    return Path(shutil.copy(RELEASED, tmp_path))


def rows(path, query):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(query).fetchall()


def answers(path):
    ((space, pooled),) = rows(path, "SELECT space, pooled FROM keys WHERE number = 1")
    keys = pb.PooledKeys(chunks=1, heads=2, data=pooled[:32])
    found = []
    with transaction(path) as corpus:
        for options in (
            *(
                {"selector": own, "query": "boat 13", "top": 9}
                for own in ("bm25", "keys", "fusion")
            ),
            {"documents": list(TEXTS)},
        ):
            request = pb.ShelfSelectRequest(
                options=options, keys=keys, key_space=space, most_tokens=9999
            )
            found.append(list(select(corpus, request).sources))
        return found, corpus.read("", with_text=True), corpus.created()


def migrate(path):
    with transaction(path, writes=True):
        pass


def test_reading_leaves_the_file_as_it_is_and_migrating_changes_no_answer(path):
    before = answers(path)
    assert path.read_bytes() == RELEASED.read_bytes()
    migrate(path)
    assert rows(path, "PRAGMA user_version") == [(2,)]
    assert answers(path) == before
    sources = before[0][-1]
    assert [own.text for own in sources] == [TEXTS[own.id][own.start : own.end] for own in sources]
    assert sources[1].start > 0


def test_offsets_count_code_points_past_a_nul(path):
    rows(path, "UPDATE passages SET text = 'a' || char(0, 27700, 128512) WHERE part = 0")
    before = answers(path)
    migrate(path)
    assert before[0][-1][1].start == answers(path)[0][-1][1].start == 4


def test_released_keys_are_not_pending_but_those_of_other_weights_are(path):
    ((space,),) = rows(path, "SELECT DISTINCT space FROM keys")
    for writes in (False, True):
        with transaction(path, writes=writes) as corpus:
            spaces = (pb.Space(kind="kv", name="new", key_space=own) for own in (space, "other"))
            assert list(map(corpus.prepared.count_pending, spaces)) == [0, 5]
            assert corpus.embedding_model() == ""


def test_a_crash_at_any_step_of_the_migration_leaves_the_released_file(path):
    before, command, torn = answers(path), [sys.executable, "-c", CRASH, path], 0
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True) as crasher:
        for step in range(1, 100):
            print(step, file=crasher.stdin, flush=True)
            if (code := int(crasher.stdout.readline())) != -signal.SIGKILL:
                break
            torn += path.read_bytes() != RELEASED.read_bytes()
            assert answers(path) == before
            assert path.read_bytes() == RELEASED.read_bytes()
    assert (code, torn > 0) == (0, True)
    assert (rows(path, "PRAGMA user_version"), answers(path)) == ([(2,)], before)


def test_a_first_write_that_fails_does_not_migrate(path):
    with pytest.raises(Exception, match="no document"), transaction(path, writes=True) as corpus:
        corpus.remove(["tides", "absent"])
    assert path.read_bytes() == RELEASED.read_bytes()
