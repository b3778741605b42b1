"""Reads a checkpoint into a back end's form, beside the weights that are being served."""

from dataclasses import dataclass

from common.cluster.settings import WorkerSettings
from common.engine.layers.parameters import Parameters, load_parameters
from common.engine.runner.footprint import tensor_names
from common.engine.runner.version import Version
from common.engine.runner.vision_encoder import VisionEncoder
from common.engine.speculation.head import Head
from common.engine.speculation.sources import open_mtp
from common.machine.folders import cache_folder
from common.model.finite import FiniteTensors
from common.model.weight_cache import WeightCache
from common.worker.loading import LoadedModel, identity_of, numerics_beside
from common.worker.updates.finding import Attempt, Opened
from common.worker.updates.served import Served


@dataclass(frozen=True)
class Read:
    """Weights that are in memory, and have not been tried."""

    opened: Opened
    numerics: str
    parameters: list[Parameters]
    head: list[Parameters] | None
    vision_encoder: VisionEncoder | None


class Reader:
    """Its methods are for one thread, which is neither the engine's nor the event loop's."""

    def __init__(self, settings: WorkerSettings, model: LoadedModel) -> None:
        self._settings, engine = settings, settings.engine
        # The first version's parts keep the pages and the buffers after their weights have gone.
        self._decoder, self._head = model.decoder, model.version.head
        self._numerics = {tuple(model.formats): model.identity.numerics}
        folder = cache_folder(engine.cache_dir) / "weights"
        self.cache = WeightCache(folder, engine.cache_bytes, is_temporary=True)

    def read(self, attempt: Attempt, opened: Opened) -> Read:
        spec, stored, decoder = opened.spec, opened.stored, self._decoder
        numerics, head, encoder = self._numerics_of(opened), None, None
        finite = FiniteTensors(stored.checkpoint, attempt.check_wanted)
        checkpoint = stored.checkpoint.seen_through(finite, ())
        checkpoint.cache = self.cache
        if self.cache.keeps(checkpoint.identity):  # a start packed it, and checked no value
            finite.check(tensor_names(stored.spec))
        mtp = open_mtp(opened.files, stored) if self._settings.engine.speculate == "mtp" else None
        stored.report_unused_tensors(mtp.head.modules if mtp else ())
        parameters = decoder.load(spec, checkpoint)
        if mtp and self._head:
            head = load_parameters(decoder.ops, checkpoint, Head.tensors(mtp.head))
        if spec.vision and decoder.shard.has_head(spec):
            levels = stored.pixel_levels
            encoder = VisionEncoder(spec.vision, spec.hidden_size, checkpoint, decoder.ops, levels)
        return Read(opened, numerics, parameters, head, encoder)

    def _numerics_of(self, opened: Opened) -> str:
        stored, ops = opened.stored, self._decoder.ops
        key = tuple(stored.formats)
        if key not in self._numerics or ops.backend == "torch":  # whose KV follows the stored type
            self._numerics[key] = numerics_beside(ops, self._settings, opened.spec, stored)
        return self._numerics[key]

    def build(self, attempt: Attempt, read: Read) -> Served:
        """Call it after the trial, since each decoder stacks a GPU's experts anew."""
        opened, stored = read.opened, read.opened.stored
        decoder = self._decoder.with_parameters(opened.spec, read.parameters)
        decoder.version_name = stored.digest
        head = self._head and self._head.beside(decoder, read.head)
        is_mapped = decoder.ops.backend == "native"
        return Served(
            Version(decoder, read.vision_encoder, head),
            identity_of(self._settings, opened.files, stored, decoder, read.numerics),
            opened.origin,
            stored.weight_bytes(decoder.shard, "native") if is_mapped else 0,
            attempt.noted_files,
        )
