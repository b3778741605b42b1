"""Builds a decode worker's drafter beside its decoder, and says what memory that takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from common.cluster.settings import EngineSettings
from common.engine.ops.interface import Ops
from common.engine.runner.decoder import Capacity, Decoder
from common.engine.runner.memory import CacheSizes, commit_pages
from common.engine.speculation.draft_model import DraftModel
from common.engine.speculation.head import Head
from common.engine.speculation.hidden import HiddenDecoder
from common.engine.speculation.network import NetworkDrafter
from common.engine.speculation.sources import Source, StoredHead, naming
from common.machine.errors import StartupError
from common.model.edits import with_context
from common.model.shards import Shard
from common.model.spec import LatentAttentionSpec

# A batch of more sequences than this gets no guesses anyway, and each would need a row of logits.
_SEQUENCES = 32
_STEP_TOKENS = 256


@contextmanager
def _compressing(ops: Any, is_wanted: bool) -> Iterator[None]:
    """Has the native ops give the matrices that are loaded meanwhile a compressed copy."""
    if not is_wanted or ops.compress:
        yield
        return
    ops.compress = True
    yield
    ops.compress = False


@dataclass(frozen=True)
class DrafterPlan:
    """The drafter has as many pages as the model, so it can follow every reply."""

    source: Source
    engine: EngineSettings
    ops: Ops  # the model's, since a second pool of threads would compete with the first
    model_context: int

    @property
    def _sizes(self) -> CacheSizes:
        context = min(self.model_context, self.source.spec.context)
        spec = with_context(self.source.spec, context)
        return CacheSizes(spec, self.ops.kv_dtype, context, _STEP_TOKENS)

    @property
    def _compresses(self) -> bool:
        """A draft model is small and runs few rows, so it gains even if the model would not."""
        if isinstance(self.source, StoredHead) or self.ops.backend != "native":
            return False
        return self.engine.compress_weights != "off" and not self.source.stored.quantization

    def weight_bytes(self, *, model_is_compressed: bool) -> int:
        has_copy = self._compresses or (model_is_compressed and isinstance(self.source, StoredHead))
        return self.source.weight_bytes(self.ops.backend) * (7 if has_copy else 4) // 4

    def kv_bytes(self, pages: int) -> int:
        return self._sizes.size(pages, Shard.whole(self.source.spec))

    def build(self, decoder: Decoder) -> NetworkDrafter:
        source, sizes, pages = self.source, self._sizes, decoder.capacity.pages
        capacity = Capacity(_STEP_TOKENS, _SEQUENCES, sizes.context, pages, sizes.tail_pages(pages))
        with naming(self.engine.speculate):
            if isinstance(source, StoredHead):
                assert isinstance(decoder, HiddenDecoder)
                return NetworkDrafter(Head(decoder, source.head, source.checkpoint, capacity))
            is_latent = any(isinstance(own, LatentAttentionSpec) for own in source.spec.mixers)
            if is_latent and self.ops.kv_dtype == "int8":
                raise StartupError("--kv-cache-dtype int8 does not work with its latent attention")
            with _compressing(self.ops, self._compresses):
                own = Decoder(sizes.spec, source.stored.checkpoint, self.ops, capacity)
            commit_pages(own)
            return NetworkDrafter(DraftModel(own, decoder.spec.vocab_size))
