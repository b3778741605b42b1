"""The ops in plain torch: the reference for the native ones, and what runs without a compiler."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from common.engine.core.chunk import ScheduledChunk
from common.engine.core.sampling import (
    NOT_FINITE,
    NOTHING_ALLOWED,
    LogitAdjustments,
    Sample,
    SamplingParams,
)
from common.engine.ops.interface import AdapterRun, Term
from common.engine.ops.reference_experts import TorchExperts
from common.engine.ops.reference_pages import TorchBatch, TorchPages
from common.engine.ops.reference_states import RecurrentOps, TorchStates
from common.engine.ops.torch_rows import ElementwiseOps, rotate_in_place
from common.kv.layout import KvLayout, StateLayout
from common.model.spec import Routing
from common.model.tensors import Matrix
from common.model.weights import Weights

# MKL picks its kernels in the first call of a function such as exp. If several threads make that
# call together, one may get a kernel with half the precision (pytorch/pytorch#188792).
torch.ones(1).exp()

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": functional.silu,
    "geglu": partial(functional.gelu, approximate="tanh"),
    "gelu": partial(functional.gelu, approximate="tanh"),
    "gelu_erf": functional.gelu,
    "relu2": lambda x: x.relu().square(),
}


@dataclass(frozen=True)
class TorchWeight:
    values: Tensor
    bias: Tensor | None
    matrix: Matrix
    scale: float

    def apply(self, x: Tensor) -> Tensor:
        return self.activate(self.multiply(x))

    def multiply(self, x: Tensor) -> Tensor:
        """The product. If the weight is by head, the heads' outputs are concatenated."""
        by_head, inputs = self.matrix.by_head, self.matrix.inputs
        starts = (
            by_head.input_first + head * by_head.input_stride for head in range(by_head.heads or 1)
        )
        products = [
            functional.linear(x[:, start : start + inputs], weight, self.bias)
            for start, weight in zip(starts, self.values.chunk(by_head.heads or 1), strict=True)
        ]
        return (products[0] if len(products) == 1 else torch.cat(products, 1)) * self.scale

    def activate(self, x: Tensor) -> Tensor:
        activation = self.matrix.activation
        if activation == "clamped_swiglu":
            (slope, limit), (gate, up) = self.matrix.clamp, x.chunk(2, dim=1)
            gate = gate.clamp(max=limit)
            return gate * (gate * slope).sigmoid() * (up.clamp(-limit, limit) + 1)
        if self.matrix.is_gated:
            gate, up = x.chunk(2, dim=1)
            return _ACTIVATIONS[activation](gate) * up
        return _ACTIVATIONS[activation](x) if activation else x

    def place(self, result: Tensor, out: Tensor) -> None:
        """Writes the result of `apply` to `out`, with each head's part in that head's columns."""
        by_head = self.matrix.by_head
        for head, part in enumerate(result.chunk(by_head.heads or 1, dim=1)):
            first = by_head.output_first + head * by_head.output_stride
            out[: len(part), first : first + part.shape[1]] = part


