"""Detokenizes one choice of a reply: each token becomes a message of text, calls and logprobs."""

import hashlib
import string
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Protocol

from kvrelay import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.decode_pb2 import Token
from router_svc.output.logprobs import raw_logprob, write_logprobs, write_prompt_logprobs
from router_svc.output.parsing import ReplyParser
from router_svc.output.reply_text import ReplyText
from router_svc.preprocess.request import ResolvedRequest
from router_svc.preprocess.vocabulary import Vocabulary

# Mistral's templates refuse an id that is not nine letters or digits.
_ID_CHARACTERS, _ID_LENGTH = string.ascii_letters + string.digits, 9


def _call_id(request: ResolvedRequest, index: int) -> str:
    """A tool call's id. Like the rest of a reply, it repeats with the same seed and prompt."""
    key = repr((request.sampling.seed, request.choice, index, request.prompt)).encode()
    digest = hashlib.blake2b(key, digest_size=_ID_LENGTH).digest()
    return "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in digest)


def hidden_tokens(sampling: pb.Sampling, vocabulary: Vocabulary) -> frozenset[int]:
    """The tokens that have no text in a reply."""
    skips = sampling.skip_special_tokens or not sampling.HasField("skip_special_tokens")
    return vocabulary.special_tokens if skips else frozenset()


class Outlet(Protocol):
    """A dialect's way to send a message without waiting. It is never given a choice's last."""

    def is_ready(self) -> bool: ...
    def send(self, message: pb.GenerateResponse) -> None: ...


class Choice:
    """Its state follows from the request and the tokens so far, so any router can resume it."""

    def __init__(self, request: ResolvedRequest, vocabulary: Vocabulary) -> None:
        sampling, form = request.sampling, request.reply_format
        self.token_count = 0
        self._ending: pb.GenerateResponse | None = None
        self._vocabulary, self._index = vocabulary, request.choice
        self._min_tokens = sampling.min_tokens
        self._with_logprobs = sampling.HasField("logprobs")
        self._text = ReplyText(sampling.stop, includes_stop=sampling.include_stop_str_in_output)
        # The token that ends a reply for this reason has no text in it.
        self._hidden_ending = None if sampling.include_stop_str_in_output else "stop"
        self._parser = None if form.is_plain else ReplyParser(form, partial(_call_id, request))
        self._hidden_tokens = hidden_tokens(sampling, vocabulary)
        if markers := form.markers:  # the parser must see these, even where they are special tokens
            self._hidden_tokens -= {vocabulary.added_token(marker) for marker in markers}
        self.for_receipt: pb.ReceiptChoice | None = None
        for earlier in request.so_far:
            if self.message(Token(id=earlier)).finish_reason:
                raise InvalidRequestError("resume has tokens past the reply's end", "resume")
        if request.for_receipt:
            self.for_receipt = received_for_receipt(request.received[request.choice])

    @property
    def reasoning_tokens(self) -> int:
        """Known once the choice has ended."""
        return self._parser.reasoning_tokens if self._parser else 0

    def send_to(self, outlet: Outlet, token: Token) -> bool:
        """Returns False if it has not sent the token's message, which `message` will then give."""
        if not outlet.is_ready():
            return False
        message = self.message(token)
        if self._ending:
            return False
        outlet.send(message)
        return True

    def message(self, token: Token) -> pb.GenerateResponse:
        if self._ending:
            return self._ending
        self.token_count += 1
        reason, parser = token.finish_reason, self._parser
        data, is_special = self._vocabulary.token_bytes(token.id), token.id in self._hidden_tokens
        piece = self._text.add(
            b"" if is_special or reason == self._hidden_ending else data,
            last=bool(reason),
            may_stop=self.token_count > self._min_tokens,
            special=data.decode() if is_special else "",
        )
        if self._text.stopped:
            reason = "stop"
        response = pb.GenerateResponse()  # keywords would take half as long again
        response.index = self._index
        response.token_ids.append(token.id)
        if parser is None:
            response.text = piece
        else:
            parser.add(piece, response, last=bool(reason))
            if parser.is_done or (reason == "stop" and parser.calls == parser.whole_calls > 0):
                reason = "tool_calls"
        if reason:
            response.finish_reason, self._ending = reason, response
            response.stop_string = self._text.stop_string if reason == "stop" else ""
        if self._with_logprobs:
            write_logprobs(token, self._vocabulary, response.logprobs.add())
        if self.for_receipt is not None:
            response.raw_logprobs.append(logprob := raw_logprob(token))
            self.for_receipt.token_ids.append(token.id)
            self.for_receipt.raw_logprobs.append(logprob)
        return response


def received_for_receipt(received: pb.ReceivedChoice) -> pb.ReceiptChoice:
    return pb.ReceiptChoice(token_ids=received.token_ids, raw_logprobs=received.raw_logprobs)


def echo_messages(
    request: ResolvedRequest, scores: Sequence[Token] | None, vocabulary: Vocabulary
) -> Iterator[pb.GenerateResponse]:
    """A message for each token of the prompt. `scores`, if any, are of all but the first."""
    prompt, sampling = request.prompt, request.sampling
    hidden, with_logprobs = hidden_tokens(sampling, vocabulary), sampling.HasField("logprobs")
    pieces = [vocabulary.token_bytes(token) for token in prompt]
    whole, sent = b"".join(pieces), request.echo_text.encode()
    # A text comes back as it was sent, without the bytes that the tokenizer put before it.
    as_sent = bool(sent) and whole.endswith(sent)
    bytes_to_skip, text = len(whole) - len(sent) if as_sent else 0, ReplyText(())
    for position, (token, data) in enumerate(zip(prompt, pieces, strict=True)):
        shown = data[bytes_to_skip:] if as_sent or token not in hidden else b""
        bytes_to_skip = max(0, bytes_to_skip - len(data))
        response = pb.GenerateResponse(
            text=text.add(shown, last=False), token_ids=(token,), echoed=True
        )
        if with_logprobs and scores is not None:
            score = scores[position - 1] if position else None
            write_prompt_logprobs(
                token, score, sampling.logprobs, vocabulary, response.logprobs.add()
            )
        yield response
