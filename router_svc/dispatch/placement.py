"""Which worker and which store get a request: pure functions over plain data.

Each returns the index of its choice.
"""

from collections.abc import Sequence
from statistics import fmean

from router_svc.cluster.load import WorkerLoad

# Costs are in units of the time that it takes to compute one token of a prompt.
_PULL_COST = 0.05  # of pulling one token's KV from a store
_STREAM_COST = 256  # of sharing a decode worker with one more stream


def _work(worker: WorkerLoad, tokens: int, available: int) -> float:
    """The cost until the worker has this prompt, if a store has its first `available` tokens."""
    pulled = max(0, available - worker.cached_tokens)
    missing = tokens - max(available, worker.cached_tokens)
    return worker.queued_tokens + missing + _PULL_COST * pulled


def choose_prefill(workers: Sequence[WorkerLoad], tokens: int, stored: int) -> int:
    """The worker that would finish the prompt soonest. One not yet measured counts as average."""
    average = fmean([rate for worker in workers if (rate := worker.tokens_per_second)] or [1.0])

    def seconds(index: int) -> float:
        return _work(workers[index], tokens, stored) / (workers[index].tokens_per_second or average)

    return min(range(len(workers)), key=seconds)


def choose_decode(workers: Sequence[WorkerLoad], tokens: int, available: int) -> int:
    """The least loaded of the workers that have room.

    What a store can supply is cheap to pull, so a popular prefix draws few requests to the worker
    that happens to have it.
    """

    def cost(index: int) -> tuple[bool, float]:
        worker = workers[index]
        load = _STREAM_COST * worker.active_requests
        return worker.free_tokens < tokens, load + _work(worker, tokens, available)

    return min(range(len(workers)), key=cost)


def choose_store(stores: Sequence[WorkerLoad], tokens: int) -> int:
    """The store with the longest prefix, unless it is much busier than the others.

    A small advantage, such as a chat template's first blocks, does not count: every request
    would follow it to one store.
    """
    busy_above = 2 * min(store.active_requests for store in stores) + 8
    not_busy = [index for index, store in enumerate(stores) if store.active_requests <= busy_above]
    longest = max(stores[index].cached_tokens for index in not_busy)
    slack = min(tokens // 2, max(64, tokens // 10))
    near_longest = [index for index in not_busy if stores[index].cached_tokens >= longest - slack]
    return min(
        near_longest, key=lambda index: (stores[index].active_requests, stores[index].fullness)
    )
