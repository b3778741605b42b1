"""Known-answer tests of the arithmetic that only some models use."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import get_args

import ml_dtypes
import numpy as np

from common.engine.core.cache_groups import block_layout
from common.engine.core.chunk import ScheduledChunk
from common.engine.layers.rope import rope_table
from common.engine.ops.interface import Columns, Combination, Floats, Ops
from common.engine.runner.decoder import Decoder
from common.engine.runner.kv_shift import KvShift
from common.engine.runner.vision_encoder import VisionEncoder
from common.engine.selftest.tiny_model import CAPACITY, PAGES, ROPE, SPEC, TOKENS, NoiseWeights
from common.kv.tiles import Tile, TileSpan
from common.model.edits import with_experts, with_layers, with_mixers
from common.model.spec import (
    Activation,
    AttentionSpec,
    ExpertsSpec,
    GatedDeltaSpec,
    LatentAttentionSpec,
    Mamba2Spec,
    MlpSpec,
    ModelSpec,
    RecurrentSpec,
    Rope,
    Routing,
    ShortConvolutionSpec,
    Vision,
    YarnScaling,
)
from common.model.weight_names import WeightNames


@dataclass(frozen=True)
class Probe:
    name: str
    is_used_by: Callable[[ModelSpec], bool]
    run: Callable[[Ops], bytes]
    # One for each form that the ops take: by KV dtype, and with float32 inputs or without.
    known_digests: Sequence[str]
    on_host: bool = False  # it runs in numpy, whatever the back end

    def digest(self, ops: Ops) -> str:
        return hashlib.sha256(self.run(ops)).hexdigest()[:8]


def bits_of(ops: Ops) -> str:
    """The back end whose bits these ops compute: their own, unless they name another."""
    return getattr(ops, "bits_of", ops.backend)


def probes_for(spec: ModelSpec, ops: Ops) -> list[Probe]:
    """Only the native ops' bits have known answers. gpu/trials.py tests a card's own."""
    used = (probe for probe in PROBES if probe.is_used_by(spec))
    return [probe for probe in used if probe.on_host or bits_of(ops) == "native"]


class _ResidualDecoder(Decoder):
    """Keeps every token's float32 output, where logits would hide a last bit by rounding it."""

    _keeps_all_rows = True
    output: Floats

    def _write_output(self, chunks: Sequence[ScheduledChunk], rows: int) -> Iterable[int]:
        self.output = self.ops.to_numpy(self._space.residual, rows)
        return ()


def _run_model(spec: ModelSpec, ops: Ops, tiles: tuple[TileSpan, ...] = ()) -> bytes:
    """A prompt and then one token, since a few rows take other kernels than many do."""
    decoder, outputs = _ResidualDecoder(spec, NoiseWeights(), ops, CAPACITY), b""
    for tokens, start in ((TOKENS, 0), (TOKENS[:1], len(TOKENS))):
        decoder.queue([ScheduledChunk(tokens, start, PAGES, 0, tiles=tiles)])
        outputs += decoder.output.tobytes()
    return outputs


def _run_experts(routing: Routing, shared_size: int, ops: Ops) -> bytes:
    return _run_model(with_experts(SPEC, ExpertsSpec(8, 32, routing, shared_size)), ops)


def _encode(vision: Vision, width: int, height: int, ops: Ops) -> bytes:
    levels = np.tile(np.arange(256) / 128 - 1, (3, 1)).astype(np.float32)
    encoder, features = VisionEncoder(vision, 32, NoiseWeights(), ops, levels), []
    pixels = hashlib.shake_128(b"pixels").digest(3 * width * height)
    tile = Tile.of(vision, 0, pixels, 0 if vision.tile_size else width)

    def encode() -> Iterator[None]:
        features.append((yield from encoder.encode(tile)))

    list(encode())
    return features[0].tobytes()


def _run_vision(ops: Ops) -> bytes:
    """Its 324 patches attend to each other, across more than one attention segment."""
    return _encode(Vision(replace(_LEARNED_POSITIONS, context=18 * 18), 36, 2, 2, 0), 36, 36, ops)


def _run_pooling(ops: Ops) -> bytes:
    encoder = replace(_LEARNED_POSITIONS, context=6 * 6)
    return _encode(Vision(encoder, 12, 2, 3, 0, merger="pooling"), 12, 12, ops)


def _run_any_size(ops: Ops) -> bytes:
    encoder = replace(SPEC, names=_LEARNED_POSITIONS.names)
    return _encode(Vision(encoder, 0, 2, 2, 0, merger="mlp", frames=2, learned_side=5), 28, 8, ops)


