"""The versions of one model that a router serves: the current one, and those with requests."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import kvrelay
from common.cluster.weight_updates import binds, rank
from common.machine.errors import StartupError
from kvrelay.v1.cluster_pb2 import WeightsSource, WeightsUpdate, WorkerStatus
from router_svc.cluster.pool import Pool, VersionChoice, after, named
from router_svc.cluster.weight_claims import WeightClaims
from router_svc.models.checkpoints import Checkpoints
from router_svc.preprocess.served_model import ServedModel
from router_svc.router import Router

log = logging.getLogger(__name__)

Fingerprint = tuple[str, str]  # the workers' own, and the router's text digest

_RETRY_SECONDS = 2.0
_WORKERS_ASKED = 3
# New requests may name a replaced version for this long, or they could keep it loaded for ever.
_FORMER_SECONDS = 600
# Besides the first, this many tokenizers and templates are kept for replies that resume.
_KEPT_TEXTS = 3


@dataclass(eq=False)
class Version:
    """Weights, and the stages that serve them with the tokenizer that belongs to them."""

    router: Router
    requests: int = 0
    # By digest. They are noted while workers have them, so that they can be loaded again.
    sources: dict[str, WeightsSource] = field(default_factory=dict)


def _latest(statuses: Iterable[WorkerStatus]) -> WeightsUpdate | None:
    states = (status.weights_state for status in statuses)
    return max((own.update for own in states if own.HasField("update")), key=rank, default=None)


class Versions:
    """Routers cannot call each other, so an update goes between them by way of the workers."""

    def __init__(
        self,
        pool: Pool,
        first: ServedModel,
        checkpoints: Checkpoints,
        claims: WeightClaims,
        new_router: Callable[[ServedModel, VersionChoice], Router],
    ) -> None:
        self._pool, self._first, self._checkpoints = pool, first, checkpoints
        self._claims, self._new_router = claims, new_router
        self._texts = deque[ServedModel](maxlen=_KEPT_TEXTS)
        self.update: WeightsUpdate | None = None  # the one that `current` follows
        self.current = Version(new_router(first, after(None)))
        self._in_use: set[Version] = set()
        # For requests that come while no worker is in reach. It gets its weights once one is.
        self._undecided: Version | None = None
        self._asked: WeightsUpdate | None = None  # what workers last said when they were asked
        self._unread: WeightsUpdate | None = None  # a later one, whose files have yet to be read
        self._was_read = asyncio.Event()
        self._replaced_at: dict[Fingerprint, float] = {}
        self.problem = ""  # why they could not be
        self.listeners: list[Callable[[WeightsUpdate], None]] = []
        pool.cluster.listeners.insert(0, self._on_change)  # before the queue admits anyone

    def text(self, digest: str) -> ServedModel | None:
        in_use = (version.router.model for version in self._in_use)
        known = (self.current.router.model, *self._texts, self._first, *in_use)
        return next((model for model in known if model.text_digest == digest), None)

    def latest_known(self) -> WeightsUpdate | None:
        heard = _latest(worker.status for worker in self._pool.workers())
        return max(filter(None, (self.update, self._asked, heard)), key=rank, default=None)

    def _wanted(self) -> WeightsUpdate | None:
        """An update lapses once every worker has been deployed anew with other weights."""
        latest = self.latest_known()
        alive = [own for own in self._pool.workers() if own.started_on and not own.is_lost]
        if not (alive and latest):
            return self.update
        return latest if any(binds(latest, own.started_on) for own in alive) else None

    def _on_change(self) -> None:
        wanted, self._unread = self._wanted(), None
        if wanted != self.update:
            if model := self.text(wanted.text_digest) if wanted else self._first:
                self.adopt(wanted, model)
            else:
                self._unread = wanted
        if not self._unread:
            self.problem = ""
            self._was_read.set()
            self._decide()
        self._note_sources()

    def _decide(self) -> None:
        current = self.current.router
        if self._undecided and current.pool.ready("decode"):
            router, self._undecided = self._undecided.router, None
            # If the tokenizer has changed, its requests get no worker, and their clients try again.
            if router.model is current.model:
                router.pool.choose = current.pool.choose

    def adopt(self, update: WeightsUpdate | None, model: ServedModel) -> None:
        """From now on, new requests get this update's weights with this tokenizer."""
        if known := self.text(model.text_digest):
            model = known
        else:
            self._texts.append(model)
        self._note_replaced()
        self.update, self._pool.model = update, model.status
        self.current = Version(self._new_router(model, after(update)))
        self._note_sources()
        if update:
            source = update.source
            self._pool.model.revision = source.revision
            log.info("%s now has the weights %s, from %s", model.name, source.weights, source.path)
            for listener in self.listeners:
                listener(update)

    def _note_sources(self) -> None:
        for version in {self.current, *self._in_use}:
            sources = version.router.pool.sources()
            # The current version forgets the weights that a rolling upgrade has left behind.
            is_fresh = sources and version is self.current
            version.sources = sources if is_fresh else version.sources | sources
        self._claim()

    def _note_replaced(self) -> None:
        now = time.monotonic()
        recent = {own: at for own, at in self._replaced_at.items() if at > now - _FORMER_SECONDS}
        self._replaced_at = recent | dict.fromkeys(self.current_fingerprints(), now)

    def current_fingerprints(self) -> list[Fingerprint]:
        pool, digest = self.current.router.pool, self.current.router.model.text_digest
        return sorted({(pool.fingerprint_of(own), digest) for own in pool.ready("decode")})

    def former_fingerprints(self) -> list[Fingerprint]:
        """Those of the replaced versions that a new request may still name."""
        since, loaded = time.monotonic() - _FORMER_SECONDS, self._pool.fingerprints()
        former = {own for own, at in self._replaced_at.items() if at > since and own[0] in loaded}
        return sorted(former.difference(self.current_fingerprints()))

    def vocabularies_of(self, weights: str) -> set[str]:
        """The digests of those that requests use with these weights."""
        versions = (own for own in (self.current, *self._in_use) if weights in own.sources)
        return {version.router.model.text.vocabulary for version in versions}

    def _claim(self) -> None:
        sources: dict[str, WeightsSource] = {}
        if self.update:
            for version in self._in_use:
                sources |= version.sources
            sources.pop(self.update.source.weights, None)
        self._claims.set(self.update, [sources[weights] for weights in sorted(sources)])

    async def catch_up(self, seconds: float) -> None:
        """Returns when this router follows the latest update, so that no new request misses it."""
        if self._pool.cluster.was_suspended:  # so an update may have gone ahead without it
            workers = self._pool.ready("decode")[:_WORKERS_ASKED]
            self._asked = _latest(await asyncio.gather(*(own.fresh_status() for own in workers)))
            self._on_change()
        if self._unread and not self.problem:
            self._was_read.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._was_read.wait()
        if self._unread:
            raise kvrelay.UnavailableError(self.problem or "this router is reading new weights")

    def for_new_request(self) -> Version:
        model = self.current.router.model
        if self.current.router.pool.ready("decode"):
            return self.current
        if not (self._undecided and self._undecided.router.model is model):
            self._undecided = Version(self._new_router(model, lambda _: None))
        return self._undecided

    def pinned(self, fingerprint: str, model: ServedModel) -> Version:
        """For one request that names the workers' fingerprint."""
        version = Version(self._new_router(model, named(fingerprint)))
        for worker in self._pool.workers():
            if own := worker.versions.get(fingerprint):
                version.sources[own.source.weights] = own.source
        return version

    @contextmanager
    def using(self, version: Version) -> Iterator[Router]:
        """Until the block ends, the workers keep the version, and one that joins loads it."""
        version.requests += 1
        self._in_use.add(version)
        if version is not self.current:
            self._claim()
        try:
            yield version.router
        finally:
            version.requests -= 1
            if not version.requests:
                self._in_use.remove(version)
                if version is not self.current:
                    self._claim()

    @property
    def active_requests(self) -> int:
        return sum(version.requests for version in self._in_use)

    async def follow(self) -> None:
        """Until it is cancelled, reads the files of any update that brings another tokenizer."""
        while True:
            if not (update := self._unread):
                await self._pool.changed.wait()
                continue
            try:
                model = await asyncio.to_thread(self._checkpoints.read, update.source)
            except StartupError as error:
                self.problem = f"this router cannot read the current weights' files: {error}"
                self._was_read.set()
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if update == self._unread:
                self.adopt(update, model)
                self._pool.cluster.announce_change()
