"""A store's record of which store owns each corpus: one SQLite file. Every call here may block."""

import secrets
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from kvrelay.v1 import shelf_pb2 as pb

VERSION = 1
FILE_NAME = "owners.sqlite"

_SCHEMA = (
    "CREATE TABLE shelf (id TEXT NOT NULL)",
    """CREATE TABLE owners (
        tenant_digest TEXT, name TEXT, shelf_id TEXT NOT NULL,
        PRIMARY KEY (tenant_digest, name)) WITHOUT ROWID""",
    f"PRAGMA user_version = {VERSION}",
)


@contextmanager
def _transaction(folder: Path) -> Iterator[sqlite3.Connection]:
    """Only one thread uses the file, so no transaction waits for a lock."""
    folder.mkdir(0o700, exist_ok=True)
    with closing(sqlite3.connect(folder / FILE_NAME, isolation_level=None)) as db:
        db.execute("PRAGMA synchronous = EXTRA")
        db.execute("BEGIN")
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version == 0:
            for statement in _SCHEMA:
                db.execute(statement)
            db.execute("INSERT INTO shelf VALUES (?)", (secrets.token_hex(8),))
        elif version != VERSION:
            raise sqlite3.DatabaseError(f"it has format {version}; this kvrelay reads {VERSION}")
        yield db
        db.execute("COMMIT")


def list_owners(folder: Path, wanted: pb.ShelfListOwnersRequest) -> pb.ShelfListOwnersResponse:
    query = "SELECT * FROM owners WHERE ? IN ('', tenant_digest) AND ? IN ('', name)"
    with _transaction(folder) as db:
        (store_id,) = db.execute("SELECT id FROM shelf").fetchone()
        rows = db.execute(query, (wanted.tenant_digest, wanted.name)).fetchall()
    found = pb.ShelfListOwnersResponse(shelf_id=store_id)
    for tenant, name, shelf_id in rows:
        found.recorded.add(tenant_digest=tenant, name=name, shelf_id=shelf_id)
    for path in folder.glob(f"*/{wanted.name.encode().hex() or '*'}.sqlite"):
        if wanted.tenant_digest in ("", tenant := path.parent.name):
            with suppress(ValueError):  # a stray file, whose name is not hex
                name = bytes.fromhex(path.stem).decode()
                found.own.add(tenant_digest=tenant, name=name, shelf_id=store_id)
    return found


def record_owners(folder: Path, owners: Iterable[pb.CorpusOwner]) -> None:
    with _transaction(folder) as db:
        rows = ((owner.tenant_digest, owner.name, owner.shelf_id) for owner in owners)
        db.executemany("INSERT OR REPLACE INTO owners VALUES (?, ?, ?)", rows)
        db.execute("DELETE FROM owners WHERE shelf_id = ''")