def _run_bidirectional(ops: Ops) -> bytes:
    """The tile is wider than the window, and lies across two attention segments."""
    return _run_model(with_mixers(SPEC, window=20), ops, (TileSpan(235, 6, 6, bidirectional=True),))


def _run_interleaved_rope(ops: Ops) -> bytes:
    spec = replace(SPEC, vision=Vision(SPEC, 0, 2, 2, 0, rope_sections=(6, 5, 4)))
    return _run_model(spec, ops, (TileSpan(21, 5, 7),))


def _has_vision(test: Callable[[Vision], object]) -> Callable[[ModelSpec], bool]:
    return lambda spec: bool(spec.vision and test(spec.vision))


def _run_yarn(ops: Ops) -> bytes:
    ropes = (Rope(10_000, YarnScaling(8, 64, 1.2, 32, 1, truncate)) for truncate in (True, False))
    return b"".join(rope_table(rope, 32, SPEC.context).tobytes() for rope in ropes)


def _run_shift(ops: Ops) -> bytes:
    layout = block_layout(SPEC, ops.kv_dtype)
    stored_as = np.float32 if ops.kv_dtype == "float32" else ml_dtypes.bfloat16
    # Read as int8, these bytes are codes and then scales, all of them finite.
    width = layout.piece_bytes // np.dtype(stored_as).itemsize
    pieces = NoiseWeights().tensor("kv", layout.pieces, 4, width).astype(stored_as).view(np.uint8)
    shift = KvShift(SPEC, layout)
    unrotated = shift.unrotated_keys(pieces, range(layout.pieces), range(3, 60))
    return shift.move(pieces, 5, 3, 1234).tobytes() + unrotated.tobytes()


def _ropes_of(spec: ModelSpec) -> list[Rope]:
    return [mixer.rope for mixer in spec.attentions if mixer.rope]


def _has_activation(activation: Activation, spec: ModelSpec) -> bool:
    mlps = (own for own in spec.feed_forwards if isinstance(own, MlpSpec))
    return activation in [own.activation for own in mlps] + [own.activation for own in spec.experts]


def _mixer_probe(name: str, mixer: RecurrentSpec, *digests: str) -> Probe:
    layers = replace(SPEC.layers[0], mixer=mixer), SPEC.layers[1]
    spec = replace(SPEC, layers=layers, names=WeightNames(recurrent="recurrent"))
    return Probe(
        name, lambda own: type(mixer) in map(type, own.mixers), partial(_run_model, spec), digests
    )


def _run_combinations(ops: Ops) -> bytes:
    x, y = (Columns(ops.constant(4 * NoiseWeights().tensor(name, 3, 40)), 0, 37) for name in "xy")
    for how in get_args(Combination):
        ops.combine(how, x, y._replace(first=len(how) % 4), 3)
    return ops.to_numpy(x.rows, 3).tobytes()


def _combines(spec: ModelSpec) -> bool:
    attentions = (own for own in spec.mixers if isinstance(own, AttentionSpec))
    return (
        len(spec.attentions) < len(spec.mixers)
        or any(layer.norm_after for layer in spec.layers)
        or any(own.gated or own.query_scaling for own in attentions)
    )


_CLAMPED = replace(
    with_experts(SPEC, ExpertsSpec(4, 32, Routing(2), 0, "clamped_swiglu", (1.7, 3), bias=True)),
    names=WeightNames(expert=("up", "down"), interleaved_experts=True),
)
_LATENT = with_layers(SPEC, mixer=LatentAttentionSpec(4, 64, 32, 32, 32, 32, True, ROPE))
_LEARNED_POSITIONS = replace(
    with_mixers(SPEC, rope=None), learned_positions=True, names=WeightNames(positions="positions")
)

