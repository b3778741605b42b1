"""A corpus's documents and their words, in one SQLite file. Every call here may block.

A file of its own gives each corpus its own word statistics, and lets it be removed on a full disk.
"""

import json
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import kvrelay
from kvrelay.v1 import shelf_pb2 as pb
from kvrelay.v1.inference_pb2 import Source
from store_svc.corpora.prepared import Prepared
from store_svc.corpora.schema import make_current
from store_svc.corpora.words import searchable

_BUSY_SECONDS = 30.0
_PAGE_DOCUMENTS, _PAGE_CHARACTERS = 1000, 1 << 20


class NoCorpusError(Exception):
    pass


@contextmanager
def transaction(
    path: Path, *, writes: bool = False, creates: bool = False
) -> Iterator["CorpusFile"]:
    """Opens a corpus for one transaction, whose writes are durable once the block has ended."""
    if creates:
        path.touch(0o600)
    elif not path.exists():
        raise NoCorpusError
    address = f"{path.absolute().as_uri()}?mode=rw"
    with closing(sqlite3.connect(address, _BUSY_SECONDS, isolation_level=None, uri=True)) as db:
        # With a rollback journal, unlike a write-ahead log, reading needs no room on the disk.
        for setting in ("synchronous = EXTRA", "fullfsync = ON", "secure_delete = ON"):
            db.execute(f"PRAGMA {setting}")
        db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
        (version,) = db.execute("PRAGMA user_version").fetchone()
        # Version 0 means that the transaction that created the file was never committed.
        if version == 0 and not creates:
            raise NoCorpusError
        make_current(db, version, writes=writes)
        yield (corpus := CorpusFile(db))
        if writes:
            corpus.prepared.update_sketches()
        db.execute("COMMIT")


