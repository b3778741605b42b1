"""What each counter of a process's status means. `NAME.VALUE` is one value of NAME's label."""

from collections.abc import Mapping
from dataclasses import dataclass

ROUTER, PREFILL, DECODE, STORE = ("router",), ("prefill",), ("decode",), ("store",)
WORKERS = PREFILL + DECODE
_TASKS = ("embedding", "rerank")


@dataclass(frozen=True)
class CounterSpec:
    help: str
    # The label's values, by role. Each is exported from 0, or `rate` would miss its first event.
    values: Mapping[str, tuple[str, ...]]
    label: str = "kind"


def _plain(roles: tuple[str, ...], meaning: str) -> CounterSpec:
    return CounterSpec(meaning, dict.fromkeys(roles, ("",)))


def _by_cause(role: str, meaning: str, causes: str) -> CounterSpec:
    return CounterSpec(meaning, {role: tuple(causes.split())}, "cause")


COUNTERS = {
    "replies": _plain(ROUTER, "Replies that were finished."),
    "scores": _plain(ROUTER, "Texts that were scored."),
    "verifications": _plain(ROUTER, "Receipts that were replayed, whatever the result."),
    "encoder_requests": CounterSpec(
        "Requests to embed or to rerank that were finished.", {"router": _TASKS}, "task"
    ),
    "failures": _by_cause(
        "router",
        "Requests that entered the queue and were not finished.",
        "cancelled invalid overloaded unavailable internal",
    ),
    "refusals": _by_cause(
        "router",
        "Requests turned away for lack of room or of workers.",
        "queue_full too_slow queue_timeout no_worker",
    ),
    "fallbacks": _by_cause(
        "router",
        "Times that KV was recomputed because something went wrong.",
        "checksum features_missing missing no_prefill no_store passage_missing prefill_failed "
        "prefill_lost store_full store_lost",
    ),
    "resumes": _plain(ROUTER, "Times that a reply moved to another worker."),
    "hedges": CounterSpec(
        "Times that a reply's worker fell silent, by what came of starting it on a spare.",
        {"router": ("won", "lost", "skipped")},
        "outcome",
    ),
    "pauses": _plain(ROUTER, "Times that a client which did not read lost its worker."),
    "helped": CounterSpec(
        "Times that a worker did the other role's work.",
        {"router": ("prompt", "takeover", "stream", "return")},
    ),
    "shared_prefixes": _plain(ROUTER, "Requests that waited for another to compute their prefix."),
    "adapter_requests": CounterSpec(
        "Requests for a LoRA adapter. Past 64 names, the rest count as _other.",
        {"router": ("_other",)},
        "adapter",
    ),
    "prompt_tokens": _plain(ROUTER, "Prompt tokens of finished requests."),
    "cached_tokens": _plain(ROUTER, "Prompt tokens of finished requests that nobody computed."),
    "generated_tokens": _plain(ROUTER, "Tokens generated."),
    "computed_tokens": _plain(WORKERS, "Tokens that went through the model."),
    "encoder_tokens": CounterSpec(
        "Tokens that went through the embedding or the rerank model.",
        dict.fromkeys(WORKERS, _TASKS),
        "task",
    ),
    "pulled_blocks": _plain(WORKERS, "Blocks pulled from stores."),
    "checksum_failures": _plain(WORKERS, "Pulls that had a corrupt block."),
    "preemptions": _plain(WORKERS, "Times that a request lost its pages to another."),
    "out_of_memory": _plain(WORKERS, "Steps that ran out of a GPU's memory."),
    "encoded_tiles": _plain(WORKERS, "Tiles of images that went through the vision encoder."),
    "weight_loads": _plain(WORKERS, "Versions of the weights that were loaded while serving."),
    "adapter_loads": _plain(WORKERS, "Times that a LoRA adapter was read."),
    "adapter_evictions": _plain(WORKERS, "LoRA adapters dropped to make room for another."),
    "publish_failures": _plain(DECODE, "Times that a reply's blocks could not be stored."),
    "speculation_drafted_tokens": _plain(DECODE, "Tokens that were guessed ahead."),
    "speculation_accepted_tokens": _plain(DECODE, "Guessed tokens that proved right."),
    "dropped_log_lines": _plain(ROUTER + WORKERS + STORE, "Lines that stderr did not take."),
    "queried_blocks": _plain(WORKERS + STORE, "Prompt blocks looked up in this process's cache."),
    "hit_blocks": CounterSpec(
        "Prompt blocks found in this process's cache.",
        {**dict.fromkeys(WORKERS, ("pages",)), "store": ("memory", "disk")},
        "tier",
    ),
    "pushed_bytes": _plain(STORE, "KV received."),
    "pulled_bytes": _plain(STORE, "KV sent."),
    "published_bytes": _plain(STORE, "The part of the KV received that came from decode workers."),
    "prefill_pulled_bytes": _plain(STORE, "The part of the KV sent that went to prefill workers."),
    "transport_bytes": CounterSpec(
        "KV received and sent, by the way that it went.",
        {"store": ("grpc", "shm", "mooncake")},
        "transport",
    ),
    "refused_pushes": _plain(STORE, "Pushes that did not fit beside the blocks that are held."),
    "discarded_blocks": _plain(STORE, "Blocks dropped because a worker found them corrupt."),
    "evictions": _plain(STORE, "Blocks evicted from memory."),
    "disk_written_blocks": _plain(STORE, "Blocks written to disk."),
    "disk_skipped_blocks": _plain(STORE, "Blocks not written because the disk was behind."),
    "disk_evictions": _plain(STORE, "Blocks evicted from disk."),
    "disk_errors": _by_cause(
        "store", "Reads and writes that failed.", "corrupt version missing full slow io"
    ),
}

# Status keeps these among its counters, but they also go down.
DISK_USED, DISK_CAPACITY = "disk_bytes_used", "disk_bytes_total"


def counter_spec(name: str) -> CounterSpec:
    """An unknown counter gets a plain spec, so that a newer worker's is exported too."""
    return COUNTERS.get(name) or CounterSpec(f"The status counter {name}.", {})
