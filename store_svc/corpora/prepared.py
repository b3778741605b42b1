"""What is computed from a corpus's passages after they are stored: vectors, pooled keys and KV.

KV itself is in the store's blocks. Its rows here say only that it has been computed, which tells a
first use from a loss. Every call here may block.
"""

import hashlib
import json
import sqlite3
from collections.abc import Iterator, Sequence

from kvrelay.v1 import shelf_pb2 as pb
from store_svc.corpora.sketches import SEGMENT_PASSAGES, Segment, make_segment

# Two, so that old and new routers do not undo each other's work while a model is being replaced.
_SPACES_OF_A_KIND = 2
_PAGE_PASSAGES, _BATCH_PASSAGES = 256, 256

_SPACE = "(SELECT id FROM spaces WHERE kind = :kind AND name = :name)"
_IS_PENDING = f"""
    NOT EXISTS (SELECT 1 FROM prepared WHERE space = {_SPACE} AND number = passages.number)
    AND NOT EXISTS (SELECT 1 FROM keys WHERE space = :key_space AND number = passages.number)"""


def _fields(space: pb.Space) -> dict[str, object]:
    return {"kind": space.kind, "name": space.name, "key_space": space.key_space}


class Prepared:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._stale_segments: set[int] = set()

    def count_pending(self, space: pb.Space) -> int:
        query = f"SELECT count(*) FROM passages WHERE {_IS_PENDING}"
        return int(self._db.execute(query, _fields(space)).fetchone()[0])

    def list_pending(self, request: pb.ShelfListPendingRequest) -> list[pb.PendingPassage]:
        values, among = _fields(request.space) | {"after": request.after}, ""
        if listed := request.numbers or request.documents:
            column = "number" if request.numbers else "document"
            among = f"{column} IN (SELECT value FROM json_each(:listed)) AND"
            values["listed"] = json.dumps(list(listed))
        query = f"""
            SELECT number, document, text FROM passages
            WHERE {among} number > :after AND {_IS_PENDING}
            ORDER BY number LIMIT {_PAGE_PASSAGES}"""
        rows = self._db.execute(query, values)
        return [pb.PendingPassage(number=n, document=name, text=text) for n, name, text in rows]

    def keep(self, request: pb.ShelfKeepRequest) -> None:
        if not request.passages:
            return
        db, space = self._db, self._claim(request.space, request.centre)
        for passage in request.passages:
            query = "SELECT text FROM passages WHERE number = ?"
            row = db.execute(query, (passage.number,)).fetchone()
            if row and hashlib.sha256(row[0].encode()).digest() == passage.text_digest:
                values = (space, passage.number, passage.data)
                db.execute("INSERT OR IGNORE INTO prepared VALUES (?, ?, ?)", values)
                if request.centre:
                    self._stale_segments.add(passage.number // SEGMENT_PASSAGES)

    def _claim(self, space: pb.Space, centre: bytes) -> int:
        """Returns the space's id. A new space displaces the one that was written longest ago."""
        db, values = self._db, _fields(space) | {"centre": centre}
        db.execute(
            """INSERT INTO spaces VALUES (
                NULL, :kind, :name, :centre, (SELECT ifnull(max(written), 0) + 1 FROM spaces))
            ON CONFLICT (kind, name) DO UPDATE SET written = excluded.written""",
            values,
        )
        query = "SELECT id FROM spaces WHERE kind = :kind ORDER BY written DESC"
        latest = db.execute(query, values).fetchall()
        for table, column in (("prepared", "space"), ("sketches", "space"), ("spaces", "id")):
            db.executemany(f"DELETE FROM {table} WHERE {column} = ?", latest[_SPACES_OF_A_KIND:])
        return int(latest[0][0])

    def forget(self, numbers: Sequence[int]) -> None:
        query = "DELETE FROM prepared WHERE space IN (SELECT id FROM spaces) AND number = ?"
        self._db.executemany(query, ((number,) for number in numbers))
        self._stale_segments.update(number // SEGMENT_PASSAGES for number in numbers)

    def update_sketches(self) -> None:
        """A transaction that writes ends with this."""
        db = self._db
        query = "SELECT id, centre FROM spaces WHERE length(centre) > 0"
        for space, centre in db.execute(query).fetchall():
            for segment in self._stale_segments:
                key, first = (space, segment), segment * SEGMENT_PASSAGES
                db.execute("DELETE FROM sketches WHERE space = ? AND segment = ?", key)
                if passages := db.execute(
                    "SELECT number, data FROM prepared WHERE space = ? AND number BETWEEN ? AND ?",
                    (space, first, first + SEGMENT_PASSAGES - 1),
                ).fetchall():
                    row = (*key, *make_segment(passages, centre))
                    db.execute("INSERT INTO sketches VALUES (?, ?, ?, ?, ?)", row)

    def centre(self, space: pb.Space) -> bytes:
        """Empty if no vector of this space has been kept."""
        query = f"SELECT centre FROM spaces WHERE id = {_SPACE}"
        return b"".join(centre for (centre,) in self._db.execute(query, _fields(space)))

    def sketches(self, space: pb.Space) -> Iterator[Segment]:
        query = f"SELECT numbers, firsts, signs FROM sketches WHERE space = {_SPACE}"
        return self._db.execute(query, _fields(space))

    def vectors(self, space: pb.Space, numbers: list[int]) -> Iterator[list[tuple[int, bytes]]]:
        """Batches of these passages' numbers and vectors, in order of number."""
        query = f"""
            SELECT number, data FROM prepared
            WHERE space = {_SPACE} AND number IN (SELECT value FROM json_each(:numbers))
            ORDER BY number"""
        rows = self._db.execute(query, _fields(space) | {"numbers": json.dumps(numbers)})
        return iter(lambda: rows.fetchmany(_BATCH_PASSAGES), [])

    def keys(self, space: pb.Space) -> Iterator[list[tuple[int, bytes]]]:
        """Batches of passages' numbers and pooled keys, for all the passages that have them."""
        query = f"""
            SELECT number, pooled FROM keys WHERE space = :key_space
            UNION ALL
            SELECT number, data FROM prepared WHERE space = {_SPACE} AND NOT EXISTS (
                SELECT 1 FROM keys WHERE space = :key_space AND number = prepared.number)"""
        rows = self._db.execute(query, _fields(space))
        return iter(lambda: rows.fetchmany(_BATCH_PASSAGES), [])
