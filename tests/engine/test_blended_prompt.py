"""The benchmark that compares ways to mend reused KV must add no error of its own."""

from functools import partial

import numpy as np

from benchmarks.corpora.blending import BlendedPrompt, encode_alone
from tests.engine.decoders import last_logits, load_decoder, random_tokens, same_bits


def test_only_stored_kv_that_is_inexact_changes_the_logits(llama):
    decoder, head = load_decoder(llama), random_tokens(5)
    passages, question = [random_tokens(40, 1), random_tokens(50, 2)], random_tokens(9, 3)
    prompt = BlendedPrompt(decoder, head, passages, question, partial(encode_alone, decoder, head))
    exact = last_logits(decoder, prompt.tokens)
    first, second = (np.array(span) for span in prompt.spans)

    def logits(reused):
        computed = np.ones(len(prompt.tokens), bool)
        computed[reused] = False
        return prompt.logits(computed, [0])[0]

    assert same_bits(logits(first[::3]), exact)
    assert not same_bits(logits(second[::3]), exact)
    assert prompt.deviation[first].max() == 0 < prompt.deviation[second].min()
