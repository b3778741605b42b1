"""Adjustments and suppression, then temperature, top-k, top-p and min-p, on every back end."""

from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from common.engine.core.sampling import (
    NOT_FINITE,
    NOTHING_ALLOWED,
    LogitAdjustments,
    SamplingParams,
)
from common.engine.ops.reference import TorchOps
from common.sampling.policy import SamplingPolicy, uniform
from kvrelay.v1.inference_pb2 import Sampling
from tests.engine.decoders import KERNELS, native_ops

ALMOST_ONE = 1 - 2**-53
GRID = [0.0, *((index + 0.5) / 200 for index in range(200)), ALMOST_ONE]
HISTORY = np.random.default_rng(1).integers(0, 99, 150, np.int32)
BIAS = [(3, 6.0), (int(HISTORY[-1]), 4.5), (98, -100.0)]
DRAWS = [
    SamplingParams(1.0),
    SamplingParams(0.3),
    SamplingParams(2.5, top_k=7),
    SamplingParams(1.0, top_k=1),
    SamplingParams(0.8, top_p=0.9),
    SamplingParams(1.0, top_p=0.05),
    SamplingParams(1.7, top_k=40, top_p=0.6),
    SamplingParams(0.7, top_k=20, top_p=0.8, suppress=range(0, 99, 2)),
    SamplingParams(1.0, min_p=0.1),
    SamplingParams(2.0, min_p=1.0),
    SamplingParams(3.0, top_k=50, top_p=0.9, min_p=0.2),
    SamplingParams(3.0, top_p=0.3, min_p=0.02),
    SamplingParams(1.0, adjustments=LogitAdjustments(BIAS)),
    SamplingParams(1.0, adjustments=LogitAdjustments((), HISTORY, 100, repetition_penalty=1.8)),
    SamplingParams(1.0, adjustments=LogitAdjustments((), HISTORY, 100, repetition_penalty=0.6)),
    SamplingParams(1.0, adjustments=LogitAdjustments((), HISTORY, 20, frequency_penalty=-1.5)),
    SamplingParams(1.0, adjustments=LogitAdjustments((), HISTORY, 20, presence_penalty=-2.0)),
    SamplingParams(1.0, adjustments=LogitAdjustments(allowed=b"\x25\xff\x00" * 2048)),
    SamplingParams(
        1.4,
        30,
        0.95,
        suppress=[5],
        min_p=0.01,
        adjustments=LogitAdjustments(BIAS, HISTORY, 70, 1.3, 0.4, 1),
    ),
]


@pytest.fixture(params=[*KERNELS, "torch"])
def ops(request):
    return TorchOps("float32", 1) if request.param == "torch" else native_ops(request.param)


def random_logits(count, seed=0):
    return np.random.default_rng(seed).normal(0, 3, count).astype(np.float32)


def sample(ops, logits, draws):
    rows = ops.constant(np.tile(np.asarray(logits, np.float32), (len(draws), 1)))
    return ops.sample(rows, draws)


def tokens_over(ops, logits, draw, uniforms=GRID):
    draws = [draw._replace(uniform=number) for number in uniforms]
    return [drawn.token for drawn in sample(ops, logits, draws)]


def draw_for(**sampling):
    resolved = Sampling(**{"temperature": 1.0, "top_p": 1.0} | sampling)
    return SamplingPolicy(resolved, 1).sampling_params([0])


def openai_penalties(adjustments):
    """transformers has no processor for these, so this is the formula in OpenAI's guide."""

    def process(ids, scores):
        for token, uses in Counter(ids[0, adjustments.prompt_tokens :].tolist()).items():
            scores[0, token] -= uses * adjustments.frequency_penalty + adjustments.presence_penalty
        return scores

    return process


