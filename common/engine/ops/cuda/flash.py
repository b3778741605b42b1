"""Attention by flash-attn 2 and 4. A worker uses either only if it passes the self-test.

Both take pages as [page][a multiple of 256 tokens][kv head][dimension] with any strides but the
last, and int32 tables and lengths. They align a causal mask to the last key, and count both ends of
a window as inside it. Neither is allowed to split a sequence's keys, because the split, and so the
bits, would depend on the batch.
"""

from abc import ABC, abstractmethod
from importlib import import_module, metadata
from typing import Any

from torch import Tensor

from common.engine.ops.cuda.batch import Sequences
from common.engine.ops.cuda.pages import DevicePages
from common.kv.layout import KvLayout


def why_not_flash(layout: KvLayout) -> str:
    if layout.dtype == "int8":
        return "flash-attn cannot read int8 KV"
    if layout.head_dim % 8 or layout.head_dim > 256:
        return f"flash-attn's heads are multiples of 8 up to 256, not {layout.head_dim}"
    return ""


class FlashAttention(ABC):
    package: str
    module: str

    def __init__(self) -> None:
        """Raises ImportError if the package is missing, or was built for another torch."""
        self.name = f"{self.package} {metadata.version(self.package)}"
        self._library = import_module(self.module)

    def __call__(
        self,
        qkv: Tensor,
        pages: DevicePages,
        layer: int,
        sequences: Sequences,
        scale: float,
        window: int,
        out: Tensor,
    ) -> None:
        # `out` holds the rounded queries until it holds their results.
        heads = out.copy_(qkv[:, : out.shape[1]]).view(len(out), -1, pages.layout.head_dim)
        stored = pages.layers[layer].heads
        keys, values = (stored, stored) if pages.layout.latent else stored.chunk(2, dim=2)
        options: dict[str, Any] = {"softmax_scale": scale, "causal": sequences.causal}
        if window:
            options["window_size"] = (window - 1, 0)
        heads.copy_(self._attend((heads, keys, values), sequences, options))

    @abstractmethod
    def _attend(
        self, qkv: tuple[Tensor, Tensor, Tensor], sequences: Sequences, options: dict[str, Any]
    ) -> Any: ...


class FlashAttention2(FlashAttention):
    package, module = "flash-attn", "flash_attn"

    def _attend(
        self, qkv: tuple[Tensor, Tensor, Tensor], sequences: Sequences, options: dict[str, Any]
    ) -> Any:
        options["block_table"], (queries, *kv) = sequences.table, qkv
        # With one query for each sequence, `flash_attn_varlen_func` would choose its own splits.
        if sequences.most_queries == 1:
            return self._library.flash_attn_with_kvcache(
                queries[:, None], *kv, cache_seqlens=sequences.lengths, num_splits=1, **options
            )[:, 0]
        return self._library.flash_attn_varlen_func(
            *qkv,
            cu_seqlens_q=sequences.query_starts,
            cu_seqlens_k=sequences.key_starts,
            max_seqlen_q=sequences.most_queries,
            max_seqlen_k=sequences.table.shape[1] * kv[0].shape[1],
            **options,
        )


class FlashAttention4(FlashAttention):
    package, module = "flash-attn-4", "flash_attn.cute"

    def _attend(
        self, qkv: tuple[Tensor, Tensor, Tensor], sequences: Sequences, options: dict[str, Any]
    ) -> Any:
        attended, _ = self._library.flash_attn_varlen_func(
            *qkv,
            cu_seqlens_q=sequences.query_starts,
            max_seqlen_q=sequences.most_queries,
            seqused_k=sequences.lengths,
            page_table=sequences.table,
            num_splits=1,
            **options,
        )
        return attended


FLASH_ATTENTIONS = (FlashAttention4, FlashAttention2)  # in the order of preference
