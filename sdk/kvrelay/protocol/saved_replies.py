"""Reads a saved reply, in any route's shape or the SDK's, into the requests that verify it."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kvrelay._errors import InvalidRequestError
from kvrelay.protocol.receipts import receipt_from_json
from kvrelay.v1 import inference_pb2 as pb

Json = Mapping[str, Any]


def verify_requests(saved: object) -> list[pb.VerifyRequest]:
    """One for each prompt that the reply answers. A receipt alone will do too."""
    if not isinstance(saved, Mapping):
        raise InvalidRequestError("a reply must be a JSON object", "reply")
    if "version" in saved or "request" in saved:
        return [pb.VerifyRequest(receipt=receipt_from_json(saved))]
    try:
        if "kvrelay" in saved or "receipt" not in saved:
            return _of_http(saved)
        return _of_sdk(saved)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError) as error:
        lacks = f"it has no {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise InvalidRequestError(f"the reply is damaged: {lacks}", "reply") from None


def _receipt(written: object) -> pb.Receipt:
    if written is None:
        raise InvalidRequestError("the reply has no receipt; ask with return_receipt", "receipt")
    return receipt_from_json(written)


def _request(receipt: pb.Receipt, shown: list[pb.ShownChoice], *parts: Json) -> pb.VerifyRequest:
    """Each of the reply's `parts` may repeat the fingerprint or the prompt, and must then agree."""
    for index, choice in enumerate(shown):
        choice.index = index
    named = {part.get("system_fingerprint") or "" for part in parts} - {receipt.system_fingerprint}
    request = pb.VerifyRequest(
        receipt=receipt, shown=shown, system_fingerprint=max(named, default="")
    )
    for part in parts:
        # The replay compares the receipt's own with its request, and so finds this one instead.
        if (ids := part.get("prompt_token_ids")) and ids != list(receipt.prompt_token_ids):
            request.receipt.prompt_token_ids[:] = ids
    return request


def _only_one(saved: Json, *keys: str) -> str | None:
    """Which of these it has. With two, a reader might see the one that was not compared."""
    present = [key for key in keys if saved.get(key) is not None]
    if len(present) > 1:
        raise ValueError(f"it has both {present[0]} and {present[1]}")
    return next(iter(present), None)


def _in_order(choices: Sequence[Json]) -> list[Json]:
    ordered = sorted(choices, key=lambda choice: choice["index"])
    if [choice["index"] for choice in ordered] != list(range(len(ordered))):
        raise ValueError("its choices are not numbered from 0")
    return ordered


def _of_sdk(saved: Json) -> list[pb.VerifyRequest]:
    shown = list(map(_sdk_choice, saved.get("choices", ())))
    request = _request(_receipt(saved["receipt"]), shown, saved)
    if "text" in saved:  # the reply's own fields are a second copy of its first choice
        request.shown.append(_sdk_choice(saved))
    return [request]


def _sdk_choice(choice: Json) -> pb.ShownChoice:
    return pb.ShownChoice(
        text=choice["text"],
        reasoning=choice.get("reasoning", ""),
        tool_calls=_calls(choice.get("tool_calls", ())),
        finish_reason=choice.get("finish_reason", ""),
        token_ids=choice.get("token_ids"),
        logprobs=[entry["logprob"] for entry in choice.get("logprobs", ())],
    )


def _of_http(saved: Json) -> list[pb.VerifyRequest]:
    own = saved.get("kvrelay") or {}
    receipts = list(map(_receipt, own.get("receipts") or [own.get("receipt")]))
    shape = _only_one(saved, "choices", "output", "content")
    choices = _in_order(saved.get("choices") or ())
    if len(receipts) > 1:
        return _of_list(receipts, choices, saved)
    (receipt,) = receipts
    if shape == "output":
        shown = [_of_output(saved["output"], own)]
    elif shape == "content":
        shown = [_of_content(saved["content"], own)]
    else:
        shown = [_openai_choice(choice, receipt) for choice in choices]
    return [_request(receipt, shown, saved, own, *choices)]


def _of_list(
    receipts: list[pb.Receipt], choices: list[Json], saved: Json
) -> list[pb.VerifyRequest]:
    n, requests = receipts[0].request.sampling.n, []
    if choices and len(choices) != n * len(receipts):
        raise ValueError(f"it has {len(choices)} choices, and receipts for {n * len(receipts)}")
    for index, receipt in enumerate(receipts):
        own = choices[index * n : (index + 1) * n]
        parts = [*own, *(choice.get("kvrelay") or {} for choice in own)]
        shown = [_openai_choice(choice, receipt) for choice in own]
        # The reply's own fields are those of its first prompt.
        requests.append(_request(receipt, shown, *parts, {} if index else saved))
    return requests


def _openai_choice(choice: Json, receipt: pb.Receipt) -> pb.ShownChoice:
    lists, message = choice.get("logprobs") or {}, choice.get("message") or {}
    if _only_one(choice, "text", "message") != "message":
        echoed = len(receipt.prompt_token_ids) * receipt.request.echo
        shown = pb.ShownChoice(
            text=choice["text"], logprobs=(lists.get("token_logprobs") or ())[echoed:]
        )
    else:
        reasoning = _only_one(message, "reasoning", "reasoning_content")
        shown = pb.ShownChoice(
            text=(message.get("content") or "") + (message.get("refusal") or ""),
            reasoning=message[reasoning] if reasoning else "",
            tool_calls=_calls(call["function"] for call in message.get("tool_calls") or ()),
            logprobs=[entry["logprob"] for entry in lists.get("content") or ()],
        )
    shown.finish_reason = choice.get("finish_reason") or ""
    shown.token_ids.extend(choice.get("token_ids") or ())
    return shown


def _of_output(items: Sequence[Json], own: Json) -> pb.ShownChoice:
    """A reply of the Responses API."""

    def joined(kind: str) -> str:
        parts = (part for item in items if item["type"] == kind for part in item["content"])
        return "".join(part["text"] for part in parts)

    return pb.ShownChoice(
        text=joined("message"),
        reasoning=joined("reasoning"),
        tool_calls=_calls(item for item in items if item["type"] == "function_call"),
        token_ids=own.get("token_ids"),
    )


def _of_content(blocks: Sequence[Json], own: Json) -> pb.ShownChoice:
    """A reply of Anthropic's Messages API."""
    text, thinking = (
        "".join(block[kind] for block in blocks if block["type"] == kind)
        for kind in ("text", "thinking")
    )
    calls = [
        pb.ToolCall(name=block["name"], arguments=json.dumps(block["input"]))
        for block in blocks
        if block["type"] == "tool_use"
    ]
    return pb.ShownChoice(
        text=text, reasoning=thinking, tool_calls=calls, token_ids=own.get("token_ids")
    )


def _calls(calls: Iterable[Json]) -> list[pb.ToolCall]:
    return [pb.ToolCall(name=call["name"], arguments=call["arguments"]) for call in calls]
