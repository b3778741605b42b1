"""Sorts the state that a model keeps into cache groups, which together make up a block.

One page number names a block's place in every group, so the pool and the scheduler count pages and
know nothing of groups. A sliding window only masks, so its layers are in attention's group too.
"""

from common.kv.layout import BlockLayout, HiddenLayout, KvLayout
from common.model.shards import Shard
from common.model.spec import LatentAttentionSpec, MixerSpec, ModelSpec


def kv_layout(mixer: MixerSpec, dtype: str, layers: int = 1, columns: int = 1) -> KvLayout:
    """The KV that `layers` such mixers keep, on one of `columns` tensor-parallel ranks."""
    is_latent = isinstance(mixer, LatentAttentionSpec)
    return KvLayout(layers, mixer.kv_heads // columns, mixer.head_dim, dtype, is_latent)


def block_layout(
    spec: ModelSpec, dtype: str, shard: Shard | None = None, *, hidden_states: bool = False
) -> BlockLayout:
    """A whole block, or with `shard` the part of one that a rank keeps."""
    shard = shard or Shard.whole(spec)
    kv, *others = {kv_layout(own, dtype, len(shard.layers), shard.columns) for own in spec.mixers}
    if others:
        raise ValueError("its layers keep KV of different shapes")
    return BlockLayout(
        kv, HiddenLayout(spec.hidden_size, kv.piece_bytes) if hidden_states else None
    )
