"""`kvrelay simulate`, on made-up hardware whose results can be worked out by hand."""

import json
import math
import random
from dataclasses import replace

import pytest

from common.cluster.pace import Pace
from common.cluster.placement import Policy
from common.cluster.settings import ModelSettings
from common.machine.step_time import Speed, StepTime
from kvrelay.protocol.json_forms import read_status
from kvrelay.v1.cluster_pb2 import StatusResponse, WorkerStatus
from kvrelay_cli.bench.settings import Targets
from kvrelay_cli.bench.workload import Request
from kvrelay_cli.simulate.cluster import Setup
from kvrelay_cli.simulate.hardware import Hardware, WorkerKind, stated
from kvrelay_cli.simulate.replay import repeated, replay
from kvrelay_cli.simulate.search import Load, fewest_workers, search
from tests.cluster.harness import REAL_MODEL, run

COSTS = StepTime(step=0.01, token=1e-3, sample=0, pair=0, read=0)
KIND = WorkerKind(Speed(COSTS, COSTS), step_tokens=256, kv_tokens=32_000, sequences=64)
HARDWARE = Hardware("made-up", KIND, KIND, context=4096, kv_bytes_per_token=1000)
TARGETS = Targets(ttft_ms=2000, itl_ms=100)


def cluster_of(prefill, decode, /, *, is_adaptive=True, gap_target=0.1, **changes):
    hardware = replace(HARDWARE, **changes)
    return Setup(hardware, prefill, decode, Policy(is_adaptive, 2.0), gap_target)


def evenly(count, input_len, output_len, **more):
    return [Request(at, input_len, output_len, **more) for at in range(count)]


def goodput(cluster, requests):
    return search(Load(requests, TARGETS, len(requests)), cluster).goodput.at_least or 0


def test_lone_request_takes_its_steps_and_what_the_link_adds():
    def latencies(cluster):
        result = replay(cluster, evenly(2, 513, 5), 0.01, Targets(1e9, 1e9))
        return round(result.ttft_p90_ms), round(result.itl_p90_ms)

    assert latencies(cluster_of(0, 1)) == (3 * 10 + 513, 11)
    assert latencies(cluster_of(1, 1)) == (3 * 10 + 513 + 5, 11)
    assert latencies(cluster_of(1, 1, link_bytes_per_second=256_000)) == (2000 + 5 + 11, 11)


def test_goodput_is_the_rate_that_fills_the_workers():
    requests = evenly(300, 256, 1)
    assert goodput(cluster_of(0, 1), requests) == pytest.approx(1 / 0.266, rel=0.06)
    assert goodput(cluster_of(0, 2), requests) == pytest.approx(2 / 0.266, rel=0.1)
    shared = goodput(cluster_of(0, 2, shares_cores=True), requests)
    assert shared == pytest.approx(1 / 0.266, rel=0.06)


def test_cached_prefix_is_not_computed_again_until_the_store_has_dropped_it():
    requests = [Request(at, 1025, 1, (at % 40,), 1024) for at in range(600)]
    small = replace(KIND, kv_tokens=4096)

    def ttft_ms(stored_prompts):
        cluster = cluster_of(
            1, 1, prefill=small, decode=small, store_bytes=stored_prompts * 1_024_000
        )
        return replay(cluster, requests, 0.5, TARGETS).ttft_p90_ms

    assert ttft_ms(40) < 20 < 1000 < ttft_ms(30)


def test_repeated_trace_keeps_its_rate_and_shares_no_prefix_between_passes():
    requests = repeated(evenly(3, 20, 1, pieces=(7,), piece_len=16), 7)
    assert [own.at for own in requests] == list(range(7))
    assert len({own.pieces for own in requests}) == 3


@pytest.mark.parametrize(
    ("prefill", "requests"),
    [(1, evenly(150, 600, 4)), (3, evenly(200, 20, 100))],
    ids=["too few prefill", "too few decode"],
)
def test_adaptive_roles_make_up_for_a_wrong_split(prefill, requests):
    kind = replace(KIND, sequences=8)

    def rate(**roles):
        return goodput(
            cluster_of(prefill, 4 - prefill, prefill=kind, decode=kind, **roles), requests
        )

    assert rate() > 2 * rate(is_adaptive=False)