class TorchOps(ElementwiseOps, RecurrentOps):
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
            scale = matrix.read_scale(weights)
            return TorchWeight(values, torch.tensor(bias) if bias else None, matrix, scale)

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

    def pages(self, layout: KvLayout | StateLayout, count: int) -> TorchPages | TorchStates:
        if isinstance(layout, StateLayout):
            return TorchStates(layout, count)
        return TorchPages(layout, count)

    def batch(self, chunks: Sequence[ScheduledChunk], *, causal: bool = True) -> TorchBatch:
        return TorchBatch(chunks, causal)

    def window_batch(self, chunks: Sequence[ScheduledChunk], window: int) -> TorchBatch:
        return self.batch(chunks)

    def embed(self, table: TorchWeight, tokens: list[int], scale: float, out: Tensor) -> None:
        out[: len(tokens)] = table.values[tokens] * scale

    def embed_add(self, table: TorchWeight, tokens: list[int], out: Tensor) -> None:
        out[: len(tokens)] += table.values[tokens]

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float, out: Tensor, rows: int) -> None:
        out[:rows] = self._rounded(functional.rms_norm(x[:rows], x.shape[1:], gain[0], eps))

    def layer_norm(self, x: Tensor, gain: Tensor, eps: float, out: Tensor, rows: int) -> None:
        normed = functional.layer_norm(x[:rows], x.shape[1:], gain[0], gain[1], eps)
        out[:rows] = self._rounded(normed)

    def layer_norm_in_place(self, x: Tensor, gain: Tensor, eps: float, rows: int) -> None:
        x[:rows] = functional.layer_norm(x[:rows], x.shape[1:], gain[0], gain[1], eps)

    def norm_heads(
        self, x: Tensor, gain: Tensor, eps: float, first_column: int, heads: int, rows: int
    ) -> None:
        width = gain.shape[1]
        head_rows = x[:rows, first_column : first_column + heads * width].view(rows, heads, width)
        head_rows.copy_(functional.rms_norm(head_rows, (width,), gain[0], eps))

    def linear(self, x: Tensor, weight: TorchWeight, out: Tensor, rows: int) -> None:
        weight.place(weight.apply(x[:rows]), out)

    def linear_add(self, x: Tensor, weight: TorchWeight, out: Tensor, rows: int) -> None:
        out[:rows] += weight.apply(x[:rows])

    def activate(self, x: Tensor, weight: TorchWeight, out: Tensor, rows: int) -> None:
        weight.place(self._rounded(weight.apply(x[:rows])), out)

    def preactivate(self, x: Tensor, weight: TorchWeight, out: Tensor, rows: int) -> None:
        out[:rows] = weight.multiply(x[:rows])

    def apply_activation(self, x: Tensor, weight: TorchWeight, out: Tensor, rows: int) -> None:
        out[:rows] = self._rounded(weight.activate(x[:rows]))

    def adapter(self, terms: Sequence[Term | None]) -> list[Term | None]:
        return list(terms)

    def adapter_batch(self, runs: Sequence[AdapterRun]) -> Sequence[AdapterRun]:
        return runs

    def add_terms(self, x: Tensor, batch: Sequence[AdapterRun], site: int, out: Tensor) -> None:
        for terms, rows in batch:
            if term := terms[site]:
                down, up = (
                    torch.from_numpy(own.astype(np.float32)) for own in (term.down, term.up)
                )
                out[rows] += self._rounded(x[rows] @ down.T) @ up.T

    def add_experts(
        self, x: Tensor, scores: Tensor, experts: TorchExperts, out: Tensor, rows: int
    ) -> None:
        _, terms = self._all_terms(x[:rows], scores[:rows], experts, out.shape[1])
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
        numbers, all_terms = self._all_terms(x[:rows], scores[:rows], experts, terms.shape[1])
        held_terms = all_terms[(experts.held.start <= numbers) & (numbers < experts.held.stop)]
        chosen[:rows], terms[: len(held_terms)] = numbers, held_terms

    def _all_terms(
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
        self.rope_rows_and_store(qkv, rope[batch.positions], pages, layer, batch)

    def rope_rows_and_store(
        self, qkv: Tensor, rope: Tensor, pages: TorchPages, layer: int, batch: TorchBatch
    ) -> None:
        layout, rows = pages.layout, len(batch.positions)
        heads = qkv[:rows].view(rows, -1, layout.head_dim)
        rotated = heads[:, : None if layout.latent else -layout.kv_heads]
        rotate_in_place(rotated, rope[:rows])
        names = ["latent"] if layout.latent else ["k", "v"]
        stored = heads[:, -len(names) * layout.kv_heads :].chunk(len(names), dim=1)
        for name, part in zip(names, stored, strict=True):
            pages.store(name, layer, batch, part)

    def attend(
        self,
        qkv: Tensor,
        pages: TorchPages,
        layer: int,
        batch: TorchBatch,
        scale: float,
        window: int,
        out: Tensor,
        sinks: Tensor | None = None,
    ) -> None:
        row, names = 0, ("latent", "latent") if pages.layout.latent else ("k", "v")
        for (start, count, _, causal), table in zip(batch.runs, batch.tables, strict=True):
            first, end = max(0, start - window + 1) if window else 0, start + count
            keys, values = (
                pages.load(name, layer, table, range(first, end))[None] for name in names
            )
            queries = self._rounded(qkv[row : row + count, : out.shape[1]])
            queries = queries.view(1, count, -1, keys.shape[-1]).transpose(1, 2)
            seen = torch.ones(count, end - first, dtype=torch.bool)
            seen = seen.tril(start - first) if causal else seen
            mask = seen.triu(start - first - window + 1) if window else seen
            if sinks is not None:  # a sink is one more key, of zeros, whose mask is its score
                keys, values = (functional.pad(own, (0, 0, 0, 1)) for own in (keys, values))
                mask = mask.log().expand(sinks.shape[1], -1, -1)
                mask = torch.cat([mask, sinks.view(-1, 1, 1).expand(-1, count, 1)], dim=2)
            attended = functional.scaled_dot_product_attention(
                queries, keys, values, attn_mask=mask, scale=scale, enable_gqa=True
            )
            out[row : row + count] = self._rounded(attended[0].transpose(0, 1).flatten(1))
            row += count

    def keep_rows(self, x: Tensor, rows: list[int]) -> None:
        x[: len(rows)] = x[rows]

    def run(self) -> None:
        """Nothing is queued: each op has run by the time that it returns."""

    def sample(self, logits: Tensor, params: Sequence[SamplingParams]) -> list[Sample]:
        return [_sample(logits[row], row_params) for row, row_params in enumerate(params)]

    def to_numpy(self, x: Tensor, rows: int) -> NDArray[np.float32]:
        return x[:rows].numpy().copy()

    def from_numpy(self, values: NDArray[np.float32], out: Tensor, first_row: int = 0) -> None:
        out[first_row : first_row + len(values)] = torch.tensor(values)

    def rest(self) -> None:
        """torch's threads are not shared between workers."""


def _sample(logits: Tensor, params: SamplingParams) -> Sample:
    if not logits.max().isfinite():
        return Sample(NOT_FINITE, 0.0, [])
    token, scores = params.forced_token, logits
    if token < 0 or params.processed:
        scores = _adjusted(logits, params.adjustments or LogitAdjustments())
        scores[list(params.suppress)] = -torch.inf
    if token < 0:
        if not (best := scores.max()).isfinite():
            return Sample(NOTHING_ALLOWED if best < 0 else NOT_FINITE, 0.0, [])
        token = int(scores.argmax()) if params.temperature == 0 else _pick(scores, params)
    if params.top_logprobs < 0:
        return Sample(token, 0.0, [])
    raw = logits.log_softmax(0)
    ranked, logprobs = (scores, _processed(scores, params)) if params.processed else (logits, raw)
    likeliest = ranked.argsort(descending=True, stable=True)[: params.top_logprobs].tolist()
    top = [(other, float(logprobs[other])) for other in likeliest]
    if not params.processed:
        return Sample(token, float(raw[token]), top)
    possible = [entry for entry in top if entry[1] > -torch.inf]
    return Sample(token, float(raw[token]), possible, float(logprobs[token]))


def _processed(scores: Tensor, params: SamplingParams) -> Tensor:
    if scores.max() == -torch.inf:
        return scores
    if params.temperature == 0:
        return scores.log_softmax(0)
    tokens, mass, kept = _truncated(scores, params)
    logprobs = (scores.double() - scores.max()) / params.temperature - kept.log()
    if params.top_k or params.top_p < 1 or params.min_p:
        logprobs[tokens[int(torch.searchsorted(mass, kept)) + 1 :]] = -torch.inf
    return logprobs.float()


def _adjusted(logits: Tensor, adjustments: LogitAdjustments) -> Tensor:
    scores = logits.clone()
    if adjustments.bias:
        tokens, biases = zip(*adjustments.bias, strict=True)
        scores[list(tokens)] += torch.tensor(biases)
    if adjustments.history is not None:
        history, penalty = torch.tensor(adjustments.history).long(), adjustments.repetition_penalty
        seen = scores[history]
        scores[history] = torch.where(seen < 0, seen * penalty, seen / penalty)
        uses = history[adjustments.prompt_tokens :].bincount(minlength=len(scores))
        scores -= uses * adjustments.frequency_penalty + (uses > 0) * adjustments.presence_penalty
    if adjustments.allowed:
        bits = np.unpackbits(np.frombuffer(adjustments.allowed, np.uint8), bitorder="little")
        scores[torch.from_numpy(bits[: len(scores)] == 0)] = -torch.inf
    return scores


def _truncated(logits: Tensor, params: SamplingParams) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens in order of likelihood, their running mass, and how much of that is kept."""
    ranked, tokens = logits.double().sort(descending=True, stable=True)
    weights = ((ranked[: params.top_k or None] - ranked[0]) / params.temperature).exp()
    mass = weights.cumsum(0)
    kept = mass[torch.searchsorted(mass, params.top_p * mass[-1])]
    return tokens, mass, kept.minimum(mass[weights >= params.min_p][-1])


def _pick(logits: Tensor, params: SamplingParams) -> int:
    tokens, mass, kept = _truncated(logits, params)
    return int(tokens[torch.searchsorted(mass, params.uniform * kept, right=True)])
