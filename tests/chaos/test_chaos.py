"""A short run of `make chaos`."""

import asyncio
import random

from tests.chaos.faults import Fault, plan
from tests.chaos.fleet import ROLES
from tests.chaos.run import run_chaos
from tests.cluster.harness import TRANSPORTS, Launcher
from tests.tiny_models import save_tiny_llama

SHORT_PLAN = [
    ("kill", "decode"),
    ("replace-adapter", "router"),
    ("pause", "store"),
    ("corrupt-memory", "store"),
    ("update", "router"),
    ("kill", "router"),
    ("kill", "prefill"),
    ("freeze", "prefill"),
    ("kill", "redis"),
    ("unload-adapter", "router"),
    ("terminate", "store"),
    ("update", "router"),
    ("terminate", "decode"),
    ("kill", "store"),
    ("corrupt-disk", "store"),
]


def test_no_fault_changes_a_reply(tmp_path, program):
    faults = [Fault(*card, seed) for seed, card in enumerate(SHORT_PLAN)]
    with Launcher(
        tmp_path, tmp_path / "packed", save_tiny_llama(tmp_path / "tiny"), ttft_target_ms=None
    ) as launcher:
        redis = program("redis-server")
        outcome = asyncio.run(run_chaos(launcher, redis, 100, faults, 1, TRANSPORTS, versions=2))
    print(outcome)
    assert not outcome.problems
    assert outcome.counts["replies"] >= 100 and outcome.counts["adapted"] >= 20


def test_full_plan_does_everything_to_everyone():
    cards = {(fault.kind, fault.role) for fault in plan(100, random.Random(1))}
    kinds = ("kill", "terminate", "pause", "freeze")
    assert cards >= {(kind, role) for kind in kinds for role in ROLES}
