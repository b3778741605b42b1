"""A machine that computes one of a model's kinds differently gets a fingerprint of its own."""

from dataclasses import replace

import numpy as np
import pytest

from common.engine.layers import image_rope, patch_embedding, rope, workspace
from common.engine.ops import native
from common.engine.ops.native import NativeOps
from common.engine.ops.reference import TorchOps
from common.engine.runner import kv_shift
from common.engine.selftest.numerics import model_numerics, numerics_digest
from common.engine.selftest.probes import PROBES, probes_for
from common.model.families import WITH_IMAGES, read_spec
from tests.engine.decoders import KERNELS, native_ops
from tests.specs import llama_spec
from tests.tiny_families import tiny_config
from tests.tiny_vision import seeing_config

LLAMA = llama_spec(99, 48, 80, 2, 1, 16, 1e4)
NUDGE = 1 + 2**-20


def wrap(monkeypatch, owner, name, wrapper):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: wrapper(real, *args, **kwargs))


def off_matrices(is_off):
    def matrices(real, ops, weights, wanted):
        nudged = [replace(own, scale=own.scale * NUDGE) if is_off(own) else own for own in wanted]
        return real(ops, weights, nudged)

    return NativeOps, "matrices", matrices


def off_routing(is_off):
    def experts(real, ops, ups, downs, routing, *rest):
        nudged = replace(routing, scale=routing.scale * NUDGE) if is_off(routing) else routing
        return real(ops, ups, downs, nudged, *rest)

    return NativeOps, "experts", experts


def off_narrow_rope(real, rope, rope_dim, positions):
    return real(rope, rope_dim, positions) * np.float32(NUDGE if rope_dim < 16 else 1)


def untiled(chunk):
    return replace(chunk, tiles=())


def added_twice(real, *args):
    real(*args)
    real(*args)


# Each probe, a family that needs it, and a fault in only what the probe is for.
FAULTS = {
    "latent attention": ("deepseek_v2", off_matrices(lambda matrix: matrix.by_head.heads)),
    "sigmoid routing": ("deepseek_v3", off_routing(lambda routing: routing.sigmoid)),
    "grouped routing": ("deepseek_v2", off_routing(lambda routing: routing.groups > 1)),
    "unnormalized routing": ("qwen3_moe", off_routing(lambda routing: not routing.normalize)),
    "shared experts": ("deepseek_v3", off_matrices(lambda own: "shared" in own.parts[0].name)),
    "the exact GELU": ("gpt_neox", off_matrices(lambda own: own.activation == "gelu_erf")),
    "GeGLU": ("gemma3_text", off_matrices(lambda own: own.activation == "geglu")),
    "the squared ReLU": ("nemotron_h", off_matrices(lambda own: own.activation == "relu2")),
    "the clamped SwiGLU": ("gpt_oss", off_matrices(lambda own: own.activation == "clamped_swiglu")),
    "attention sinks": ("gpt_oss", (NativeOps, "attend", lambda real, *args: real(*args[:8]))),
    "gates and caps": ("olmo2", (NativeOps, "combine", added_twice)),
    "the gated delta rule": ("qwen3_next", (NativeOps, "recur", added_twice)),
    "Mamba-2": ("granitemoehybrid", (NativeOps, "recur", added_twice)),
    "short convolutions": ("lfm2", (NativeOps, "convolve", added_twice)),
    "a partial rope": ("gpt_neox", (workspace, "rope_table", off_narrow_rope)),
    "learned positions": ("gpt2", (NativeOps, "embed_add", added_twice)),
    "the vision encoder": (
        "idefics3",
        (NativeOps, "batch", lambda real, ops, chunks, causal=True: real(ops, chunks)),
    ),
    "pooled patches": ("gemma3", off_matrices(lambda own: "mm_input" in own.parts[0].name)),
    "images of any size": (
        "qwen3_5",
        (patch_embedding, "_stretch", lambda real, *args: real(*args) * np.float32(1.01)),
    ),
    "bidirectional tiles": (
        "gemma3",
        (native, "attending", lambda real, chunks, causal: real(map(untiled, chunks), causal)),
    ),
    "M-RoPE": ("qwen3_5", (image_rope, "coordinates", lambda real, chunk: real(untiled(chunk)))),
    "YaRN": ("llama", (rope, "_yarn", lambda real, *args: [own * NUDGE for own in real(*args)])),
    "the rotation of reused passages": (
        "mistral",
        (kv_shift, "rotations", lambda real, *args: real(*args) * NUDGE),
    ),
}


@pytest.fixture(autouse=True)
def _fresh_rope_tables():
    rope._frequencies.cache_clear()
    yield
    rope._frequencies.cache_clear()


def numerics(spec):
    ops = native_ops(float32_inputs=spec.float32_inputs)
    return model_numerics(numerics_digest(ops), ops, spec)


@pytest.mark.parametrize("name", [probe.name for probe in PROBES])
def test_fault_changes_the_fingerprint_of_only_the_models_that_it_touches(
    name, monkeypatch, caplog
):
    family, fault = FAULTS[name]
    spec = read_spec((seeing_config if family in WITH_IMAGES else tiny_config)(family).to_dict())
    sound, sound_llama = numerics(spec), numerics(LLAMA)
    assert not caplog.text
    rope._frequencies.cache_clear()
    wrap(monkeypatch, *fault)
    assert numerics(spec) != sound
    assert f"computes {name} differently" in caplog.text
    assert (numerics(LLAMA) != sound_llama) == (name == "the rotation of reused passages")


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("float32_inputs", [False, True])
@pytest.mark.parametrize("int8", [False, True])
def test_every_form_of_the_native_ops_gives_the_known_answers(kernels, float32_inputs, int8):
    ops = native_ops(kernels, 2, compress=True, int8=int8, float32_inputs=float32_inputs)
    probes = [probe for probe in PROBES if not (int8 and probe.name == "latent attention")]
    found = {probe.name: (probe.digest(ops), probe.known_digests) for probe in probes}
    assert not {name: digest for name, (digest, known) in found.items() if digest not in known}


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_torch_ops_are_probed_only_for_what_runs_on_the_host(dtype):
    ops, spec = TorchOps(dtype, 1), read_spec(tiny_config("deepseek_v3").to_dict())
    assert [probe.on_host for probe in probes_for(spec, ops)] == [True, True]
    assert model_numerics("shared", ops, spec) == "shared"
