"""A GGUF file that is damaged, or that kvrelay would get wrong, is refused with its cause."""

import copy
import random
import struct
import time
import tracemalloc
from functools import cache

import gguf
import numpy as np
import pytest

from common.engine.layers.rope import rope_table
from common.engine.runner.footprint import tensor_names
from common.machine.errors import StartupError
from common.model.gguf.directories import LocalFile
from common.model.gguf.header import read_header
from common.model.gguf.weights import GgufFile
from common.model.lookup import find_model
from tests.engine.decoders import load_decoder
from tests.quantization.gguf_models import Tensor, tiny_gguf

HUGE = struct.pack("<Q", 2**62)


@cache
def _model(family):
    layers = {"n_layer": 1} if family == "gpt2" else {"num_hidden_layers": 1}
    return tiny_gguf(family, **layers if family in ("llama", "gpt2") else {})


def contents(family="llama"):
    return copy.deepcopy(_model(family).text)


def found(path):
    return find_model(str(path), None, weights=True)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return contents().write(tmp_path_factory.mktemp("sound") / "model.gguf")


def test_the_header_is_what_the_librarys_own_reader_finds(sound):
    header, reader = read_header(LocalFile(sound)), gguf.GGUFReader(sound)
    fields = {key: own.contents() for key, own in reader.fields.items() if key[:5] != "GGUF."}
    assert header.metadata.keys() == fields.keys()
    for key, value in fields.items():
        assert header.metadata[key] == (pytest.approx(value) if type(value) is float else value)
    assert header.metadata["llama.attention.layer_norm_rms_epsilon"] == 1e-6
    assert [
        (name, own.type_name, own.shape, own.offset) for name, own in header.tensors.items()
    ] == [
        (own.name, own.tensor_type.name, tuple(own.shape[::-1]), own.data_offset)
        for own in reader.tensors
    ]


def put(after, skipped, new):
    """Overwrites the bytes that lie `skipped` beyond the end of the first `after`."""

    def change(data):
        at = data.index(after) + len(after) + skipped
        return data[:at] + new + data[at + len(new) :]

    return change