def transformers_probabilities(logits, draw):
    """The processors are in the order in which `generate` applies them."""
    adjustments, processors, ids = draw.adjustments or LogitAdjustments(), [], [0]
    if adjustments.bias:
        bias = {(token,): value for token, value in adjustments.bias}
        processors.append(transformers.SequenceBiasLogitsProcessor(bias))
    if adjustments.history is not None:
        ids = adjustments.history.tolist()
        processors.append(
            transformers.RepetitionPenaltyLogitsProcessor(adjustments.repetition_penalty)
        )
        processors.append(openai_penalties(adjustments))
    if mask := int.from_bytes(adjustments.allowed, "little"):
        allowed = [token for token in range(len(logits)) if mask >> token & 1]
        processors.append(transformers.PrefixConstrainedLogitsProcessor(lambda *_: allowed, 1))
    if draw.suppress:
        processors.append(transformers.SuppressTokensLogitsProcessor(list(draw.suppress)))
    processors.append(transformers.TemperatureLogitsWarper(draw.temperature))
    if draw.top_k:
        processors.append(transformers.TopKLogitsWarper(draw.top_k))
    if draw.top_p < 1:
        processors.append(transformers.TopPLogitsWarper(draw.top_p))
    if draw.min_p:
        processors.append(transformers.MinPLogitsWarper(draw.min_p))
    scores = torch.tensor(logits, dtype=torch.float64)[None]
    for processor in processors:
        scores = processor(torch.tensor([ids]), scores)
    return scores[0].softmax(0).numpy()


def follows(tokens, probabilities):
    """Laid out from the likeliest down, does each number of GRID fall in its token's share?"""
    order = np.argsort(-probabilities, kind="stable")
    ends = np.empty_like(probabilities)
    ends[order] = probabilities[order].cumsum()
    shares, ends = probabilities[tokens], ends[tokens]
    return ((shares > 0) & (ends - shares - 1e-5 <= GRID) & (ends + 1e-5 >= GRID)).all()


@pytest.mark.parametrize("vocabulary", [99, 2000])
def test_distribution_is_that_of_transformers_processors(ops, vocabulary):
    for seed, draw in enumerate(DRAWS):
        logits = random_logits(vocabulary, seed)
        tokens = tokens_over(ops, logits, draw)
        assert follows(tokens, transformers_probabilities(logits, draw)), draw
        assert not follows(tokens, transformers_probabilities(logits, SamplingParams(1.2))), draw
        if draw.adjustments:
            unshaped = draw._replace(adjustments=None)
            assert not follows(tokens, transformers_probabilities(logits, unshaped)), draw


@pytest.mark.parametrize("vocabulary", [99, 49152])
def test_native_samplers_agree_exactly_and_torch_picks_the_same_tokens(vocabulary):
    logits = random_logits(vocabulary)
    draws = [
        draw._replace(uniform=number, top_logprobs=5, processed=number > 0.4)
        for draw in [SamplingParams(), *DRAWS]
        for number in (0.0, 0.13, 0.42, 0.77)
    ]
    expected = sample(native_ops(), logits, draws)
    for kernels in KERNELS:
        assert sample(native_ops(kernels, 3), logits, draws) == expected
    for ours, theirs in zip(expected, sample(TorchOps("float32", 1), logits, draws), strict=True):
        assert ours.token == theirs.token
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-4)


def test_ties_go_to_the_lowest_id(ops):
    logits = np.zeros(100)
    logits[[90, 17, 40, 18]] = 5
    (greedy,) = sample(ops, logits, [SamplingParams(top_logprobs=6)])
    assert greedy.token == 17
    assert [token for token, _ in greedy.top] == [17, 18, 40, 90, 0, 1]
    assert set(tokens_over(ops, logits, SamplingParams(1.0, top_k=3))) == {17, 18, 40}
    assert set(tokens_over(ops, logits, SamplingParams(1.0, top_p=0.3))) == {17, 18}
    assert sample(ops, logits, [SamplingParams(suppress=[17])])[0].token == 18


def test_logprobs_are_the_models_own(ops):
    logits = random_logits(1000)
    exact = torch.tensor(logits).double().log_softmax(0).numpy()
    likeliest = np.argsort(-logits)[:4].tolist()
    (drawn,) = sample(ops, logits, [SamplingParams(0.5, 10, 0.9, 0.6, 4, likeliest[:1])])
    assert drawn.token != likeliest[0]
    assert drawn.logprob == pytest.approx(exact[drawn.token], abs=1e-5)
    assert [token for token, _ in drawn.top] == likeliest
    assert [logprob for _, logprob in drawn.top] == pytest.approx(exact[likeliest], abs=1e-5)