def test_whole_steps_break_the_gap_target_where_timed_ones_keep_it():
    def misses(gap_target):
        return replay(
            cluster_of(0, 1, gap_target=gap_target), evenly(50, 300, 99), 1, TARGETS
        ).misses

    assert (misses(0.1), list(misses(math.inf))) == ({}, ["slow_token_gap"])


@pytest.mark.parametrize("seed", range(12))
def test_every_request_ends_however_cramped_the_workers(seed):
    rng, at, requests = random.Random(seed), 0.0, []
    for _ in range(120):
        at += rng.expovariate(1)
        lengths = rng.choice((1, 16, 17, 300, 500)), rng.choice((1, 2, 140))
        requests.append(Request(at, *lengths, (rng.randrange(4),), rng.choice((0, 256))))
    kind = replace(KIND, kv_tokens=640, sequences=rng.choice((1, 4, 64)))
    shape = {"prefill": kind, "decode": kind, "shares_cores": seed % 2}
    cluster = cluster_of(rng.randrange(3), rng.randrange(1, 3), **shape)
    assert replay(cluster, requests, rng.choice((2, 50)), Targets(1e9, 1e9)).passed


def test_fewest_workers_are_those_that_the_arithmetic_needs():
    load = Load(evenly(10, 256, 1), TARGETS, 800)
    assert fewest_workers(load, cluster_of(0, 1), 10.5) == 3


@pytest.fixture
def files(tmp_path):
    pace = Pace(KIND.speed, 256, 0.2).to_proto()
    worker = WorkerStatus(id="decode-1", role="decode", state="ready", model="$made^up$", pace=pace)
    worker.kv_tokens_total, worker.kv_bytes_total = 32_000, 32e6
    worker.max_model_len, worker.max_num_seqs = 4096, 64
    status = json.dumps(read_status(StatusResponse(workers=[worker])), indent=2)
    (tmp_path / "status.json").write_text(status)
    rows = (f"2024-01-01 00:00:{second:02},256,2" for second in range(40))
    (tmp_path / "trace.csv").write_text(
        "\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows])
    )
    return tmp_path


def simulate(folder, *flags):
    return run("simulate", "--trace", "trace.csv", "--num-prompts", 300, *flags, cwd=folder)


def test_command_sizes_a_cluster_from_a_status_as_powershell_saves_it(files):
    status = files / "status.json"
    status.write_text(status.read_text(), encoding="utf-16", newline="\r\n")
    done = simulate(files, "--status", status, "--request-rate", 5, "--json", "--plot", "a.svg")
    assert "Workers needed for 5 requests a second: 2." in done.stderr
    splits = json.loads(done.stdout)["splits"]
    assert [(own["prefill_workers"], own["decode_workers"]) for own in splits] == [(0, 2), (1, 1)]
    assert all(5 < own["goodput"]["at_least"] < 8 for own in splits)
    assert "$made^up$" in (files / "a.svg").read_text()


def test_data_sheet_gives_step_times_by_the_models_size():
    hardware = stated(ModelSettings(REAL_MODEL), flops=1e12, bandwidth=1e11, memory=10**9)
    costs, head = hardware.decode.speed.alone, 49_152 * 576
    assert costs.token == pytest.approx(2 * (134.5e6 - head) / 0.6e12, rel=0.01)
    assert costs.sample == pytest.approx(2 * head / 0.6e12)
    assert costs.step == pytest.approx(2 * 134.5e6 / 0.8e11, rel=0.01)
    assert hardware.kv_bytes_per_token == 30 * 2 * 3 * 64 * 2
    assert hardware.decode.kv_tokens == pytest.approx((0.9e9 - 269e6) / 23_040, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--status", "trace.csv"), "is not the output of `kvrelay status --json`"),
        (("--tflops", "300"), "--memory-bandwidth"),
        (("--tflops", "1", "--memory-bandwidth", "1", "--memory", "1MiB"), "no room for KV"),
        (("--status", "status.json", "--workers", "2", "--prefill-workers", "2"), "from 0 to 1"),
        (("--status", "status.json", "--cores", "shared"), "--cores own"),
        (("--status", "status.json", "--ttft-target-ms", "100"), "not even"),
    ],
)
def test_command_names_what_is_wrong(files, flags, cause):
    done = simulate(files, *flags)
    assert (done.returncode, cause in done.stderr, "Traceback" in done.stderr) == (1, True, False)
