"""`--quantization`: shows a float checkpoint's matrices as quantised, a few rows at a time."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from common.machine.errors import StartupError
from common.model.quantization.formats import GROUP, Format, Quantized
from common.model.quantization.ggml import FORMATS, unpack
from common.model.safetensors.configs import already_quantized
from common.model.spec import ModelSpec
from common.model.weight_files import FLOAT_TYPES, TensorInfo
from common.model.weight_names import LAYER_EMBEDDING
from common.model.weights import Checkpoint, plain_name

Choice = Literal["q8_0", "q4_0"]

_RECURRENT_MATRICES = ("in_proj", "in_proj_qkv", "in_proj_z", "in_proj_qkvz", "out_proj")
_WEIGHTS_AT_ONCE = 1 << 16  # so that the quantiser's temporaries stay in the cache


def _layer_matrices(spec: ModelSpec) -> re.Pattern[str]:
    """Matches the plain names of the layers' matrices, apart from two kinds that stay floats.

    A router is small, and its rounding would change which experts run. Latent attention multiplies
    by kv_b_proj in both directions, and blocks run in only one.
    """
    names = spec.names
    templates = (
        *(f"{names.attention}.{name}_proj" for name in ("q", "k", "v", "q_a", "q_b")),
        f"{names.attention}.kv_a_proj_with_mqa",
        *(names.fused_qkv, names.attention_out, names.gate, names.up, names.down, *names.expert),
        *names.shared_names,
        *(f"{names.recurrent}.{name}" for name in _RECURRENT_MATRICES if names.recurrent),
    )
    escaped = "|".join(re.escape(plain_name(template)) for template in templates if template)
    return re.compile(re.sub(r"\\\{\d\\\}", r"\\d+", escaped))


def _is_quantized(info: TensorInfo) -> bool:
    return info.format is not None and info.format.scale_type is not None


class _Changes:
    """Which tensors are transposed, and which are quantised to what. Headers alone decide it."""

    def __init__(
        self, spec: ModelSpec, tensors: Mapping[str, TensorInfo], choice: Choice | None
    ) -> None:
        stored = {key: info.format for key, info in tensors.items() if _is_quantized(info)}
        if choice and stored:
            raise already_quantized(
                choice, ", ".join(sorted({own.name for own in stored.values() if own}))
            )
        floats = {key for key, info in tensors.items() if info.dtype in FLOAT_TYPES.values()}
        floats |= {key for key, info in tensors.items() if info.format}
        floats = {key for key in floats - stored.keys() if len(tensors[key].shape) > 1}
        in_layers = _layer_matrices(spec)
        layers = {key for key in tensors if in_layers.fullmatch(plain_name(key))}
        self.spec, self.tensors, self.transposed = spec, dict(tensors), set[str]()
        # Blocks run along the inputs, so a quantised matrix always has its outputs first.
        if spec.names.inputs_first and (choice or layers & stored.keys()):
            self.spec = replace(spec, names=replace(spec.names, inputs_first=False))
            self.transposed = layers & floats
        for key in self.transposed:
            self.tensors[key] = TensorInfo(tensors[key].dtype, tensors[key].shape[::-1])
        self.formats: dict[str, Format] = {}
        for key in floats if choice else ():
            own = _chosen_format(spec, plain_name(key), key in layers, str(choice).upper())
            if own and self.tensors[key].shape[-1] % GROUP == 0:
                self.formats[key] = own
                self.tensors[key] = self.tensors[key]._replace(format=own)


def _chosen_format(spec: ModelSpec, name: str, in_layer: bool, type_name: str) -> Format | None:
    embedding, head = plain_name(spec.names.embedding), plain_name(spec.names.head)
    if name == head or (name == embedding and spec.tied_embeddings):
        return FORMATS["Q8_0"]  # the head's errors go straight into the logits
    return (
        FORMATS[type_name] if in_layer or name in (embedding, plain_name(LAYER_EMBEDDING)) else None
    )


def _quantize(key: str, values: NDArray[Any], own: Format) -> Quantized:
    # Imported late, because the import is slow and a start from the packed cache does not need it.
    from gguf import GGMLQuantizationType, quants

    kind, step = GGMLQuantizationType[own.name], max(1, _WEIGHTS_AT_ONCE // values.shape[1])
    with np.errstate(all="ignore"):
        blocks = [
            quants.quantize(values[first : first + step].astype(np.float32, order="C"), kind)
            for first in range(0, len(values), step)
        ]
    quantized = unpack(own.name, np.concatenate(blocks))
    if not quantized.is_finite():
        raise StartupError(
            f"{key} has values that are not finite, or too large for {own.name}; "
            "leave --quantization out"
        )
    return quantized


class _QuantizedOnLoad:
    def __init__(self, stored: Checkpoint, changes: _Changes) -> None:
        self._stored, self._changes, self.tensors = stored, changes, changes.tensors

    def read(self, key: str, rows: slice | None) -> NDArray[Any] | Quantized:
        rows = rows and slice(*rows.indices(self.tensors[key].shape[0])[:2])
        values: NDArray[Any] | Quantized
        if key in self._changes.transposed:
            values = self._stored.read_columns(key, rows or slice(None)).T
        else:
            values = self._stored.read(key, rows)
        if (own := self._changes.formats.get(key)) is None:
            return values
        floats = values.values() if isinstance(values, Quantized) else values
        return _quantize(key, floats.reshape(-1, floats.shape[-1]), own)


def tensors_on_load(
    spec: ModelSpec, tensors: Mapping[str, TensorInfo], choice: Choice | None
) -> tuple[ModelSpec, dict[str, TensorInfo]]:
    """The spec and the tensors that `quantize_on_load` would give, without reading a weight."""
    changes = _Changes(spec, tensors, choice)
    return changes.spec, changes.tensors


def quantize_on_load(
    spec: ModelSpec, checkpoint: Checkpoint, choice: Choice | None
) -> tuple[ModelSpec, Checkpoint]:
    """The model as it is served. `spec` must already be fitted to the checkpoint's tensors.

    This is needed without a choice too: GPTQ stores GPT-2's matrices with their outputs first.
    """
    changes = _Changes(spec, checkpoint.tensors, choice)
    recipe = [(key, "transposed") for key in changes.transposed]
    recipe += [(key, own.name) for key, own in changes.formats.items()]
    if not recipe:
        return changes.spec, checkpoint
    view = _QuantizedOnLoad(checkpoint, changes)
    return changes.spec, checkpoint.seen_through(view, sorted(recipe))
