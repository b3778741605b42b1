"""The ops of recurrent layers."""

from torch import Tensor
from triton import cdiv

from common.engine.core.cache_groups import whole_vectors
from common.engine.ops.cuda.batch import DeviceLegs, upload_legs
from common.engine.ops.cuda.device import Device
from common.engine.ops.cuda.kernels import recurrent as kernels
from common.engine.ops.cuda.kernels.arithmetic import INTERPRETED
from common.engine.ops.cuda.pages import DeviceStates
from common.engine.ops.cuda.transfers import Unrecorded
from common.engine.ops.interface import Legs, RecurrenceShape

# No bit depends on these. The interpreter's time goes by programs, so it gets few wide ones.
_COLUMNS = 256 if INTERPRETED else 32  # of one program of the recurrence
_AHEAD = 8  # how many rows ahead it fetches a prompt
_STREAM_TILE, _PROMPT_TILE = (1, 256), (64, 256 if INTERPRETED else 32)  # of the convolution
_GATE_PAIRS = 128


class RecurrentOps:
    device: Device
    _unrecorded: Unrecorded

    def state_batch(self, legs: Legs) -> DeviceLegs:
        return upload_legs(legs, self.device)

    def convolve(
        self,
        x: Tensor,
        first_column: int,
        weights: Tensor,
        silu: bool,
        states: DeviceStates,
        layer: int,
        legs: DeviceLegs,
    ) -> None:
        rows, columns = _PROMPT_TILE if legs.longest > _AHEAD else _STREAM_TILE
        self.device.launch(
            kernels.convolve,
            (cdiv(weights.shape[1], columns), legs.sequences),
            *(x[:, first_column:], weights, states.layers[layer], legs.starts, legs.legs),
            STRIDE=x.stride(0),
            FLOATS=states.layout.floats,
            CHANNELS=weights.shape[1],
            EARLIER=len(weights) - 2,
            SILU=silu,
            COLUMNS=columns,
            ROWS=rows,
            num_warps=8 if rows > 1 else 4,
            **self.device.early,
        )
        self._unrecorded[states, layer] = None

    def recur(
        self,
        x: Tensor,
        shape: RecurrenceShape,
        constants: Tensor,
        states: DeviceStates,
        layer: int,
        legs: DeviceLegs,
        out: Tensor,
    ) -> None:
        pairs = legs.rows * shape.heads
        self.device.launch(
            kernels.recurrence_gates,
            (cdiv(pairs, _GATE_PAIRS),),
            *(x, constants, gates := x.new_empty(pairs, 2), pairs),
            *(float(shape.shortest_step), float(shape.longest_step)),
            STRIDE=x.stride(0),
            HEADS=shape.heads,
            STEPS=shape.steps,
            STRENGTHS=shape.strengths,
            PAIRS=_GATE_PAIRS,
            **self.device.early,
        )
        matrices = states.layers[layer][:, shape.state_first :]
        self.device.launch(
            kernels.recur,
            (cdiv(shape.heads * whole_vectors(shape.value_dim), _COLUMNS), legs.sequences),
            *(x, gates, constants[2], matrices, legs.starts, legs.legs, out),
            STRIDE=x.stride(0),
            FLOATS=states.layout.floats,
            HEADS=shape.heads,
            KEY_HEADS=shape.key_heads,
            KEY_DIM=shape.key_dim,
            VALUE_DIM=shape.value_dim,
            QUERIES=shape.queries,
            KEYS=shape.keys,
            VALUES=shape.values,
            DELTA=shape.strengths >= 0,
            COLUMNS=_COLUMNS,
            AHEAD=_AHEAD if legs.longest > _AHEAD else 0,
            num_warps=_COLUMNS * kernels.CHAINS.value // 32,
            **self.device.early,
        )
        self._unrecorded[states, layer] = None
