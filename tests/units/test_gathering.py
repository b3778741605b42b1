"""A reply that is not streamed takes bounded memory."""

import tracemalloc

import orjson
import pytest

import kvrelay
from common.api.openai.gathering import MAX_BYTES
from common.api.openai.replies import ChatReplies
from common.api.openai.requests import ChatBody
from kvrelay.v1 import inference_pb2 as pb
from router_svc.api.http.generation import unsent_replies_budget

LOGPROB = pb.Logprob(token_bytes=b"word", logprob=-1.25)
TOKEN = pb.GenerateResponse(text="word", logprobs=[{"chosen": LOGPROB, "top": [LOGPROB] * 20}])


def begun():
    replies = ChatReplies(ChatBody(messages=[]))
    replies.gather(pb.GenerateResponse(resolved={"sampling": {"logprobs": 20}}))
    return replies


def test_memory_is_about_that_of_the_json():
    replies = begun()
    tracemalloc.start()
    for _ in range(500):
        size = replies.gather(TOKEN)
    replies.gather(pb.GenerateResponse(finish_reason="stop", usage={"prompt_tokens": 1}))
    data = orjson.dumps(replies.whole())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(orjson.loads(data)["choices"][0]["logprobs"]["content"]) == 500
    assert size < len(data) < 1.01 * size
    assert peak < 4 * size


def test_reply_that_outgrows_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("common.api.openai.replies.MAX_BYTES", 2000)
    (replies := begun()).gather(TOKEN)
    with pytest.raises(kvrelay.InvalidRequestError, match="not streamed may have at most"):
        replies.gather(TOKEN)


def test_one_tenants_replies_are_limited_together_for_as_long_as_they_are_held():
    holdings = unsent_replies_budget()
    with holdings.holding("a") as first, holdings.holding("b") as another_tenants:
        first(MAX_BYTES)
        another_tenants(MAX_BYTES)
        for _ in "12":
            with holdings.holding("a") as second, holdings.holding("a") as third:
                second(MAX_BYTES)
                with pytest.raises(kvrelay.OverloadedError, match="512 MiB"):
                    third(1)
