"""What the log says of a refusal, and what happens when nobody reads it."""

import re
import subprocess
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest

import kvrelay
from tests.cluster.harness import KVRELAY, Cluster, as_flags, free_port, new_salt, wait_for

REFUSALS = {
    "temperature must be 0 or more, not -1.0": {"prompt": "Hi", "temperature": -1},
    "suffix is not supported": {"prompt": "Hi", "suffix": "private"},
    "forged line is not supported": {"prompt": "Hi", "forged\nline": 1},
    "the body is not valid JSON": b'{"private',
    "prompt is empty": {"prompt": ["Hi", ""]},
    "the model '...' is not served here; this is '...'": {"prompt": "Hi", "model": "private's"},
    "structured_outputs cannot be enforced": {
        "prompt": "Hi",
        "structured_outputs": {"regex": "private("},
    },
}


def lines_until_now(cluster):
    """Lines are written in order, so a later request's shows that the earlier ones are in."""
    cluster.http("/v1/completions", {}, {"X-Request-Id": (mark := new_salt())})
    wait_for(lambda: mark in cluster.process.log, "the log")
    return cluster.process.log.splitlines()


@pytest.mark.parametrize("reason", REFUSALS)
def test_refusal_is_logged_once_with_its_reason_and_none_of_its_text(cluster, reason):
    cluster.http("/v1/completions", REFUSALS[reason], {"X-Request-Id": (name := new_salt())})
    lines = lines_until_now(cluster)
    (line,) = [line for line in lines if name in line]
    assert line.endswith(f": {reason}")
    assert "private" not in "".join(lines)


def test_refusal_over_grpc_is_logged_with_its_reason(cluster):
    with pytest.raises(kvrelay.InvalidRequestError):
        cluster.client.generate("Hi", top_p=2, request_id=(name := new_salt()))
    with pytest.raises(kvrelay.InvalidRequestError):
        cluster.client.tokenize("Hi", tool_choice="required")
    generating, tokenizing, _ = [line for line in lines_until_now(cluster) if " router " in line][
        -3:
    ]
    assert re.search(f"{name}: .*invalid.*: top_p must be from 0 to 1", generating)
    assert "refused: tool_choice requires a call" in tokenizing


@contextmanager
def router_on_a_pipe(model):
    ports = {"port": free_port(), "grpc_port": free_port()}
    command = [*KVRELAY, "router", model, *as_flags(drain_delay=0, **ports)]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE) as popen,
        closing(Cluster(SimpleNamespace(popen=popen, log=""), **ports)) as router,
    ):
        try:
            wait_for(router.readiness, "the router")
            yield router, popen
        finally:
            popen.kill()


def overflow_log(router):
    """Returns how many requests it sent."""
    before, sent = router.counters("router")["dropped_log_lines"], 0
    with closing(router.connect()) as connection:
        while router.counters("router")["dropped_log_lines"] == before:
            assert sent < 5000
            for _ in range(100):
                body = b'{"%b": 1}' % ("\U0001f600" * 100).encode()
                connection.request("POST", "/v1/completions", body, {"X-Request-Id": "x" * 256})
                assert b"is not supported" in connection.getresponse().read()
            sent += 100
    return sent


def test_router_whose_log_nobody_reads_serves_counts_what_it_drops_and_can_stop(tiny_model):
    with router_on_a_pipe(tiny_model) as (router, popen):
        sent = overflow_log(router)
        dropped = router.counters("router")["dropped_log_lines"]
        assert re.search(rf"dropped_log_lines_total\S+ {dropped:.0f}", router.http("/metrics").text)
        written = 0
        while b"were dropped" not in (line := popen.stderr.readline()):
            written += b"is not supported" in line
        assert f" {dropped:,.0f} log lines".encode() in line
        assert written + dropped == sent
        overflow_log(router)
        popen.terminate()
        assert popen.wait(60) == 0
