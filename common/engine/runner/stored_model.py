"""A model as its files have it: config.json's spec, fitted to the tensors that are there."""

import hashlib
import logging
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from common.engine.ops.interface import Floats
from common.engine.runner.footprint import tensor_names
from common.model.families import read_spec
from common.model.files import ModelFiles
from common.model.gguf.files import GgufFiles
from common.model.identity import spec_identity
from common.model.spec import ModelSpec
from common.model.weight_names import LLAMA_NAMES, STORED_CONSTANTS
from common.model.weights import Checkpoint

log = logging.getLogger(__name__)

# Where transformers keeps all of a layer's experts in two tensors, and their router's name there.
_STACKED_EXPERTS = {"model.layers.{0}.mlp": "gate", "model.layers.{0}.block_sparse_moe": "router"}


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

    def report_unused_tensors(self) -> None:
        alike = defaultdict(list)
        for name in self.checkpoint.other_than(tensor_names(self.spec)):
            alike[re.sub(r"\.\d+\.", ".", name)].append(name)
        for first, *more in alike.values():
            log.log(
                logging.INFO if first.endswith(STORED_CONSTANTS) else logging.WARNING,
                "not used, since config.json's model has no such tensor: %s%s",
                *(first, f", and {len(more):,} like it" if more else ""),
            )


def open_model(files: ModelFiles, cache: Path, cache_bytes: int | None = None) -> StoredModel:
    spec, checkpoint = _open_checkpoint(files, cache, cache_bytes)
    levels = _pixel_levels(files) if spec.vision else np.empty(0, np.float32)
    return StoredModel(spec, checkpoint, levels)


def _open_checkpoint(
    files: ModelFiles, cache: Path, cache_bytes: int | None
) -> tuple[ModelSpec, Checkpoint]:
    """Also returns the spec, with the names that the checkpoint has."""
    if isinstance(files, GgufFiles):
        from common.model.gguf.weights import GgufFile  # which brings in the gguf package

        open_file = partial(GgufFile, files.gguf)
        return files.gguf.spec, Checkpoint(files.weight_files(), cache, cache_bytes, open_file)
    spec = read_spec(files.json("config.json"))
    checkpoint = Checkpoint(files.weight_files(), cache, cache_bytes)
    return _fit_experts(_fit_head(spec, checkpoint), checkpoint), checkpoint


def _fit_head(spec: ModelSpec, checkpoint: Checkpoint) -> ModelSpec:
    """Follows transformers: a tied model may store either table, and is untied if they differ."""
    if f"{spec.names.head}.weight" not in checkpoint and f"{LLAMA_NAMES.head}.weight" in checkpoint:
        # transformers 5 can save any family's head under this name.
        spec = replace(spec, names=replace(spec.names, head=LLAMA_NAMES.head))
    embedding, head = f"{spec.names.embedding}.weight", f"{spec.names.head}.weight"
    if not spec.tied_embeddings or head not in checkpoint:
        return spec
    if embedding not in checkpoint:
        return replace(spec, names=replace(spec.names, embedding=spec.names.head))
    return replace(spec, tied_embeddings=checkpoint.are_equal(embedding, head))


def _fit_experts(spec: ModelSpec, checkpoint: Checkpoint) -> ModelSpec:
    """Uses the names of stacked experts, if the checkpoint stacks them."""
    for block, router in _STACKED_EXPERTS.items():
        stacks = (f"{block}.experts.gate_up_proj", f"{block}.experts.down_proj")
        if any(stacks[0].format(layer) in checkpoint for layer in range(len(spec.layers))):
            names = replace(spec.names, expert=stacks, router=f"{block}.{router}")
            return replace(spec, names=names)
    return spec


def _pixel_levels(files: ModelFiles) -> Floats:
    config = files.image_processor()
    levels = np.tile(np.arange(256.0), (3, 1))
    if config.get("do_rescale", True):
        levels *= config.get("rescale_factor", 1 / 255)
    if config.get("do_normalize", True):
        mean, deviation = (np.c_[config.get(f"image_{name}", 0.5)] for name in ("mean", "std"))
        levels = (levels - mean) / deviation
    return levels.astype(np.float32)