def test_logprob_of_a_shaped_or_given_token_is_the_models_own(ops):
    logits = random_logits(99)
    favoured = SamplingParams(
        top_logprobs=2, adjustments=LogitAdjustments([(7, 100.0)], HISTORY, 0, 1.5, 1, 1)
    )
    drawn, given, plain = sample(
        ops,
        logits,
        [favoured, SamplingParams(top_logprobs=2, forced_token=7), SamplingParams(top_logprobs=2)],
    )
    assert drawn == given
    assert (drawn.token, drawn.top) == (7, plain.top)
    assert drawn.logprob == pytest.approx(float(torch.tensor(logits).log_softmax(0)[7]), abs=1e-5)


@pytest.mark.parametrize(
    "draw",
    [
        SamplingParams(forced_token=99),
        SamplingParams(adjustments=LogitAdjustments([(99, 1.0)])),
        SamplingParams(adjustments=LogitAdjustments(history=np.array([-1], np.int32))),
        SamplingParams(adjustments=LogitAdjustments(allowed=b"\xff" * 12)),
    ],
)
def test_native_sampler_refuses_what_would_reach_past_its_row(draw):
    with pytest.raises(ValueError, match=r"no such token|too short"):
        sample(native_ops(), random_logits(99), [draw])


def test_padding_is_never_chosen_when_every_logit_is_negative(ops):
    logits = [-50.0, -49.0, -51.0]
    assert set(tokens_over(ops, logits, SamplingParams(1.0))) == {0, 1, 2}
    (greedy,) = sample(ops, logits, [SamplingParams(top_logprobs=20)])
    assert [token for token, _ in greedy.top] == [1, 0, 2]


@pytest.mark.parametrize("varying", ["seed", "choice", "position"])
def test_seeded_draws_pass_a_chi_square_test(varying):
    logits, count = np.linspace(0, 3, 20, dtype=np.float32), 20_000
    key = {"seed": 0, "choice": 0, "position": 0}
    numbers = [uniform(**key | {varying: index}) for index in range(count)]
    seen = np.bincount(
        tokens_over(native_ops(), logits, SamplingParams(0.8), numbers), minlength=20
    )

    def chi_square(temperature):
        expected = count * transformers_probabilities(logits, SamplingParams(temperature))
        return ((seen - expected) ** 2 / expected).sum()

    # The 99.9th percentile for 19 degrees of freedom.
    assert chi_square(0.8) < 43.8 < chi_square(0.9)


def test_seeded_draws_through_every_filter_pass_a_chi_square_test():
    logits, count = np.linspace(0, 2, 99, dtype=np.float32), 20_000
    draw = SamplingParams(
        1.4, 20, 0.999, min_p=0.001, adjustments=LogitAdjustments(BIAS, HISTORY, 70, 1.3, 0.4, 0.2)
    )
    numbers = [uniform(5, 0, position) for position in range(count)]
    seen = np.bincount(tokens_over(native_ops(), logits, draw, numbers), minlength=99)
    kept = transformers_probabilities(logits, draw) > 0
    assert (kept.sum(), seen[~kept].sum()) == (20, 0)

    def chi_square(temperature):
        expected = transformers_probabilities(logits, draw._replace(temperature=temperature))
        return ((seen[kept] - count * expected[kept]) ** 2 / (count * expected[kept])).sum()

    assert chi_square(1.4) < 43.8 < chi_square(1.5)


@pytest.mark.parametrize("seed", [0, -1, 2**63 - 1, -(2**63)])
def test_random_number_depends_on_the_position_and_not_on_earlier_draws(seed):
    sampling = Sampling(seed=seed, temperature=1, top_p=1)
    policy = SamplingPolicy(sampling, 1)
    numbers = [policy.sampling_params([0] * length).uniform for length in range(1, 50)]
    assert len(set(numbers)) == len(numbers)
    assert all(0 <= number < 1 for number in numbers)
    assert SamplingPolicy(sampling, 1).sampling_params([9] * 49).uniform == numbers[-1]


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0},
        {"temperature": 1e-30},
        {"temperature": 1e-6},
        {"top_p": 0},
        {"top_p": 1e-300},
        {"top_k": 1},
    ],
    ids=str,
)
def test_vanishing_settings_are_greedy(ops, sampling):
    logits = random_logits(300)
    assert set(tokens_over(ops, logits, draw_for(**sampling))) == {logits.argmax()}


