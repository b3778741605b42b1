"""The buffers that layers compute in. Each is allocated once, and used by every step."""

from typing import Any, NamedTuple

import numpy as np

from common.engine.core.cache_groups import Group
from common.engine.layers.rope import query_scales, rope_table
from common.engine.ops.interface import Columns, Operand, Ops, Rows
from common.model.spec import QueryScaling, Rope


class Buffers:
    """Layers run in turn, so all that ask for a buffer by one name and width share it."""

    def __init__(self, ops: Ops, step_tokens: int) -> None:
        self.ops, self._step_tokens = ops, step_tokens
        self._rows: dict[tuple[str, int, int], Rows] = {}
        self._operands: dict[tuple[str, int], Operand] = {}

    def rows(self, name: str, width: int, per_token: int = 1) -> Rows:
        if (key := (name, width, per_token)) not in self._rows:
            self._rows[key] = self.ops.rows(self._step_tokens * per_token, width)
        return self._rows[key]

    def operand(self, name: str, width: int) -> Operand:
        if (key := (name, width)) not in self._operands:
            self._operands[key] = self.ops.operand(self._step_tokens, width)
        return self._operands[key]


class Workspace(Buffers):
    """One stack's buffers. `residual` has its input before a pass, and its output afterwards."""

    def __init__(self, ops: Ops, hidden_size: int, step_tokens: int, context: int) -> None:
        super().__init__(ops, step_tokens)
        self.residual = self.rows("residual", hidden_size)
        self.normed = self.operand("normed", hidden_size)
        # If it is set, it has each row's rotation, in place of that of the row's position.
        self.row_angles: Rows | None = None
        self._context = context
        self._rope_tables: dict[tuple[Rope | None, int], Rows] = {}
        self._query_scales: dict[QueryScaling, Rows] = {}
        self._numbers: dict[float, Columns] = {}
        self.number(0)  # now, since a step that a GPU captures may upload nothing

    def number(self, value: float) -> Columns:
        """One value, to combine with every value of a buffer."""
        if value not in self._numbers:
            self._numbers[value] = Columns(
                self.ops.constant(np.full((1, 1), value, np.float32)), 0, 1
            )
        return self._numbers[value]

    def query_scales(self, scaling: QueryScaling) -> Rows:
        if scaling not in self._query_scales:
            self._query_scales[scaling] = self.ops.constant(query_scales(scaling, self._context))
        return self._query_scales[scaling]

    def rope_table(self, rope: Rope | None, rope_dim: int) -> Rows:
        if (key := (rope, rope_dim)) not in self._rope_tables:
            self._rope_tables[key] = self.ops.constant(rope_table(rope, rope_dim, self._context))
        return self._rope_tables[key]


class KvSlot(NamedTuple):
    """Where a mixer keeps its KV: a back end's pages, and which of their layers."""

    pages: Any
    layer: int
    group: Group = "full"
