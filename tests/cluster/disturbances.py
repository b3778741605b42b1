"""Replies that are disturbed on their way, and the undisturbed ones that they must equal."""

import os
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.cluster.harness import SAMPLED, bits, new_salt, tokens, wait_for

LONG_REPLY = SAMPLED | {"max_tokens": 3000, "logprobs": 0}
# Its hand-off lasts long enough for a test to break into it.
LONG_PROMPT = tokens(16_000, seed=1)
_INSIDE = {"PYTHONPATH": str(Path(__file__).parent / "sabotage")}
# Routers weigh workers by their timed steps, which on a busy machine differ several times over.
# So a test of how work is divided starts its workers with this, and they all report one speed.
EQUAL_SPEEDS = _INSIDE | {"EQUAL_SPEEDS": "1"}


def undisturbed_bits(cluster, prompt, options):
    return bits(cluster.client.generate(prompt, cache_salt=new_salt(), **options))


def breakable(fault):
    return _INSIDE | {"SABOTAGE": fault}


def sabotage(cluster, *workers):
    before = cluster.process.log.count("sabotaged")
    for worker in workers:
        os.kill(worker["pid"], signal.SIGUSR1)
    wait_for(lambda: cluster.process.log.count("sabotaged") == before + len(workers), "the fault")


@contextmanager
def frozen(*workers):
    for worker in workers:
        os.kill(worker["pid"], signal.SIGSTOP)
    try:
        yield
    finally:
        for worker in workers:
            os.kill(worker["pid"], signal.SIGCONT)


def has_exited(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def busy_decode(cluster):
    (busy,) = [worker for worker in cluster.workers("decode") if worker["active_requests"]]
    return busy


def reply_despite(cluster, disturb):
    """Calls `disturb` with the decode worker that has the reply. Returns it, and the trace."""
    prompt = tokens(500)
    expected = undisturbed_bits(cluster, prompt, LONG_REPLY)
    cluster.wait_until_idle()
    chunks = cluster.client.stream(prompt, **LONG_REPLY)
    next(chunks)
    disturb(worker := busy_decode(cluster))
    *_, last = chunks
    assert bits(last.reply) == expected
    return worker, last.reply.trace
