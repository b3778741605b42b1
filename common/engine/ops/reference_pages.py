"""Paged KV in plain torch, kept in the layout that it has on the wire."""

from collections.abc import Sequence

import torch
from torch import Tensor

from common.engine.core.chunk import ScheduledChunk, attending
from common.kv.blocks import BLOCK_TOKENS, blocks_covering
from common.kv.layout import KvLayout, StateLayout


def quantize(heads: Tensor) -> tuple[Tensor, Tensor]:
    """The int8 codes of each head's values, and its scale, both still as float32."""
    exact = (heads.abs().amax(2, keepdim=True) / 127).clamp(min=2.0**-56)
    # The scale is rounded up to bfloat16, so that no code passes 127.
    scale = ((exact.view(torch.int32) + 0xFFFF) & ~0xFFFF).view(torch.float32)
    return (heads / scale).round(), scale


class TorchBatch:
    def __init__(self, chunks: Sequence[ScheduledChunk], causal: bool) -> None:
        self.runs = list(attending(chunks, causal))
        self.tables = [torch.tensor(run.pages) for run in self.runs]
        ranges = [torch.arange(run.start, run.start + run.tokens) for run in self.runs]
        self.positions = torch.cat(ranges)
        pages = [
            table[positions // BLOCK_TOKENS]
            for table, positions in zip(self.tables, ranges, strict=True)
        ]
        self.pages = torch.cat(pages)


class PieceBytes:
    def __init__(self, layout: KvLayout | StateLayout, count: int) -> None:
        self._bytes = torch.empty(layout.pieces, count, layout.piece_bytes, dtype=torch.uint8)

    def read(self, layers: list[int], pages: list[int]) -> bytes:
        return self._bytes[layers, pages].numpy().tobytes()

    def write(self, layers: list[int], pages: list[int], data: bytes) -> None:
        if layers:
            pieces = torch.frombuffer(bytearray(data), dtype=torch.uint8)
            self._bytes[layers, pages] = pieces.view(len(layers), -1)


class TorchPages(PieceBytes):
    def __init__(self, layout: KvLayout, count: int) -> None:
        super().__init__(layout, count)
        self.layout = layout
        shape, parts = (layout.kv_heads, BLOCK_TOKENS, -1), layout.parts
        self._parts: dict[str, Tensor] = {}  # each [layer][page][kv head][token][dimension]
        for name, data in zip(parts, self._bytes.split(list(parts.values()), 2), strict=True):  # type: ignore[no-untyped-call]
            dtype = getattr(torch, "bfloat16" if name.endswith("_scale") else layout.dtype)
            self._parts[name] = data.view(dtype).unflatten(2, shape)

    def store(self, name: str, layer: int, batch: TorchBatch, heads: Tensor) -> None:
        slots = (batch.pages, slice(None), batch.positions % BLOCK_TOKENS)
        if self.layout.dtype == "int8":
            heads, scale = quantize(heads)
            self._parts[f"{name}_scale"][layer][slots] = scale.bfloat16()
        self._parts[name][layer][slots] = heads.to(self._parts[name].dtype)

    def load(self, name: str, layer: int, table: Tensor, positions: range) -> Tensor:
        """Some of a sequence's keys or values, as float32 [kv head][token][dimension]."""
        first, skipped = divmod(positions.start, BLOCK_TOKENS)
        table = table[first : blocks_covering(positions.stop)]
        blocks = self._parts[name][layer, table].float()
        if self.layout.dtype == "int8":
            blocks = blocks * self._parts[f"{name}_scale"][layer, table]
        return blocks.transpose(0, 1).flatten(1, 2)[:, skipped : skipped + len(positions)]