PROBES = [
    Probe(
        "latent attention",
        lambda spec: any(isinstance(mixer, LatentAttentionSpec) for mixer in spec.mixers),
        partial(_run_model, _LATENT),
        ("a357d7b9", "ae733355"),
    ),
    Probe(
        "sigmoid routing",
        lambda spec: any(experts.routing.sigmoid for experts in spec.experts),
        partial(_run_experts, Routing(3, True, 2.5, True, 4, 2), 0),
        ("60b1f90b", "63f9e92f", "bc24ced3", "f8e81bd5"),
    ),
    Probe(
        "grouped routing",
        lambda spec: any(experts.routing.groups > 1 for experts in spec.experts),
        partial(_run_experts, Routing(3, groups=4, groups_per_token=2), 0),
        ("fb475bef", "75f2c675", "56cce060", "d02f64d7"),
    ),
    Probe(
        "unnormalized routing",
        lambda spec: any(not experts.routing.normalize for experts in spec.experts),
        partial(_run_experts, Routing(3, normalize=False), 0),
        ("42ff8646", "e30bd3f3", "1f6a8135", "ba687cfa"),
    ),
    Probe(
        "shared experts",
        lambda spec: any(experts.shared_size for experts in spec.experts),
        partial(_run_experts, Routing(2), 48),
        ("a9b5361c", "77422460", "8542df17", "4576f66f"),
    ),
    Probe(
        "the exact GELU",
        partial(_has_activation, "gelu_erf"),
        partial(_run_model, with_layers(SPEC, feed_forward=MlpSpec(96, "gelu_erf"))),
        ("d26a1971", "c50f004b", "2598dc78", "cf38ff89"),
    ),
    Probe(
        "GeGLU",
        partial(_has_activation, "geglu"),
        partial(_run_model, with_layers(SPEC, feed_forward=MlpSpec(96, "geglu"))),
        ("35a01409", "4d29381a", "913f3fb5", "949bc3ca"),
    ),
    Probe(
        "the squared ReLU",
        partial(_has_activation, "relu2"),
        partial(_run_model, with_layers(SPEC, feed_forward=MlpSpec(96, "relu2"))),
        ("023b8c7b", "357249ae", "7e8a4a64", "571b8f16"),
    ),
    Probe(
        "the clamped SwiGLU",
        partial(_has_activation, "clamped_swiglu"),
        partial(_run_model, _CLAMPED),
        ("ef2b2a58", "8bff5a6e", "88c31524", "7287a2cb"),
    ),
    Probe(
        "attention sinks",
        lambda spec: any(isinstance(own, AttentionSpec) and own.sinks for own in spec.mixers),
        partial(_run_model, with_mixers(SPEC, sinks=True, scale=0.001)),
        ("48f5d267", "7f6baec2", "8a812d7d", "a0dade91"),
    ),
    Probe("gates and caps", _combines, _run_combinations, ("4dcedc14",)),
    _mixer_probe(
        "the gated delta rule",
        GatedDeltaSpec(4, 2, 18, 24, 4),
        "b23f6651",
        "a1c6d921",
        "8981172c",
        "5158b212",
    ),
    _mixer_probe(
        "Mamba-2", Mamba2Spec(4, 2, 18, 24, 4), "8abe083f", "bec3e577", "97bb49a6", "9537bc55"
    ),
    _mixer_probe(
        "short convolutions",
        ShortConvolutionSpec(40, 3),
        "add4cc93",
        "bd25132b",
        "a046b1dd",
        "d461f9cb",
    ),
    Probe(
        "a partial rope",
        lambda spec: any(mixer.rope_dim < mixer.head_dim for mixer in spec.attentions),
        partial(_run_model, with_mixers(SPEC, partial_rope=6)),
        ("aafab0cb", "7ee398d7", "e0e90270", "26f8ad59"),
    ),
    Probe(
        "learned positions",
        lambda spec: spec.learned_positions,
        partial(_run_model, _LEARNED_POSITIONS),
        ("70c40ee1", "7c6b34e6", "d45dccf5", "61fa3a4d"),
    ),
    Probe(
        "the vision encoder", lambda spec: bool(spec.vision), _run_vision, ("393d3c9b", "403d45b4")
    ),
    Probe(
        "pooled patches",
        _has_vision(lambda vision: vision.merger == "pooling"),
        _run_pooling,
        ("13eaf5b2", "49c1f860"),
    ),
    Probe(
        "images of any size",
        _has_vision(lambda vision: not vision.tile_size),
        _run_any_size,
        ("d3d7cbd1", "a845491a"),
    ),
    Probe(
        "bidirectional tiles",
        _has_vision(lambda vision: vision.bidirectional),
        _run_bidirectional,
        ("b5f61df0", "721bd366", "bdc04126", "015ca5f7"),
    ),
    Probe(
        "M-RoPE",
        _has_vision(lambda vision: vision.rope_sections),
        _run_interleaved_rope,
        ("57283e2b", "dedbc694", "ae4f3c1b", "85024d0d"),
    ),
    Probe(
        "YaRN",
        lambda spec: any(isinstance(rope.scaling, YarnScaling) for rope in _ropes_of(spec)),
        _run_yarn,
        ("7d7a4cd0",),
        on_host=True,
    ),
    Probe(
        "the rotation of reused passages",
        lambda spec: bool(_ropes_of(spec)),
        _run_shift,
        ("05112e5b", "27746bc1", "cb4980f8"),
        on_host=True,
    ),
]
