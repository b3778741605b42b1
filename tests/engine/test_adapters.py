"""LoRA in the decoder: it matches peft, and no company changes a bit."""

import json
from functools import cache

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from common.engine.core.chunk import ScheduledChunk
from common.engine.ops.reference import TorchOps
from common.model.adapters import AdapterError, open_adapter
from tests.engine.decoders import (
    KERNELS,
    load_decoder,
    native_ops,
    random_tokens,
    rms,
    same_bits,
    step,
)
from tests.tiny_adapters import peft_logits, save_adapter
from tests.tiny_families import save_tiny

TOKENS = random_tokens(600)  # transformers chooses Phi's rope by the length of the whole text
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
# Between them these have separate, fused, transposed, interleaved and gated projections.
TARGETS = {
    **dict.fromkeys(["llama", "phi3", "gpt2", "gpt_neox", "gemma3_text"], "all-linear"),
    **dict.fromkeys(["qwen3_5_text", "lfm2"], "all-linear"),
    "mixtral": ATTENTION,
}


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    """Makes a tiny model's folder, and an adapter's."""

    @cache
    def base(family):
        return save_tiny(family, tmp_path_factory.mktemp(family))

    def make(family="llama", **options):
        options = {"target_modules": TARGETS.get(family, ATTENTION)} | options
        return base(family), save_adapter(base(family), tmp_path_factory.mktemp("lora"), **options)

    return make


def chunk(adapter, start=0, end=32, place=0, logits=None):
    pages = list(range(16 * place, 16 * place + 16))
    wanted = end - start if logits is None else logits
    return ScheduledChunk(TOKENS[start:end], start, pages, wanted, adapter=adapter)


def check_against_peft(decoder, model, folder, tolerance):
    adapter = decoder.adapters.load(open_adapter(folder))
    expected = peft_logits(model, folder, TOKENS)[:32]
    found, base = (
        np.median(rms(step(decoder, [chunk(own)]) - expected) / rms(expected))
        for own in (adapter, None)
    )
    assert found < tolerance and base > 4 * tolerance


@pytest.mark.parametrize("family", TARGETS)
def test_logits_are_pefts(adapted, family):
    model, folder = adapted(family, lora_alpha=16)  # a scale of 2 rounds no weight
    check_against_peft(load_decoder(model), model, folder, 0.025)
    check_against_peft(load_decoder(model, TorchOps("float32", 1)), model, folder, 1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "r": 5, "lora_alpha": 4},
        {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1], "r": 40},
        {"rank_pattern": {"k_proj": 3, "0.mlp.down_proj": 17}, "alpha_pattern": {"[qv]_proj": 2}},
    ],
    ids=str,
)
def test_options_are_followed(adapted, options):
    model, folder = adapted(**options)
    check_against_peft(load_decoder(model, TorchOps("float32", 1)), model, folder, 0.008)


def test_an_adapter_that_is_not_yet_trained_changes_no_bit(adapted):
    model, folder = adapted()
    tensors = load_file(path := folder / "adapter_model.safetensors")
    save_file({key: own * ("lora_A" in key) for key, own in tensors.items()}, path)
    adapter = (decoder := load_decoder(model)).adapters.load(open_adapter(folder))
    assert same_bits(step(decoder, [chunk(adapter)]), step(decoder, [chunk(None)]))


def test_a_quantised_base_takes_the_same_adapter(adapted):
    model, folder = adapted()
    check_against_peft(load_decoder(model, quantization="q8_0"), model, folder, 0.06)


def check_company(alone, busy, folders):
    """Three sequences, of two adapters and of none. Returns their last logits."""
    stored = list(map(open_adapter, folders))
    expected = [
        step(alone, [chunk(own, 0, 70, logits=1)])[0]
        for own in (*map(alone.adapters.load, stored), None)
    ]
    adapters, starts = [*map(busy.adapters.load, stored), None], [0, 0, 0]
    for order, ends in (
        ((0, 1, 2), (1, 40, 17)),
        ((2, 0, 1), (66, 43, 18)),
        ((1, 2, 0), (69, 69, 69)),
        ((0, 2, 1), (70, 70, 70)),
    ):
        chunks = [chunk(adapters[at], starts[at], ends[at], at, 1) for at in order]
        found, starts = step(busy, chunks), ends
    assert same_bits(found, np.array(expected)[list(order)])
    assert len({own.tobytes() for own in expected}) == 3
    return np.array(expected)


