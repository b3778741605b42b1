"""What a cluster must reply, worked out here a token at a time: no batch, cache or transfer."""

from common.engine.core.chunk import ScheduledChunk
from common.sampling.policy import SamplingPolicy
from kvrelay.v1.inference_pb2 import Sampling
from tests.cluster.harness import SAMPLED, at_once, new_salt, tokens
from tests.engine.decoders import load_decoder

PROMPTS = [tokens(length, seed=length) for length in (1, 16, 17, 33, 200, 613)]
SPLIT = {"min_prefill_tokens": 1, "max_num_batched_tokens": 90}


def expected_bits(decoder, prompt, options):
    sampling = Sampling(**{"top_p": 1} | options)
    policy, sequence, start, found = SamplingPolicy(sampling, len(prompt)), list(prompt), 0, []
    for _ in range(sampling.max_tokens):
        decoder.queue([ScheduledChunk(sequence[start:], start, list(range(64)), 1)])
        (sample,) = decoder.sample([policy.sampling_params(sequence)])
        found.append(sample[:3])
        start = len(sequence)
        sequence.append(sample.token)
    return found


def reported_bits(reply):
    assert reply.reproducible
    assert reply.token_ids == [entry.token_id for entry in reply.logprobs]
    return [
        (entry.token_id, entry.logprob, [(top.token_id, top.logprob) for top in entry.top])
        for entry in reply.logprobs
    ]


def assert_replies_as_one_process_does(
    cluster, folder, *, int8=False, quantization=None, prompts=PROMPTS, **options
):
    """Sends prompts alone and cold, then in a batch from the cache, then in a batch and cold."""
    options, decoder = SAMPLED | options, load_decoder(folder, int8=int8, quantization=quantization)
    expected = [expected_bits(decoder, prompt, options) for prompt in prompts]
    assert expected_bits(decoder, [*prompts[-1][:-1], 256], options) != expected[-1]
    block_tokens = [(len(prompt) - 1) // 16 * 16 for prompt in prompts]

    def generate(salt):
        return lambda prompt: cluster.client.generate(prompt, cache_salt=salt, **options)

    cold = list(map(same_salt := generate(new_salt()), prompts))
    cached, together = at_once(same_salt, prompts), at_once(generate(new_salt()), prompts)
    for replies in (cold, cached, together):
        assert list(map(reported_bits, replies)) == expected
    for replies in (cold, together):
        assert [(r.trace.prefilled_tokens, r.trace.pulled_tokens) for r in replies] == [
            (count, count) for count in block_tokens
        ]
    assert [reply.usage.cached_tokens for reply in cached] == block_tokens
    score = cluster.client.score(prompts[-1], cold[-1].token_ids, logprobs=options["logprobs"])
    assert score.logprobs == cold[-1].logprobs
    cluster.assert_untroubled()
