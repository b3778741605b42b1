"""Products and experts against the reference ops, and bit for bit against themselves."""

import numpy as np
import pytest

from common.engine.gpu.product_trials import product_trials
from common.engine.gpu.trial import ROWS
from common.engine.ops.cuda.tiles import SAFE_TILE, TILES
from common.model.spec import ExpertsSpec, Routing
from common.model.tensors import ByHead, Matrix, Part, Vectors
from tests.engine.decoders import same_bits
from tests.gpu.checks import NOISE, assert_close, check, reference
from tests.gpu.devices import SMALL_SPEC, cuda_ops, one_quick, slow
from tests.specs import changed


def product(ops, matrix, rows, *, add=False):
    """The whole of a buffer that is larger than the result, so that a stray write shows."""
    (weight,) = ops.matrices(NOISE, [matrix])
    x = ops.operand(len(rows), width := matrix.inputs * (3 if matrix.by_head.heads else 1) + 5)
    ops.to_operand(ops.constant(NOISE.tensor("x", 200, width)[rows]), x, len(rows))
    out = ops.constant(NOISE.tensor("out", 200, matrix.outputs + 9 * (not add))[[*rows, 0]])
    (ops.linear_add if add else ops.linear)(x, weight, out, len(rows))
    return ops.to_numpy(out, len(rows) + 1)


@pytest.mark.parametrize(
    ("matrix", "add"),
    one_quick(
        (Matrix((Part("w", (37, 291), bias="b"),), scale=0.3), True),
        (Matrix((Part("w", (1, 1)),)), False),
        (Matrix((Part("w", (257, 512)),)), False),
        (Matrix((Part("w", (330, 64)),)), True),
        (Matrix((Part("w", (74, 48), bias="b"),), "swiglu"), False),
        (Matrix((Part("w", (33, 130), bias="b"),), "gelu"), False),
        (Matrix((Part("w", (74, 48)),), "geglu"), False),
        (Matrix((Part("w", (33, 48)),), "relu2", learned_scale=Vectors(("s",), 1)), False),
        (Matrix((Part("w", (60, 24)),), by_head=ByHead(3, 2, 25, 3, 22)), False),
    ),
)
def test_every_tile_gives_a_row_the_same_right_product_wherever_it_is(matrix, add):
    ops, rows = cuda_ops(), list(range(131 if matrix.outputs > 40 else 35))
    first = product(ops, matrix, rows, add=add)
    assert_close(first, product(reference(), matrix, rows, add=add))
    for tile in {*TILES, SAFE_TILE}:
        ops.tiles = (tile,)
        assert same_bits(product(ops, matrix, rows[::-1], add=add)[-2::-1], first[:-1])
        assert same_bits(product(ops, matrix, [7], add=add), first[[7, -1]])


@pytest.mark.parametrize("routing", one_quick(Routing(2), Routing(2, True, 1, True, 2, 1)))
def test_ties_go_to_the_lowest_expert_and_a_row_of_nan_harms_no_other(routing):
    ops, scores = cuda_ops(), np.zeros((ROWS, 4), np.float32)
    scores[1::2] = np.nan
    ups, downs = (
        ops.matrices(NOISE, [Matrix((Part("w", shape),), activation)] * 4)
        for shape, activation in (((20, 6), "swiglu"), ((6, 10), ""))
    )
    experts, x = ops.experts(ups, downs, routing, [0.0] * 4, 0), ops.operand(ROWS, 6)
    ops.to_operand(ops.constant(np.ones((ROWS, 6), np.float32)), x, ROWS)
    out = ops.constant(np.zeros((ROWS, 6), np.float32))
    ops.add_experts(x, ops.constant(scores), experts, out, ROWS)
    found = ops.to_numpy(out, ROWS)
    assert experts.routed_tokens() == [ROWS, ROWS, 0, 0]
    assert np.isnan(found[1::2]).all() and same_bits(found[2::2], found[:-2:2]) and found[0].all()


@slow
@pytest.mark.parametrize(
    "experts",
    [
        ExpertsSpec(4, 32, Routing(2), 0, "clamped_swiglu", (1.702, 7), bias=True),
        ExpertsSpec(4, 32, Routing(2, sigmoid=True), 0, "relu2"),
        ExpertsSpec(4, 32, Routing(2), 0, "geglu"),
    ],
    ids=lambda experts: experts.activation,
)
def test_experts_of_every_kind_are_right_and_the_same_in_any_step(experts):
    (trial,) = product_trials(changed(SMALL_SPEC, feed_forward=experts))
    check(trial)
