"""Which worker and which store get a request: pure functions over plain data.

Routers and `kvrelay simulate` both run these. A function that chooses returns an index.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from common.cluster.load import WorkerLoad
from common.kv.blocks import BLOCK_TOKENS
from common.machine.step_time import seconds_for_prompts

# Costs in units of the time that it takes to compute one token of a prompt.
_PULL_COST = 0.05  # of pulling one token's KV from a store
_STREAM_COST = 256  # of sharing a decode worker with one more stream

# The defaults of --min-prefill-tokens, for a decode worker that has streams and for an idle one.
# Below 192 tokens, the hand-off and a second pass over the weights add over a fifth to a prompt's
# time, so such a prompt is split only to spare other streams.
_MIN_PREFILL_WHEN_BUSY, _MIN_PREFILL_WHEN_IDLE = 64, 192

# Workers help each other once these shares of the targets are used. The rest is kept for bursts.
_TTFT_BEFORE_HELP = 1 / 3
_GAP_BEFORE_HELP = 0.7
# A stream leaves a prefill worker only for a decode worker this far within the target.
_GAP_TO_RETURN = 0.5
# How often a stream on a prefill worker that has prompts to compute looks for such a worker.
RETURN_SECONDS = 0.25
# By default, a first token may take this many times as long as its prompt would with no queue.
_DEFAULT_TTFT_SLOWDOWN = 4
_LEAST_DEFAULT_TTFT_SECONDS = 0.5


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: int
    stored: int = 0  # how many of them, from the first, its store has


@dataclass(frozen=True, slots=True)
class Place:
    """Where a reply is generated."""

    index: int  # among the decode workers, followed by the guests
    local_tokens: int  # what that worker is expected to compute itself
    least_fill: int  # fewer uncached tokens than this are not sent to prefill
    keeps_prompt: bool  # it is known already that the worker will compute the prompt itself


@dataclass(frozen=True)
class Policy:
    """The operator's choices."""

    is_adaptive: bool = True  # prefill and decode workers help each other
    ttft_target: float | None = None  # in seconds
    min_prefill_tokens: int | None = None

    def place(
        self,
        decodes: Sequence[WorkerLoad],
        guests: Sequence[WorkerLoad],
        prompt: Prompt,
        *,
        can_fill: bool,
        are_silent: bool = False,
    ) -> Place:
        """Picks a decode worker. If that is full or silent, one of `guests` may stand in for it."""
        tokens, stored = prompt.tokens, prompt.stored

        def pullable(least_fill: int) -> int:
            """The tokens that the store will have, once prefill has done its part if it has one."""
            return tokens - 1 if can_fill and tokens - stored >= least_fill else stored

        index = choose_decode(decodes, Prompt(tokens, pullable(self._least_fill())))
        worker, least_fill = decodes[index], self._least_fill(decodes[index])
        available = pullable(least_fill)
        is_full = are_silent or not _has_room(worker, tokens, _GAP_BEFORE_HELP)
        if is_full and self.is_adaptive and (guest := choose_guest(guests, tokens)) is not None:
            index, worker, available = len(decodes) + guest, guests[guest], stored
        keeps_prompt = bool(guests) and all(_is_crowded_beside(worker, own) for own in guests)
        return Place(index, tokens - max(available, worker.cached_tokens), least_fill, keeps_prompt)

    def _least_fill(self, decode: WorkerLoad | None = None) -> int:
        """Fewer uncached tokens than this are not worth sending to a prefill worker."""
        is_idle = decode and not decode.active_requests
        default = _MIN_PREFILL_WHEN_IDLE if is_idle else _MIN_PREFILL_WHEN_BUSY
        return self.min_prefill_tokens or default

    def decode_helps(self, decode: WorkerLoad, prefill: WorkerLoad, prompt: Prompt) -> bool:
        """Whether a request's decode worker should compute its prompt, and not that prefill."""
        if _is_crowded_beside(decode, prefill):
            return True
        left = finish_seconds(prefill, prompt) + prefill.queued_beside
        return self.takes_over(decode, prefill, prompt, 0.0, left)

    def takes_over(
        self, decode: WorkerLoad, prefill: WorkerLoad, prompt: Prompt, waited: float, left: float
    ) -> bool:
        """The same, for a prompt whose prefill worker is expected to end it in `left` seconds."""
        own = _own_seconds(prefill, prompt)
        target = self.ttft_target or max(_DEFAULT_TTFT_SLOWDOWN * own, _LEAST_DEFAULT_TTFT_SECONDS)
        if not self.is_adaptive or waited + left <= _TTFT_BEFORE_HELP * target:
            return False
        if left < own:  # prefill has begun it. Its whole steps are kept, and the last is lost.
            done = int((1 - left / own) * (prompt.tokens - prompt.stored))
            prompt = Prompt(prompt.tokens, prompt.stored + done - done % prefill.pace.step_tokens)
        return finish_seconds(decode, prompt) < left


