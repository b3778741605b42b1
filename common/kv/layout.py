"""What a block's bytes are, on the wire and in a store.

A block is a list of pieces of equal size. Each cache group, which is one kind of state that the
model keeps, has a run of them. A tail group has blocks of its own instead; see tails.py.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

from common.kv.blocks import BLOCK_TOKENS, blocks_covering

_ITEM_BYTES = {"bfloat16": 2, "float32": 4, "int8": 1}


@dataclass(frozen=True)
class KvLayout:
    """Attention's group. A piece is one layer: `k`, then `v`, each [kv head][token][dimension].

    With int8, `k_scale` and `v_scale` follow, each [kv head][token] of bfloat16. Latent attention
    has the one part `latent`.
    """

    layers: int
    kv_heads: int
    head_dim: int
    dtype: str
    latent: bool = False

    @property
    def parts(self) -> dict[str, int]:
        """The size in bytes of each part of a piece."""
        rows = self.kv_heads * BLOCK_TOKENS
        size = rows * self.head_dim * _ITEM_BYTES[self.dtype]
        if self.latent:
            return {"latent": size}
        scales = {"k_scale": 2 * rows, "v_scale": 2 * rows} if self.dtype == "int8" else {}
        return {"k": size, "v": size} | scales

    @property
    def pieces(self) -> int:
        return self.layers

    @property
    def piece_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def block_bytes(self) -> int:
        return self.pieces * self.piece_bytes


@dataclass(frozen=True)
class HiddenLayout:
    """A draft head's group: the last layer's output, [token][dimension] of bfloat16.

    Those bytes are cut into pieces of attention's size, and the last piece is padded.
    """

    width: int
    piece_bytes: int

    @property
    def state_bytes(self) -> int:
        return 2 * BLOCK_TOKENS * self.width

    @property
    def pieces(self) -> int:
        return math.ceil(self.state_bytes / self.piece_bytes)


GroupLayout = KvLayout | HiddenLayout


@dataclass(frozen=True)
class BlockLayout:
    """A whole block: the pieces of all its cache groups, in order.

    The store and the transfers see only this layout. They call a piece's index its layer, whichever
    group the piece belongs to.
    """

    kv: KvLayout
    hidden: HiddenLayout | None = None

    @cached_property
    def groups(self) -> list[tuple[GroupLayout, range]]:
        """Each cache group, and which of a block's pieces are its own."""
        layouts = [layout for layout in (self.kv, self.hidden) if layout]
        ends = accumulate((layout.pieces for layout in layouts), initial=0)
        return list(zip(layouts, (range(*pair) for pair in pairwise(ends)), strict=True))

    @property
    def parts(self) -> dict[str, int]:
        return self.kv.parts

    @cached_property
    def pieces(self) -> int:
        return sum(layout.pieces for layout, _ in self.groups)

    @cached_property
    def piece_bytes(self) -> int:
        return self.kv.piece_bytes

    @property
    def block_bytes(self) -> int:
        return self.pieces * self.piece_bytes


@dataclass(frozen=True)
class WindowLayout:
    """The tail group of the layers with a sliding window. Its pieces are as attention's."""

    kv: KvLayout
    window: int

    @property
    def reach(self) -> int:
        """How many of the blocks before a token its window may cover."""
        return blocks_covering(self.window - 1)

    @property
    def parts(self) -> dict[str, int]:
        return self.kv.parts

    @property
    def pieces(self) -> int:
        return self.kv.pieces

    @cached_property
    def piece_bytes(self) -> int:
        return self.kv.piece_bytes

    @property
    def block_bytes(self) -> int:
        return self.kv.block_bytes


@dataclass(frozen=True)
class StateLayout:
    """The tail group of the recurrent layers. A piece is one layer's state, as float32.

    Its block is a snapshot: the state after the last token of the block that it is named for.
    """

    pieces: int
    floats: int
    reach = 1

    @property
    def parts(self) -> dict[str, int]:
        return {"state": self.piece_bytes}

    @property
    def piece_bytes(self) -> int:
        return 4 * self.floats

    @property
    def block_bytes(self) -> int:
        return self.pieces * self.piece_bytes


TailLayout = WindowLayout | StateLayout


@dataclass(frozen=True)
class FeatureLayout:
    """A tile's features are stored as a block of one piece: [token][dimension] of float32."""

    piece_bytes: int
    pieces: int = 1

    @property
    def parts(self) -> dict[str, int]:
        return {"features": self.piece_bytes}
