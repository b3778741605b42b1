"""A worker may be several processes, and no reply shows it."""

import json
import os
import re
import shutil
import signal
import sys
from itertools import product
from pathlib import Path

import psutil
import pytest

from common.model.lookup import find_model
from tests.cluster.corpus_checks import assert_only_recompute_works
from tests.cluster.harness import (
    HOST,
    KVRELAY,
    SAMPLED,
    as_flags,
    bits,
    free_port,
    run,
    tokens,
    wait_for,
)
from tests.cluster.one_process import SPLIT, assert_replies_as_one_process_does
from tests.pictures import chat, noise

CUTS = {
    "3-feeds-2": {
        "prefill_pipeline_parallel_size": 3,
        "decode_pipeline_parallel_size": 2,
        "overlap_tokens": 4,
    },
    "2-feeds-3-without-overlap": {
        "prefill_pipeline_parallel_size": 2,
        "decode_pipeline_parallel_size": 3,
        "overlap_tokens": 0,
    },
    "columns-feed-plain": {"prefill_tensor_parallel_size": 2},
    "plain-feeds-columns": {"decode_tensor_parallel_size": 2},
}
# Each of these has a layer or a cache group that is cut in a way of its own.
_NEWER = [
    *((family, "3-feeds-2") for family in ("gpt_oss", "qwen3_next", "nemotron_h")),
    *((family, "columns-feed-plain") for family in ("gemma4_text", "minimax_m2", "qwen3_next")),
    *((family, "plain-feeds-columns") for family in ("gpt_oss", "nemotron_h", "lfm2")),
]
# Each rank costs seconds to start, so `make test` has these and `make test-slow` the rest.
_QUICK = {("qwen3_next", "3-feeds-2"), ("mixtral", "plain-feeds-columns")}


@pytest.mark.parametrize(
    ("family", "cut"),
    [
        pytest.param(family, cut, marks=() if (family, cut) in _QUICK else pytest.mark.slow)
        for family, cut in (*product(("llama", "gpt2", "mixtral"), CUTS), *_NEWER)
    ],
)
def test_shards_reply_as_one_process_does(launch, family_model, family, cut):
    cluster = launch.serve(folder := family_model(family), **SPLIT | CUTS[cut])
    assert_replies_as_one_process_does(cluster, folder)
    assert sorted(w["role"] for w in cluster.workers()) == ["decode", "prefill", "router", "store"]
    reason = "this model has no" if family == "gpt2" else "(a sharded|some of this model's layers)"
    assert_only_recompute_works(cluster, reason)
    for rank in _ranks(cluster):
        listening = [own.laddr.port for own in rank.net_connections() if own.status == "LISTEN"]
        assert listening == [int(rank.environ()["KVRELAY_GRPC_PORT"])], "a port needs no token"

    def experts_by_rank():
        loads = [own for own in cluster.worker("decode")["expert_loads"] if own["layer"] == 0]
        return {own["rank"]: [int(count) > 0 for count in own["tokens"]] for own in loads}

    if (family, cut) == ("mixtral", "plain-feeds-columns"):
        expected = {0: [True] * 2 + [False] * 3, 1: [False] * 2 + [True] * 3}
        wait_for(lambda: experts_by_rank() == expected, "each rank's experts in status", 10)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("granitemoe", {"tensor_parallel_size": 2, "kv_cache_dtype": "int8", "speculate": "ngram"}),
        ("qwen3_moe", {"tensor_parallel_size": 2}),
        ("deepseek_v3", {}),
    ],
)
def test_stages_combine_with_the_other_features(launch, family_model, family, settings):
    folder = family_model(family)
    cluster = launch.serve(folder, pipeline_parallel_size=2, overlap_tokens=4, **SPLIT | settings)
    narrow = {"suppress_tokens": range(4, 258)}
    assert_replies_as_one_process_does(cluster, folder, int8="kv_cache_dtype" in settings, **narrow)


@pytest.mark.slow
def test_shards_see_pictures_as_one_process_does(launch, family_model):
    folder, messages = family_model("idefics3"), chat("Look: ", noise(), noise(20, 90), "?")
    cluster = launch.serve(folder, pipeline_parallel_size=2, overlap_tokens=4)
    replies = [own.client.generate(messages, **SAMPLED) for own in (cluster, launch.serve(folder))]
    assert bits(replies[0]) == bits(replies[1])
    cluster.assert_untroubled()


def _ranks(cluster):
    children = psutil.Process(cluster.process.popen.pid).children()
    decoders = [child for child in children if "decode" in child.cmdline()]
    return sorted(decoders, key=lambda child: child.environ().get("KVRELAY_RANK", "0"))


