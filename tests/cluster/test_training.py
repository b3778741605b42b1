"""What a trainer needs: processed logprobs, scores in bulk, and a seed for each prompt."""

import asyncio
import json
import math

import pytest

import kvrelay
from kvrelay.protocol.logprobs import RULED_OUT
from tests.cluster.harness import SAMPLED, at_once, bits, new_salt, tokens
from tests.tiny_models import EOS

PROCESSED = {"logprobs_mode": "processed_logprobs", "logprobs": 4}
SETTINGS = {
    "temperature": {"temperature": 0.6, "ignore_eos": True},
    "truncation": {"temperature": 1.4, "top_k": 30, "top_p": 0.8, "min_p": 0.05, "min_tokens": 99},
    "penalties": {
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.4,
        "presence_penalty": 0.2,
        "logit_bias": {EOS: 100, 70: 2},
        "min_tokens": 90,
    },
    "greedy": {"temperature": 0, "frequency_penalty": 1, "ignore_eos": True},
    "restricted": {"allowed_token_ids": [64, 65, 66, 67], "bad_words": ["ab", "cc"]},
    "grammar": {"structured_outputs": {"regex": "([a-f]{3}[0-9]){20}"}, "temperature": 0.8},
}


def values(result):
    return [entry.logprob for entry in result.logprobs]


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_processed_logprobs_have_the_same_bits_generated_and_scored(cluster, settings):
    client, prompt, sampled = cluster.client, tokens(70, 1), {"seed": 3, "max_tokens": 100}
    raw = client.generate(prompt, logprobs=4, **sampled, **settings)
    reply = client.generate(prompt, **PROCESSED, **sampled, **settings)
    assert reply.token_ids == raw.token_ids and len(raw.token_ids) > 80
    assert values(reply) != values(raw) and min(values(reply)) > RULED_OUT
    for salt in (None, new_salt()):
        score = client.score(prompt, reply.token_ids, cache_salt=salt, **PROCESSED, **settings)
        assert score.logprobs == reply.logprobs
    assert client.score(prompt, reply.token_ids, logprobs=4).logprobs == raw.logprobs


def test_processed_logprobs_are_the_raw_ones_sharpened_and_cut_and_the_same_in_a_batch(cluster):
    prompt, options = tokens(40), SAMPLED | {"temperature": 0.5, "top_k": 3, "logprobs": 4}
    raw = cluster.client.generate(prompt, **options)
    alone = cluster.client.generate(prompt, **options | PROCESSED)
    for before, after in zip(raw.logprobs, alone.logprobs, strict=True):
        weights = {own.token_id: math.exp(2 * own.logprob) for own in before.top[:3]}
        expected = {token: math.log(own / sum(weights.values())) for token, own in weights.items()}
        assert {own.token_id: own.logprob for own in after.top} == pytest.approx(expected, abs=1e-5)
    mixed = at_once(
        lambda mode: cluster.client.generate(prompt, **options | mode), [PROCESSED, {}] * 3
    )
    assert list(map(bits, mixed)) == [bits(alone), bits(raw)] * 3


def test_token_that_could_not_have_been_drawn_has_a_value_that_json_can_hold(cluster):
    client, prompt = cluster.client, tokens(20)
    first, second = client.score(prompt, [0], logprobs=2).logprobs[0].top
    found = client.score_many(
        [prompt] * 2, [[first.token_id], [second.token_id]], top_k=1, **PROCESSED
    )
    assert list(map(values, found)) == [[0], [RULED_OUT]]
    # Past a token that the grammar forbids, nothing is allowed.
    score = client.score(prompt, "abXab", structured_outputs={"regex": "[ab]+"}, **PROCESSED)
    assert [own == RULED_OUT for own in values(score)] == [False] * 2 + [True] * 3

    body = {"prompt": [*prompt, second.token_id], "echo": True, "max_tokens": 0, "top_k": 1}
    response = cluster.http("/v1/completions", body | PROCESSED)
    (choice,) = json.loads(response.text, parse_constant=pytest.fail)["choices"]
    assert choice["logprobs"]["token_logprobs"][-1] == RULED_OUT


def test_http_reports_processed_logprobs_of_a_reply_and_of_an_echo(cluster):
    prompt, options = tokens(30), SAMPLED | PROCESSED | {"top_p": 0.9}
    reply = cluster.client.generate(prompt, **options)

    def logprobs(**body):
        (choice,) = json.loads(cluster.http("/v1/completions", options | body).text)["choices"]
        return choice["logprobs"]["token_logprobs"]

    assert logprobs(prompt=prompt) == values(reply) != logprobs(prompt=prompt, logprobs_mode=None)
    assert logprobs(prompt=prompt + reply.token_ids, echo=True, max_tokens=0)[30:] == values(reply)


@pytest.mark.parametrize(
    ("options", "field", "words"),
    [
        ({"logprobs_mode": "raw_logits"}, "logprobs_mode", "raw_logits is not supported"),
        ({"logprobs_mode": "processed"}, "logprobs_mode", "must be raw_logprobs or processed_"),
        ({"temperature": 0.5}, "temperature", "only if logprobs_mode is processed_logprobs"),
        (PROCESSED | {"top_p": 2}, "top_p", "from 0 to 1"),
        (PROCESSED | {"structured_outputs": {"regex": "a"}}, "continuation", "is needed"),
    ],
)
def test_wrong_score_is_refused_by_name(cluster, options, field, words):
    with pytest.raises(kvrelay.InvalidRequestError, match=words) as refusal:
        cluster.client.score("Hello", **options)
    assert refusal.value.field == field


def test_each_prompt_gets_its_own_seed_and_its_own_continuation_in_both_clients(cluster):
    client, prompts, seeds = cluster.client, ["Hi", "Hi", tokens(90)], [5, 6, 0]
    options = SAMPLED | {"seed": None}
    replies = client.generate_many(prompts, seeds=iter(seeds), **options)
    alone = [
        client.generate(p, **options | {"seed": s}) for p, s in zip(prompts, seeds, strict=True)
    ]
    assert list(map(bits, replies)) == list(map(bits, alone))
    assert replies[0].token_ids != replies[1].token_ids
    continuations = [reply.token_ids for reply in replies]
    scores = client.score_many(prompts, continuations, logprobs=3, concurrency=2)
    assert [score.logprobs for score in scores] == [reply.logprobs for reply in replies]

    async def with_asyncio():
        async with kvrelay.AsyncClient(cluster.target) as own:
            again = await own.generate_many(prompts, seeds=seeds, **options)
            return again, await own.score_many(prompts, continuations, logprobs=3)

    for results in asyncio.run(with_asyncio()):
        assert [own.logprobs for own in results] == [reply.logprobs for reply in replies]


def test_mistakes_in_a_list_are_named(cluster):
    client = cluster.client
    with pytest.raises(ValueError, match="seeds has 1 entries for 2 prompts"):
        client.generate_many(["a", "b"], seeds=[1])
    with pytest.raises(TypeError, match="not both"):
        client.generate_many(["a"], seeds=[1], seed=1)
    with pytest.raises(TypeError, match="continuations must be a list"):
        client.score_many(["a", "b"], "cd")
    good, bad = client.score_many(["Hello", [999_999, 1]], return_exceptions=True)
    assert good.logprobs == client.score("Hello").logprobs
    assert isinstance(bad, kvrelay.InvalidRequestError) and bad.__notes__ == ["for prompts[1]"]
    with pytest.raises(kvrelay.InvalidRequestError):
        client.score_many(["Hello", [999_999, 1]])
