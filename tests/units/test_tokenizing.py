"""A text that is tokenized in segments, against the same tokenizer given all of it."""

import asyncio
import random
import threading
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from common.model.lookup import find_model
from common.telemetry import scope
from kvrelay import ContextLengthError
from router_svc.preprocess import tokenizing
from router_svc.preprocess.threads import FairThreadPool
from router_svc.preprocess.tokenizing import Segmenter

BITS = [
    *("the", "cat", "a", "-", "a-", "It", "'s", "'", "ll", "1", "234", ".", "...", "/", "_", "é"),
    *(" ", "   ", "\n", "\r\n", "\t", "e\u0301", "\u0301", "你好", "\uff0c", "😀", "<", ">", "|"),
    *("<|im_start|>", "<|im_end|>", "<|im_", "<strips>"),
]
TEXTS = st.lists(
    st.tuples(st.sampled_from(BITS), st.sampled_from([1, 1, 1, 2, 3, 70])), max_size=60
)
# Digits in threes, signs that take line ends with them, and words that take their suffix.
WORDS = r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+(?i:'s|'ll)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501


def trained(normalizer, pre_tokenizer, **options):
    backend, draw = Tokenizer(models.BPE(**options)), random.Random(0)
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer
    samples = (
        "".join(draw.choice(BITS) * draw.randint(1, 3) for _ in range(9)) for _ in range(999)
    )
    trainer = trainers.BpeTrainer(vocab_size=200, show_progress=False)
    backend.train_from_iterator(samples, trainer)
    strips = AddedToken("<strips>", lstrip=True, rstrip=True)
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>", strips])
    ends = [(name, backend.token_to_id(name)) for name in ("<|im_start|>", "<|im_end|>")]
    backend.post_processor = processors.TemplateProcessing(
        "<|im_start|> $A <|im_end|>", special_tokens=ends
    )
    return backend


def smollm2():
    files = find_model("HuggingFaceTB/SmolLM2-135M-Instruct", None, weights=False)
    return Tokenizer.from_file(str(files.folder / "tokenizer.json"))


def split_by_regex():
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(WORDS), "isolated"), bytewise])
    return trained(normalizers.NFC(), split, ignore_merges=True)


def never_split():
    """As Llama 2's, whose merges may cross any boundary."""
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    return trained(normalizers.Sequence(spaces), None)


def metaspace():
    return trained(None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False))


@pytest.fixture(scope="module", params=[smollm2, split_by_regex, never_split, metaspace])
def pair(request):
    return (backend := request.param()), Segmenter(backend)


@settings(max_examples=50)
@given(TEXTS, st.integers(16, 40), st.integers(1, 200), st.booleans())
def test_segments_join_to_the_tokens_of_the_whole(pair, runs, segment, kept, special):
    (backend, segmenter), text = pair, "".join(bit * times for bit, times in runs)
    whole = backend.encode(text, add_special_tokens=special).ids
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenizing, "_INLINE_CHARACTERS", 0)
        patch.setattr(tokenizing, "_SEGMENT_CHARACTERS", segment)
        assert asyncio.run(segmenter.encode(text, special=special)) == whole
        assert asyncio.run(segmenter.tail(text, special=special, length=kept)) == whole[-kept:]


class Watched:
    def __init__(self, backend):
        self._backend, self.lengths = backend, []

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def encode_batch_fast(self, texts, **options):
        self.lengths += map(len, texts)
        return self._backend.encode_batch_fast(texts, **options)


def test_tokenizer_is_given_little_of_a_huge_text():
    segmenter, text = Segmenter(backend := Watched(smollm2())), "GET /a/1f 200\n" * 700_000
    assert asyncio.run(segmenter.encode(text, special=True, limit=50_000)) is None
    assert len(asyncio.run(segmenter.tail(text, special=True, length=50_000))) == 50_000
    with pytest.raises(ContextLengthError, match="over 1 MiB with no break"):
        asyncio.run(segmenter.encode("x" * 10_000_000, special=True))
    assert max(backend.lengths) < 40_000
    assert sum(backend.lengths) < 300_000


def test_tenant_with_much_work_does_not_keep_another_waiting():
    turns, order, go = FairThreadPool(1), [], threading.Event()

    def work(tenant):
        go.wait()
        order.append(tenant)

    async def ask(tenant):
        with scope.changed(tenant=tenant):
            await turns.run(partial(work, tenant))

    async def main():
        asked = asyncio.gather(*map(ask, "aaaaab"))
        await asyncio.sleep(0)
        go.set()
        await asked

    asyncio.run(main())
    assert "".join(order) == "abaaaa"
