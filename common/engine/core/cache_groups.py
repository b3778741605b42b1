"""Sorts a model's layers into cache groups, by the kind of state that they keep.

The full group keeps every block. The others are tail groups: to go on from a block, a sequence
needs only their last few pieces before it. tails.py has their pages.
"""

from typing import Literal

from common.kv.layout import (
    BlockLayout,
    HiddenLayout,
    KvLayout,
    StateLayout,
    TailLayout,
    WindowLayout,
)
from common.model.shards import Shard
from common.model.spec import (
    AnyAttentionSpec,
    AttentionSpec,
    LatentAttentionSpec,
    MixerSpec,
    ModelSpec,
    RecurrenceSpec,
    RecurrentSpec,
)

Group = Literal["full", "window", "state"]

LANES = 16  # a state is laid out in vectors of this many floats


def _group_of(spec: ModelSpec, mixer: MixerSpec | None) -> Group | None:
    if isinstance(mixer, AttentionSpec):
        if mixer.kv_of is not None:
            return None
        return "window" if mixer.window and spec.keeps_only_windows else "full"
    if isinstance(mixer, RecurrentSpec):
        return "state"
    return "full" if mixer else None


def group_layers(spec: ModelSpec) -> dict[Group, list[int]]:
    """The layers that have a piece in each group, with the full group first."""
    groups: dict[Group, list[int]] = {"full": [], "window": [], "state": []}
    for index, layer in enumerate(spec.layers):
        if group := _group_of(spec, layer.mixer):
            groups[group].append(index)
    if not groups["full"]:  # prefixes are found by the full group's blocks, so it needs a layer
        groups["full"].append(groups["window"].pop(0))
    return {group: layers for group, layers in groups.items() if layers}


def kept_window(spec: ModelSpec) -> int:
    """The window group's window, or 0 if the model has no such group."""
    mixers = (spec.layers[index].mixer for index in group_layers(spec).get("window", ()))
    return max((own.window for own in mixers if isinstance(own, AttentionSpec)), default=0)


def held_pieces(layers: list[int], shard: Shard) -> range:
    """Which of a group's pieces the shard has."""
    ends = (shard.layers.start, shard.layers.stop)
    return range(*(sum(layer < end for layer in layers) for end in ends))


def kv_layout(mixer: AnyAttentionSpec, dtype: str, layers: int = 1, columns: int = 1) -> KvLayout:
    """The KV that `layers` such mixers keep, on one of `columns` tensor-parallel ranks."""
    is_latent = isinstance(mixer, LatentAttentionSpec)
    return KvLayout(layers, mixer.kv_heads // columns, mixer.head_dim, dtype, is_latent)


def whole_vectors(floats: int) -> int:
    return -(-floats // LANES) * LANES


def history_floats(mixer: RecurrentSpec) -> int:
    """A state begins with its convolution's earlier inputs, [token][channel]."""
    return (mixer.taps - 1) * whole_vectors(mixer.channels)


def state_floats(mixer: RecurrentSpec) -> int:
    """A recurrence's matrices follow, [head][vector of value columns][key dimension][lane]."""
    if not isinstance(mixer, RecurrenceSpec):
        return max(history_floats(mixer), LANES)
    return history_floats(mixer) + mixer.heads * mixer.key_dim * whole_vectors(mixer.value_dim)


def _layout(spec: ModelSpec, group: Group, dtype: str, shard: Shard) -> KvLayout | TailLayout:
    layers = group_layers(spec)[group]
    count = len(held_pieces(layers, shard))

    def layout_of(mixer: MixerSpec | None) -> KvLayout | TailLayout:
        if isinstance(mixer, RecurrentSpec):
            return StateLayout(count, state_floats(mixer))
        assert mixer
        kv = kv_layout(mixer, dtype, count, shard.columns)
        if group == "window" and isinstance(mixer, AttentionSpec):
            return WindowLayout(kv, mixer.window)
        return kv

    layout, *others = {layout_of(spec.layers[index].mixer) for index in layers}
    if others:
        raise ValueError("its layers keep KV of different shapes")
    return layout


def block_layout(
    spec: ModelSpec, dtype: str, shard: Shard | None = None, *, hidden_states: bool = False
) -> BlockLayout:
    """A whole block of the full group, or with `shard` the part of one that a rank keeps."""
    kv = _layout(spec, "full", dtype, shard or Shard.whole(spec))
    assert isinstance(kv, KvLayout)
    return BlockLayout(
        kv, HiddenLayout(spec.hidden_size, kv.piece_bytes) if hidden_states else None
    )


def tail_layouts(spec: ModelSpec, dtype: str, shard: Shard | None = None) -> list[TailLayout]:
    """As `block_layout`, for each tail group in order."""
    shard = shard or Shard.whole(spec)
    layouts = (_layout(spec, group, dtype, shard) for group in group_layers(spec))
    return [layout for layout in layouts if not isinstance(layout, KvLayout)]
