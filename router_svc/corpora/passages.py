"""How a document becomes passages, and a passage becomes the same tokens wherever it stands."""

import re
import secrets
from collections.abc import Iterator
from datetime import datetime
from functools import cached_property

from tokenizers import Tokenizer

from kvrelay import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from router_svc.preprocess.chat.prompt import render_chat
from router_svc.preprocess.checks import require
from router_svc.preprocess.served_model import ServedModel

_PASSAGE_TOKENS = 512
_WINDOW_CHARACTERS_PER_TOKEN = 8
# Where to cut, the best first: before a heading; after a paragraph, a sentence, a line, a word.
_BREAKS = tuple(
    map(re.compile, (r"\n(?=#{1,6} )", r"\n\s*\n", r"[.!?]\s+|[\u3002\uff01\uff1f]", r"\n", r"\s+"))
)
# Some templates write the date into their head, and stored KV should outlast the day.
_HEAD_TIME = datetime(2025, 1, 1)


def last_user_message(request: pb.GenerateRequest) -> pb.Message:
    found = next((turn for turn in reversed(request.messages) if turn.role == "user"), None)
    require(found, "corpus", "needs a user message to put its passages in")
    assert found
    return found


class Passages:
    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self.max_tokens = max(1, min(_PASSAGE_TOKENS, model.context // 4))

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return self._model.vocabulary.plain_tokenizer()

    def tokens(self, passage: str) -> list[int]:
        """A passage's tokens end with a blank line, which sets it off from what follows."""
        text = passage.lstrip("\r\n").rstrip() + "\n\n"
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def split(self, text: str) -> Iterator[str]:
        """Splits a document into passages, which join to exactly its text."""
        start, limit, end_of_words = 0, self.max_tokens, len(text.rstrip())
        while start < len(text):
            window = text[start : start + limit * _WINDOW_CHARACTERS_PER_TOKEN]
            offsets = self._tokenizer.encode_batch([window], add_special_tokens=False)[0].offsets
            end = len(window) if len(offsets) <= limit else max(1, offsets[limit][0])
            if start + end >= end_of_words:
                yield text[start:]
                return
            cuts = (
                [found.end() for found in kind.finditer(window, end // 2, end)] for kind in _BREAKS
            )
            end = next((found[-1] for found in cuts if found), end)
            yield window[:end]
            start += end

    async def around(self, wire: pb.GenerateRequest, now: datetime) -> tuple[list[int], list[int]]:
        """The prompt's tokens before its passages, and after them."""
        vocabulary = self._model.vocabulary
        if wire.messages:
            before, after = self._cut_chat(wire, now)
        else:
            before, after = "", wire.prompt
        opening = await vocabulary.encode(before, from_template=bool(wire.messages))
        rest = await vocabulary.encode(after, from_template=True)
        return opening, await vocabulary.as_continuation(after, rest)

    async def head(self) -> list[int]:
        """The tokens put before a passage that is encoded alone: the opening of a plain chat."""
        try:
            chat = pb.GenerateRequest(messages=[pb.Message(role="user", content="?")])
            return (await self.around(chat, _HEAD_TIME))[0]
        except InvalidRequestError:  # the model has no template that we can use
            return await self._model.vocabulary.encode("", from_template=False)

    def _cut_chat(self, wire: pb.GenerateRequest, now: datetime) -> list[str]:
        """The chat's text, cut in two at the start of its last user message."""
        marked, mark = pb.GenerateRequest(), secrets.token_hex(16)
        marked.CopyFrom(wire)
        message = last_user_message(marked)
        if message.parts:
            message.parts[0].text = mark + message.parts[0].text
        else:
            message.content = mark + message.content
        model = self._model
        text, _ = render_chat(marked, model.vocabulary, now, in_parts=model.needs_parts)
        rule = "needs a chat template that writes the last user message once"
        require(text.count(mark) == 1, "corpus", rule)
        return text.split(mark)
