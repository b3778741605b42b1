"""The batched sampler, held to the tests of the other samplers and to the native one's tokens."""

import numpy as np
import pytest

from common.engine.core.sampling import SamplingParams
from tests.engine.decoders import native_ops
from tests.engine.test_sampler import (  # noqa: F401 (they run again here, with this file's `ops`)
    DRAWS,
    random_logits,
    sample,
    test_distribution_is_that_of_transformers_processors,
    test_huge_temperature_is_uniform_over_what_is_not_suppressed,
    test_logits_that_are_not_finite_give_no_token,
    test_logprob_of_a_shaped_or_given_token_is_the_models_own,
    test_logprobs_are_the_models_own,
    test_padding_is_never_chosen_when_every_logit_is_negative,
    test_processed_logprobs_are_those_of_transformers_processors,
    test_processed_logprobs_of_a_greedy_choice_are_those_of_the_adjusted_logits,
    test_processed_logprobs_rule_out_ties_past_the_cut_and_all_if_nothing_is_allowed,
    test_suppressing_all_but_one_token_picks_it_and_all_picks_none,
    test_ties_go_to_the_lowest_id,
    test_top_k_beyond_the_vocabulary_is_no_limit,
    test_vanishing_settings_are_greedy,
)
from tests.gpu.devices import ChosenDevice, cuda_ops


@pytest.fixture
def ops():
    return cuda_ops()


@pytest.mark.parametrize("vocabulary", [99, 5003])
def test_batch_of_every_kind_of_draw_is_the_native_samplers_in_one_copy(vocabulary):
    copies = []

    class Counted(ChosenDevice):
        def begin_download(self, values):
            copies.append(values.shape)
            return super().begin_download(values)

    kinds = [
        SamplingParams(),
        SamplingParams(forced_token=5),
        SamplingParams(suppress=range(vocabulary)),
        *DRAWS,
    ]
    draws = [
        draw._replace(uniform=number, top_logprobs=top, processed=number in (0.13, 0.77))
        for number, top in ((0.0, -1), (0.13, 0), (0.42, 2), (0.77, 5))
        for draw in kinds
    ]
    logits = np.stack([random_logits(vocabulary, seed) for seed in range(len(draws))])
    logits[30, 7] = np.nan
    ours, native = (
        ops.sample(ops.constant(logits), draws) for ops in (cuda_ops(Counted()), native_ops())
    )
    assert copies == [(len(draws), 13)]
    for found, expected in zip(ours, native, strict=True):
        assert found.token == expected.token
        assert found.logprob == pytest.approx(expected.logprob, abs=1e-4)
        assert found.processed_logprob == pytest.approx(expected.processed_logprob, abs=1e-4)
        assert list(dict(found.top)) == list(dict(expected.top))
        assert dict(found.top) == pytest.approx(dict(expected.top), abs=1e-4)


@pytest.mark.parametrize("step", [0.0, 0.5, 1e-6])
def test_draws_among_thousands_of_ties_and_near_ties_are_the_native_samplers(step):
    """With a step of 1e-6 all scores share one bucket. The others put many tokens on one score."""
    logits = np.float32(step) * np.random.default_rng(0).integers(-4, 4, 5003).astype(np.float32)
    draws = [
        SamplingParams(1.0, top_k, top_p, number)
        for top_k, top_p in ((0, 1.0), (3001, 1.0), (0, 0.61), (4000, 0.9))
        for number in (0.0, 0.37, 0.99999)
    ]
    ours, native = (
        [own.token for own in sample(ops, logits, draws)] for ops in (cuda_ops(), native_ops())
    )
    assert ours == native and len(set(ours)) > 6
