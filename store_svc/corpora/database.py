"""A corpus's format: one SQLite file. Every call here may block.

A file of its own gives each corpus its own word statistics, and lets it be removed on a full disk.
"""

import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import kvrelay
from kvrelay.v1 import shelf_pb2 as pb
from store_svc.corpora.words import searchable

VERSION = 1

_APPLICATION_ID = int.from_bytes(b"kvrC")
_SCHEMA = (
    "CREATE TABLE corpus (created REAL NOT NULL)",
    """CREATE TABLE documents (
        id TEXT PRIMARY KEY, digest BLOB NOT NULL, passages INTEGER NOT NULL,
        tokens INTEGER NOT NULL) WITHOUT ROWID""",
    # A document's text is that of its passages, in order of part.
    """CREATE TABLE passages (
        number INTEGER PRIMARY KEY, document TEXT NOT NULL, part INTEGER NOT NULL,
        text TEXT NOT NULL, UNIQUE (document, part))""",
    # `keys` and `words` are indexes made from the text. Their rowid is the passage's number.
    "CREATE TABLE keys (number INTEGER PRIMARY KEY, space TEXT NOT NULL, pooled BLOB NOT NULL)",
    "CREATE VIRTUAL TABLE words USING fts5(text, tokenize='porter unicode61 remove_diacritics 2')",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)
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
        if (
            version == 0 and not creates
        ):  # the transaction that created the file was never committed
            raise NoCorpusError
        if version == 0:
            for statement in _SCHEMA:
                db.execute(statement)
            db.execute("INSERT INTO corpus VALUES (?)", (time.time(),))
        elif version != VERSION:
            raise sqlite3.DatabaseError(f"it has format {version}; this kvrelay reads {VERSION}")
        yield CorpusFile(db)
        db.execute("COMMIT")


class CorpusFile:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def created(self) -> float:
        return float(self._db.execute("SELECT created FROM corpus").fetchone()[0])

    def size(self) -> tuple[int, int]:
        """How many documents it has, and how many tokens."""
        count, tokens = self._db.execute("SELECT count(*), sum(tokens) FROM documents").fetchone()
        return count, tokens or 0

    def unchanged(self, digests: Mapping[str, bytes]) -> list[str]:
        """The ids of the documents that are stored with these very digests."""
        query = "SELECT 1 FROM documents WHERE id = ? AND digest = ?"
        return [row[0] for row in digests.items() if self._db.execute(query, row).fetchone()]

    def put(self, document: pb.StoredDocument) -> bool:
        """Stores a document. True if it replaced one with the same id."""
        db, replaced = self._db, self._delete(document.id)
        tokens = sum(passage.tokens for passage in document.passages)
        row = (document.id, document.digest, len(document.passages), tokens)
        db.execute("INSERT INTO documents VALUES (?, ?, ?, ?)", row)
        for part, passage in enumerate(document.passages):
            values = (document.id, part, passage.text)
            number = db.execute("INSERT INTO passages VALUES (NULL, ?, ?, ?)", values).lastrowid
            words = searchable(passage.text)
            db.execute("INSERT INTO words (rowid, text) VALUES (?, ?)", (number, words))
            if document.key_space:
                keys = (number, document.key_space, passage.keys.data)
                db.execute("INSERT INTO keys VALUES (?, ?, ?)", keys)
        return replaced

    def remove(self, ids: Sequence[str]) -> None:
        for document in dict.fromkeys(ids):
            if not self._delete(document):
                raise _no_document(document)

    def _delete(self, document: str) -> bool:
        db, key = self._db, (document,)
        numbers = db.execute("SELECT number FROM passages WHERE document = ?", key).fetchall()
        for table in ("passages", "keys", "words"):
            db.executemany(f"DELETE FROM {table} WHERE rowid = ?", numbers)
        return db.execute("DELETE FROM documents WHERE id = ?", key).rowcount > 0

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

    def numbers(self) -> list[int]:
        """Every passage's number, in an order that does not depend on when it was added."""
        query = "SELECT number FROM passages ORDER BY document, part"
        return [number for (number,) in self._db.execute(query)]

    def passage(self, number: int) -> tuple[str, str]:
        """The id of the passage's document, and the passage's text."""
        query = "SELECT document, text FROM passages WHERE number = ?"
        document, text = self._db.execute(query, (number,)).fetchone()
        return document, text

    def bm25(self, phrases: Sequence[str]) -> dict[int, float]:
        """The score of each passage that has any of the phrases, by the passage's number."""
        query = "SELECT rowid, -bm25(words) FROM words WHERE words MATCH ?"
        either = " OR ".join(f'"{phrase}"' for phrase in phrases)
        return dict(self._db.execute(query, (either,))) if phrases else {}

    def keys(self, space: str, batch_size: int) -> Iterator[list[tuple[int, bytes]]]:
        """Batches of (passage number, pooled keys), for the passages encoded in this space."""
        rows = self._db.execute("SELECT number, pooled FROM keys WHERE space = ?", (space,))
        return iter(lambda: rows.fetchmany(batch_size), [])


def _no_document(document: str) -> kvrelay.NotFoundError:
    return kvrelay.NotFoundError(f"the corpus has no document {document[:256]!r}")
