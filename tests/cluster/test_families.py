"""Every family goes through prefill, the store and decode, and no bit changes on the way."""

import pytest

from common.model.families import FAMILIES
from tests.cluster.corpus_checks import assert_only_recompute_works, assert_reuse_is_right
from tests.cluster.harness import tokens
from tests.cluster.one_process import SPLIT, assert_replies_as_one_process_does

# Each of these moves, counts or computes something of its own. `make test-slow` has the rest.
_DISTINCT = {("deepseek_v3", "auto"), ("granitemoe", "int8"), ("gpt2", "auto")}
_VARIANTS = [(family, "auto") for family in FAMILIES] + [("granitemoe", "int8"), ("gpt2", "int8")]


@pytest.mark.parametrize(
    ("family", "dtype"),
    [pytest.param(*own, marks=() if own in _DISTINCT else pytest.mark.slow) for own in _VARIANTS],
)
def test_family_replies_as_one_process_does(launch, family_model, family, dtype):
    folder = family_model(family)
    cluster = launch.serve(folder, kv_cache_dtype=dtype, **SPLIT)

    cluster.client.generate(tokens(17), max_tokens=1)
    moved = cluster.counters("store")["pulled_bytes"]
    per_token_and_layer = {
        ("deepseek_v3", "auto"): 2 * (64 + 32),  # the latent alone
        ("granitemoe", "int8"): 2 * 2 * (16 + 2),  # K and V of two heads, each with a scale
    }
    if (family, dtype) in per_token_and_layer:
        assert moved == 16 * 3 * per_token_and_layer[family, dtype]
    if family == "granitemoe":
        loads = cluster.worker("decode")["expert_loads"]
        assert [(load["layer"], len(load["tokens"])) for load in loads] == [
            (n, 20) for n in range(3)
        ]

    assert_replies_as_one_process_does(cluster, folder, int8=dtype == "int8")
    if family == "gpt2":
        assert_only_recompute_works(cluster, "this model has no rotary")
    elif cluster.worker("decode").get("cannot_encode"):
        assert_only_recompute_works(cluster, "some of this model's layers")
    else:
        assert_reuse_is_right(cluster)
