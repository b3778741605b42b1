"""How busy a worker or a store is, as plain data for the placement policies."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class WorkerLoad:
    cached_tokens: int = 0  # of the prompt that is being placed
    active_requests: int = 0
    queued_tokens: int = 0
    tokens_per_second: float = 0.0  # of prompts; 0 until it has been measured
    free_tokens: int = 1 << 30  # room for KV that is not pinned
    fullness: float = 0.0  # the share of its KV memory that is in use
