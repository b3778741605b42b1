"""Stop strings, held to a simple model of a reply."""

from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.cluster.test_clients import answer
from tests.tiny_models import BOS, EOS

A, B, OPENING = 64, 65, 27
SPECIAL = {BOS: "<s>", EOS: "</s>"}
SPELLING = {A: "a", B: "b", OPENING: "<", **SPECIAL}
FEW_TOKENS = {"logit_bias": dict.fromkeys(SPELLING, 100), "temperature": 4, "ignore_eos": True}
PROMPT = "ab<"
STOPS = st.lists(st.sampled_from([*SPELLING.values(), "s"]), min_size=1, max_size=3).map("".join)


def text_of(tokens):
    return "".join(SPELLING[token] for token in tokens if token not in SPECIAL)


def modelled(tokens, stops, min_tokens):
    """How many of these tokens a reply has, its text, and why it ends."""
    for count in range(min_tokens + 1, len(tokens) + 1):
        texts = []
        for stop in stops:
            # A stop string sees only the special tokens that it names.
            seen = [
                (character, place, token)
                for place, token in enumerate(tokens[:count], 1)
                for character in SPELLING[token]
                if token not in SPECIAL or SPECIAL[token] in stop
            ]
            for at, (_, end, _) in enumerate(seen[len(stop) - 1 :]):
                if end == count and "".join(each[0] for each in seen).startswith(stop, at):
                    texts.append("".join(c for c, _, token in seen[:at] if token not in SPECIAL))
        if texts:
            return count, min(texts, key=len), "stop"
    return len(tokens), text_of(tokens), "length"


@settings(max_examples=60)
@given(
    st.lists(STOPS, min_size=1, max_size=3), st.integers(0, 3), st.booleans(), st.integers(0, 99)
)
@example(["<s>"], 0, False, 0)
@example(["ab", "<s>a", "b</s>"], 0, True, 1)
def test_stop_strings_cut_the_reply_as_the_model_says(cluster, stops, min_tokens, echo, seed):
    options = FEW_TOKENS | {"max_tokens": 16, "seed": seed, "min_tokens": min_tokens}
    body = options | {"prompt": PROMPT, "echo": echo, "logprobs": 2, "return_token_ids": True}
    (free,) = answer(cluster, body)["choices"]
    tokens, before = free["token_ids"], PROMPT if echo else ""
    count, text, reason = modelled(tokens, stops, min_tokens)
    echoed = len(free["logprobs"]["tokens"]) - len(tokens)
    logprobs = {name: each[: echoed + count] for name, each in free["logprobs"].items()}
    offsets = [len(before + text_of(tokens[:place])) for place in range(count)]
    assert logprobs["text_offset"][echoed:] == offsets

    (whole,) = answer(cluster, body | {"stop": stops})["choices"]
    assert (whole["text"], whole["finish_reason"]) == (before + text, reason)
    assert (whole["token_ids"], whole["logprobs"]) == (tokens[:count], logprobs)

    parts = [e["choices"][0] for e in answer(cluster, body | {"stop": stops, "stream": True})]
    assert "".join(part["text"] for part in parts) == before + text
    assert [part["finish_reason"] for part in parts] == [None] * (echoed + count - 1) + [reason]
    for name, expected in logprobs.items():
        assert [entry for part in parts for entry in part["logprobs"][name]] == expected


def test_special_token_stops_a_chat_only_when_it_is_named_whole(cluster):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5, "logprobs": True}
    for stop, count, reason in (("<s>", 1, "stop"), ("<s><s>", 2, "stop"), ("s", 5, "length")):
        (choice,) = answer(cluster, chat | {"logit_bias": {BOS: 100}, "stop": stop})["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == ("", reason)
        assert [entry["token"] for entry in choice["logprobs"]["content"]] == ["<s>"] * count
