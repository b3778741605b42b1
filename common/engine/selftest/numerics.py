"""The digest that names a worker's arithmetic, and so enters its fingerprint."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from common.engine.core.chunk import ScheduledChunk
from common.engine.core.sampling import LogitAdjustments, SamplingParams
from common.engine.ops.interface import Ops
from common.engine.runner.decoder import Decoder
from common.engine.selftest.formats import format_digest
from common.engine.selftest.probes import bits_of, probes_for
from common.engine.selftest.tiny_model import CAPACITY, PAGES, SPEC, TOKENS, NoiseWeights
from common.model.edits import with_experts, with_layers, with_mixers, with_windows
from common.model.quantization.formats import Format
from common.model.spec import ExpertsSpec, MlpSpec, ModelSpec, NormSpec, Routing

log = logging.getLogger(__name__)


def numerics_digest(ops: Ops) -> str:
    """Of the ops that most models share. To change what this runs changes every fingerprint."""
    both = "".join(_digest_of(spec, ops) for spec in (SPEC, _unlike_llama()))
    return hashlib.sha256(both.encode()).hexdigest()[:16]


def model_numerics(shared: str, ops: Ops, spec: ModelSpec, formats: Sequence[Format] = ()) -> str:
    """Adds to a back end's `shared` digest a probe of each further kind that the model uses.

    A probe that gives its known result adds nothing. So a new probe changes no fingerprint, except
    on a machine that really computes that kind differently. Formats are too many to have known
    results, so those that the model uses are always added.
    """
    added = [format_digest(ops, own) for own in formats if bits_of(ops) == "native"]
    for probe in probes_for(spec, ops):
        if (digest := probe.digest(ops)) not in probe.known_digests:
            log.warning(
                "this machine computes %s differently from others, so this worker has a "
                "fingerprint of its own",
                probe.name,
            )
            added.append(digest)
    if not added:
        return shared
    return hashlib.sha256("".join([shared, *added]).encode()).hexdigest()[:16]


def _unlike_llama() -> ModelSpec:
    norm = NormSpec(1e-5, centred=True)
    spec = with_layers(SPEC, feed_forward=MlpSpec(96, "gelu"), norm=norm, residual_scale=0.3)
    spec = with_windows(with_mixers(spec, qkv_bias=True, qk_norm=True), (40, 0))
    return replace(with_experts(spec, ExpertsSpec(4, 32, Routing(2)), dense=[0]), final_norm=norm)


def _digest_of(spec: ModelSpec, ops: Ops) -> str:
    """Runs a tiny model's prompt, then samples from it in several ways."""
    decoder = Decoder(spec, NoiseWeights(), ops, CAPACITY)
    digest = hashlib.sha256(f"{bits_of(ops)} {ops.kv_dtype}".encode())
    tokens, start, history = TOKENS, 0, np.array(TOKENS, np.int32)
    adjustments = LogitAdjustments([(9, 1.5)], history, 200, 1.3, 0.2, 0.4, b"\x7b" * 32)
    for params in (
        SamplingParams(0, 0, 1, 0, 3),
        SamplingParams(3, 40, 1, 0.6, 0),
        SamplingParams(5, 0, 0.9, 0.8, 0, [7]),
        SamplingParams(4, 0, 1, 0.7, 0, min_p=0.05, adjustments=adjustments),
    ):
        decoder.queue([ScheduledChunk(tokens, start, PAGES, 1)])
        digest.update(ops.to_numpy(decoder.logits, 1).tobytes())
        (sample,) = ops.sample(decoder.logits, [params])
        digest.update(repr(sample[:3]).encode())
        tokens, start = [sample.token], start + len(tokens)
    return digest.hexdigest()
