"""What a reply is bound to from its first token on: one fingerprint, and one length."""

from dataclasses import dataclass

from router_svc.cluster.member import Member
from router_svc.cluster.pool import Pool
from router_svc.dispatch.balancer import least_busy
from router_svc.preprocess.request import ResolvedRequest, fit_length


@dataclass(frozen=True)
class ResolvedLimits:
    fingerprint: str
    reproducible: bool
    max_tokens: int
    max_total_tokens: int  # with the prompt's


def resolve_limits(request: ResolvedRequest, pool: Pool, workers: list[Member]) -> ResolvedLimits:
    """Raises ContextLengthError if none of these decode workers has room for the request."""
    prompt, sampling = len(request.prompt), request.sampling
    needed = prompt + (sampling.max_tokens or sampling.min_tokens or 1)
    # If the request fits no worker, the refusal names the limit of the largest.
    workers = [worker for worker in workers if _room(worker) >= needed] or [max(workers, key=_room)]
    # A reply of no set length is held to the smallest worker that it fits, so that any of the
    # others can take it over.
    smallest = min(workers, key=_room)
    room = min(_room(smallest), pool.model.max_model_len)
    by_memory = room == smallest.status.kv_tokens_total
    limit_name = "a decode worker's KV memory (--kv-cache-memory)" if by_memory else "the context"
    max_tokens = fit_length(request, room, limit_name)
    worker = least_busy(workers)
    fingerprint = request.fingerprint or pool.fingerprint_of(worker)
    return ResolvedLimits(fingerprint, worker.status.reproducible, max_tokens, prompt + max_tokens)


def _room(worker: Member) -> int:
    return worker.max_request_tokens
