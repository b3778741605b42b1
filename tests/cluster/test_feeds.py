"""A worker's feed, as a router sees it."""

from contextlib import contextmanager

import grpc
import pytest

from kvrelay.v1 import decode_pb2 as pb
from kvrelay.v1.decode_pb2_grpc import DecodeStub
from tests.cluster.harness import new_salt, wait_for


@pytest.fixture
def decode(cluster):
    with grpc.insecure_channel(cluster.worker("decode")["address"]) as channel:
        yield DecodeStub(channel)


def request(cluster, max_tokens, **fields):
    return pb.DecodeGenerateRequest(
        token_ids=[1, 2, 3],
        prompt_tokens=3,
        sampling={"max_tokens": max_tokens, "logprobs": 2},
        handoff={"system_fingerprint": cluster.worker("decode")["system_fingerprint"]},
        **fields,
    )


@contextmanager
def following(decode, feed):
    call = decode.Follow(pb.FollowRequest(feed=feed), timeout=60)
    try:
        yield call
    finally:
        call.cancel()


def test_feed_that_is_opened_late_has_the_tokens_that_a_call_would_have(cluster, decode):
    expected = [own.token for own in decode.Generate(request(cluster, 20)) if own.HasField("token")]
    feed, before = new_salt(), cluster.counters("decode")["computed_tokens"]
    call = decode.Generate(request(cluster, 20, feed=feed, stream=7))
    wait_for(lambda: cluster.counters("decode")["computed_tokens"] == before + 22, "the reply")
    tokens = []
    with following(decode, feed) as messages:
        while len(tokens) < 20:
            message = next(messages)
            assert set(message.streams) <= {7}
            tokens += map(pb.Token.FromString, message.tokens)
    assert tokens == expected
    assert [event.WhichOneof("event") for event in call] == ["reserved", "loaded"]


def test_pages_belong_to_the_call_and_the_feed_tells_of_its_end(cluster, decode):
    with following(decode, feed := new_salt()) as messages:
        call = decode.Generate(request(cluster, 100_000, feed=feed, stream=7))
        assert next(message for message in messages if message.tokens)
        call.cancel()
        assert next(message.ended for message in messages if message.ended) == [7]
        cluster.wait_until_idle()
        assert next(messages) == pb.FollowResponse()  # a heartbeat
