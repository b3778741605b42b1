"""The decoder's bits depend on the tokens and on nothing else."""

import random
from itertools import accumulate

import numpy as np
import pytest

from common.engine.backends import choose_ops
from common.engine.core.chunk import ScheduledChunk
from common.engine.ops.reference import TorchOps
from common.engine.selftest.numerics import numerics_digest
from common.machine.errors import StartupError
from tests.engine.decoders import (
    KERNELS,
    last_logits,
    load_decoder,
    logits_after,
    native_ops,
    random_tokens,
    read_kv,
    same_bits,
    step,
    write_kv,
)

TOKENS = random_tokens(800)  # reaches a fourth attention segment
PAGES = list(range(50))
ENDS = [1, 2, 15, 16, 17, 255, 256, 257, 258, 511, 512, 513, 769, 800]


@pytest.fixture(scope="module")
def expected(any_llama):
    """Row n is the logits after n + 1 tokens, fed one at a time; and the KV of them all."""
    decoder = load_decoder(any_llama)
    return logits_after(decoder, TOKENS, range(1, len(TOKENS) + 1)), read_kv(decoder, PAGES)


def assert_unchanged(decoder, ends, expected):
    logits, kv = expected
    assert same_bits(logits_after(decoder, TOKENS, ends), logits[np.array(ends) - 1])
    assert read_kv(decoder, PAGES) == kv


def test_one_changed_token_in_any_segment_changes_the_logits(any_llama, expected):
    decoder = load_decoder(any_llama)
    for position in (0, 300, 600, 790):
        tokens = list(TOKENS)
        tokens[position] ^= 1
        assert not same_bits(last_logits(decoder, tokens), expected[0][-1])


@pytest.mark.parametrize("chunk", [*range(2, 18), 31, 33, 64, 100, 255, 256, 257, 513, 800])
def test_chunk_size_changes_no_bit(any_llama, expected, chunk):
    assert_unchanged(load_decoder(any_llama), [*range(chunk, 800, chunk), 800], expected)


@pytest.mark.parametrize("threads", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("kernels", KERNELS)
def test_kernels_and_threads_change_no_bit(any_llama, expected, kernels, threads):
    assert_unchanged(load_decoder(any_llama, native_ops(kernels, threads)), ENDS, expected)


@pytest.mark.parametrize("kernels", KERNELS)
def test_compressed_weights_change_no_bit(any_llama, expected, kernels):
    decoder = load_decoder(any_llama, native_ops(kernels, 2, compress=True))
    assert_unchanged(decoder, [*accumulate(range(1, 10)), 799, 800], expected)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("kernels", KERNELS)
def test_ragged_batches_on_scattered_pages_change_no_bit(any_llama, kernels, threads):
    chance = random.Random(threads)
    lengths = [1, 15, 16, 17, 32, 33, 40, 70, 260, 530]
    prompts = [random_tokens(length, seed=length) for length in lengths]
    alone = load_decoder(any_llama)
    batched = load_decoder(any_llama, native_ops(kernels, threads), pages=340)
    shuffled = chance.sample(range(340), 340)
    done = dict.fromkeys(range(len(prompts)), 0)
    while done:
        chunks, prefixes = [], []
        for index in chance.sample(list(done), len(done)):
            prompt, start = prompts[index], done.pop(index)
            end = min(len(prompt), start + chance.choice([1, 1, 5, 16, 90]))
            wanted = end == len(prompt) or chance.random() < 0.5
            chunks.append(ScheduledChunk(prompt[start:end], start, shuffled[index::10], wanted))
            prefixes += [prompt[:end]] * wanted
            if end < len(prompt):
                done[index] = end
        for row, prefix in zip(step(batched, chunks), prefixes, strict=True):
            assert same_bits(row, last_logits(alone, prefix))


@pytest.mark.parametrize("kernels", KERNELS)
def test_kv_from_another_decoder_gives_the_same_logits(any_llama, expected, kernels):
    logits, kv = expected
    decoder = load_decoder(any_llama, native_ops(kernels))
    pages = random.Random(0).sample(range(128), len(PAGES))
    write_kv(decoder, pages, kv)
    assert read_kv(decoder, pages) == kv
    assert same_bits(last_logits(decoder, TOKENS, start=784, pages=pages), logits[-1])


@pytest.mark.parametrize("layer", [0, 1, 2])
def test_one_wrong_piece_of_kv_changes_the_logits(any_llama, expected, layer):
    logits, kv = expected
    decoder = load_decoder(any_llama)
    write_kv(decoder, PAGES, kv)
    decoder.pages.write([layer], [20], decoder.pages.read([layer], [21]))
    assert not same_bits(last_logits(decoder, TOKENS, start=784), logits[-1])


@pytest.mark.parametrize("kernels", [*KERNELS, "torch"])
@pytest.mark.parametrize("poison", [b"\xc0\x7f", b"\x80\x7f"], ids=["nan", "infinity"])
def test_poison_in_unused_slots_has_no_effect(any_llama, kernels, poison):
    ops = TorchOps("bfloat16", 1) if kernels == "torch" else native_ops(kernels)
    decoder, pages = load_decoder(any_llama, ops), list(range(18))
    tokens, ends = TOKENS[:275], [1, 2, 3, 8, 15, 17, 40, 41, 257, 258, 275]
    block = poison * (decoder.layout.block_bytes // 2)
    write_kv(decoder, pages, bytes(len(block) * len(pages)))
    clean = logits_after(decoder, tokens, ends)

    write_kv(decoder, pages, block * len(pages))
    assert same_bits(logits_after(decoder, tokens, ends), clean)
    # Control: in slots that are used, it shows.
    write_kv(decoder, [3], block)
    assert not np.isfinite(last_logits(decoder, tokens, start=274)).any()


def test_poison_in_one_sequence_does_not_reach_its_neighbours(any_llama, expected):
    decoder = load_decoder(any_llama)
    write_kv(decoder, [9], b"\xc0\x7f" * (decoder.layout.block_bytes // 2))
    chunks = [
        ScheduledChunk(TOKENS[:3], 0, [0], True),
        ScheduledChunk([1, 2], 16, [9, 10], True),
        ScheduledChunk(TOKENS[:1], 0, [1], True),
    ]
    logits = step(decoder, chunks)
    assert not np.isfinite(logits[1]).any()
    assert same_bits(logits[[0, 2]], expected[0][[2, 0]])


@pytest.mark.parametrize(
    ("layer", "page", "extra"), [(3, 0, 0), (-1, 0, 0), (0, 128, 0), (0, -1, 0), (0, 0, 1)]
)
def test_a_piece_that_fits_no_page_is_refused(llama, layer, page, extra):
    decoder = load_decoder(llama)
    with pytest.raises(ValueError, match=r"no such|wrong size"):
        decoder.pages.write([layer], [page], bytes(decoder.layout.piece_bytes + extra))


def test_all_native_kernels_share_a_fingerprint_that_torch_does_not():
    digests = {numerics_digest(native_ops(name, threads)) for name in KERNELS for threads in (1, 3)}
    assert len(digests) == 1
    assert numerics_digest(TorchOps("bfloat16", 1)) not in digests


def test_backend_and_isa_are_chosen_by_name():
    assert choose_ops("auto", "auto", "bfloat16", 1).reproducible
    assert choose_ops("native", "portable", "bfloat16", 1).isa == "portable"
    assert not choose_ops("torch", "auto", "bfloat16", 1).reproducible
    absent = "avx2" if "neon" in KERNELS else "neon"
    with pytest.raises(StartupError, match=f"--isa {absent}.*portable"):
        choose_ops("native", absent, "bfloat16", 1)
