"""A corpus's format: the tables of its SQLite file, and the migration from format 1.

A new file is made in format 1 and migrated at once, so that all files have the same tables.
"""

import sqlite3
import time
from collections.abc import Iterable, Iterator

VERSION = 2

_APPLICATION_ID = int.from_bytes(b"kvrC")
_FORMAT_1 = (
    "CREATE TABLE corpus (created REAL NOT NULL)",
    """CREATE TABLE documents (
        id TEXT PRIMARY KEY, digest BLOB NOT NULL, passages INTEGER NOT NULL,
        tokens INTEGER NOT NULL) WITHOUT ROWID""",
    # A document's text is that of its passages, in order of part.
    """CREATE TABLE passages (
        number INTEGER PRIMARY KEY, document TEXT NOT NULL, part INTEGER NOT NULL,
        text TEXT NOT NULL, UNIQUE (document, part))""",
    # The pooled keys that a router of format 1 sends with a passage.
    "CREATE TABLE keys (number INTEGER PRIMARY KEY, space TEXT NOT NULL, pooled BLOB NOT NULL)",
    # Its rowid is the passage's number.
    "CREATE VIRTUAL TABLE words USING fts5(text, tokenize='porter unicode61 remove_diacritics 2')",
    f"PRAGMA application_id = {_APPLICATION_ID}",
)
_TABLES_OF_FORMAT_2 = (
    # Where a passage starts in its document, in code points.
    "starts (number INTEGER PRIMARY KEY, start INTEGER NOT NULL)",
    # Of a kind's spaces, the one with the highest `written` was written last.
    # Only a space of vectors has a `centre`, from which their sketches are taken.
    """spaces (
        id INTEGER PRIMARY KEY, kind TEXT NOT NULL, name TEXT NOT NULL,
        centre BLOB NOT NULL, written INTEGER NOT NULL, UNIQUE (kind, name))""",
    """prepared (
        space INTEGER NOT NULL, number INTEGER NOT NULL, data BLOB NOT NULL,
        PRIMARY KEY (space, number))""",
    # An index of the vectors in `prepared`. sketches.py has its layout.
    """sketches (
        space INTEGER NOT NULL, segment INTEGER NOT NULL, numbers BLOB NOT NULL,
        firsts BLOB NOT NULL, signs BLOB NOT NULL, PRIMARY KEY (space, segment))""",
)


def make_current(db: sqlite3.Connection, version: int, *, writes: bool) -> None:
    """Gives an open transaction the current tables. `version` is the file's, or 0 if it is new.

    Only a write migrates a file, so a full or read-only disk does not stop it from being read.
    The migration is part of that write's transaction, so a crash leaves the file as it was.
    """
    if version == 0:
        for statement in _FORMAT_1:
            db.execute(statement)
        db.execute("INSERT INTO corpus VALUES (?)", (time.time(),))
    if version in (0, 1):
        (_migrate if writes else _pose_as_migrated)(db)
    elif version != VERSION:
        raise sqlite3.DatabaseError(f"it has format {version}; this kvrelay reads 1 and {VERSION}")


def _migrate(db: sqlite3.Connection) -> None:
    """It only adds. No text, word index or key is rewritten."""
    for table in _TABLES_OF_FORMAT_2:
        db.execute(f"CREATE TABLE {table}")
    db.execute("ALTER TABLE documents ADD COLUMN embedding_model TEXT NOT NULL DEFAULT ''")
    db.execute("CREATE INDEX by_embedding_model ON documents (embedding_model)")
    passages = db.execute("SELECT number, part, text FROM passages ORDER BY document, part")
    db.executemany("INSERT INTO starts VALUES (?, ?)", _starts(passages))
    db.execute(f"PRAGMA user_version = {VERSION}")


def _starts(passages: Iterable[tuple[int, int, str]]) -> Iterator[tuple[int, int]]:
    start = 0
    for number, part, text in passages:
        start = start if part else 0
        yield number, start
        start += len(text)  # SQLite's own length() stops at a NUL


def _pose_as_migrated(db: sqlite3.Connection) -> None:
    """Stands in for what format 1 lacks, in this connection's memory."""
    db.execute("PRAGMA temp_store = MEMORY")
    for table in _TABLES_OF_FORMAT_2:
        db.execute(f"CREATE TEMP TABLE {table}")
    db.execute("CREATE TEMP VIEW documents AS SELECT *, '' AS embedding_model FROM main.documents")
