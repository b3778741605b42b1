"""The ops in plain torch: the reference for the native ones, and what runs without a compiler."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from common.engine.ops.interface import NOT_FINITE, NOTHING_ALLOWED, Draw, Sample, Shaping, Span
from common.engine.ops.reference_experts import TorchExperts
from common.engine.ops.reference_pages import TorchBatch, TorchPages
from common.engine.weights import Matrix, Weights
from common.kv.blocks import blocks_covering
from common.kv.layout import KvLayout
from common.model.spec import Routing

# MKL picks its kernels in the first call of any function like this one. If several threads make
# that call together, one may get a kernel with half the precision (pytorch/pytorch#188792).
torch.ones(1).exp()


@dataclass(frozen=True)
class TorchWeight:
    values: Tensor
    bias: Tensor | None
    matrix: Matrix

    def apply(self, x: Tensor) -> Tensor:
        """The outputs, side by side whether or not they are by head."""
        cut, inputs = self.matrix.by_head, self.matrix.inputs
        starts = (cut.input_first + head * cut.input_stride for head in range(cut.heads or 1))
        products = [
            functional.linear(x[:, start : start + inputs], own, self.bias)
            for start, own in zip(starts, self.values.chunk(cut.heads or 1), strict=True)
        ]
        result = (products[0] if len(products) == 1 else torch.cat(products, 1)) * self.matrix.scale
        if self.matrix.activation == "swiglu":
            gate, up = result.chunk(2, dim=1)
            return functional.silu(gate) * up
        return functional.gelu(result, approximate="tanh") if self.matrix.activation else result

    def place(self, result: Tensor, out: Tensor) -> None:
        cut = self.matrix.by_head
        for head, own in enumerate(result.chunk(cut.heads or 1, dim=1)):
            first = cut.output_first + head * cut.output_stride
            out[: len(own), first : first + own.shape[1]] = own


class TorchOps:
    """Sums are float32. With a bfloat16 `dtype`, inputs are rounded as the native ops do."""

    backend = "torch"
    isa = "portable"
    reproducible = False
    out_of_memory: tuple[type[Exception], ...] = ()

    def __init__(self, dtype: str, threads: int, *, int8: bool = False) -> None:
        self.kv_dtype = "int8" if int8 else dtype
        self._dtype = getattr(torch, dtype)
        torch.set_num_threads(threads)

    def _rounded(self, x: Tensor) -> Tensor:
        return x.to(self._dtype).float()

    def matrices(self, weights: Weights, wanted: Sequence[Matrix]) -> list[TorchWeight]:
        def load(matrix: Matrix) -> TorchWeight:
            values = torch.from_numpy(matrix.read(weights).astype(np.float32, order="C"))
            bias = matrix.read_bias(weights)
            return TorchWeight(values, torch.tensor(bias) if bias else None, matrix)

        return [load(matrix) for matrix in wanted]

    def experts(
        self,
        ups: list[TorchWeight],
        downs: list[TorchWeight],
        routing: Routing,
        bias: list[float],
        first: int,
    ) -> TorchExperts:
        return TorchExperts(ups, downs, routing, torch.tensor(bias), first)

    def constant(self, values: NDArray[np.float32]) -> Tensor:
        return torch.tensor(values)

    def rows(self, capacity: int, width: int) -> Tensor:
        return torch.empty(capacity, width)

    def operand(self, capacity: int, width: int) -> Tensor:
        return self.rows(capacity, width)

    def pages(self, layout: KvLayout, count: int) -> TorchPages:
        return TorchPages(layout, count)

    def batch(self, spans: Sequence[Span], *, causal: bool = True) -> TorchBatch:
        return TorchBatch(spans, causal)

    def embed(self, table: TorchWeight, tokens: list[int], scale: float, out: Tensor) -> None:
        out[: len(tokens)] = table.values[tokens] * scale

    def embed_add(self, table: TorchWeight, tokens: list[int], out: Tensor) -> None:
        out[: len(tokens)] += table.values[tokens]

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float, out: Tensor, rows: int) -> None:
        out[:rows] = self._rounded(functional.rms_norm(x[:rows], x.shape[1:], gain[0], eps))

    def layer_norm(self, x: Tensor, gain: Tensor, eps: float, out: Tensor, rows: int) -> None:
        normed = functional.layer_norm(x[:rows], x.shape[1:], gain[0], gain[1], eps)
        out[:rows] = self._rounded(normed)

    def norm_heads(
        self, x: Tensor, gain: Tensor, eps: float, first_column: int, heads: int, rows: int
    ) -> None:
        width = gain.shape[1]
        own = x[:rows, first_column : first_column + heads * width].view(rows, heads, width)
        own.copy_(functional.rms_norm(own, (width,), gain[0], eps))

    def linear(self, x: Tensor, weight: TorchWeight, out: Tensor, rows: int) -> None:
        weight.place(weight.apply(x[:rows]), out)

    def linear_add(self, x: Tensor, weight: TorchWeight, out: Tensor, rows: int) -> None:
        out[:rows] += weight.apply(x[:rows])

    def activate(self, x: Tensor, weight: TorchWeight, out: Tensor, rows: int) -> None:
        weight.place(self._rounded(weight.apply(x[:rows])), out)

    def add_experts(
        self, x: Tensor, scores: Tensor, experts: TorchExperts, out: Tensor, rows: int
    ) -> None:
        _, terms = self._every_term(x[:rows], scores[:rows], experts, out.shape[1])
        out[:rows] += terms.sum(1)

    def expert_terms(
        self,
        x: Tensor,
        scores: Tensor,
        experts: TorchExperts,
        chosen: Tensor,
        terms: Tensor,
        rows: int,
    ) -> None:
        numbers, every = self._every_term(x[:rows], scores[:rows], experts, terms.shape[1])
        own = every[(experts.held.start <= numbers) & (numbers < experts.held.stop)]
        chosen[:rows], terms[: len(own)] = numbers, own

    def _every_term(
        self, x: Tensor, scores: Tensor, experts: TorchExperts, width: int
    ) -> tuple[Tensor, Tensor]:
        chosen, weights = experts.choose(scores)
        terms = x.new_zeros(*chosen.shape, width)
        for expert in set(chosen.flatten().tolist()).intersection(experts.held):
            rows, ranks = torch.where(chosen == expert)
            up, down = experts.ups[expert - experts.first], experts.downs[expert - experts.first]
            activated = self._rounded(up.apply(x[rows]))
            terms[rows, ranks] = down.apply(activated) * weights[rows, ranks, None]
        return chosen, terms

    def to_operand(self, x: Tensor, out: Tensor, rows: int) -> None:
        out[:rows] = self._rounded(x[:rows])

    def to_rows(self, x: Tensor, out: Tensor, rows: int) -> None:
        out[:rows] = x[:rows]

    def rope_and_store(
        self, qkv: Tensor, rope: Tensor, pages: TorchPages, layer: int, batch: TorchBatch
    ) -> None:
        layout, rows = pages.layout, len(batch.positions)
        heads = qkv[:rows].view(rows, -1, layout.head_dim)
        rotated = heads[:, : None if layout.latent else -layout.kv_heads, : rope.shape[1]]
        cos, sin = rope[batch.positions, None].chunk(2, dim=2)
        low, high = rotated.chunk(2, dim=2)
        rotated.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2))
        names = ["latent"] if layout.latent else ["k", "v"]
        stored = heads[:, -len(names) * layout.kv_heads :].chunk(len(names), dim=1)
        for name, own in zip(names, stored, strict=True):
            pages.store(name, layer, batch, own)

    def attend(
        self,
        qkv: Tensor,
        pages: TorchPages,
        layer: int,
        batch: TorchBatch,
        scale: float,
        window: int,
        out: Tensor,
    ) -> None:
        row, names = 0, ("latent", "latent") if pages.layout.latent else ("k", "v")
        for span, table in zip(batch.spans, batch.tables, strict=True):
            count, end = len(span.tokens), span.start + len(span.tokens)
            keys, values = (
                pages.load(name, layer, table[: blocks_covering(end)], end)[None] for name in names
            )
            queries = self._rounded(qkv[row : row + count, : out.shape[1]])
            seen = torch.ones(count, end, dtype=torch.bool).tril(
                span.start if batch.causal else end
            )
            attended = functional.scaled_dot_product_attention(
                queries.view(1, count, -1, keys.shape[-1]).transpose(1, 2),
                keys,
                values,
                attn_mask=seen.triu(span.start - window + 1) if window else seen,
                scale=scale,
                enable_gqa=True,
            )
            out[row : row + count] = self._rounded(attended[0].transpose(0, 1).flatten(1))
            row += count

    def keep_rows(self, x: Tensor, rows: list[int]) -> None:
        x[: len(rows)] = x[rows]

    def run(self) -> None:
        """Nothing is queued: each op has run by the time that it returns."""

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[Sample]:
        return [_sample(logits[row], draw) for row, draw in enumerate(draws)]

    def to_numpy(self, x: Tensor, rows: int) -> NDArray[np.float32]:
        return x[:rows].numpy().copy()

    def from_numpy(self, values: NDArray[np.float32], out: Tensor, first_row: int = 0) -> None:
        out[first_row : first_row + len(values)] = torch.tensor(values)

    def rest(self) -> None:
        """torch's threads are not shared between workers."""


