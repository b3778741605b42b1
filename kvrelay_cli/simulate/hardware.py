"""What simulated workers are like: as a cluster has measured itself, or by a data sheet."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from google.protobuf import json_format

from common.cluster.pace import Pace
from common.cluster.settings import GPU_STEP_TOKENS, EngineSettings, ModelSettings
from common.kv.blocks import BLOCK_TOKENS
from common.machine.errors import StartupError
from common.machine.sizes import format_size
from common.machine.step_time import Speed, StepTime
from common.model.spec import GATED, AnyAttentionSpec, ModelSpec, experts_of
from kvrelay.v1.cluster_pb2 import StatusResponse, WorkerStatus

# A data sheet gives peaks. Kernels are taken to reach these shares of them.
_ARITHMETIC_REACHED, _BANDWIDTH_REACHED = 0.6, 0.8
# The calls that stand between the end of a fill, or the start of a pull, and the last block.
_TRANSFER_LATENCY_SECONDS = 0.005


@dataclass(frozen=True)
class WorkerKind:
    speed: Speed
    step_tokens: int
    kv_tokens: int
    sequences: int


@dataclass(frozen=True)
class Hardware:
    model: str
    prefill: WorkerKind
    decode: WorkerKind
    context: int
    kv_bytes_per_token: float
    link_bytes_per_second: float = float("inf")
    store_bytes: float | None = None  # None for as much as the workers have for KV
    shares_cores: bool = False

    @property
    def longest_request(self) -> int:
        return min(self.context, self.prefill.kv_tokens, self.decode.kv_tokens)

    def store_tokens_for(self, workers: int) -> int:
        if self.store_bytes is None:
            return workers * self.decode.kv_tokens
        return int(self.store_bytes / self.kv_bytes_per_token)

    def transfer_seconds(self, tokens: int, overlapped: float) -> float:
        """How long a pull takes, beyond the `overlapped` seconds for which it has been going on."""
        on_link = tokens * self.kv_bytes_per_token / self.link_bytes_per_second
        return _TRANSFER_LATENCY_SECONDS + max(on_link - overlapped, 0.0) if tokens else 0.0


def read_status(path: Path) -> StatusResponse:
    try:
        document = json.loads(path.read_bytes())
        return json_format.ParseDict(document, StatusResponse(), ignore_unknown_fields=True)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}; check --status") from None
    except (ValueError, TypeError, json_format.ParseError) as error:
        problem = f"{path} is not the output of `kvrelay status --json`: {error!s:.200}"
        raise StartupError(problem) from None


def measured(status: StatusResponse) -> Hardware:
    """Each role is like its worker that has computed the most, whose figures are the surest."""
    timed = [own for own in status.workers if own.state == "ready" and own.pace.step_tokens]
    timed.sort(key=lambda own: own.counters.get("computed_tokens", 0))
    by_role = {own.role: own for own in timed}
    if not (decode := by_role.get("decode")):
        raise StartupError(
            "the cluster has no ready decode worker that reports its speed; start one of this "
            "release, or state the hardware with --tflops, --memory-bandwidth and --memory"
        )
    prefill = by_role.get("prefill", decode)
    # On a crowded machine decode computes most prompts, and prefill learns little of its own speed.
    if decode is timed[-1] and decode.pace.machine and decode.pace.machine == prefill.pace.machine:
        prefill = decode
    kinds = _kind_of(prefill), _kind_of(decode)
    per_token = decode.kv_bytes_total / decode.kv_tokens_total
    hardware = Hardware(decode.model, *kinds, decode.max_model_len, per_token)
    if not decode.pace.machine:
        return hardware
    stores = sum(own.kv_bytes_total for own in status.workers if own.role == "store")
    return replace(hardware, shares_cores=True, store_bytes=stores)


def _kind_of(worker: WorkerStatus) -> WorkerKind:
    pace = Pace.of(worker)
    costs = (*pace.speed.alone, *pace.speed.shared)
    has_costs = pace.speed.alone.of_streams(1, 0) > 0 and pace.speed.shared.of_streams(1, 0) > 0
    has_room = worker.kv_tokens_total >= BLOCK_TOKENS and worker.kv_bytes_total > 0
    counts = (pace.step_tokens, worker.max_num_seqs, worker.max_model_len - 1)
    if not (has_costs and has_room and min(counts) > 0 and all(0 <= c < 1e3 for c in costs)):
        raise StartupError(f"the status of {worker.id} has figures that no worker can have")
    return WorkerKind(pace.speed, pace.step_tokens, worker.kv_tokens_total, worker.max_num_seqs)


def stated(model: ModelSettings, flops: float, bandwidth: float, memory: int) -> Hardware:
    """For a worker with these peaks, each a second, and this many bytes. It reads no weights."""
    from common.engine.core.cache_groups import block_layout  # these bring in numpy
    from common.engine.runner.footprint import native_weight_bytes
    from common.model.opening import check_model, describe_weights
    from common.model.shards import Shard
    from common.model.weights import plain_name

    files, _ = check_model(model.model, model.revision, model.tokenizer, model.quantization)
    spec, tensors = describe_weights(model.model, files, model.quantization)
    formats = {plain_name(name): info.format for name, info in tensors.items()}
    weights = native_weight_bytes(spec, Shard.whole(spec), lambda n: formats.get(plain_name(n)))
    per_token = block_layout(spec, "bfloat16").block_bytes / BLOCK_TOKENS
    kv_tokens = int((memory * EngineSettings.gpu_memory_utilization - weights) / per_token)
    if kv_tokens < BLOCK_TOKENS:
        raise StartupError(
            f"the model's weights take {format_size(weights)}, which leaves no room for KV in "
            f"--memory {format_size(memory)}; give the sums of the cards that one worker spans"
        )
    byte, multiply_add = 1 / (bandwidth * _BANDWIDTH_REACHED), 2 / (flops * _ARITHMETIC_REACHED)
    costs = StepTime(
        step=weights * byte,
        token=_weights_used(spec) * multiply_add,
        sample=spec.vocab_size * spec.hidden_size * multiply_add,
        pair=sum(2 * own.heads * own.head_dim for own in _full_attention(spec)) * multiply_add,
        read=per_token * byte,
    )
    kv_tokens -= kv_tokens % BLOCK_TOKENS
    kind = WorkerKind(Speed(costs, costs), GPU_STEP_TOKENS, kv_tokens, EngineSettings.max_num_seqs)
    return Hardware(model.model, kind, kind, spec.context_within(model.max_model_len), per_token)


def _full_attention(spec: ModelSpec) -> list[AnyAttentionSpec]:
    """The mixer of each layer whose work grows with the context."""
    from common.engine.core.cache_groups import group_layers

    mixers = (spec.layers[index].mixer for index in group_layers(spec)["full"])
    return [mixer for mixer in mixers if isinstance(mixer, AnyAttentionSpec)]


def _weights_used(spec: ModelSpec) -> int:
    """How many of the layers' weights multiply one token. It passes most experts by."""
    from common.engine.runner.decoder import Decoder
    from common.engine.runner.footprint import matrix_values

    unused = sum(
        (3 if own.activation in GATED else 2)
        * own.size
        * (own.latent or spec.hidden_size)
        * (own.count - own.routing.per_token)
        for layer in spec.layers
        if (own := experts_of(layer.feed_forward))
    )
    tables = spec.vocab_size * spec.layer_input_size * len(spec.layers)
    return matrix_values(Decoder.tensors(spec)[:-1]) - unused - tables