@pytest.mark.parametrize(
    ("rank", "fault"),
    [
        (1, signal.SIGKILL),
        pytest.param(0, signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param(1, signal.SIGSTOP, marks=pytest.mark.slow),
        pytest.param(1, signal.SIGTERM, marks=pytest.mark.slow),
    ],
)
def test_group_that_loses_a_rank_is_restarted_whole_and_its_reply_goes_on(
    launch, cluster, tiny_model, tmp_path, rank, fault
):
    (plan := tmp_path / "plan.json").write_text(
        run("plan", tiny_model, "--memory", "1GiB,2GiB", "--json").stdout
    )
    assert [shard["end_layer"] for shard in json.loads(plan.read_text())["shards"]] == [1, 3]
    sharded = launch.serve(plan=plan, prefill_workers=0, queue_timeout=120, watchdog_timeout=4)
    prompt, options = tokens(200), SAMPLED | {"max_tokens": 1500}
    ranks = _ranks(sharded)
    for number, chunk in enumerate(sharded.client.stream(prompt, **options)):
        if number == 100:
            os.kill(ranks[rank].pid, fault)
        reply = chunk.reply
    assert bits(reply) == bits(cluster.client.generate(prompt, **options))
    # With nobody to hand over to, a group that is asked to stop finishes its replies first.
    assert reply.trace.resumes == (fault != signal.SIGTERM)
    wait_for(lambda: not any(own.is_running() for own in ranks), "the old ranks to end")
    sharded.wait_until_ready(processes=3)
    assert len(_ranks(sharded)) == 2
    assert "Traceback" not in sharded.process.log


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ({"tensor_parallel_size": 3}, "--tensor-parallel-size 3 does not divide this model's 2 KV"),
        ({"pipeline_parallel_size": 4}, "exceeds this model's 3 layers"),
        ({"pipeline_parallel_size": 2, "rank": 1}, "needs --group-address"),
        ({"pipeline_parallel_size": 2, "group_timeout": 1}, "rank 1 did not join within 1 s"),
    ],
)
def test_group_that_cannot_form_says_why(tiny_model, tmp_path, flags, problem):
    flags = as_flags(grpc_port=free_port(), cache_dir=tmp_path, kv_cache_memory="8MiB", **flags)
    result = run("decode", tiny_model, *flags)
    assert (result.returncode, problem in result.stderr.splitlines()[-1]) == (1, True), (
        result.stderr
    )


@pytest.mark.slow
def test_rank_with_other_settings_is_refused_by_name(launch, tiny_model):
    port, shared = free_port(), {"pipeline_parallel_size": 2, "kv_cache_memory": "8MiB"}
    launch.start(*KVRELAY, "decode", tiny_model, *as_flags(grpc_port=port, **shared))
    own = {"rank": 1, "group_address": f"{HOST}:{port}", "max_model_len": 99}
    other = launch.start(
        *KVRELAY, "decode", tiny_model, *as_flags(grpc_port=free_port(), **shared | own)
    )
    assert other.popen.wait(120) == 1
    assert "rank 1 differs from rank 0 in --max-model-len" in other.log


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.skipif(sys.platform != "linux", reason="reads each process's peak from /proc")
def test_each_of_two_real_shards_peaks_at_little_over_half_the_weights(
    launch, tiny_model, tmp_path
):
    def peaks(model):
        settings = {"prefill_workers": 0, "store_nodes": 0, "kv_cache_memory": "32MiB"}
        cluster = launch.serve(model, pipeline_parallel_size=2, cache_dir=tmp_path, **settings)
        cluster.client.generate(tokens(600), max_tokens=8)
        texts = [Path(f"/proc/{rank.pid}/status").read_text() for rank in _ranks(cluster)]
        return [1024 * int(re.search(r"VmHWM:\s*(\d+)", text)[1]) for text in texts]

    name, bare = "ibm-granite/granite-3.1-1b-a400m-instruct", min(peaks(tiny_model))
    whole = sum(path.stat().st_size for path in find_model(name, None, weights=True).weight_files())
    shares = [(peak - bare) / whole for peak in peaks(name)]
    plan = json.loads(run("plan", name, "--pipeline-parallel-size", 2, "--json").stdout)
    predicted = sorted(shard["weight_bytes"] for shard in plan["shards"])
    packed = sorted(path.stat().st_size for path in tmp_path.glob("weights/*.packed"))[-2:]
    shutil.rmtree(tmp_path / "weights")
    print(f"\npeaks above the bare process: {shares}; predicted {predicted}, loaded {packed}")
    assert all(0.45 < share <= 0.6 for share in shares)
    assert predicted == pytest.approx(packed, rel=0.02)
