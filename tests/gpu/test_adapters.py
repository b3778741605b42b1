"""LoRA on the cuda ops: it matches peft, and neither company nor a graph changes a bit."""

import pytest

pytest.importorskip("peft", reason="a machine that only checks its GPU may lack it")

from common.engine.gpu.adapter_trials import ADAPTERS
from tests.engine.decoders import load_decoder, same_bits
from tests.engine.test_adapters import adapted, check_against_peft, check_company  # noqa: F401
from tests.gpu.checks import check
from tests.gpu.devices import cuda_ops, graph_decoder, slow
from tests.gpu.exact import exact_ops

pytestmark = slow


def test_terms_are_right_and_the_same_in_any_step():
    check(ADAPTERS)


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_logits_are_pefts(adapted, family):  # noqa: F811
    model, folder = adapted(family)
    check_against_peft(load_decoder(model, cuda_ops()), model, folder, 0.025)


@pytest.mark.parametrize(("make_ops", "quantization"), [(cuda_ops, None), (exact_ops, "q4_0")])
def test_company_chunks_and_graphs_change_no_bit(adapted, make_ops, quantization):  # noqa: F811
    (model, first), (_, second) = adapted(), adapted(seed=1, r=20)
    alone = load_decoder(model, make_ops(), quantization=quantization)
    busy = graph_decoder(model, make_ops(), quantization=quantization)
    found = check_company(alone, busy, (first, second))
    assert {bool(room.prompts) for room in busy._adapted_graphs} == {False, True}
    native = load_decoder(model, quantization=quantization)
    is_native = same_bits(found, check_company(native, native, (first, second)))
    assert is_native == (make_ops is exact_ops)
