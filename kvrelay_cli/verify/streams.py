"""Joins a saved stream's events into the reply that the route would have sent whole."""

import json
from contextlib import suppress
from typing import Any

Json = dict[str, Any]


def join_events(events: list[Json]) -> Json:
    """If they are not a route's events, it raises whichever built-in error they lead to."""
    kind = events[0].get("type", "")
    if kind.startswith("response."):
        return _join_response(events)
    return _join_message(events) if kind == "message_start" else _join_choices(events)


def _join_choices(events: list[Json]) -> Json:
    reply: Json = {}
    choices: dict[int, Json] = {}
    if len({event.get("system_fingerprint") for event in events} - {None}) > 1:
        raise ValueError("they name more than one system_fingerprint")
    for event in events:
        reply |= event
        for piece in event.get("choices", ()):
            choice = choices.setdefault(piece["index"], {"index": piece["index"]})
            if (delta := piece.get("delta")) is not None:
                message = choice.setdefault("message", {"tool_calls": []})
                _extend(message, delta, "content", "refusal", "reasoning", "reasoning_content")
                for call in delta.get("tool_calls", ()):
                    if call["index"] == len(message["tool_calls"]):
                        message["tool_calls"].append({"function": {}})
                    function = message["tool_calls"][call["index"]]["function"]
                    _extend(function, call["function"], "name", "arguments")
            _extend(choice, piece, "text", "token_ids", "finish_reason")
            lists = piece.get("logprobs") or {}
            _extend(choice.setdefault("logprobs", {}), lists, "content", "token_logprobs")
            choice["kvrelay"] = piece.get("kvrelay", {})
    return reply | {"choices": [choices[index] for index in sorted(choices)]}


def _join_response(events: list[Json]) -> Json:
    """The last event has the whole reply. A reader may have seen the deltas, so those count."""
    reply: Json = events[-1].get("response", {})
    deltas: dict[int, Json] = {}
    for event in events:
        if event["type"].endswith(".delta"):
            _extend(deltas.setdefault(event["output_index"], {}), event, "delta")
    for index, streamed in deltas.items() if "kvrelay" in reply else ():
        item = reply["output"][index]
        part, key = (item, "arguments") if "arguments" in item else (item["content"][0], "text")
        # Where the two disagree, one of them was changed, and so is their sum.
        part[key] += "" if part[key] == streamed["delta"] else streamed["delta"]
    return reply


def _join_message(events: list[Json]) -> Json:
    reply: Json = {"content": []}
    for event in events:
        if event["type"] == "content_block_start":
            reply["content"].append(event["content_block"])
        elif event["type"] == "content_block_delta":
            block = reply["content"][event["index"]]
            _extend(block, event["delta"], "text", "thinking", "partial_json")
        elif event["type"] == "message_delta":
            reply |= event
    for block in reply["content"]:
        if arguments := block.get("partial_json"):
            block["input"] = {"arguments": arguments}
            with suppress(ValueError):
                block["input"] = json.loads(arguments)
    return reply


def _extend(whole: Json, piece: Json, *names: str) -> None:
    """Appends each of the piece's named texts or lists to the whole's."""
    for name in names:
        if (more := piece.get(name)) is not None:
            if name in whole:
                whole[name] += more
            else:
                whole[name] = more
