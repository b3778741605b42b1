"""One served model, with its own workers, queue, adapters and versions."""

from collections.abc import Callable, Coroutine
from typing import Any
from weakref import WeakValueDictionary

import kvrelay
from common.cluster.service import Service
from common.cluster.settings import ModelSettings, RouterSettings
from common.cluster.weight_updates import binds
from kvrelay.v1.cluster_pb2 import ModelStatus
from router_svc.cluster.adapters import Adapters
from router_svc.cluster.member import Member
from router_svc.cluster.membership import Membership
from router_svc.cluster.mismatches import ENGINE_ROLES, why_outdated
from router_svc.cluster.pool import Pool, VersionChoice
from router_svc.cluster.weight_claims import WeightClaims
from router_svc.dispatch.dispatcher import Dispatcher
from router_svc.models.checkpoints import Checkpoints
from router_svc.models.updating import Updater
from router_svc.models.versions import Version, Versions
from router_svc.observe.records import Recorder
from router_svc.preprocess.grammar_trials import GrammarTrials
from router_svc.preprocess.preprocessor import ExpandPrompt, Preprocessor
from router_svc.preprocess.served_model import ServedModel, fingerprint_parts
from router_svc.router import Router

# Makes the hook by which corpora expand the prompts of one version.
NewExpander = Callable[[ServedModel, Dispatcher], ExpandPrompt]


class Model:
    def __init__(
        self,
        service: Service,
        members: Membership,
        served: ServedModel,
        settings: tuple[ModelSettings, RouterSettings],
        recorder: Recorder,
        new_expander: NewExpander,
    ) -> None:
        self.name, self.names = served.name, served.names
        self._settings, router_settings = settings
        self._recorder, self._new_expander = recorder, new_expander
        self.pool = Pool(members, served.status)
        self.dispatcher = Dispatcher(self.pool, router_settings, service.counters)
        self.adapters = Adapters(self.pool, router_settings, _all_names(served), service.counters)
        # By text digest, for as long as a version has that tokenizer.
        self._grammar_trials = WeakValueDictionary[str, GrammarTrials]()
        self._claims = WeightClaims(self.pool, service.id)
        checkpoints = Checkpoints(*settings, served)
        self.versions = Versions(self.pool, served, checkpoints, self._claims, self._new_router)
        self.updater = Updater(self.pool, self.versions, checkpoints)

    def _new_router(self, served: ServedModel, choice: VersionChoice) -> Router:
        dispatcher = self.dispatcher.on(Pool(self.pool.cluster, served.status, choice))
        if (trials := self._grammar_trials.get(served.text_digest)) is None:
            trials = self._grammar_trials[served.text_digest] = GrammarTrials(served)
        expand = self._new_expander(served, dispatcher)
        preprocessor = Preprocessor(served, self.adapters, trials, expand)
        return Router(served, preprocessor, dispatcher, self._recorder)

    def background_work(self) -> list[Coroutine[Any, Any, None]]:
        return [self.adapters.follow(), self.versions.follow(), self._claims.follow()]

    @property
    def served(self) -> ServedModel:
        """As new requests get it."""
        return self.versions.current.router.model

    @property
    def is_ready(self) -> bool:
        is_waiting = self.adapters.problem or self.versions.problem
        return bool(self.versions.current.router.pool.ready("decode")) and not is_waiting

    @property
    def problems(self) -> list[str]:
        pool, update = self.versions.current.router.pool, self.versions.update
        workers = (own for role in ENGINE_ROLES for own in pool.ready(role))
        # Those that follow an update have read the same files as the router.
        others = (own.status for own in workers if not (update and binds(update, own.started_on)))
        outdated = why_outdated(pool.model, others)
        return [own for own in (outdated, self.adapters.problem, self.versions.problem) if own]

    def workers_behind(self) -> list[Member]:
        """The ready ones that lack the weights which an update has given the others."""
        choose, workers = self.versions.current.router.pool.choose, self.pool.workers()
        return [own for own in workers if own.status.state == "ready" and not choose(own)]

    def has(self, system_fingerprint: str) -> bool:
        """Whether a new request may name it. Any adapter's part is not looked at."""
        versions = self.versions
        fingerprint, _, text_digest = fingerprint_parts(system_fingerprint)
        known = versions.current_fingerprints() + versions.former_fingerprints()
        return (fingerprint, text_digest) in known and bool(versions.text(text_digest))

    def may_have(self, system_fingerprint: str) -> bool:
        """While no worker is ready, nobody can tell. A request then waits, as any would."""
        *_, text_digest = fingerprint_parts(system_fingerprint)
        return not self.is_ready and bool(self.versions.text(text_digest))

    async def version_for(self, system_fingerprint: str, *, resumes: bool) -> Version:
        """The current version, unless the request names another."""
        versions = self.versions
        fingerprint, _, text_digest = fingerprint_parts(system_fingerprint)
        if not (fingerprint and versions.text(text_digest)):
            await versions.catch_up(self.dispatcher.queue_timeout)
        if not system_fingerprint:
            return versions.for_new_request()
        served = versions.text(text_digest) if fingerprint else None
        if served and (
            resumes or self.has(system_fingerprint) or self.may_have(system_fingerprint)
        ):
            return versions.pinned(fingerprint, served)
        if resumes:
            return versions.current  # whose preprocessor refuses it
        now = " or ".join(self.describe().system_fingerprints)
        raise kvrelay.NotFoundError(
            f"the system_fingerprint {system_fingerprint[:256]!r} is not served here; "
            + (f"{self.name!r} is served as {now}" if now else f"{self.name!r} has no worker ready")
        )

    def describe(self) -> ModelStatus:
        versions, served = self.versions, self.served
        pool, update = versions.current.router.pool, versions.update
        decodes, digests = pool.ready("decode"), set(pool.sources())
        status = ModelStatus(
            name=self.name,
            weights=digests.pop() if len(digests) == 1 else "",
            path=update.source.path if update else self._settings.model,
            revision=update.source.revision if update else served.revision,
            system_fingerprints=map("-".join, versions.current_fingerprints()),
            former_fingerprints=map("-".join, versions.former_fingerprints()),
            updated_at=update.changed_at / 1e9 if update else 0,
            max_model_len=served.context,
            decode_workers=len(decodes),
            prefill_workers=len(pool.ready("prefill")),
            active_requests=versions.active_requests,
            queued_requests=self.dispatcher.admission.queued,
        )
        lack = [] if decodes else ["it has no decode worker ready"]
        status.problem = "; ".join([*lack, *self.problems])
        return status


def _all_names(served: ServedModel) -> list[str]:
    encoders = (name for encoder in served.encoders for name in encoder.names)
    return [*served.names, *served.others, *encoders]
