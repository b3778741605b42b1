"""A reply whose worker falls silent is started on a spare too."""

import json
import time
from collections import Counter
from contextlib import ExitStack, closing

import pytest

from tests.cluster.disturbances import LONG_REPLY, breakable, frozen, sabotage, undisturbed_bits
from tests.cluster.harness import ENDLESS, at_once, bits, tokens, wait_for

PROMPT = tokens(500, seed=2)


@pytest.fixture(scope="module")
def shared_pair(module_launch):
    """The default roles, so the prefill worker is the spare."""
    return module_launch.serve(env=breakable("hedges are hindered"))


@pytest.fixture
def pair(shared_pair):
    yield shared_pair.wait_until_ready(processes=4)
    shared_pair.wait_until_ready(processes=4).wait_until_idle()
    assert "Traceback" not in shared_pair.process.log


@pytest.fixture(scope="module")
def expected(shared_pair):
    return undisturbed_bits(shared_pair, PROMPT, LONG_REPLY)


def hedges(cluster):
    counters = cluster.counters("router").items()
    return Counter({name[7:]: n for name, n in counters if name.startswith("hedges.")})


def test_busy_workers_get_no_hedge(pair):
    """Long prompts, long steps and many streams at once."""
    lengths = [6000] * 3 + [20] * 20
    at_once(lambda n: pair.client.generate(tokens(n), max_tokens=100, ignore_eos=True), lengths)
    assert not hedges(pair)
    pair.assert_untroubled()


def test_spare_takes_over_and_the_thawed_worker_lets_go(pair, expected):
    before, decode = hedges(pair), pair.worker("decode")
    chunks = pair.client.stream(PROMPT, **LONG_REPLY)
    next(chunks)
    with frozen(decode):
        *_, last = chunks
    trace = last.reply.trace
    assert bits(last.reply) == expected
    assert (trace.decode_worker, trace.resumes) == (pair.worker("prefill")["id"], 1)
    assert hedges(pair) - before == {"won": 1}
    assert 'kvrelay_hedges_total{outcome="won"' in pair.http("/metrics").text


def test_events_over_http_are_neither_lost_nor_repeated(pair, expected):
    before, decode = hedges(pair), pair.worker("decode")
    body = {"prompt": PROMPT, "stream": True, "return_token_ids": True} | LONG_REPLY
    with closing(pair.connect()) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body))
        stream = connection.getresponse()
        with frozen(decode):
            events = [json.loads(line[6:]) for line in stream if line.startswith(b"data: {")]
    assert [event["choices"][0]["token_ids"][0] for event in events] == expected[0]
    assert hedges(pair) - before == {"won": 1}


def test_worker_that_thaws_first_keeps_the_reply_and_the_spare_lets_go(pair, expected):
    before, decode, prefill = hedges(pair), pair.worker("decode"), pair.worker("prefill")
    pair.client.generate(PROMPT, max_tokens=1)  # caches the prompt, so that no fill is needed
    sabotage(pair, prefill)
    chunks = pair.client.stream(PROMPT, **LONG_REPLY)
    next(chunks)
    with frozen(decode):
        wait_for(lambda: pair.worker("prefill")["pinned_blocks"], "the hedge")
    wait_for(lambda: not pair.worker("prefill")["active_requests"], "its end")
    sabotage(pair, prefill)
    *_, last = chunks
    assert bits(last.reply) == expected
    assert (last.reply.trace.decode_worker, last.reply.trace.resumes) == (decode["id"], 0)
    assert hedges(pair) - before == {"lost": 1}


def test_router_that_was_held_up_blames_no_worker(pair):
    before, router = hedges(pair), pair.worker("router")
    with closing(pair.client.stream("Hi", **ENDLESS)) as chunks:
        next(chunks)
        with frozen(router):
            time.sleep(1)
        assert pair.worker("decode")["active_requests"] == 1
    assert hedges(pair) == before


def test_replies_beyond_the_budget_wait_for_their_worker(pair):
    sabotage(pair, pair.worker("router"))
    # Ten finished replies earn a hedge, so these make up for the other tests' hedges.
    at_once(lambda _: pair.client.generate("Hi", max_tokens=1), range(40))
    before, decode = hedges(pair), pair.worker("decode")
    with ExitStack() as stack:
        for _ in range(5):
            stack.enter_context(closing(reading := pair.connect()))
            reading.request("POST", "/v1/completions", json.dumps({"prompt": "Hi"} | ENDLESS))
        wait_for(lambda: pair.worker("decode")["pages"]["in_use"] > 50, "their tokens")
        assert pair.worker("decode")["active_requests"] == 5
        with frozen(decode):
            wait_for(lambda: hedges(pair)["won"] - before["won"] >= 2, "the hedges")
        wait_for(lambda: (hedges(pair) - before).total() == 5, "the thaw")
        assert hedges(pair) - before == {"won": 2, "skipped": 3}
