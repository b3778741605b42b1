"""Turns texts into the inputs of an embedding or a rerank model, as sentence-transformers does."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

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

_Raw = str | tuple[str, str]


@dataclass
class EncoderInputs:
    inputs: list[EncoderInput] = field(default_factory=list)
    truncated: list[int] = field(default_factory=list)  # the places of those that were cut

    @property
    def tokens(self) -> int:
        return sum(len(own.token_ids) for own in self.inputs)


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
        self._tokenizer.enable_truncation(self.spec.max_tokens, strategy="longest_first")
        if self.text.lowercase:
            steps = filter(None, [normalizers.Lowercase(), self._tokenizer.normalizer])
            self._tokenizer.normalizer = normalizers.Sequence(list(steps))
        self._frame: list[int] = self._tokenizer.encode("").ids  # its special tokens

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

    async def of_texts(self, texts: Sequence[str], input_type: str) -> EncoderInputs:
        prompt = self.prompt(input_type)
        read = await self._read([prompt + text for text in texts])
        if prompt and not self.text.pools_prompt:
            unpooled = len(self._tokenizer.encode(prompt).ids) - bool(self._frame)
            for own in read.inputs:
                own.unpooled = min(unpooled, len(own.token_ids) - 1)
        return read

    async def of_pairs(self, query: str, texts: Sequence[str]) -> EncoderInputs:
        query = self.text.default_prompt + query
        return await self._read([(query, text) for text in texts])

    def of_tokens(self, lists: Sequence[Sequence[int]]) -> EncoderInputs:
        """Some clients send another model's tokens, which would make a vector of nonsense."""
        read, limit = EncoderInputs(), self.spec.max_tokens
        for index, tokens in enumerate(map(list, lists)):
            require(
                tokens and (not self._frame or [tokens[0], tokens[-1]] == self._frame),
                "input",
                f"has token ids that are not {self.names[0]}'s, which lie between {self._frame}; "
                "send text. In LangChain, set check_embedding_ctx_length=False",
            )
            check_ids(tokens, "input", self.spec.backbone.model.vocab_size)
            if len(tokens) > limit:
                read.truncated.append(index)
                tokens[limit - 1 : -1] = []
            read.inputs.append(EncoderInput(token_ids=tokens))
        return read

    def refuse_truncated(self, read: EncoderInputs, name: str) -> None:
        if read.truncated:
            raise ContextLengthError(
                f"{name}[{read.truncated[0]}] does not fit this model's {self.spec.max_tokens:,} "
                "tokens; split it, or leave truncate unset",
                name,
            )

    async def _read(self, raws: Sequence[_Raw]) -> EncoderInputs:
        """In slices, so that tenants take turns and a client that leaves stops the work."""
        read, most = EncoderInputs(), _CHARACTERS_PER_TOKEN * self.spec.max_tokens
        waiting: list[tuple[_Raw, bool]] = []
        characters = 0
        for index, raw in enumerate(raws):
            parts = (raw,) if isinstance(raw, str) else raw
            cut = raw[:most] if isinstance(raw, str) else (raw[0][:most], raw[1][:most])
            waiting.append((cut, max(map(len, parts)) > most))
            characters += sum(min(len(part), most) for part in parts) + len(self._frame)
            if characters >= _SLICE_CHARACTERS or index == len(raws) - 1:
                work = partial(self._tokenize, waiting, read)
                work() if characters <= _INLINE_CHARACTERS else await _tokenizing.run(work)
                waiting, characters = [], 0
        return read

    def _tokenize(self, raws: list[tuple[_Raw, bool]], read: EncoderInputs) -> None:
        encodings = self._tokenizer.encode_batch_fast([raw for raw, _ in raws])
        for encoding, (_, was_cut) in zip(encodings, raws, strict=True):
            if was_cut or encoding.overflowing:
                read.truncated.append(len(read.inputs))
            second_type = sum(encoding.type_ids)
            read.inputs.append(EncoderInput(token_ids=encoding.ids, second_type=second_type))