@pytest.mark.parametrize(
    ("family", "quantization"), [("llama", None), ("llama", "q4_0"), ("gpt_neox", None)]
)
def test_company_chunks_threads_and_kernels_change_no_bit(adapted, family, quantization):
    (model, first), (_, second) = adapted(family), adapted(family, seed=1, r=20)
    alone = load_decoder(model, quantization=quantization)
    for kernels in KERNELS:
        busy = load_decoder(model, native_ops(kernels, 3), quantization=quantization)
        check_company(alone, busy, (first, second))


def edited(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"use_dora": True}, "use_dora is not supported"),
        ({"bias": "all"}, "bias is not supported"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save is not supported"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is not supported"),
        ({"use_what_comes_next": 3}, "use_what_comes_next is not supported"),
        ({"peft_type": "IA3"}, "peft_type is IA3"),
        ({"r": 4}, "but a rank of 4"),
        ({"alpha_pattern": {"(": 1}}, "lora_alpha or alpha_pattern is not valid"),
        ({"use_rslora": "false"}, "use_rslora must be true or false"),
        ({"lora_alpha": 10**400}, "lora_alpha or alpha_pattern is not valid"),
        ({"lora_alpha": None}, "lora_alpha or alpha_pattern is not valid"),
    ],
)
def test_an_option_that_is_not_followed_is_refused_by_name(adapted, changes, said):
    with pytest.raises(AdapterError, match=said):
        open_adapter(edited(adapted()[1], **changes))


def test_damaged_files_are_refused_with_their_cause(adapted):
    path = (folder := adapted()[1]) / "adapter_model.safetensors"
    tensors = load_file(path)
    key = min(tensors)
    for changed, said in (
        (tensors | {key: tensors[key] * np.nan}, "not finite"),
        (tensors | {key: tensors[key].astype(np.int8)}, "is I8"),
        ({name: own for name, own in tensors.items() if name != key}, "needs two matrices"),
        (tensors | {"base_model.model.lm_head.weight": tensors[key]}, "not a LoRA matrix"),
        (
            tensors | {name.replace("model.layers", "layers"): tensors[name] for name in tensors},
            "adapted twice",
        ),
        ({}, "has no tensors"),
    ):
        save_file(changed, path)
        with pytest.raises(AdapterError, match=said):
            open_adapter(folder)
    save_file(tensors, path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(AdapterError, match="is damaged"):
        open_adapter(folder)
    path.unlink()
    with pytest.raises(AdapterError, match=r"cannot read adapter_model\.safetensors"):
        open_adapter(folder)


def test_a_scale_that_overflows_is_refused(adapted):
    model, folder = adapted()
    with pytest.raises(AdapterError, match="overflow bfloat16"):
        load_decoder(model).adapters.load(open_adapter(edited(folder, lora_alpha=1e300)))


def test_the_digest_covers_weights_and_scale_and_not_how_the_config_was_saved(adapted):
    digest = open_adapter(folder := adapted()[1]).digest
    path = edited(folder, lora_dropout=0.1, base_model_name_or_path="x") / "adapter_config.json"
    path.write_text(path.read_text().replace(", ", ",\r\n\r\n"), "utf-8-sig")
    assert open_adapter(folder).digest == digest != open_adapter(adapted(seed=1)[1]).digest
    path.write_text(path.read_text("utf-8-sig"))
    assert open_adapter(edited(folder, lora_alpha=13)).digest != digest


@pytest.mark.parametrize(
    ("family", "targets", "base", "said"),
    [
        ("llama", ["lm_head"], "llama", "it adapts lm_head, which is not"),
        ("deepseek_v3", ["kv_b_proj"], "deepseek_v3", r"it adapts layers\.0\.self_attn\.kv_b_proj"),
        ("gpt_oss", ATTENTION, "llama", "it was made for another model"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(adapted, family, targets, base, said):
    stored = open_adapter(adapted(family, target_modules=targets)[1])
    with pytest.raises(AdapterError, match=said):
        load_decoder(adapted(base)[0]).adapters.load(stored)