def _sample(logits: Tensor, draw: Draw) -> Sample:
    if not logits.max().isfinite():
        return Sample(NOT_FINITE, 0.0, [])
    if (token := draw.given) < 0:
        scores = _shaped(logits, draw.shaping or Shaping())
        scores[list(draw.suppress)] = -torch.inf
        if not (best := scores.max()).isfinite():
            return Sample(NOTHING_ALLOWED if best < 0 else NOT_FINITE, 0.0, [])
        token = int(scores.argmax()) if draw.temperature == 0 else _pick(scores, draw)
    if draw.top_logprobs < 0:
        return Sample(token, 0.0, [])
    logprobs = logits.log_softmax(0)
    top = logits.argsort(descending=True, stable=True)[: draw.top_logprobs].tolist()
    return Sample(token, float(logprobs[token]), [(rival, float(logprobs[rival])) for rival in top])


def _shaped(logits: Tensor, shaping: Shaping) -> Tensor:
    scores = logits.clone()
    if shaping.bias:
        tokens, biases = zip(*shaping.bias, strict=True)
        scores[list(tokens)] += torch.tensor(biases)
    if shaping.history is not None:
        history, penalty = torch.tensor(shaping.history).long(), shaping.repetition_penalty
        seen = scores[history]
        scores[history] = torch.where(seen < 0, seen * penalty, seen / penalty)
        uses = history[shaping.prompt_tokens :].bincount(minlength=len(scores))
        scores -= uses * shaping.frequency_penalty + (uses > 0) * shaping.presence_penalty
    if shaping.allowed:
        bits = np.unpackbits(np.frombuffer(shaping.allowed, np.uint8), bitorder="little")
        scores[torch.from_numpy(bits[: len(scores)] == 0)] = -torch.inf
    return scores


def _pick(logits: Tensor, draw: Draw) -> int:
    ranked, tokens = logits.double().sort(descending=True, stable=True)
    weights = ((ranked[: draw.top_k or None] - ranked[0]) / draw.temperature).exp()
    mass = weights.cumsum(0)
    kept = mass[torch.searchsorted(mass, draw.top_p * mass[-1])]
    kept = kept.minimum(mass[weights >= draw.min_p][-1])
    return int(tokens[torch.searchsorted(mass, draw.uniform * kept, right=True)])
