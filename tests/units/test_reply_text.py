"""Streamed text: whole characters, and no part of a stop string."""

from hypothesis import given
from hypothesis import strategies as st

from router_svc.output.reply_text import ReplyText


def stream(tokens, stops=()):
    reply, pieces = ReplyText(stops), []
    for count, token in enumerate(tokens, 1):
        pieces.append(reply.add(token, last=count == len(tokens)))
        if reply.stopped:
            break
    return pieces, reply.stopped


def cut(text, sizes):
    data, tokens = text.encode(), []
    for size in sizes:
        tokens.append(data[:size])
        data = data[size:]
    return [*tokens, data]


def test_stop_string_that_spans_tokens_is_never_streamed():
    tokens = [b"one E", b"N", b"D two"]
    assert stream(tokens, ["END"]) == (["one ", "", ""], True)
    assert stream(tokens) == (["one E", "N", "D two"], False)


def test_false_start_is_released_as_soon_as_it_is_ruled_out():
    assert stream([b"E", b"N", b"E", b"x", b"y"], ["END"]) == (["", "", "EN", "Ex", "y"], False)


def test_false_start_is_released_when_the_reply_ends():
    assert stream([b"a E", b"N"], ["END"]) == (["a ", "EN"], False)


def test_stop_string_is_found_inside_its_own_false_start():
    assert stream([b"a", b"a", b"a", b"b"], ["aab"]) == (["", "", "a", ""], True)


def test_earliest_stop_string_in_a_token_wins():
    assert stream([b"1 two three"], ["three", "two"]) == (["1 "], True)


def test_character_is_sent_when_its_last_byte_arrives():
    assert stream(cut("😀你", [1] * 6))[0] == ["", "", "", "😀", "", "", "你"]


def test_character_cut_short_by_the_end_is_dropped():
    assert stream([b"a", "😀".encode()[:2]])[0] == ["a", ""]


def test_invalid_byte_does_not_hold_up_what_follows():
    assert stream([b"\xff", b"a", b"b"])[0] == ["\ufffd", "a", "b"]


sizes = st.lists(st.integers(0, 4), max_size=40)
letters = "ab 😀你"


@given(text=st.text(), sizes=sizes)
def test_pieces_join_to_the_text_however_it_is_cut(text, sizes):
    assert "".join(stream(cut(text, sizes))[0]) == text


@given(
    text=st.text(letters, min_size=8, max_size=30),
    stops=st.lists(st.text(letters, min_size=1, max_size=3), min_size=1, max_size=3),
    sizes=sizes,
)
def test_reply_is_the_text_before_the_first_stop_string_to_appear(text, stops, sizes):
    tokens = cut(text, sizes)
    expected = text, False
    for count in range(1, len(tokens) + 1):
        so_far = b"".join(tokens[:count]).decode(errors="ignore")
        if found := [so_far.index(stop) for stop in stops if stop in so_far]:
            expected = so_far[: min(found)], True
            break
    pieces, stopped = stream(tokens, stops)
    assert ("".join(pieces), stopped) == expected