@pytest.mark.parametrize("top_k", [-1, 300, 301, 2**31 - 1])
def test_top_k_beyond_the_vocabulary_is_no_limit(ops, top_k):
    logits = random_logits(300)
    unlimited = tokens_over(ops, logits, draw_for())
    assert tokens_over(ops, logits, draw_for(top_k=top_k)) == unlimited
    assert tokens_over(ops, logits, draw_for(top_k=10)) != unlimited


@pytest.mark.parametrize("temperature", [1e6, 1e39, 1e308])
def test_huge_temperature_is_uniform_over_what_is_not_suppressed(ops, temperature):
    draw = draw_for(temperature=temperature, suppress_tokens=[3])
    seen = np.bincount(tokens_over(ops, random_logits(21), draw), minlength=21)
    assert seen[3] == 0
    assert set(np.delete(seen, 3)) <= {10, 11}


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(
    "draw",
    [SamplingParams(), SamplingParams(top_logprobs=2), SamplingParams(1.0, uniform=0.5)],
    ids=["greedy", "logprobs", "random"],
)
def test_logits_that_are_not_finite_give_no_token(ops, bad, draw):
    rows = np.tile(random_logits(99), (5, 1))
    rows[0, :] = rows[1, 0] = rows[2, 50] = rows[3, 98] = bad
    drawn = ops.sample(ops.constant(rows), [draw] * len(rows))
    assert [each.token == NOT_FINITE for each in drawn] == [True, True, True, True, False]


def test_suppressing_all_but_one_token_picks_it_and_all_picks_none(ops):
    logits = random_logits(40)
    logits[39] = -1000
    assert set(tokens_over(ops, logits, SamplingParams(1.0, suppress=range(39)))) == {39}
    assert (
        sample(ops, logits, [SamplingParams(1.0, suppress=range(40))])[0].token == NOTHING_ALLOWED
    )


def processed_logprobs(ops, logits, draw):
    """Of every token in turn, as scoring gets them."""
    given = [
        draw._replace(processed=True, top_logprobs=0, forced_token=token)
        for token in range(len(logits))
    ]
    return np.array([own.processed_logprob for own in sample(ops, logits, given)])


def test_processed_logprobs_are_those_of_transformers_processors(ops):
    for seed, draw in enumerate(DRAWS):
        logits = random_logits(99, seed)
        with np.errstate(divide="ignore"):
            expected = np.log(transformers_probabilities(logits, draw))
        found = processed_logprobs(ops, logits, draw)
        assert found == pytest.approx(expected, abs=1e-4), draw
        raw_draw = draw._replace(uniform=0.6, top_logprobs=20)
        raw, drawn = sample(ops, logits, [raw_draw, raw_draw._replace(processed=True)])
        assert (drawn[:2], raw.processed_logprob) == (raw[:2], None)
        assert drawn.processed_logprob == found[drawn.token]
        likeliest = np.argsort(-expected, kind="stable")[:20]
        assert drawn.top == [(at, found[at]) for at in likeliest if np.isfinite(found[at])]
        assert (dict(drawn.top) == pytest.approx(dict(raw.top), abs=1e-4)) == (draw == DRAWS[0])


def test_processed_logprobs_of_a_greedy_choice_are_those_of_the_adjusted_logits(ops):
    logits, shaping = random_logits(99), {"suppress": [4], "adjustments": LogitAdjustments(BIAS)}
    with np.errstate(divide="ignore"):
        expected = np.log(transformers_probabilities(logits, SamplingParams(1.0, **shaping)))
    found = processed_logprobs(ops, logits, SamplingParams(0.0, top_k=2, top_p=0.1, **shaping))
    assert found == pytest.approx(expected, abs=1e-4)


def test_processed_logprobs_rule_out_ties_past_the_cut_and_all_if_nothing_is_allowed(ops):
    found = processed_logprobs(ops, [1, 2, 1, 1, 0, 1], SamplingParams(0.5, top_k=3))
    assert list(np.flatnonzero(np.isfinite(found))) == [0, 1, 2]
    assert np.exp(found).sum() == pytest.approx(1)
    for temperature in (0.0, 1.0):
        nothing = SamplingParams(temperature, top_k=2, suppress=range(3))
        assert list(processed_logprobs(ops, [1, 2, 3], nothing)) == [-np.inf] * 3
