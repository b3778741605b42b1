"""The parts that make a token cheap for the router must change nothing that a client sees."""

import asyncio

import pytest

from common.api.openai.events import Events, event_bytes
from common.api.openai.replies import ChatReplies, CompletionReplies
from common.api.openai.requests import ChatBody, CompletionBody
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.decode_pb2 import Token
from router_svc.api.http.grouped_writes import GroupedTransport, WriteGroup
from router_svc.dispatch import inbox as inboxes

PIECES = [
    *({"text": text} for text in ("a", "", '"\\\n', "\0", "é😀")),
    {"reasoning": "hm"},
    {"text": "b", "tool_calls": [{"name": "f", "id": "1"}]},
    {"text": "c"},
    {"text": "d", "finish_reason": "stop"},
]


@pytest.mark.parametrize(
    "options", [{}, {"stream_options": {"include_usage": True}}, {"return_token_ids": True}]
)
@pytest.mark.parametrize("sampling", [{}, {"logprobs": 0}])
@pytest.mark.parametrize("is_chat", [False, True])
def test_events_are_those_that_are_built_whole(is_chat, sampling, options, monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1)
    kind, body = (ChatReplies, ChatBody) if is_chat else (CompletionReplies, CompletionBody)
    prompt = {"messages": []} if is_chat else {"prompt": "Hi"}
    whole, other = (kind(body(n=2, stream=True, **prompt, **options)) for _ in range(2))
    events = Events(other)
    resolved = pb.GenerateResponse(resolved={"model": "\0", "sampling": sampling})
    assert (whole.event(resolved), events.of(resolved)) == (None, b"")
    for token, piece in enumerate(PIECES):
        for index in range(2):
            logprobs = [{"chosen": {"logprob": -token}}] if sampling else []
            message = pb.GenerateResponse(
                index=index, token_ids=[token], logprobs=logprobs, **piece
            )
            assert events.of(message) == event_bytes(whole.event(message))


def put(inbox, *ids):
    for token in ids:
        inbox.put(Token(id=token).SerializeToString())


async def waiting_on(inbox):
    task = asyncio.create_task(inbox.wait(asyncio.shield))
    await asyncio.sleep(0)
    return task


def test_no_token_overtakes_one_that_the_shortcut_left():
    async def scenario():
        inbox, passed = inboxes.Inbox(None), []
        inbox.shortcut = lambda token: token.id != 3 and not passed.append(token.id)
        task = await waiting_on(inbox)
        put(inbox, 1, 2, 3, 4)
        inbox.end()
        await task
        assert (passed, [token.id for token in iter(inbox.take, None)]) == ([1, 2], [3, 4])

    asyncio.run(scenario())


def test_error_in_a_shortcut_goes_to_its_reply_and_not_to_the_feed():
    async def scenario():
        inbox = inboxes.Inbox(None)
        inbox.shortcut = lambda _: 1 / 0
        task = await waiting_on(inbox)
        put(inbox, 1, 2)
        with pytest.raises(ZeroDivisionError):
            await task

    asyncio.run(scenario())


def test_inbox_says_when_its_client_is_far_behind():
    async def scenario():
        inbox, calls = inboxes.Inbox(None), []
        inbox.on_full = lambda: calls.append(1)
        put(inbox, *range(inboxes._MOST_TOKENS - 1))
        assert not calls
        put(inbox, 0)
        assert calls

    asyncio.run(scenario())


class Socket:
    def __init__(self):
        self.calls = []

    def write(self, data):
        self.calls.append(data)

    def close(self):
        self.calls.append("closed")

    def is_closing(self):
        return "closed" in self.calls


def test_writes_leave_in_order_by_the_next_turn_and_before_a_close():
    async def scenario():
        group, sockets = WriteGroup(), [Socket(), Socket()]
        first, second = (GroupedTransport(socket, group) for socket in sockets)
        for transport, data in ((first, b"a"), (second, b"b"), (first, b"c")):
            transport.write(data)
        await asyncio.sleep(0)
        assert [socket.calls for socket in sockets] == [[b"ac"], [b"b"]]
        first.write(large := bytes(1 << 20))
        assert sockets[0].calls[1:] == [large]
        second.write(b"d")
        second.close()
        assert sockets[1].calls[1:] == [b"d", "closed"]

    asyncio.run(scenario())
