"""A transformer layer: a mixer and a feed-forward, each of whichever kind its spec names.

A kind is a class with `tensors(spec, site)`, which says what it reads from the checkpoint, and a
constructor that takes those tensors loaded. To add a kind, list it in one of the two tables here.
"""

from typing import Any, Protocol

from common.engine.layers.attention import Attention
from common.engine.layers.branch import Branch
from common.engine.layers.experts import MixtureOfExperts, MlpAndExperts
from common.engine.layers.latent_attention import LatentAttention
from common.engine.layers.layer_inputs import LayerInput
from common.engine.layers.mlp import Mlp
from common.engine.layers.parameters import Parameters
from common.engine.layers.recurrent import GatedDelta, Mamba2, ShortConvolution
from common.engine.layers.site import Site, Tensors
from common.engine.layers.workspace import KvSlot, Workspace
from common.engine.ops.interface import Batch, Columns, Operand, Rows
from common.model import spec as specs
from common.model.tensors import Vectors

_MIXERS: dict[type, Any] = {
    specs.AttentionSpec: Attention,
    specs.LatentAttentionSpec: LatentAttention,
    specs.GatedDeltaSpec: GatedDelta,
    specs.Mamba2Spec: Mamba2,
    specs.ShortConvolutionSpec: ShortConvolution,
}
_FEED_FORWARDS: dict[type, Any] = {
    specs.MlpSpec: Mlp,
    specs.ExpertsSpec: MixtureOfExperts,
    specs.MlpAndExpertsSpec: MlpAndExperts,
}


class Mixer(Protocol):
    def store(self, x: Operand, batch: Batch, rows: int) -> None:
        """Writes the rows' KV or state to their pages, and keeps what `add` needs of them."""

    def keep_rows(self, rows: list[int]) -> None:
        """Drops what was kept of all other rows."""

    def add(self, residual: Rows, batch: Batch, rows: int) -> None: ...


class FeedForward(Protocol):
    def add(self, x: Operand, residual: Rows, rows: int) -> None: ...


class Layer:
    """It runs in two halves, so that its KV can be sent while the second half computes."""

    @staticmethod
    def tensors(site: Site) -> Tensors:
        spec, names, tensors = site.layer, site.names, Tensors()

        def branch(key: str, before: str, after: str) -> Tensors:
            return Branch.tensors(site, key, before * spec.norm_before, after * spec.norm_after)

        if spec.mixer:
            tensors |= _MIXERS[type(spec.mixer)].tensors(spec.mixer, site)
            tensors |= branch("mixer", names.attention_norm, names.attention_after_norm)
        if spec.feed_forward:
            tensors |= _FEED_FORWARDS[type(spec.feed_forward)].tensors(spec.feed_forward, site)
            tensors |= branch("feed_forward", names.mlp_norm, names.mlp_after_norm)
        if site.model.layer_input_size:
            tensors |= LayerInput.tensors(site)
        if spec.scaled:
            tensors["scale"] = Vectors((f"{site.name(names.layer)}.layer_scalar",), 1)
        return tensors

    def __init__(self, site: Site, parameters: Parameters, space: Workspace, kv: KvSlot) -> None:
        spec, parts = site.layer, (site, parameters, space)
        self.group, self._space, self._is_parallel = kv.group, space, spec.parallel
        self.mixer: Mixer | None = None
        self.feed_forward: FeedForward | None = None
        if spec.mixer:
            self.mixer = _MIXERS[type(spec.mixer)](spec.mixer, *parts, kv)
        if spec.feed_forward:
            self.feed_forward = _FEED_FORWARDS[type(spec.feed_forward)](spec.feed_forward, *parts)
        self._mixing, self._feeding = Branch(*parts, "mixer"), Branch(*parts, "feed_forward")
        self._input = LayerInput(*parts) if site.model.layer_input_size else None
        self._scale = Columns(parameters.constant("scale"), 0, 1) if spec.scaled else None
        self._output = Columns(space.residual, 0, site.model.hidden_size)

    def store_kv(self, batch: Batch, rows: int) -> None:
        if self.mixer:
            self.mixer.store(self._mixing.read(rows), batch, rows)

    def finish(self, batch: Batch, rows: int) -> None:
        """Adds the mixer's and the feed-forward's results to the residual."""
        residual, mixing, feeding = self._space.residual, self._mixing, self._feeding
        x = feeding.read(rows) if self._is_parallel else None
        if self.mixer:
            self.mixer.add(mixing.open(residual, rows), batch, rows)
            mixing.close(residual, rows)
        if self.feed_forward:
            x = x if self._is_parallel else feeding.read(rows)
            self.feed_forward.add(x, feeding.open(residual, rows), rows)
            feeding.close(residual, rows)
        if self._input:
            self._input.add(residual, rows)
        if self._scale:
            self._space.ops.combine("times", self._output, self._scale, rows)
