"""Block names, checksums and frames."""

import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.kv.blocks import blocks_covering, chain_root, extend_chain, reusable_blocks
from common.kv.frames import (
    MAX_FRAME_BYTES,
    checksum,
    fill_frame,
    in_frames,
    is_well_formed,
    split_pieces,
)
from common.kv.layout import KvLayout
from kvrelay.v1.store_pb2 import Frame

ROOT = chain_root("fingerprint", b"")
TOKENS = list(range(70))
HASHES = extend_chain([], ROOT, TOKENS)


@pytest.mark.parametrize(
    ("tokens", "named", "covering", "reusable"),
    [(1, 0, 1, 0), (15, 0, 1, 0), (16, 1, 1, 0), (17, 1, 2, 1), (32, 2, 2, 1), (33, 2, 3, 2)],
)
def test_blocks_are_counted_at_their_edges(tokens, named, covering, reusable):
    assert extend_chain([], ROOT, TOKENS[:tokens]) == HASHES[:named]
    assert (blocks_covering(tokens), reusable_blocks(tokens)) == (covering, reusable)


def test_changed_token_renames_its_block_and_all_later_ones():
    for position in range(64):
        tokens = list(TOKENS)
        tokens[position] += 1 << 16
        hashes = extend_chain([], ROOT, tokens)
        assert [name for name in hashes if name in HASHES] == HASHES[: position // 16]


def test_same_tokens_in_another_place_have_another_name():
    hashes = extend_chain([], ROOT, [7] * 64)
    assert len(set(hashes)) == 4
    assert all(len(name) >= 16 for name in hashes)


def test_chain_may_be_built_a_token_at_a_time():
    hashes = []
    for end in range(len(TOKENS) + 1):
        extend_chain(hashes, ROOT, TOKENS[:end])
    assert hashes == HASHES


@pytest.mark.parametrize(
    ("fingerprint", "salt"), [("other", b""), ("fingerprint", b"tenant"), ("finger", b"print")]
)
def test_another_fingerprint_or_salt_shares_no_block(fingerprint, salt):
    assert not set(extend_chain([], chain_root(fingerprint, salt), TOKENS)) & set(HASHES)


@pytest.mark.parametrize("seed", ["1", "2"])
def test_names_do_not_depend_on_pythons_hash_seed(seed):
    program = (
        "from common.kv.blocks import chain_root, extend_chain\n"
        "print(extend_chain([], chain_root('fingerprint', b''), range(70))[-1].hex())"
    )
    environment = os.environ | {"PYTHONHASHSEED": seed}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, timeout=60)
    assert printed.decode().strip() == HASHES[-1].hex()


def test_checksum_notices_any_flipped_bit_and_a_wrong_address():
    piece = bytes(range(256)) * 2
    good = checksum(piece, HASHES[0], 3)
    assert checksum(memoryview(piece), HASHES[0], 3) == good
    assert good not in (checksum(piece, HASHES[1], 3), checksum(piece, HASHES[0], 2))
    for bit in range(8 * len(piece)):
        damaged = bytearray(piece)
        damaged[bit // 8] ^= 1 << bit % 8
        assert checksum(damaged, HASHES[0], 3) != good


@given(count=st.integers(0, 300), piece_bytes=st.integers(1, 3 * MAX_FRAME_BYTES))
def test_frames_keep_every_piece_in_order_and_are_as_full_as_allowed(count, piece_bytes):
    frames = list(in_frames(range(count), piece_bytes))
    assert [piece for frame in frames for piece in frame] == list(range(count))
    assert all(len(frame) == 1 or len(frame) * piece_bytes <= MAX_FRAME_BYTES for frame in frames)
    assert all((len(frame) + 1) * piece_bytes > MAX_FRAME_BYTES for frame in frames[:-1])


def test_frame_checksums_each_piece_under_its_own_address():
    frame = fill_frame(Frame(), [0, 1], [2, 1], b"aaaabbbb", HASHES)
    assert split_pieces(frame.data, 2) == [b"aaaa", b"bbbb"]
    assert frame.checksums == [checksum(b"aaaa", HASHES[2], 0), checksum(b"bbbb", HASHES[1], 1)]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("layers", [0, 2]),
        ("layers", [0, -1]),
        ("layers", [0]),
        ("blocks", [0, 1]),
        ("blocks", [2, 3]),
        ("blocks", [2]),
        ("checksums", [1]),
        ("data", b"aaaabbb"),
    ],
)
def test_frame_that_does_not_fit_its_header_is_noticed(field, value):
    frame = fill_frame(Frame(), [0, 1], [2, 1], b"aaaabbbb", HASHES)
    assert is_well_formed(frame, frame.data, range(1, 3), 2, 4)
    frame.ClearField(field)
    frame.MergeFrom(Frame(**{field: value}))
    assert not is_well_formed(frame, frame.data, range(1, 3), 2, 4)


def test_layout_sizes():
    layout = KvLayout(layers=30, kv_heads=3, head_dim=64, dtype="bfloat16")
    assert (layout.parts, layout.block_bytes) == ({"k": 6144, "v": 6144}, 360 << 10)
    assert KvLayout(30, 3, 64, "float32").piece_bytes == 2 * layout.piece_bytes
