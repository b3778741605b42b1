"""The last part of a vision encoder, which makes one token of each square of patches.

Each place in the square is a *corner*. The residual has its patches by corner, and then by token.
A merger's `write` reads it, and writes a row for each token.
"""

from functools import reduce

import numpy as np

from common.engine.layers.norm import Norm
from common.engine.layers.parameters import Parameters
from common.engine.layers.site import Tensors
from common.engine.layers.workspace import Buffers, Workspace
from common.engine.ops.interface import Floats, Rows
from common.model.spec import MergerKind, NormSpec, Vision
from common.model.tensors import Matrix, Part, linear_part


class _Base:
    def __init__(self, vision: Vision, parameters: Parameters, space: Workspace) -> None:
        self._parameters, self._space, self._ops = parameters, space, space.ops
        self._corners, self._width = vision.shuffle**2, vision.encoder.hidden_size
        self._final_norm = Norm(vision.encoder.final_norm, parameters, "final_norm")

    def _normed(self, tokens: int) -> Floats:
        """As [corner][token][dimension]."""
        space, rows = self._space, self._corners * tokens
        self._final_norm.write(space.residual, space.normed, rows)
        self._ops.to_rows(space.normed, space.residual, rows)
        return self._ops.to_numpy(space.residual, rows).reshape(self._corners, tokens, -1)


class Projection(_Base):
    """Projects a square's patches laid side by side. Each corner has columns of its own."""

    @staticmethod
    def tensors(vision: Vision, text_width: int) -> Tensors:
        spec, corners, tensors = vision.encoder, vision.shuffle**2, Tensors()
        name, width = f"{spec.names.head}.weight", spec.hidden_size
        for corner in range(corners):
            inputs = range(corner * width, (corner + 1) * width)
            part = Part(name, (text_width, corners * width), inputs=inputs)
            tensors[f"corner {corner}"] = Matrix((part,))
        return tensors

    def write(self, out: Rows, tokens: int) -> None:
        space = self._space
        for corner in range(self._corners):
            self._ops.keep_rows(space.residual, list(range(corner * tokens, (corner + 1) * tokens)))
            self._final_norm.write(space.residual, space.normed, tokens)
            projection = self._parameters.linear(f"corner {corner}")
            (projection.add if corner else projection.write)(space.normed, out, tokens)


def _pooled_norm(vision: Vision) -> NormSpec:
    return NormSpec(vision.encoder.final_norm.eps, plus_one=True)


class Pooling(_Base):
    """Projects a norm of the mean of a square's patches."""

    @staticmethod
    def tensors(vision: Vision, text_width: int) -> Tensors:
        prefix, width = vision.encoder.names.head, vision.encoder.hidden_size
        part = Part(f"{prefix}.mm_input_projection_weight", (width, text_width), transposed=True)
        return {
            "pooled norm": Norm.tensors(_pooled_norm(vision), f"{prefix}.mm_soft_emb_norm", width),
            "projection": Matrix((part,)),
        }

    def __init__(self, vision: Vision, parameters: Parameters, space: Workspace) -> None:
        super().__init__(vision, parameters, space)
        self._norm = Norm(_pooled_norm(vision), parameters, "pooled norm")

    def write(self, out: Rows, tokens: int) -> None:
        # The corners are added in turn, since numpy's own sum promises no order.
        space, total = self._space, reduce(np.add, self._normed(tokens))
        self._ops.from_numpy(total / np.float32(self._corners), space.residual)
        self._norm.write(space.residual, space.normed, tokens)
        self._parameters.linear("projection").write(space.normed, out, tokens)


class SquareMlp(_Base):
    """An MLP over a square's patches laid side by side."""

    @staticmethod
    def tensors(vision: Vision, text_width: int) -> Tensors:
        prefix, width = vision.encoder.names.head, vision.shuffle**2 * vision.encoder.hidden_size
        up = linear_part(f"{prefix}.linear_fc1", width, width, bias=True)
        down = linear_part(f"{prefix}.linear_fc2", text_width, width, bias=True)
        return {"up": Matrix((up,), "gelu_erf"), "down": Matrix((down,))}

    def __init__(self, vision: Vision, parameters: Parameters, space: Workspace) -> None:
        super().__init__(vision, parameters, space)
        own, width = Buffers(space.ops, vision.tokens), self._corners * self._width
        self._squares = own.rows("squares", width)
        self._x, self._activated = (own.operand(name, width) for name in ("squares", "activated"))

    def write(self, out: Rows, tokens: int) -> None:
        self._ops.from_numpy(np.hstack(list(self._normed(tokens))), self._squares)
        self._ops.to_operand(self._squares, self._x, tokens)
        self._parameters.linear("up").activate(self._x, self._activated, tokens)
        self._parameters.linear("down").write(self._activated, out, tokens)


MERGERS: dict[MergerKind, type[Projection | Pooling | SquareMlp]] = {
    "projection": Projection,
    "pooling": Pooling,
    "mlp": SquareMlp,
}
