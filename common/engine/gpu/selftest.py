"""A card earns `reproducible: true` here, at each start, for the model that it is to serve."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import numpy as np
import torch
import triton

from common.engine.core.cache_groups import block_layout
from common.engine.core.chunk import ScheduledChunk
from common.engine.core.wide_pool import WIDE_PAGES, WIDE_TOKENS
from common.engine.gpu.graphs import GraphDecoder
from common.engine.gpu.product_trials import MATMUL, format_trials
from common.engine.gpu.trial import Trial
from common.engine.gpu.trials import attention_trials, has_sinks, other_trials
from common.engine.layers.adapters import Adapter
from common.engine.ops.cuda.attention import Attention, PagedAttention
from common.engine.ops.cuda.flash import FLASH_ATTENTIONS, why_not_flash
from common.engine.ops.cuda.ops import CudaOps
from common.engine.ops.cuda.tiles import SAFE_TILE
from common.engine.ops.interface import Floats
from common.engine.ops.reference import TorchOps
from common.machine.errors import StartupError
from common.model.quantization.formats import Format
from common.model.spec import ModelSpec

log = logging.getLogger(__name__)

_PROBE_TOKENS = 3


class SelfTestError(StartupError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"this GPU failed the self-test: {problem}; pass --backend native")
        self.problem = problem


@contextmanager
def must_run(kernel: str, out_of_memory: tuple[type[Exception], ...]) -> Iterator[None]:
    """Any error fails the self-test, except a lack of memory, which is not the kernel's fault."""
    try:
        yield
    except out_of_memory:
        raise
    except Exception as error:  # Triton, its C compiler and flash-attn each have their own
        reason = str(error).strip().partition("\n")[0]
        raise SelfTestError(f"{kernel} did not run ({reason})") from error


def certify_kernels(ops: CudaOps, spec: ModelSpec, formats: Sequence[Format] = ()) -> str:
    """Chooses tiles and an attention that pass, and returns the digest of their arithmetic."""
    test = _KernelTest(ops)
    results = [test.choose_tiles(), *test.choose_attention(spec)]
    results += map(test.run, [*other_trials(spec), *format_trials(spec, formats)])
    ops.reproducible = True
    # Another compiler or card may order a sum differently at a size that no trial has.
    names = ops.backend, ops.kv_dtype, ops.isa, triton.__version__, ops.attention.name
    return hashlib.sha256(repr(names).encode() + b"".join(map(bytes, results))).hexdigest()[:16]


class _KernelTest:
    def __init__(self, ops: CudaOps) -> None:
        self._ops = ops
        reference = TorchOps("bfloat16", torch.get_num_threads(), int8=ops.kv_dtype == "int8")
        self._expected = cache(lambda trial: trial.run(reference, _whole(trial)))

    def run(self, trial: Trial) -> Floats:
        with must_run(trial.kernel, self._ops.out_of_memory):
            whole, chunked = (trial.run(self._ops, own) for own in (_whole(trial), trial.steps))
        expected = self._expected(trial)
        errors, sizes = (np.linalg.norm(own, axis=1) for own in (whole - expected, expected))
        if not (errors <= trial.tolerance * sizes).all():
            raise SelfTestError(f"{trial.kernel} differs from the reference ops")
        if whole.tobytes() != chunked.tobytes():
            raise SelfTestError(f"{trial.kernel} gives a row other bits in another step")
        return whole

    def choose_tiles(self) -> Floats:
        ops, tiles, results = self._ops, self._ops.tiles, []
        try:
            for tile in tiles:
                ops.tiles = (tile,)
                results.append(self.run(MATMUL))
            if len(set(map(bytes, results))) > 1:
                raise SelfTestError("matmul gives other bits in tiles of another shape")
        except SelfTestError as failure:
            log.warning("%s; using one shape of tile, which is slower", failure.problem)
            ops.tiles = (SAFE_TILE,)
            return self.run(MATMUL)
        ops.tiles = tiles
        return results[0]

    def choose_attention(self, spec: ModelSpec) -> list[Floats]:
        ops, trials = self._ops, attention_trials(spec)
        for ops.attention in [*self._flash_attentions(spec), ops.own_attention]:  # noqa: B020
            try:
                return list(map(self.run, trials))
            except SelfTestError as failure:
                log.warning("not using %s: %s", ops.attention.name, failure.problem)
        ops.attention = ops.own_attention = PagedAttention(ops.device, one_shape=True)
        return list(map(self.run, trials))

    def _flash_attentions(self, spec: ModelSpec) -> Iterator[Attention]:
        reason = why_not_flash(block_layout(spec, self._ops.kv_dtype).kv)
        if any(map(has_sinks, spec.attentions)):
            reason = "flash-attn is not used for attention with sinks"
        if reason:
            log.info("%s", reason)
            return
        for kind in FLASH_ATTENTIONS:
            try:
                yield kind()
            except ImportError as error:
                log.info("not using %s: %s", kind.package, error)


def _whole(trial: Trial) -> list[range]:
    return [range(trial.steps[-1].stop)]


def certify_model(decoder: GraphDecoder) -> None:
    """The real weights give a few tokens the same logits in steps of every size, and in each graph.

    An adapter in the step must not change them either. This also compiles every kernel, so that no
    request waits for one.
    """
    capacity = decoder.capacity
    count = min(_PROBE_TOKENS, capacity.step_tokens, capacity.context - 1)
    probe = ScheduledChunk(list(range(count)), 0, list(range(WIDE_PAGES)), count)
    room = min(capacity.context, WIDE_TOKENS) - count

    def logits(
        rows: int, chunk_tokens: int, *, last: bool = False, adapter: Adapter | None = None
    ) -> bytes:
        """The probe's logits, in a step padded to `rows` with other chunks on its own pages.

        After a prompt, the probe counts as a prompt too.
        """
        sizes = [min(chunk_tokens, rows - done) for done in range(count, rows, chunk_tokens)]
        company = [
            ScheduledChunk([1] * size, count, probe.pages, int(chunk_tokens == 1 and not last))
            for size in sizes
        ]
        own = replace(probe, adapter=adapter)
        decoder.queue([*company, own] if last else [own, *company])
        return decoder.ops.to_numpy(decoder.logits, count).tobytes()

    alone, blank = logits(count, room), decoder.adapters.blank()
    for rows in _step_sizes(capacity.step_tokens):
        if logits(rows, room) != alone:
            raise SelfTestError(f"the model gives a token other bits in a step of {rows}")
        if logits(rows, room, adapter=blank) != alone:
            raise SelfTestError(f"an adapter changes the base model's bits in a step of {rows}")
    decoder.capture_graphs()
    steps = [(rows, 1, False) for rows in decoder.graphs]
    steps += ((rows, room, last) for rows in decoder.mixed_graphs for last in (False, True))
    for rows, chunk_tokens, last in steps:
        if logits(rows, chunk_tokens, last=last) != alone:
            log.warning("the graph of %d rows gives other bits; using none, which is slower", rows)
            decoder.graphs, decoder.mixed_graphs = {}, {}
            return


def _step_sizes(most: int) -> Sequence[int]:
    """Sizes close enough together that every shape of tile is chosen for one of them."""
    sizes = (size << shift for shift in range(most.bit_length()) for size in (16, 24))
    return [*(size for size in sizes if size < most), most]
