"""Turns tokens into the messages of a reply: text, its parts, and logprobs."""

import hashlib
import string
from collections.abc import Iterator, Sequence
from functools import partial

from kvrelay import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.decode_pb2 import Token
from router_svc.chat.parsing import ReplyParser
from router_svc.reply_text import ReplyText
from router_svc.validation import Request
from router_svc.vocabulary import Vocabulary

# Mistral's templates refuse an id that is not nine letters or digits.
_ID_CHARACTERS, _ID_LENGTH = string.ascii_letters + string.digits, 9


def describe_logprobs(token: Token, vocabulary: Vocabulary, entry: pb.TokenLogprobs) -> None:
    chosen = entry.chosen
    chosen.token_id, chosen.logprob = token.id, token.logprob
    chosen.token_bytes = vocabulary.token_bytes(token.id)
    for rival, logprob in zip(token.top_ids, token.top_logprobs, strict=True):
        entry.top.add(token_id=rival, token_bytes=vocabulary.token_bytes(rival), logprob=logprob)


def _call_id(request: Request, index: int) -> str:
    """Part of the reply, so it repeats with the seed. It differs from turn to turn of a chat."""
    key = repr((request.sampling.seed, request.choice, index, request.prompt)).encode()
    digest = hashlib.blake2b(key, digest_size=_ID_LENGTH).digest()
    return "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in digest)


class Choice:
    """Its whole state comes from the request and the tokens so far."""

    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        sampling, markers = request.sampling, request.dialect.markers
        self.count = 0
        self._vocabulary, self._index = vocabulary, request.choice
        self._min_tokens = sampling.min_tokens
        self._with_logprobs = sampling.HasField("logprobs")
        self._text = ReplyText(sampling.stop)
        self._parser = ReplyParser(request.dialect, partial(_call_id, request)) if markers else None
        self._hidden = vocabulary.special_tokens
        if markers:
            self._hidden -= {vocabulary.added_token(marker) for marker in markers}
        for earlier in request.so_far:
            if self.message(Token(id=earlier)).finish_reason:
                raise InvalidRequestError("resume has tokens past the reply's end", "resume")

    def message(self, token: Token) -> pb.GenerateResponse:
        self.count += 1
        reason, parser = token.finish_reason, self._parser
        data, is_special = self._vocabulary.token_bytes(token.id), token.id in self._hidden
        piece = self._text.add(
            b"" if is_special or reason == "stop" else data,
            last=bool(reason),
            may_stop=self.count > self._min_tokens,
            special=data.decode() if is_special else "",
        )
        if self._text.stopped:
            reason = "stop"
        if parser is None:
            response = pb.GenerateResponse(text=piece, token_ids=(token.id,), index=self._index)
        else:
            response = pb.GenerateResponse(token_ids=(token.id,), index=self._index)
            parser.add(piece, response, last=bool(reason))
            if parser.is_done or (reason == "stop" and parser.calls == parser.whole_calls > 0):
                reason = "tool_calls"
        if reason:
            response.finish_reason = reason
        if self._with_logprobs:
            describe_logprobs(token, self._vocabulary, response.logprobs.add())
        return response


def echo_messages(
    prompt: Sequence[int], given_text: str, scores: Sequence[Token] | None, vocabulary: Vocabulary
) -> Iterator[pb.GenerateResponse]:
    """One for each token. `scores` are of all but the first."""
    pieces = [vocabulary.token_bytes(token) for token in prompt]
    whole, given = b"".join(pieces), given_text.encode()
    # A text comes back as it was sent, without what the tokenizer put before it.
    as_sent = bool(given) and whole.endswith(given)
    surplus, text = len(whole) - len(given) if as_sent else 0, ReplyText(())
    for position, (token, data) in enumerate(zip(prompt, pieces, strict=True)):
        shown = data[surplus:] if as_sent or token not in vocabulary.special_tokens else b""
        surplus = max(0, surplus - len(data))
        response = pb.GenerateResponse(
            text=text.add(shown, last=False), token_ids=(token,), echoed=True
        )
        if scores is not None and position:
            describe_logprobs(scores[position - 1], vocabulary, response.logprobs.add())
        elif scores is not None:
            response.logprobs.add(chosen=pb.Logprob(token_id=token, token_bytes=data))
        yield response