class CorpusFile:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db, self.prepared = db, Prepared(db)

    def created(self) -> float:
        return float(self._db.execute("SELECT created FROM corpus").fetchone()[0])

    def size(self) -> tuple[int, int]:
        """How many documents it has, and how many tokens."""
        count, tokens = self._db.execute("SELECT count(*), sum(tokens) FROM documents").fetchone()
        return count, tokens or 0

    def passage_count(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM passages").fetchone()[0])

    def embedding_model(self) -> str:
        """The one with which all the documents were added, or else an empty string."""
        least, most = (
            self._db.execute(f"SELECT {end}(embedding_model) FROM documents").fetchone()[0]
            for end in ("min", "max")
        )
        return str(least or "") if least == most else ""

    def set_embedding_model(self, name: str) -> None:
        query = "UPDATE documents SET embedding_model = :name WHERE embedding_model != :name"
        self._db.execute(query, {"name": name})

    def unchanged(self, digests: Mapping[str, bytes]) -> list[str]:
        """The ids of the documents that are stored with these very digests."""
        query = "SELECT 1 FROM documents WHERE id = ? AND digest = ?"
        return [row[0] for row in digests.items() if self._db.execute(query, row).fetchone()]

    def put(self, document: pb.StoredDocument, embedding_model: str = "") -> str:
        """Stores a document, and says whether it was "added", "replaced" or "unchanged"."""
        db, texts = self._db, [passage.text for passage in document.passages]
        tokens = sum(passage.tokens for passage in document.passages)
        if not document.digest and self.texts_of(document.id) == texts:
            db.execute("UPDATE documents SET tokens = ? WHERE id = ?", (tokens, document.id))
            if embedding_model:
                query = "UPDATE documents SET embedding_model = ? WHERE id = ?"
                db.execute(query, (embedding_model, document.id))
            return "unchanged"
        replaced, start = self._delete(document.id), 0
        row = (document.id, document.digest, len(texts), tokens, embedding_model)
        db.execute("INSERT INTO documents VALUES (?, ?, ?, ?, ?)", row)
        for part, text in enumerate(texts):
            values = (document.id, part, text)
            number = db.execute("INSERT INTO passages VALUES (NULL, ?, ?, ?)", values).lastrowid
            db.execute("INSERT INTO starts VALUES (?, ?)", (number, start))
            db.execute("INSERT INTO words (rowid, text) VALUES (?, ?)", (number, searchable(text)))
            if document.key_space:
                keys = (number, document.key_space, document.passages[part].keys.data)
                db.execute("INSERT INTO keys VALUES (?, ?, ?)", keys)
            start += len(text)
        return "replaced" if replaced else "added"

    def remove(self, ids: Sequence[str]) -> None:
        for document in dict.fromkeys(ids):
            if not self._delete(document):
                raise _no_document(document)

    def _delete(self, document: str) -> bool:
        db, numbers = self._db, self.numbers_of(document)
        for table in ("passages", "starts", "keys", "words"):
            db.executemany(f"DELETE FROM {table} WHERE rowid = ?", zip(numbers))
        self.prepared.forget(numbers)
        return db.execute("DELETE FROM documents WHERE id = ?", (document,)).rowcount > 0

    def read(self, after: str, *, with_text: bool) -> pb.ShelfReadResponse:
        page, characters = pb.ShelfReadResponse(), 0
        query = "SELECT id, passages, tokens FROM documents WHERE id > ? ORDER BY id LIMIT ?"
        for name, parts, tokens in self._db.execute(query, (after, _PAGE_DOCUMENTS + 1)).fetchall():
            if len(page.documents) == _PAGE_DOCUMENTS or characters >= _PAGE_CHARACTERS:
                page.more = True
                break
            page.documents.add(id=name, passages=parts, tokens=tokens)
            if with_text:
                page.texts.append(text := "".join(self.texts_of(name)))
                characters += len(text)
        return page

    def tokens_of(self, document: str) -> int:
        query = "SELECT tokens FROM documents WHERE id = ?"
        if (row := self._db.execute(query, (document,)).fetchone()) is None:
            raise _no_document(document)
        return int(row[0])

    def texts_of(self, document: str) -> list[str]:
        query = "SELECT text FROM passages WHERE document = ? ORDER BY part"
        return [text for (text,) in self._db.execute(query, (document,))]

    def numbers_of(self, document: str) -> list[int]:
        query = "SELECT number FROM passages WHERE document = ? ORDER BY part"
        return [number for (number,) in self._db.execute(query, (document,))]

    def in_order(self, numbers: list[int], count: int) -> list[int]:
        """The first of these passages, in an order that does not depend on when they were added."""
        query = """
            SELECT number FROM passages WHERE number IN (SELECT value FROM json_each(?))
            ORDER BY document, part LIMIT ?"""
        return [number for (number,) in self._db.execute(query, (json.dumps(numbers), count))]

    def source(self, number: int, score: float) -> Source:
        query = """
            SELECT document, part, text, start FROM passages LEFT JOIN starts USING (number)
            WHERE number = ?"""
        document, part, text, start = self._db.execute(query, (number,)).fetchone()
        if start is None:  # the file is of format 1, and nothing has been written to it since
            query = "SELECT text FROM passages WHERE document = ? AND part < ?"
            start = sum(len(earlier) for (earlier,) in self._db.execute(query, (document, part)))
        return Source(id=document, score=score, text=text, start=start, end=start + len(text))

    def bm25(self, phrases: Sequence[str]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The numbers of the passages that have any of the phrases, in order, and their scores."""
        query = "SELECT rowid, -bm25(words) FROM words WHERE words MATCH ? ORDER BY rowid"
        either = " OR ".join(f'"{phrase}"' for phrase in phrases)
        rows = self._db.execute(query, (either,)) if phrases else ()
        found = np.fromiter(rows, [("number", np.int64), ("score", np.float64)])
        return found["number"], found["score"]


def _no_document(document: str) -> kvrelay.NotFoundError:
    return kvrelay.NotFoundError(f"the corpus has no document {document[:256]!r}")
