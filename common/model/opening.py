"""From a model's files to its tensors as they are served, and a spec fitted to their names."""

from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial
from pathlib import Path

from common.model import hub
from common.model.families import read_spec
from common.model.files import ModelFiles
from common.model.gguf.files import GgufFiles
from common.model.lookup import find_model
from common.model.on_load import Choice, quantize_on_load, tensors_on_load
from common.model.safetensors.checkpoint import logical_tensors, open_checkpoint
from common.model.safetensors.configs import check_quantization
from common.model.safetensors.interleaved import OutputsFirst, outputs_first
from common.model.spec import ModelSpec
from common.model.weight_files import TensorInfo, header_info, open_weight_file
from common.model.weight_names import LLAMA_NAMES
from common.model.weights import Checkpoint, plain_name

# Where transformers keeps all of a layer's experts in two tensors, with the names there of the
# first tensor and of the router.
_STACKED_EXPERTS = [
    ("model.layers.{0}.mlp", "gate_up_proj", "gate"),
    ("model.layers.{0}.block_sparse_moe", "gate_up_proj", "router"),
    ("model.layers.{0}.mixer", "up_proj", "gate"),
]


def check_model(
    model: str, revision: str | None, tokenizer: str | None, quantization: Choice | None
) -> tuple[ModelFiles, ModelSpec]:
    """Finds a model without its weights, and refuses whatever its small files rule out."""
    files = find_model(model, revision, weights=False, tokenizer=tokenizer)
    spec = read_spec(files.json("config.json"))
    check_quantization(files, quantization)
    if quantization and isinstance(files, GgufFiles):
        describe_weights(model, files, quantization)  # its header says what it is already
    return files, spec


def open_weights(
    files: ModelFiles, cache: Path, cache_bytes: int | None, quantization: Choice | None
) -> tuple[ModelSpec, Checkpoint]:
    if isinstance(files, GgufFiles):
        from common.model.gguf.weights import GgufFile  # which brings in the gguf package

        spec, open_file = files.gguf.spec, partial(GgufFile, files.gguf)
        checkpoint = Checkpoint(files.weight_files(), cache, cache_bytes, open_file)
    else:
        spec = read_spec(files.json("config.json"))
        checkpoint = open_checkpoint(files, cache, cache_bytes)
        if spec.names.interleaved_experts:
            checkpoint = checkpoint.seen_through(OutputsFirst(checkpoint), ())
        spec = _fitted(spec, set(map(plain_name, checkpoint.tensors)), checkpoint.are_equal)
    return quantize_on_load(spec, checkpoint, quantization)


def describe_weights(
    model: str, files: ModelFiles, quantization: Choice | None
) -> tuple[ModelSpec, dict[str, TensorInfo]]:
    """What `open_weights` would find, from headers alone, which may be on the hub."""
    if isinstance(files, GgufFiles):
        from common.model.gguf.weights import describe  # which brings in the gguf package

        return tensors_on_load(*describe(files.gguf), quantization)
    if files.has_weights() or Path(model).expanduser().is_dir():
        stored = map(open_weight_file, files.weight_files())
        headers = {name: info for file in stored for name, info in file.tensors.items()}
    else:
        remote = hub.safetensors_headers(model, files.revision)
        headers = {name: header_info(*entry) for name, entry in remote.items()}
    spec, tensors = read_spec(files.json("config.json")), logical_tensors(files, headers)
    tensors = outputs_first(tensors) if spec.names.interleaved_experts else tensors
    # Headers cannot show that tied tables differ, so config.json is believed.
    spec = _fitted(spec, set(map(plain_name, tensors)), lambda *_: True)
    return tensors_on_load(spec, tensors, quantization)


def _fitted(
    spec: ModelSpec, stored: Container[str], are_equal: Callable[[str, str], bool]
) -> ModelSpec:
    """`stored` has the plain names of the checkpoint's tensors."""

    def has(name: str) -> bool:
        return plain_name(name) in stored

    return _fit_experts(_fit_head(spec, has, are_equal), has)


def _fit_head(
    spec: ModelSpec, has: Callable[[str], bool], are_equal: Callable[[str, str], bool]
) -> ModelSpec:
    """Follows transformers: a tied model may store either table, and is untied if they differ."""
    if not has(spec.names.head) and has(LLAMA_NAMES.head):
        # transformers 5 can save any family's head under this name.
        spec = replace(spec, names=replace(spec.names, head=LLAMA_NAMES.head))
    embedding, head = f"{spec.names.embedding}.weight", f"{spec.names.head}.weight"
    if not spec.tied_embeddings or not has(head):
        return spec
    if not has(embedding):
        return replace(spec, names=replace(spec.names, embedding=spec.names.head))
    return replace(spec, tied_embeddings=are_equal(embedding, head))


def _fit_experts(spec: ModelSpec, has: Callable[[str], bool]) -> ModelSpec:
    """Uses the names of stacked experts, if the checkpoint stacks them."""
    for block, up, router in _STACKED_EXPERTS:
        stacks = (f"{block}.experts.{up}", f"{block}.experts.down_proj")
        is_there = any(has(stacks[0].format(layer)) for layer in range(len(spec.layers)))
        if is_there and stacks != spec.names.expert:
            names = replace(spec.names, expert=stacks, router=f"{block}.{router}")
            return replace(spec, names=names)
    return spec
