"""The simulated workers, their store, and the choices that a router makes among them."""

import math
from collections import Counter, OrderedDict
from dataclasses import dataclass
from random import Random

from common.cluster.pace import Pace
from common.cluster.picking import Picker
from common.cluster.placement import Place, Policy, Prompt
from common.cluster.takeovers import Takeovers
from common.kv.blocks import BLOCK_TOKENS, prefix_length
from kvrelay_cli.simulate.clock import Clock, Machine
from kvrelay_cli.simulate.hardware import Hardware
from kvrelay_cli.simulate.worker import Worker

CachedBlocks = dict[Worker, int]


@dataclass(frozen=True)
class Setup:
    """A cluster as its operator would start it."""

    hardware: Hardware
    prefill_workers: int
    decode_workers: int
    policy: Policy
    gap_target: float | None = math.inf  # None to go by speed
    step_tokens: int | None = None  # None for the hardware's


class Store:
    """All of a cluster's stores, as one that drops the blocks that were used longest ago."""

    def __init__(self, tokens: int) -> None:
        self._room, self._blocks = tokens // BLOCK_TOKENS, OrderedDict[bytes, None]()

    def match(self, hashes: list[bytes]) -> int:
        return prefix_length(hashes, self._blocks.__contains__)

    def add(self, hashes: list[bytes]) -> None:
        for name in reversed(hashes):  # so that a prefix outlives what follows it
            self._blocks[name] = None
            self._blocks.move_to_end(name)
        while len(self._blocks) > self._room:
            self._blocks.popitem(last=False)


class Cluster:
    def __init__(self, setup: Setup) -> None:
        self.clock, self.policy, self.hardware = Clock(), setup.policy, setup.hardware
        self.counters: Counter[str] = Counter()
        self.picker, self.takeovers = Picker[Worker](self.policy, Random(0)), Takeovers()
        count = setup.prefill_workers + setup.decode_workers
        self.store = Store(self.hardware.store_tokens_for(count))
        shared = Machine(self.clock) if self.hardware.shares_cores and count > 1 else None
        self.prefills = [self._worker(setup, shared, True) for _ in range(setup.prefill_workers)]
        self.decodes = [self._worker(setup, shared, False) for _ in range(setup.decode_workers)]
        workers = self.prefills + self.decodes
        for worker in workers if shared else ():
            worker.ledger.neighbours = [other.ledger for other in workers if other is not worker]

    def _worker(self, setup: Setup, shared: Machine | None, is_prefill: bool) -> Worker:
        kind = self.hardware.prefill if is_prefill else self.hardware.decode
        gap_target = setup.gap_target or kind.speed.default_gap_target
        step_tokens = setup.step_tokens or kind.step_tokens
        pace = Pace(kind.speed, step_tokens, gap_target, "shared" if shared else "")
        machine = shared or Machine(self.clock)
        return Worker(self.clock, machine, kind, pace, is_prefill=is_prefill)

    def locate(self, hashes: list[bytes], stored: int) -> CachedBlocks:
        """A worker publishes what it computes, so it is asked only for blocks that are stored."""
        if not stored or max(len(self.prefills), len(self.decodes)) <= 1:
            return {}
        prefix = hashes[:stored]
        return {own: own.cached_blocks(prefix) for own in self.prefills + self.decodes}

    def place(
        self, prompt: Prompt, cached: CachedBlocks, preferred: Worker | None
    ) -> tuple[Worker, Place]:
        decodes = [preferred] if preferred else self.decodes
        guests = self.prefills if self.policy.is_adaptive and not preferred else []
        return self.picker.place(decodes, guests, prompt, cached, can_fill=bool(self.prefills))