# A tensor's name is followed by 4 bytes for its rank, 8 for each axis, 4 for its type, its offset.
MATRIX = b"blk.0.ffn_up.weight"
DAMAGE = {
    "empty": (lambda data: b"", "not a GGUF file"),
    "a web page": (lambda data: b"<html>", "not a GGUF file"),
    "pointer": (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "only the magic": (lambda data: data[:4], "truncated"),
    "cut in the header": (lambda data: data[:1000], "header needs .* the file has 1,000"),
    "cut in the data": (lambda data: data[:-40], "its tensors need"),
    "old": (put(b"GGUF", 0, b"\1"), "version 1"),
    "new": (put(b"GGUF", 0, b"\4"), "version 4"),
    "big-endian": (put(b"GGUF", 0, b"\0\0\0\3"), "big-endian"),
    "tensor count": (put(b"GGUF", 4, HUGE), "claims 4,611.* tensors"),
    "key count": (put(b"GGUF", 12, HUGE), "and 4,611.* keys"),
    "key length": (put(b"GGUF", 20, HUGE), "header needs 4,611"),
    "array length": (put(b"ggml.tokens", 8, HUGE), "an array of 4,611"),
    "token length": (put(b"ggml.tokens", 16, HUGE), "header needs 4,611"),
    "nested arrays": (put(b"ggml.tokens", 4, b"\x09"), "array of the unknown type 9"),
    "rank": (put(MATRIX, 0, b"\xff" * 4), "header needs"),
    "empty axis": (put(MATRIX, 4, bytes(8)), "ffn_up.weight' has an impossible shape"),
    "part of a block": (put(MATRIX, 4, b"\x41"), "not whole blocks of Q8_0"),
    "huge axis": (put(MATRIX, 12, HUGE), "overlaps"),
    "unknown type": (put(MATRIX, 20, b"\xd2"), "ffn_up.weight' has the type number 210"),
    "other type": (put(MATRIX, 20, b"\x12"), "ffn_up.weight' has the type IQ3_XXS; .* Q8_0, Q4_0"),
    "overlap": (put(MATRIX, 24, bytes(8)), "ffn_up.weight' overlaps"),
    "far offset": (put(MATRIX, 24, HUGE), "ffn_up.weight' does not follow"),
    "same name": (lambda data: data.replace(b"attn_k.bias", b"attn_q.bias"), "two tensors"),
}


@pytest.mark.parametrize(("damage", "cause"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_named(sound, tmp_path, damage, cause):
    (path := tmp_path / "model.gguf").write_bytes(damage(sound.read_bytes()))
    with pytest.raises(StartupError, match=f"model.gguf.*{cause}"):
        found(path)


def test_a_length_that_fits_a_large_file_is_not_allocated(sound, tmp_path):
    with (path := tmp_path / "model.gguf").open("wb") as file:
        file.write(put(b"GGUF", 20, struct.pack("<Q", 1 << 30))(sound.read_bytes()))
        file.truncate(2 << 30)
    with pytest.raises(StartupError, match=r"header claims 1,073.* limit"):
        found(path)


ONES = Tensor(np.ones(64, np.float32))
REFUSED = [
    ("llama", {"general.architecture": "gemma2"}, "'gemma2' architecture .* llama, qwen2"),
    ("llama", {"general.type": "adapter"}, "LoRA"),
    ("llama", {"general.architecture": "clip"}, "mmproj"),
    ("llama", {"llama.rope.scaling.type": "longrope"}, "rope.scaling.type to 'longrope'"),
    ("llama", {"llama.rope.scaling.attn_factor": 1.2}, "attn_factor"),
    ("llama", {"llama.rope.dimension_count": 8}, "dimension_count"),
    ("llama", {"llama.attention.causal": False}, "causal"),
    ("llama", {"llama.final_logit_softcapping": 30.0}, "final_logit_softcapping"),
    ("llama", {"prism.hadamard.version": 1}, "prism.hadamard"),
    ("llama", {"llama.attention.head_count_kv": [2, 1]}, r"head_count_kv to \[2, 1\]"),
    ("llama", {"llama.block_count": 2**31}, "block_count"),
    ("llama", {"llama.block_count": 2}, "lacks the tensor blk.1.attn_norm.weight"),
    ("llama", {"llama.embedding_length": None}, "lacks llama.embedding_length"),
    ("llama", {"llama.feed_forward_length": 96}, r"ffn_gate.weight has shape \(128, 64\)"),
    ("llama", {"blk.0.attn_v.weight": None}, "lacks the tensor blk.0.attn_v.weight"),
    ("llama", {"blk.0.ffn_down.bias": ONES}, "has the tensor 'blk.0.ffn_down.bias'"),
    ("llama", {"rope_freqs.weight": ONES}, "both yarn"),
    ("llama", {"split.count": 2}, "split.count 2"),
    ("mistral", {"rope_freqs.weight": ONES}, "rope_freqs.weight is not 12 positive"),
    ("granite", {"granite.rope.scaling.finetuned": False}, "finetuned"),
    ("mixtral", {"llama.expert_used_count": 6}, "expert_used_count"),
    ("deepseek_v2", {"deepseek2.expert_weights_norm": True}, "expert_weights_norm"),
    ("deepseek_v3", {"deepseek2.attention.temperature_scale": 0.1}, "temperature_scale"),
]
_CONVOLUTION = Tensor(
    gguf.quantize(np.ones((64, 32), np.float32), gguf.GGMLQuantizationType.Q8_0), "Q8_0"
)
SLOWLY_REFUSED = [
    ("gemma3_text", {"gemma3.attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
    (
        "gemma4_text",
        {"gemma4.attention.sliding_window_pattern": [False, True] * 2},
        "end with full",
    ),
    ("gemma4_text", {"gemma4.rope.dimension_count_swa": 8}, "dimension_count_swa"),
    ("gemma4_text", {"gemma4.attention.head_count_kv": [4, 2]}, "a count, or 4 of them"),
    ("gpt_oss", {"blk.0.attn_sinks.weight": None}, "lacks the tensor blk.0.attn_sinks"),
    ("olmo3", {"olmo2.rope.scaling.attn_factor": 1.5}, "attn_factor to 1.5"),
    ("phi3", {"rope_factors_short.weight": None}, "rope_factors_short.weight is not 6"),
    ("phi3", {"phi3.rope.scaling.factor": 2.0}, "Phi-3 does not use"),
    ("glm4_moe", {"glm4moe.expert_gating_func": 1}, "expert_gating_func"),
    ("qwen3_5_text", {"qwen35.ssm.group_count": 3}, "ssm.group_count"),
    ("granitemoehybrid", {"granitehybrid.ssm.inner_size": 96}, "not a multiple"),
    ("nemotron_h", {"nemotron_h_moe.feed_forward_length": [0, 32, 64]}, r"counts \[32, 64\]"),
    ("lfm2", {"lfm2.attention.sliding_window": 8}, "sliding_window"),
    (
        "lfm2",
        {"lfm2.shortconv.l_cache": 32, "blk.0.shortconv.conv.weight": _CONVOLUTION},
        "only matrices",
    ),
]


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        *(pytest.param(*own, id=own[2]) for own in REFUSED),
        *(pytest.param(*own, id=own[2], marks=pytest.mark.slow) for own in SLOWLY_REFUSED),
    ],
)
def test_what_would_be_served_wrongly_is_refused_by_name(tmp_path, family, changes, cause):
    file = contents(family)
    for key, value in changes.items():
        changed = file.tensors if key.endswith((".weight", ".bias")) else file.metadata
        changed.pop(key) if value is None else changed.update({key: value})
    with pytest.raises(StartupError, match=f"model.gguf.*{cause}"):
        found(file.write(tmp_path / "model.gguf"))


@pytest.mark.slow
@pytest.mark.parametrize("value", [0.5, 0, np.nan, -np.inf])
def test_a_state_that_would_not_decay_is_refused_at_start(tmp_path, value):
    file = contents("granitemoehybrid")
    file.tensors["blk.0.ssm_a"].data[1] = value
    with pytest.raises(StartupError, match=r"model\.gguf is damaged: the ssm_a .* not negative"):
        load_decoder(file.write(tmp_path / "model.gguf"))


@pytest.mark.parametrize(("kind", "at"), [("Q8_0", 0), ("Q4_1", 1), ("F16", 5)])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_scale_or_weight_that_is_not_finite_is_refused_at_start(tmp_path, kind, at, value):
    file = tiny_gguf("llama", (kind,), num_hidden_layers=1).text
    file.tensors["blk.0.ffn_up.weight"].data.view(np.float16)[7, at] = value
    with pytest.raises(StartupError, match=r"model\.gguf is damaged: .*up_proj.* not finite"):
        load_decoder(file.write(tmp_path / "model.gguf"))


def test_an_unknown_option_that_is_off_is_accepted(tmp_path):
    file = contents()
    file.metadata |= {"llama.final_logit_softcapping": 0.0, "general.new_key": "anything"}
    assert found(file.write(tmp_path / "model.gguf")).has_weights()


def test_parts_must_all_be_there_and_of_one_model(tmp_path):
    first = contents().write(tmp_path / "model.gguf", tensors_per_part=6)
    _, second, third = sorted(tmp_path.iterdir())
    other = contents("qwen3").write(tmp_path / "other" / "model.gguf", tensors_per_part=12)
    second.unlink()
    with pytest.raises(StartupError, match=f"{second.name} is missing"):
        found(first)
    second.write_bytes(third.read_bytes())
    with pytest.raises(StartupError, match=f"{second.name} has split.no 2"):
        found(first)
    second.write_bytes(other.with_name(second.name).read_bytes())
    with pytest.raises(StartupError, match="not of one model"):
        found(first)


def test_a_file_that_is_replaced_after_its_header_was_read_is_not_read(tmp_path):
    path = contents().write(tmp_path / "model.gguf")
    file = GgufFile(found(path).gguf, path)
    file.read("model.norm.weight", None)
    contents("qwen3").write(path)
    with pytest.raises(StartupError, match="overwritten"):
        file.read("model.norm.weight", None)


def mutations(data, header_bytes, count):
    """Changes a few bytes at a time, anywhere but in the tokens' own texts and types."""
    chance = random.Random(0)
    first, last = data.index(b"ggml.tokens") + 40, data.index(b"ggml.bos_token_id") - 40
    places = [*range(first), *range(last, header_bytes)]
    # Most bytes are letters of names. Counts, types and sizes have zeros beside them.
    places += 4 * [at for at in places if 0 in data[at : at + 2]]
    for _ in range(count):
        changed = bytearray(data)
        for at in chance.sample(places, chance.choice((1, 1, 2))):
            new = chance.choice((b"\0", b"\1", b"\xff" * 4, HUGE, *[chance.randbytes(1)] * 3))
            changed[at : at + len(new)] = new
        yield changed


@pytest.mark.parametrize(
    ("family", "count"),
    [
        ("llama", 150),
        *(
            pytest.param(family, 1500, marks=pytest.mark.slow)
            for family in ("qwen2", "gpt2", "gpt_neox", "qwen3_moe", "granite", "deepseek_v3")
        ),
    ],
)
def test_a_fuzzed_header_is_served_or_refused_quickly_and_in_little_memory(tmp_path, family, count):
    path, refused = contents(family).write(tmp_path / "model.gguf"), 0
    assert found(path).tokenizer_json
    header_bytes = next(iter(read_header(LocalFile(path)).tensors.values())).offset
    tracemalloc.start()
    try:
        for data in mutations(path.read_bytes(), header_bytes, count):
            path.write_bytes(data)
            began = time.thread_time()
            try:
                files = found(path)
                assert files.json("generation_config.json")
                spec = files.gguf.spec
                assert len(tensor_names(spec)) >= len(files.gguf.views)
                rope_table(spec.mixers[0].rope, spec.mixers[0].rope_dim, 1)
                files.read("tokenizer.json")
            except StartupError:
                refused += 1
            assert time.thread_time() - began < 2
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()
    assert count / 2 < refused < count
