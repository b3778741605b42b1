"""Every setting, declared once. The command line makes a flag and a variable of each field."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, Literal, get_args

from common.cluster.addresses import is_loopback
from common.machine.errors import StartupError
from common.machine.sizes import size_of, size_or_auto
from common.model.encoders import EncoderChoice, EncoderTask

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_REDIS_PREFIX = "kvrelay"
GPU_STEP_TOKENS = 2048
LATE_REQUEST_SECONDS = 0.25  # how long a draining process accepts requests that were on their way

Backend = Literal["auto", "native", "torch", "cuda"]
Roles = Literal["adaptive", "fixed"]


@dataclass(frozen=True)
class Flag:
    help: str
    min: float | None = None
    max: float | None = None
    hidden: bool = False  # how `serve` talks to its children; not for users
    positional: bool = False
    short: str = ""  # such as -o
    has_variable: bool = True  # false where KVRELAY_<FLAG> means something else to the services


def _refuse_blank(settings: object, *names: str) -> None:
    """An unset shell variable gives an empty flag, which must not turn authentication off."""
    for name in names:
        if (value := getattr(settings, name)) is not None and not value.strip():
            raise StartupError(f"--{name.replace('_', '-')} is empty; give it, or leave it out")


def _names(listed: str | None, default: str) -> tuple[str, ...]:
    names = (name.strip() for name in (listed or "").split(","))
    return tuple(dict.fromkeys(filter(None, names))) or (default,)


@dataclass(frozen=True)
class ModelSettings:
    model: Annotated[
        str, Flag("A hub id, a folder, FILE.gguf, or REPO:Q4_K_M.", positional=True)
    ] = DEFAULT_MODEL
    revision: Annotated[str | None, Flag("The model's branch, tag or commit on the hub.")] = None
    served_model_name: Annotated[
        str | None, Flag("The model's name, then any aliases, with commas. Default: MODEL.")
    ] = None
    max_model_len: Annotated[
        int | None, Flag("The most tokens in a prompt and its reply. Default: the model's.", min=2)
    ] = None
    tokenizer: Annotated[
        str | None, Flag("A hub id or a folder whose tokenizer and chat template to use instead.")
    ] = None
    quantization: Annotated[
        Literal["q8_0", "q4_0"] | None, Flag("Quantise a float checkpoint's weights at load.")
    ] = None
    embedding_model: Annotated[
        str | None, Flag("A BERT-style model for /v1/embeddings and corpora: a hub id or a folder.")
    ] = None
    rerank_model: Annotated[
        str | None, Flag("A cross-encoder for /v1/rerank and corpora: a hub id or a folder.")
    ] = None
    embedding_revision: Annotated[str | None, Flag("The embedding model's --revision.")] = None
    rerank_revision: Annotated[str | None, Flag("The rerank model's --revision.")] = None
    served_embedding_name: Annotated[
        str | None, Flag("The embedding model's name, then any aliases, with commas.")
    ] = None
    served_rerank_name: Annotated[
        str | None, Flag("The rerank model's name, then any aliases, with commas.")
    ] = None

    @property
    def names(self) -> tuple[str, ...]:
        return _names(self.served_model_name, self.model)

    @property
    def encoders(self) -> list[EncoderChoice]:
        choices = []
        for task in get_args(EncoderTask):
            if model := getattr(self, f"{task}_model"):
                names = _names(getattr(self, f"served_{task}_name"), model)
                choices.append(EncoderChoice(task, model, getattr(self, f"{task}_revision"), names))
        return choices

    @property
    def name(self) -> str:
        return self.names[0]


@dataclass(frozen=True)
class ServiceSettings:
    host: Annotated[str, Flag("The address to listen on.")] = "127.0.0.1"
    grpc_port: Annotated[int, Flag("The gRPC port.", min=1, max=65535)] = 50051
    advertise_host: Annotated[
        str | None, Flag("How other services reach this one. Default: --host, or its own address.")
    ] = None
    redis_url: Annotated[str | None, Flag("The Redis that holds the index, or `none`.")] = None
    redis_prefix: Annotated[
        str, Flag("What its keys in Redis begin with. Clusters that share a Redis need their own.")
    ] = DEFAULT_REDIS_PREFIX
    cluster_token: Annotated[
        str | None, Flag("A secret that the services of one cluster share.")
    ] = None
    cluster_certfile: Annotated[
        str | None, Flag("For mutual TLS between services: a certificate for the name `kvrelay`.")
    ] = None
    cluster_keyfile: Annotated[str | None, Flag("That certificate's key.")] = None
    cluster_ca_certs: Annotated[str | None, Flag("Who signs the services' certificates.")] = None
    insecure: Annotated[bool, Flag("Listen beyond loopback without credentials.")] = False
    kv_transport: Annotated[
        Literal["auto", "grpc", "shm", "mooncake"],
        Flag("How KV moves between workers and stores. auto: shm on one host, or else grpc."),
    ] = "auto"
    drain_timeout: Annotated[
        float | None,
        Flag("Seconds to finish requests after SIGTERM. Default: 30; decode, any.", min=0),
    ] = None
    metrics_port: Annotated[
        int | None, Flag("Serve /metrics, /health and /ready here, with no key.", min=1, max=65535)
    ] = None
    log_format: Annotated[Literal["text", "json"], Flag("How log lines are written.")] = "text"
    otlp_traces_endpoint: Annotated[
        str | None, Flag("Send traces to this OpenTelemetry collector, as http://HOST:4317.")
    ] = None

    def __post_init__(self) -> None:
        _refuse_blank(self, "cluster_token")
        if not re.fullmatch(r"[\w.:/-]{1,128}", self.redis_prefix):
            raise StartupError("--redis-prefix must be 1 to 128 letters, digits or any of _.:/-")

    @property
    def drain_seconds(self) -> float:
        return 30.0 if self.drain_timeout is None else self.drain_timeout

    def require_loopback(self, credentials: str) -> None:
        """For a service that has none of the `credentials` that would guard it."""
        if not self.insecure and not is_loopback(self.host):
            raise StartupError(
                f"--host {self.host} would let anyone on the network in; set {credentials}, or "
                "pass --insecure if that is what you want"
            )

    def require_loopback_for_nccl(self) -> None:
        if not self.insecure and not is_loopback(self.host):
            raise StartupError(
                f"--host {self.host} would let anyone on the network join this worker's ranks, "
                "since NCCL checks no credentials; keep its hosts on a network that only they "
                "can reach, and pass --insecure"
            )


@dataclass(frozen=True)
class EngineSettings:
    backend: Annotated[
        Backend, Flag("The ops to run on. auto: cuda if there is a GPU, or else native.")
    ] = "auto"
    mixed_numerics: Annotated[
        bool, Flag("Share KV between back ends. Replies are then not reproducible.")
    ] = False
    gpu_numerics: Annotated[
        Literal["fast", "cpu"], Flag("cpu gives a GPU the CPU's bits and fingerprint, more slowly.")
    ] = "fast"
    gpu_memory_utilization: Annotated[
        float, Flag("The share of a GPU's memory that may be filled.", min=0, max=1)
    ] = 0.9
    cuda_on_cpu: Annotated[bool, Flag("Run the cuda ops on torch's CPU.", hidden=True)] = False
    isa: Annotated[
        Literal["auto", "avx512", "avx2", "neon", "portable"],
        Flag("The native kernels to use. All give the same bits."),
    ] = "auto"
    kv_cache_memory: Annotated[str, Flag("Each worker's memory for KV, such as 2GiB.")] = "auto"
    kv_cache_dtype: Annotated[
        Literal["auto", "int8"], Flag("int8 about halves KV, and changes replies a little.")
    ] = "auto"
    lora_memory: Annotated[str, Flag("Each worker's memory for LoRA adapters.")] = "1GiB"
    speculate: Annotated[
        str, Flag("Guess ahead: off, ngram, mtp, a draft model or a head. Replies do not change.")
    ] = "off"
    max_num_batched_tokens: Annotated[
        int | None,
        Flag("The most tokens in one step. Default: 256; GPU or prefill pipeline, 2048.", min=1),
    ] = None
    itl_target_ms: Annotated[
        float | None,
        Flag("The longest gap that prompts may cause in a stream. Default: by speed.", min=1),
    ] = None
    max_num_seqs: Annotated[int, Flag("The most requests that a worker runs at once.", min=1)] = 256
    threads: Annotated[
        int | None, Flag("Each worker's threads. Default: the cores that it may use.", min=1)
    ] = None
    cache_dir: Annotated[
        str | None, Flag("Where packed weights are kept. Default: ~/.cache/kvrelay.")
    ] = None
    cache_size: Annotated[str, Flag("The disk that packed weights may take, such as 20GiB.")] = (
        "auto"
    )
    compress_weights: Annotated[
        Literal["auto", "on", "off"], Flag("Keep a smaller, exact copy, which decodes faster.")
    ] = "auto"
    watchdog_timeout: Annotated[
        float, Flag("Seconds without a finished layer after which a worker gives up.", min=0.1)
    ] = 20.0
    core_share: Annotated[str | None, Flag("SLOT:FILE", hidden=True)] = None
    cluster_weights: Annotated[str | None, Flag("Load only this digest.", hidden=True)] = None

    @property
    def lora_bytes(self) -> int:
        return size_of(self.lora_memory, "--lora-memory")

    @property
    def cache_bytes(self) -> int | None:
        return size_or_auto(self.cache_size, "--cache-size")

    @property
    def gap_target(self) -> float | None:
        """In seconds, or None to go by speed. A step size that is given alone is kept to."""
        if self.itl_target_ms:
            return self.itl_target_ms / 1000
        return math.inf if self.max_num_batched_tokens else None


@dataclass(frozen=True)
class ShardSettings:
    pipeline_parallel_size: Annotated[
        int | None, Flag("Cut each worker's layers among this many processes. Default: 1.", min=1)
    ] = None
    tensor_parallel_size: Annotated[
        int, Flag("Cut each layer among this many processes.", min=1)
    ] = 1
    plan: Annotated[str | None, Flag("Cut the layers as in this `kvrelay plan --json`.")] = None
    overlap_tokens: Annotated[
        int, Flag("In a pipeline, a step this long goes in two halves; 0 is never.", min=0)
    ] = 1024
    rank: Annotated[int, Flag("Which process of a sharded worker this is.", min=0)] = 0
    local_ranks: Annotated[
        int, Flag("Run this many ranks, from --rank on, and stop when one of them does.", min=1)
    ] = 1
    group_address: Annotated[str | None, Flag("HOST:GRPC_PORT of the worker's rank 0.")] = None
    group_timeout: Annotated[
        float, Flag("Seconds that a worker's ranks wait for each other at start.", min=1)
    ] = 900.0

    @property
    def are_asked_for(self) -> bool:
        return bool(self.plan) or (self.pipeline_parallel_size or 1) * self.tensor_parallel_size > 1


@dataclass(frozen=True)
class WorkerSettings:
    model: ModelSettings
    engine: EngineSettings
    shards: ShardSettings
    samples: bool  # true for decode, false for prefill

    def step_tokens(self, stages: int, backend: str) -> int:
        # A pipeline overlaps the halves of a step only if it is long. A decode worker keeps its
        # steps short all the same, since its streams wait for each.
        is_long = backend == "cuda" or (stages > 1 and not self.samples)
        return self.engine.max_num_batched_tokens or (GPU_STEP_TOKENS if is_long else 256)

    def check_group(self, size: int) -> None:
        shards = self.shards
        if shards.rank >= size:
            raise StartupError(
                f"--rank {shards.rank} is outside this worker's ranks, 0 to {size - 1}"
            )
        if shards.rank and not shards.group_address:
            raise StartupError(f"--rank {shards.rank} needs --group-address, where rank 0 listens")


@dataclass(frozen=True)
class StoreSettings:
    store_memory: Annotated[str, Flag("Each store node's memory for KV, such as 4GiB.")] = "auto"
    store_disk: Annotated[str, Flag("Each store node's disk for KV; 0 is none.")] = "auto"
    data_dir: Annotated[
        str | None, Flag("A folder of its own, which it locks. Default: ~/.local/share/kvrelay.")
    ] = None


@dataclass(frozen=True)
class RouterSettings:
    port: Annotated[int, Flag("The HTTP port.", min=1, max=65535)] = 8000
    peers: Annotated[
        str, Flag("Comma-separated HOST:PORT of workers and stores, besides those in Redis.")
    ] = ""
    chat_template: Annotated[
        str | None, Flag("A Jinja file to use instead of the model's chat template.")
    ] = None
    lora_modules: Annotated[
        str, Flag("LoRA adapters to serve, as NAME=PATH with commas. PATH may be a hub id.")
    ] = ""
    allowed_lora_paths: Annotated[
        str, Flag("Folders and hf:OWNER that admins may load adapters from, with commas.")
    ] = ""
    allowed_model_paths: Annotated[
        str, Flag("Folders and hf:OWNER that `kvrelay update` may read, with commas. Default: any.")
    ] = ""
    min_prefill_tokens: Annotated[
        int | None, Flag("Skip prefill below this many uncached tokens. Default: by load.", min=1)
    ] = None
    ttft_target_ms: Annotated[
        float | None,
        Flag("Decode helps with prompts that risk a later first token. Default: by speed.", min=1),
    ] = None
    roles: Annotated[Roles, Flag("Whether prefill and decode workers help each other.")] = (
        "adaptive"
    )
    routing: Annotated[
        Literal["cache-aware", "round-robin"], Flag("How workers and stores are chosen.")
    ] = "cache-aware"
    queue_timeout: Annotated[
        float, Flag("Seconds that a request may wait for a worker or for room on one.", min=0)
    ] = 30.0
    max_queued_requests: Annotated[int, Flag("The most requests that may wait.", min=1)] = 1024
    client_timeout: Annotated[
        float, Flag("Seconds after which a client that stalls is dropped.", min=0.1)
    ] = 60.0
    drain_delay: Annotated[
        float | None, Flag("Seconds that it still accepts requests after SIGTERM.", min=0)
    ] = None
    max_connection_age: Annotated[
        int | None, Flag("Seconds after which a client is asked to connect anew.", min=1)
    ] = None
    corpus_chunk_tokens: Annotated[
        int, Flag("A corpus's keys are pooled over chunks of at most this many tokens.", min=1)
    ] = 64
    corpus_key_layers: Annotated[
        str, Flag("The layers whose keys a corpus pools, with commas.")
    ] = "auto"
    api_key: Annotated[str | None, Flag("An API key, which is also an admin key.")] = None
    api_keys_file: Annotated[
        str | None, Flag("Lines of `KEY TENANT` or `KEY TENANT admin`. Reloaded live.")
    ] = None
    ssl_certfile: Annotated[str | None, Flag("Serve HTTP and gRPC over TLS with this.")] = None
    ssl_keyfile: Annotated[str | None, Flag("That certificate's key.")] = None
    allowed_origins: Annotated[
        str, Flag("Origins whose pages may call the HTTP API, with commas, or *. Default: none.")
    ] = ""
    open_tenant_metrics: Annotated[
        bool, Flag("Count tokens by tenant on --metrics-port too, which needs no key.")
    ] = False
    stored_responses_memory: Annotated[
        str, Flag("Each router's memory for what previous_response_id goes on from; 0 stores none.")
    ] = "256MiB"
    wait_for_peers: Annotated[bool, Flag("Be ready only once all are.", hidden=True)] = False
    # `serve` restarts a router on the latest update, whose tokenizer may be an earlier version's.
    stand_in_tokenizers: Annotated[
        str, Flag("The models whose --tokenizer yields to a checkpoint's own.", hidden=True)
    ] = ""
    updates_fd: Annotated[int | None, Flag("Report each update here.", hidden=True)] = None

    def __post_init__(self) -> None:
        _refuse_blank(self, "api_key", "api_keys_file", "ssl_certfile", "chat_template")
        self.stored_response_bytes  # noqa: B018 (refuses a wrong size before anything starts)

    @property
    def stored_response_bytes(self) -> int:
        return size_of(self.stored_responses_memory, "--stored-responses-memory")

    @property
    def has_keys(self) -> bool:
        return self.api_key is not None or self.api_keys_file is not None

    @property
    def scheme(self) -> str:
        return "https" if self.ssl_certfile else "http"

    def check_exposure(self, service: ServiceSettings) -> None:
        if not self.has_keys:
            service.require_loopback("--api-key or --api-keys-file")
