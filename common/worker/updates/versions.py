"""The versions that a worker has, and how long each is kept. It belongs to the event loop."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress

import kvrelay
from common.cluster.service import Service
from common.worker.updates.finding import Attempt
from common.worker.updates.loader import VersionLoader, without_tracebacks
from common.worker.updates.served import Origin, Served, rest_matchers
from kvrelay.v1.cluster_pb2 import WeightsSource

log = logging.getLogger(__name__)

MOST_VERSIONS = 4
# A client whose router has died needs this long to resume on another.
_LINGER_SECONDS = 10.0


class LoadedVersions:
    def __init__(self, service: Service, loader: VersionLoader, first: Served) -> None:
        self._service, self.loader = service, loader
        self.current, first.has_served = first, True
        self.by_digest = {first.digest: first}
        self._claims = Counter[str]()  # by digest, of calls and loads
        self._followed: Collection[str] = ()
        self._lingering: dict[Served, asyncio.TimerHandle] = {}
        self._freeing: set[asyncio.Task[None]] = set()
        self._one_load = asyncio.Lock()

    def with_fingerprint(self, fingerprint: str) -> Served | None:
        own = self.by_digest.values()
        return next((each for each in own if each.identity.system_fingerprint == fingerprint), None)

    def make_current(self, served: Served) -> None:
        if served is not self.current:
            log.info(
                "the current weights are %s, from %s", served.digest, served.origin.source.path
            )
            self.current, served.has_served = served, True
            self._tidy()

    def set_origin(self, served: Served, origin: Origin) -> None:
        served.origin = origin
        self._note_change()

    def _note_change(self) -> None:
        rest_matchers(but=(own.origin for own in self.by_digest.values()))
        self._service.status_changed()

    def keep(self, digests: Collection[str]) -> None:
        """Names the versions that routers need, in place of those named before."""
        self._followed = digests
        self._tidy()

    @contextmanager
    def running(self, served: Served) -> Iterator[None]:
        """Claims a version for a job."""
        served.jobs, served.has_served = served.jobs + 1, True
        try:
            if self._lingering:
                self._tidy()
            yield
        finally:
            served.jobs -= 1
            if served is not self.current:
                self._tidy()

    @contextmanager
    def _claim(self, digest: str) -> Iterator[None]:
        self._claims[digest] += 1
        self._tidy()
        try:
            yield
        finally:
            self._claims -= Counter([digest])
            self._tidy()

    @asynccontextmanager
    async def loaded(self, source: WeightsSource) -> AsyncIterator[tuple[Served, Origin]]:
        """Loads a version, unless it is here already, and keeps it until the block ends.

        Also yields what `source` has beside the weights, which may differ from the version's own.
        """
        attempt, claims = Attempt(source), ExitStack()
        # A task of its own, since a load that is cancelled must still clear up after its thread.
        loading = asyncio.create_task(self._get(attempt, claims))
        try:
            yield await asyncio.shield(loading)
        finally:
            attempt.abandoned = True
            loading.add_done_callback(lambda done: done.cancelled() or done.exception())
            loading.add_done_callback(lambda _: claims.close())

    async def _get(self, attempt: Attempt, claims: ExitStack) -> tuple[Served, Origin]:
        loader, source = self.loader, attempt.source
        if served := self.by_digest.get(source.weights):
            claims.enter_context(self._claim(served.digest))
            with suppress(kvrelay.InvalidRequestError), loader.refusing():
                return served, await loader.read_origin(source)
            return served, served.origin  # its files have gone, and are not needed
        async with self._one_load:
            try:
                with loader.refusing():
                    return await self._load(attempt, claims)
            except kvrelay.Error as error:
                log.warning("not loading the weights in %s: %s", source.path, error)
                refusal = without_tracebacks(error)
            await loader.clear_up(attempt)
            raise refusal

    async def _load(self, attempt: Attempt, claims: ExitStack) -> tuple[Served, Origin]:
        began = time.monotonic()
        attempt.check_wanted()
        opened = await self.loader.open(attempt)
        claims.enter_context(self._claim(digest := opened.origin.source.weights))
        if served := self.by_digest.get(digest):
            await self.loader.clear_up(attempt)
            return served, opened.origin
        for lingering in list(self._lingering):
            self._retire(lingering)
        if len(self.by_digest) >= MOST_VERSIONS:
            raise kvrelay.OverloadedError(
                f"a worker runs at most {MOST_VERSIONS} versions of the weights at once; wait for "
                "the replies on the oldest to end"
            )
        if self._freeing:
            await asyncio.wait(self._freeing)
        beside = list(self.by_digest.values())
        self.by_digest[digest] = served = await self.loader.load(attempt, opened, beside)
        log.info("loaded %s in %.1f s", opened.origin.source.path, time.monotonic() - began)
        self._service.counters["weight_loads"] += 1
        self._service.status_changed()
        return served, opened.origin

    def _tidy(self) -> None:
        for digest, served in list(self.by_digest.items()):
            is_named = digest in self._claims or digest in self._followed
            if served is self.current or served.jobs or is_named:
                if timer := self._lingering.pop(served, None):
                    timer.cancel()
            elif not served.has_served:
                self._retire(served)
            elif served not in self._lingering:
                loop = asyncio.get_running_loop()
                self._lingering[served] = loop.call_later(_LINGER_SECONDS, self._retire, served)

    def _retire(self, served: Served) -> None:
        if timer := self._lingering.pop(served, None):
            timer.cancel()
        del self.by_digest[served.digest]
        log.info("retiring the weights %s", served.digest)
        self._note_change()
        if self._service.state != "lost":
            self._freeing.add(task := self._service.spawn(self.loader.free(served)))
            task.add_done_callback(self._freeing.discard)
