"""Which part of a model each process of a sharded worker has."""

from dataclasses import dataclass
from itertools import pairwise

from common.machine.errors import StartupError
from common.model.spec import (
    AnyAttentionSpec,
    AttentionSpec,
    LatentAttentionSpec,
    ModelSpec,
    RecurrenceSpec,
)


def even_parts(count: int, parts: int) -> list[range]:
    return [range(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


@dataclass(frozen=True)
class Shard:
    """One rank's part of a model: a pipeline stage's layers, and one column of each.

    Tensor parallelism cuts a layer's heads, outputs and experts into `columns` parts.
    """

    layers: range
    column: int = 0
    columns: int = 1

    @classmethod
    def whole(cls, spec: ModelSpec) -> "Shard":
        return cls(range(len(spec.layers)))

    @property
    def embeds(self) -> bool:
        return self.layers.start == 0 and self.column == 0

    def has_head(self, spec: ModelSpec) -> bool:
        return self.layers.stop == len(spec.layers) and self.column == 0

    def share(self, count: int) -> range:
        """Which of `count` heads, outputs or experts this column has."""
        return even_parts(count, self.columns)[self.column]


@dataclass(frozen=True)
class Grid:
    """How a worker's ranks are laid out: pipeline stages, each cut into tensor-parallel columns.

    Rank 0 is in the last stage, where the logits are, so no logits or sampling settings travel.
    """

    cuts: tuple[int, ...]  # each stage's first layer, then the number of layers
    columns: int = 1

    @property
    def stages(self) -> list[range]:
        return [range(*pair) for pair in pairwise(self.cuts)]

    @property
    def size(self) -> int:
        return len(self.stages) * self.columns

    def ranks(self, stage: int) -> range:
        first = (stage + 1) % len(self.stages) * self.columns
        return range(first, first + self.columns)

    def stage_of(self, rank: int) -> int:
        return (rank // self.columns - 1) % len(self.stages)

    def shard(self, rank: int) -> Shard:
        return Shard(self.stages[self.stage_of(rank)], rank % self.columns, self.columns)


def even_cuts(spec: ModelSpec, stages: int) -> tuple[int, ...]:
    if stages > len(spec.layers):
        raise StartupError(
            f"--pipeline-parallel-size {stages} exceeds this model's {len(spec.layers)} layers"
        )
    return (0, *(part.stop for part in even_parts(len(spec.layers), stages)))


def check_columns(spec: ModelSpec, columns: int) -> None:
    flag = f"--tensor-parallel-size {columns}"
    for mixer in spec.mixers:
        if isinstance(mixer, AnyAttentionSpec) and mixer.kv_heads % columns:
            is_latent = isinstance(mixer, LatentAttentionSpec)
            heads = "one latent KV head" if is_latent else f"{mixer.kv_heads} KV heads"
            raise StartupError(f"{flag} does not divide this model's {heads}")
        if isinstance(mixer, RecurrenceSpec) and mixer.heads < columns:
            raise StartupError(f"{flag} exceeds this model's {mixer.heads} recurrent heads")
    for experts in spec.experts:
        if experts.count < columns:
            raise StartupError(f"{flag} exceeds this model's {experts.count} experts")


def check_cuts(spec: ModelSpec, cuts: tuple[int, ...]) -> None:
    way_out = "use --tensor-parallel-size, or one process"
    if spec.layer_input_size and len(cuts) > 2:
        raise StartupError(f"a model with per-layer embeddings cannot be a pipeline; {way_out}")
    for index, layer in enumerate(spec.layers):
        source = layer.mixer.kv_of if isinstance(layer.mixer, AttentionSpec) else None
        if source is not None and any(source < cut <= index for cut in cuts):
            raise StartupError(
                f"layer {index} reads the KV of layer {source}, so one pipeline stage must have "
                f"both; cut earlier with --plan, or {way_out}"
            )
