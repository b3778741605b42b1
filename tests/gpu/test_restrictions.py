"""allowed_token_ids and bad words, in the batched sampler."""

from itertools import pairwise

from common.sampling.policy import SamplingPolicy
from common.sampling.restrictions import Restrictions
from kvrelay.v1.inference_pb2 import Sampling
from tests.engine.decoders import native_ops
from tests.engine.test_sampler import random_logits, sample
from tests.gpu.devices import cuda_ops

VOCABULARY = 99  # its mask ends inside a byte


def test_restricted_tokens_are_the_native_samplers():
    restrictions = Restrictions([3, 4, 98], [[3, 4], [98, 98]], VOCABULARY)
    policy = SamplingPolicy(Sampling(temperature=9, top_p=1), 1, restrictions=restrictions)
    tokens, on_host, on_device = [0], native_ops(), cuda_ops()
    for position in range(40):
        logits, params = random_logits(VOCABULARY, position), [policy.sampling_params(tokens)]
        tokens.append(sample(on_device, logits, params)[0].token)
        assert tokens[-1] == sample(on_host, logits, params)[0].token
    pairs = set(pairwise(tokens))
    assert set(tokens[1:]) == {3, 4, 98} and not pairs & {(3, 4), (98, 98)}