def _is_crowded_beside(decode: WorkerLoad, prefill: WorkerLoad) -> bool:
    """On shared cores, a second worker adds no capacity and only halves each prompt's speed.

    So while such a machine is crowded, its decode worker keeps all the prompts and all the cores.
    """
    return decode.is_crowded and decode.pace.machine == prefill.pace.machine


def _own_seconds(worker: WorkerLoad, prompt: Prompt) -> float:
    """The worker's time to pull what it lacks of the stored part, and to compute the rest."""
    costs, start = worker.step_time, max(prompt.stored, worker.cached_tokens)
    pulling = _PULL_COST * costs.token * (start - worker.cached_tokens)
    return pulling + costs.of_prompt(start, prompt.tokens, worker.pace.step_tokens)


def _streams_seconds(worker: WorkerLoad, streams: float) -> float:
    return worker.step_time.of_streams(streams, streams * worker.mean_context)


def finish_seconds(worker: WorkerLoad, prompt: Prompt) -> float:
    """When the worker would have the prompt computed, while it keeps its streams' gaps short."""
    seconds = worker.queued_seconds + _own_seconds(worker, prompt)
    # Streams that have yet to start join one by one meanwhile.
    if (streams := worker.streams - worker.starting / 2) < 1:
        return seconds
    costs, pace, for_streams = worker.step_time, worker.pace, _streams_seconds(worker, streams)
    for_prompts = min(
        seconds_for_prompts(for_streams, pace.gap_target), costs.of_chunk(0, pace.step_tokens)
    )
    return seconds * (for_streams + for_prompts) / (for_prompts or for_streams)


def choose_prefill(workers: Sequence[WorkerLoad], prompt: Prompt) -> int:
    """The worker that would finish the prompt soonest.

    A new worker is taken to be as fast as the fastest. If a busy start made its trials slow, it
    would otherwise never get the prompt that corrects them.
    """
    if any(worker.pace.is_guess for worker in workers):
        speeds = (worker.step_time for worker in workers)
        fastest = min(speeds, key=lambda costs: costs.of_prompt(0, prompt.tokens, prompt.tokens))
        workers = [replace(own, step_time=fastest) if own.pace.is_guess else own for own in workers]
    return min(range(len(workers)), key=lambda index: finish_seconds(workers[index], prompt))


def choose_decode(workers: Sequence[WorkerLoad], prompt: Prompt) -> int:
    """The least loaded of the workers that have room.

    What a store can supply is cheap to pull, so a popular prefix draws few requests to the worker
    that happens to have it.
    """

    def cost(index: int) -> tuple[bool, float]:
        worker = workers[index]
        sharing = worker.active_requests * worker.step_time.of_chunk(0, _STREAM_COST)
        seconds = sharing + worker.queued_seconds + _own_seconds(worker, prompt)
        return worker.free_tokens < prompt.tokens, seconds

    return min(_one_of_each_crowd(workers, prompt.tokens), key=cost)


def _one_of_each_crowd(workers: Sequence[WorkerLoad], tokens: int) -> list[int]:
    """On a crowded machine, one decode worker takes every request for which it has room."""
    crowded = [at for at, own in enumerate(workers) if own.is_crowded and own.free_tokens >= tokens]
    crowded.sort(key=lambda at: workers[at].active_requests)
    busiest = {workers[at].pace.machine: at for at in crowded}
    return [at for at, own in enumerate(workers) if busiest.get(own.pace.machine, at) == at]


def _has_room(worker: WorkerLoad, tokens: int, share_of_target: float) -> bool:
    """For one more stream: in its memory, and within that share of its target for gaps.

    Workers that share cores gain no time by dividing a batch, so for them only memory counts.
    """
    gap, limit = _streams_seconds(worker, worker.streams + 1), worker.pace.gap_target
    is_in_time = bool(worker.pace.machine) or gap <= share_of_target * limit
    return is_in_time and worker.free_tokens >= tokens


def choose_guest(prefills: Sequence[WorkerLoad], tokens: int) -> int | None:
    """An idle prefill worker that has room for a stream, if there is one."""
    idle = [
        index
        for index, worker in enumerate(prefills)
        if worker.active_requests == worker.streams and _has_room(worker, tokens, _GAP_BEFORE_HELP)
    ]
    return min(idle, key=lambda index: prefills[index].streams, default=None)


def choose_return(decodes: Sequence[WorkerLoad], tokens: int) -> int | None:
    """A decode worker that can take back a stream from a prefill worker, if there is one."""
    roomy = [index for index, own in enumerate(decodes) if _has_room(own, tokens, _GAP_TO_RETURN)]
    return min(roomy, key=lambda index: decodes[index].streams, default=None)


def is_worth_following(cold_blocks: int, unwanted_blocks: int) -> bool:
    """Whether to wait for another request that computes `cold_blocks` of this one's prefix.

    The wait also lasts for `unwanted_blocks` of that request's own.
    """
    return cold_blocks * BLOCK_TOKENS >= _MIN_PREFILL_WHEN_BUSY and unwanted_blocks <= cold_blocks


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
