"""Block names, checksums and frames."""

import os
import subprocess
import sys
from array import array
from itertools import pairwise, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.kv.blocks import blocks_covering, chain_root, extend_chain, reusable_blocks
from common.kv.frames import (
    MAX_FRAME_BYTES,
    Expected,
    MalformedError,
    decode,
    encode_frame,
    grids_in,
    in_arena,
    in_frame,
)
from common.kv.layout import KvLayout
from common.kv.pieces import Grid, PieceSet, checksum, seed_of, source_of, split_pieces
from common.kv.transports.interface import offsets_within
from kvrelay.v1.store_pb2 import Frame, PlacedPieces, PullResponse, PushRequest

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


@given(blocks=st.integers(0, 40), layers=st.integers(0, 40), most=st.integers(0, 100))
def test_split_grid_has_every_piece_once_in_parts_as_full_as_allowed(blocks, layers, most):
    whole = Grid(range(3, 3 + blocks), range(2, 2 + layers))
    parts = list(whole.split(most))
    pieces = [piece for part in parts for piece in zip(*part.each_piece(), strict=True)]
    assert sorted(pieces) == sorted(product(whole.layers, whole.blocks))
    assert all(0 < len(part) <= max(most, 1) for part in parts)
    for part, following in pairwise(parts):
        assert part.layers != following.layers or len(part) + len(part.layers) > most


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3))))
def test_any_list_of_pieces_is_made_of_grids_in_its_own_order(pieces):
    grids = grids_in([layer for layer, _ in pieces], [block for _, block in pieces])
    assert [own for grid in grids for own in zip(*grid.each_piece(), strict=True)] == pieces


def test_source_checksums_each_piece_under_its_own_address():
    pieces = PieceSet([2, 1], range(1, 2), [seed_of(HASHES[2]), seed_of(HASHES[1])], 4)
    memory = memoryview(bytearray(b"." * 10))
    checksums = source_of(lambda *_: b"aaaabbbb")(pieces, memory, [6, 0])
    assert memory == b"bbbb..aaaa"
    expected = [checksum(b"aaaa", HASHES[2], 1), checksum(b"bbbb", HASHES[1], 1)]
    assert array("Q", checksums).tolist() == expected


@pytest.mark.parametrize("carrier", [PushRequest, PullResponse])
@pytest.mark.parametrize("piece_bytes", [1, 63, 64, 8192, MAX_FRAME_BYTES])
def test_frame_written_by_hand_is_what_protobuf_writes_and_reads(carrier, piece_bytes):
    data, checksums = os.urandom(2 * piece_bytes), [1, (1 << 64) - 1]
    message = carrier(frame=Frame(layers=[4, 5], blocks=[300, 300], checksums=checksums, data=data))
    raw = encode_frame(
        carrier, [Grid([300], range(4, 6))], array("Q", checksums).tobytes(), split_pieces(data, 2)
    )
    assert raw == message.SerializeToString()
    decoded, view = decode(carrier, raw)
    assert (view, decoded.frame.checksums) == (data, checksums)
    assert view.obj is raw, "the data was copied"


def test_frame_with_its_fields_in_another_order_is_read_too():
    late = PullResponse(frame=Frame(layers=[1]), missing_blocks=[7]).SerializeToString()
    raw = PullResponse(frame=Frame(data=b"abcd")).SerializeToString() + late
    decoded, view = decode(PullResponse, raw)
    assert (view, decoded.frame.layers, decoded.missing_blocks) == (b"abcd", [1], [7])


def test_message_that_is_cut_short_is_malformed():
    raw = PullResponse(frame=Frame(layers=[1], data=b"abcd")).SerializeToString()
    for end in range(1, len(raw)):
        with pytest.raises(MalformedError):
            decode(PullResponse, raw[:end])


EXPECTED = Expected(blocks=range(1, 3), layers=range(2), piece_bytes=4)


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
    fields = {"layers": [0, 1], "blocks": [2, 1], "checksums": [1, 2], "data": b"aaaabbbb"}
    sound, changed = Frame(**fields), Frame(**fields | {field: value})
    assert [own.data for own in in_frame(sound, sound.data, EXPECTED)] == [b"aaaa", b"bbbb"]
    with pytest.raises(MalformedError):
        in_frame(changed, changed.data, EXPECTED)


@pytest.mark.parametrize(
    "change",
    [
        {"blocks": [0, 1]},
        {"blocks": [2, 3]},
        {"blocks": [], "checksums": b""},
        {"first_layer": -1, "end_layer": 1},
        {"first_layer": 1, "end_layer": 3},
        {"first_layer": 2, "end_layer": 0},
        {"checksums": bytes(31)},
    ],
)
def test_placed_pieces_that_do_not_fit_their_header_are_noticed(change):
    fields = {"blocks": [2, 1], "end_layer": 2, "checksums": bytes(32)}
    assert len(in_arena(PlacedPieces(**fields), EXPECTED).grid) == 4
    with pytest.raises(MalformedError):
        in_arena(PlacedPieces(**fields | change), EXPECTED)


@pytest.mark.parametrize("slots", [[0], [0, -4], [0, 93], [0, 8, 16]])
def test_slots_outside_the_arena_are_noticed(slots):
    pieces = PieceSet([2, 1], range(1, 2), [0, 0], 4)
    assert offsets_within(100, pieces, [0, 92]) == [4, 96]
    with pytest.raises(MalformedError):
        offsets_within(100, pieces, slots)


def test_layout_sizes():
    layout = KvLayout(layers=30, kv_heads=3, head_dim=64, dtype="bfloat16")
    assert (layout.parts, layout.block_bytes) == ({"k": 6144, "v": 6144}, 360 << 10)
    assert KvLayout(30, 3, 64, "float32").piece_bytes == 2 * layout.piece_bytes
