"""A model as its files have it: config.json's spec, fitted to the tensors that are there."""

import hashlib
import logging
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from common.engine.ops.interface import Floats
from common.engine.runner.footprint import (
    cuda_weight_bytes,
    formats_used,
    native_weight_bytes,
    tensor_names,
    weight_values,
)
from common.model.files import ModelFiles
from common.model.identity import spec_identity
from common.model.on_load import Choice
from common.model.opening import open_weights
from common.model.quantization.formats import Format
from common.model.shards import Shard
from common.model.spec import ModelSpec, Vision
from common.model.weight_names import OTHER_MODELS, STORED_CONSTANTS
from common.model.weights import Checkpoint

log = logging.getLogger(__name__)

# An image processor's default mean and deviation, if they are not 0.5. These are CLIP's.
_USUAL_LEVELS = {
    "qwen2_vl": ([0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711])
}


def short_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class StoredModel:
    spec: ModelSpec
    checkpoint: Checkpoint
    pixel_levels: Floats

    @property
    def digest(self) -> str:
        """Covers the weights' content and the configuration."""
        levels = self.pixel_levels.tobytes()
        return short_digest(self.checkpoint.identity, spec_identity(self.spec), levels)

    @property
    def dtype(self) -> str:
        return self.checkpoint.dtype(f"{self.spec.names.embedding}.weight")

    @cached_property
    def formats(self) -> list[Format]:
        return formats_used(self.spec, self.checkpoint.format)

    @property
    def quantization(self) -> str:
        """The names of the formats that are smaller than bfloat16. Empty for a float model."""
        return ", ".join(dict.fromkeys(own.name for own in self.formats if own.scale_type))

    def weight_bytes(self, shard: Shard, backend: str) -> int:
        """The torch ops expand every weight to float32."""
        if backend == "native":
            return native_weight_bytes(self.spec, shard, self.checkpoint.format)
        if backend == "cuda":
            return cuda_weight_bytes(self.spec, shard, self.checkpoint.format)
        return 4 * weight_values(self.spec, shard)

    def report_unused_tensors(self, used_modules: tuple[str, ...] = ()) -> None:
        """`used_modules` are those that something other than the model reads."""
        alike = defaultdict(list)
        for name in self.checkpoint.other_than(tensor_names(self.spec)):
            if name.startswith(used_modules):
                continue
            other_model = next((part for part in OTHER_MODELS if part in name), None)
            alike[other_model or re.sub(r"\.\d+\.", ".", name)].append(name)
        for kind, (first, *more) in alike.items():
            is_expected = kind in OTHER_MODELS or first.endswith(STORED_CONSTANTS)
            log.log(
                logging.INFO if is_expected else logging.WARNING,
                "not used, since config.json's model has no such tensor: %s%s",
                *(first, f", and {len(more):,} like it" if more else ""),
            )


def open_model(
    files: ModelFiles,
    cache: Path,
    cache_bytes: int | None = None,
    quantization: Choice | None = None,
) -> StoredModel:
    spec, checkpoint = open_weights(files, cache, cache_bytes, quantization)
    levels = _pixel_levels(files, spec.vision) if spec.vision else np.empty(0, np.float32)
    return StoredModel(spec, checkpoint, levels)


def _pixel_levels(files: ModelFiles, vision: Vision) -> Floats:
    config = files.image_processor()
    levels = np.tile(np.arange(256.0), (3, 1))
    if config.get("do_rescale", True):
        levels *= config.get("rescale_factor", 1 / 255)
    if config.get("do_normalize", True):
        usual = _USUAL_LEVELS.get(vision.processor, (0.5, 0.5))
        names = zip(("image_mean", "image_std"), usual, strict=True)
        mean, deviation = (np.c_[config.get(name, default)] for name, default in names)
        levels = (levels - mean) / deviation
    return levels.astype(np.float32)
