"""The workers of one model, and the version of its weights that each would run a request on."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from common.cluster.weight_updates import binds
from kvrelay.v1.cluster_pb2 import WeightsSource, WeightsUpdate, WeightsVersion, WorkerStatus
from router_svc.cluster.member import Member
from router_svc.cluster.membership import Membership
from router_svc.cluster.mismatches import ENGINE_ROLES

# Picks one of a worker's versions, or None if the worker does not have the right one.
VersionChoice = Callable[[Member], WeightsVersion | None]


def after(update: WeightsUpdate | None) -> VersionChoice:
    """The update's weights on a worker that it binds, and on any other those it was started on."""

    def choose(worker: Member) -> WeightsVersion | None:
        weights = worker.started_on
        if update and binds(update, weights):
            weights = update.source.weights
        return worker.versions_by_weights.get(weights)

    return choose


def named(fingerprint: str) -> VersionChoice:
    return lambda worker: worker.versions.get(fingerprint)


@dataclass
class Pool:
    """Where a method takes a fingerprint, an empty one leaves the version to `choose`."""

    cluster: Membership
    model: WorkerStatus  # its name and its vocabulary, as this router has them
    choose: VersionChoice = attrgetter("current_version")

    @property
    def changed(self) -> asyncio.Event:
        return self.cluster.changed

    def workers(self) -> list[Member]:
        """Those that say that they serve this model, in any state and with any weights."""
        return [
            member
            for member in self.cluster.distinct()
            if member.status.model == self.model.model and member.status.role in ENGINE_ROLES
        ]

    def version_of(self, worker: Member, fingerprint: str = "") -> WeightsVersion | None:
        version = worker.versions.get(fingerprint) if fingerprint else self.choose(worker)
        # A worker of release 0.1, or one without tokenizer files, cannot tell its vocabulary.
        if version and version.text.vocabulary in ("", self.model.text.vocabulary):
            return version
        return None

    def fingerprint_of(self, worker: Member) -> str:
        version = self.version_of(worker)
        return version.system_fingerprint if version else ""

    def ready(self, role: str, fingerprint: str = "", room: int = 0) -> list[Member]:
        """Those that can take a request of `room` tokens. The stores are shared by all models."""
        if role == "store":
            return self.cluster.stores()
        return self._in_state("ready", role, fingerprint, room)

    def decode_workers(self, fingerprint: str = "", room: int = 0) -> list[Member]:
        """The ready ones. With none, a reply pinned to a fingerprint may use draining ones."""
        ready = self.ready("decode", fingerprint, room)
        if ready or not fingerprint:
            return ready
        return self._in_state("draining", "decode", fingerprint, room)

    def sources(self) -> dict[str, WeightsSource]:
        """By digest, the weights that the ready decode workers would run a request on."""
        versions = (self.version_of(worker) for worker in self.ready("decode"))
        return {own.source.weights: own.source for own in versions if own}

    def fingerprints(self) -> set[str]:
        """Those on which a reply that has begun could go on."""
        return {
            fingerprint
            for worker in self.workers()
            if worker.status.role == "decode" and worker.status.state in ("ready", "draining")
            for fingerprint in worker.versions
        }

    def _in_state(self, state: str, role: str, fingerprint: str, room: int) -> list[Member]:
        # The first worker to answer a new router may have missed an update that the others know.
        if not self.cluster.has_settled:
            return []
        return [
            member
            for member in self.cluster.distinct()
            if (status := member.status).role == role
            and status.state == state
            and status.model == self.model.model
            and member.max_request_tokens >= room
            and self.version_of(member, fingerprint)
        ]

    def has_lost_all(self, role: str, fingerprint: str) -> bool:
        """Whether the role had members and has none. Never having had one is no fault."""
        had = (role, "" if role == "store" else fingerprint) in self.cluster.ever_ready
        return had and not self.ready(role, fingerprint)
