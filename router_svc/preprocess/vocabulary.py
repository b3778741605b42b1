"""Text to tokens, and tokens to bytes."""

import inspect
import re
from functools import lru_cache
from typing import Any

from tokenizers import Tokenizer

from common.machine.errors import StartupError
from common.model.files import ModelFiles
from kvrelay import InvalidRequestError
from router_svc.preprocess.tokenizing import Segmenter

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_SAMPLE = "the cat sat on the mat"
_MAX_PROBLEM = 1000  # characters; some errors quote the whole chat
# Variables that the server gives a template, besides transformers' arguments and special tokens.
_TEMPLATE_NAMES = (
    "self",
    "messages",
    "conversations",
    "raise_exception",
    "strftime_now",
    "clock_readings",
)


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {
        chr(256 + index): byte for index, byte in enumerate(others)
    }


class Vocabulary:
    def __init__(self, files: ModelFiles, chat_template: str | None = None) -> None:
        """`chat_template` replaces every template that the model has."""
        self._tokenizer = files.load_tokenizer()
        self._backend = self._tokenizer.backend_tokenizer
        self._tokenizer.chat_template = chat_template or self._tokenizer.chat_template
        if not self._tokenizer.chat_template:  # transformers 4 saved a processor's in its own file
            legacy = files.text_files.json("chat_template.json", required=False)
            self._tokenizer.chat_template = legacy.get("chat_template")
        self._backend.no_truncation()
        self._backend.no_padding()
        self._added = self._backend.get_added_tokens_decoder()
        self._added_ids = {token.content: id_ for id_, token in self._added.items()}
        self.special_tokens = frozenset(id_ for id_, token in self._added.items() if token.special)
        arguments = inspect.signature(self._tokenizer.apply_chat_template).parameters
        special = self._tokenizer.SPECIAL_TOKENS_ATTRIBUTES
        reserved = [*arguments, *special, *self._tokenizer.special_tokens_map, *_TEMPLATE_NAMES]
        self.reserved_variables = frozenset(reserved) - {"documents"}
        byte_level = "ByteLevel" in repr(self._backend.decoder)
        self._alphabet = _byte_level_alphabet() if byte_level else {}
        self.eos_token_id: int | None = self._tokenizer.eos_token_id
        self.longest_token = max(map(len, self._backend.get_vocab()))
        self.segmenter = Segmenter(self._backend)
        self.token_bytes = lru_cache(maxsize=None)(self._token_bytes)
        self._check_round_trip(files)

    def _check_round_trip(self, files: ModelFiles) -> None:
        """Catches a wrong tokenizer, since transformers guesses at whatever a folder lacks."""
        tokens = self._backend.encode(_SAMPLE, add_special_tokens=False).ids
        text = b"".join(map(self.token_bytes, tokens)).decode(errors="replace")
        if text.removeprefix(" ") != _SAMPLE:
            raise StartupError(
                f"the tokenizer in {files.text_files.location} turns {_SAMPLE!r} into {text!r}; "
                "check its files, or set tokenizer_class to TokenizersBackend in "
                "tokenizer_config.json"
            )

    def description(self) -> tuple[object, ...]:
        """Everything that decides which tokens a text or a chat becomes."""
        special = sorted(self._tokenizer.special_tokens_map.items())
        return self._backend.to_str(), self._tokenizer.chat_template, special

    def chat_template(self, *, with_tools: bool) -> str:
        templates = self._tokenizer.chat_template
        if isinstance(templates, dict):
            templates = (with_tools and templates.get("tool_use")) or templates.get("default")
        if not templates:
            raise InvalidRequestError("this model has no chat template; send a prompt", "messages")
        return str(templates)

    def apply_template(
        self, template: str, turns: object, tools: object, variables: dict[str, Any]
    ) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                turns,
                tools=tools,
                chat_template=template,
                tokenize=False,
                **{"add_generation_prompt": True} | variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            problem = f"the model's chat template refused these messages: {error}"[:_MAX_PROBLEM]
            raise InvalidRequestError(problem, "messages") from None
        return text

    async def encode(self, text: str, *, from_template: bool) -> list[int]:
        """A template writes its own special tokens, so none are added to its text."""
        return await self.segmenter.encode(text, special=not from_template) or []

    async def as_continuation(self, text: str, tokens: list[int]) -> list[int]:
        """The tokens of `text` where it follows other text.

        `tokens` are those of the text alone, before which some tokenizers put a space.
        """
        if b"".join(map(self.token_bytes, tokens)) == text.encode():
            return tokens
        anchor = await self.encode("\n", from_template=True)
        anchored = await self.encode("\n" + text, from_template=True)
        return anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else tokens

    def spellings(self, word: str) -> set[tuple[int, ...]]:
        """The word's tokens where a text begins with it, after a space, and after a line break."""
        texts = ["\n", word, f" {word}", f"\n{word}"]
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        anchor, first, spaced, anchored = (tuple(encoding.ids) for encoding in encodings)
        # Some tokenizers put a space before any text, so only the last form lacks one.
        unspaced = anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else ()
        return {first, spaced, unspaced} - {()}

    def decode(self, tokens: list[int]) -> str:
        """The inverse of `encode`: it lacks the space that some tokenizers put before a text."""
        # The batch call releases the GIL.
        return str(self._backend.decode_batch([tokens], skip_special_tokens=False)[0])

    def token_strs(self, tokens: list[int]) -> list[str]:
        return [self._backend.id_to_token(token) or "" for token in tokens]

    def plain_tokenizer(self) -> Tokenizer:
        """A copy of the tokenizer that reads the name of a special token as ordinary text."""
        plain = Tokenizer.from_str(self._backend.to_str())
        plain.encode_special_tokens = True
        return plain

    def added_token(self, text: str) -> int | None:
        """The id of the added token that spells this marker, if there is one."""
        return self._added_ids.get(text)

    def _token_bytes(self, token: int) -> bytes:
        piece: str | None = self._backend.id_to_token(token)
        if piece is None:  # many models have more logits than tokens
            return b""
        if token in self._added:
            return piece.encode()
        if self._alphabet and all(character in self._alphabet for character in piece):
            return bytes(self._alphabet[character] for character in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        # Decoders strip the space that a text begins with, so the piece is decoded after another.
        decoder = self._backend.decoder
        text: str = decoder.decode(["a", piece]) if decoder else f"a {piece}"
        return text[1:].encode()
