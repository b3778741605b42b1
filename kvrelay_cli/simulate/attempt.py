"""A request's way through the simulated cluster, in the steps that a router takes it by."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from common.cluster.placement import RETURN_SECONDS, Prompt
from common.engine.core.sequence import Sequence
from common.kv.blocks import BLOCK_TOKENS, reusable_blocks
from kvrelay_cli.bench.reply import Reply
from kvrelay_cli.simulate.clock import Action
from kvrelay_cli.simulate.cluster import Cluster
from kvrelay_cli.simulate.worker import FILL, GENERATE, Owner, Worker

_ROOT = b""


class _Fill:
    """A prefill worker's computing of a prompt into the store."""

    def __init__(
        self, cluster: Cluster, worker: Worker, tokens: list[int], start: int, on_end: Action
    ) -> None:
        self._cluster, self.worker, self._on_end = cluster, worker, on_end
        self._sequence, self._claims = Sequence(tokens, _ROOT, FILL), ExitStack()
        self._claims.enter_context(worker.ledger.claim(requests=1))
        self.queued = self._claims.enter_context(worker.ledger.queue(start, len(tokens)))
        self.began = cluster.clock.now
        worker.add(self._sequence, Owner(self._pull, self._on_step))

    def _pull(self) -> None:
        pull(self._cluster, self.worker, self._sequence)

    def _on_step(self) -> None:
        if not self._sequence.remaining:
            self._on_end()

    def stop(self) -> None:
        """What it has computed stays in the store."""
        sequence = self._sequence
        self._cluster.store.add(sequence.hashes[: sequence.computed // BLOCK_TOKENS])
        self.worker.remove(sequence)
        self._claims.close()


def pull(cluster: Cluster, worker: Worker, sequence: Sequence, overlapped: float = 0.0) -> int:
    """Starts a sequence once it has what the store has. Returns how many blocks it then holds.

    Blocks travel while a fill computes the next, and `overlapped` is for how long they did.
    """
    cached = sequence.computed // BLOCK_TOKENS
    blocks = max(cached, cluster.store.match(sequence.hashes[: sequence.reusable]))
    seconds = cluster.hardware.transfer_seconds((blocks - cached) * BLOCK_TOKENS, overlapped)
    cluster.clock.after(seconds, partial(worker.start, sequence, sequence.page_generation, blocks))
    return blocks


class Attempt:
    """One stay of a reply on one worker."""

    def __init__(
        self,
        cluster: Cluster,
        tokens: list[int],
        reply: Reply,
        on_end: Callable[[Reply], None],
        preferred: Worker | None = None,
    ) -> None:
        self._cluster, self._reply, self._on_end = cluster, reply, on_end
        self._sequence = sequence = Sequence(tokens, _ROOT, GENERATE)
        hashes = sequence.hashes[: reusable_blocks(len(tokens))]
        stored = cluster.store.match(hashes)
        self._cached = cluster.locate(hashes, stored)
        self._prompt = Prompt(len(hashes) * BLOCK_TOKENS, stored * BLOCK_TOKENS)
        whole = Prompt(len(tokens), self._prompt.stored)
        self._worker, self._place = cluster.place(whole, self._cached, preferred)
        cluster.counters["stream"] += self._worker.is_prefill

        ledger, self._claims, self._prompt_claims = self._worker.ledger, ExitStack(), ExitStack()
        self._claims.enter_context(ledger.claim(requests=1, streams=1))
        self._prompt_claims.enter_context(ledger.claim(starting=1))
        local_part = ledger.queue(len(tokens) - self._place.local_tokens, len(tokens))
        self._local_part = self._prompt_claims.enter_context(local_part)
        self._fill: _Fill | None = None
        self._offer = ExitStack()  # open while the worker may take the fill over
        self._is_fill_decided = self._has_token = False
        self._next_return = 0.0
        self._worker.add(sequence, Owner(self._on_reserved, self._on_step))

    def _on_reserved(self) -> None:
        """A sequence that was preempted gets pages again, and so comes here again."""
        if not self._is_fill_decided:
            self._is_fill_decided = True
            self._fill = self._start_fill()
        if self._fill:
            self._expect_locally(self._prompt.tokens)
        else:
            self._load()

    def _is_worth_prefill(self, cached: int) -> bool:
        uncached = self._prompt.tokens - max(self._prompt.stored, cached)
        is_elsewhere = bool(self._cluster.prefills) and not self._worker.is_prefill
        return uncached >= self._place.least_fill and is_elsewhere

    def _start_fill(self) -> _Fill | None:
        cluster, prompt, cached = self._cluster, self._prompt, self._sequence.computed
        if not self._is_worth_prefill(cached):
            return None
        prefill = cluster.picker.for_prompt(cluster.prefills, prompt, self._cached)
        load = prefill.load(self._cached.get(prefill, 0))
        decode = self._worker.load(cached // BLOCK_TOKENS)
        if self._place.keeps_prompt or cluster.policy.decode_helps(decode, load, prompt):
            cluster.counters["prompt"] += 1
            self._worker.ledger.note_help()
            return None
        self._offer.enter_context(cluster.takeovers.offer(self._worker, self))
        tokens = self._sequence.tokens[: prompt.tokens]
        start = max(prompt.stored, load.cached_tokens)
        return _Fill(cluster, prefill, tokens, start, self._end_fill)

    def take_over_if_sooner(self) -> bool:
        assert self._fill
        fill, cluster = self._fill, self._cluster
        decode = self._worker.load(self._sequence.computed // BLOCK_TOKENS)
        prefill = fill.worker.load(self._cached.get(fill.worker, 0))
        waited = cluster.clock.now - fill.began
        left = fill.worker.ledger.seconds_until_done(fill.queued)
        if is_sooner := cluster.policy.takes_over(decode, prefill, self._prompt, waited, left):
            cluster.counters["prompt"] += 1
            self._end_fill()
        return is_sooner

    def _end_fill(self) -> None:
        assert self._fill
        fill, self._fill = self._fill, None
        self._offer.close()
        fill.stop()
        self._load(overlapped=self._cluster.clock.now - fill.began)

    def _load(self, overlapped: float = 0.0) -> None:
        blocks = pull(self._cluster, self._worker, self._sequence, overlapped)
        if not self._has_token:
            self._expect_locally(blocks * BLOCK_TOKENS)

    def _expect_locally(self, start: int) -> None:
        self._worker.ledger.resize(self._local_part, start, len(self._sequence.tokens))

    def _on_step(self) -> None:
        sequence, reply, cluster = self._sequence, self._reply, self._cluster
        if sequence.remaining:
            return
        sequence.append(0)
        reply.add_token(cluster.clock.now)
        if not self._has_token:
            self._has_token = True
            self._prompt_claims.close()
            cluster.store.add(sequence.hashes)
            cluster.takeovers.reconsider(self._worker)
        if reply.token_events == reply.request.output_len:
            self._leave()
            reply.ended = cluster.clock.now
            self._on_end(reply)
        elif self._worker.is_prefill and (successor := self._successor()):
            self._leave()
            cluster.store.add(sequence.hashes)
            Attempt(cluster, list(sequence.tokens), reply, self._on_end, successor)

    def _successor(self) -> Worker | None:
        """A prefill worker that has fills gives its streams back, as decode workers have room."""
        ledger, now = self._worker.ledger, self._cluster.clock.now
        if ledger.requests == ledger.streams or now < self._next_return:
            return None
        self._next_return = now + RETURN_SECONDS
        return self._cluster.picker.for_return(self._cluster.decodes, len(self._sequence.tokens))

    def _leave(self) -> None:
        self._worker.remove(self._sequence)
        self._claims.close()
