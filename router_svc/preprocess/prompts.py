"""Turns a request's prompt, be it text, a chat or token ids, into tokens and image tiles."""

from collections.abc import Sequence
from contextlib import nullcontext
from datetime import datetime
from functools import partial
from typing import NamedTuple

from common.kv.tiles import Tile
from kvrelay import ContextLengthError, InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from router_svc.preprocess.chat.prompt import (
    PLAIN_REPLY,
    ReplyFormat,
    RequestWithPrompt,
    check_messages,
    images_in,
    render_chat,
)
from router_svc.preprocess.chat.tools import read_tool_use
from router_svc.preprocess.checks import refuse_unknown_fields, require
from router_svc.preprocess.images import why_no_images
from router_svc.preprocess.served_model import ServedModel
from router_svc.preprocess.tenant_limits import TenantSemaphore
from router_svc.preprocess.threads import offload_if_large

# Tokenize also counts texts that do not fit the context, up to this many tokens.
MAX_COUNTED_TOKENS = 1 << 20
# As Python's strings a prompt can take ten times its size, so few huge ones are read at once.
_HUGE_BYTES = 1 << 20
_huge_prompts = TenantSemaphore(2)
_FOR_CHATS = ("tools", "chat_template_kwargs", "reasoning_effort", "continue_final_message")


class Prompt(NamedTuple):
    tokens: list[int]
    reply_format: ReplyFormat
    tiles: tuple[Tile, ...]


async def read_prompt(
    wire: RequestWithPrompt,
    model: ServedModel,
    *,
    keep_last: int | None = None,
    now: datetime | None = None,
) -> Prompt:
    """`keep_last` truncates it to so many tokens. `now` is the time that a template is told."""
    size = wire.ByteSize()
    async with _huge_prompts.of_current_tenant() if size > _HUGE_BYTES else nullcontext():
        return await _read_prompt(wire, size, model, keep_last, now)


async def _read_prompt(
    wire: RequestWithPrompt,
    size: int,
    model: ServedModel,
    keep_last: int | None,
    now: datetime | None,
) -> Prompt:
    refuse_unknown_fields(wire, nested=False)
    is_counting = isinstance(wire, pb.TokenizeRequest)
    ids = () if isinstance(wire, pb.TokenizeRequest) else wire.prompt_token_ids
    # Reading a text field copies it, which for a large one would hold up the event loop.
    text, reply_format, tiles = (
        await offload_if_large(size, lambda: wire.prompt),
        PLAIN_REPLY,
        list[Tile](),
    )
    require(text or wire.messages or ids or is_counting, "prompt", "is empty")
    require(not (text and wire.messages), "prompt", "and messages cannot both be set")
    rule = "cannot be set with prompt or messages"
    require(not (ids and (text or wire.messages)), "prompt_token_ids", rule)
    if wire.messages:
        text, reply_format, tiles = await _render(
            wire, size, model, keep_last, now or datetime.now()
        )
    else:
        for field in _FOR_CHATS:
            require(not getattr(wire, field), field, "can only be used with messages")
        read_tool_use(wire)  # refuses a tool_choice that needs tools
    # Nested messages are walked only here, where their lists are known to be short.
    await offload_if_large(size, partial(refuse_unknown_fields, wire, nested=True))
    limit = max(model.context, MAX_COUNTED_TOKENS if is_counting else 0)
    special = wire.add_special_tokens if wire.HasField("add_special_tokens") else not wire.messages
    tokens = read_token_ids(ids, "prompt", model, keep_last) or await tokenize(
        text, model, special=special, limit=limit, keep_last=keep_last
    )
    require(tokens or is_counting, "prompt", "has no tokens")
    placed_tiles = model.images.place(tiles, tokens) if tiles and model.images else ()
    return Prompt(tokens, reply_format, placed_tiles)


async def _render(
    wire: RequestWithPrompt, size: int, model: ServedModel, keep_last: int | None, now: datetime
) -> tuple[str, ReplyFormat, list[Tile]]:
    """A chat's text, with each image written out as the tokens that stand for its tiles."""
    check_messages(wire.messages)
    images = images_in(wire.messages)
    if images and not model.images:
        problem = f"messages has an image, but {why_no_images(model.files)}"
        raise InvalidRequestError(problem, "messages")
    require(not (images and keep_last), "truncate_prompt_tokens", "cannot be used with images")
    in_parts = bool(images) or model.needs_parts
    render = partial(render_chat, wire, model.vocabulary, now, in_parts=in_parts)
    text, reply_format = await offload_if_large(size, render)
    tiles: list[Tile] = []
    if images and model.images:
        text, tiles = await model.images.expand(text, images)
    return text, reply_format, tiles


async def tokenize(
    text: str, model: ServedModel, *, special: bool, limit: int, keep_last: int | None = None
) -> list[int]:
    """Tokenizes only as much as is kept, or as shows that the text has over `limit` tokens.

    With `special`, the tokenizer adds its special tokens, such as BOS.
    """
    segmenter = model.vocabulary.segmenter
    max_characters = (model.context + 16) * model.vocabulary.longest_token  # more cannot fit
    if keep_last and keep_last <= limit:
        return await segmenter.tail(text[-max_characters:], special=special, length=keep_last)
    if len(text) > max_characters:
        limit = model.context
    elif (tokens := await segmenter.encode(text, special=special, limit=limit)) is not None:
        return tokens
    raise _too_long(f"prompt of {len(text):,} characters", limit, model)


def read_token_ids(
    ids: Sequence[int], what: str, model: ServedModel, keep_last: int | None = None
) -> list[int]:
    """The length is checked first, since making a list of millions would hold up every stream."""
    if (length := min(len(ids), keep_last or len(ids))) > model.context:
        raise _too_long(f"{what} of {length:,} tokens", model.context, model)
    return list(ids[len(ids) - length :])


def _too_long(what: str, limit: int, model: ServedModel) -> ContextLengthError:
    whose = "this model's context of" if limit == model.context else "the limit of"
    return ContextLengthError(f"{what} exceeds {whose} {limit:,} tokens; shorten it", "prompt")
