"""`kvrelay plan`: which layers each worker should have."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from rich.console import Console
from rich.table import Table

from common.cluster.settings import Flag, ModelSettings
from common.kv.blocks import BLOCK_TOKENS
from common.machine.errors import StartupError
from common.machine.sizes import format_size, size_of
from common.model.plans import PLAN_VERSION, cut_layers
from common.model.shards import Grid, Shard, check_cuts, even_cuts
from common.model.spec import ModelSpec
from common.model.weight_names import STORED_CONSTANTS

if TYPE_CHECKING:  # it brings in numpy
    from common.model.weight_files import TensorInfo


@dataclass(frozen=True)
class PlanSettings:
    memory: Annotated[str | None, Flag("Each worker's memory, such as 24GiB,24GiB,8GiB.")] = None
    pipeline_parallel_size: Annotated[
        int | None, Flag("Without --memory: split evenly among this many.", min=1)
    ] = None
    reserve: Annotated[
        float, Flag("The share of each worker's memory to leave free.", min=0, max=0.99)
    ] = 0.2
    kv_cache_dtype: Annotated[Literal["auto", "int8"], Flag("As it will be served.")] = "auto"
    json: Annotated[bool, Flag("Print the plan for --plan.")] = False


def _read_memory(settings: PlanSettings) -> list[int]:
    if settings.memory is None:
        return []
    sizes = [size_of(each, "--memory") for each in settings.memory.split(",")]
    if settings.pipeline_parallel_size not in (None, len(sizes)):
        raise StartupError(f"--memory has {len(sizes)} sizes; leave out --pipeline-parallel-size")
    return sizes


def make_plan(
    spec: ModelSpec, context: int, settings: PlanSettings, tensors: Mapping[str, "TensorInfo"] = {}
) -> dict[str, Any]:
    """A matrix that `tensors` gives no format is sized as bfloat16."""
    from common.engine.core.cache_groups import block_layout
    from common.engine.runner.footprint import native_weight_bytes
    from common.engine.runner.memory import layer_bytes
    from common.model.weights import plain_name

    formats = {plain_name(name): info.format for name, info in tensors.items()}

    def weight_bytes(layers: range, model: ModelSpec = spec) -> int:
        return native_weight_bytes(model, Shard(layers), lambda name: formats.get(plain_name(name)))

    layout = block_layout(spec, dtype := settings.kv_cache_dtype.replace("auto", "bfloat16"))
    layer_count, mixer = len(spec.layers), spec.attentions[0]
    kv_bytes = layer_bytes(spec, dtype, context)
    # Each layer is sized in a model with one more layer, so that none of them has the head.
    open_ended = replace(spec, layers=(*spec.layers, spec.layers[-1]))
    first_table = weight_bytes(range(0), open_ended)
    layers = [weight_bytes(range(at, at + 1), open_ended) for at in range(layer_count)]
    layers[0] -= first_table
    memory = _read_memory(settings)
    if len(memory) > layer_count:
        raise StartupError(
            f"--memory has {len(memory)} sizes for this model's {layer_count} layers"
        )
    rooms = [int(size * (1 - settings.reserve)) for size in memory]
    cuts = even_cuts(spec, settings.pipeline_parallel_size or 1)
    if rooms:
        left = [rooms[0] - first_table, *rooms[1:]]
        left[-1] -= weight_bytes(range(layer_count, layer_count))
        cuts = cut_layers(list(map(sum, zip(layers, kv_bytes, strict=True))), left)
    check_cuts(spec, cuts)
    grid = Grid(cuts)
    shards = [
        {
            "rank": grid.ranks(stage)[0],
            "first_layer": own.start,
            "end_layer": own.stop,
            "weight_bytes": weight_bytes(own),
            "kv_bytes": sum(kv_bytes[own.start : own.stop]),
            "usable_bytes": rooms[stage] if rooms else None,
        }
        for stage, own in enumerate(grid.stages)
    ]
    return {
        "version": PLAN_VERSION,
        "layers": layer_count,
        "heads": mixer.heads,
        "kv_heads": mixer.kv_heads,
        "layer_bytes": layers,
        "kv_bytes_per_token": layout.block_bytes // BLOCK_TOKENS,
        "context": context,
        "shards": shards,
    }


def _refuse_overfull(plan: dict[str, Any], settings: PlanSettings) -> None:
    rooms = [(s["weight_bytes"] + s["kv_bytes"], s["usable_bytes"]) for s in plan["shards"]]
    over = {at: need - room for at, (need, room) in enumerate(rooms, 1) if need > room}
    if over:
        lacking = (
            f"{format_size(size / (1 - settings.reserve))} more on worker {at}"
            for at, size in over.items()
        )
        raise StartupError(
            f"the model does not fit, by {format_size(sum(over.values()))}, with KV for "
            f"{plan['context']:,} tokens and a reserve of {settings.reserve:.0%}; it would with "
            f"{' and '.join(lacking)}. Or add a worker, or lower --max-model-len"
        )


def _print(plan: dict[str, Any]) -> None:
    sizes = " to ".join(dict.fromkeys(format_size(f(plan["layer_bytes"])) for f in (min, max)))
    console = Console(markup=False, highlight=False, emoji=False, width=200)
    console.print(
        f"{plan['model']}: {plan['layers']} layers, {plan['heads']} heads ({plan['kv_heads']} for "
        f"KV), {plan['parameters']:,} parameters\n{sizes} a layer; "
        f"{format_size(plan['kv_bytes_per_token'])} of KV a token"
    )
    kv = f"KV for {plan['context']:,} tokens"
    table = Table("worker", "--rank", "layers", "weights", kv, "usable", box=None, pad_edge=False)
    for at, shard in enumerate(plan["shards"], 1):
        amounts = (shard[f"{name}_bytes"] for name in ("weight", "kv", "usable"))
        table.add_row(
            *(str(at), str(shard["rank"]), f"{shard['first_layer']}-{shard['end_layer'] - 1}"),
            *(format_size(size) if size else "" for size in amounts),
        )
    console.print(table)


def plan(model: ModelSettings, settings: PlanSettings) -> None:
    """Divide a model's layers among workers, without downloading its weights."""
    from common.model.opening import check_model, describe_weights  # which bring in numpy

    files, _ = check_model(model.model, model.revision, model.tokenizer, model.quantization)
    spec, tensors = describe_weights(model.model, files, model.quantization)
    made = make_plan(spec, spec.context_within(model.max_model_len), settings, tensors)
    if settings.memory:
        _refuse_overfull(made, settings)
    learned = (info.shape for name, info in tensors.items() if not name.endswith(STORED_CONSTANTS))
    parameters = sum(map(math.prod, learned))
    made = {"model": model.model, "parameters": parameters} | made
    print(json.dumps(made, indent=2)) if settings.json else _print(made)
