"""Turns texts into the inputs of an embedding or a rerank model, as sentence-transformers does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from tokenizers import Tokenizer, normalizers

from common.model.encoders import EncoderChoice
from common.model.encoders.lookup import find_encoder, naming_flag
from kvrelay import ContextLengthError, NotFoundError
from kvrelay.v1.cluster_pb2 import EncoderStatus
from kvrelay.v1.text_encoder_pb2 import EncoderInput
from router_svc.preprocess.checks import check_ids, require
from router_svc.preprocess.threads import FairThreadPool

# Only this many characters of a text are read for each token that the model takes, so that a huge
# text costs no more than a long one.
_CHARACTERS_PER_TOKEN = 64
_INLINE_CHARACTERS = 2000  # these take less time than a thread would
_SLICE_CHARACTERS = 100_000
# What sentence-transformers looks for among a checkpoint's prompts, for each kind of text.
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
_PROMPT_NAMES["passage"] = _PROMPT_NAMES["document"]

_tokenizing = FairThreadPool(1)


class _Tokens(NamedTuple):
    """Those of one text, without special tokens."""

    ids: list[int]
    is_whole: bool  # whether they are of all of the text


class _Frame:
    """The special tokens that go around one text, or around a pair.

    The tokenizer could add them, but when it cuts a pair it builds every combination of what it cut
    off the two. For two texts of 32 kB that takes 6 GB.
    """

    def __init__(self, tokenizer: Tokenizer, texts: int) -> None:
        sample = tokenizer.encode("a", "a" if texts == 2 else None)
        self._runs: list[list[int]] = [[] for _ in range(texts + 1)]
        self._typed_specials = self._types_last_text = 0
        run = 0
        for token, kind, text in zip(sample.ids, sample.type_ids, sample.sequence_ids, strict=True):
            if text is None:
                self._runs[run].append(token)
                self._typed_specials += kind
            else:
                run, self._types_last_text = text + 1, kind
        self.tokens = [token for own in self._runs for token in own]

    def around(self, texts: Sequence[list[int]]) -> EncoderInput:
        tokens = list(self._runs[0])
        for text, run in zip(texts, self._runs[1:], strict=True):
            tokens += text + run
        second_type = self._typed_specials + self._types_last_text * len(texts[-1])
        return EncoderInput(token_ids=tokens, second_type=second_type)


def _cut_longest_first(first: list[int], second: list[int], room: int) -> list[list[int]]:
    """As transformers does: the shorter keeps up to half of the room, and the longer the rest."""
    short = min(len(first), len(second), room // 2)
    if len(first) > len(second):
        return [first[: room - short], second[:short]]
    return [first[:short], second[: room - short]]


@dataclass
class EncoderInputs:
    limit: int  # the most tokens that each may have
    inputs: list[EncoderInput] = field(default_factory=list)
    truncated: list[int] = field(default_factory=list)  # the places of those that were cut

    @property
    def tokens(self) -> int:
        return sum(len(own.token_ids) for own in self.inputs)

    def add(self, wire: EncoderInput, *, is_whole: bool) -> None:
        if not is_whole:
            self.truncated.append(len(self.inputs))
        self.inputs.append(wire)

    def refuse_truncated(self, name: str) -> None:
        if self.truncated:
            raise ContextLengthError(
                f"{name}[{self.truncated[0]}] does not fit the limit of {self.limit:,} tokens; "
                "split it, or leave truncate unset",
                name,
            )


class ServedEncoder:
    """A router has an encoder's tokenizer and settings, and not its weights."""

    def __init__(self, choice: EncoderChoice) -> None:
        found = find_encoder(choice, weights=False)
        self.names, self.spec, self.text = choice.names, found.spec, found.text
        self.status = EncoderStatus(task=choice.task, model=self.names[0], settings=found.digest)
        with naming_flag(choice):
            self._tokenizer: Tokenizer = found.files.load_tokenizer().backend_tokenizer
            if self._tokenizer.get_vocab_size() > self.spec.backbone.model.vocab_size:
                raise ValueError("its tokenizer has more tokens than its vocab_size")
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        if self.text.lowercase:
            steps = filter(None, [normalizers.Lowercase(), self._tokenizer.normalizer])
            self._tokenizer.normalizer = normalizers.Sequence(list(steps))
        self._frame = _Frame(self._tokenizer, texts=2 if choice.task == "rerank" else 1)

    def check_name(self, name: str) -> None:
        if name and name not in self.names:
            known, task = " or ".join(map(repr, self.names)), self.status.task
            raise NotFoundError(f"the {task} model here is {known}, not {name[:256]!r}")

    def prompt(self, input_type: str) -> str:
        prompts = dict(self.text.prompts)
        known = dict.fromkeys([*_PROMPT_NAMES, *prompts])
        require(not input_type or input_type in known, "input_type", f"must be {', '.join(known)}")
        names = (name for name in (input_type, *_PROMPT_NAMES.get(input_type, ())))
        default = "" if input_type else self.text.default_prompt
        return next(filter(None, map(prompts.get, names)), default)

    async def of_texts(
        self, texts: Sequence[str], input_type: str, limit: int = -1
    ) -> EncoderInputs:
        """`limit` is a request's truncate_prompt_tokens, here and below."""
        prompt, (read, room) = self.prompt(input_type), self._new_inputs(limit)
        unpooled = 0
        if prompt and not self.text.pools_prompt:
            unpooled = len(self._tokenizer.encode(prompt).ids) - bool(self._frame.tokens)

        def add(text: _Tokens) -> None:
            wire = self._frame.around([text.ids[:room]])
            wire.unpooled = max(0, min(unpooled, len(wire.token_ids) - 1))
            read.add(wire, is_whole=text.is_whole and len(text.ids) <= room)

        await self._tokenize(prompt, texts, add)
        return read

    async def of_pairs(
        self, query: str, texts: Sequence[str], limit: int = -1, text_limit: int | None = None
    ) -> EncoderInputs:
        (read, room), queries = self._new_inputs(limit), list[_Tokens]()
        await self._tokenize(self.text.default_prompt, [query], queries.append)
        (asked,) = queries

        def add(text: _Tokens) -> None:
            pair = _cut_longest_first(asked.ids, text.ids[:text_limit], room)
            has_all = sum(map(len, pair)) == len(asked.ids) + len(text.ids)
            read.add(
                self._frame.around(pair), is_whole=has_all and asked.is_whole and text.is_whole
            )

        # Each text costs the query's tokens too, however short it is.
        await self._tokenize("", texts, add, extra=min(len(asked.ids), room))
        return read

    def of_tokens(self, lists: Sequence[Sequence[int]], limit: int = -1) -> EncoderInputs:
        """Some clients send another model's tokens, which would make a vector of nonsense."""
        (read, _), frame = self._new_inputs(limit), self._frame.tokens
        for tokens in map(list, lists):
            require(
                tokens and (not frame or [tokens[0], tokens[-1]] == frame),
                "input",
                f"has token ids that are not {self.names[0]}'s, which lie between {frame}; "
                "send text. In LangChain, set check_embedding_ctx_length=False",
            )
            check_ids(tokens, "input", self.spec.backbone.model.vocab_size)
            is_whole = len(tokens) <= read.limit
            tokens[read.limit - 1 : -1] = []
            read.add(EncoderInput(token_ids=tokens), is_whole=is_whole)
        return read

    def _new_inputs(self, limit: int) -> tuple[EncoderInputs, int]:
        """Also gives the room that the special tokens leave in each."""
        specials, most = len(self._frame.tokens), self.spec.max_tokens
        rule = f"must be -1, or more than this model's {specials} special tokens"
        require(limit == -1 or limit > specials, "truncate_prompt_tokens", rule)
        limit = most if limit == -1 else min(limit, most)
        return EncoderInputs(limit), limit - specials

    async def _tokenize(
        self, prompt: str, texts: Sequence[str], take: Callable[[_Tokens], None], extra: int = 0
    ) -> None:
        """In slices, so that tenants take turns and a client that leaves stops the work."""
        most = _CHARACTERS_PER_TOKEN * self.spec.max_tokens

        def work(waiting: list[str]) -> None:
            starts = [text[:most] for text in waiting]
            encodings = self._tokenizer.encode_batch_fast(starts, add_special_tokens=False)
            for encoding, text in zip(encodings, waiting, strict=True):
                take(_Tokens(encoding.ids, is_whole=len(text) <= most))

        waiting: list[str] = []
        characters = 0
        for count, text in enumerate(texts, 1):
            waiting.append(prompt + text[: most + 1])
            characters += len(waiting[-1]) + len(self._frame.tokens) + extra
            if characters >= _SLICE_CHARACTERS or count == len(texts):
                run = partial(work, waiting)
                run() if characters <= _INLINE_CHARACTERS else await _tokenizing.run(run)
                waiting, characters = [], 0
