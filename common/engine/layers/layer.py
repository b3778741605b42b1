"""A transformer layer: a mixer and a feed-forward, each of whichever kind its spec names.

A kind is a class with `tensors(spec, site)`, which says what it reads from the checkpoint, and a
constructor that takes those tensors loaded. To add a kind, list it in one of the two tables here.
"""

from typing import Any, Protocol

from common.engine.layers.attention import Attention
from common.engine.layers.experts import MixtureOfExperts
from common.engine.layers.latent_attention import LatentAttention
from common.engine.layers.mlp import Mlp
from common.engine.layers.norm import Norm
from common.engine.layers.parameters import Parameters
from common.engine.layers.site import Site, Tensors
from common.engine.layers.workspace import KvSlot, Workspace
from common.engine.ops.interface import Batch, Operand, Rows
from common.model.spec import AttentionSpec, ExpertsSpec, LatentAttentionSpec, MlpSpec

_MIXERS: dict[type, Any] = {AttentionSpec: Attention, LatentAttentionSpec: LatentAttention}
_FEED_FORWARDS: dict[type, Any] = {MlpSpec: Mlp, ExpertsSpec: MixtureOfExperts}


class Mixer(Protocol):
    def store(self, x: Operand, batch: Batch, rows: int) -> None:
        """Writes the rows' KV to their pages, and keeps their queries for `add`."""

    def keep_rows(self, rows: list[int]) -> None:
        """Drops the queries of all other rows."""

    def add(self, residual: Rows, batch: Batch, rows: int) -> None: ...


class FeedForward(Protocol):
    def add(self, x: Operand, residual: Rows, rows: int) -> None: ...


class Layer:
    """It runs in two halves, so that its KV can be sent while the second half computes."""

    @staticmethod
    def tensors(site: Site) -> Tensors:
        spec, names, width = site.layer, site.names, site.model.hidden_size
        return {
            **_MIXERS[type(spec.mixer)].tensors(spec.mixer, site),
            **_FEED_FORWARDS[type(spec.feed_forward)].tensors(spec.feed_forward, site),
            "mixer_norm": Norm.tensors(spec.norm, site.name(names.attention_norm), width),
            "feed_forward_norm": Norm.tensors(spec.norm, site.name(names.mlp_norm), width),
        }

    def __init__(self, site: Site, parameters: Parameters, space: Workspace, kv: KvSlot) -> None:
        spec, self._residual, self._normed = site.layer, space.residual, space.normed
        self.mixer: Mixer = _MIXERS[type(spec.mixer)](spec.mixer, site, parameters, space, kv)
        self.feed_forward: FeedForward = _FEED_FORWARDS[type(spec.feed_forward)](
            spec.feed_forward, site, parameters, space
        )
        self._mixer_norm = Norm(spec.norm, parameters, "mixer_norm")
        self._feed_forward_norm = Norm(spec.norm, parameters, "feed_forward_norm")
        self._is_parallel = spec.parallel

    def store_kv(self, batch: Batch, rows: int) -> None:
        self._mixer_norm.write(self._residual, self._normed, rows)
        self.mixer.store(self._normed, batch, rows)

    def finish(self, batch: Batch, rows: int) -> None:
        """Adds the mixer's and the feed-forward's results to the residual."""
        if self._is_parallel:
            self._feed_forward_norm.write(self._residual, self._normed, rows)
            self.mixer.add(self._residual, batch, rows)
        else:
            self.mixer.add(self._residual, batch, rows)
            self._feed_forward_norm.write(self._residual, self._normed, rows)
        self.feed_forward.add(self._normed, self._residual, rows)
