"""Each kernel against the reference ops, on awkward shapes, and bit for bit against itself."""

from dataclasses import replace

import numpy as np
import pytest

from common.engine.core.chunk import ScheduledChunk
from common.engine.gpu.recurrent_trials import recurrent_trials
from common.engine.gpu.trials import attention_trials, other_trials
from common.engine.ops.cuda.attention import PagedAttention
from common.kv.layout import KvLayout
from common.model.spec import (
    ExpertsSpec,
    GatedDeltaSpec,
    LatentAttentionSpec,
    Mamba2Spec,
    RecurrenceSpec,
    Rope,
    Routing,
    ShortConvolutionSpec,
)
from tests.engine.decoders import native_ops, same_bits
from tests.gpu.checks import NOISE, assert_close, check, reference
from tests.gpu.devices import ON_CARD, SMALL_SPEC, cuda_ops, one_quick, pages_of, slow
from tests.specs import changed


@slow
@pytest.mark.parametrize(
    ("changes", "int8"),
    [
        ({"heads": 7, "head_dim": 24, "window": 1}, False),
        ({"heads": 2, "kv_heads": 2, "head_dim": 20, "rope": None}, False),
        ({"heads": 3, "head_dim": 80}, True),
        ({"head_dim": 80, "partial_rope": 20}, False),
        ({"heads": 4, "head_dim": 128}, False),
        ({"heads": 4, "head_dim": 128}, True),
        ({"heads": 1, "head_dim": 256}, False),
        ({"heads": 2, "head_dim": 256}, True),
        ({"heads": 2, "head_dim": 512}, False),
        ({"heads": 3, "head_dim": 24, "sinks": True}, False),
        ({"heads": 18, "head_dim": 8}, False),
        ({"mixer": LatentAttentionSpec(1, 512, 64, 8, 8, 0, False, Rope(1e4))}, False),
    ],
    ids=str,
)
def test_attention_is_right_and_the_same_for_streams_and_prompts(changes, int8):
    for trial in attention_trials(changed(SMALL_SPEC, **changes)):
        found = check(trial, int8=int8)
    ops = cuda_ops(int8=int8)
    ops.attention = ops.own_attention = PagedAttention(ops.device, one_shape=True)
    assert same_bits(trial.run(ops, [range(1), range(1, 2)]), found[:2])


@slow
@pytest.mark.parametrize(
    ("changes", "int8"),
    [
        ({"head_dim": 64, "sinks": True}, False),
        ({"head_dim": 64}, True),
        ({"head_dim": 256}, False),
    ],
    ids=str,
)
def test_attention_reads_the_window_groups_single_pages(changes, int8):
    spec = changed(SMALL_SPEC, window=50, keeps_only_windows=True, **changes)
    trial = attention_trials(replace(spec, layers=spec.layers * 2))[-1]
    assert trial.run.keywords["in_tail"]
    check(trial, int8=int8)


@pytest.mark.parametrize(
    "mixer",
    one_quick(
        ShortConvolutionSpec(21, 3),
        GatedDeltaSpec(4, 2, 18, 24, 4),
        Mamba2Spec(3, 1, 7, 80, 2),
        *[GatedDeltaSpec(32, 16, 128, 128, 4), Mamba2Spec(64, 8, 128, 64, 4)] * ON_CARD,
    ),
    ids=str,
)
def test_recurrent_kernels_have_the_native_ops_bits_in_any_steps(mixer):
    trials = list(recurrent_trials(changed(SMALL_SPEC, mixer=mixer)))
    assert len(trials) == 1 + isinstance(mixer, RecurrenceSpec)
    for trial in trials:
        assert same_bits(check(trial), trial.run(native_ops(), trial.steps))


def attended(ops, start, count, window, causal=True):
    layout, pages = KvLayout(1, 1, 64, "bfloat16"), pages_of(*range(9, -1, -1))
    stored, rope = ops.pages(layout, 160), ops.constant(np.float32([[1, 0]] * 2560))
    noise, out = NOISE.tensor("qkv", 2560, 256), ops.operand(count, 128)
    everything = ops.batch([ScheduledChunk([0] * (start + count), 0, pages, 0)])
    ops.rope_and_store(ops.constant(noise), rope, stored, 0, everything)
    batch = ops.batch([ScheduledChunk([0] * count, start, pages, 0)], causal=causal)
    ops.attend(ops.constant(noise[start:]), stored, 0, batch, 1.0, window, out)
    ops.to_rows(out, widened := ops.rows(count, 128), count)
    return ops.to_numpy(widened, count)


@pytest.mark.parametrize(
    ("start", "count", "window", "causal"),
    one_quick(
        (32, 33, 0, True),  # torch's own attention has gone wrong at lengths of 1 modulo 32
        (0, 1, 0, True),
        (0, 65, 1, True),
        (0, 129, 0, False),
        (1024, 1, 0, True),
        (2040, 9, 1030, True),
        (2016, 65, 1000, True),
        (1990, 130, 1095, True),
        (255, 130, 0, True),
        (2048, 1, 1, True),
    ),
)
def test_attention_at_the_edges_of_tiles_segments_and_windows(start, count, window, causal):
    expected = attended(reference(), start, count, window, causal)
    assert_close(attended(cuda_ops(), start, count, window, causal), expected)


@slow
def test_streams_beyond_the_room_for_their_segments_pass_for_prompts(monkeypatch):
    usual = attended(ops := cuda_ops(), 1030, 3, 0)
    monkeypatch.setattr("common.engine.ops.cuda.batch.MOST_PARTIALS", 5)
    (call,) = ops.batch([ScheduledChunk([0] * 3, 1030, pages_of(*range(5)), 0)]).calls
    assert call.partial_starts is None
    assert same_bits(attended(ops, 1030, 3, 0), usual)


@pytest.mark.parametrize(
    "changes",
    one_quick(
        {"hidden_size": 42, "qk_norm": True, "head_dim": 24},
        {"hidden_size": 4100, "centred": True, "activation": "gelu", "vocab_size": 50_257},
        {"activation": "gelu_erf", "kv_of": 0, "partial_rope": 8},
        {"feed_forward": ExpertsSpec(5, 0, Routing(2))},
        {"feed_forward": ExpertsSpec(6, 0, Routing(1, normalize=False, scale=2.5))},
        {"feed_forward": ExpertsSpec(12, 0, Routing(3, groups=4, groups_per_token=2))},
        {
            "feed_forward": ExpertsSpec(
                12, 0, Routing(3, sigmoid=True, groups=3, groups_per_token=2)
            )
        },
        {"mixer": LatentAttentionSpec(1, 64, 32, 8, 8, 0, False, None), "learned_positions": True},
    ),
    ids=str,
)
def test_norms_activations_experts_and_sampling(changes):
    for trial in other_trials(changed(SMALL_SPEC, **changes)):
        check(trial)
