from collections.abc import Sequence
from enum import Enum
from typing import overload

import numpy as np
from numpy.typing import NDArray

from common.engine.core.sampling import SamplingParams
from common.engine.ops.interface import Columns, Combination, Legs, RecurrenceShape
from common.model.tensors import ByHead

def runnable_kernels() -> list[str]: ...

class Rows:
    def __init__(self, capacity: int, width: int, /) -> None: ...
    def numpy(self) -> NDArray[np.float32]: ...

class Operand: ...

class FloatType(Enum):
    NONE = 0
    FLOAT8_E4M3FN = 1
    FLOAT16 = 2
    BFLOAT16 = 3
    FLOAT32 = 4

class Offset(Enum):
    NONE = 0
    MINIMUM = 1
    ZERO_POINT = 2

class Format:
    def __init__(
        self,
        bits: int,
        float_codes: FloatType,
        zero: int,
        table: list[int],
        block: int,
        scale_type: FloatType,
        offset: Offset,
        sub_block: int,
        sub_bits: int,
        /,
    ) -> None: ...

class Weight:
    @overload
    def __init__(self, squares: NDArray[np.uint32], /) -> None: ...
    @overload
    def __init__(
        self, sides: list[tuple[Format, NDArray[np.uint8], NDArray[np.int32] | None]], steps: int, /
    ) -> None: ...
    def finish_with(
        self,
        bias: list[float],
        scale: float,
        activation: str,
        by_head: ByHead,
        clamp: tuple[float, float],
        /,
    ) -> None: ...
    def link(self, outputs: int, rest: Weight | None, /) -> None: ...

class Experts:
    def __init__(
        self,
        ups: list[Weight],
        downs: list[Weight],
        routing: tuple[object, ...],
        bias: list[float],
        first: int,
        /,
    ) -> None: ...
    def routed_tokens(self) -> list[int]: ...

class KvKind(Enum):
    PLAIN = 0
    LATENT = 1
    INT8 = 2
    STATE = 3

def compress_weights(weights: list[Weight], /) -> int: ...

MIN_CHECKSUM_BYTES: int

class _Copies:
    def copy_out(
        self,
        first_layer: int,
        layers: int,
        pages: Sequence[int],
        seeds: Sequence[int],
        offsets: Sequence[int],
        memory: memoryview,
        /,
    ) -> bytes: ...
    def copy_in(
        self,
        first_layer: int,
        layers: int,
        pages: Sequence[int],
        seeds: Sequence[int],
        offsets: Sequence[int],
        memory: memoryview,
        checksums: bytes,
        /,
    ) -> list[int]: ...

class Pages(_Copies):
    def __init__(
        self, layers: int, count: int, kv_heads: int, head_dim: int, kind: KvKind, /
    ) -> None: ...
    def read(self, layers: list[int], pages: list[int]) -> bytes: ...
    def write(self, layers: list[int], pages: list[int], data: bytes) -> None: ...
    def can_copy(self) -> bool: ...

class Copiers:
    def __init__(self, threads: int, /) -> None: ...

class StagedPieces(_Copies):
    def __init__(
        self, memory: NDArray[np.uint8], piece_bytes: int, copiers: Copiers, /
    ) -> None: ...

TermFields = tuple[Weight, list[tuple[Weight, int, int, int, int]]]

class Adapter:
    def __init__(self, terms: list[TermFields | None], /) -> None: ...

class AdapterBatch:
    def __init__(self, groups: list[tuple[Adapter, list[int]]], /) -> None: ...

class Batch:
    def __init__(
        self,
        starts: Sequence[int],
        counts: Sequence[int],
        pages: Sequence[list[int]],
        causal: Sequence[bool],
        /,
    ) -> None: ...

class Stream:
    def __init__(self, kernels: str, threads: int, float32_inputs: bool, /) -> None: ...
    spared_cores: int
    def share_cores(self, stamps: NDArray[np.uint64], slot: int) -> None: ...
    def compressed_rows(self) -> int: ...
    def rest(self) -> None: ...
    def operand(self, capacity: int, width: int) -> Operand: ...
    def embed(self, table: Weight, tokens: list[int], scale: float, out: Rows) -> None: ...
    def embed_add(self, table: Weight, tokens: list[int], out: Rows) -> None: ...
    def layer_norm(self, x: Rows, gain: Rows, eps: float, out: Operand, rows: int) -> None: ...
    def layer_norm_in_place(self, x: Rows, gain: Rows, eps: float, rows: int) -> None: ...
    def norm_heads(
        self, x: Rows, gain: Rows, eps: float, first_column: int, heads: int, rows: int
    ) -> None: ...
    def add_experts(
        self, x: Operand, scores: Rows, experts: Experts, out: Rows, rows: int
    ) -> None: ...
    def expert_terms(
        self, x: Operand, scores: Rows, experts: Experts, chosen: Rows, terms: Rows, rows: int
    ) -> None: ...
    def to_operand(self, x: Rows, out: Operand, rows: int) -> None: ...
    def to_rows(self, x: Operand, out: Rows, rows: int) -> None: ...
    def rms_norm(self, x: Rows, gain: Rows, eps: float, out: Operand, rows: int) -> None: ...
    def linear(self, x: Operand, weight: Weight, out: Rows, rows: int) -> None: ...
    def linear_add(self, x: Operand, weight: Weight, out: Rows, rows: int) -> None: ...
    def activate(self, x: Operand, weight: Weight, out: Operand, rows: int) -> None: ...
    def preactivate(self, x: Operand, weight: Weight, out: Rows, rows: int) -> None: ...
    def apply_activation(self, x: Rows, weight: Weight, out: Operand, rows: int) -> None: ...
    def add_terms(self, x: Operand, batch: AdapterBatch, site: int, out: Rows) -> None: ...
    def rope_and_store(
        self, qkv: Rows, rope: Rows, pages: Pages, layer: int, batch: Batch
    ) -> None: ...
    def rope_rows_and_store(
        self, qkv: Rows, rope: Rows, pages: Pages, layer: int, batch: Batch
    ) -> None: ...
    def attend(
        self,
        qkv: Rows,
        pages: Pages,
        layer: int,
        batch: Batch,
        scale: float,
        window: int,
        out: Operand,
        sinks: Rows | None = None,
    ) -> None: ...
    def rotate(self, x: Rows, rope: Rows, head_dim: int, batch: Batch) -> None: ...
    def scale_by_position(self, x: Rows, width: int, factors: Rows, batch: Batch) -> None: ...
    def combine(self, how: Combination, x: Columns, y: Columns, rows: int) -> None: ...
    def convolve(
        self,
        x: Rows,
        first_column: int,
        weights: Rows,
        silu: bool,
        states: Pages,
        layer: int,
        legs: Legs,
    ) -> None: ...
    def recur(
        self,
        x: Rows,
        shape: RecurrenceShape,
        constants: Rows,
        states: Pages,
        layer: int,
        legs: Legs,
        out: Rows,
    ) -> None: ...
    def keep_rows(self, x: Rows, rows: list[int]) -> None: ...
    def run(self) -> None: ...
    def draw(
        self, logits: Rows, params: Sequence[SamplingParams]
    ) -> list[tuple[int, float, list[tuple[int, float]], float | None]]: ...
